"""The motif of a chain: a product, a mask, reductions along either side, and a second product."""

from tests.dsl.programs.motifs import DTYPES

SIDES = [16, 17, 21, 32, 35, 50]
HIDDEN = ['c(float("-inf"))', 'c(float("-inf"))', "c(-30000)"]
SCORES = [
    "{s}",
    "{s} * c(0.25)",
    "te.tanh({s} * c(0.2)) * c(5)",
    "{s} * c(0.5) + ({j} - {i}).astype(c(0).ty.dtype) * c(0.125)",
    "{s} * c(0.5) + {bias}",
]
MASKS = [
    "{j} <= {i}",
    "{j} <= {i} + 3",
    "{j} > {i} - 2",
    "tirx.all({j} <= {i} + 2, {i} - {j} < 9)",
    "tirx.any({j} < 5, {j} <= {i})",
    "({i} // 16).equal({j} // 16)",
    "(({i} + {j}) % 3).equal(0)",
    "{rows}.equal({columns})",
    "{j} <= {length}",
    "{columns} > 0",
    "tirx.all({j} <= {i}, {rows}.equal({columns}))",
    "{bias} > c(-1)",
]


def chain(writer):
    drawn = _Chain(writer)
    scores = drawn.scores()
    writer.tensors.clear()  # a later reader of the scores would have them stored
    writer.pick([drawn.softmax, drawn.softmax, drawn.softmax, drawn.loss, drawn.weighted])(scores)
    for name in list(writer.tensors)[:-1]:
        del writer.tensors[name]
    return DTYPES


