"""The passes from a stage graph to a program for a GPU, in the order in which they run."""

import functools
from dataclasses import replace

from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.ir.verify import is_enabled, verified, verify
from opkiln.dsl.process import room_to_recurse
from opkiln.schedules.analysis.chains.sweeps import with_sweeps
from opkiln.schedules.analysis.matching import Decision
from opkiln.schedules.analysis.scans.regions import with_scans
from opkiln.schedules.cuda.emit.program import emit_program
from opkiln.schedules.cuda.kernels import expressions_of
from opkiln.schedules.cuda.rules import (
    contraction,
    dispatch,
    halves,
    scatter,
    spans,
    windows,
)
from opkiln.schedules.cuda.rules.chain import fusing
from opkiln.schedules.cuda.rules.chain.sizes import go_by_warpgroups
from opkiln.schedules.cuda.rules.context import Context, Rule
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.gpu import Gpu
from opkiln.schedules.interface.limits import Limits, within_limits
from opkiln.schedules.interface.program import Program
from opkiln.schedules.rewrites.chains import Chains
from opkiln.schedules.rewrites.extremes import recognise_extremes, share_extremes
from opkiln.schedules.rewrites.gradient_sums import factor_gradient_sums
from opkiln.schedules.rewrites.inlining import inline
from opkiln.schedules.rewrites.ranges import pad_short_ranges
from opkiln.schedules.rewrites.scans import if_chosen, outside_scans
from opkiln.schedules.rewrites.scans.directions import align_recurrences
from opkiln.schedules.rewrites.scans.prefixes import scan_prefixes
from opkiln.schedules.rewrites.separable import separate_windows

# Tried in order. A stage that all decline leads a group of rows, or else is a map.
RULES: dict[str, Rule] = {
    "scatter": scatter,
    "contraction": contraction,
    "spans": spans,
    "windows": windows,
}
RULE_NAMES = (
    *RULES,
    "tensor_cores",
    "warpgroups",
    "halves",
    "passes",
    "chain",
    "scan",
    "rows",
    "columns",
    "map",
)


@room_to_recurse()
def schedule(graph: Graph, gpu: Gpu, limits: Limits, config: str | None, strict: bool) -> Program:
    """Schedule `graph`. For `config` and `strict`, see `Choices`."""

    def attempt(frugal: bool) -> Program:
        choices = Choices(config, strict=strict)
        preview = functools.partial(Decision.preview, choices=choices)
        context = Context(gpu, limits, frugal, preview, lambda rule: not choices.omits(rule))

        g = outside_scans(graph, share_extremes, recognise_extremes)
        if not frugal:
            g = verified(scan_prefixes(g, choices), "scan_prefixes")
        g = outside_scans(g, pad_short_ranges)
        g, rounded = halves.round_declared(g, context, choices)
        chains = Chains(g, [], []) if frugal else fusing.fuse(g, context, choices)
        g = verified(chains.graph, "fuse_chains")
        # Tensor cores need a narrow operand as it is, however small.
        g = verified(
            inline(g, set(), frugal=frugal, domains=chains.domains, small_bytes=0), "inline"
        )
        g = verified(halves.store(g, rounded, chains.domains), "store_rounded")
        if not frugal:
            g = _factor_gradient_sums(g, chains, choices)
        if chains.domains:
            context = replace(context, is_ordered=fusing.compares_products(g.stages))
        g = verified(align_recurrences(g), "align_recurrences")
        g = with_scans(g, gathers=False)
        if not frugal:
            g = with_sweeps(outside_scans(g, separate_windows), chains.domains)
            context = replace(context, sweeps_by_warpgroups=go_by_warpgroups(context, choices, g))
            g = verified(dispatch.split_long_reductions(g, context, choices), "two_pass")
            g = verified(dispatch.merge_siblings(g, context, choices), "merge_siblings")
        groups = dispatch.plan_groups(g, context, choices, RULES)
        if is_enabled():
            body = [s for group in groups for kernel in group.kernels for s in kernel.body]
            verify(expressions_of(body), "rules", is_lowered=True)
        remarks = [f"factors that are declared as {half} are rounded to it" for half in rounded]
        return emit_program(graph, groups, choices, [*chains.remarks, *remarks])

    return within_limits(attempt, limits, threads=0)


def _factor_gradient_sums(graph: Graph, chains: Chains, choices: Choices) -> Graph:
    def factor(each: Graph) -> Graph:
        return factor_gradient_sums(each, chains.domains)

    return if_chosen(graph, factor, choices, "gradient_sums", "factored")
