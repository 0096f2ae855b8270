"""Recurrences: the cycles of a stage graph.

Each stage of a cycle has time for its first axis, with one extent. It reads the others at earlier
steps, or at the same step if they come before it. A reverse one takes its last step first.
"""

import contextlib
import graphlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from opkiln.dsl.ir.bounds import greatest
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, Tensor, find, node
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import substitute_all, transform


@dataclass(frozen=True, eq=False)
class Recurrence:
    stages: tuple[Stage, ...]  # in the order of one step

    @property
    def length(self) -> Expr:
        return self.stages[0].axes[0].extent

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for stage in self.stages for tensor in stage.outputs]

    @property
    def states(self) -> set[Tensor]:
        """Return the tensors that are read at another step."""
        return {read.data for read, lag in self.lags() if lag is not ZERO}

    @property
    def is_reverse(self) -> bool:
        return any(greatest(lag) < 0 for _, lag in self.lags())

    def lags(self) -> Iterator[tuple[Expr, Expr]]:
        """Yield each read of the recurrence's own tensors, with how many steps back it goes."""
        own = set(self.tensors)
        for stage in self.stages:
            yield from (
                (e, lag_of(stage, e)) for e in find(Op.LOAD, *stage.values) if e.data in own
            )


def lag_of(stage: Stage, read: Expr) -> Expr:
    time = stage.axes[0]
    return substitute_all([time - read.args[0]], {time: 0} if time.extent is ONE else {})[0]


def in_units(stages: Sequence[Stage]) -> list[Stage | Recurrence]:
    """Return `stages` in an order in which they can run, with each cycle as one unit."""
    earlier = _earlier(stages)
    leaders, cycles = list(range(len(stages))), {min(each): each for each in _cycles(earlier)}
    for leader, cycle in cycles.items():
        for member in cycle:
            leaders[member] = leader
    before: dict[int, set[int]] = {leader: set() for leader in leaders}
    for place, reads in enumerate(earlier):
        before[leaders[place]] |= {leaders[read] for read in reads} - {leaders[place]}
    return [
        _recurrence([stages[i] for i in cycles[place]]) if place in cycles else stages[place]
        for place in _stable_order(before)
    ]


def cycles_of(stages: Sequence[Stage]) -> list[list[Stage]]:
    read = set[Tensor]()
    for stage in stages:
        read |= stage.reads
        if not read.isdisjoint(stage.outputs):
            return [[stages[place] for place in cycle] for cycle in _cycles(_earlier(stages))]
    return []


def recurrences_of(stages: Sequence[Stage]) -> list[Recurrence]:
    units = in_units(stages) if cycles_of(stages) else []
    return [unit for unit in units if isinstance(unit, Recurrence)]


def stages_of(unit: Stage | Recurrence) -> tuple[Stage, ...]:
    return unit.stages if isinstance(unit, Recurrence) else (unit,)


def flattened(units: Iterable[Stage | Recurrence]) -> tuple[Stage, ...]:
    return tuple(stage for unit in units for stage in stages_of(unit))


def reversed_in_time(recurrence: Recurrence) -> tuple[Recurrence, list[Stage]]:
    """Return the same steps stored in the other order, and the views that give its own tensors."""
    last = recurrence.length - 1
    flipped = {t: Tensor(t.name, t.shape, t.dtype) for t in recurrence.tensors}

    def read(tensor: Tensor, indices: Sequence[Expr]) -> Expr:
        return node(Op.LOAD, tensor.dtype, (last - indices[0], *indices[1:]), flipped[tensor])

    stages, views = [], []
    for stage in recurrence.stages:
        values = redirected(
            stage, lambda e: read(e.data, e.args) if e.data in flipped else None
        ).values
        values = tuple(substitute_all(values, {stage.axes[0]: last - stage.axes[0]}))
        stages.append(
            replace(stage, outputs=tuple(map(flipped.__getitem__, stage.outputs)), values=values)
        )
        views += [Stage((t,), stage.axes, (read(t, stage.axes),)) for t in stage.outputs]
    return Recurrence(tuple(stages)), views


def redirected(stage: Stage, change: Callable[[Expr], Expr | None]) -> Stage:
    """Return `stage` with `change` applied to its loads."""
    values = transform(stage.values, lambda e: change(e) if e.op is Op.LOAD else None)
    return replace(stage, values=tuple(values))


def _earlier(stages: Sequence[Stage]) -> list[list[int]]:
    """Return, for each stage, the places of those that it reads."""
    places = {tensor: place for place, stage in enumerate(stages) for tensor in stage.outputs}
    return [sorted({places[t] for t in stage.reads if t in places}) for stage in stages]


def _cycles(earlier: Sequence[Sequence[int]]) -> list[list[int]]:
    if all(not reads or reads[-1] < place for place, reads in enumerate(earlier)):
        return []
    with contextlib.suppress(graphlib.CycleError):  # the search below may take quadratic time
        graphlib.TopologicalSorter(dict(enumerate(earlier))).prepare()
        return []
    later: list[list[int]] = [[] for _ in earlier]
    for place, reads in enumerate(earlier):
        for read in reads:
            later[read].append(place)
    cycles, taken = [], set[int]()
    for place, reads in enumerate(earlier):
        may_close = reads and reads[-1] >= place and place not in taken
        if may_close and (cycle := _reached(place, earlier) & _reached(place, later)):
            cycles.append(sorted(cycle))
            taken |= cycle
    return cycles


def _reached(start: int, edges: Sequence[Sequence[int]]) -> set[int]:
    found, pending = set[int](), list(edges[start])
    while pending:
        if (place := pending.pop()) not in found:
            found.add(place)
            pending += edges[place]
    return found


def _stable_order(before: dict[int, set[int]]) -> list[int]:
    """Return a topological order that is as near to ascending as it can be."""
    sorter, ready, order = graphlib.TopologicalSorter(before), list[int](), []
    sorter.prepare()
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], reverse=True)
        order.append(ready.pop())
        sorter.done(order[-1])
    return order


def _recurrence(stages: Sequence[Stage]) -> Recurrence:
    places = {tensor: place for place, stage in enumerate(stages) for tensor in stage.outputs}
    before = {
        place: {
            places[e.data]
            for e in find(Op.LOAD, *stage.values)
            if e.data in places and lag_of(stage, e) is ZERO
        }
        for place, stage in enumerate(stages)
    }
    return Recurrence(tuple(stages[place] for place in _stable_order(before)))
