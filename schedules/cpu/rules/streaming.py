"""The rule for a reduction over a contraction that is too large to store, such as a loss's logits.

A task takes a box of outputs. For each block of the reduction it computes that block of the
contraction into scratch, and folds it into its running results.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ONE, Expr, find, walk
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.values import load
from opkiln.schedules.analysis import contractions
from opkiln.schedules.analysis.costs import is_ragged, outer_reductions
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cpu.rules import tiling
from opkiln.schedules.cpu.rules.context import Builder, Context
from opkiln.schedules.cpu.rules.vectorise import nest
from opkiln.schedules.cpu.statements import Statement, loops

_BLOCKS = (48, 96, 192, 384, 768)  # that a tuner tries; the default is a rough estimate


@dataclass(frozen=True)
class StreamConfig:
    outputs: int = 192
    terms: int = 192


class Match(NamedTuple):
    outer: Reduction  # in the store
    result: Expr  # of a contraction inside `outer`


def inner_contraction(axes: Sequence[Expr], store: Store) -> Match | None:
    for outer in map(Reduction.of, outer_reductions(store.values)):
        if is_ragged(outer.axes) or not outer.reducer.reorderable:
            continue
        for result in find(Op.RESULT, *outer.sources, skip=(Op.RESULT,)):
            found = contractions.match([*axes, *outer.axes], store.with_values([result]))
            if isinstance(found, contractions.Contraction) and any(map(result.uses, outer.axes)):
                return Match(outer, result)
    return None


def match(context: Context, axes: Sequence[Expr], store: Store) -> Match | Declined:
    found = None if context.is_frugal else inner_contraction(axes, store)
    return found or Declined("none of its reductions holds a contraction")


def apply(builder: Builder, axes: Sequence[Expr], store: Store, found: Match) -> list[Statement]:
    outer, result = found
    config = builder.choices.pick("streaming", StreamConfig(), outputs=_BLOCKS, terms=_BLOCKS)
    # Outputs that differ only along the other axes share a block, so a box takes more of them.
    sharing = [axis for axis in axes if axis.extent is not ONE and not result.uses(axis)]
    # What is computed from an element of the block alone is computed once, in vectors, with it.
    around = [
        e for e in contractions.operands(outer.sources, outer.axes, sharing) if result in walk(e)
    ]
    kept = around[0] if sharing and len(around) == 1 and around[0].free == result.free else result
    cuts = [
        *tiling.cut_box([a for a in axes if result.uses(a)], config.outputs),
        *tiling.cut_box(sharing, _BLOCKS[-1]),
    ]
    boxes = sorted(cuts, key=lambda cut: axes.index(cut.axis))
    blocks = tiling.cut_box(outer.axes, config.terms)
    here, everywhere = tiling.inner_axes(boxes), tiling.positions([*boxes, *blocks])

    def scratch(name: str, over: Sequence[Expr], values: Sequence[Expr]) -> Store:
        shape = [index.upper_bound(axis.extent) or axis.extent for axis in over]
        tensors = tuple(builder.new_scratch(name, shape, v.dtype) for v in values)
        return Store(tensors, tuple(over), tuple(values))

    used = tiling.inner_axes([cut for cut in (*boxes, *blocks) if result.uses(cut.axis)])
    block = scratch("block", used, [kept]).at(everywhere)
    where, *sources = replace_nodes(
        [outer.where, *outer.sources], {kept: load(block.tensors[0], used)}
    )
    part = replace(outer, where=where, sources=tuple(sources)).at(
        everywhere, tiling.inner_axes(blocks)
    )
    start = scratch("totals", here, outer.reducer.identity)
    totals = [load(tensor, here) for tensor in start.tensors]
    update = start.with_values(outer.reducer.combine(totals, part.results()))
    finished = store.with_results(outer, totals)
    step = [*builder.loops_for(used, block), *builder.loops_for(here, update)]
    body = [nest.plan(builder.context, here, start), *loops(tiling.outer_axes(blocks), step)]
    body += builder.loops_for(here, finished.at(tiling.positions(boxes)))
    return loops(tiling.outer_axes(boxes), body, parallel=True)
