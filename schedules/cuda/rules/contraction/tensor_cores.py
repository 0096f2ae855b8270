"""Sums of products of float16, on tensor cores and in float32.

Tiles are filled up with zeros in shared memory, so no size has to divide.
"""

from dataclasses import dataclass

from opkiln.dsl.ir.expr import TRUE, Expr, Tensor, integer, node, variable
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.values import const, is_nan, select
from opkiln.schedules.analysis.contractions import Contraction
from opkiln.schedules.cuda.kernels import At, Barrier, Do, Kernel, Loop, Statement, When
from opkiln.schedules.cuda.rules.contraction.tiles import Side, Tiling
from opkiln.schedules.cuda.rules.threads import power_of_two
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.gpu import WARP
from opkiln.schedules.lowering.memory import fetch, write

_FRAGMENT = 16  # the side of the matrices that one instruction multiplies
_HELD = _FRAGMENT**2 // WARP  # elements of a fragment of totals in each thread
_WARPS = 2  # along each side of a block; a rough estimate
_DEPTH = 32  # terms staged at a time; a rough estimate
_SKEW = 8  # spreads a column of a tile over the banks, and keeps its rows aligned


@dataclass(frozen=True)
class TensorCoreConfig:
    rows: int  # fragments of one warp
    columns: int


def as_half(e: Expr) -> Expr | None:
    """Return `e` as float16, if it is sure to be one."""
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


def plan(choices: Choices, contraction: Contraction) -> Kernel:
    rows, columns = (
        power_of_two(-(-volume(side) // (_WARPS * _FRAGMENT)), 1, 2)
        for side in (contraction.rows, contraction.columns)
    )
    config = choices.pick(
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
    multiply = _call(
        f"opkiln_mma<{shape}, {is_a_deep:d}, {is_b_deep:d}>", _address(totals, 0), *a, *b
    )
    work: list[Statement] = [Loop(k, [Do([multiply])], unrolled=True)]
    start, end = [write(totals, own, zero)], []
    if (ends_run := tiling.ends_run()) is not None:
        earlier = kernel.new_private("earlier", own.extent.data, "float32")
        both = fetch(earlier, own) + fetch(totals, own)
        work.append(When(ends_run, [Loop(own, [Do([write(earlier, own, both), *start])], True)]))
        start, end = [*start, write(earlier, own, zero)], [write(totals, own, both)]

    # Which element of a fragment a thread holds is not documented, so totals go through memory.
    pitch = tiling.columns.size + _SKEW // 2
    exchange = kernel.new_shared("totals", tiling.rows.size * pitch, "float32")
    corner = _address(exchange, top * pitch + left)
    spill = _call(f"opkiln_store_totals<{shape}>", corner, pitch, _address(totals, 0))
    cell = variable("cell", tiling.rows.size * tiling.columns.size)
    row, column = cell // tiling.columns.size, cell % tiling.columns.size
    total = fetch(exchange, row * pitch + column)
    finish = [tiling.write(contraction.finished([total]), row, column)]
    if contraction.reduction.where is not TRUE:
        # A term that is left out became 0 times the other side, which is NaN if that is not finite.
        finish.append(When(is_nan(total), [tiling.write(contraction.store, row, column)]))
    turn = variable("turn", cell.extent // kernel.threads)
    clear, carry = (Loop(own, [Do(effects)], unrolled=True) for effects in (start, end))
    epilogue = Loop(turn, [At(cell, turn * kernel.threads + kernel.thread, finish)])
    return tiling.finish([clear, tiling.steps(work), carry, Do([spill]), Barrier(), epilogue])


def _staged(
    tiling: Tiling, factor: Expr, side: Side, place: Expr, term: Expr
) -> tuple[tuple[Expr, int], bool]:
    """Stage `factor`. Return a warp's address and pitch in it, and if its rows run in depth."""
    value = as_half(factor)
    assert value is not None
    is_deep = tiling.is_dense_in_depth(value, side)
    lines, pitch = (side.size, _DEPTH + _SKEW) if is_deep else (_DEPTH, side.size + _SKEW)
    tile = tiling.kernel.new_shared("tile", lines * pitch, "float16")
    strides = (pitch, 1) if is_deep else (1, pitch)
    tiling.stage(value, side, tile, strides)
    return (_address(tile, place * strides[0] + term * strides[1]), pitch), is_deep


def _address(tensor: Tensor, offset: Expr | int) -> Expr:
    return node(Op.ADDRESS, "handle", (integer(offset),), tensor)


def _call(function: str, *arguments: Expr | int) -> Expr:
    return node(Op.CALL, "void", tuple(map(integer, arguments)), function)
