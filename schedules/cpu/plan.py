"""From a stage graph to steps: rewrite, group, and give each group to the first rule that fits."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from opkiln.dsl.ir.expr import Expr, Tensor
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.schedules.analysis import scatters
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cpu.rules import fusion, grouping, prefetching, scatter, streaming, winograd
from opkiln.schedules.cpu.rules.context import Context, Rule
from opkiln.schedules.cpu.rules.contraction import direct
from opkiln.schedules.cpu.rules.vectorise import nest
from opkiln.schedules.cpu.statements import Statement
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.limits import Limits
from opkiln.schedules.interface.machine import Machine
from opkiln.schedules.rewrites.extremes import with_known_extremes
from opkiln.schedules.rewrites.inlining import inline, is_contraction
from opkiln.schedules.rewrites.layouts import keep_channels_innermost, transpose_small_operands
from opkiln.schedules.rewrites.ranges import with_fixed_ranges
from opkiln.schedules.rewrites.separable import separate_windows
from opkiln.schedules.rewrites.sharing import share_extremes
from opkiln.schedules.rewrites.widening import widen_long_scatters

# Tried in order. A stage that all decline is tiled, alone or with its neighbours, and given a nest.
RULES: dict[str, Rule] = {
    "scatter": scatter.rule,
    "winograd": winograd.rule,
    "contraction": direct.rule,
    "streaming": streaming.rule,
}
RULE_NAMES = (*RULES, "tiles")


@dataclass(frozen=True)
class GroupPlan:
    """What became of one group, for the plan's reader."""

    stages: tuple[Stage, ...]
    remarks: tuple[str, ...]
    steps: tuple[list[Statement], ...]
    setup: tuple[list[Statement], ...]


@dataclass(frozen=True)
class Plan:
    context: Context
    groups: tuple[GroupPlan, ...]


def plan(
    graph: Graph,
    machine: Machine,
    constants: Set[Tensor],
    limits: Limits,
    choices: Choices,
    *,
    frugal: bool,
) -> Plan:
    """If `frugal`, whatever can be recomputed is, and no rule takes scratch."""
    graph = share_extremes(graph if frugal else widen_long_scatters(graph))
    graph = inline(with_fixed_ranges(with_known_extremes(graph)), constants, frugal=frugal)
    if not frugal:
        graph = separate_windows(transpose_small_operands(keep_channels_innermost(graph)))
    context = Context(machine, limits, choices, set(constants), frugal, add_stage, loops_for)
    for stage in graph.stages:
        if stage.reads and context.is_constant(*stage.values, *stage.axes):
            context.constants.update(
                () if set(stage.outputs) & set(graph.results) else stage.outputs
            )

    def stands_alone(stage: Stage) -> bool:
        is_special = is_contraction(stage) or scatters.has_scatter(stage.axes, stage.values)
        streams = streaming.inner_contraction(stage.axes, Store.of(stage)) is not None
        is_apart = stage.outputs[0] in context.constants or stage.outputs[0] in graph.statuses
        return frugal or is_special or streams or is_apart

    groups, plans = grouping.group_stages(graph, stands_alone), []
    last_read = {
        t: i for i, group in enumerate(groups) for stage in group.stages for t in stage.reads
    }
    for choices.group, group in enumerate(groups):
        context.remarks, steps, setup = [], len(context.steps), len(context.setup)
        if len(group.stages) == 1:
            add_stage(context, group.stages[0])
        else:
            context.remarks += _refusals(context, group.stages)
            later = {
                t
                for stage in group.stages
                for t in stage.outputs
                if last_read.get(t, -1) > choices.group
            }
            _add_group(context, group, later | set(graph.results))
        plans.append(
            GroupPlan(
                tuple(group.stages),
                tuple(context.remarks),
                tuple(context.steps[steps:]),
                tuple(context.setup[setup:]),
            )
        )
    return Plan(context, tuple(plans))


def add_stage(context: Context, stage: Stage) -> None:
    statements = _by_special_rule(context, stage.axes, Store.of(stage), stage.label)
    if statements is not None:
        context.add_step(statements)
    else:
        may_split = not context.is_frugal and stage.outputs[0] not in context.constants
        _add_group(
            context, grouping.single(stage, may_split_reduction=may_split), set(stage.outputs)
        )


def loops_for(context: Context, axes: Sequence[Expr], store: Store) -> list[Statement]:
    return _by_special_rule(context, axes, store, None) or [
        prefetching.along_streams(context, nest.plan(context, axes, store))
    ]


def _by_special_rule(
    context: Context, axes: Sequence[Expr], store: Store, label: str | None
) -> list[Statement] | None:
    """`label` names the stage in the remarks; without one there are none."""
    for name, rule in RULES.items():
        outcome = rule(context, axes, store)
        if label is not None:
            verdict = f"declined, as {outcome}" if isinstance(outcome, str) else "chosen"
            context.remarks.append(f"rule {name} for {label}: {verdict}")
        if not isinstance(outcome, str):
            context.choices.adopt(name)
            return outcome
    return None


def _refusals(context: Context, stages: Sequence[Stage]) -> list[str]:
    """Why no special rule takes any of `stages`, which do not stand alone."""
    reasons = {
        name: [rule(context, s.axes, Store.of(s)) for s in stages] for name, rule in RULES.items()
    }
    return [
        f"rule {name}: declined, as {', or '.join(dict.fromkeys(map(str, own)))}"
        for name, own in reasons.items()
    ]


def _add_group(context: Context, group: grouping.Group, read_later: Set[Tensor]) -> None:
    context.choices.adopt("tiles")
    context.remarks.append(
        f"rule tiles for {', '.join(stage.label for stage in group.stages)}: chosen"
    )
    for stage in fusion.plan_group(context, group, read_later):
        context.remarks.append(f"{stage.label} is folded from a partial result per tile")
        fusion.plan_group(
            context, grouping.single(stage, may_split_reduction=False), set(stage.outputs)
        )