class _Chain:
    """A product of shape (batch, rows, columns), whose columns may be shared by pairs."""

    def __init__(self, writer):
        self.writer, self.pick, self.chance = writer, writer.pick, writer.chance
        self.shares = self.chance(1 / 6)
        self.batch = 4 if self.shares else self.pick([1, 1, 2])
        sides = SIDES[:3] if self.shares else SIDES
        self.rows, self.columns = (self._extent(self.pick(sides)) for _ in range(2))
        self.shape = (self.batch, self.rows, self.columns)
        self.mask = self.pick(MASKS) if self.chance(3 / 4) else None
        self.masking = self.pick(["select", "select", "add", "where", "range"])
        self.tables = {}

    def scores(self):
        depth, product = (
            self.pick([8, 9, 12]),
            self.pick(["{} * {}", "{} * {}", "{} * {} * c(0.5)"]),
        )
        left = self._input([("i0", self.batch), ("i1", self.rows), ("k", depth)])
        right = self._input([self._key_batch(), ("i2", self.columns), ("k", depth)])
        s = self._fold(self.shape, depth, f"te.sum({product.format(left, right)}, k)")
        value = self._filled(self.pick(SCORES), "i1", "i2", s=f"{s}(i0, i1, i2)")
        if self.mask and self.masking == "select":
            value = f"te.if_then_else({self._keeps('i1', 'i2')}, {value}, {self.pick(HIDDEN)})"
        elif self.mask and self.masking == "add":
            value += f" + te.if_then_else({self._keeps('i1', 'i2')}, c(0), {self.pick(HIDDEN)})"
        return self._map(self.shape, value)

    def softmax(self, s):
        _, total, power = self._statistics(s)
        if self.chance(1 / 2):
            weights = self._map(self.shape, f"{power}(i0, i1, i2) / {total}(i0, i1)")
            return self._mixed(weights)
        mixed = self._mixed(power)
        return self._map(self.writer.tensors[mixed], f"{mixed}(i0, i1, i2) / {total}(i0, i1)")

    def loss(self, s):
        """Cross-entropy along the rows, and sometimes along the columns too."""
        peak, total, _ = self._statistics(s)
        labels = self.writer.add_input((self.rows,), ("index", self.writer.size(self.columns)))
        picked = f"te.max({s}(i0, i1, {labels}(i1)), c(-9))"
        rows = self._map(self.shape[:2], f"te.log({total}(i0, i1)) + {peak}(i0, i1) - {picked}")
        if self.chance(1 / 2):
            return rows
        shape = (self.batch, self.columns)
        peak = self._fold(shape, self.rows, f"te.max({s}(i0, k, i1), k)")
        peak = self._map(shape, f"te.max({peak}(i0, i1), c(-50))")
        total = self._fold(shape, self.rows, f"te.sum(te.exp({s}(i0, k, i1) - {peak}(i0, i1)), k)")
        both = self._fold(shape[:1], self.columns, f"te.sum(te.log({total}(i0, k) + c(1)), k)")
        return self._map(self.shape[:2], f"{rows}(i0, i1) + {both}(i0)")

    def weighted(self, s):
        weight = self.pick(["te.sigmoid({})", "te.max({}, c(0))", "te.exp(te.min({}, c(2)))"])
        return self._mixed(self._map(self.shape, weight.format(f"{s}(i0, i1, i2)")))

    def _statistics(self, s):
        """Return the rows' extreme, their sums of powers, and the powers."""
        is_flipped = self.masking not in ("select", "add") and self.chance(1 / 4)
        extreme, slope = ("te.min", -0.5) if is_flipped else ("te.max", self.pick([1, 1, 0.5]))
        peak = self._along_rows(self.shape[:2], extreme, f"{s}(i0, i1, k)")
        if is_guarded := self.chance(2 / 3):
            own = f"{peak}(i0, i1)"
            peak = self._map(
                self.shape[:2], f"te.if_then_else(te.abs({own}) < c(60000), {own}, c(0))"
            )
        if self.chance(1 / 2):
            self.writer.lines.append(f"{peak} = stop_gradient({peak})")
        power = self._map(self.shape, f"te.exp(({s}(i0, i1, i2) - {peak}(i0, i1)) * c({slope}))")
        total = self._along_rows(self.shape[:2], "te.sum", f"{power}(i0, i1, k)")
        if is_guarded:
            total = self._map(self.shape[:2], f"te.max({total}(i0, i1), c(0.5))")
        return peak, total, power

    def _mixed(self, weights):
        width = self._extent(self.pick([3, 8, 13, 20]))
        values = self._input([self._key_batch(), ("k", self.columns), ("i2", width)])
        shape = (self.batch, self.rows, width)
        return self._along_rows(shape, "te.sum", f"{weights}(i0, i1, k) * {values}")

    def _along_rows(self, shape, reducer, value):
        if self.mask and self.masking == "range":
            stop = f"te.min(i1 + 1, {self.columns})"
            return self._fold(shape, stop, f"{reducer}({value}, k)", start="te.max(i1 - 12, 0)")
        where = (
            f", where={self._keeps('i1', 'k.var')}" if self.mask and self.masking == "where" else ""
        )
        return self._fold(shape, self.columns, f"{reducer}({value}, k{where})")

    def _keeps(self, i, j):
        return self._filled(self.mask, i, j)

    def _filled(self, template, i, j, **more):
        """Fill in `template`, adding the inputs that it names on first use."""
        tables = {
            "bias": ((self.rows, self.columns), "data", f"{i}, {j}"),
            "rows": ((self.rows,), ("offsets", 3), i),
            "columns": ((self.columns,), ("offsets", 3), j),
            "length": ((self.batch,), ("index", self.writer.size(self.columns)), "i0"),
        }
        for name, (shape, kind, index) in tables.items():
            if f"{{{name}}}" in template:
                if name not in self.tables:
                    self.tables[name] = self.writer.add_input(shape, kind)
                more[name] = f"{self.tables[name]}({index})"
        return template.format(i=i, j=j, **more)

    def _key_batch(self):
        return ("i0 // 2", self.batch // 2) if self.shares else ("i0", self.batch)

    def _extent(self, size):
        return self.writer.dimension(size) if self.chance(1 / 5) else size

    def _input(self, axes):
        axes = self.writer.random.sample(axes, 3) if self.chance(1 / 3) else axes
        name = self.writer.add_input([extent for _, extent in axes], "data")
        return f"{name}({', '.join(index for index, _ in axes)})"

    def _map(self, shape, value):
        return self.writer.add_stage(shape, [f"return {value}"])

    def _fold(self, shape, stop, value, start=0):
        return self.writer.add_stage(
            shape, [f'k = te.reduce_axis(({start}, {stop}), "k")', f"return {value}"]
        )
