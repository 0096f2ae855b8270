"""Any contraction, with a small tile of totals in each thread's registers."""

import itertools
from dataclasses import dataclass

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import INDEX, TRUE, Expr, variable
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import replace, substitute_all
from opkiln.dsl.ir.values import cast, is_nan
from opkiln.schedules.analysis.contractions import Contraction, operands
from opkiln.schedules.analysis.stores import with_fetches
from opkiln.schedules.cuda.kernels import (
    Do,
    Kernel,
    Loop,
    Statement,
    When,
    fetch,
    positions,
    put,
    serial,
)
from opkiln.schedules.cuda.rules.context import Context, power_of_two
from opkiln.schedules.cuda.rules.contraction.tiles import Tiling
from opkiln.schedules.lowering import reductions

_TEAM = 16  # a block has this many threads along each side
_GROUP = 4  # neighbouring rows or columns of one thread, which it reads as a vector


@dataclass(frozen=True)
class RegisterConfig:
    rows: int  # of one thread
    columns: int
    depth: int  # terms staged at a time


def plan(context: Context, contraction: Contraction) -> Kernel:
    config = _config(context, contraction)
    tiling = Tiling(
        contraction, config.rows * _TEAM, config.columns * _TEAM, config.depth, _TEAM**2
    )
    kernel, reduction = tiling.kernel, contraction.reduction
    i, j = variable("row", config.rows), variable("column", config.columns)
    row, column = _place(i, kernel.thread // _TEAM), _place(j, kernel.thread % _TEAM)
    k, cell, factors = variable("term", config.depth), i * config.columns + j, tiling.factors()

    def staged(value: Expr, is_left: bool) -> Expr:
        if value.dtype == INDEX:
            return cast(staged(cast(value, "int64"), is_left), INDEX)
        side, place = (tiling.rows, row) if is_left else (tiling.columns, column)
        pitch = side.size + _GROUP  # spreads a column of the tile over the banks
        tile = kernel.new_shared("tile", pitch * config.depth, value.dtype)
        tiling.stage(value, side, tile, (1, pitch))
        return fetch(tile, k * pitch + place)

    def each(*body: Statement, unrolled: bool = True) -> Statement:
        return Loop(i, [Loop(j, body, unrolled)], unrolled)

    size, reducer = config.rows * config.columns, reduction.reducer
    totals = [kernel.new_private("total", size, source.dtype) for source in reduction.sources]
    held = [fetch(total, cell) for total in totals]
    if factors:
        term = staged(factors[0], True) * staged(factors[1], False)
        folded = reductions.fused_sum(term.dtype).combine(held, [term])
    else:
        roots = [*logic.conjuncts(reduction.where), *reduction.sources]
        parts = {e: staged(e, True) for e in operands(roots, contraction.rows, contraction.columns)}
        parts |= {
            e: staged(e, False) for e in operands(roots, contraction.columns, contraction.rows)
        }
        down = tiling.step * config.depth + k
        where, *sources = with_fetches(
            substitute_all(
                replace([reduction.where, *reduction.sources], parts),
                positions(down, reduction.axes),
            )
        )
        folded = reducer.fold(held, sources, logic.all_of([logic.below(down, tiling.terms), where]))
    start = [put(t, cell, v) for t, v in zip(totals, reducer.identity, strict=True)]
    update = serial([put(t, cell, v) for t, v in zip(totals, folded, strict=True)])
    work: list[Statement] = [Loop(k, [each(update)], unrolled=factors is not None)]
    if (
        reducer.kind is Op.ADD
        and reducer.reorderable
        and (ends_run := tiling.ends_run()) is not None
    ):
        earlier = kernel.new_private("earlier", size, totals[0].dtype)
        held = list(reducer.combine([fetch(earlier, cell)], held))
        work.append(When(ends_run, [each(Do([put(earlier, cell, held[0]), *start]))]))
        start = [*start, put(earlier, cell, reducer.identity[0])]
    body = [
        each(Do(start)),
        tiling.steps(work),
        each(tiling.write(contraction.finished(held), row, column)),
    ]
    if factors and reduction.where is not TRUE:
        # A term that is left out became 0 times the other side, which is NaN if that is not finite.
        points = itertools.product(range(config.rows), range(config.columns))
        results = [substitute_all(held, {i: a, j: b})[0] for a, b in points]
        exact = each(tiling.write(contraction.store, row, column), unrolled=False)
        body.append(When(is_nan(sum(results[1:], results[0])), [exact]))
    return tiling.finish(body)


def _place(own: Expr, thread: Expr) -> Expr:
    group = min(own.extent.data, _GROUP)
    return (own // group * _TEAM + thread) * group + own % group


def _config(context: Context, contraction: Contraction) -> RegisterConfig:
    sources = contraction.reduction.sources
    is_light = contraction.factors() is not None and itemsize(sources[0].dtype) == 4
    fills_gpu = volume(contraction.axes) >= context.gpu.multiprocessors * (8 * _TEAM) ** 2
    sizes = (1, 2, 4, 8) if is_light else (1, 2, 4)
    rows, columns = (
        power_of_two(-(-volume(side) // _TEAM), 1, 8 if is_light and fills_gpu else 4)
        for side in (contraction.rows, contraction.columns)
    )
    heuristic = RegisterConfig(rows, columns, 16 if is_light and rows * columns < 32 else 8)
    depths = (8, 16) if is_light else (8,)
    return context.choices.pick("contraction", heuristic, rows=sizes, columns=sizes, depth=depths)
