"""The table of ATen's operators, by name. PyTorch decomposes others into these."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from opkiln.dsl.notation import FUNCTIONS, call
from opkiln.dsl.notation.sizes import axis_of
from opkiln.dsl.notation.table import refuse
from opkiln.dsl.operators.scatter import scatter
from opkiln.dsl.operators.sizes import shape_of

Function = TypeVar("Function", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}

# Notation has these under the same name, and takes the same arguments.
_ALIKE = """abs acos acosh add addmm amax amin any argmax argmin asin asinh atan atan2 atanh
avg_pool2d avg_pool3d baddbmm bilinear bitwise_and bitwise_not bitwise_or bitwise_xor bmm cat cdist
ceil clamp clamp_max clamp_min clone copy cos cosh cummax cummin cumprod cumsum diagonal div eq erf
exp exp2 expm1 flip floor floor_divide fmod gather ge gelu gt hardsigmoid hardswish hardtanh
index_select isinf isnan le leaky_relu linear log log10 log1p log2 logcumsumexp logical_and
logical_not logical_or logical_xor lt masked_fill matmul max maximum mean min minimum mm mul ne neg
one_hot permute pow prod reciprocal relu remainder repeat round rsqrt scaled_dot_product_attention
scatter scatter_add scatter_reduce select sigmoid sign silu sin sinh sort split split_with_sizes
sqrt squeeze sub sum t tan tanh topk transpose tril triu trunc unbind unsqueeze var var_mean view
where"""
_RENAMED = {
    **{"_unsafe_view": "reshape", "_to_copy": "Tensor.to", "alias": "Tensor.contiguous"},
    **dict.fromkeys(("detach", "lift_fresh_copy"), "clone"),
    **{f"_adaptive_avg_pool{n}d": f"F.adaptive_avg_pool{n}d" for n in (2, 3)},
    **{name: f"torch.{name}" for name in ("arange", "full", "full_like", "scalar_tensor")},
    **{"linalg_vector_norm": "linalg.vector_norm", "empty": "torch.empty"},
    "true_divide": "div",
    "unfold": "Tensor.unfold",
    "prims::convert_element_type": "Tensor.to",
}


def define(names: str) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        assert OPERATORS.keys().isdisjoint(names.split()), names
        OPERATORS.update(dict.fromkeys(names.split(), function))
        return function

    return enter


for _name in _ALIKE.split():
    _key = next(k for home in ("", "torch.", "F.", "Tensor.") if (k := home + _name) in FUNCTIONS)
    define(_name)(functools.partial(call, _key))
for _name, _key in _RENAMED.items():
    define(_name)(functools.partial(call, _key))

define("expand")(lambda x, size, *, implicit=False: x.expand(size))
define("embedding")(lambda weight, indices, *for_gradients: call("F.embedding", indices, weight))
define("constant_pad_nd")(lambda x, pad, value=0: call("F.pad", x, pad, value=value))
define("_softmax")(lambda x, dim, widens: x.softmax(dim, "float32" if widens else None))
define("_log_softmax")(lambda x, dim, widens: x.log_softmax(dim, "float32" if widens else None))


def _key_of(x: Any, dim: int, part: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis_of(dim, x.ndim), part)


@define("slice")
def sliced(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    return call("Tensor.__getitem__", x, _key_of(x, dim, slice(start, end, step)))


@define("slice_scatter")
def slice_scatter(
    x: Any, source: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Any:
    return call("Tensor.__setitem__", x, _key_of(x, dim, slice(start, end, step)), source)


@define("select_scatter")
def select_scatter(x: Any, source: Any, dim: int, index: Any) -> Any:
    return call("Tensor.__setitem__", x, _key_of(x, dim, index), source)


def _subscript(indices: Any) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@define("index _unsafe_index")
def indexed(x: Any, indices: Any) -> Any:
    return call("Tensor.__getitem__", x, _subscript(indices))


@define("index_put _unsafe_index_put")
def index_put(x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    return call("index_put", x, _subscript(indices), values, accumulate)


@define("embedding_dense_backward")
def embedding_gradient(head: Any, indices: Any, rows: Any, padding: int, by_count: bool) -> Any:
    if by_count:
        refuse("scale_grad_by_freq", "leave it out")
    head = head if padding < 0 else head.masked_fill(indices.eq(padding).unsqueeze(-1), 0)
    terms = head.reshape(-1, shape_of(head)[-1])
    return scatter(terms, indices.flatten(), (rows, shape_of(head)[-1]))


@define("elu")
def elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return x.where(x.gt(0), x.mul(input_scale).expm1().mul(alpha)).mul(scale)


@define("grid_sampler_2d")
def grid_sample(x: Any, grid: Any, mode: int, padding: int, align_corners: bool) -> Any:
    names = ("bilinear", "nearest", "bicubic")[mode], ("zeros", "border", "reflection")[padding]
    return call("F.grid_sample", x, grid, *names, align_corners)


def _interpolation(name: str, mode: str) -> None:
    @define(f"upsample_{name}")
    def resize(x: Any, size: Any, *rest: Any) -> Any:
        corners, scales = (None, rest) if mode == "nearest" else (rest[0], rest[1:])
        if size is None:
            return call("F.interpolate", x, None, scales[0], mode, corners)
        if any(scale is not None and scale != int(scale) for scale in scales):
            return call("F.interpolate", x, None, scales, mode, corners)
        return call("F.interpolate", x, size, None, mode, corners)


_interpolation("nearest2d", "nearest")
_interpolation("bilinear2d", "bilinear")
