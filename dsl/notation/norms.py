"""Normalisation layers."""

from collections.abc import Sequence
from typing import Any

from tvm import te, tirx

from opkiln.dsl.notation import sizes
from opkiln.dsl.notation.joins import padded
from opkiln.dsl.notation.reductions import vector_norm
from opkiln.dsl.notation.sizes import listed, require, require_shape
from opkiln.dsl.notation.stages import dtype_of, pointwise, require_floating
from opkiln.dsl.notation.table import define, refuse
from opkiln.dsl.notation.views import broadcast_tensors
from opkiln.dsl.operators.sizes import Shape, equal, shape_of, show

_EPSILONS = {"float64": 2.0**-52}  # and float32's for the rest, which are computed in it


@define("torch._weight_norm")
def weight_norm(v: Any, g: Any, dim: int = 0) -> te.Tensor:
    """Return the weight of a module under `torch.nn.utils.parametrizations.weight_norm`."""
    others = tuple(axis for axis in range(v.ndim) if axis != dim)
    return v * (g / (vector_norm(v, 2, others, True) if others else v.abs()))


def _affine(name: str, y: Any, scale: Any, weight: Any, bias: Any) -> te.Tensor:
    """Return `y * scale * weight + bias` in the dtype of `y`. The last two may be None."""

    def formula(v: Any, s: Any, *rest: Any) -> Any:
        v = v * s if weight is None else v * s * rest[0]
        return v if bias is None else v + rest[-1]

    given = [t for t in (weight, bias) if t is not None]
    return pointwise(name, formula, y, scale, *given, dtype=dtype_of(y))


def _inverse_root(variance: Any, eps: Any) -> te.Tensor:
    return pointwise("scale", lambda v, e: tirx.rsqrt(v + e), variance, eps)


def _centred(x: Any, axes: Sequence[int], eps: Any) -> tuple[Any, Any]:
    """Return `x` less its mean over `axes`, and the factor that gives that a variance of 1."""
    require_floating(x)
    centred = x - x.mean(tuple(axes), True)
    return centred, _inverse_root(centred.square().mean(tuple(axes), True), eps)


def _trailing(x: te.Tensor, shape: Shape, **parameters: Any) -> tuple[int, ...]:
    require(1 <= len(shape) <= x.ndim, f"normalized_shape is {show(shape)}; x must end with it")
    require_shape("the end of the input", shape_of(x)[-len(shape) :], shape)
    for name, parameter in parameters.items():
        if parameter is not None:
            require_shape(name, shape_of(parameter), shape)
    return tuple(range(x.ndim - len(shape), x.ndim))


def _by_channel(x: te.Tensor, *vectors: Any) -> list[Any]:
    require(x.ndim >= 2, f"the input has rank {x.ndim}; it must have a batch and channels")
    for vector in vectors:
        if vector is not None:
            require_shape("a vector of channels", shape_of(vector), shape_of(x)[1:2])
    return [v if v is None else v[(slice(None), *[None] * (x.ndim - 2))] for v in vectors]


@define("F.layer_norm torch.layer_norm")
def layer_norm(
    x: te.Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> te.Tensor:
    axes = _trailing(x, listed(normalized_shape), weight=weight, bias=bias)
    return _affine("layer_norm", *_centred(x, axes, eps), weight, bias)


@define("F.rms_norm torch.rms_norm")
def rms_norm(x: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> te.Tensor:
    axes, dtype = _trailing(x, listed(normalized_shape), weight=weight), require_floating(x)
    eps = _EPSILONS.get(dtype, 2.0**-23) if eps is None else eps
    return _affine("rms_norm", x, _inverse_root(x.square().mean(axes, True), eps), weight, None)


@define("F.group_norm")
def group_norm(
    x: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> te.Tensor:
    weight, bias = _by_channel(x, weight, bias)
    channels = shape_of(x)[1]
    require(equal(channels % num_groups, 0), f"{num_groups} groups must divide {show(channels)}")
    size = sizes.quotient(channels, num_groups)
    groups, axes = x.unflatten(1, (num_groups, size)), tuple(range(2, x.ndim + 1))
    centre = groups.mean(axes, True)
    scale = _inverse_root((groups - centre).square().mean(axes, True), eps)
    centre, scale = (t.squeeze(2).repeat_interleave(size, 1) for t in (centre, scale))
    return _affine("group_norm", x - centre, scale, weight, bias)


def _by_statistics(
    x: Any, running: Sequence[Any], weight: Any, bias: Any, axes: Any, eps: Any
) -> te.Tensor:
    """Normalise by the input's own statistics over `axes`, or for None, by the running ones."""
    weight, bias, mean, variance = _by_channel(x, weight, bias, *running)
    if axes is None:
        require(mean is not None and variance is not None, "give running_mean and running_var")
        centred = pointwise("centred", tirx.Sub, x, mean, dtype=require_floating(x))
        return _affine("batch_norm", centred, _inverse_root(variance, eps), weight, bias)
    if mean is not None or variance is not None:
        refuse(
            "updating running statistics",
            "a kernel changes no input, so use eval(), or track_running_stats=False",
        )
    return _affine("batch_norm", *_centred(x, axes, eps), weight, bias)


@define("F.batch_norm")
def batch_norm(
    x: te.Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: Any = 1e-5,
) -> te.Tensor:
    axes = (0, *range(2, x.ndim)) if training else None
    return _by_statistics(x, (running_mean, running_var), weight, bias, axes, eps)


@define("F.instance_norm")
def instance_norm(
    x: te.Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: Any = 1e-5,
) -> te.Tensor:
    require(x.ndim >= 3, f"the input has rank {x.ndim}; it must have a spatial axis")
    axes = range(2, x.ndim) if use_input_stats else None
    return _by_statistics(x, (running_mean, running_var), weight, bias, axes, eps)


@define("F.local_response_norm")
def local_response_norm(
    x: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> te.Tensor:
    from_last = (*[0, 0] * (x.ndim - 2), size // 2, (size - 1) // 2)
    return x / (padded(x.square(), from_last).unfold(1, size, 1).mean(-1) * alpha + k) ** beta


@define("F.normalize")
def normalize(x: Any, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> te.Tensor:
    return x / vector_norm(x, p, dim, True).clamp_min(eps)


@define("F.cosine_similarity")
def cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> te.Tensor:
    a, b = broadcast_tensors(x1, x2)
    return (normalize(a, 2, dim, eps) * normalize(b, 2, dim, eps)).sum(dim)
