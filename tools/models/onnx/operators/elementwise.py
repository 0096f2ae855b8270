"""Operators that work element by element."""

import functools
from typing import Any

import numpy as np

from opkiln.dsl.dtypes import FLOATS, SUPPORTED, itemsize, numpy_dtype
from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.notation import call
from opkiln.dsl.notation.stages import choose, pointwise
from opkiln.dsl.notation.table import refuse
from opkiln.tools.models.onnx import reading, values
from opkiln.tools.models.onnx.table import Fixed, Tensor, Value, define

_ALIKE = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Greater IsNaN
Less Log Log1p Mul Neg Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh"""
_RENAMED = {
    **{name: name.lower() for name in _ALIKE.split()},
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
    **{name: f"F.{name.lower()}" for name in ("HardSwish", "Mish", "Softplus", "Softsign")},
    **{"Equal": "eq", "GreaterOrEqual": "ge", "LessOrEqual": "le", "Where": "torch.where"},
}


def _renamed(name: str, key: str) -> None:
    @define(name)
    def form(*tensors: Tensor) -> Any:
        return call(key, *tensors)


def _repeated(name: str, key: str) -> None:
    @define(name)
    def form(*tensors: Tensor) -> Any:
        result = functools.reduce(functools.partial(call, key), tensors)
        return result.div(len(tensors)) if name == "Mean" else result


for _name, _key in _RENAMED.items():
    _renamed(_name, _key)
for _name, _key in {"Sum": "add", "Mean": "add", "Min": "minimum", "Max": "maximum"}.items():
    _repeated(_name, _key)


@define("Div")
def div(a: Tensor, b: Tensor) -> Any:
    return a.div(b, rounding_mode=None if values.dtype(a) in FLOATS else "trunc")


@define("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Any:
    if fmod:
        return a.fmod(b)
    return a.remainder(b).copysign(b) if values.dtype(a) in FLOATS else a.remainder(b)


@define("Pow")
def power(a: Tensor, b: Value) -> Any:
    is_number = isinstance(b, np.ndarray) and b.size == 1 and b.ndim <= a.ndim
    return a.pow(b.item() if is_number else values.tensor(b)).to(values.dtype(a))


@define("BitShift")
def shift(x: Tensor, count: Tensor, *, direction: str) -> Any:
    is_left, bits = direction == "LEFT", 8 * itemsize(values.dtype(x))
    is_inside = count.ge(0).logical_and(count.lt(bits))
    moved = call(f"bitwise_{'left' if is_left else 'right'}_shift", x, count.where(is_inside, 0))
    return moved.where(is_inside, 0 if is_left else x.lt(0).to(values.dtype(x)).neg())


@define("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    positive = x.isposinf().logical_and(bool(detect_positive))
    return positive.logical_or(x.isneginf().logical_and(bool(detect_negative)))


@define("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    # The other attributes concern only a cast to floats of 8 bits.
    return values.tensor(values.decoded(x)).to(reading.dtype_of(to))


@define("CastLike")
def cast_like(x: Value, other: Value, *, saturate: int = 1, round_mode: str = "up") -> Any:
    dtype = values.dtype(other)
    if values.dtype(x) == dtype:
        return x
    if dtype not in SUPPORTED:
        raise UnsupportedError(f"a cast to {dtype} is not supported")
    x = values.decoded(x)
    return x.astype(numpy_dtype(dtype)) if isinstance(x, np.ndarray) else values.tensor(x).to(dtype)


@define("Clip")
def clip(x: Tensor, min: Tensor = None, max: Tensor = None) -> Any:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


@define("Identity")
def identity(x: Value) -> Any:
    return x


@define("Dropout")
def dropout(x: Tensor, ratio: Fixed = 0.5, training_mode: Fixed = False, *, seed: int = 0) -> Any:
    if training_mode and ratio != 0:
        refuse("dropout in training", "export the model for inference")
    return [x, call("torch.ones_like", x, dtype="bool")]


@define("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Any:
    return call("F.gelu", x, approximate=approximate)


@define("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Any:
    return call("F.leaky_relu", x, alpha)


@define("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Any:
    return pointwise("prelu", lambda v, s: choose(v < 0, v * s, v), x, slope)


@define("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Any:
    return call("F.elu", x, alpha)


@define("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Any:
    return call("F.celu", x, alpha)


@define("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Any:
    return call("F.elu", x, alpha).mul(gamma)


@define("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return x.mul(alpha).add(beta).clamp(0, 1)


@define("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Any:
    return x.where(x.gt(alpha), 0)
