"""Subscripts, gathers and scatters. An index from data that is out of range raises at run time."""

from typing import Any

import numpy as np
from tvm import te, tirx

from opkiln.dsl import marks
from opkiln.dsl.dtypes import FLOATS, INTEGERS
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from opkiln.dsl.notation import sizes, views
from opkiln.dsl.notation.operands import constant, literal
from opkiln.dsl.notation.sizes import axis_of, expect, replaced, require
from opkiln.dsl.notation.stages import cast, choose, dtype_of, stage, view
from opkiln.dsl.notation.table import define, refuse
from opkiln.dsl.operators.scatter import scatter
from opkiln.dsl.operators.sizes import Size, ceil_div, is_static, row_major, shape_of, show, wide


@define("Tensor.__getitem__")
def subscript(x: te.Tensor, key: Any) -> te.Tensor:
    """Return `x[key]`. A list in the key comes as a tuple, inside the tuple of all its parts."""
    parts = _spelt_out(x, sizes.listed(key))
    old, shape, steps = iter(shape_of(x)), [], []
    picks: dict[int, te.Tensor] = {}  # by axis of the view
    for part in parts:
        if part is None:
            shape.append(1)
        elif isinstance(part, slice | te.Tensor):
            if isinstance(part, te.Tensor):
                picks[len(shape)], part = part, slice(None)
            start, length, step = _range(part, next(old))
            steps.append((start, step, len(shape)))
            shape.append(length)
        else:
            steps.append((_position(part, next(old)), 0, 0))

    def position(*i: Any) -> list[Any]:
        return [start + i[axis] * step if step else start for start, step, axis in steps]

    sliced = view("slice", x, shape, position)
    return _picked(sliced, picks) if picks else sliced


