"""Draws the general stages of a random program: maps, reductions, reshapes, gathers, scatters."""

import functools
import math

EXTENTS = [3, 1, 2, 4, 5, 7, 8, 16, 17, 33]
MAX_POINTS = 1200
REDUCERS = ["te.sum", "te.sum", "te.sum", "te.max", "te.min", "argmax"]

# Each is defined, with a finite slope, for every finite operand.
UNARY = [
    "-{0}",
    "te.abs({0})",
    "te.max({0}, c(0))",
    "te.min({0}, c(0.5))",
    "te.tanh({0})",
    "te.sigmoid({0})",
    "te.erf({0})",
    "te.sin({0})",
    "te.exp(te.min({0}, c(3)))",
    "te.log(te.abs({0}) + c(1))",
    "te.sqrt(te.abs({0}) + c(0.5))",
    "te.power(te.abs({0}) + c(1), c(1.5))",
    "te.floor({0})",
    "({0} * c(0.3) + c(1))",
]
BINARY = [
    "({0} * {1})",
    "({0} + {1})",
    "({0} - {1})",
    "({0} / (te.abs({1}) + c(1)))",
    "te.max({0}, {1})",
    "te.min({0}, {1})",
    "te.if_then_else({0} > c(0.25), {1}, c(-1))",
    "tirx.Select({0} < {1}, {0}, c(2))",
]


