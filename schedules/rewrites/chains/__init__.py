"""Rewriting the readers of a matrix product as the sinks of sweeps, so that it is never stored.

The result is an ordinary graph, in which each sink computes the product for itself. A rule that
knows the sweeps computes it once for all their sinks.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from opkiln.dsl.ir.expr import Expr, Tensor, find
from opkiln.dsl.ir.graph import Graph, Stage, needed_stages
from opkiln.dsl.ir.numeric import Assume, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import recurrences_of
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import transform
from opkiln.schedules.analysis import contractions, scatters
from opkiln.schedules.analysis.chains.masks import mask_of
from opkiln.schedules.analysis.chains.sinks import Domain, Sink, members_of
from opkiln.schedules.analysis.chains.sweeps import can_be_ordered
from opkiln.schedules.analysis.costs import outer_reductions, size_in_bytes
from opkiln.schedules.analysis.layers import Layers, layers_of
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.rewrites.chains.conditions import without_zero_terms
from opkiln.schedules.rewrites.chains.domains import place_readers
from opkiln.schedules.rewrites.chains.merging import merge_scatters
from opkiln.schedules.rewrites.chains.passes import Passes
from opkiln.schedules.rewrites.chains.products import as_product, depth_of
from opkiln.schedules.rewrites.inlining import with_inlined

# These thresholds are rough estimates.
_SHALLOW = 256  # a depth at which computing an element again costs no more than storing it
_CACHED_BYTES, _LARGE_BYTES, _HUGE_BYTES = 4 << 20, 32 << 20, 256 << 20
_SPARSE = 16  # a reader of fewer than one element in so many computes those for itself
_THIN = 4  # times its rows or its columns that a product's depth is
_MOST_SWEEPS = 4


class Chains(NamedTuple):
    graph: Graph
    domains: list[Domain]
    remarks: list[str]  # why each other product is stored
    largest: int = 0  # the bytes of the largest product that is fused


def fuse_chains(
    graph: Graph,
    constants: Set[Tensor] = frozenset(),
    *,
    choices: Choices | None = None,
    has_instruction: bool = False,
    layers: Layers | None = None,
) -> Chains:
    """Fuse the chains of `graph`. `has_instruction` says that a stored product would be faster.

    With `choices`, it leaves out those that would lose on a CPU. `layers` are those of the whole
    graph, if this is a section of one.
    """
    # Chains that are estimated to lose. A whole config with no word of them is for fusing them.
    usual = choices is None or choices.omits("slow_chains")
    fuses_slow = functools.cache(
        lambda: (choices or Choices()).switch("slow_chains", "fused", usual)
    )
    large = _HUGE_BYTES if has_instruction else _LARGE_BYTES
    layers = layers or layers_of(graph, constants)
    steps = {t for r in recurrences_of(graph.stages) for t in r.tensors}
    chains, merged = Chains(graph, [], []), functools.lru_cache(1)(merge_scatters)
    kept = {tensor for tensor in layers.outputs if _bytes(tensor) <= layers.widest}
    products = filter(None, (as_product(s) for s in graph.stages if s.outputs[0] not in kept))
    readers: dict[Tensor, list[Stage]] = defaultdict(list)
    for stage in graph.stages:
        for tensor in stage.reads:
            readers[tensor].append(stage)
    # The largest first: to attention's scores, the products before and after are only operands.
    # Of two as large, the one with more readers has the other's among them.
    for product in sorted(
        products, key=lambda p: (-_bytes(p.outputs[0]), -_reductions_behind(p, readers))
    ):
        (tensor,) = product.outputs
        writer = next((stage for stage in chains.graph.stages if tensor in stage.outputs), None)
        is_intact = writer is not None and writer.reads == product.reads
        if is_intact and (depth_of(product) <= _SHALLOW or _bytes(tensor) >= large):
            found = _fused(chains, merged(chains.graph), product, steps, layers.ends, fuses_slow)
            if isinstance(found, Declined):
                chains.remarks.append(f"{product.label} begins no chain, as {found.reason}")
            else:
                largest = max(chains.largest, _bytes(tensor))
                chains = Chains(found[0], [*chains.domains, *found[1]], chains.remarks, largest)
    return chains


def is_worth_fusing(chains: Chains) -> bool:
    """Return whether a product would leave the cache, or a mask lets tiles be skipped."""
    return chains.largest > _CACHED_BYTES or any(
        mask_of(domain, [Sink.of(stage, domain) for stage in held])
        for domain, held in members_of(chains.domains, chains.graph.stages).items()
    )


def _bytes(tensor: Tensor) -> int:
    return size_in_bytes(tensor, Assume.STORED)


def _reductions_behind(product: Stage, readers: Mapping[Tensor, Sequence[Stage]]) -> int:
    """Count the reductions that read `product`, or maps of it."""
    seen, pending, count = set[Stage](), list(product.outputs), 0
    while pending:
        for stage in (s for s in readers.get(pending.pop(), ()) if s not in seen):
            seen.add(stage)
            if outer_reductions(stage.values):
                count += 1
            else:
                pending += stage.outputs
    return count


def _fused(
    chains: Chains,
    merged: Graph,
    product: Stage,
    steps: Set[Tensor],
    ends: int,
    fuses_slow: Callable[[], bool],
) -> tuple[Graph, list[Domain]] | Declined:
    """Add the chain of `product` to `chains`, whose graph is `merged` by `merge_scatters`.

    `steps` are the tensors of recurrences, and `ends` the bytes of the inputs and outputs.
    """
    graph, earlier, (tensor,) = chains.graph, chains.domains, product.outputs
    stages, readers = _with_maps_inlined(merged, product)
    if steps and any(s.outputs[0] in steps and tensor in (*s.outputs, *s.reads) for s in stages):
        return Declined("a recurrence reads it")
    if any(domain.holds(reader) for domain in earlier for reader in readers):
        return Declined("it is an operand of another")
    if earlier and not readers and tensor not in graph.results:
        # The sweeps compute it for themselves, and what else reads it takes few elements.
        sweeps_own = [s for s in merged.stages if any(domain.holds(s) for domain in earlier)]
        if set(stages).issuperset(sweeps_own):
            return replace(graph, stages=needed_stages(stages, graph.results)), []
    if not any(outer_reductions(reader.values) for reader in readers):
        return Declined("no reduction reads it")
    start, stop = stages.index(readers[0]), stages.index(readers[-1]) + 1
    outside = [s for s in stages if s.outputs[0] not in steps] if steps else stages[:stop]
    if isinstance(placed := place_readers(readers, product, outside), Declined):
        return placed
    passes = Passes()
    for stage in stages[start:stop]:
        if stage not in placed:
            passes.keep(stage)
        elif declined := passes.split(placed[stage]):
            return declined
    kept = needed_stages([*stages[:start], *passes.stages, *stages[stop:]], graph.results)
    domains = passes.domains
    sinks = [Sink.of(stage, d) for d, held in members_of(domains, kept).items() for stage in held]
    stores = sum(sink.kept is None for sink in sinks)
    if stores and stores >= sum(sink.operand is not None for sink in sinks):
        return Declined("a tensor of its size is stored in any case")
    is_cheap = depth_of(product) <= _SHALLOW or _bytes(tensor) >= ends
    if len(domains) > (_MOST_SWEEPS if is_cheap else 1):
        return Declined(f"it would be computed {len(domains)} times")
    if not can_be_ordered(kept, domains, earlier, has_recurrences=bool(steps)):
        return Declined("its sweep and another would each wait for the other")
    if (reason := _why_slower(product, domains, sinks)) and not fuses_slow():
        return Declined(reason)
    return replace(graph, stages=kept), domains


def _why_slower(product: Stage, domains: Sequence[Domain], sinks: Sequence[Sink]) -> str | None:
    """Return why sweeps would lose to storing `product`, as in the gradient of a residual block."""
    found, depth = contractions.match_stage(product), depth_of(product)
    assert not isinstance(found, Declined)
    if depth >= _THIN * min(volume(side, Assume.STORED) for side in (found.rows, found.columns)):
        return "an operand is much the larger"
    for domain in domains:
        parts = [e for sink in sinks if domain.holds(sink.stage) for e in sink.parts]
        terms = sum(volume(Reduction.of(e).axes) for e in domain.products(parts))
        if terms > 2 * max(depth, _SHALLOW):
            return "deep products that meet it would be computed again"
    return None


def _with_maps_inlined(graph: Graph, product: Stage) -> tuple[list[Stage], list[Stage]]:
    """Move what is computed from each element into its readers. Return all stages, and those."""
    maps, stages, readers = list[Stage](), list[Stage](), list[Stage]()
    made = set(product.outputs)
    for stage in graph.stages:
        if stage.reads.isdisjoint(made):
            stages.append(stage)
            continue
        if any(not stage.reads.isdisjoint(earlier.outputs) for earlier in maps):
            stage = without_zero_terms(stage)
        for earlier in maps:
            if not stage.reads.isdisjoint(earlier.outputs):
                stage = with_inlined(stage, earlier)
        if product.outputs[0] in stage.reads:
            stage = _with_few_inlined(stage, product)
        if product.outputs[0] in stage.reads:
            is_map = not any(product.outputs[0] in e.reads for e in outer_reductions(stage.values))
            is_inner = set(stage.outputs).isdisjoint(graph.results)
            (maps if is_map and is_inner else readers).append(stage)
            made.update(stage.outputs if is_map and is_inner else ())
        stages.append(stage)
    return stages, readers


def _with_few_inlined(stage: Stage, product: Stage) -> Stage:
    """Let a read of few elements, such as each row's label, compute those for itself."""
    size = volume(product.axes, Assume.STORED)
    is_scatter = scatters.has_scatter(stage.axes, stage.values)

    def computed(e: Expr) -> Expr | None:
        if e.op is not Op.LOAD or e.data not in product.outputs:
            return None
        is_few = is_scatter or _SPARSE * volume(find(Op.VAR, e), Assume.STORED) <= size
        return product.value_at(e.data, e.args) if is_few else None

    return replace(stage, values=tuple(transform(stage.values, computed)))