@define("Tensor.__setitem__")
def assigned(x: Any, key: Any, value: Any) -> te.Tensor:
    """Return what `x` holds after `x[key] = value`."""
    key, dtype = sizes.listed(key), dtype_of(x)
    if len(key) == 1 and isinstance(key[0], te.Tensor) and dtype_of(key[0]) == "bool":
        if isinstance(value, te.Tensor) and value.ndim:
            refuse("assigning several values under a mask", "use torch.where")
        sizes.require_shape("the mask", shape_of(key[0]), shape_of(x)[: key[0].ndim])
        return x.masked_fill(key[0][(..., *[None] * (x.ndim - key[0].ndim))], value)
    parts = _spelt_out(x, key)
    if any(part is None or isinstance(part, te.Tensor) for part in parts):
        return _put(scattered, x, key, value)
    ranges = [
        _range(part, size) if isinstance(part, slice) else (_position(part, size), 1, 1)
        for part, size in zip(parts, shape_of(x), strict=True)
    ]
    kept = [axis for axis, part in enumerate(parts) if isinstance(part, slice)]
    if isinstance(value, te.Tensor):
        value = _spread_over(value, tuple(ranges[axis][1] for axis in kept))

    def element(*i: Any) -> Any:
        cells, tests = [], []
        for k, (start, length, step) in zip(i, ranges, strict=True):
            cells.append((k - start) // step)
            tests += [k >= start, k < start + length * step, ((k - start) % step).equal(0)]
        new = value(*(cells[axis] for axis in kept)) if isinstance(value, te.Tensor) else value
        return te.if_then_else(te.all(True, *tests), literal(new, dtype), x(*i))

    return stage("assigned", shape_of(x), element, marks.IN_RANGE)


def _spread_over(value: te.Tensor, shape: tuple[Size, ...]) -> te.Tensor:
    """Broadcast a value that is assigned. It may have more axes than its place, of size 1."""
    extra = max(value.ndim - len(shape), 0)
    return views.expand(views.reshape(value, shape_of(value)[extra:]) if extra else value, shape)


def _put(combine: Any, x: te.Tensor, key: tuple[Any, ...], value: Any) -> te.Tensor:
    """Scatter `value` to the elements that `x[key]` would read."""
    shape = shape_of(x)
    places = subscript(stage("places", shape, lambda *i: wide(row_major(i, shape))), key)
    if isinstance(value, te.Tensor):
        value = views.flatten(_spread_over(cast(value, dtype_of(x)), shape_of(places)))
    return views.reshape(combine(views.flatten(x), 0, views.flatten(places), value), shape)


@define("index_put")
def index_put(x: Any, indices: Any, values: te.Tensor, accumulate: bool = False) -> te.Tensor:
    return _put(scatter_add, x, indices, values) if accumulate else assigned(x, indices, values)


@define("index_fill")
def index_fill(x: Any, dim: int, index: te.Tensor, value: Any) -> te.Tensor:
    rows, axis = views.at_least(x, 1), axis_of(dim, x.ndim)
    mask = assigned(rows.new_zeros(shape_of(rows)[axis], dtype="bool"), (index,), True)
    return rows.masked_fill(mask[(..., *[None] * (rows.ndim - axis - 1))], value).view_as(x)


@define("Tensor.fill_diagonal")
def fill_diagonal(x: Any, fill_value: Any, wrap: bool = False) -> te.Tensor:
    if wrap or x.ndim != 2:
        refuse("wrap, or a rank other than 2,", "use masked_fill")
    is_diagonal = stage("diagonal", shape_of(x), lambda i, j: tirx.convert(i.equal(j)))
    return x.masked_fill(is_diagonal, fill_value)


@define("torch.isin")
def isin(
    elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False
) -> te.Tensor:
    if not isinstance(test_elements, te.Tensor):
        found = elements == test_elements
    else:
        probes = elements[..., None] if isinstance(elements, te.Tensor) else elements
        found = views.flatten(test_elements).eq(probes).any(-1)
    return ~found if invert else found


@define("torch.bucketize")
def bucketize(x: Any, boundaries: Any, *, out_int32: bool = False, right: bool = False) -> Any:
    require(boundaries.ndim == 1, f"boundaries has rank {boundaries.ndim}; it must be a vector")
    probes = x[..., None] if isinstance(x, te.Tensor) else x
    is_passed = ~(boundaries.gt(probes) if right else boundaries.ge(probes))  # NaN comes last
    return is_passed.sum(-1, dtype="int32" if out_int32 else "int64")


def _spelt_out(x: te.Tensor, key: tuple[Any, ...]) -> list[Any]:
    """Return the parts of a key, with a slice for each axis that it leaves out."""
    parts = [constant(np.array(p, None if p else "int64")) if type(p) is tuple else p for p in key]
    for part in parts:
        if part is not None and part is not ... and not isinstance(part, slice):
            if dtype_of(part) in ("bool", "uint8"):
                refuse(
                    "a mask as an index, which makes a shape from data,",
                    "use torch.where or masked_fill, or .long() if these are positions",
                )
            _require_integers(part)
    missing = x.ndim - sum(part is not None and part is not ... for part in parts)
    gaps = [i for i, part in enumerate(parts) if part is ...]
    if missing < 0 or len(gaps) > 1:
        raise OutOfRangeError(f"there are too many indices for the shape {show(shape_of(x))}")
    return list(replaced(parts, gaps[0] if gaps else len(parts), *[slice(None)] * missing))


def _position(index: Size, size: Size) -> Size:
    message = f"the index {show(index)} must lie in an axis of size {show(size)}"
    index = size + index if _is_negative(index) else index
    if not (expect(index >= 0, message) and expect(index < size, message)):
        raise OutOfRangeError(message)
    return index


def _is_negative(index: Size) -> bool:
    if is_static(index):
        return index < 0
    if sizes.is_usually_negative(index):
        return expect(index < 0, f"{show(index)} must be negative in this kernel")
    return not expect(index >= 0, f"{show(index)} must not be negative in this kernel")


def _range(part: slice, size: Size) -> tuple[Size, Size, int]:
    """Return the start, length and step of a slice."""
    if any(isinstance(bound, te.Tensor) for bound in (part.start, part.stop, part.step)):
        refuse("a slice with bounds from data", "index with start + torch.arange(length)")
    if (step := 1 if part.step is None else sizes.fixed(part.step)) < 1:
        raise ArgumentError(f"the step of a slice is {step}; it must be positive, so use flip")
    message = f"in this kernel a slice must lie within its axis, of size {show(size)}"

    def bound(given: Size, default: Size) -> Size:
        if given is None:
            return default
        _require_integers(given)
        if _is_negative(given):
            return size + given if expect(size + given >= 0, message) else 0
        is_open = is_static(given) and given >= 2**62  # as exporters write "to the end"
        return given if not is_open and expect(given <= size, message) else size

    start, stop = bound(part.start, 0), bound(part.stop, size)
    return start, ceil_div(stop - start, step) if expect(start <= stop, message) else 0, step


def _picked(x: te.Tensor, picks: dict[int, te.Tensor]) -> te.Tensor:
    """Index some axes by tensors. Their shape goes where they were, or first if they lie apart."""
    old, indices = shape_of(x), views.broadcast_tensors(*picks.values())
    block, rest = shape_of(indices[0]), [a for a in range(x.ndim) if a not in picks]
    first = min(picks) if max(picks) - min(picks) < len(picks) else 0

    def element(*i: Any) -> Any:
        inner = i[first : first + len(block)]
        position = dict(zip(rest, (*i[:first], *i[first + len(block) :]), strict=True))
        for axis, index in zip(picks, indices, strict=True):
            found = wide(index(*inner))
            position[axis] = tirx.Select(found < 0, found + old[axis], found)
        return x(*(position[axis] for axis in range(x.ndim)))

    others = [old[axis] for axis in rest]
    return stage("index", (*others[:first], *block, *others[first:]), element)


def _require_integers(index: Any) -> None:
    if dtype_of(index) not in INTEGERS:
        raise ArgumentTypeError(f"an index has dtype {dtype_of(index)}; convert it with .long()")


def _taken(name: str, x: te.Tensor, axis: int, index: te.Tensor) -> te.Tensor:
    _require_integers(index)
    end = axis + index.ndim
    shape = replaced(shape_of(x), axis, *shape_of(index))
    return stage(name, shape, lambda *i: x(*i[:axis], index(*i[axis:end]), *i[end:]))


def checked(index: te.Tensor, size: Size) -> te.Tensor:
    """Return `index` as int64. The kernel raises unless it is from 0 to `size` - 1."""
    return _taken("index", stage("positions", (size,), wide), 0, index)


@define("index_select")
def index_select(x: te.Tensor, dim: int, index: te.Tensor) -> te.Tensor:
    require(index.ndim <= 1, f"index has rank {index.ndim}; it must be a vector")
    if x.ndim == 0:
        return views.reshape(index_select(views.flatten(x), dim, index), ())
    return _taken("index_select", x, axis_of(dim, x.ndim), views.at_least(index, 1))


@define("take")
def take(x: te.Tensor, index: te.Tensor) -> te.Tensor:
    return subscript(views.flatten(x), index)


@define("gather")
def gather(x: te.Tensor, dim: int, index: te.Tensor) -> te.Tensor:
    source, positions = views.at_least(x, 1), views.at_least(index, 1)
    axis = _fitted_axis(source, dim, positions)
    found = stage(
        "gather", shape_of(positions), lambda *i: source(*replaced(i, axis, positions(*i)))
    )
    return found if index.ndim else views.reshape(found, ())


def _fitted_axis(x: te.Tensor, dim: int, index: te.Tensor) -> int:
    _require_integers(index)
    axis = axis_of(dim, x.ndim)
    message = f"index has shape {show(shape_of(index))}; it must fit in {show(shape_of(x))}"
    require(index.ndim == x.ndim, message)
    for a, b in replaced(list(zip(shape_of(index), shape_of(x), strict=True)), axis):
        require(a <= b, message)
    return axis


@define("take_along_dim")
def take_along_dim(x: te.Tensor, indices: te.Tensor, dim: int | None = None) -> te.Tensor:
    if dim is None:
        return gather(views.flatten(x), 0, views.flatten(indices))
    axis = axis_of(dim, x.ndim)
    shape, _ = sizes.broadcast(*(replaced(shape_of(t), axis, 1) for t in (x, indices)))
    x, indices = (views.expand(t, replaced(shape, axis, -1)) for t in (x, indices))
    return gather(x, axis, indices.where(indices >= 0, indices + shape_of(x)[axis]))


@define("F.embedding")
def embedding(
    x: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> te.Tensor:
    if max_norm is not None or scale_grad_by_freq or sparse:
        refuse("max_norm, scale_grad_by_freq or sparse", "leave them out")
    require(weight.ndim == 2, f"weight has rank {weight.ndim}; it must be a matrix")
    rows = _taken("embedding", weight, 0, x)
    if padding_idx is None or dtype_of(weight) not in FLOATS:
        return rows
    is_padding = x == _position(padding_idx, shape_of(weight)[0])
    return rows.detach().where(is_padding[..., None], rows)


@define("F.one_hot")
def one_hot(x: te.Tensor, num_classes: Size = -1) -> te.Tensor:
    if is_static(num_classes) and num_classes < 0:
        refuse("a number of classes from data", "give num_classes")
    labels, shape = checked(x, num_classes), (*shape_of(x), num_classes)
    return stage("one_hot", shape, lambda *i: choose(labels(*i[:-1]).equal(i[-1]), wide(1), 0))


@define("index_add")
def index_add(x: Any, dim: int, index: te.Tensor, source: Any, *, alpha: Any = 1) -> te.Tensor:
    if x.ndim == 0:
        return index_add(x[None], dim, index, views.flatten(source), alpha=alpha).reshape(())
    rows = scatter(source.movedim(dim, 0), views.at_least(index, 1), shape_of(x.movedim(dim, 0)))
    return x.add(rows.movedim(0, dim), alpha=alpha)


def folded(reducer: Any, x: te.Tensor, dim: int, index: te.Tensor, term: Any) -> te.Tensor:
    """Reduce `term(*position)` over the positions of `index` that name each element of `x`."""
    axis, extents = _fitted_axis(x, dim, index), shape_of(index)
    targets = checked(index, shape_of(x)[axis])

    def element(*i: Any) -> Any:
        k = te.reduce_axis((0, wide(extents[axis])), "k")
        position = replaced(i, axis, k.var)
        inside = [a < n for a, n in replaced(list(zip(i, extents, strict=True)), axis)]
        return reducer(term(*position), k, where=te.all(*inside, targets(*position).equal(i[axis])))

    return stage("scatter", shape_of(x), element, marks.IN_RANGE)


def require_source(src: te.Tensor, index: te.Tensor) -> None:
    message = f"index has shape {show(shape_of(index))}; it must fit in {show(shape_of(src))}"
    require(src.ndim == index.ndim, message)
    for a, b in zip(shape_of(index), shape_of(src), strict=True):
        require(a <= b, message)


@define("scatter_add")
def scatter_add(x: Any, dim: int, index: te.Tensor, src: te.Tensor) -> te.Tensor:
    if x.ndim == 0:
        return scatter_add(x[None], dim, views.flatten(index), views.flatten(src)).reshape(())
    require_source(src, index)
    return x + folded(te.sum, x, dim, index, src)


@define("scatter")
def scattered(x: Any, dim: int, index: Any, src: Any = None, *, value: Any = None) -> te.Tensor:
    """Return `x` with elements replaced. Of two that go to one place, the later wins."""
    src, axis = value if src is None else src, axis_of(dim, x.ndim)
    if x.ndim == 0:
        flat = views.flatten(src) if isinstance(src, te.Tensor) else src
        return scattered(x[None], dim, views.flatten(index), flat).reshape(())
    if isinstance(src, te.Tensor):
        require_source(src, index)
    last = folded(te.max, x, dim, index, lambda *position: position[axis])

    def element(*i: Any) -> Any:
        new = src(*replaced(i, axis, last(*i))) if isinstance(src, te.Tensor) else src
        return te.if_then_else(last(*i) >= 0, literal(new, dtype_of(x)), x(*i))

    return stage("scatter", shape_of(x), element, marks.IN_RANGE)
