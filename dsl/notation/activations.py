"""Activation functions, softmax and dropout."""

import math
from typing import Any

from tvm import te, tirx

from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.notation import sizes
from opkiln.dsl.notation.operands import dtype_name, literal
from opkiln.dsl.notation.pointwise import clamped, expm1
from opkiln.dsl.notation.reductions import shifted_total
from opkiln.dsl.notation.stages import Formula, cast, choose, dtype_of, pointwise, require_floating
from opkiln.dsl.notation.table import define, refuse
from opkiln.dsl.operators import normalization
from opkiln.dsl.operators.sizes import equal, shape_of, show

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def log_sigmoid(v: Any) -> Any:
    return choose(v < 0, v - tirx.log1p(tirx.exp(v)), -tirx.log1p(tirx.exp(-v)))


def _activation(name: str, x: Any, formula: Formula) -> Any:
    require_floating(x)
    return pointwise(name, formula, x)


def _between(v: Any, low: float, high: float) -> Any:
    """Return `v` within bounds at which the gradient stops."""
    return choose(v <= low, low, choose(v >= high, high, v))


def _softplus(v: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return choose(v * beta > threshold, v, tirx.log1p(tirx.exp(v * beta)) / beta)


def _hardswish(v: Any) -> Any:
    return choose(v <= -3, 0, choose(v >= 3, v, v * (v + 3) / 6))


def _define(names: str, formula: Formula) -> None:
    define(names)(lambda x: _activation(names.split()[0].removeprefix("F."), x, formula))


_define("F.silu", lambda v: v * tirx.sigmoid(v))
_define("F.mish", lambda v: v * tirx.tanh(_softplus(v)))
_define("F.selu torch.selu", lambda v: _SELU_SCALE * choose(v > 0, v, _SELU_ALPHA * expm1(v)))
_define("F.relu6", lambda v: _between(v, 0, 6))
_define("F.hardsigmoid", lambda v: _between(v + 3, 0, 6) / 6)
_define("F.hardswish", _hardswish)
_define("F.softsign", lambda v: v / (1 + tirx.abs(v)))
_define("F.tanhshrink", lambda v: v - tirx.tanh(v))
_define("F.logsigmoid", log_sigmoid)


@define("relu F.relu")
def relu(x: Any) -> Any:
    return pointwise("relu", lambda v: tirx.Max(v, literal(0, dtype_of(v))), x)


@define("F.gelu")
def gelu(x: Any, *, approximate: str = "none") -> Any:
    if approximate == "none":
        return _activation("gelu", x, lambda v: 0.5 * v * (1 + tirx.erf(v * math.sqrt(0.5))))
    if approximate != "tanh":
        raise ArgumentError(f"approximate is {approximate!r}; it must be 'none' or 'tanh'")
    slope = math.sqrt(2 / math.pi)
    return _activation(
        "gelu", x, lambda v: 0.5 * v * (1 + tirx.tanh(slope * (v + 0.044715 * v * v * v)))
    )


@define("F.leaky_relu")
def leaky_relu(x: Any, negative_slope: float = 0.01) -> Any:
    return _activation("leaky_relu", x, lambda v: choose(v > 0, v, v * negative_slope))


@define("F.elu")
def elu(x: Any, alpha: float = 1.0) -> Any:
    return _activation("elu", x, lambda v: choose(v > 0, v, alpha * expm1(v)))


@define("F.celu torch.celu")
def celu(x: Any, alpha: float = 1.0) -> Any:
    return _activation("celu", x, lambda v: choose(v > 0, v, alpha * expm1(v / alpha)))


@define("F.softplus")
def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return _activation("softplus", x, lambda v: _softplus(v, beta, threshold))


@define("F.hardtanh")
def hardtanh(x: Any, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    if min_val > max_val:
        raise ArgumentError(f"min_val is {min_val}; it may be at most max_val, {max_val}")
    return pointwise("hardtanh", lambda v: _between(v, min_val, max_val), x)


@define("F.hardshrink")
def hardshrink(x: Any, lambd: float = 0.5) -> Any:
    return _activation("hardshrink", x, lambda v: choose(tirx.abs(v) <= lambd, 0, v))


@define("F.softshrink")
def softshrink(x: Any, lambd: float = 0.5) -> Any:
    return _activation("softshrink", x, lambda v: v - clamped(v, -lambd, lambd))


@define("F.threshold torch.threshold")
def thresholded(x: Any, threshold: float, value: float) -> Any:
    return pointwise("threshold", lambda v: choose(v <= threshold, value, v), x)


@define("F.prelu")
def prelu(x: Any, weight: Any) -> Any:
    slopes = weight.reshape((-1, *[1] * (x.ndim - 2)) if x.ndim > 1 else ())
    return pointwise("prelu", lambda v, w: choose(v > 0, v, v * w), x, slopes)


@define("F.glu")
def glu(x: Any, dim: int = -1) -> Any:
    size = shape_of(x)[sizes.axis_of(dim, x.ndim)]
    sizes.require(equal(size % 2, 0), f"axis {dim} has size {show(size)}; it must be even")
    return x.narrow(dim, 0, size // 2) * x.narrow(dim, size // 2, size // 2).sigmoid()


@define("softmax special.softmax")
def softmax(x: te.Tensor, dim: int, dtype: Any = None) -> te.Tensor:
    return normalization.softmax(cast(x, dtype and dtype_name(dtype)), sizes.axis_of(dim, x.ndim))


@define("log_softmax special.log_softmax")
def log_softmax(x: te.Tensor, dim: int, dtype: Any = None) -> te.Tensor:
    x = cast(x, dtype and dtype_name(dtype))
    require_floating(x)
    peak, _, total = shifted_total(x, sizes.axes_of(dim, x.ndim))
    return pointwise("log_softmax", lambda v, p, t: v - p - tirx.log(t), x, peak, total)


def _functional(name: str, function: Formula) -> None:
    @define(name)
    def form(x: te.Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Any:
        implied = 0 if x.ndim in (0, 1, 3) else 1
        return function(x, implied if dim is None else dim, dtype)


_functional("F.softmax", softmax)
_functional("F.log_softmax", log_softmax)
_functional("F.softmin", lambda x, dim, dtype: softmax(-x, dim, dtype))


@define("F.dropout F.dropout1d F.dropout2d F.dropout3d")
def dropout(x: te.Tensor, p: float = 0.5, training: bool = True) -> te.Tensor:
    if not 0 <= p <= 1:
        raise ArgumentError(f"p is {p}; it must be from 0 to 1")
    if training and p:
        refuse(
            f"dropout with p={p} in training",
            "a kernel draws no random numbers, so use eval(), or pass a mask as an argument",
        )
    return x


define("torch.dropout")(lambda x, p, train: dropout(x, p, train))
