"""Rounding the factors that were declared as a half type, so that tensor cores can take them."""

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.dtypes import HALVES
from opkiln.dsl.ir.graph import Graph
from opkiln.schedules.analysis.chains.sinks import Domain
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.staging.fragments import instructions
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.rewrites.halves import round_operands, store_rounded
from opkiln.schedules.rewrites.scans import outside_scans


@dataclass(frozen=True)
class HalvesConfig:
    rounded: bool


def round_declared(graph: Graph, context: Context, choices: Choices) -> tuple[Graph, list[str]]:
    """Return the graph, and the types that it now rounds to. A tuner has no say, as bits differ."""
    declared = {tensor.declared for stage in graph.stages for tensor in stage.outputs}
    changed, used = graph, list[str]()
    for half in (row.left for row in instructions(context) if row.left in HALVES):
        if half in declared and not context.is_frugal:
            rounded = _rounded(changed, half)
            if set(rounded.stages) != set(changed.stages):
                changed, used = rounded, [*used, half]
    if not used or not choices.pick("halves", HalvesConfig(not choices.omits("halves"))).rounded:
        return graph, []
    choices.adopt("halves")
    return changed, used


def store(graph: Graph, halves: Sequence[str], domains: Sequence[Domain]) -> Graph:
    """Store as a half type each intermediate that is only read rounded to it."""
    for half in halves:
        graph = _stored(graph, half, domains)
    return graph


def _rounded(graph: Graph, half: str) -> Graph:
    return outside_scans(graph, lambda each: round_operands(each, half))


def _stored(graph: Graph, half: str, domains: Sequence[Domain]) -> Graph:
    return outside_scans(graph, lambda each: store_rounded(each, half, domains))
