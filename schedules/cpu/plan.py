"""The passes from a stage graph to a program for a CPU, in the order in which they run."""

import functools
from dataclasses import dataclass, replace

from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.numeric import assuming_at_least
from opkiln.dsl.ir.reductions import is_factorable
from opkiln.dsl.ir.verify import is_enabled, verified, verify
from opkiln.dsl.process import room_to_recurse
from opkiln.schedules.analysis import downsampling
from opkiln.schedules.analysis.chains.sinks import Domain
from opkiln.schedules.analysis.chains.sweeps import with_sweeps
from opkiln.schedules.analysis.contractions import is_contraction
from opkiln.schedules.analysis.layers import Layers, layers_of, streams_weights
from opkiln.schedules.analysis.matching import Decision
from opkiln.schedules.analysis.scans.regions import with_scans
from opkiln.schedules.analysis.scatters import has_scatter
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.units import Unit
from opkiln.schedules.cpu.emit.program import emit_program
from opkiln.schedules.cpu.rules import scatter, streaming, winograd
from opkiln.schedules.cpu.rules.chain import instruction
from opkiln.schedules.cpu.rules.context import Context, Rule
from opkiln.schedules.cpu.rules.contraction import direct
from opkiln.schedules.cpu.rules.contraction.dots import most_columns
from opkiln.schedules.cpu.rules.dispatch import Dispatcher
from opkiln.schedules.cpu.rules.grouping import group_stages
from opkiln.schedules.cpu.statements import Plan, nests_of
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.instructions import Instruction
from opkiln.schedules.interface.limits import Limits, within_limits
from opkiln.schedules.interface.machine import Machine
from opkiln.schedules.interface.program import Program
from opkiln.schedules.rewrites.chains import Chains, fuse_chains, is_worth_fusing
from opkiln.schedules.rewrites.cropping import crop_unread
from opkiln.schedules.rewrites.extremes import recognise_extremes, share_extremes
from opkiln.schedules.rewrites.few_filters import sum_channels_first
from opkiln.schedules.rewrites.gaps import skip_gaps
from opkiln.schedules.rewrites.gradient_sums import factor_gradient_sums
from opkiln.schedules.rewrites.half_scales import unscale_halves
from opkiln.schedules.rewrites.halves import round_operands, store_rounded
from opkiln.schedules.rewrites.inlining import SMALL_BYTES, inline
from opkiln.schedules.rewrites.layouts import (
    keep_channels_innermost,
    transpose_small_operands,
    weights_along_sums,
)
from opkiln.schedules.rewrites.quantised import factor_quantised_sums
from opkiln.schedules.rewrites.ranges import pad_short_ranges
from opkiln.schedules.rewrites.scans import if_chosen, outside_scans
from opkiln.schedules.rewrites.scans.chunks import cut_into_chunks
from opkiln.schedules.rewrites.scans.directions import align_recurrences
from opkiln.schedules.rewrites.scans.prefixes import scan_prefixes
from opkiln.schedules.rewrites.sections import Rewritten, by_sections, sections_of
from opkiln.schedules.rewrites.separable import separate_windows
from opkiln.schedules.rewrites.vector_products import doubling_vectors
from opkiln.schedules.rewrites.widening import widen_long_scatters

# Tried in order. A stage that all decline is tiled, alone or with its neighbours, and given a nest.
RULES: dict[str, Rule] = {
    "scatter": scatter,
    "winograd": winograd,
    "contraction": direct,
    "streaming": streaming,
}
RULE_NAMES = (*RULES, "chain", "scan", "tiles")
_ENOUGH_SEQUENCES = 8  # to fill a vector; a scan of fewer is cut into chunks
_HALF = "bfloat16"  # the one that a CPU has instructions for
_CHUNK = 1040  # steps. Rows a power of two apart would evict each other


@dataclass(frozen=True)
class HalvesConfig:
    rounded: bool  # the factors of contractions, to the half type that they are declared as


