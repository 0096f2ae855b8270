"""Convolutions and pools."""

import math
from typing import Any

from tvm import te

from opkiln.dsl.notation import call, sizes
from opkiln.dsl.notation.stages import stage
from opkiln.dsl.notation.table import refuse
from opkiln.dsl.operators import convolution, pooling
from opkiln.dsl.operators.sizes import Requirements, ceil_div, shape_of
from opkiln.dsl.operators.windows import slide
from opkiln.tools.models.onnx import values
from opkiln.tools.models.onnx.operators import quantised
from opkiln.tools.models.onnx.table import Fixed, Operand, Tensor, Value, define
from opkiln.tools.models.onnx.values import along, centred, tensor


def _geometry(
    plane: Any,
    kernel_shape: Any,
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
    auto_pad: str = "NOTSET",
) -> dict[str, Any]:
    """Return the stride, dilation and padding of a window, as `operators` takes them."""
    rank = len(plane)
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    padding: Any = list(zip(pads[:rank], pads[rank:], strict=True)) if pads else 0
    if auto_pad == "SAME_LOWER":
        axes = zip(map(sizes.fixed, plane), kernel_shape, strides, dilations, strict=True)
        totals = [max((ceil_div(n, s) - 1) * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in axes]
        padding = [(total - total // 2, total // 2) for total in totals]
    elif auto_pad not in ("NOTSET", ""):
        padding = {"SAME_UPPER": "same", "VALID": 0}.get(auto_pad, auto_pad)
    return {"stride": strides, "dilation": dilations, "padding": padding}


def _correlate(x: Any, w: Any, kernel_shape: Any = None, group: int = 1, **window: Any) -> Any:
    geometry = _geometry(shape_of(x)[2:], shape_of(w)[2:], **window)
    return convolution.conv(x.ndim - 2, x, w, groups=group, **geometry)


def _sums(a: values.Quantised, b: values.Quantised, **options: Any) -> Any:
    return _correlate(
        centred(tensor(a.values), along(a.zero, 0, 1)), quantised.weights(b), **options
    )


@define("Conv")
def conv(x: Operand, w: Operand, bias: Tensor = None, **options: Any) -> Any:
    if quantised.are_integers(x, w, 0, math.prod(values.shape(w)[1:])):
        y = quantised.rescaled(_sums(x, w, **options), x, w, 1)
    else:
        y = _correlate(tensor(x), tensor(w), **options)
    return y if bias is None else y.add(along(bias, 1, y.ndim))


@define("ConvInteger")
def integer_conv(
    x: Value, w: Value, x_zero: Value = None, w_zero: Value = None, **options: Any
) -> Any:
    a, b = quantised.of(x, None, x_zero, 1, "int32"), quantised.of(w, None, w_zero, 0, "int32")
    return _sums(a, b, **options)


@define("QLinearConv")
def quantised_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Tensor = None,
    **options: Any,
) -> Any:
    a, b = quantised.of(x, x_scale, x_zero, 1), quantised.of(w, w_scale, w_zero, 0)
    sums = _sums(a, b, **options)
    sums = sums if bias is None else sums.add(along(bias, 1, sums.ndim))
    return quantised.quantise(quantised.rescaled(sums, a, b, 1), scale, zero)


@define("ConvTranspose")
def transposed(
    x: Tensor,
    w: Tensor,
    bias: Tensor = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    rank, strides = x.ndim - 2, strides or (1,) * (x.ndim - 2)
    options = {"groups": group, "dilation": dilations or 1}
    y = call(f"F.conv_transpose{rank}d", x, w, None, strides, **options)
    extra, pads = output_padding or (0,) * rank, list(pads or (0,) * 2 * rank)
    if output_shape is None and auto_pad.startswith("SAME"):
        output_shape = [n * step for n, step in zip(shape_of(x)[2:], strides, strict=True)]
    for axis, size in enumerate(output_shape[-rank:] if output_shape else ()):
        total = sizes.simplest(shape_of(y)[2 + axis] + extra[axis] - size)
        half = max(sizes.fixed(total), 0) // 2
        pads[axis] = half if auto_pad == "SAME_UPPER" else max(total, 0) - half
        pads[rank + axis] = total - pads[axis]
    sides = [n for a in reversed(range(rank)) for n in (-pads[a], extra[a] - pads[rank + a])]
    y = call("F.pad", y, sides)
    return y if bias is None else y.add(along(bias, 1, y.ndim))


def _pool(x: Any, kernel_shape: Any, ceil_mode: int = 0, **window: Any) -> dict[str, Any]:
    # Automatic padding gives as many windows whichever way it rounds.
    rounds_up = bool(ceil_mode) and window.get("auto_pad", "NOTSET") in ("NOTSET", "")
    geometry = _geometry(shape_of(x)[2:], kernel_shape, **window)
    return {"kernel": kernel_shape, "ceil_mode": rounds_up, **geometry}


@define("MaxPool")
def max_pool(x: Tensor, *, storage_order: int = 0, outputs: int, **window: Any) -> Any:
    rank, (batch, channels, *plane) = x.ndim - 2, shape_of(x)
    if outputs == 1:
        return pooling.max_pool(rank, x, **_pool(x, **window))
    y, within = pooling.max_pool_with_index(rank, x, **_pool(x, **window))
    within = within.long()
    if storage_order:
        within = call("torch.arange", sizes.count(plane)).reshape(plane[::-1]).T.take(within)
    planes = call("torch.arange", batch * channels).reshape(batch, channels, *[1] * rank)
    return [y, planes.mul(sizes.count(plane)).add(within)]


@define("AveragePool")
def average_pool(x: Tensor, *, count_include_pad: int = 0, **window: Any) -> Any:
    options = _pool(x, **window)
    if count_include_pad and options["ceil_mode"] and max(options["dilation"]) > 1:
        refuse("count_include_pad with ceil_mode and dilations", "runtimes disagree on its divisor")
    if count_include_pad and isinstance(sides := options["padding"], list):
        spans = zip(sides, options["kernel"], options["dilation"], strict=True)
        if any(max(pair) > (k - 1) * gap for pair, k, gap in spans) and not options["ceil_mode"]:
            x, options["padding"] = call("F.pad", x, sum(sides[::-1], ())), 0
    return pooling.avg_pool(x.ndim - 2, x, count_include_pad=bool(count_include_pad), **options)


@define("Col2Im")
def fold(columns: Tensor, image_shape: Fixed, block_shape: Fixed, **window: Any) -> Any:
    """Return an image in which each cell is the sum of the taps that fell on it."""
    geometry, checks = _geometry(image_shape, block_shape, **window), Requirements()
    windows = slide(image_shape, block_shape, **geometry, requirements=checks)
    blocks = columns.unflatten(2, [w.count for w in windows]).unflatten(1, (-1, *block_shape))
    taps = [te.reduce_axis((0, size)) for size in block_shape]

    def cell(n: Any, c: Any, *place: Any) -> Any:
        starts = [(i - w.cell(0, k), w) for i, k, w in zip(place, taps, windows, strict=True)]
        tests = (te.all(s >= 0, s % w.stride == 0, s // w.stride < w.count) for s, w in starts)
        term = blocks(n, c, *taps, *(s // w.stride for s, w in starts))
        return te.sum(term, taps, where=te.all(*tests))

    return checks.guard(stage("fold", (*shape_of(blocks)[:2], *image_shape), cell))


@define("LpPool")
def norm_pool(x: Tensor, *, p: int = 2, **window: Any) -> Any:
    pool = pooling.Pool.over(x, x.ndim - 2, layout="NCHW", **_pool(x, **window))
    return pool.requirements.guard(pool.sums(x.abs().pow(p))).pow(1 / p)


def _plane(x: Any) -> tuple[int, ...]:
    if x.ndim < 3:
        refuse(f"an input of rank {x.ndim}", "give it a spatial axis")
    return tuple(range(2, x.ndim))


@define("GlobalAveragePool")
def global_average(x: Tensor) -> Any:
    return x.mean(_plane(x), True)


@define("GlobalMaxPool")
def global_max(x: Tensor) -> Any:
    return x.amax(_plane(x), True)
