"""Rewriting a model's equal layers once.

A graph is cut where a layer's result forks and nothing passes by, as at a residual connection. Such
a tensor is worth storing, so the sections between the cuts can be rewritten apart, and a section of
the same form as an earlier one gets a copy of that one's result.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from opkiln.dsl.ir.copying import Copier
from opkiln.dsl.ir.expr import Tensor
from opkiln.dsl.ir.graph import Graph, Stage, needed_stages
from opkiln.dsl.ir.numeric import Assume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import cycles_of, in_units, stages_of
from opkiln.schedules.analysis.chains.sinks import Domain
from opkiln.schedules.analysis.costs import outer_reductions, size_in_bytes
from opkiln.schedules.analysis.forms import Form
from opkiln.schedules.analysis.layers import Layers

Rewritten = tuple[Graph, list[Domain]]


@dataclass(eq=False)
class Section:
    stages: list[Stage]
    results: set[Tensor]  # the graph's, and what later sections read
    tensors: list[Tensor] = field(default_factory=list)  # in the order of its form
    original: "Section | None" = None  # the first of the same form


def sections_of(graph: Graph, constants: Set[Tensor], layers: Layers) -> list[Section]:
    """Return the sections in an order in which they can run, or none if few are repeated."""
    steps = {t for cycle in cycles_of(graph.stages) for stage in cycle for t in stage.outputs}
    if len(cuts := _forks(graph, layers, steps)) < 2:
        return []
    units = map(stages_of, in_units(graph.stages) if steps else graph.stages)
    sections = _with_side_inputs(graph, _levels(units, cuts, set(graph.results)), steps)
    firsts: dict[Hashable, Section] = {}
    for section in sections:

        def role(t: Tensor, results: Set[Tensor] = section.results) -> Hashable:
            is_status = t in graph.statuses
            return t in constants, t in results, is_status, t.declared, graph.ranges.get(t)

        form = Form(section.stages, role)
        section.tensors, first = form.tensors, firsts.setdefault(form.key, section)
        section.original = None if first is section else first
    rewritten = sum(len(section.stages) for section in firsts.values())
    return sections if 2 * rewritten <= len(graph.stages) else []


def by_sections(
    graph: Graph, sections: Sequence[Section], rewrite: Callable[[Graph], Rewritten]
) -> Rewritten:
    """Return what `rewrite` makes of the sections, as one graph."""
    done: dict[Section, tuple[Copier, list[Domain]]] = {}
    stages, domains, written = list[Stage](), list[Domain](), set[Tensor]()
    for section in sections:
        if (first := section.original) is None:
            part, own = rewrite(_as_graph(section, graph))
            done[section], made = (Copier(part.stages), own), part.stages
        else:
            copier, theirs = done[first]
            tensors = dict(zip(first.tensors, section.tensors, strict=True))
            copied = copier.copy(tensors, _texts(first, section))
            made, own = tuple(copied.stages), [each.renamed(copied.nodes) for each in theirs]
        # A map that several sections have chosen to store is stored by the first.
        for stage in made:
            if written.isdisjoint(stage.outputs):
                stages.append(stage)
            elif new := set(stage.outputs) - written:
                stages.append(stage.only(new))
        written.update(tensor for stage in made for tensor in stage.outputs)
        domains += own
    return replace(graph, stages=needed_stages(stages, graph.results)), domains


def _forks(graph: Graph, layers: Layers, steps: Set[Tensor]) -> set[Tensor]:
    """Return the tensors at which a layer's result, after some maps, first has several readers."""
    writers, readers = dict[Tensor, Stage](), defaultdict[Tensor, list[Stage]](list)
    for stage in graph.stages if layers.outputs else ():
        writers.update(dict.fromkeys(stage.outputs, stage))
        for tensor in stage.reads:
            readers[tensor].append(stage)
    found, results = set(), set(graph.results)
    for tensor in layers.outputs - steps:
        while len(own := readers[tensor]) == 1 and not outer_reductions(own[0].values):
            if (tensor := own[0].outputs[0]) in steps:
                break
        is_view = writers[tensor].values[0].op is Op.LOAD
        is_copied_out = any(not results.isdisjoint(each.outputs) for each in readers[tensor])
        is_fork = len(readers[tensor]) > 1 and len(writers[tensor].outputs) == 1
        if is_fork and not is_view and not is_copied_out and tensor not in steps:
            found.add(tensor)
    return {tensor for tensor in found if size_in_bytes(tensor, Assume.STORED) <= layers.widest}


