"""Operators that ask for shapes, make tensors or rearrange them."""

import math
from typing import Any

import numpy as np
from tvm import te

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.notation import call, sizes
from opkiln.dsl.notation.sizes import axes_of, axis_of, listed, replaced, require
from opkiln.dsl.notation.stages import view
from opkiln.dsl.notation.table import refuse
from opkiln.dsl.operators.sizes import (
    Size,
    ceil_div,
    equal,
    is_known,
    is_static,
    larger,
    shape_of,
    show,
    smaller,
    wide,
)
from opkiln.tools.models.onnx import reading, values
from opkiln.tools.models.onnx.table import Fixed, Tensor, Value, define

_FAR = 2**24  # exporters write "to the end" as some number beyond this


@define("Constant")
def literal(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Any:
    if value is not None:
        return value
    if value_float is not None or value_floats is not None:
        return np.array(value_floats if value_float is None else value_float, "float32")
    return np.array(value_ints if value_int is None else value_int, "int64")


@define("Shape")
def shape_as_value(x: Value, *, start: int = 0, end: int | None = None) -> Any:
    return values.known([sizes.as_index(n) for n in values.shape(x)[start:end]], "int64")


@define("Size")
def size_as_value(x: Value) -> Any:
    return values.known(sizes.as_index(math.prod(values.shape(x))), "int64")


@define("ConstantOfShape")
def filled(shape: Fixed, *, value: Any = None) -> Any:
    return expand(values.tensor(np.zeros((), "f4") if value is None else value.reshape(())), shape)


@define("Range")
def arange(start: Value, limit: Fixed, delta: Fixed, *, stash_type: int = 1) -> Any:
    dtype, (first,), (last,) = values.dtype(start), listed(values.fixed(start)), listed(limit)
    (step,) = listed(delta)
    if isinstance(first, int | float) and isinstance(last, int | float):
        last = last if (last - first) * step > 0 else first
    bounds = [float(v) if dtype in FLOATS else v for v in (first, last, step)]
    return call("torch.arange", *bounds, dtype=dtype)


@define("EyeLike")
def eye(x: Value, *, dtype: int = 0, k: int = 0) -> Any:
    chosen = reading.dtype_of(dtype) if dtype else values.dtype(x)
    return call("torch.ones", values.shape(x), dtype=chosen).triu(k).tril(k)


@define("Reshape")
def reshape(x: Tensor, shape: Fixed, *, allowzero: int = 0) -> Any:
    copies = [is_known(size, 0) and not allowzero for size in shape]
    return x.reshape([shape_of(x)[i] if copies[i] else size for i, size in enumerate(shape)])


@define("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Any:
    return x.reshape(sizes.count(shape_of(x)[:axis]), sizes.count(shape_of(x)[axis:]))


@define("Transpose")
def transpose(x: Tensor, *, perm: Any = None) -> Any:
    return x.T if perm is None else x.permute(perm)


@define("Unsqueeze")
def unsqueeze(x: Tensor, axes: Fixed) -> Any:
    for axis in sorted(axes_of(axes, x.ndim + len(listed(axes)))):
        x = x.unsqueeze(axis)
    return x


@define("Squeeze")
def squeeze(x: Tensor, axes: Fixed = None) -> Any:
    if axes is None:
        return x.squeeze()
    for axis in sorted(axes_of(axes, x.ndim), reverse=True):
        require(equal(shape_of(x)[axis], 1), f"axis {axis} of {show(shape_of(x))} must be 1")
        x = x.select(axis, 0)
    return x


@define("Expand")
def expand(x: Tensor, shape: Fixed) -> Any:
    return x.expand(sizes.broadcast(shape_of(x), shape)[0])


@define("Tile")
def tile(x: Tensor, repeats: Fixed) -> Any:
    return x.repeat(repeats)


@define("Concat")
def concat(*parts: Tensor, axis: int) -> Any:
    return call("torch.cat", parts, axis)


@define("Split")
def split(
    x: Tensor, split: Fixed = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> Any:
    if split is None:
        size = shape_of(x)[axis]
        length = ceil_div(size, outputs)
        split = [larger(smaller(length, size - i * length), 0) for i in range(outputs)]
    return list(x.split(split, axis))


@define("SplitToSequence")
def to_sequence(x: Tensor, split: Fixed = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    return x.unbind(axis) if split is None and not keepdims else x.split(split or 1, axis)


@define("SequenceAt")
def from_sequence(sequence: Value, position: Fixed) -> Any:
    return sequence[listed(position)[0]]


def _bound(given: Size, size: Size, low: int, high: Size) -> Size:
    """Return a slice's bound, counted from the front and within `low` and `high`."""
    if is_static(given, size):
        return min(max(given + size if given < 0 else given, low), high)
    if is_static(given) and abs(given) >= _FAR:
        if abs(given) < 2**59:
            require(size < abs(given), f"the axis must be shorter than {abs(given)}")
        return high if given > 0 else low
    is_from_end = given < 0 if is_static(given) else sizes.is_usually_negative(given)
    message = f"the bound {show(given)} of a slice must lie within its axis, of size {show(size)}"
    if is_from_end:
        require(given < 0, message)
    position = given + size if is_from_end else given
    if not sizes.expect(position >= (low if is_from_end else 0), message):
        return low
    return position if sizes.expect(position <= high, message) else high


@define("Slice")
def sliced(x: Tensor, starts: Fixed, ends: Fixed, axes: Fixed = None, steps: Fixed = None) -> Any:
    axes = range(len(starts)) if axes is None else axes_of(axes, x.ndim)
    shape, moves = list(shape_of(x)), {}
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        size, step = shape[axis], sizes.fixed(step)
        require(step != 0, "a step is 0")
        last = size if step > 0 else size - 1
        start, end = _bound(start, size, 0, last), _bound(end, size, -(step < 0), last)
        span = sizes.simplest(end - start if step > 0 else start - end)
        is_taken = sizes.expect(span >= 0, "a slice must not end before it starts")
        shape[axis], moves[axis] = ceil_div(span, abs(step)) if is_taken else 0, (start, step)

    def position(*i: Any) -> list[Any]:
        return [moves[a][0] + k * moves[a][1] if a in moves else k for a, k in enumerate(i)]

    return view("slice", x, shape, position)


@define("Pad")
def pad(
    x: Tensor, pads: Fixed, value: Tensor = None, axes: Fixed = None, *, mode: str = "constant"
) -> Any:
    axes = range(x.ndim) if axes is None else axes_of(axes, x.ndim)
    sides = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    if mode == "constant":
        flat = [side for axis in reversed(range(x.ndim)) for side in sides.get(axis, (0, 0))]
        fill = value.reshape(()) if isinstance(value, te.Tensor) else value
        return call("F.pad", x, flat, value=fill)
    if mode not in ("edge", "reflect", "wrap"):
        refuse(f"the mode {mode!r}", "use constant, edge, reflect or wrap")
    for axis, (before, after) in sides.items():
        x = _repeating(x, axis, before, after, mode)
    return x


def _repeating(x: Any, axis: int, before: Size, after: Size, mode: str) -> Any:
    """Pad one axis with its own elements. Unlike PyTorch's, the padding may be wider than it."""
    cuts = [-side if is_static(side) and side < 0 else 0 for side in (before, after)]
    x = x.narrow(axis, cuts[0], shape_of(x)[axis] - sum(cuts)) if any(cuts) else x
    before, after = before + cuts[0], after + cuts[1]
    if is_known(before, 0) and is_known(after, 0):
        return x
    size = shape_of(x)[axis]
    for condition in (before >= 0, after >= 0, size >= 1):
        require(condition, "the padded axis must not be empty, nor a pad negative")
    is_narrow = is_static(before, after) and (not is_static(size) or max(before, after) < size)
    if mode == "edge" or is_narrow:
        names = {"edge": "replicate", "reflect": "reflect", "wrap": "circular"}
        return call("F.pad", x, [0, 0] * (x.ndim - 1 - axis) + [before, after], names[mode])

    def position(*i: Any) -> Any:
        period = wide(size if mode == "wrap" else larger(2 * size - 2, 1))
        cell = (i[axis] - before) % period
        return replaced(i, axis, cell if mode == "wrap" else te.min(cell, period - cell))

    return view("padded", x, replaced(shape_of(x), axis, before + size + after), position)


@define("Trilu")
def triangle(x: Tensor, k: Fixed = 0, *, upper: int = 1) -> Any:
    return call("triu" if upper else "tril", x, *listed(k))


@define("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Any:
    x = x if mode == "CRD" else call("F.channel_shuffle", x, blocksize**2)
    return call("F.pixel_shuffle", x, blocksize)


@define("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Any:
    y = call("F.pixel_unshuffle", x, blocksize)
    return y if mode == "CRD" else call("F.channel_shuffle", y, shape_of(x)[axis_of(1, x.ndim)])
