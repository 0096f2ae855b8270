"""Functions that join, pad, repeat and mask tensors."""

import itertools
from typing import Any

from tvm import te, tirx

from opkiln.dsl import marks
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError
from opkiln.dsl.notation import sizes, views
from opkiln.dsl.notation.operands import literal
from opkiln.dsl.notation.sizes import axis_of, listed, replaced, require, spread
from opkiln.dsl.notation.stages import cast, common_dtype, dtype_of, stage, view
from opkiln.dsl.notation.table import define, refuse
from opkiln.dsl.operators.sizes import Size, is_known, is_static, shape_of, show, wide


def _tensors(tensors: Any) -> tuple[te.Tensor, ...]:
    if not (isinstance(tensors, tuple) and tensors) or not all(
        isinstance(tensor, te.Tensor) for tensor in tensors
    ):
        raise ArgumentTypeError(f"tensors is {tensors!r}; it must be a list of one or more tensors")
    return tensors


@define("torch.cat torch.concat torch.concatenate")
def cat(tensors: Any, dim: int = 0) -> te.Tensor:
    dtype = common_dtype(*_tensors(tensors))
    # PyTorch skips an empty vector, whatever the others' rank.
    kept = [x for x in tensors if x.ndim != 1 or not is_known(shape_of(x)[0], 0)] or tensors[:1]
    require(kept[0].ndim > 0, "a 0-d tensor has no axis to join along; use torch.stack")
    shape, axis = shape_of(kept[0]), axis_of(dim, kept[0].ndim)
    for x in kept:
        own = shape_of(x)
        sizes.require_shape("a tensor", own, replaced(shape, axis, *own[axis : axis + 1] or [1]))
    parts = [cast(x, dtype) for x in kept if not is_known(shape_of(x)[axis], 0)]
    starts = list(itertools.accumulate((shape_of(x)[axis] for x in parts), initial=0))

    def among(first: int, end: int, i: Any) -> Any:
        if end - first == 1:
            return parts[first](*replaced(i, axis, i[axis] - starts[first]))
        middle = (first + end) // 2
        return te.if_then_else(
            i[axis] < starts[middle], among(first, middle, i), among(middle, end, i)
        )

    def element(*i: Any) -> Any:
        return among(0, len(parts), i) if parts else literal(0, dtype)

    return stage("cat", replaced(shape, axis, starts[-1]), element, marks.IN_RANGE)


@define("torch.stack")
def stack(tensors: Any, dim: int = 0) -> te.Tensor:
    for x in _tensors(tensors):
        sizes.require_shape("a tensor", shape_of(x), shape_of(tensors[0]))
    return cat(tuple(views.unsqueeze(x, dim) for x in tensors), dim)


@define("torch.hstack")
def hstack(tensors: Any) -> te.Tensor:
    return cat(tuple(views.at_least(x, 1) for x in tensors), int(tensors[0].ndim > 1))


@define("torch.column_stack")
def column_stack(tensors: Any) -> te.Tensor:
    return cat(tuple(x if x.ndim > 1 else views.flatten(x)[:, None] for x in tensors), 1)


define("torch.vstack")(lambda tensors: cat(tuple(views.at_least(x, 2) for x in tensors)))
define("torch.dstack")(lambda tensors: cat(tuple(views.at_least(x, 3) for x in tensors), 2))


@define("Tensor.repeat")
def repeat(x: te.Tensor, *given: Any, repeats: Any = None) -> te.Tensor:
    counts = views.checked_shape(spread(given, repeats))
    require(len(counts) >= x.ndim, f"repeats is {show(counts)}; give one for each axis")
    lead, shape = len(counts) - x.ndim, shape_of(x)
    pairs = list(zip(shape, counts[lead:], strict=True))

    def position(*i: Any) -> list[Any]:
        return [
            k if is_known(count, 1) or is_known(size, 0) else k % size
            for k, (size, count) in zip(i[lead:], pairs, strict=True)
        ]

    return view("repeat", x, (*counts[:lead], *(size * count for size, count in pairs)), position)


@define("tile")
def tile(x: te.Tensor, *given: Any, dims: Any = None) -> te.Tensor:
    counts = spread(given, dims)
    return repeat(x, (*[1] * (x.ndim - len(counts)), *counts))


