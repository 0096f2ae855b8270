"""Gathering each recurrence, its readers and what it computes again into one unit of work."""

from collections.abc import Sequence, Set
from dataclasses import replace

from opkiln.dsl.ir.expr import Tensor, find, node
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.numeric import Assume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import (
    Recurrence,
    flattened,
    in_units,
    lag_of,
    recurrences_of,
    redirected,
)
from opkiln.schedules.analysis.contractions import is_contraction
from opkiln.schedules.analysis.costs import bytes_at_ends, size_in_bytes
from opkiln.schedules.analysis.scans.readers import MOST_LAG, Reader, reader_of
from opkiln.schedules.analysis.scans.sequences import SequenceAxis, sequence_axes
from opkiln.schedules.analysis.scans.sharing import with_shared_values
from opkiln.schedules.analysis.scans.units import Scan, direction_of


def with_scans(graph: Graph, *, gathers: bool = True) -> Graph:
    """Replace each recurrence with a `Scan`, which has nothing else in it unless it `gathers`.

    The last goes first, and may leave an earlier one idle.
    """
    stages, limit = list(graph.stages), bytes_at_ends(graph)
    while recurrences := recurrences_of([s for s in stages if not isinstance(s, Scan)]):
        own = recurrences[-1]
        tensors, others = set(own.tensors), [stage for stage in stages if stage not in own.stages]
        if tensors.isdisjoint(graph.results) and not _readers(others, tensors):
            stages = others
            continue
        if not gathers:
            scan = Scan.joining([own], [], sequence_axes(own.stages))
            stages = list(flattened(in_units([*others, scan])))
            continue
        bulky = (each for each in recurrences[:-1] if _bytes(each) > limit)
        replayed = next((each for each in bulky if _is_replayable(each, own, stages)), None)
        stages = _gathered(stages, own, replayed, _bytes(own) > limit, graph.statuses.keys())
    return replace(graph, stages=tuple(stages))


def _bytes(recurrence: Recurrence) -> int:
    return max(size_in_bytes(tensor, Assume.STORED) for tensor in recurrence.tensors)


def _readers(stages: Sequence[Stage], tensors: Set[Tensor]) -> list[Stage]:
    return [stage for stage in stages if not stage.reads.isdisjoint(tensors)]


def _downstream(stages: Sequence[Stage], tensors: Set[Tensor]) -> set[Tensor]:
    found = set(tensors)
    while more := {t for stage in _readers(stages, found) for t in stage.outputs} - found:
        found |= more
    return found


def _is_replayable(earlier: Recurrence, own: Recurrence, stages: Sequence[Stage]) -> bool:
    """Return whether `own`, or a reader of it, meets the steps of `earlier` in reverse order."""
    if earlier.length is not own.length or earlier.is_reverse == own.is_reverse:
        return False
    tensors, direction = set(earlier.tensors), direction_of(earlier)
    reads = [(s, e) for s in own.stages for e in find(Op.LOAD, *s.values) if e.data in tensors]
    lags = [
        lag * direction
        for lag in (*(lag_of(*read) for read in reads), *dict(earlier.lags()).values())
    ]
    is_near = all(lag.op is Op.CONST and 0 <= lag.data <= MOST_LAG for lag in lags)
    is_near &= all(lag.op is Op.CONST and abs(lag.data) <= MOST_LAG for _, lag in own.lags())
    links = [s for s in _readers(stages, tensors) if not s.reads.isdisjoint(own.tensors)]
    return is_near and bool(links) and bool(_common_axes(earlier, own, links))


def _common_axes(
    earlier: Recurrence, own: Recurrence, links: Sequence[Stage]
) -> list[SequenceAxis]:
    """Return the sequence axes of both, paired by the stages that read both at one position."""
    found, tensors = [], set(earlier.tensors)
    for mine in sequence_axes(own.stages):
        for theirs in sequence_axes(earlier.stages):
            dims = mine.dims | theirs.dims
            places = [
                {e.args[dims[e.data]] for e in find(Op.LOAD, *stage.values) if e.data in dims}
                for stage in links
                if stage in own.stages or len(links) == sum(s not in own.stages for s in links)
            ]
            is_alike = mine.variable.extent is theirs.variable.extent and tensors <= dims.keys()
            if is_alike and all(len(each) == 1 for each in places):
                found.append(SequenceAxis(mine.variable, dims))
                break
    return found


def _gathered(
    stages: Sequence[Stage],
    own: Recurrence,
    replayed: Recurrence | None,
    is_bulky: bool,
    statuses: Set[Tensor],
) -> list[Stage]:
    directions = dict.fromkeys(own.tensors, direction_of(own))
    sequences, copies, inside = sequence_axes(own.stages), dict[Tensor, Tensor](), [own]
    if replayed is not None:
        links = _readers(_readers(stages, set(replayed.tensors)), set(own.tensors))
        copies = {t: Tensor(t.name, t.shape, t.dtype) for t in replayed.tensors}
        sequences = [
            replace(axis, dims={copies.get(t, t): dim for t, dim in axis.dims.items()})
            for axis in _common_axes(replayed, own, links)
        ]
        directions |= dict.fromkeys(copies.values(), direction_of(replayed))
        inside = [
            Recurrence(tuple(_copied(s, copies) for s in each.stages)) for each in (own, replayed)
        ]
    readers: dict[Stage, Reader] = {}
    looped = {stage for each in recurrences_of(stages) for stage in each.stages}
    made = set(own.tensors)
    for stage in _readers(stages, {*own.tensors, *copies}):
        is_plain = (
            stage not in looped and stage.parts == (stage,) and statuses.isdisjoint(stage.outputs)
        )
        if not is_plain or (is_contraction(stage) and not (is_bulky or copies)):
            continue
        # It cannot join if it needs a result of the scan, or the scan needs one of its own.
        needs = {t for member in (*own.stages, *readers) for t in member.reads}
        if not (stage.reads - set(own.tensors)).isdisjoint(_downstream(stages, made)):
            continue
        if needs.isdisjoint(_downstream(stages, set(stage.outputs))) and (
            reader := reader_of(_copied(stage, copies), directions, sequences)
        ):
            readers[stage] = reader
            made.update(stage.outputs)
    scan = with_shared_values(Scan.joining(inside[::-1], list(readers.values()), sequences))
    others = [stage for stage in stages if stage not in own.stages and stage not in readers]
    return list(flattened(in_units([*others, scan])))


def _copied(stage: Stage, copies: dict[Tensor, Tensor]) -> Stage:
    if not copies:
        return stage
    stage = redirected(stage, lambda e: node(e.op, e.dtype, e.args, copies.get(e.data, e.data)))
    return replace(stage, outputs=tuple(copies.get(tensor, tensor) for tensor in stage.outputs))
