"""Functions that only rearrange: each element of the result is one element of the input."""

import itertools
from collections.abc import Sequence
from typing import Any

from tvm import te

from opkiln.dsl.errors import ArgumentError, ArgumentTypeError
from opkiln.dsl.notation import sizes
from opkiln.dsl.notation.sizes import axes_of, axis_of, replaced, require, spread
from opkiln.dsl.notation.stages import dtype_of, view
from opkiln.dsl.notation.table import define, refuse
from opkiln.dsl.operators.sizes import (
    Shape,
    Size,
    ceil_div,
    equal,
    is_known,
    is_static,
    larger,
    row_major,
    shape_of,
    show,
    smaller,
)


def checked_shape(shape: Sequence[Any], least: int = 0) -> Shape:
    for size in shape:
        if not isinstance(size, int) and (
            not hasattr(size, "ty") or isinstance(size, te.Tensor) or "int" not in dtype_of(size)
        ):
            raise ArgumentTypeError(f"a size is {size!r}; it must be an integer")
        if is_static(size) and size < least:
            raise ArgumentError(f"the shape is {show(tuple(shape))}; no size may be negative")
    return tuple(map(sizes.simplest, shape))


@define("reshape Tensor.view")
def reshape(x: te.Tensor, *given: Any, shape: Any = None, size: Any = None) -> te.Tensor:
    if len(given) == 1 and type(given[0]).__name__ in ("dtype", "PrimType"):
        refuse("a view as another dtype", "use tirx.reinterpret in a te.compute")
    old = shape_of(x)
    new = _inferred(spread(given, size if shape is None else shape), old)
    groups = _groups(old, new)

    def position(*i: Any) -> list[Any]:
        found: list[Any] = []
        for before, after in groups:
            found += _unravelled(row_major(i[after], new[after]), old[before])
        return found

    return view("reshape", x, new, position)


def _inferred(given: Sequence[Any], old: Shape) -> Shape:
    """Return a shape with as many elements as `old`, and with its -1 worked out."""
    new = checked_shape(given, -1)
    message = f"the shape {show(new)} must have as many elements as {show(old)}"
    if unknown := [axis for axis, size in enumerate(new) if is_known(size, -1)]:
        rest = sizes.count(replaced(new, unknown[0]))
        if len(unknown) > 1 or is_known(rest, 0):
            raise ArgumentError(f"the shape {show(new)} leaves its -1 open")
        new = replaced(new, unknown[0], sizes.quotient(sizes.count(old), rest))
    require(equal(sizes.count(new), sizes.count(old)), message)
    return new


