"""Deciding whether to fuse chains, and giving each sweep the results of only one side."""

from collections.abc import Sequence
from dataclasses import replace

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir.expr import Expr, find, variable, walk
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.numeric import Assume, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.schedules.analysis.chains.sinks import Domain, Sink
from opkiln.schedules.cuda.rules.chain.operands import MOST_FEATURES
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.rewrites.chains import Chains, fuse_chains, is_worth_fusing
from opkiln.schedules.rewrites.chains.passes import renamed
from opkiln.schedules.rewrites.half_scales import unscale_halves
from opkiln.schedules.rewrites.scans import outside_scans

# As many as always fit in shared memory together.
_MOST_PRODUCTS, _MOST_CONTRACTIONS = 3, 4
_DEEPEST_BYTES = 512  # of a row of an operand
_HUGE_BYTES = 1 << 30  # of a product that is not stored, even if that takes longer


def fuse(graph: Graph, context: Context, choices: Choices) -> Chains:
    """Return `graph` with its chains as sinks, or as it is and with no domains."""
    chains = fuse_chains(outside_scans(graph, unscale_halves))
    if not chains.domains:
        return chains._replace(graph=graph)
    sided = _one_side_each(chains)
    sweeps = [(domain, _sinks(sided.graph.stages, domain)) for domain in sided.domains]
    if reason := next(filter(None, (_obstacle(*sweep) for sweep in sweeps)), None):
        return Chains(graph, [], [*chains.remarks, f"no chain is fused, as {reason}"])
    pays = all(_is_narrow(*sweep) for sweep in sweeps) or any(map(_is_huge, sided.domains))
    pays |= context.limits.workspace_bytes is not None and is_worth_fusing(chains)
    if choices.switch("chains", "fused", pays and not choices.omits("chain")):
        return sided
    return Chains(graph, [], chains.remarks)


def _is_narrow(domain: Domain, sinks: Sequence[Sink]) -> bool:
    """Return whether a block holds whole rows. Else it loads or computes them many times over."""
    for e in domain.products([e for sink in sinks for e in sink.parts]):
        size = max((itemsize(load.dtype) for load in find(Op.LOAD, e)), default=1)
        if size * volume(Reduction.of(e).axes) > _DEEPEST_BYTES:
            return False
    return sum(volume([sink.feature]) for sink in sinks if sink.feature) <= MOST_FEATURES


def _is_huge(domain: Domain) -> bool:
    return 4 * volume([*domain.batch, domain.rows, domain.columns], Assume.LONGEST) > _HUGE_BYTES


def compares_products(stages: Sequence[Stage]) -> bool:
    """Return whether a sum is compared with stored values, which its own bits may have made."""
    tests = (e for stage in stages for e in walk(*stage.values) if e.op in (Op.EQ, Op.LT, Op.LE))
    return any(
        b.reads and a is not b and any(e.op is Op.RESULT for e in walk(a))
        for test in tests
        for a, b in (test.args, test.args[::-1])
    )


def _sinks(stages: Sequence[Stage], domain: Domain) -> list[Sink]:
    return [Sink.of(stage, domain) for stage in stages if domain.holds(stage)]


def _obstacle(domain: Domain, sinks: Sequence[Sink]) -> str | None:
    products = domain.products([e for sink in sinks for e in sink.parts])
    weights = [sink.terms[0] for sink in sinks if sink.operand is not None]
    if any(e.dtype != "float32" for e in (*products, *weights)):
        return "a product is not summed in float32"
    if len(products) > _MOST_PRODUCTS or len(weights) > _MOST_CONTRACTIONS:
        return "a sweep has more operands than shared memory holds"
    return None


def _one_side_each(chains: Chains) -> Chains:
    """Give the sinks that keep a domain's columns a sweep of their own, which has those for rows.

    The product is then computed twice, but no two blocks add to one result.
    """
    stages, domains = list(chains.graph.stages), list[Domain]()
    for domain in chains.domains:
        sinks = _sinks(stages, domain)
        moved = [sink.stage for sink in sinks if sink.kept is domain.columns]
        if moved and not any(sink.kept is domain.rows for sink in sinks):
            domain = domain.transposed()
        elif moved:
            old = (*domain.batch, domain.rows, domain.columns)
            new = {axis: variable(axis.data.name, axis.extent) for axis in old}
            stages = [_with_axes(stage, new) if stage in moved else stage for stage in stages]
            *batch, rows, columns = new.values()
            domains.append(Domain(tuple(batch), columns, rows))
        domains.append(domain)
    return chains._replace(graph=replace(chains.graph, stages=tuple(stages)), domains=domains)


def _with_axes(stage: Stage, new: dict[Expr, Expr]) -> Stage:
    axes = tuple(new.get(axis, axis) for axis in stage.axes)
    return replace(stage, axes=axes, values=tuple(renamed(value, new) for value in stage.values))