@define("repeat_interleave")
def repeat_interleave(
    x: te.Tensor, repeats: Size, dim: int | None = None, *, output_size: Size = None
) -> te.Tensor:
    if isinstance(repeats, te.Tensor):
        refuse("a tensor of repeats, which makes a shape from data,", "give one number")
    x, axis = (views.flatten(x), 0) if dim is None else (x, axis_of(dim, x.ndim))
    shape = views.checked_shape(replaced(shape_of(x), axis, shape_of(x)[axis] * repeats))
    if output_size is not None:
        sizes.require_shape("the repeated axis", shape[axis : axis + 1], (output_size,))
    step = 1 if is_known(repeats, 0) else repeats
    return view("repeat", x, shape, lambda *i: replaced(i, axis, i[axis] // step))


@define("roll")
def roll(x: te.Tensor, shifts: Any, dims: Any = None) -> te.Tensor:
    if dims in (None, ()):
        return views.reshape(roll(views.flatten(x), shifts, 0), shape_of(x))
    require(len(listed(shifts)) == len(listed(dims)), "give one shift for each of dims")
    for shift, dim in zip(listed(shifts), listed(dims), strict=True):
        size = shape_of(x)[axis_of(dim, x.ndim)]
        if not is_known(size, 0):
            moved = shift % size
            x = cat(views.split(x, (size - moved, moved), dim)[::-1], dim)
    return x


@define("F.pad")
def padded(x: te.Tensor, pad: Any, mode: str = "constant", value: Any = None) -> te.Tensor:
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise ArgumentError(f"mode is {mode!r}; use constant, reflect, replicate or circular")
    require(len(pad) % 2 == 0 and len(pad) <= 2 * x.ndim, "pad needs a pair for each padded axis")
    require(mode == "constant" or not value, f"mode {mode!r} takes no value")
    sides = [(0, 0)] * (x.ndim - len(pad) // 2) + [*zip(pad[::2], pad[1::2], strict=True)][::-1]
    old = shape_of(x)
    for size, side in zip(old, sides, strict=True):
        require(size + sum(side) >= 0, f"pad is {show(pad)}, which leaves a negative size")
        for width in (w for w in side if mode != "constant" and not is_known(w, 0)):
            fits = {"reflect": width < size, "circular": width <= size, "replicate": size >= 1}
            require(fits[mode], f"pad is {show(pad)}, too wide for a size of {show(size)}")
            if mode == "circular" and not sizes.expect(width >= 0, "pad must not be negative"):
                refuse("negative circular padding", "slice the tensor first")

    def element(*i: Any) -> Any:
        cells, inside = [], []
        for k, size, (before, after) in zip(i, old, sides, strict=True):
            cell, last = k - before, wide(size - 1)
            tests = [cell >= 0] * _may_pad(before) + [cell <= last] * _may_pad(after)
            if not tests or mode == "constant":
                inside += tests
            elif mode == "replicate":
                cell = te.max(te.min(cell, last), 0)
            else:
                low, high = (0 - cell, 2 * last - cell)
                if mode == "circular":
                    low, high = cell + size, cell - size
                cell = tirx.Select(cell < 0, low, tirx.Select(cell > last, high, cell))
            cells.append(cell)
        given = value() if isinstance(value, te.Tensor) else value
        fill = literal(0 if given is None else given, dtype_of(x))
        return te.if_then_else(te.all(*inside), x(*cells), fill) if inside else x(*cells)

    shape = [size + sum(side) for size, side in zip(old, sides, strict=True)]
    return stage("padded", shape, element, marks.IN_RANGE)


def _may_pad(width: Size) -> bool:
    return not is_static(width) or width > 0


def _triangle(name: str, is_kept: Any) -> None:
    @define(name)
    def form(x: te.Tensor, diagonal: Size = 0) -> te.Tensor:
        require(x.ndim >= 2, f"the input has rank {x.ndim}; it must have 2 or more")
        zero = literal(0, dtype_of(x))
        return stage(
            name, shape_of(x), lambda *i: tirx.Select(is_kept(i[-1] - i[-2], diagonal), x(*i), zero)
        )


_triangle("tril", lambda distance, diagonal: distance <= diagonal)
_triangle("triu", lambda distance, diagonal: distance >= diagonal)


@define("diag_embed")
def diag_embed(x: te.Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> te.Tensor:
    *lead, length = shape_of(x)

    def element(*i: Any) -> Any:
        value = x(*i[:-2], i[-2] if offset >= 0 else i[-1])
        return te.if_then_else((i[-1] - i[-2]).equal(offset), value, literal(0, dtype_of(x)))

    square = stage("diag", (*lead, *[length + abs(offset)] * 2), element, marks.IN_RANGE)
    return views.movedim(square, (-2, -1), (dim1, dim2))


@define("diag")
def diag(x: te.Tensor, diagonal: int = 0) -> te.Tensor:
    require(x.ndim in (1, 2), f"the input has rank {x.ndim}; it must have 1 or 2")
    return diag_embed(x, diagonal) if x.ndim == 1 else views.diagonal(x, diagonal)


@define("diff")
def diff(x: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> te.Tensor:
    lead = [slice(None)] * axis_of(dim, x.ndim)
    x = cat(tuple(part for part in (prepend, x, append) if part is not None), dim) if n else x
    for _ in range(n):
        later, earlier = x[(*lead, slice(1, None))], x[(*lead, slice(None, -1))]
        x = later ^ earlier if dtype_of(x) == "bool" else later - earlier
    return x
