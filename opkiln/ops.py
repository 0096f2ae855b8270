"""The built-in operators. Each runs on arrays and composes on `te.Tensor`s."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from opkiln.dsl import marks
from opkiln.dsl.operators import adaptive, backward, convolution, normalization, pooling, reductions
from opkiln.dsl.operators.matmul import matmul as _matmul
from opkiln.dsl.operators.scatter import scatter as _scatter
from opkiln.tools.op import op

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "argmax",
    "argmin",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "layer_norm",
    "matmul",
    "max",
    "max_pool1d",
    "max_pool1d_with_index",
    "max_pool2d",
    "max_pool2d_with_index",
    "max_pool3d",
    "max_pool3d_with_index",
    "maxpool_grad",
    "mean",
    "mean_ad",
    "min",
    "scatter",
    "softmax",
    "stop_gradient",
    "sum",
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

matmul = op(_matmul)
softmax = op(normalization.softmax)
layer_norm = op(normalization.layer_norm)
scatter = op(_scatter)
stop_gradient = op(marks.stop_gradient)

maxpool_grad = op(backward.maxpool_grad)
mean_ad = op(backward.mean_ad)
