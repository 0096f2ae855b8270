"""Choosing what a nest prefetches. Hardware follows only plain streams."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ZERO, Expr, Tensor, constant_of, find, walk
from opkiln.dsl.ir.numeric import Assume, typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.analysis.costs import cost, size_in_bytes
from opkiln.schedules.analysis.strides import stride
from opkiln.schedules.cpu.rules.context import Context
from opkiln.schedules.cpu.rules.shared_axes import SharedAxis
from opkiln.schedules.cpu.rules.tiling import Cut
from opkiln.schedules.cpu.statements import Nest, Prefetch, tensors_of
from opkiln.schedules.interface.program import ALIGNMENT

# These distances and thresholds are rough estimates.
_AHEAD, _FARTHEST = 1024, 1 << 14  # elements
_MANY_READS = 3  # of one tensor in a loop's body
_LIGHT, _MOST_STEPS = 120, 8  # nodes in a nest, and how often they are then repeated


def _far_tensors(context: Context, nests: Sequence[Nest]) -> list[Tensor]:
    """Return the tensors that are too large to stay in a core's own caches."""
    shared = (tensor for tensor in tensors_of(nests) if tensor not in context.scratch)
    return [
        tensor for tensor in shared if size_in_bytes(tensor, Assume.LONG) > context.machine.l2_bytes
    ]


def along_streams(context: Context, nest: Nest) -> Nest:
    """Prefetch each large input some way ahead, along the nest's own path through it."""
    far = _far_tensors(context, [nest])
    fetches = [e for e in find(Op.FETCH, *nest.writes) if e.data in far]
    reads = {e.data: e.args[0] for e in fetches}
    hints = [
        Prefetch(t, t, _further(nest, offset), into_l1=True, strides=_strides(nest, offset))
        for t, offset in reads.items()
        if not offset.reads and not _is_followed(context, nest, [e for e in fetches if e.data is t])
    ]
    # The rows of a shortcut are too short to be streams.
    each = tuple(Prefetch(t, t, index.integer(2 * _AHEAD), into_l1=True) for t in reads)
    nest = _throughout(nest, each)
    return replace(nest, prefetches=tuple(hints), steps=_steps_in_a_line(nest, hints))


def _strides(nest: Nest, offset: Expr) -> tuple[Expr, ...]:
    """Return how far `offset` moves in an iteration of each loop around the vectors' own."""
    around = [axis for axis in nest.axes if nest.vector and axis is not nest.vector]
    steps = ((index.coefficient(offset, axis), nest.unroll.get(axis, 1)) for axis in around)
    return tuple(step * copies for step, copies in steps if step is not None and step is not ZERO)


def _reads(nest: Nest) -> set[Tensor]:
    return {tensor for write in nest.writes for tensor in write.reads}


def _throughout(nest: Nest, hints: tuple[Prefetch, ...]) -> Nest:
    """Give `hints` to a nest and to each of its shortcuts."""
    shortcut = nest.shortcut and (nest.shortcut[0], _throughout(nest.shortcut[1], hints))
    return replace(nest, prefetches=hints, shortcut=shortcut)


def _steps_in_a_line(nest: Nest, hints: Sequence[Prefetch]) -> int:
    """Return the steps of a light sum over narrow elements that can share one prefetch."""
    size = min((itemsize(hint.tensor.dtype) for hint in hints), default=4)
    if nest.vector or not nest.lane or size >= 4 or len(list(walk(*nest.writes))) > _LIGHT:
        return 1
    return min(max(ALIGNMENT // (size * nest.lane.extent.data), 1), _MOST_STEPS)


def _is_followed(context: Context, nest: Nest, fetches: Sequence[Expr]) -> bool:
    """Return whether `fetches` are plain streams in a loop with no load slot to spare.

    A stencil reads most of its rows again. A long sum that takes a line with each load would make
    as many requests as loads.
    """
    lane, offsets = nest.vector or nest.lane, {e.args[0] for e in fetches}
    if lane is None or len(offsets) < _MANY_READS or any(stride(e, lane) != 1 for e in offsets):
        return False
    if nest.vector is None:
        return context.machine.vector_bytes >= ALIGNMENT
    return any(offset + 1 in offsets for offset in offsets)


def _further(nest: Nest, offset: Expr) -> Expr:
    """Return the prefetch distance, which is some rows ahead where rows are read only in part."""
    # Rows that are summed side by side would only prefetch each other.
    for axis, copies in nest.unroll.items() if nest.vector is None else ():
        row = constant_of(index.coefficient(offset, axis) or ZERO) or 0
        if _AHEAD < row * copies <= _FARTHEST:
            return index.integer(row * copies)
    run = 1.0
    for axis in reversed(nest.axes):
        step, exact = stride(offset, axis), index.coefficient(offset, axis)
        if 4 * run < step and run < _AHEAD and exact is not None and axis is not nest.vector:
            return exact * math.ceil(_AHEAD / 2 / max(run, 16))
        run = max(run, step * typical(axis.extent))
    return index.integer(_AHEAD)


def across_tiles(
    context: Context, nests: Sequence[Nest], cuts: Mapping[SharedAxis, Cut], *, into_l1: bool
) -> list[Nest]:
    """Prefetch a tile's outputs and the next tile's inputs while the tile is computed.

    They are shared out among the costliest nests that walk a tensor of the same shape.
    """
    step = next((axis for axis in reversed(list(cuts)) if cuts[axis].outer is not ZERO), None)
    far = [tensor for tensor in _far_tensors(context, nests) if step and tensor in step.dims]
    if step is None or not far:
        return list(nests)
    model = max(far, key=size_in_bytes)
    alike = [tensor for tensor in far if tensor.shape == model.shape]
    costs = {
        # The first nest waits for what has yet to arrive, and has fewer requests to spare.
        (place, tensor): volume(nest.axes) * cost(nest.writes) * (1 if place else 0.5)
        for place, nest in enumerate(nests)
        for tensor in itertools.islice((t for t in alike if t in _reads(nest)), 1)
    }
    plane = index.product(model.shape[step.dims[model] + 1 :])
    next_tile = cuts[step].size * step.scale_in(model) * plane
    hints: list[list[Prefetch]] = [[] for _ in nests]
    for tensor in alike if costs else ():
        place, beside = max(costs, key=lambda host: costs[host] / (1 + len(hints[host[0]])))
        is_written_later = any(tensor in w.data for n in nests[place:] for w in n.writes)
        ahead = ZERO if is_written_later else next_tile
        hints[place].append(Prefetch(beside, tensor, ahead, into_l1))
    return [replace(nest, prefetches=tuple(own)) for nest, own in zip(nests, hints, strict=True)]
