"""Helpers with which the rules deal points and effects out to threads."""

from collections.abc import Sequence

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ONE, Expr, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cuda.kernels import At, Do, Loop, Statement
from opkiln.schedules.lowering import reductions
from opkiln.schedules.lowering.memory import with_fetches, write


def real_axes(stage: Stage) -> list[Expr]:
    return [axis for axis in stage.axes if axis.extent is not ONE]


def power_of_two(size: int, least: int, most: int) -> int:
    """Return the smallest power of two that holds `size`, kept within the bounds."""
    return max(least, min(1 << max(size - 1, 0).bit_length(), most))


def size_of(axes: Sequence[Expr]) -> Expr:
    return index.product(index.maximum(axis.extent, 0) for axis in axes)


def positions(flat: Expr, axes: Sequence[Expr]) -> dict[Expr, Expr]:
    """Return the point of `axes` that is number `flat` in row-major order."""
    return dict(zip(axes, index.unravel(flat, [axis.extent for axis in axes]), strict=True))


def writes_of(store: Store) -> list[Expr]:
    """Return a write for each tensor. Loads are guarded now, while the axes' ranges are plain."""
    pairs = zip(store.tensors, store.values, strict=True)
    return with_fetches(
        [write(tensor, store.offset, value, store.where) for tensor, value in pairs]
    )


def serial(effects: Sequence[Expr]) -> Do:
    """Return a statement in which one thread carries out `effects` and all their reductions."""
    return Do(reductions.rewrite(effects, lambda r: reductions.in_order(reductions.fusing(r))))


def distributed(flat: Expr, thread: Expr, body: Sequence[Statement]) -> Statement:
    """Return a loop in which the values of `thread` take the values of `flat` in turn."""
    step = variable("step", index.ceildiv(flat.extent, thread.extent))
    is_short = step.extent.op is Op.CONST and step.extent.data <= 8
    return Loop(step, [At(flat, step * thread.extent + thread, body)], unrolled=is_short)
