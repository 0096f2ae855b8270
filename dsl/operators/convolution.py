"""Convolution (cross-correlation, as in PyTorch) for any number of spatial axes."""

import math
from collections.abc import Sequence

from tvm import te, tirx

from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.operators import arguments
from opkiln.dsl.operators.arguments import NUMERIC, Ints
from opkiln.dsl.operators.layouts import Layout, layout_of
from opkiln.dsl.operators.sizes import (
    Requirements,
    Shape,
    Size,
    equal,
    is_known,
    is_static,
    row_major,
    shape_of,
    show,
)
from opkiln.dsl.operators.windows import Padding, Window, slide


def conv(
    rank: int,
    x: te.Tensor,
    w: te.Tensor,
    bias: te.Tensor | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    layout: str = "NCHW",
) -> te.Tensor:
    """Convolve `x` with `w`, and add `bias`. Weights are OHWI for NHWC, and otherwise OIHW."""
    arguments.common_dtype(NUMERIC, x=x, w=w, **({} if bias is None else {"bias": bias}))
    groups = arguments.positive("groups", groups)
    image, requirements = layout_of(x, layout, rank), Requirements()
    filters = Layout(rank, image.channels_last, blocked=False)
    x_shape, w_shape = shape_of(x), shape_of(w)
    if w.ndim != rank + 2:
        raise ArgumentError(f"w has shape {show(w_shape)}; it must have rank {rank + 2}")
    for size in filters.spatial(w_shape):
        requirements.add(size >= 1, f"w has shape {show(w_shape)}; its kernel must not be empty")
    channels, (depth,) = image.channel(x_shape), filters.channel(w_shape)
    out_channels = _output_channels(channels, w_shape, depth, groups, requirements)
    windows = slide(
        image.spatial(x_shape),
        filters.spatial(w_shape),
        arguments.per_axis("stride", stride, rank),
        arguments.per_axis("dilation", dilation, rank),
        padding,
        requirements,
    )
    padded = _pad(x, image, windows)

    def correlate(*out: tirx.Expr) -> tirx.Expr:
        out_channel = image.channel(out)
        depth_axes, channel = _group_channels(out_channel, out_channels, channels, depth, groups)
        taps = [te.reduce_axis((0, window.kernel), f"k{i}") for i, window in enumerate(windows)]
        cells = [
            position * window.stride + tap.var * window.dilation
            for window, position, tap in zip(windows, image.spatial(out), taps, strict=True)
        ]
        within_group = row_major([c.var for c in depth_axes], [c.dom.extent for c in depth_axes])
        weight = filters.join(
            row_major(out_channel, out_channels), [within_group], [tap.var for tap in taps]
        )
        product = padded(*image.join(out[0], channel, cells)) * w(*weight)
        return te.sum(product, axis=[*depth_axes, *taps])

    shape = image.join(x_shape[0], out_channels, [window.count for window in windows])
    y = te.compute(shape, correlate, name="conv")
    if bias is None:
        return requirements.guard(y)
    requirements.add_shape("bias", bias, w_shape[:1], "one value per output channel")
    return requirements.guard(
        te.compute(
            shape, lambda *i: y(*i) + bias(row_major(image.channel(i), out_channels)), name="biased"
        )
    )


def _output_channels(
    channels: Shape, w_shape: Shape, depth: Size, groups: int, requirements: Requirements
) -> Shape:
    """Check that the channels of `x` and `w` agree, and return those of the output's shape."""
    count = w_shape[0]
    requirements.add(
        equal(math.prod(channels), depth * groups),
        f"x has {show(math.prod(channels))} channels; it must have {show(depth * groups)}, as "
        f"w of shape {show(w_shape)} takes {show(depth)} per group and groups is {groups}",
    )
    requirements.add(
        equal(count % groups, 0),
        f"groups is {groups}; it must divide the {show(count)} output channels of w",
    )
    if len(channels) == 1:
        return (count,)
    block = channels[1]
    requirements.add(block >= 1, f"x has channel blocks of {show(block)}; they must not be empty")
    requirements.add(
        equal(count % block, 0),
        f"w has {show(count)} output channels; it must have a multiple of the block, {show(block)}",
    )
    return (count // block, block)


def _group_channels(
    out_channel: Shape, out_channels: Shape, channels: Shape, depth: Size, groups: int
) -> tuple[list[tirx.IterVar], Shape]:
    """Return reduction axes over an output channel's group, and the index they give in `x`."""

    def over(*extents: Size) -> list[tirx.IterVar]:
        return [te.reduce_axis((0, extent), f"c{i}") for i, extent in enumerate(extents)]

    if groups == 1:
        axes = over(*channels)
        return axes, tuple(axis.var for axis in axes)
    filters_per_group = math.prod(out_channels) // groups
    if is_known(depth, 1) and is_known(filters_per_group, 1):
        return [], out_channel
    if is_known(filters_per_group, 0):
        group = 0
    else:
        group = row_major(out_channel, out_channels) // filters_per_group
    if len(channels) == 1:
        (axis,) = over(depth)
        return [axis], (group * depth + axis.var,)
    block = channels[1]
    if is_static(depth, block) and depth % block == 0:
        outer, inner = over(depth // block, block)
        return [outer, inner], (group * (depth // block) + outer.var, inner.var)
    (axis,) = over(depth)
    channel = group * depth + axis.var
    return [axis], (channel // block, channel % block)


def _pad(x: te.Tensor, layout: Layout, windows: Sequence[Window]) -> te.Tensor:
    if not any(window.starts_outside or window.ends_outside for window in windows):
        return x
    sizes = [w.before + w.size + (w.after if w.ends_outside else 0) for w in windows]

    def padded(*index: tirx.Expr) -> tirx.Expr:
        cells = [i - w.before for w, i in zip(windows, layout.spatial(index), strict=True)]
        real = [test for w, cell in zip(windows, cells, strict=True) for test in w.inside(cell)]
        value = x(*layout.with_spatial(index, cells))
        return te.if_then_else(tirx.all(*real), value, tirx.const(0, str(x.dtype)))

    return te.compute(layout.with_spatial(shape_of(x), sizes), padded, name="padded")