def _levels(
    units: Iterable[Sequence[Stage]], cuts: Set[Tensor], results: Set[Tensor]
) -> list[list[Stage]]:
    """Group the results, and what depends on a cut, by the number of cuts before them.

    A unit is a stage or a recurrence. A cut that another tensor passes by is not made.
    """
    after: dict[Tensor, int] = {}  # the level of a tensor's first readers
    levels: dict[Stage, int] = {}
    passed = set[int]()
    for unit in units:
        reads = [tensor for stage in unit for tensor in stage.reads if tensor in after]
        made = [tensor for stage in unit for tensor in stage.outputs]
        if reads or made[0] in cuts:
            level = max((after[tensor] for tensor in reads), default=0)
            levels.update(dict.fromkeys(unit, level))
            after.update({tensor: level + (tensor in cuts) for tensor in made})
            passed.update(i for t in reads if t not in cuts for i in range(after[t], level))
        elif not results.isdisjoint(made):
            levels.update(dict.fromkeys(unit, 0))
    numbers = [0]
    for level in range(max(levels.values())):
        numbers.append(numbers[-1] + (level not in passed))
    groups: list[list[Stage]] = [[] for _ in range(numbers[-1] + 1)]
    for stage, level in levels.items():
        groups[numbers[level]].append(stage)
    return groups


def _with_side_inputs(
    graph: Graph, groups: Iterable[list[Stage]], steps: Set[Tensor]
) -> list[Section]:
    """Give each group the other stages that it needs, such as those of weights and masks.

    A map goes to every group that needs it. The result of a reduction is stored, so that all read
    the same bits, and so is what is read out of a recurrence's `steps`.
    """
    writers = {tensor: stage for stage in graph.stages for tensor in stage.outputs}
    positions = {stage: i for i, stage in enumerate(graph.stages)}
    owners: dict[Stage, Section] = {}
    sections, results = [], set(graph.results)
    for group in groups:
        sections.append(section := Section([], {t for s in group for t in s.outputs} & results))
        owners.update(dict.fromkeys(group, section))
        members, pending = set(group), list(group)
        while pending:
            for tensor in pending.pop().reads:
                if (writer := writers.get(tensor)) is None or writer in members:
                    continue
                if writer in owners:
                    owners[writer].results.add(tensor)
                    continue
                members.add(writer)
                pending.append(writer)
                if outer_reductions(writer.values) or not steps.isdisjoint((*writer.reads, tensor)):
                    owners[writer] = section
        section.stages = sorted(members, key=positions.__getitem__)
    return sections


def _as_graph(section: Section, graph: Graph) -> Graph:
    made = {tensor for stage in section.stages for tensor in stage.outputs}
    results = [tensor for tensor in section.tensors if tensor in section.results]
    return replace(
        graph,
        inputs=tuple(tensor for tensor in section.tensors if tensor not in made),
        outputs=tuple(tensor for tensor in results if tensor not in graph.statuses),
        stages=tuple(section.stages),
        statuses={tensor: graph.statuses[tensor] for tensor in results if tensor in graph.statuses},
    )


def _texts(first: Section, section: Section) -> Mapping[str, str]:
    texts = dict[str, str]()
    for old, new in zip(first.stages, section.stages, strict=True):
        texts.update(zip((old.label, *old.notes), (new.label, *new.notes), strict=False))
    return texts
