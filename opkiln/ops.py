"""The built-in operators. Each runs on arrays and composes on `te.Tensor`s."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from tvm import te

from opkiln.dsl import marks, notation
from opkiln.dsl.notation.operands import constant
from opkiln.dsl.operators import (
    adaptive,
    backward,
    convolution,
    normalization,
    pooling,
    reductions,
    scans,
)
from opkiln.dsl.operators.attention import attention as _attention
from opkiln.dsl.operators.matmul import matmul as _matmul
from opkiln.dsl.operators.scatter import scatter as _scatter
from opkiln.dsl.te.trace import call_declaring
from opkiln.dsl.te.tracing.state import DECLARING
from opkiln.tools.jit.template import tensors_in
from opkiln.tools.op import op

__all__ = [
    "abs",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "amax",
    "amin",
    "arange",
    "argmax",
    "argmin",
    "attention",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "clamp",
    "compute",
    "concat",
    "constant",
    "conv1d",
    "conv2d",
    "conv3d",
    "cos",
    "cross_entropy",
    "cummax",
    "cumprod",
    "cumsum",
    "einsum",
    "elu",
    "embedding",
    "erf",
    "exp",
    "eye",
    "flip",
    "full",
    "gather",
    "gelu",
    "group_norm",
    "interpolate",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log",
    "log_softmax",
    "logcumsumexp",
    "logsumexp",
    "matmul",
    "max",
    "max_pool1d",
    "max_pool1d_with_index",
    "max_pool2d",
    "max_pool2d_with_index",
    "max_pool3d",
    "max_pool3d_with_index",
    "maximum",
    "maxpool_grad",
    "mean",
    "mean_ad",
    "min",
    "minimum",
    "norm",
    "normalize",
    "one_hot",
    "ones",
    "pad",
    "permute",
    "prod",
    "relu",
    "reshape",
    "rms_norm",
    "roll",
    "rsqrt",
    "scan",
    "scatter",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "split",
    "sqrt",
    "stack",
    "std",
    "stop_gradient",
    "sum",
    "tanh",
    "transpose",
    "tril",
    "triu",
    "var",
    "where",
    "zeros",
]


def _form(declaration: Callable[..., Any], rank: int, name: str) -> Callable[..., Any]:
    """Return an N-D declaration with its first argument, the number of spatial axes, fixed."""

    def form(*args: Any, **kwargs: Any) -> Any:
        return declaration(rank, *args, **kwargs)

    form.__name__ = form.__qualname__ = name
    form.__doc__ = declaration.__doc__
    form.__dict__["__signature__"] = inspect.signature(functools.partial(declaration, rank))
    return form


def _forms(declaration: Callable[..., Any], name: str) -> list[Any]:
    return [op(_form(declaration, rank, name.format(rank))) for rank in (1, 2, 3)]


max_pool1d, max_pool2d, max_pool3d = _forms(pooling.max_pool, "max_pool{}d")
max_pool1d_with_index, max_pool2d_with_index, max_pool3d_with_index = _forms(
    pooling.max_pool_with_index, "max_pool{}d_with_index"
)
avg_pool1d, avg_pool2d, avg_pool3d = _forms(pooling.avg_pool, "avg_pool{}d")
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = _forms(
    adaptive.adaptive_max_pool, "adaptive_max_pool{}d"
)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = _forms(
    adaptive.adaptive_avg_pool, "adaptive_avg_pool{}d"
)
conv1d, conv2d, conv3d = _forms(convolution.conv, "conv{}d")

sum = op(reductions.sum)
mean = op(reductions.mean)
max = op(reductions.max)
min = op(reductions.min)
argmax = op(reductions.argmax)
argmin = op(reductions.argmin)

cumsum = op(scans.cumsum)
cumprod = op(scans.cumprod)
logcumsumexp = op(scans.logcumsumexp)
cummax = op(scans.cummax)

matmul = op(_matmul)
attention = op(_attention)
softmax = op(normalization.softmax)
layer_norm = op(normalization.layer_norm)
scatter = op(_scatter)
stop_gradient = op(marks.stop_gradient)

maxpool_grad = op(backward.maxpool_grad)
mean_ad = op(backward.mean_ad)


def compute(shape: Any, formula: Callable[..., Any], name: str = "compute") -> Any:
    """Return `te.compute(shape, formula)`, with reductions anywhere in the formula."""
    return call_declaring(te.compute, (shape, formula, name), {})


def scan(
    step: Callable[[Any, Any], Any], init: Any, xs: Any, *, axis: int = 0, reverse: bool = False
) -> tuple[Any, Any]:
    """Return the last carry, and each `y` of `carry, y = step(carry, x)` stacked along `axis`.

    Each of `init`, `xs`, `carry` and `y` is a tensor or a tuple of them, and `y` may be None.
    """
    if DECLARING.get() or any(isinstance(t, te.Tensor) for t in tensors_in((init, xs))):
        options = {"axis": axis, "reverse": reverse}
        return call_declaring(scans.scan, (step, init, xs), options)
    results, count = _flat_scan(step, init, xs, axis, reverse), len(tensors_in(init))
    ys = results[count:]
    return scans.like(init, results[:count]), tuple(ys) if len(ys) > 1 else ys[0] if ys else None


@op
def _flat_scan(step: Any, init: Any, xs: Any, axis: int, reverse: bool) -> list[te.Tensor]:
    return tensors_in(scans.scan(step, init, xs, axis=axis, reverse=reverse))


def _notation(key: str) -> Any:
    """Return a function of the table as an op. It takes `axis` for `dim` too."""

    def form(*args: Any, **options: Any) -> Any:
        return notation.call(key, *args, **options)

    form.__name__ = form.__qualname__ = name = key.rpartition(".")[2]
    form.__doc__ = f"PyTorch's `{name}{inspect.signature(notation.FUNCTIONS[key])}`."
    return op(form)


@op
def log_softmax(x: te.Tensor, axis: int = -1, *, dim: int | None = None) -> te.Tensor:
    """Return the logarithm of `softmax(x, axis)`."""
    return notation.call("log_softmax", x, axis if dim is None else dim)


@op
def rms_norm(x: te.Tensor, weight: te.Tensor, eps: float = 1e-6) -> te.Tensor:
    """Return x / sqrt(mean(x * x) + eps) * weight, over the trailing axes of weight."""
    return notation.call("F.rms_norm", x, weight.shape, weight, eps)


@op
def cross_entropy(
    logits: te.Tensor, labels: te.Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> te.Tensor:
    """Return -log_softmax(logits) at each label, as PyTorch does: the classes are on axis 1."""
    return notation.call(
        "F.cross_entropy", logits, labels, ignore_index=ignore_index, reduction=reduction
    )


abs = _notation("abs")
exp = _notation("exp")
log = _notation("log")
sqrt = _notation("sqrt")
rsqrt = _notation("rsqrt")
sin = _notation("sin")
cos = _notation("cos")
tanh = _notation("tanh")
sigmoid = _notation("sigmoid")
erf = _notation("erf")
maximum = _notation("maximum")
minimum = _notation("minimum")
clamp = _notation("clamp")
where = _notation("torch.where")
relu = _notation("relu")
gelu = _notation("F.gelu")
silu = _notation("F.silu")
leaky_relu = _notation("F.leaky_relu")
elu = _notation("F.elu")
softplus = _notation("F.softplus")
reshape = _notation("reshape")
permute = _notation("permute")
transpose = _notation("transpose")
split = _notation("split")
flip = _notation("flip")
roll = _notation("roll")
tril = _notation("tril")
triu = _notation("triu")
concat = _notation("torch.concat")
stack = _notation("torch.stack")
pad = _notation("F.pad")
gather = _notation("gather")
embedding = _notation("F.embedding")
one_hot = _notation("F.one_hot")
arange = _notation("torch.arange")
full = _notation("torch.full")
zeros = _notation("torch.zeros")
ones = _notation("torch.ones")
eye = _notation("torch.eye")
amax = _notation("amax")
amin = _notation("amin")
prod = _notation("prod")
var = _notation("var")
std = _notation("std")
norm = _notation("norm")
logsumexp = _notation("logsumexp")
einsum = _notation("torch.einsum")
linear = _notation("F.linear")
normalize = _notation("F.normalize")
group_norm = _notation("F.group_norm")
interpolate = _notation("F.interpolate")
