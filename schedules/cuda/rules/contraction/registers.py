"""Any contraction, with a small tile of totals in each thread's registers."""

import itertools
from dataclasses import dataclass

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import INDEX, TRUE, Expr, variable
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import replace, substitute, substitute_all
from opkiln.dsl.ir.values import cast, is_nan
from opkiln.schedules.analysis.contractions import Contraction, operands
from opkiln.schedules.cuda.kernels import Do, Kernel, Loop, Statement, When
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.contraction.tiles import Tiling, guarded_factors, has_runs
from opkiln.schedules.cuda.rules.staging.pipeline import Work
from opkiln.schedules.cuda.rules.staging.tiles import Tile
from opkiln.schedules.cuda.rules.threads import positions, power_of_two, serial
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.gpu import BANKS_BYTES, STATIC_SHARED_BYTES
from opkiln.schedules.lowering import reductions
from opkiln.schedules.lowering.memory import fetch, with_fetches, write

# These figures, and the sizes in `_config`, are rough estimates.
_SIDE = 16  # a block has this many threads along each side
_GROUP = 4  # neighbouring rows or columns of one thread, which it reads as a vector
_RUN = 512  # terms, after which a long sum is added to its total


@dataclass(frozen=True)
class RegisterConfig:
    rows: int  # of one thread
    columns: int
    depth: int  # terms staged at a time


def _operands(contraction: Contraction) -> dict[Expr, bool]:
    """Return the operands that are staged in shared memory, each with whether it is a left one."""
    roots = [*logic.conjuncts(contraction.reduction.where), *contraction.reduction.sources]
    left = dict.fromkeys(operands(roots, contraction.rows, contraction.columns), True)
    return left | dict.fromkeys(operands(roots, contraction.columns, contraction.rows), False)


def fits(contraction: Contraction) -> bool:
    """Return whether the tiles fit in shared memory under every config. A product's two do."""
    size = sum(8 if e.dtype == INDEX else itemsize(e.dtype) for e in _operands(contraction))
    padding = BANKS_BYTES * len(_operands(contraction))
    is_small = size * (4 * _SIDE + _GROUP) * 8 + padding <= STATIC_SHARED_BYTES
    return bool(contraction.factors()) or is_small


def plan(context: Context, choices: Choices, contraction: Contraction) -> Kernel:
    config = _config(context, choices, contraction)
    tiling = Tiling(
        contraction, config.rows * _SIDE, config.columns * _SIDE, config.depth, _SIDE**2
    )
    kernel, reduction = tiling.kernel, contraction.reduction
    i, j = variable("row", config.rows), variable("column", config.columns)
    row, column = _place(i, kernel.thread // _SIDE), _place(j, kernel.thread % _SIDE)
    k, cell = variable("term", config.depth), i * config.columns + j
    factors = contraction.factors() and guarded_factors(contraction)
    stages, reads = 2 if factors else 1, list[Expr]()

    def staged(value: Expr, is_left: bool) -> Expr:
        if value.dtype == INDEX:
            return cast(staged(cast(value, "int64"), is_left), INDEX)
        side, place, own = (tiling.rows, row, i) if is_left else (tiling.columns, column, j)
        shape = tiling.shape_of(value, side)
        pitch = side.size + _GROUP * shape.is_deep  # spreads a column of the tile over the banks
        tile = Tile.by_terms(kernel, shape, stages, pitch)
        tiling.stage(value, side, tile)
        held = kernel.new_private("operand", own.extent.data, value.dtype)
        read = write(held, own, fetch(tile.tensor, tile.offset(tiling.step) + k * pitch + place))
        reads.extend(substitute(read, {own: n}) for n in range(own.extent.data))
        return fetch(held, own)

    def each(*body: Statement, unrolled: bool = True) -> Statement:
        return Loop(i, [Loop(j, body, unrolled)], unrolled)

    size, reducer = config.rows * config.columns, reduction.reducer
    totals = [kernel.new_private("total", size, source.dtype) for source in reduction.sources]
    held = [fetch(total, cell) for total in totals]
    if factors:
        term = staged(factors[0], True) * staged(factors[1], False)
        folded = reductions.fused_sum(term.dtype).combine(held, [term])
    else:
        parts = {e: staged(e, is_left) for e, is_left in _operands(contraction).items()}
        down = tiling.step * config.depth + k
        roots = replace([reduction.where, *reduction.sources], parts)
        where, *sources = with_fetches(substitute_all(roots, positions(down, reduction.axes)))
        folded = reducer.fold(held, sources, logic.all_of([logic.below(down, tiling.terms), where]))
    start = [write(t, cell, v) for t, v in zip(totals, reducer.identity, strict=True)]
    update = serial([write(t, cell, v) for t, v in zip(totals, folded, strict=True)])
    work: list[Statement] = [Loop(k, [Do(reads), each(update)], unrolled=factors is not None)]
    is_free_sum = reducer.kind is Op.ADD and reducer.reorderable
    if is_free_sum and has_runs(contraction, _RUN):
        earlier = kernel.new_private("earlier", size, totals[0].dtype)
        held = list(reducer.combine([fetch(earlier, cell)], held))
        work.append(
            When(tiling.ends_run(_RUN), [each(Do([write(earlier, cell, held[0]), *start]))])
        )
        start = [*start, write(earlier, cell, reducer.identity[0])]
    group = min(config.columns, _GROUP)
    run = variable("run", config.columns // group)
    stores = [contraction.finished(held).at({j: run * group + n}) for n in range(group)]
    epilogue = Loop(run, tiling.write(stores, row, substitute(column, {j: run * group})), True)
    body = [each(Do(start)), tiling.steps(stages, Work(work)), Loop(i, [epilogue], True)]
    if factors and reduction.where is not TRUE:
        # A term that is left out became 0 times the other side, which is NaN if that is not finite.
        points = itertools.product(range(config.rows), range(config.columns))
        results = [substitute_all(held, {i: a, j: b})[0] for a, b in points]
        exact = each(*tiling.write([contraction.store], row, column), unrolled=False)
        body.append(When(is_nan(sum(results[1:], results[0])), [exact]))
    return tiling.finish(body)


def _place(own: Expr, thread: Expr) -> Expr:
    group = min(own.extent.data, _GROUP)
    return (own // group * _SIDE + thread) * group + own % group


def _config(context: Context, choices: Choices, contraction: Contraction) -> RegisterConfig:
    sources = contraction.reduction.sources
    is_light = contraction.factors() is not None and itemsize(sources[0].dtype) == 4
    fills_gpu = volume(contraction.axes) >= context.gpu.multiprocessors * (8 * _SIDE) ** 2
    sizes = (1, 2, 4, 8) if is_light else (1, 2, 4)
    rows, columns = (
        power_of_two(-(-volume(side) // _SIDE), 1, 8 if is_light and fills_gpu else 4)
        for side in (contraction.rows, contraction.columns)
    )
    heuristic = RegisterConfig(rows, columns, 16 if is_light and rows * columns < 32 else 8)
    depths = (8, 16) if is_light else (8,)
    return choices.pick("contraction", heuristic, rows=sizes, columns=sizes, depth=depths)