class Writer:
    """Draws a program a stage at a time. A run-time extent is a name, with its size in `sizes`."""

    def __init__(self, random, irregular):
        self.random, self.pick, self.irregular = random, random.choice, irregular
        self.inputs, self.tensors, self.lines, self.sizes = [], {}, [], {}

    def start(self):
        """Draw the inputs that general stages begin from."""
        for position in range(self.pick([1, 2, 2, 3])):
            shape = self.shape(least=position == 0)
            if position == 0 and self.chance(1 / 4):
                shape = (self.dimension(shape[0]), *shape[1:])
            self.tensors[self.add_input(shape, "data")] = shape

    def chance(self, probability):
        return self.random.random() < probability

    def dimension(self, size):
        """Return the name of a new run-time dimension. Some input must have it."""
        name = f"n{len(self.sizes)}"
        self.sizes[name] = size
        return name

    def size(self, extent):
        return self.sizes.get(extent, extent)

    def points(self, extents):
        return math.prod(map(self.size, extents))

    def shape(self, least=0, limit=MAX_POINTS):
        known = [extent for shape in self.tensors.values() for extent in shape]
        extents = [extent for extent in known * 2 + EXTENTS if self.size(extent) <= limit]
        shape = [self.pick(extents) for _ in range(max(least, self.pick([2, 1, 3, 2, 4, 0])))]
        while self.points(shape) > limit:
            shape.pop()
        return tuple(shape)

    def add_input(self, shape, kind):
        self.inputs.append((tuple(shape), kind))
        return f"x{len(self.inputs) - 1}"

    def index(self, variables, extent):
        """An index into `extent`, and the condition under which it may be read."""
        fitting = [v for v, size in variables.items() if size == extent]
        if fitting and self.pick([True, True, False]):
            return self.pick(["{0}", "{0}", "{0}", "({1} - 1 - {0})"]).format(
                self.pick(fitting), extent
            ), None
        if not variables:
            return "0", None
        if self.irregular and self.pick([True, False]):
            return self.data_index(variables, extent), None
        names = [self.pick(list(variables)) for _ in range(self.pick([1, 2]))]
        terms = [f"{name} * {self.pick([1, 1, 2, 3, -1])}" for name in names]
        raw = f"({' + '.join(terms)} + {self.pick([0, -1, 1, -2, 3])})"
        raw = self.pick([raw, raw, raw, f"({raw} // {self.pick([2, 3])})"])
        border = self.pick(["guard", "guard", "clamp", "wrap", "mirror"])
        if border == "guard":
            return raw, f"{raw} >= 0, {raw} < {extent}"
        if border == "wrap":
            return f"({raw} % {extent})", None
        return (
            f"te.min(te.{f'abs({raw})' if border == 'mirror' else f'max({raw}, 0)'}, {extent} - 1)",
            None,
        )

    def data_index(self, variables, extent):
        name = self.pick(list(variables))
        if self.pick([True, False]):
            table = self.add_input((variables[name],), ("index", self.size(extent)))
            return f"{table}({name})"
        table = self.add_input((variables[name],), "data")
        cell = f"{table}({name})"
        # Bounded first, as the cast of an infinity or a NaN is undefined.
        bounded = f"te.if_then_else(te.abs({cell}) < c(9), {cell}, c(0))"
        return f'te.max(te.min(te.floor({bounded} * c(4)).astype("int32"), {extent} - 1), 0)'

    def load(self, variables, guards=None):
        """A read. Its conditions go to `guards` if given, and else around the read."""
        name = self.pick(list(self.tensors)[::-1])
        pairs = [self.index(variables, extent) for extent in self.tensors[name]]
        read = f"{name}({', '.join(index for index, _ in pairs)})"
        conditions = [condition for _, condition in pairs if condition]
        if guards is not None:
            guards += conditions
        elif conditions:
            fill = self.pick([0, 0, -1.5])
            return f"te.if_then_else(tirx.all({', '.join(conditions)}), {read}, c({fill}))"
        return read

    def expression(self, variables, depth, guards=None):
        kind = self.pick(["load", "binary", "binary", "unary"]) if depth else "load"
        if kind == "load":
            return self.load(variables, guards)
        template = self.pick(UNARY if kind == "unary" else BINARY)
        count = 1 if kind == "unary" else 2
        return template.format(
            *(self.expression(variables, depth - 1, guards) for _ in range(count))
        )

    def stage(self):
        kinds = ["map", "reduce", "reduce", "reshape", *["scatter", "ragged"] * self.irregular]
        self.add_stage(*getattr(self, self.pick(kinds))())

    def add_stage(self, shape, body, suffix=""):
        name = f"t{len(self.lines)}"
        axes = ", ".join(f"i{axis}" for axis in range(len(shape)))
        extents = "".join(f"{extent}, " for extent in shape)
        self.lines += [f"def {name}({axes}):", *(f"    {line}" for line in body)]
        self.lines.append(f'{name} = te.compute(({extents}), {name}, name="{name}"){suffix}')
        self.tensors[name] = tuple(shape)
        return name

    def axes(self, shape):
        return {f"i{axis}": extent for axis, extent in enumerate(shape)}

    def map(self):
        shape = self.shape()
        return shape, [f"return {self.expression(self.axes(shape), 2)}"], ""

    def reshape(self):
        name = self.pick(list(self.tensors)[::-1])
        source = self.tensors[name]
        if not source or not self.sizes.keys().isdisjoint(source):
            return self.map()
        shape = tuple(self.random.sample(source, len(source)))
        shape = self.pick([shape, (shape[0], math.prod(shape[1:])), (math.prod(shape),)])
        flat = " + ".join(f"i{a} * {math.prod(shape[a + 1 :])}" for a in range(len(shape)))
        index = [f"({flat}) // {math.prod(source[a + 1 :])} % {n}" for a, n in enumerate(source)]
        return shape, [f"return {name}({', '.join(index)})"], ""

    def reduce(self):
        shape = self.shape(limit=300)
        taps = {f"k{a}": n for a, n in enumerate(self.shape(least=1, limit=64)[:2])}
        return self.reduction(shape, taps, self.declare(taps), [])

    def declare(self, taps):
        return [f'{k} = te.reduce_axis((0, {extent}), "{k}")' for k, extent in taps.items()]

    def scatter(self):
        shape, count = self.shape(least=1, limit=300), self.pick(EXTENTS)
        table = self.add_input((count,), ("index", self.size(shape[0])))
        body = [f'k0 = te.reduce_axis((0, {count}), "k0")']
        variables = {**dict(list(self.axes(shape).items())[1:]), "k0": count}
        value, reducer = self.expression(variables, 1), self.pick(["sum", "sum", "max", "min"])
        where = f'{table}(k0).astype("int64").equal(i0.astype("int64"))'
        return shape, [*body, f"return te.{reducer}({value}, axis=k0, where={where})"], ""

    def ragged(self):
        shape, total = (self.pick(EXTENTS), *self.shape(limit=17)), self.pick(EXTENTS)
        offsets = self.add_input((shape[0] + 1,), ("offsets", total + 1))
        body = [f'k0 = te.reduce_axis(({offsets}(i0), {offsets}(i0 + 1)), "k0")']
        return self.reduction(shape, {"k0": total}, body, [])

    def reduction(self, shape, taps, body, guards):
        variables = {**taps, **self.axes(shape)}
        value = self.expression(variables, 1, guards if self.pick([False, True]) else None)
        if shape and self.chance(1 / 4):
            guards.append("k0 <= i0")
        return self.fold(self.pick([*REDUCERS, "product"]), value, shape, taps, body, guards)

    def fold(self, reducer, value, shape, taps, body, guards):
        options = f"axis=[{', '.join(taps)}]"
        options += f", where=tirx.all({', '.join(guards)})" if guards else ""
        if reducer == "argmax":
            position = functools.reduce("({}) * 64 + {}".format, taps) + " + 0"
            value = f'({value}, ({position}).astype("int32"))'
        elif reducer == "product":
            value = f"te.tanh({value}) + c(0.5)"
        elif self.pick([False, False, False, True]):
            options += ", init=c(0.5)"
        suffix = "[0]" if reducer == "argmax" else ""
        return shape, [*body, f"return {reducer}({value}, {options})"], suffix
