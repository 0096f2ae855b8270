"""What flows between nodes: a `te.Tensor`, a constant NumPy array, or one of these."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te

from opkiln.dsl.dtypes import FLOATS, SUPPORTED
from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.ir.expr import Expr, constant_of
from opkiln.dsl.notation import call, sizes
from opkiln.dsl.notation.sizes import axis_of
from opkiln.dsl.operators.sizes import Shape, shape_of
from opkiln.dsl.process import cached_property
from opkiln.tools.models.declaring import constant


@dataclass(frozen=True, eq=False)
class Sizes:
    """Integers that follow from shapes. Some are formulas of run-time dimensions."""

    values: np.ndarray  # of ints and index expressions
    dtype: str


def known(values: Any, dtype: str) -> Sizes | np.ndarray:
    """Return an array of ints and index expressions, as a plain one if it can be."""
    values = np.array(values, object)
    for position, value in np.ndenumerate(values):
        if isinstance(value, Expr) and constant_of(value) is not None:
            values[position] = constant_of(value)
    is_open = any(isinstance(value, Expr) for value in values.flat)
    return Sizes(values, dtype) if is_open else values.astype(dtype)


@dataclass(frozen=True, eq=False)
class Quantised:
    """The real numbers `(values - zero) * scale`. A product may take them as integers."""

    values: Any
    scale: Any
    zero: Any
    axis: int  # along which `scale` and `zero` lie, if they are vectors
    dtype: str

    @cached_property
    def real(self) -> te.Tensor:
        x = tensor(self.values)
        scale, zero = (along(v, self.axis, x.ndim) for v in (self.scale, self.zero))
        return centred(x, zero).float().mul(scale).to(self.dtype)


@dataclass(frozen=True, eq=False)
class Codes:
    """An input of a type that `is_coded`, with the bits of each element in a uint8."""

    values: te.Tensor
    dtype: np.dtype


def is_coded(kind: np.dtype) -> bool:
    """Return whether `kind` is a float of 8 bits or fewer, or an integer of 4 or fewer."""
    return kind.itemsize == 1 and kind.name not in SUPPORTED


def decoded(value: Any) -> Any:
    """Return a value whose type `is_coded` in int8 or float32, and any other as it is."""
    if not isinstance(value, Codes | np.ndarray) or not is_coded(value.dtype):
        return value
    wide = "int8" if "int" in value.dtype.name else "float32"
    if isinstance(value, np.ndarray) and wide == "int8":
        return value.astype(wide)
    codes = value.values if isinstance(value, Codes) else constant(value.view("uint8"))
    meanings = constant(np.arange(256, dtype="uint8").view(value.dtype).astype(wide))
    return call("Tensor.__getitem__", meanings, (codes.int(),))


def along(vector: Any, axis: int, rank: int) -> Any:
    """Return a vector as a tensor that lies along `axis`. Any other tensor stays as it is."""
    if vector is None:
        return None
    if is_single(vector):
        return tensor(vector).reshape(())
    x = tensor(vector)
    return x if x.ndim > 1 else x.reshape(-1, *[1] * (rank - 1 - axis_of(axis, rank)))


def centred(x: Any, zero: Any) -> Any:
    """Return values less their zero point, which may be None. Integers become int32."""
    wide = "float32" if dtype(x) in FLOATS else "int32"
    return x.to(wide) if zero is None else x.to(wide).sub(zero.to(wide))


def is_single(value: Any) -> bool:
    return all(isinstance(size, int) and size == 1 for size in shape(value))


def shape(value: Any) -> Shape:
    inner = value.values if isinstance(value, Sizes | Quantised | Codes) else value
    return inner.shape if isinstance(inner, np.ndarray) else shape_of(tensor(inner))


def dtype(value: Any) -> str:
    return str(value.dtype)


def tensor(value: Any) -> Any:
    if isinstance(value, Codes | np.ndarray) and is_coded(value.dtype):
        raise UnsupportedError(f"{value.dtype} can only be cast or dequantised")
    if isinstance(value, np.ndarray):
        return constant(value)
    if isinstance(value, Sizes):
        flat = call("torch.as_tensor", fixed(Sizes(value.values.ravel(), "")), value.dtype)
        return flat.reshape(value.values.shape)
    if isinstance(value, tuple):
        raise UnsupportedError("a sequence of tensors is not supported here")
    return value.real if isinstance(value, Quantised) else value


def operand(value: Any) -> Any:
    return value if isinstance(value, Quantised) else tensor(value)


def fixed(value: Any) -> Any:
    """Return an attribute, or an input that is known at import, as a number or a tuple of them."""
    if isinstance(value, te.Tensor | Quantised | Codes):
        raise UnsupportedError(
            "an input that decides its shape or its form depends on data; make that an "
            "initialiser, or give the model's run-time dimensions as numbers"
        )
    if isinstance(value, Sizes | np.ndarray):
        return fixed((value.values if isinstance(value, Sizes) else value).tolist())
    if isinstance(value, list):
        return tuple(map(fixed, value))
    return sizes.from_index(value) if isinstance(value, Expr) else value
