"""Gathering the sinks of each domain into one unit of work, with the stages that finish them."""

import itertools
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace

from opkiln.dsl.autodiff.inversion import Contribution, invert
from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ONE, TRUE, ZERO, Expr, Tensor, find, node
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.numeric import Assume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import cycles_of, flattened, in_units
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.schedules.analysis.chains.sinks import Domain, Sink, members_of
from opkiln.schedules.analysis.costs import outer_reductions, size_in_bytes
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.units import Unit


@dataclass(frozen=True)
class Epilogue:
    """A stage that needs only one row's results at a time, over the axes of the sink it follows."""

    stage: Stage
    sink: Sink
    store: Store


@dataclass(frozen=True, eq=False, kw_only=True)
class Sweep(Unit):
    """Sinks and their epilogues. A task takes a block of rows."""

    domain: Domain
    sinks: tuple[Sink, ...]
    epilogues: tuple[Epilogue, ...]
    # For a sink that keeps the columns, the copy of its output that is written in place of that.
    copies: Mapping[Sink, Epilogue]

    @property
    def folds_rows(self) -> bool:
        return any(sink.kept is self.domain.columns for sink in self.sinks)


def with_sweeps(graph: Graph, domains: Sequence[Domain]) -> Graph:
    """Replace the sinks of each of `domains` with a `Sweep`."""
    stages = list(graph.stages)
    for domain in domains:
        if members := [stage for stage in stages if domain.holds(stage)]:
            sinks = tuple(Sink.of(stage, domain) for stage in members)
            domain = _oriented(domain, sinks)
            epilogues = _epilogues(stages, domain, sinks, graph.statuses.keys())
            copies = _copies(stages, domain, sinks, graph.results)
            members += [each.stage for each in (*epilogues, *copies.values())]
            sweep = Sweep.of(
                members,
                domain=domain,
                sinks=sinks,
                epilogues=tuple(epilogues),
                copies=copies,
            )
            stages = list(flattened(in_units([*(s for s in stages if s not in members), sweep])))
    return replace(graph, stages=tuple(stages))


def can_be_ordered(
    stages: Sequence[Stage], new: Sequence[Domain], old: Sequence[Domain], *, has_recurrences: bool
) -> bool:
    """Return whether no sweep would wait for something that waits for it. The `old` do not."""
    members = {d: held for d, held in members_of([*new, *old], stages).items() if held}
    if not has_recurrences:  # then a cycle lies between the first and the last of its sinks
        stages, members = _around(stages, members, new)
    sweeps = [Unit.of(held) for held in members.values()]
    held = {stage for sweep in sweeps for stage in sweep.parts}
    # The search for cycles is quick if the order is nearly right already.
    lasts = {sweep.parts[-1]: sweep for sweep in sweeps}
    units = [lasts.get(s, s) for s in stages if s in lasts or s not in held]
    return not any(stage in sweeps for cycle in cycles_of(units) for stage in cycle)


def _around(
    stages: Sequence[Stage], members: Mapping[Domain, list[Stage]], new: Sequence[Domain]
) -> tuple[Sequence[Stage], dict[Domain, list[Stage]]]:
    """Return the shortest run of `stages` that has the `new` sweeps and splits none."""
    places = dict(zip(stages, itertools.count()))
    spans = {domain: (places[held[0]], places[held[-1]]) for domain, held in members.items()}
    met = [domain for domain in new if domain in spans]
    inside, ends = dict[Domain, list[Stage]](), list[int]()
    while met:
        inside |= {domain: members[domain] for domain in met}
        ends += [end for domain in met for end in spans.pop(domain)]
        met = [d for d, (first, last) in spans.items() if first <= max(ends) and last >= min(ends)]
    return stages[min(ends) : max(ends) + 1] if ends else (), inside


