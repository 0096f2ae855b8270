"""Reads and writes of flat memory, as the rules of every target hand them to its emitter.

Both take an offset and then a guard. Where the guard is false, nothing outside the tensor is
touched: a write does nothing, and a fetch gives a value that must not be used.
"""

from collections.abc import Sequence

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.bounds import least
from opkiln.dsl.ir.expr import TRUE, Expr, Tensor, find, integer, node
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import transform
from opkiln.dsl.ir.values import cast, inside, working_dtype
from opkiln.schedules.analysis.stores import Store


def fetch(tensor: Tensor, offset: Expr | int, guard: Expr = TRUE) -> Expr:
    return node(Op.FETCH, tensor.dtype, (integer(offset), guard), tensor)


def fetch_at(tensor: Tensor, indices: Sequence[Expr | int]) -> Expr:
    """Return an element that is known to lie inside `tensor`, in its working dtype."""
    return cast(fetch(tensor, index.row_major(indices, tensor.shape)), working_dtype(tensor.dtype))


def write(tensor: Tensor, offset: Expr | int, value: Expr, guard: Expr = TRUE) -> Expr:
    return node(Op.WRITE, "void", (integer(offset), guard, value), (tensor,))


def flatten(*stores: Store) -> tuple[Expr, ...]:
    """Return a write for each of `stores`, whose indices must be in range wherever they apply."""
    writes = [node(Op.WRITE, "void", (s.offset, s.where, *s.values), s.tensors) for s in stores]
    return tuple(with_fetches(writes))


def guarded(roots: Sequence[Expr], condition: Expr, axis: Expr | None = None) -> list[Expr]:
    """Add `condition` to the guards in `roots`. Fetches that do not move with `axis` are exempt."""

    def guard(e: Expr) -> Expr | None:
        if e.op is not Op.WRITE and (e.op is not Op.FETCH or (axis and not e.uses(axis))):
            return None
        offset, own, *values = e.args
        # A test on `axis` varies fastest, so it goes last, as its loop does.
        both = logic.all_of([own, condition] if axis else [condition, own])
        return node(e.op, e.dtype, (offset, both, *values), e.data)

    return list(roots) if condition is TRUE else transform(roots, guard)


def with_fetches(roots: Sequence[Expr]) -> list[Expr]:
    """Turn each load into a fetch, guarded by the part of its range that is not proved."""

    def flat(e: Expr) -> Expr | None:
        if e.op is not Op.LOAD:
            return None
        shape = e.data.shape
        position = list(map(_clamped, e.args, shape))
        return fetch(e.data, index.row_major(position, shape), inside(position, shape))

    return transform(roots, flat)


def _clamped(position: Expr, extent: Expr) -> Expr:
    """Clamp an index that comes from data. Unlike a guard, that leaves the other indices alone."""
    if least(extent) < 1 or not find(Op.CAST, position):
        return position
    return index.minimum(index.maximum(position, 0), extent - 1)
