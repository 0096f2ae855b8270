"""Hypothesis strategies for `te` programs. Each is Python source, so a failure can be pasted."""

import math
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from tvm import te, tirx

from opkiln.dsl.dtypes import numpy_dtype
from opkiln.dsl.operators.selection import selector

EXTENTS = [3, 1, 2, 4, 5, 7, 8, 16, 17, 33]
MAX_POINTS = 1200
SPECIALS = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-30, 1e30]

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
PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda t: tirx.const(1, t), name="product")


@dataclass(frozen=True, repr=False)
class Program:
    source: str
    dtype: str
    # For each input its shape, and "data", ("index", limit) or ("offsets", limit).
    inputs: tuple
    dynamic: bool  # the first input's first extent is a run-time dimension
    data: str  # "gaussian", "ties" or "special"
    seed: int

    def __repr__(self):
        fields = (self.dtype, self.inputs, self.dynamic, self.data, self.seed)
        return f'Program("""\n{self.source}\n""", {", ".join(map(repr, fields))})'

    def function(self):
        names = {"te": te, "tirx": tirx, "product": PRODUCT, "argmax": selector()}
        names["c"] = lambda value: tirx.const(value, self.dtype)
        exec(self.source, names)
        return names["program"]

    def shapes(self):
        first, *others = (shape for shape, _ in self.inputs)
        return [("n", *first[1:]) if self.dynamic else first, *others]

    def arrays(self):
        rng = np.random.default_rng(self.seed)
        return [self._array(shape, kind, rng) for shape, kind in self.inputs]

    def _array(self, shape, kind, rng):
        if kind != "data":
            values = rng.integers(0, kind[1], shape).astype("int32")
            return np.sort(values) if kind[0] == "offsets" else values
        values = np.asarray(rng.standard_normal(shape))
        if self.data == "ties":
            values = np.rint(values)
        if self.data == "special":
            values = np.where(rng.random(shape) < 0.1, rng.choice(SPECIALS, shape), values)
        with np.errstate(over="ignore"):
            return np.asarray(values).astype(numpy_dtype(self.dtype))


class Writer:
    """Draws a program a stage at a time. An extent that may be run-time is spelt `n`."""

    def __init__(self, random, irregular):
        self.random, self.pick, self.irregular = random, random.choice, irregular
        self.inputs, self.tensors, self.lines = [], {}, []
        self.dynamic = self.pick([False, False, False, True])
        for position in range(self.pick([1, 2, 2, 3])):
            shape = self.shape(least=position == 0)
            if self.dynamic and position == 0:
                self.n = shape[0]
                shape = ("n", *shape[1:])
            self.tensors[self.add_input(shape, "data")] = shape

    def size(self, extent):
        return self.n if extent == "n" else extent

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
        self.inputs.append((tuple(map(self.size, shape)), kind))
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
            return f"{table}({self.as_table_index(name, variables)})"
        table = self.add_input((variables[name],), "data")
        cell = f"{table}({self.as_table_index(name, variables)})"
        # Bounded first, as the cast of an infinity or a NaN is undefined.
        bounded = f"te.if_then_else(te.abs({cell}) < c(9), {cell}, c(0))"
        return f'te.max(te.min(te.floor({bounded} * c(4)).astype("int32"), {extent} - 1), 0)'

    def as_table_index(self, name, variables):
        return f"te.min({name}, {self.n - 1})" if variables[name] == "n" else name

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
        name = f"t{len(self.tensors)}"
        kinds = ["map", "reduce", "reduce", "reshape", *["scatter", "ragged"] * self.irregular]
        shape, body, suffix = getattr(self, self.pick(kinds))()
        axes = ", ".join(f"i{axis}" for axis in range(len(shape)))
        extents = "".join(f"{extent}, " for extent in shape)
        self.lines += [f"def {name}({axes}):", *(f"    {line}" for line in body)]
        self.lines.append(f'{name} = te.compute(({extents}), {name}, name="{name}"){suffix}')
        self.tensors[name] = shape

    def axes(self, shape):
        return {f"i{axis}": extent for axis, extent in enumerate(shape)}

    def map(self):
        shape = self.shape()
        return shape, [f"return {self.expression(self.axes(shape), 2)}"], ""

    def reshape(self):
        name = self.pick(list(self.tensors)[::-1])
        source = self.tensors[name]
        if "n" in source or not source:
            return self.map()
        shape = tuple(self.random.sample(source, len(source)))
        shape = self.pick([shape, (shape[0], math.prod(shape[1:])), (math.prod(shape),)])
        flat = " + ".join(f"i{a} * {math.prod(shape[a + 1 :])}" for a in range(len(shape)))
        index = [f"({flat}) // {math.prod(source[a + 1 :])} % {n}" for a, n in enumerate(source)]
        return shape, [f"return {name}({', '.join(index)})"], ""

    def reduce(self):
        shape = self.shape(limit=300)
        taps = {f"k{a}": n for a, n in enumerate(self.shape(least=1, limit=64)[:2])}
        body = [f'{k} = te.reduce_axis((0, {extent}), "{k}")' for k, extent in taps.items()]
        return self.reduction(shape, taps, body, [])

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
        reducer = self.pick(["te.sum", "te.sum", "te.sum", "te.max", "te.min", "argmax", "product"])
        variables = {**taps, **self.axes(shape)}
        value = self.expression(variables, 1, guards if self.pick([False, True]) else None)
        if shape and self.pick([False, False, False, True]):
            guards.append("k0 <= i0")
        options = f"axis=[{', '.join(taps)}]"
        options += f", where=tirx.all({', '.join(guards)})" if guards else ""
        if reducer == "argmax":
            position = "k0 * 64 + k1" if len(taps) > 1 else "k0 + 0"
            value = f'({value}, ({position}).astype("int32"))'
        elif reducer == "product":
            value = f"te.tanh({value}) + c(0.5)"
        elif self.pick([False, False, False, True]):
            options += ", init=c(0.5)"
        suffix = "[0]" if reducer == "argmax" else ""
        return shape, [*body, f"return {reducer}({value}, {options})"], suffix


def programs(irregular=False):
    """Windows, guards and reducers; if `irregular`, also gathers, scatters and ragged sums."""
    return st.builds(write_program, st.randoms(use_true_random=False), st.just(irregular))


def write_program(random, irregular):
    writer = Writer(random, irregular)
    count = writer.pick([2, 1, 3, 4])
    for _ in range(count):
        writer.stage()
    outputs = list(writer.tensors)[-writer.pick([1, 1, min(2, count)]) :]
    lines = [*(["n = x0.shape[0]"] if writer.dynamic else []), *writer.lines]
    lines.append(f"return {', '.join(outputs)}")
    parameters = ", ".join(f"x{i}" for i in range(len(writer.inputs)))
    source = "\n    ".join([f"def program({parameters}):", *lines])
    halves = ["float16"] if "te.power" in source else ["float16", "bfloat16"]  # te's own limit
    return Program(
        source,
        writer.pick(["float32", "float32", "float64", *halves]),
        tuple(writer.inputs),
        writer.dynamic,
        writer.pick(["gaussian", "gaussian", "ties", "special"]),
        random.randrange(100),
    )
