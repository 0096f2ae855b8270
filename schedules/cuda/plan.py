"""From a stage graph to kernels: rewrite, and give each stage to the first rule that fits."""

from dataclasses import dataclass

from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.schedules.analysis import scatters
from opkiln.schedules.cuda.kernels import Kernel
from opkiln.schedules.cuda.rules import contraction, maps, rows, scatter, two_pass, windows
from opkiln.schedules.cuda.rules.context import Context, Rule
from opkiln.schedules.rewrites.extremes import with_known_extremes
from opkiln.schedules.rewrites.inlining import inline
from opkiln.schedules.rewrites.ranges import with_fixed_ranges
from opkiln.schedules.rewrites.separable import separate_windows
from opkiln.schedules.rewrites.sharing import share_extremes

# Tried in order. A stage that all decline leads a group of rows, or else is a map.
RULES: dict[str, Rule] = {
    "scatter": scatter.rule,
    "contraction": contraction.rule,
    "windows": windows.rule,
}
RULE_NAMES = (*RULES, "tensor_cores", "passes", "rows", "map")


@dataclass(frozen=True)
class Group:
    stages: tuple[Stage, ...]
    remarks: tuple[str, ...]
    kernels: tuple[Kernel, ...]


def plan(graph: Graph, context: Context) -> list[Group]:
    graph = with_known_extremes(share_extremes(graph))
    graph = inline(with_fixed_ranges(graph), set(), frugal=context.is_frugal)
    graph = graph if context.is_frugal else separate_windows(graph)
    pending = [
        part
        for stage in graph.stages
        for part in ([stage] if _is_special(stage) else two_pass.split(context, stage))
    ]
    if len(pending) > len(graph.stages):
        context.choices.adopt("passes")
    groups: list[Group] = []
    while pending:
        context.choices.group = len(groups)
        groups.append(_next_group(graph, context, pending))
        del pending[: len(groups[-1].stages)]
    return groups


def _is_special(stage: Stage) -> bool:
    is_scatter = scatters.has_scatter(stage.axes, stage.values)
    return is_scatter or not isinstance(contraction.match(stage), str)


def _next_group(graph: Graph, context: Context, pending: list[Stage]) -> Group:
    stage, remarks = pending[0], list[str]()
    for name, rule in RULES.items():
        outcome = rule(context, stage)
        if not isinstance(outcome, str):
            on_tensor_cores = name == "contraction" and context.choices.has_picked("tensor_cores")
            context.choices.adopt("tensor_cores" if on_tensor_cores else name)
            return Group((stage,), (*remarks, f"rule {name}: chosen"), tuple(outcome))
        remarks.append(f"rule {name}: declined, as {outcome}")
    lanes = rows.lanes_for(stage)
    context.choices.adopt("map" if isinstance(lanes, str) else "rows")
    if isinstance(lanes, str):
        remarks += [f"rule rows: declined, as {lanes}", "rule map: chosen"]
        return Group((stage,), tuple(remarks), tuple(maps.rule(context, stage)))
    # Nothing may run between an index check and the launcher's look at its result.
    ends = (
        i
        for i, other in enumerate(pending[1:], 1)
        if _is_special(other) or not graph.statuses.keys().isdisjoint(pending[i - 1].outputs)
    )
    members = rows.gather(pending[: next(ends, len(pending))])
    kept = set(graph.results).union(*(later.reads for later in pending[len(members) :]))
    return Group(
        tuple(pending[: len(members)]),
        (*remarks, "rule rows: chosen"),
        (rows.plan(context, members, lanes, kept),),
    )
