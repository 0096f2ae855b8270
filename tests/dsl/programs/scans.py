"""The motif of a scan: `te.scan`, `ops.scan`, a running operator, or a reduction over a prefix."""

from tests.dsl.programs.motifs import DTYPES

LENGTHS = [1, 2, 3, 7, 16, 17, 33, 70]
LONG = [130, 1100, 2100, 4200]
WIDTHS = [1, 2, 3, 5, 8, 16, 17, 35]
# Of the state before, an input and another. None grows faster than a sum.
LINEAR = [
    "{h} + {x}",
    "{h} * c(0.75) + {x}",
    "te.sigmoid({g}) * {h} + {x}",
    "{h} + te.sigmoid({g}) * ({x} - {h})",
    "{h} * (te.tanh({x}) * c(0.125) + c(1))",
    "te.max({h}, {x})",
]
STEPS = [
    *LINEAR,
    "te.tanh({h} + {x})",
    "te.max({h} * c(0.5) + {x}, c(0))",
    "te.if_then_else({g} > c(0.5), {x}, {h} + {x})",
    "te.sin({h}) * te.sigmoid({g}) - {x}",
]
# From a carry `h`, the rows `x` and `g`, and a matrix `w`, to the new carry.
NOTATION = [
    "g.sigmoid() * h + x",
    "(h @ w / 8 + x).tanh()",
    "(x @ w + h).tanh()",
    "h.lerp((h @ w / 8 + x).tanh(), g.sigmoid())",
    "(h[..., None] + w).logsumexp(-2) + x",
    "(h[..., None] + w).amax(-2) + x",
    "h.softmax(-1) * x + h.roll(1, -1) / 2",
]
OUTPUTS = ["h", "h * g", "(h * g).sum(-1)", "h @ w", "before"]


def scan(writer):
    drawn = _Scan(writer)
    kinds = [drawn.in_te] * 4 + [drawn.in_notation] * 2 + [drawn.running, drawn.prefix, drawn.long]
    result = writer.pick(kinds)()
    if writer.chance(1 / 2):
        drawn.reader(result)
    return DTYPES


