"""Giving each stage to the first rule that matches it, or else to `rows` or `maps`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from opkiln.dsl.ir.expr import Tensor
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.schedules.analysis.chains.sweeps import Sweep
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.analysis.scans.units import Scan
from opkiln.schedules.analysis.scatters import has_scatter
from opkiln.schedules.analysis.units import Unit
from opkiln.schedules.cuda.kernels import Group, Kernel
from opkiln.schedules.cuda.rules import (
    chain,
    columns,
    contraction,
    maps,
    rows,
    scans,
    siblings,
    spans,
    transposes,
    two_pass,
)
from opkiln.schedules.cuda.rules.context import Context, Rule
from opkiln.schedules.interface.choices import Choices

# Of carrying out a contraction, by a decision that each makes.
_WAYS = {"tensor_cores": "tensor_cores", "group_tile": "warpgroups"}


def _stands_alone(context: Context, stage: Stage) -> bool:
    """Return whether `stage` is neither split in two passes nor joined to a group of rows."""
    if isinstance(stage, Unit) or has_scatter(stage.axes, stage.values):
        return True
    return not isinstance(contraction.match(context, stage), Declined)


def split_long_reductions(graph: Graph, context: Context, choices: Choices) -> Graph:
    stages: list[Stage] = []
    for stage in graph.stages:
        found = None if isinstance(stage, Unit) else two_pass.match(context, stage)
        if found is None or isinstance(found, Declined) or _stands_alone(context, stage):
            stages.append(stage)
        else:
            stages += two_pass.apply(choices, stage, found)
    if len(stages) > len(graph.stages):
        choices.adopt("passes")
    return replace(graph, stages=tuple(stages))


def merge_siblings(graph: Graph, context: Context, choices: Choices) -> Graph:
    pairs = itertools.pairwise(graph.stages)
    epilogues = {b for a, b in pairs if isinstance(a, Scan) and not b.reads.isdisjoint(a.outputs)}
    merged = siblings.merge(graph, lambda s: s in epilogues or _stands_alone(context, s))
    return merged if merged is not graph and choices.switch("siblings", "merged") else graph


def plan_groups(
    graph: Graph, context: Context, choices: Choices, rules: Mapping[str, Rule]
) -> list[Group]:
    def next_group(pending: Sequence[Stage]) -> Group:
        stage, remarks = pending[0], list[str]()

        def chosen(name: str, kernels: Sequence[Kernel], count: int = 1) -> Group:
            ways = (way for decision, way in _WAYS.items() if choices.has_picked(decision))
            choices.adopt(next(ways, name))
            return Group(pending[:count], [*remarks, f"rule {name}: chosen"], kernels)

        def kept_after(count: int) -> set[Tensor]:
            return set(graph.results).union(*(later.reads for later in pending[count:]))

        if isinstance(stage, Scan):
            following = next(_may_join(graph, context, pending), None)
            needed = kept_after(1), kept_after(2)
            kernels, joins = scans.apply(context, choices, stage, following, needed)
            return chosen("scan", kernels, 1 + joins)
        if isinstance(stage, Sweep):
            kernels, remarks = chain.apply(context, choices, stage, kept_after(1))
            return chosen("chain", kernels)
        row = rows.match(context.gpu, stage, _may_join(graph, context, pending))
        for name, rule in rules.items():
            if rule is spans and not isinstance(row, Declined) and len(row.members) > 1:
                continue  # the stages that join a row save more
            if not isinstance(found := rule.match(context, stage), Declined):
                return chosen(name, rule.apply(context, choices, stage, found))
            remarks.append(f"rule {name}: declined, as {found.reason}")
            if found.decision:
                found.decision.take(choices)
        if isinstance(row, Declined):
            remarks.append(f"rule rows: declined, as {row.reason}")
            column = columns.match(context.gpu, stage, _may_join(graph, context, pending))
            if isinstance(column, Declined):
                remarks.append(f"rule columns: declined, as {column.reason}")
            elif choices.switch("columns", "used", not choices.group_omits("columns")):
                count = len(column.members)
                return chosen("columns", [columns.apply(choices, column, kept_after(count))], count)
            return chosen(
                "map", transposes.tiled(choices, stage) or maps.apply(context, choices, stage)
            )
        kept = kept_after(len(row.members))
        return chosen("rows", [rows.apply(choices, row, kept)], len(row.members))

    groups, pending = list[Group](), graph.stages
    while pending:
        choices.group = len(groups)
        groups.append(next_group(pending))
        pending = pending[len(groups[-1].stages) :]
    return groups


def _may_join(graph: Graph, context: Context, pending: Sequence[Stage]) -> Iterator[Stage]:
    """Yield the stages after the first, as far as they may share its kernel."""
    for before, stage in itertools.pairwise(pending):
        # Nothing may run between an index check and the launcher's look at its result.
        if not graph.statuses.keys().isdisjoint(before.outputs) or _stands_alone(context, stage):
            return
        yield stage
