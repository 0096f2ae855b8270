"""Which stages share their outer loops, so that each tile is still in cache for the next stage."""

import functools
import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

from opkiln.dsl.ir.expr import ONE, Expr, Tensor, find
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.numeric import Assume, typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, is_factorable
from opkiln.schedules.analysis.costs import (
    cost,
    elements,
    is_ragged,
    outer_reductions,
    reduced_axes,
    size_in_bytes,
)
from opkiln.schedules.analysis.strides import by_stride, leading_offset, stride
from opkiln.schedules.cpu.rules.shared_axes import MayScale, SharedAxis, coarser, keeps_pace
from opkiln.schedules.interface.choices import Choices

# Tiles are cut for this many threads whatever the machine has, so results never depend on it.
ENOUGH_TILES = 8
# The other thresholds, here and in the functions, are rough estimates.
_FITS_ANYWHERE = 128 << 10  # bytes
_WORTH_SPLITTING = 1 << 16  # operations
_MOST_MEMBERS = 16  # stages in a group
_LEAST_FOLD = 32  # elements read for each output, for a reduction to be split
CONTIGUOUS_RUN = 64  # elements: the least that is cut from an innermost axis


@dataclass(eq=False)
class Group:
    stages: list[Stage]
    axes: list[SharedAxis]
    is_open: bool = True  # else it is one stage with a rule of its own

    def is_partial(self, stage: Stage) -> bool:
        return any(axis.of_stage[stage] not in stage.axes for axis in self.axes)


def footprint(stages: Sequence[Stage], dimension: Assume = Assume.TILED) -> int:
    return sum(size_in_bytes(tensor, dimension) for tensor in touched(stages))


def touched(stages: Sequence[Stage]) -> set[Tensor]:
    return {tensor for stage in stages for tensor in (*stage.outputs, *stage.reads)}


def _in_running_order(graph: Graph, may_wait: Callable[[Stage], bool]) -> list[Stage]:
    """Order the stages as early as they can run, with a check before the stages that it protects.

    What nothing reads goes last, where it can join whichever group reads the same inputs.
    """
    read = {tensor for stage in graph.stages for tensor in stage.reads}
    depth: dict[Tensor, int] = {}
    for stage in graph.stages:
        own = 1 + max((depth.get(tensor, 0) for tensor in stage.reads), default=0)
        depth.update(dict.fromkeys(stage.outputs, own))
    _postpone(graph, depth, read, may_wait)

    def rank(stage: Stage) -> tuple[bool, int, bool]:
        is_work = stage.outputs[0] not in graph.statuses
        return is_work and read.isdisjoint(stage.outputs), depth[stage.outputs[0]], is_work

    return sorted(graph.stages, key=rank)


def _postpone(
    graph: Graph, depth: dict[Tensor, int], read: Set[Tensor], may_wait: Callable[[Stage], bool]
) -> None:
    """Deepen each stage that `may_wait` as far as its readers allow. It then has more to join."""
    last, needed = max(depth.values(), default=0), dict[Tensor, int]()  # by a reader of that depth
    for stage in reversed(graph.stages):
        own = last
        if any(tensor in read or tensor in graph.statuses for tensor in stage.outputs):
            own = depth[stage.outputs[0]]
            latest = min(needed.get(tensor, last) for tensor in stage.outputs) - 1
            if own < latest and not read.isdisjoint(stage.outputs) and may_wait(stage):
                own = latest
                depth.update(dict.fromkeys(stage.outputs, own))
        needed.update({tensor: min(needed.get(tensor, last), own) for tensor in stage.reads})


def group_stages(
    graph: Graph, stands_alone: Callable[[Stage], bool], choices: Choices
) -> list[Group]:
    """Group the stages, and return the groups in an order in which they can run."""
    # Whether stages share a loop with those that take several steps for each of theirs.
    may_scale = functools.cache(lambda: choices.switch("scales", "shared"))
    # Whether a gradient's sum waits for others on its operands, and a reduction that shares little
    # with a group stays out of it.
    by_reuse = functools.cache(lambda: choices.switch("joins", "by_reuse"))

    def may_wait(stage: Stage) -> bool:
        return not stands_alone(stage) and is_factorable(stage.values[0]) and by_reuse()

    groups: list[Group] = []
    made_in: dict[Tensor, int] = {}
    for stage in _in_running_order(graph, may_wait):
        earliest = max((made_in.get(tensor, 0) for tensor in stage.reads), default=0)
        places = range(max(earliest, len(groups) - _MOST_MEMBERS), len(groups))
        is_alone = stands_alone(stage)
        joined = (i for i in places if _join(groups[i], stage, may_scale, by_reuse))
        place = None if is_alone else next(joined, None)
        if place is None:
            place = len(groups)
            groups.append(
                Group([stage], [], is_open=False) if is_alone else single(stage, may_scale)
            )
        made_in.update(dict.fromkeys(stage.outputs, place))
    return groups