class _Scan:
    """A scan whose inputs and result have time on `axis`."""

    def __init__(self, writer):
        self.writer, self.pick, self.chance = writer, writer.pick, writer.chance
        self.is_reverse = self.chance(1 / 3)

    def in_te(self):
        self._draw(LENGTHS, self.pick([0, 1, 1, 2, 2]))
        return self._loop(self.pick([1, 1, 2]), STEPS, is_plain=False)

    def long(self):
        self._draw(LONG, self.pick([0, 1]), [1, 2, 3])
        return self.running(is_drawn=True) if self.chance(1 / 3) else self._loop(1, LINEAR, True)

    def in_notation(self):
        self._draw(LENGTHS, self.pick([1, 2]))
        x, g = (self.writer.add_input(self.shape, "data") for _ in range(2))
        start, w = (self.writer.add_input(s, "data") for s in (self.rest, self.rest[-1:] * 2))
        output = self.pick(OUTPUTS if self.axis < len(self.rest) else OUTPUTS[:2])
        self.writer.lines += [
            "def step(h, row):",
            f"    (x, g), w, before = row, {w}, h",
            f"    h = ({self.pick(NOTATION)}).to(h.dtype)",
            f"    return h, {output}",
            f"last, ys = ops.scan(step, {start}, ({x}, {g}), axis={self.axis}, "
            f"reverse={self.is_reverse})",
        ]
        if self.chance(1 / 4):
            return self._named("last", self.rest)
        if "sum" in output:
            self.shape, self.rest = self.shape[:-1], self.rest[:-1]
        return self._named("ys", self.shape)

    def running(self, is_drawn=False):
        if not is_drawn:
            self._draw(LENGTHS, self.pick([0, 1, 2]))
        x, name = (
            self.writer.add_input(self.shape, "data"),
            self.pick(["sum", "prod", "max", "log"]),
        )
        operand = f"{x}.tanh() * c(0.125) + c(1)" if name == "prod" else x
        function = "logcumsumexp" if name == "log" else f"cum{name}"
        self.writer.lines.append(f"ys = ops.{function}({operand}, {self.axis})")
        return self._named("ys", self.shape)

    def prefix(self):
        self._draw(LENGTHS, self.pick([0, 1, 2]))
        x, t = self.writer.add_input(self.shape, "data"), f"i{self.axis}"
        term = f"{x}({', '.join('k0' if i == t else i for i in self.writer.axes(self.shape))})"
        term = self.pick(
            [term, term, f"te.tanh({term})", f"{term} * ({t} - k0).astype(c(0).ty.dtype)"]
        )
        reducer, body = self.pick(["te.sum", "te.sum", "te.max", "product", "argmax"]), []
        mask = self.pick([f"k0 <= {t}", f"k0 <= {t}", f"k0 < {t}", f"k0 >= {t}", f"k0 > {t} - 2"])
        extent, guards = f"(0, {self.length})", [mask]
        if self.chance(1 / 4):
            extent, guards = f"({t}, {self.length})" if self.is_reverse else f"(0, {t} + 1)", []
        body.append(f'k0 = te.reduce_axis({extent}, "k0")')
        return self.writer.add_stage(
            *self.writer.fold(reducer, term, self.shape, ["k0"], body, guards)
        )

    def reader(self, name):
        """Add a stage that reads `name`: a product, a reduction over an axis, or one step."""
        if not (shape := self.writer.tensors[name]):
            return
        axis, kept = (
            self.writer.random.randrange(len(shape)),
            [f"i{i}" for i in range(len(shape) - 1)],
        )
        smaller, extent = shape[:axis] + shape[axis + 1 :], shape[axis]
        if self.chance(1 / 4):
            row = self.pick(["0", f"{extent} - 1", f"{extent} // 2"])
            self.writer.add_stage(smaller, [f"return {name}({_with(kept, axis, row)})"])
            return
        term = f"{name}({_with(kept, axis, 'k0')})"
        if self.chance(1 / 2):
            term += f" * {self.writer.add_input((extent,), 'data')}(k0)"
        body, reducer = (
            self.writer.declare({"k0": extent}),
            self.pick(["te.sum", "te.sum", "te.max"]),
        )
        self.writer.add_stage(*self.writer.fold(reducer, term, smaller, ["k0"], body, []))

    def _draw(self, lengths, rank, widths=WIDTHS):
        length = self.pick(lengths)
        self.length = self.writer.dimension(length) if self.chance(1 / 3) else length
        self.rest = (self.pick(WIDTHS[:3]), self.pick(widths))[2 - rank :]
        if rank == 2 and self.chance(1 / 4):
            self.rest = (self.writer.dimension(self.rest[0]), self.rest[1])
        self.axis = self.pick([0, self.writer.random.randint(0, rank)])
        self.shape = (*self.rest[: self.axis], self.length, *self.rest[self.axis :])
        self.here = [f"i{i + 1}" for i in range(rank)]

    def _named(self, name, shape):
        self.writer.tensors[name] = tuple(shape)
        return name

    def _loop(self, count, steps, is_plain):
        """Write a `te.scan` of `count` states, and a view that puts its time in place."""
        writer, rows = self.writer, (self.length, *self.rest)
        self.first = min(self.pick([0, 1, 1, 1 if is_plain else 2]), writer.size(self.length))
        states, updates, inits = [f"s{i}" for i in range(count)], [], []
        for state in states:
            writer.lines.append(
                f'{state} = te.placeholder({_shown(rows)}, c(0).ty.dtype, "{state}")'
            )
            if self.first:
                inits.append(writer.add_input((self.first, *self.rest), "data"))
            else:
                inits.append(writer.add_stage((0, *self.rest), ["return c(0)"]))
        for state in states:
            before = self._earlier(state, 1, self.here) if is_plain else self._mixed(states, rows)
            other = f"{updates[0]}({', '.join(['i0', *self.here])})" if updates else self._input()
            value = self.pick(steps).format(h=before, x=self._input(), g=other)
            updates.append(writer.add_stage(rows, [f"return {value}"]))
        lists = ", ".join(f"[{', '.join(names)}]" for names in (inits, updates, states))
        writer.lines.append(f"ys = te.scan({lists})" + f"[{self.pick([0, 1])}]" * (count > 1))
        writer.tensors.clear()  # the stages of the step have no meaning outside it
        axes = list(writer.axes(self.shape))
        step = self._step(axes.pop(self.axis))
        return writer.add_stage(self.shape, [f"return ys({_with(axes, 0, step)})"])

    def _mixed(self, states, rows):
        """Return a read of earlier steps, which may be a stage that reduces over them."""
        state, lag, here = self.pick(states), self.pick([1, 1, 1, 2, 3]), self.here
        kind = self.pick(
            ["own", "own", "taps", *["product", "product", "beside", "peak"] * bool(here)]
        )
        if kind == "own":
            return self._earlier(state, lag, here)
        if kind == "beside":
            return self._earlier(state, lag, [*here[:-1], f"({here[-1]} + 1) % {self.rest[-1]}"])
        if kind == "taps":
            extent, taps = 3, self.writer.add_input((3,), "data")
            total = f"te.sum({self._earlier(state, '1 - k0', here)} * te.tanh({taps}(k0)), k0)"
        else:
            extent, read = self.rest[-1], self._earlier(state, lag, [*here[:-1], "k0"])
            weight = f"{self.writer.add_input((extent, extent), 'data')}(k0, {here[-1]})"
            total = (
                f"te.sum({read} * {weight}, k0)"
                if kind == "product"
                else f"te.max({read} + {weight}, k0)"
            )
        name = self.writer.add_stage(
            rows, [*self.writer.declare({"k0": extent}), f"return {total}"]
        )
        return f"({name}({', '.join(['i0', *here])}) * c({0.25 / extent**0.5:.3}))"

    def _earlier(self, state, lag, rest):
        read = f"{state}({_with(rest, 0, f'i0 - {lag}')})"
        if isinstance(lag, int) and lag <= self.first:
            return read
        return f"te.if_then_else(i0 - {lag} >= 0, {read}, c({self.pick([0, 0.5])}))"

    def _input(self):
        x = self.writer.add_input(self.shape, "data")
        return f"{x}({_with(self.here, self.axis, self._step('i0'))})"

    def _step(self, t):
        return f"{self.length} - 1 - {t}" if self.is_reverse else t


def _with(indices, place, index):
    return ", ".join([*indices[:place], index, *indices[place:]])


def _shown(shape):
    return f"({''.join(f'{extent}, ' for extent in shape)})"
