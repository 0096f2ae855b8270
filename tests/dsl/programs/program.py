"""A random `te` program and its inputs. It is Python source, so that a failure can be read."""

import math
from dataclasses import dataclass

import numpy as np
from tvm import te, tirx

from opkiln import ops
from opkiln.dsl.dtypes import numpy_dtype
from opkiln.dsl.marks import stop_gradient
from opkiln.dsl.operators.selection import selector

SPECIALS = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-30, 1e30]
PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda t: tirx.const(1, t), name="product")


@dataclass(frozen=True, repr=False)
class Program:
    source: str
    dtype: str
    # For each input its shape, and "data", ("index", limit) or ("offsets", limit).
    inputs: tuple
    sizes: dict  # of the run-time dimensions, which the shapes name
    data: str  # "gaussian", "ties", "special" or "rare"
    seed: int

    def __repr__(self):
        fields = (self.dtype, self.inputs, self.sizes, self.data, self.seed)
        return f'Program("""\n{self.source}\n""", {", ".join(map(repr, fields))})'

    @property
    def is_special(self):
        return self.data in ("special", "rare")

    def function(self):
        names = {"te": te, "tirx": tirx, "product": PRODUCT, "argmax": selector()}
        names |= {"stop_gradient": stop_gradient, "ops": ops, "__name__": "program"}
        names["c"] = lambda value: tirx.const(value, self.dtype)
        exec(self.source, names)
        return names["program"]

    def shapes(self):
        return [shape for shape, _ in self.inputs]

    def arrays(self):
        rng = np.random.default_rng(self.seed)
        return [self._array(shape, kind, rng) for shape, kind in self.inputs]

    def _array(self, shape, kind, rng):
        shape = [self.sizes.get(extent, extent) for extent in shape]
        if kind != "data":
            values = rng.integers(0, kind[1], shape).astype("int32")
            return np.sort(values) if kind[0] == "offsets" else values
        values = np.asarray(rng.standard_normal(shape))
        if self.data == "ties":
            values = np.rint(values)
        if self.is_special:
            share = 0.1 if self.data == "special" else 0.7 / max(values.size, 1)
            values = np.where(rng.random(shape) < share, rng.choice(SPECIALS, shape), values)
        with np.errstate(over="ignore"):
            return np.asarray(values).astype(numpy_dtype(self.dtype))