@room_to_recurse()
def schedule(
    graph: Graph,
    machine: Machine,
    *,
    constants: frozenset[int] = frozenset(),
    limits: Limits | None = None,
    config: str | None = None,
    strict: bool = True,
) -> Program:
    """Schedule `graph`. `constants` are positions of inputs; see `Choices` for the last two."""
    allowed = limits or Limits()

    def attempt(frugal: bool) -> Program:
        choices = Choices(config, strict=strict)
        with assuming_at_least(_least_sizes(graph, choices)):
            return planned(choices, frugal)

    def planned(choices: Choices, frugal: bool) -> Program:
        plan = Plan({graph.inputs[i] for i in constants})
        preview = functools.partial(Decision.preview, choices=choices)
        context = Context(
            machine, allowed, frugal, plan.constants, plan.scratch, preview, choices.is_given
        )

        rewritten = _rewrite(graph, context, choices, plan)
        row = instruction.choose(rewritten, machine.instructions, choices)
        context = replace(context, sweeps_instruction=row, ranges=graph.ranges)
        _mark_constants(rewritten, context, plan)
        groups = group_stages(rewritten, lambda s: _stands_alone(s, rewritten, context), choices)
        Dispatcher(context, choices, plan, RULES).add_groups(groups, rewritten.results)
        if is_enabled():
            steps = [s for group in plan.groups for step in group.setup + group.steps for s in step]
            verify([w for nest in nests_of(steps) for w in nest.writes], "rules", is_lowered=True)
        return emit_program(graph, plan, machine, choices)

    return within_limits(attempt, allowed, machine.threads)


def _least_sizes(graph: Graph, choices: Choices) -> dict[str, int]:
    """Return the least sizes to assume for dimensions that the graph shrinks many times over."""
    sizes = downsampling.least_sizes(graph)
    return sizes if sizes and choices.switch("downsampling", "is_large") else {}


def _rewrite(graph: Graph, context: Context, choices: Choices, plan: Plan) -> Graph:
    """Run the graph rewrites. A frugal plan skips those that would store a new tensor."""
    graph = if_chosen(graph, crop_unread, choices, "unread", "cropped")
    layers = layers_of(graph, context.constants)
    sections = [] if context.is_frugal else sections_of(graph, context.constants, layers)
    if sections and choices.switch("sections", "apart"):
        graph, domains = by_sections(
            graph, sections, lambda section: _fuse(section, context, choices, plan, layers)
        )
        graph, plan.remarks = verified(graph, "by_sections"), list(dict.fromkeys(plan.remarks))
    else:
        graph, domains = _fuse(graph, context, choices, plan, None)
    if context.is_frugal:
        return with_scans(graph, gathers=False)
    graph = verified(cut_into_chunks(graph, _ENOUGH_SEQUENCES, _CHUNK), "cut_into_chunks")
    graph = verified(with_scans(graph), "with_scans")
    graph = outside_scans(
        graph, keep_channels_innermost, transpose_small_operands, separate_windows
    )
    graph = if_chosen(graph, sum_channels_first, choices, "few_filters", "channels_first")
    graph = if_chosen(graph, skip_gaps, choices, "gaps", "skipped")
    if any(row.total == "int32" for row in context.machine.instructions):
        doubled = doubling_vectors(context.constants, domains, in_place=most_columns(context) > 1)
        graph = if_chosen(graph, doubled, choices, "vector_products", "doubled")
    graph = outside_scans(graph, weights_along_sums(context.constants))
    return with_sweeps(graph, domains)