def _oriented(domain: Domain, sinks: Sequence[Sink]) -> Domain:
    """Give the rows to the side with the larger results, as the other's are summed by parts."""

    def size(side: Expr) -> int:
        outputs = (t for sink in sinks if sink.kept is side for t in sink.stage.outputs)
        return sum(size_in_bytes(tensor, Assume.STORED) for tensor in outputs)

    return domain if size(domain.rows) >= size(domain.columns) else domain.transposed()


def _epilogues(
    stages: Sequence[Stage], domain: Domain, sinks: Sequence[Sink], statuses: Set[Tensor]
) -> list[Epilogue]:
    # Where a task has each tensor: at the indices that it has just written.
    at_hand = {
        tensor: (sink, sink.stage.axes)
        for sink in sinks
        if sink.kept is domain.rows
        for tensor in sink.stage.outputs
    }
    later = {tensor for sink in sinks for tensor in sink.stage.outputs}
    found = []
    for stage in stages:
        if stage.reads.isdisjoint(later) or domain.holds(stage):
            continue
        is_map = not isinstance(stage, Unit) and not outer_reductions(stage.values)
        is_ready = stage.reads & later <= at_hand.keys() and statuses.isdisjoint(stage.outputs)
        if is_map and is_ready and (epilogue := _following(stage, at_hand)):
            found.append(epilogue)
            at_hand |= dict.fromkeys(stage.outputs, (epilogue.sink, epilogue.store.indices))
        later.update(stage.outputs)
    return found


def _copies(
    stages: Sequence[Stage], domain: Domain, sinks: Sequence[Sink], results: Sequence[Tensor]
) -> dict[Sink, Epilogue]:
    found = {}
    for sink in sinks:
        output, *others = sink.stage.outputs
        readers = [stage for stage in stages if output in stage.reads]
        if (
            sink.kept is domain.columns
            and not others
            and output not in results
            and len(readers) == 1
        ):
            is_copy = [value.op for value in readers[0].values] == [Op.LOAD] and readers[0].axes
            if is_copy and (copy := _following(readers[0], {output: (sink, sink.stage.axes)})):
                found[sink] = copy
    return found


def _following(
    stage: Stage, at_hand: dict[Tensor, tuple[Sink, tuple[Expr, ...]]]
) -> Epilogue | None:
    """Return `stage` over a sink's axes, if it reads each element that is at hand just once."""
    store, axes = Store.of(stage), tuple(axis for axis in stage.axes if axis.extent is not ONE)
    reads = [e for e in find(Op.LOAD, *store.values) if e.data in at_hand]
    if not reads:
        return None
    lead = max(reads, key=lambda e: size_in_bytes(e.data))
    sink, written = at_hand[lead.data]
    if index.product(lead.data.shape) is not index.product(stage.outputs[0].shape):
        return None
    element = node(Op.LOAD, stage.outputs[0].dtype, store.indices, stage.outputs[0])
    pieces = list(invert(Contribution(axes, lead.args, TRUE, element), lead.data.shape))
    if len(pieces) != 1 or pieces[0].summed or pieces[0].where is not TRUE:
        return None
    placements = pieces[0].placements
    if tuple(p.axis.extent for p in placements) != lead.data.shape:
        return None
    moved = {p.axis: position for p, position in zip(placements, written, strict=True)}
    inverse = substitute_all(pieces[0].value.args, moved)
    store = store.at({a: i for a, i in zip(store.indices, inverse, strict=True) if a is not ZERO})
    reads = [e for e in find(Op.LOAD, *store.values) if e.data in at_hand]
    return (
        Epilogue(stage, sink, store) if all(e.args == at_hand[e.data][1] for e in reads) else None
    )


def computes_single_products(graph: Graph) -> bool:
    """Return whether a stage computes some of a sweep's products for itself, in a fixed order."""
    sweeps = [stage for stage in graph.stages if isinstance(stage, Sweep)]
    own = {e.args[0] for s in sweeps for sink in s.sinks for e in s.domain.products(sink.parts)}
    others = (e for stage in graph.stages for e in find(Op.REDUCE, *stage.values) if e not in own)
    return any(not Reduction.of(e).reducer.reorderable and e.args[1].op is Op.MUL for e in others)
