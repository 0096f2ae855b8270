"""Helpers with which the rules deal points and effects out to threads."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ONE, Expr, find, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, Values
from opkiln.schedules.analysis.costs import outer_reductions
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
    ordered = reductions.rewrite(effects, lambda r: reductions.in_order(reductions.fusing(r)))
    return Do(_sharing_loops(ordered))


def _sharing_loops(roots: Sequence[Expr]) -> list[Expr]:
    """Give reductions of the same extents the same axes, which the emitter makes one loop of."""
    if len(nodes := outer_reductions(roots)) < 2:
        return list(roots)
    first: dict[tuple[Expr, ...], tuple[Expr, ...]] = {}
    loops: dict[tuple[Expr, ...], dict[Expr, Reduction]] = defaultdict(dict)
    for e, own in zip(nodes, map(Reduction.of, nodes), strict=True):
        axes = first.setdefault(tuple(axis.extent for axis in own.axes), own.axes)
        axes = axes if set(axes).isdisjoint(find(Op.VAR, e)) else own.axes
        loops[axes][e] = own.at(dict(zip(own.axes, axes, strict=True)), axes)
    results = dict[Expr, Values]()
    for members in loops.values():
        parts = iter(_sharing_loops([e for r in members.values() for e in (r.where, *r.sources)]))
        for e, own in members.items():
            where, *sources = itertools.islice(parts, 1 + len(own.sources))
            results[e] = replace(own, where=where, sources=tuple(sources)).results()
    return reductions.rewrite(roots, lambda reduction: results[reduction.node])


def distributed(flat: Expr, thread: Expr, body: Sequence[Statement]) -> Statement:
    """Return a loop in which the values of `thread` take the values of `flat` in turn."""
    step = variable("step", index.ceildiv(flat.extent, thread.extent))
    is_short = step.extent.op is Op.CONST and step.extent.data <= 8
    return Loop(step, [At(flat, step * thread.extent + thread, body)], unrolled=is_short)