def _fuse(
    graph: Graph, context: Context, choices: Choices, plan: Plan, layers: Layers | None
) -> Rewritten:
    """Run the rewrites that decide what is stored. A section has the `layers` of its graph.

    For a whole graph each rewrite finds them anew, as the released configs' plans depend on that.
    """
    if not context.is_frugal:
        graph = outside_scans(graph, widen_long_scatters)
    graph = outside_scans(graph, share_extremes, recognise_extremes)
    if not context.is_frugal:
        graph = verified(scan_prefixes(graph, choices), "scan_prefixes")
    graph = outside_scans(graph, pad_short_ranges)
    domains: list[Domain] = []
    has_halves = _has_instruction_for_halves(graph, context)
    if has_halves and not all(row.is_on_vectors for row in _instructions_for_halves(context)):
        graph = if_chosen(
            graph, lambda g: unscale_halves(g, is_factorable), choices, "half_scales", "moved"
        )
    if not context.is_frugal:
        chains = fuse_chains(
            graph, context.constants, choices=choices, has_instruction=has_halves, layers=layers
        )
        plan.remarks += chains.remarks
        if chains.domains and _fuses(chains, choices, plan):
            graph, domains = verified(chains.graph, "fuse_chains"), chains.domains
    is_rounded = False
    if has_halves:
        rounded = outside_scans(graph, lambda each: round_operands(each, _HALF, domains))
        if is_rounded := set(rounded.stages) != set(graph.stages) and _rounds(choices, plan):
            graph = rounded
    graph = inline(
        graph,
        context.constants,
        frugal=context.is_frugal,
        domains=domains,
        small_bytes=0 if _keeps_halves(graph, domains, context, choices) else SMALL_BYTES,
        choices=choices,
        layers=layers,
    )
    graph = verified(align_recurrences(verified(graph, "inline")), "align_recurrences")
    if is_rounded:
        graph = outside_scans(graph, lambda inlined: store_rounded(inlined, _HALF, domains))
    graph = outside_scans(graph, lambda inlined: factor_quantised_sums(inlined, domains))
    if not context.is_frugal:
        graph = if_chosen(
            graph, lambda g: factor_gradient_sums(g, domains), choices, "gradient_sums", "factored"
        )
    return graph, domains


def _fuses(chains: Chains, choices: Choices, plan: Plan) -> bool:
    """Decide whether to fuse. A whole config that has no word of chains is for a plan with none."""
    pays = is_worth_fusing(chains)
    is_fused = choices.switch("chains", "fused", pays and not choices.omits("chain"))
    if not (is_fused or pays):
        plan.remarks.append("no chain is fused, as each product fits in cache and has no mask")
    return is_fused


def _instructions_for_halves(context: Context) -> list[Instruction]:
    return [row for row in context.machine.instructions if row.left == _HALF]


def _keeps_halves(graph: Graph, domains: list[Domain], context: Context, choices: Choices) -> bool:
    """Decide that no half is stored widened, as it would then fit no instruction of a sweep."""
    reads_halves = any(t.dtype == _HALF for stage in graph.stages for t in stage.reads)
    matters = reads_halves and bool(domains and _instructions_for_halves(context))
    return matters and choices.switch("narrow_operands", "kept")


def _has_instruction_for_halves(graph: Graph, context: Context) -> bool:
    is_declared = any(t.declared == _HALF for stage in graph.stages for t in stage.outputs)
    return is_declared and bool(_instructions_for_halves(context)) and not context.is_frugal


def _rounds(choices: Choices, plan: Plan) -> bool:
    """Decide whether to round. A tuner has no say in it, as the results would differ."""
    usual = HalvesConfig(not choices.omits("halves"))
    if is_rounded := choices.pick("halves", usual).rounded:
        choices.adopt("halves")
        plan.remarks.append(f"factors that are declared as {_HALF} are rounded to it")
    return is_rounded


def _mark_constants(graph: Graph, context: Context, plan: Plan) -> None:
    """Add the intermediates that can be computed at build time to the plan's constants."""
    for stage in graph.stages:
        is_inner = set(stage.outputs).isdisjoint(graph.results) and not isinstance(stage, Unit)
        if is_inner and stage.reads and context.is_constant(*stage.values, *stage.axes):
            plan.constants.update(stage.outputs)


def _stands_alone(stage: Stage, graph: Graph, context: Context) -> bool:
    """Return whether `stage` stays out of every group. Only such a stage is sure to meet RULES."""
    return (
        context.is_frugal
        or isinstance(stage, Unit)
        or stage.outputs[0] in context.constants
        or stage.outputs[0] in graph.statuses
        or is_contraction(stage)
        or streams_weights(stage, context.constants)
        or has_scatter(stage.axes, stage.values)
        or streaming.inner_contraction(stage.axes, Store.of(stage)) is not None
    )