def single(
    stage: Stage, may_scale: MayScale = lambda: False, *, may_split_reduction: bool = True
) -> Group:
    """Return a group of one stage."""
    axes = [axis for axis in stage.axes if axis.extent is not ONE]
    group = Group([stage], _shared(stage, axes, may_scale))
    reduced = _splittable_axes(stage) if may_split_reduction else []
    if not reduced or volume(stage.axes) * cost(stage.values, Assume.SHARED) < _WORTH_SPLITTING:
        return group
    offset = leading_offset(Reduction.of(outer_reductions(stage.values)[0]))
    ordered = by_stride([*(axis for axis in axes if stride(offset, axis)), *reduced], offset)
    sums_columns = (
        ordered[0] in reduced and ordered[-1] in axes and volume(reduced, Assume.SHARED) >= 256
    )
    if sums_columns or _tile_count(group.axes) < ENOUGH_TILES:
        return Group([stage], _shared(stage, ordered, may_scale))
    return group


def _shared(stage: Stage, axes: Sequence[Expr], may_scale: MayScale) -> list[SharedAxis]:
    shared = [SharedAxis(axis.extent) for axis in axes]
    for each, axis in zip(shared, axes, strict=True):
        each.add(stage, axis, may_scale)
    return shared


def _splittable_axes(stage: Stage) -> list[Expr]:
    nodes = outer_reductions(stage.values)
    if len(nodes) != 1 or not (reduction := Reduction.of(nodes[0])).reducer.reorderable:
        return []
    # Partial results must stay small beside what they are folded from.
    largest = max(map(elements, stage.reads), default=0)
    is_small = volume(stage.axes) <= max(largest // _LEAST_FOLD, ENOUGH_TILES * CONTIGUOUS_RUN)
    return list(reduction.axes) if is_small and not is_ragged(reduction.axes) else []


def _tile_count(axes: Sequence[SharedAxis]) -> int:
    return math.prod(
        math.ceil(typical(axis.extent, Assume.TILED) / (CONTIGUOUS_RUN if axis.is_innermost else 1))
        for axis in axes
    )


def _own_axis(
    shared: SharedAxis, stage: Stage, loads: Sequence[Expr], made: Set[Tensor], may_scale: MayScale
) -> Expr | None:
    """Return the axis of `stage` that can follow `shared`, by the positions that it reads at."""
    followers = [e for e in loads if e.data in shared.dims]
    # What the group makes exists only for this tile; what it merely reads is a hint.
    needs = [e for e in followers if e.data in made]
    places = [(e.args[(dim := shared.dims[e.data])], e.data.shape[dim]) for e in needs or followers]
    allowed = (*stage.axes, *_splittable_axes(stage)) if places else ()
    holds = all if needs else any
    for axis in (a for a, _ in places if a in allowed and a.extent is shared.extent):
        if not needs or all(a is axis and size is axis.extent for a, size in places):
            return axis
    for axis in allowed if shared.has_planes else ():
        steps = coarser(shared.extent, axis.extent)
        if steps and holds(keeps_pace(*place, axis, steps) for place in places) and may_scale():
            return axis
    return None


def _join(group: Group, stage: Stage, may_scale: MayScale, by_reuse: Callable[[], bool]) -> bool:
    """Add `stage` to `group` if enough of the group's axes are its own too."""
    made = {tensor for member in group.stages for tensor in member.outputs}
    unfinished = {t for member in group.stages if group.is_partial(member) for t in member.outputs}
    common = touched(group.stages) & stage.reads
    if not group.is_open or len(group.stages) >= _MOST_MEMBERS or not common or common & unfinished:
        return False
    extents = [axis.extent for axis in reduced_axes(stage.values)]
    loads, own = find(Op.LOAD, *stage.values, *extents), dict[SharedAxis, Expr]()
    for axis in group.axes:
        found = _own_axis(axis, stage, loads, made, may_scale)
        if found is not None and found not in own.values():
            own[axis] = found
    whole = [axis for axis in own if own[axis] in stage.axes]
    sizes = footprint(group.stages), footprint([stage])
    is_related = 16 * sum(size_in_bytes(tensor, Assume.TILED) for tensor in common) >= max(sizes)
    # Strips of columns would waste most of what memory delivers.
    is_strip = len(whole) < len(own) and all(axis.is_innermost for axis in whole)
    for kept in [list(own)] if is_strip else [whole, list(own)]:
        count = _tile_count(kept)
        fits = count >= ENOUGH_TILES or footprint([*group.stages, stage]) <= _FITS_ANYWHERE * count
        changes_little = kept == group.axes and sizes[1] <= 16 * sizes[0]
        if kept and fits and (is_related or changes_little):
            # Partial results ask for long tiles, which the whole group would pay for.
            if not is_related and len(kept) > len(whole) and by_reuse():
                return False
            for axis in kept:
                axis.add(stage, own[axis], may_scale)
            group.stages, group.axes = [*group.stages, stage], kept
            return True
    return False
