"""Convolutions and pools with PyTorch's arguments, over the declarations in `operators`."""

import math
from collections.abc import Callable
from typing import Any

from tvm import te, tirx

from opkiln.dsl import marks
from opkiln.dsl.notation import sizes
from opkiln.dsl.notation.joins import padded
from opkiln.dsl.notation.operands import literal
from opkiln.dsl.notation.sizes import listed, require, require_shape
from opkiln.dsl.notation.stages import cast, common_dtype, dtype_of, stage, view
from opkiln.dsl.notation.table import define, refuse
from opkiln.dsl.operators import adaptive, convolution, pooling
from opkiln.dsl.operators.sizes import Size, equal, shape_of, show, wide


def _each(name: str, value: Any, rank: int) -> tuple[int, ...]:
    values = tuple(map(sizes.fixed, listed(value)))
    require(len(values) in (1, rank), f"{name} is {value}; it must be one integer, or {rank}")
    return values * (rank // len(values))


def _batched(x: Any, rank: int, function: Callable[[Any], Any]) -> Any:
    """Apply a function of a batch to `x`, which may be a single image."""
    require(x.ndim - rank in (1, 2), f"the input has rank {x.ndim}; use {rank + 1} or {rank + 2}")
    if x.ndim == rank + 2:
        return function(x)
    result = function(x[None])
    return tuple(y.squeeze(0) for y in result) if isinstance(result, tuple) else result.squeeze(0)


def _convolutions(rank: int) -> None:
    @define(f"F.conv{rank}d")
    def conv(
        x: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Size = 1,
    ) -> te.Tensor:
        dtype = common_dtype(x, weight)
        tensors = cast(weight, dtype), None if bias is None else cast(bias, dtype)
        options: dict[str, Any] = {
            "stride": _each("stride", stride, rank),
            "padding": padding if isinstance(padding, str) else _each("padding", padding, rank),
            "dilation": _each("dilation", dilation, rank),
            "groups": sizes.fixed(groups),
        }
        return _batched(
            cast(x, dtype), rank, lambda v: convolution.conv(rank, v, *tensors, **options)
        )

    @define(f"F.conv_transpose{rank}d")
    def transposed(
        x: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: Size = 1,
        dilation: Any = 1,
    ) -> te.Tensor:
        given = stride, padding, output_padding, dilation
        names = "stride", "padding", "output_padding", "dilation"
        axes = list(zip(*map(_each, names, given, [rank] * 4), strict=True))
        require(weight.ndim == rank + 2, f"weight has rank {weight.ndim}; use {rank + 2}")
        y = _batched(x, rank, lambda v: _transposed(v, weight, sizes.fixed(groups), axes))
        return y if bias is None else y + bias[(slice(None), *[None] * rank)]


def _transposed(x: te.Tensor, w: te.Tensor, groups: int, axes: list[Any]) -> te.Tensor:
    (batch, channels, *plane), (_, filters, *kernel) = shape_of(x), shape_of(w)
    require_shape("weight", shape_of(w), (channels, filters, *kernel))
    require(equal(channels % groups, 0), f"{groups} groups must divide {show(channels)} channels")
    depth, dtype = sizes.quotient(channels, groups), common_dtype(x, w)

    def element(n: Any, f: Any, *out: Any) -> Any:
        c, *taps = (te.reduce_axis((0, wide(size)), "k") for size in (depth, *kernel))
        channel, own = (c.var, f) if groups == 1 else (f // filters * depth + c.var, f % filters)
        cells, tests = [], []
        for i, tap, size, (step, pad, _, gap) in zip(out, taps, plane, axes, strict=True):
            reach = i + pad - tap.var * gap
            cells.append(reach // step)
            tests += [equal(reach % step, 0), reach >= 0, reach < size * step]
        value = te.if_then_else(te.all(*tests), x(n, channel, *cells), literal(0, dtype_of(x)))
        weight = w(channel, own, *(tap.var for tap in taps))
        return te.sum(literal(value, dtype) * literal(weight, dtype), [c, *taps])

    extents = [
        (size - 1) * step - 2 * pad + gap * (k - 1) + more + 1
        for size, k, (step, pad, more, gap) in zip(plane, kernel, axes, strict=True)
    ]
    return stage("conv_transpose", (batch, filters * groups, *extents), element, marks.IN_RANGE)


def _geometry(rank: int, kernel_size: Any, stride: Any, padding: Any) -> list[Any]:
    kernel = _each("kernel_size", kernel_size, rank)
    steps = kernel if stride in (None, ()) else _each("stride", stride, rank)
    return [kernel, steps, _each("padding", padding, rank)]


def _pools(rank: int) -> None:
    @define(f"F.max_pool{rank}d F.max_pool{rank}d_with_indices torch.max_pool{rank}d")
    def max_pool(
        x: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        geometry = _geometry(rank, kernel_size, stride, padding)
        options: Any = {"dilation": _each("dilation", dilation, rank), "ceil_mode": ceil_mode}
        pool: Any = pooling.max_pool_with_index if return_indices else pooling.max_pool
        result = _batched(x, rank, lambda v: pool(rank, v, *geometry, **options))
        return (result[0], cast(result[1], "int64")) if return_indices else result

    @define(f"F.avg_pool{rank}d")
    def avg_pool(
        x: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> te.Tensor:
        kernel, steps, pads = _geometry(rank, kernel_size, stride, padding)

        def pooled(v: te.Tensor) -> te.Tensor:
            if divisor_override is None:
                options: Any = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
                return pooling.avg_pool(rank, v, kernel, steps, pads, **options)
            pool = pooling.Pool.over(v, rank, kernel, steps, pads, 1, ceil_mode, "NCHW")
            return pool.requirements.guard(pool.sums(v)) / divisor_override

        return _batched(x, rank, pooled)

    @define(f"F.lp_pool{rank}d")
    def lp_pool(
        x: Any, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False
    ) -> te.Tensor:
        if math.isinf(norm_type):
            refuse("an infinite norm_type", "use max_pool on abs(x)")
        mean = avg_pool(x**norm_type, kernel_size, stride, 0, ceil_mode)
        count = math.prod(_each("kernel_size", kernel_size, rank))
        return (mean.sign() * mean.abs().relu() * count) ** (1 / norm_type)

    def counts(output_size: Any) -> Any:
        return tuple(n if n is None else sizes.fixed(n) for n in listed(output_size))

    @define(f"F.adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(x: Any, output_size: Any) -> te.Tensor:
        return _batched(x, rank, lambda v: adaptive.adaptive_avg_pool(rank, v, counts(output_size)))

    @define(f"F.adaptive_max_pool{rank}d F.adaptive_max_pool{rank}d_with_indices")
    def adaptive_max_pool(x: Any, output_size: Any, return_indices: bool = False) -> te.Tensor:
        if return_indices:
            refuse("return_indices", f"use max_pool{rank}d")
        return _batched(x, rank, lambda v: adaptive.adaptive_max_pool(rank, v, counts(output_size)))


for _rank in (1, 2, 3):
    _convolutions(_rank)
    _pools(_rank)


@define("F.unfold")
def unfold(
    x: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> te.Tensor:
    kernel, steps, (top, left) = _geometry(2, kernel_size, stride, padding)
    gaps = _each("dilation", dilation, 2)

    def columns(image: te.Tensor) -> te.Tensor:
        image = padded(image, (left, left, top, top))
        batch, channels, *plane = shape_of(image)
        rooms = [n - g * (k - 1) for n, k, g in zip(plane, kernel, gaps, strict=True)]
        require(tirx.all(*(wide(n) >= 1 for n in rooms)), "the kernel must fit the padded input")
        counts = [(room - 1) // step + 1 for room, step in zip(rooms, steps, strict=True)]

        def position(n: Any, c: Any, r: Any, s: Any, i: Any, j: Any) -> Any:
            return n, c, i * steps[0] + r * gaps[0], j * steps[1] + s * gaps[1]

        blocks = view("unfold", image, (batch, channels, *kernel, *counts), position)
        return blocks.flatten(4).flatten(1, 3)

    return _batched(x, 2, columns)