def _groups(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Pair the shortest runs of axes that hold equally many elements, to keep indices simple."""
    cuts = [(0, 0)]
    if not is_known(sizes.count(old), 0):
        products = [sizes.count(new[:b]) for b in range(len(new))]
        for a in range(1, len(old)):
            before, later = sizes.count(old[:a]), range(cuts[-1][1] + 1, len(new))
            cuts += [(a, b) for b in later if sizes.is_same(before, products[b])][:1]
    pairs = itertools.pairwise([*cuts, (len(old), len(new))])
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in pairs]


def _unravelled(offset: Any, extents: Shape) -> list[Any]:
    if any(is_known(extent, 0) for extent in extents):
        return [0] * len(extents)
    position = []
    for axis, extent in reversed(list(enumerate(extents))):
        is_first = all(is_known(size, 1) for size in extents[:axis])
        position.append(offset if is_first else offset % extent)
        offset = 0 if is_first else offset // extent
    return position[::-1]


define("Tensor.view_as Tensor.reshape_as")(lambda x, other: reshape(x, shape_of(other)))


@define("flatten")
def flatten(x: te.Tensor, start_dim: int = 0, end_dim: int = -1) -> te.Tensor:
    shape, first, last = shape_of(x), axis_of(start_dim, x.ndim), axis_of(end_dim, x.ndim)
    if first > last:
        raise ArgumentError(f"start_dim is {start_dim}; it may not come after end_dim, {end_dim}")
    return reshape(x, (*shape[:first], sizes.count(shape[first : last + 1]), *shape[last + 1 :]))


define("ravel")(lambda x: flatten(x))


@define("unflatten")
def unflatten(x: te.Tensor, dim: int, sizes: Shape) -> te.Tensor:
    shape, axis = shape_of(x), axis_of(dim, x.ndim)
    return reshape(x, replaced(shape, axis, *_inferred(sizes, shape[axis : axis + 1])))


@define("unsqueeze")
def unsqueeze(x: te.Tensor, dim: int) -> te.Tensor:
    shape, axis = shape_of(x), axis_of(dim, x.ndim + 1)
    return view("unsqueeze", x, (*shape[:axis], 1, *shape[axis:]), lambda *i: replaced(i, axis))


@define("squeeze")
def squeeze(x: te.Tensor, *dims: Any, dim: Any = None) -> te.Tensor:
    shape = shape_of(x)
    axes = axes_of(spread(dims, dim), x.ndim) if dims or dim is not None else range(x.ndim)
    kept = [axis for axis in range(x.ndim) if axis not in axes or not sizes.is_one(shape[axis])]
    return _rearranged("squeeze", x, kept)


def _rearranged(name: str, x: te.Tensor, axes: Sequence[int]) -> te.Tensor:
    def position(*i: Any) -> list[Any]:
        return [i[axes.index(axis)] if axis in axes else 0 for axis in range(x.ndim)]

    return view(name, x, [shape_of(x)[axis] for axis in axes], position)


@define("permute")
def permute(x: te.Tensor, *order: Any, dims: Any = None) -> te.Tensor:
    if len(order := spread(order, dims)) != x.ndim:
        raise ArgumentError(f"dims is {order}; it must name each of {x.ndim} axes")
    return _rearranged("permute", x, axes_of(order, x.ndim))


@define("transpose swapaxes swapdims")
def transpose(x: te.Tensor, dim0: int, dim1: int) -> te.Tensor:
    a, b = axis_of(dim0, x.ndim), axis_of(dim1, x.ndim)
    return _rearranged("transpose", x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


@define("movedim moveaxis")
def movedim(x: te.Tensor, source: Any, destination: Any) -> te.Tensor:
    moved = dict(zip(axes_of(destination, x.ndim), axes_of(source, x.ndim), strict=True))
    rest = (axis for axis in range(x.ndim) if axis not in moved.values())
    return _rearranged(
        "movedim", x, [moved[a] if a in moved else next(rest) for a in range(x.ndim)]
    )


@define("t")
def t(x: te.Tensor) -> te.Tensor:
    if x.ndim > 2:
        raise ArgumentError(f"the input has rank {x.ndim}; use transpose(-2, -1) or .mT")
    return transpose(x, 0, -1)


define("Tensor.T")(lambda x: permute(x, tuple(reversed(range(x.ndim)))))
define("Tensor.mT adjoint")(lambda x: transpose(x, -2, -1))


@define("Tensor.expand broadcast_to")
def expand(x: te.Tensor, *given: Any, size: Any = None) -> te.Tensor:
    old, new = shape_of(x), checked_shape(spread(given, size), -1)
    message, lead = f"the shape {show(old)} must broadcast to {show(new)}", len(new) - x.ndim
    require(lead >= 0 and not any(is_known(n, -1) for n in new[:lead]), message)
    pairs = [(a, a if is_known(b, -1) else b) for a, b in zip(old, new[lead:], strict=True)]
    repeats = [is_known(a, 1) or not sizes.expect(equal(a, b), message) for a, b in pairs]
    require(all(sizes.is_one(a) for a, r in zip(old, repeats, strict=True) if r), message)
    return view(
        "expand",
        x,
        (*new[:lead], *(b for _, b in pairs)),
        lambda *i: [0 if r else k for k, r in zip(i[lead:], repeats, strict=True)],
    )


define("Tensor.expand_as")(lambda x, other: expand(x, shape_of(other)))


@define("torch.broadcast_tensors")
def broadcast_tensors(*tensors: te.Tensor) -> tuple[te.Tensor, ...]:
    shape, _ = sizes.broadcast(*map(shape_of, tensors))
    return tuple(expand(tensor, shape) for tensor in tensors)


@define("torch.meshgrid")
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[te.Tensor, ...]:
    if indexing not in (None, "ij", "xy"):
        raise ArgumentError(f"indexing is {indexing!r}; it must be 'ij' or 'xy'")
    lines = spread(tensors)
    places = list(range(len(lines)))
    places[:2] = places[1::-1] if indexing == "xy" else places[:2]
    ones = [1] * len(lines)
    shapes = [
        replaced(ones, a, sizes.count(shape_of(v))) for a, v in zip(places, lines, strict=True)
    ]
    return broadcast_tensors(*map(reshape, lines, shapes))


@define("narrow")
def narrow(x: te.Tensor, dim: int, start: Size, length: Size) -> te.Tensor:
    axis = axis_of(dim, x.ndim)
    size, (start, length) = shape_of(x)[axis], checked_shape((start, length), -(2**62))
    start = size + start if is_static(start) and start < 0 else start
    message = f"{show(length)} elements from {show(start)} must lie in an axis of {show(size)}"
    for condition in (start >= 0, length >= 0, start + length <= size):
        require(condition, message)
    shape = replaced(shape_of(x), axis, length)
    return view("narrow", x, shape, lambda *i: replaced(i, axis, i[axis] + start))


@define("select")
def select(x: te.Tensor, dim: int, index: Size) -> te.Tensor:
    return squeeze(narrow(x, dim, index, 1), dim)


@define("unbind")
def unbind(x: te.Tensor, dim: int = 0) -> tuple[te.Tensor, ...]:
    count = sizes.fixed(shape_of(x)[axis_of(dim, x.ndim)])
    return tuple(select(x, dim, position) for position in range(count))


@define("split split_with_sizes")
def split(x: te.Tensor, split_size: Any, dim: int = 0) -> tuple[te.Tensor, ...]:
    size = shape_of(x)[axis_of(dim, x.ndim)]
    if isinstance(lengths := split_size, tuple):
        require(equal(sum(lengths), size), f"the sizes {show(lengths)} must add to {show(size)}")
    elif is_known(size, 0):
        lengths = (0,)
    elif is_static(count := sizes.quotient(size, lengths)) and sizes.is_same(count * lengths, size):
        lengths = (lengths,) * count
    else:
        whole, rest = divmod(sizes.fixed(size), length := sizes.fixed(lengths))
        lengths = (length,) * whole + (rest,) * (rest > 0)
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(narrow(x, dim, start, n) for start, n in zip(starts, lengths, strict=False))


@define("chunk")
def chunk(x: te.Tensor, chunks: int, dim: int = 0) -> tuple[te.Tensor, ...]:
    size = shape_of(x)[axis_of(dim, x.ndim)]
    require(chunks >= 1, f"chunks is {chunks}; it must be at least 1")
    length = sizes.simplest(ceil_div(size, chunks))
    last = size - length * (chunks - 1)
    if is_known(size, 0) or sizes.expect(last > 0, f"{show(size)} must make {chunks} chunks"):
        return split(x, (*[length] * (chunks - 1), last), dim)
    return chunk(x, sizes.fixed(size), dim) if is_known(length, 0) else split(x, length, dim)


@define("tensor_split")
def tensor_split(x: Any, indices_or_sections: Any, dim: int = 0) -> tuple[te.Tensor, ...]:
    axis, cuts = axis_of(dim, x.ndim), indices_or_sections
    if isinstance(cuts, te.Tensor):
        refuse("a tensor of positions, which makes shapes from data,", "give a list")
    if not isinstance(cuts, tuple):
        size = shape_of(x)[axis]
        cuts = [k * (size // cuts) + smaller(k, size % cuts) for k in range(1, cuts)]
    pairs = itertools.pairwise([0, *cuts, None])
    return tuple(x[(*[slice(None)] * axis, slice(*pair))] for pair in pairs)


@define("flip")
def flip(x: te.Tensor, *given: Any, dims: Any = None) -> te.Tensor:
    shape, axes = shape_of(x), axes_of(spread(given, dims), x.ndim)
    return view(
        "flip", x, shape, lambda *i: [shape[a] - 1 - k if a in axes else k for a, k in enumerate(i)]
    )


define("fliplr")(lambda x: flip(x, 1))
define("flipud")(lambda x: flip(x, 0))


@define("rot90")
def rot90(x: te.Tensor, k: int = 1, dims: tuple[int, int] = (0, 1)) -> te.Tensor:
    a, b = axes_of(dims, x.ndim)
    flipped = flip(x, [(), (b,), (a, b), (a,)][k % 4])
    return transpose(flipped, a, b) if k % 2 else flipped


@define("diagonal")
def diagonal(x: te.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> te.Tensor:
    shape, (a, b) = shape_of(x), axes_of((dim1, dim2), x.ndim)
    starts = {a: max(-offset, 0), b: max(offset, 0)}
    length = larger(smaller(shape[a] - starts[a], shape[b] - starts[b]), 0)
    rest = [axis for axis in range(x.ndim) if axis not in starts]

    def position(*i: Any) -> list[Any]:
        return [i[-1] + starts[k] if k in starts else i[rest.index(k)] for k in range(x.ndim)]

    return view("diagonal", x, (*(shape[axis] for axis in rest), length), position)


@define("Tensor.unfold")
def unfold(x: te.Tensor, dimension: int, size: int, step: int) -> te.Tensor:
    if x.ndim == 0:
        return narrow(unsqueeze(x, 0), 0, 0, size)
    shape, axis = shape_of(x), axis_of(dimension, x.ndim)
    require(step >= 1, f"step is {step}; it must be at least 1")
    require(size <= shape[axis], f"size is {show(size)}; it may be at most {show(shape[axis])}")
    windows = (*replaced(shape, axis, (shape[axis] - size) // step + 1), size)
    return view("unfold", x, windows, lambda *i: replaced(i[:-1], axis, i[axis] * step + i[-1]))


@define("F.pixel_shuffle")
def pixel_shuffle(x: te.Tensor, upscale_factor: int) -> te.Tensor:
    (*lead, c, h, w), r = shape_of(x), upscale_factor
    blocks = movedim(reshape(x, *lead, c // (r * r), r, r, h, w), (-4, -3), (-3, -1))
    return reshape(blocks, *lead, c // (r * r), h * r, w * r)


@define("F.pixel_unshuffle")
def pixel_unshuffle(x: te.Tensor, downscale_factor: int) -> te.Tensor:
    (*lead, c, h, w), r = shape_of(x), downscale_factor
    blocks = movedim(reshape(x, *lead, c, h // r, r, w // r, r), (-3, -1), (-4, -3))
    return reshape(blocks, *lead, c * r * r, h // r, w // r)


@define("F.channel_shuffle")
def channel_shuffle(x: te.Tensor, groups: int) -> te.Tensor:
    return flatten(transpose(unflatten(x, 1, (groups, shape_of(x)[1] // groups)), 1, 2), 1, 2)


def at_least(x: te.Tensor, rank: int) -> te.Tensor:
    while x.ndim < rank:
        x = unsqueeze(x, -1 if x.ndim == 2 else 0)
    return x


def _at_least(rank: int) -> None:
    @define(f"torch.atleast_{rank}d")
    def form(*tensors: Any) -> Any:
        given = tensors[0] if len(tensors) == 1 else tensors
        is_one = isinstance(given, te.Tensor)
        return at_least(given, rank) if is_one else tuple(at_least(x, rank) for x in given)


for _rank in (1, 2, 3):
    _at_least(_rank)
