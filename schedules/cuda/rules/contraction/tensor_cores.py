"""Sums of products of float16, on tensor cores and in float32.

Tiles are filled up with zeros in shared memory, so no size has to divide.
"""

from dataclasses import dataclass

from opkiln.dsl.ir.expr import TRUE, Expr, variable
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.values import const, is_nan, select
from opkiln.schedules.analysis.contractions import Contraction
from opkiln.schedules.cuda.kernels import (
    At,
    Barrier,
    Do,
    Kernel,
    Loop,
    Statement,
    When,
    address,
    call,
    fetch,
    put,
)
from opkiln.schedules.cuda.rules.context import Context, power_of_two
from opkiln.schedules.cuda.rules.contraction.tiles import Side, Tiling
from opkiln.schedules.interface.gpu import WARP

_FRAGMENT = 16  # the side of the matrices that one instruction multiplies
_HELD = _FRAGMENT**2 // WARP  # elements of a fragment of totals in each thread
_WARPS = 2  # along each side of a block
_DEPTH = 32
_SKEW = 8  # spreads a column of a tile over the banks, and keeps its rows aligned


@dataclass(frozen=True)
class TensorCoreConfig:
    rows: int  # fragments of one warp
    columns: int


def as_half(e: Expr) -> Expr | None:
    """`e` as float16, if it is sure to be one."""
    if e.op is Op.CAST and e.args[0].dtype == "float16" and e.dtype == "float32":
        return e.args[0]
    if e.op is Op.CONST and e.data == 0 and e.dtype == "float32":
        return const(e.data, "float16")
    if e.op is Op.SELECT:
        a, b = as_half(e.args[1]), as_half(e.args[2])
        return select(e.args[0], a, b) if a and b else None
    return None


def fits(contraction: Contraction) -> bool:
    factors = contraction.factors()
    is_free = contraction.reduction.reducer.reorderable
    return is_free and factors is not None and all(map(as_half, factors))


def plan(context: Context, contraction: Contraction) -> Kernel:
    rows, columns = (
        power_of_two(-(-volume(side) // (_WARPS * _FRAGMENT)), 1, 2)
        for side in (contraction.rows, contraction.columns)
    )
    config = context.choices.pick(
        "tensor_cores", TensorCoreConfig(rows, columns), rows=(1, 2), columns=(1, 2, 4)
    )
    height, width = config.rows * _FRAGMENT, config.columns * _FRAGMENT
    tiling = Tiling(contraction, _WARPS * height, _WARPS * width, _DEPTH, _WARPS**2 * WARP)
    kernel, factors = tiling.kernel, tiling.factors()
    assert factors is not None
    top, left = kernel.thread // WARP // _WARPS * height, kernel.thread // WARP % _WARPS * width
    k = variable("term", _DEPTH // _FRAGMENT)
    a, is_a_deep = _staged(tiling, factors[0], tiling.rows, top, k * _FRAGMENT)
    b, is_b_deep = _staged(tiling, factors[1], tiling.columns, left, k * _FRAGMENT)

    own = variable("element", config.rows * config.columns * _HELD)
    totals, zero = kernel.new_private("total", own.extent.data, "float32"), const(0, "float32")
    shape = f"{config.rows}, {config.columns}"
    multiply = call(
        f"opkiln_mma<{shape}, {is_a_deep:d}, {is_b_deep:d}>", address(totals, 0), *a, *b
    )
    work: list[Statement] = [Loop(k, [Do([multiply])], unrolled=True)]
    start, end = [put(totals, own, zero)], []
    if (ends_run := tiling.ends_run()) is not None:
        earlier = kernel.new_private("earlier", own.extent.data, "float32")
        both = fetch(earlier, own) + fetch(totals, own)
        work.append(When(ends_run, [Loop(own, [Do([put(earlier, own, both), *start])], True)]))
        start, end = [*start, put(earlier, own, zero)], [put(totals, own, both)]

    # Which element of a fragment a thread holds is not documented, so totals go through memory.
    pitch = tiling.columns.size + _SKEW // 2
    board = kernel.new_shared("totals", tiling.rows.size * pitch, "float32")
    spill = call(
        f"opkiln_store_totals<{shape}>",
        address(board, top * pitch + left),
        pitch,
        address(totals, 0),
    )
    cell = variable("cell", tiling.rows.size * tiling.columns.size)
    row, column = cell // tiling.columns.size, cell % tiling.columns.size
    total = fetch(board, row * pitch + column)
    finish = [tiling.write(contraction.finished([total]), row, column)]
    if contraction.reduction.where is not TRUE:
        # A term that is left out became 0 times the other side, which is NaN if that is not finite.
        finish.append(When(is_nan(total), [tiling.write(contraction.store, row, column)]))
    turn = variable("turn", cell.extent // kernel.threads)
    return tiling.finish(
        [
            Loop(own, [Do(start)], unrolled=True),
            tiling.steps(work),
            Loop(own, [Do(end)], unrolled=True),
            Do([spill]),
            Barrier(),
            Loop(turn, [At(cell, turn * kernel.threads + kernel.thread, finish)]),
        ]
    )


def _staged(
    tiling: Tiling, factor: Expr, side: Side, place: Expr, term: Expr
) -> tuple[tuple[Expr, int], bool]:
    """Where a warp's fragments start, their pitch, and whether the tile's rows run in depth."""
    value = as_half(factor)
    assert value is not None
    is_deep = tiling.is_dense_in_depth(value, side)
    lines, pitch = (side.size, _DEPTH + _SKEW) if is_deep else (_DEPTH, side.size + _SKEW)
    tile = tiling.kernel.new_shared("tile", lines * pitch, "float16")
    strides = (pitch, 1) if is_deep else (1, pitch)
    tiling.stage(value, side, tile, strides)
    return (address(tile, place * strides[0] + term * strides[1]), pitch), is_deep
