"""The work on one tile: its products, the running extremes, the other terms, and their sums."""

from collections.abc import Sequence

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import TRUE, Expr, variable
from opkiln.dsl.ir.rewrite import replace
from opkiln.dsl.ir.values import select
from opkiln.schedules.analysis.chains.repairs import repair
from opkiln.schedules.analysis.chains.sinks import Sink
from opkiln.schedules.cuda.kernels import Do, Loop, Statement
from opkiln.schedules.cuda.rules.chain.products import Products
from opkiln.schedules.cuda.rules.chain.totals import Totals
from opkiln.schedules.cuda.rules.staging import fragments
from opkiln.schedules.lowering.memory import fetch, write


def tile_work(totals: Totals, products: Products, is_first: Expr) -> list[Statement]:
    """Return the work, which unless `is_first` takes no short cut that could make a NaN."""
    frame, held = totals.frame, products.held | totals.running
    body = [*products.multiplying, *_advance(totals, held)]
    starts, effects, ends, sums = list[Expr](), list[Expr](), list[Expr](), list[Statement]()
    for sink in totals.sweep.sinks:
        where, *terms = replace(sink.parts, held)
        where = logic.all_of([frame.is_real_column, where])
        if sink.reduction is None:
            offset = index.row_major(sink.stage.axes, sink.stage.outputs[0].shape)
            is_own = logic.all_of([frame.is_real_row, where, logic.is_zero(frame.slice)])
            pairs = zip(sink.stage.outputs, terms, strict=True)
            effects += [write(tensor, offset, term, is_own) for tensor, term in pairs]
        elif sink.operand is not None:
            weights, kept = frame.new_tile("weight", "float32"), frame.new_tile("kept", "bool")
            effects.append(write(weights, frame.cell, select(where, terms[0], 0)))
            effects += [] if sink.where is TRUE else [write(kept, frame.cell, where)]
            each = next(each for each in products.weighings if each.sink is sink)
            sums += products.weigh(each, totals.of[sink][0], weights, kept, is_first)
        elif sink not in totals.extremes:
            # A tile is folded by itself first, so that a long sum's error stays small.
            reducer = sink.reduction.reducer
            own = [frame.kernel.new_private("part", 2, e.dtype) for e in reducer.identity]
            parts = [fetch(tensor, frame.i) for tensor in own]
            starts += totals.assign(own, reducer.identity)
            effects += totals.assign(own, reducer.fold(parts, terms, where))
            ends += totals.assign(totals.of[sink], reducer.combine(totals.now(sink), parts))
    return [*body, frame.rows(Do(starts), frame.columns(frame.do(effects)), Do(ends)), *sums]


def _advance(totals: Totals, held: dict[Expr, Expr]) -> list[Statement]:
    """Bring the extremes up to date, and repair the sums under them. `held` gets their sources."""
    frame, before = totals.frame, dict[Expr, Expr]()
    saving, folding, sources = list[Expr](), list[Expr](), dict[Expr, Expr]()
    for sink in totals.extremes:
        assert sink.reduction is not None
        for result in sink.results:
            old = frame.kernel.new_private("old", 2, result.dtype)
            saving.append(write(old, frame.i, held[result]))
            before[result] = fetch(old, frame.i)
        where, *terms = replace(sink.parts, held)
        where = logic.all_of([frame.is_real_column, where])
        folded = sink.reduction.reducer.fold(totals.now(sink), terms, where)
        source = frame.new_tile("source", terms[0].dtype)
        folding += [*totals.assign(totals.of[sink], folded), write(source, frame.cell, terms[0])]
        sources[sink.terms[0]] = fetch(source, frame.cell)
    if not before:
        return []
    tensors = {result.data for result in before}
    waiting = [s for s in totals.of if not s.terms[0].reads.isdisjoint(tensors)]
    body = [Do(saving), frame.columns(frame.do(folding)), *totals.joining(totals.extremes)]
    body += _repairs(totals, waiting, before)
    held |= sources
    return [frame.rows(*body)]


def _repairs(totals: Totals, sinks: Sequence[Sink], before: dict[Expr, Expr]) -> list[Statement]:
    frame, body = totals.frame, list[Statement]()
    factors = replace([repair(sink.terms[0], before) for sink in sinks], totals.running)
    kept = {e: frame.kernel.new_private("repair", 1, e.dtype) for e in dict.fromkeys(factors)}
    body.append(frame.do([write(tensor, 0, e) for e, tensor in kept.items()]))
    for sink, factor in zip(sinks, factors, strict=True):
        (total,) = totals.of[sink]
        own = variable("feature", total.shape[0] // 2)
        place = frame.i if sink.operand is None else fragments.held_at(frame.i, own)
        scaled = write(total, place, fetch(total, place) * fetch(kept[factor], 0))
        body.append(Loop(own, [Do([scaled])], unrolled=True))
    return body
