"""Sums of products on tensor cores, by an instruction from the table.

Tiles are filled up with zeros in shared memory, so no size has to divide.
"""

from dataclasses import dataclass

from opkiln.dsl.dtypes import FLOATS, itemsize
from opkiln.dsl.ir.expr import Expr, variable
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.values import const
from opkiln.schedules.analysis.contractions import Contraction
from opkiln.schedules.cuda.kernels import Do, Kernel, Loop, Statement, When, address, invoke
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.contraction.tiles import (
    TENSOR_RUN,
    Tiling,
    guarded_factors,
    has_runs,
)
from opkiln.schedules.cuda.rules.staging import fragments
from opkiln.schedules.cuda.rules.staging.fragments import HELD, SIDE, Operands
from opkiln.schedules.cuda.rules.staging.pipeline import PipelineConfig, Work
from opkiln.schedules.cuda.rules.staging.tiles import Tile
from opkiln.schedules.cuda.rules.threads import power_of_two
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.gpu import STATIC_SHARED_BYTES, WARP
from opkiln.schedules.interface.grid import mma_struct
from opkiln.schedules.lowering.memory import fetch, write

# These figures, and the sizes in `_config`, are rough estimates.
_WARPS = 2  # along each side of a block
_STEP = 2  # instructions along the depth of a tile


@dataclass(frozen=True)
class TensorCoreConfig:
    rows: int  # fragments of one warp
    columns: int


def match(context: Context, contraction: Contraction) -> Operands | None:
    if contraction.any_factors() is None or not contraction.reduction.reducer.reorderable:
        return None
    return fragments.for_tensor_cores(context, *guarded_factors(contraction))


def plan(context: Context, choices: Choices, contraction: Contraction, found: Operands) -> Kernel:
    dtype = found.instruction.total
    is_long = dtype in FLOATS and has_runs(contraction, TENSOR_RUN)
    config = _config(context, choices, contraction, is_long)
    height, width, depth = (
        config.rows * SIDE,
        config.columns * SIDE,
        _STEP * found.instruction.depth,
    )
    tiling = Tiling(contraction, _WARPS * height, _WARPS * width, depth, _WARPS**2 * WARP)
    kernel, sides = tiling.kernel, ((found.left, tiling.rows), (found.right, tiling.columns))
    shapes = [tiling.shape_of(*side) for side in sides]
    legal = [n for n in (2, 3, 4) if n * sum(s.bytes for s in shapes) <= STATIC_SHARED_BYTES]
    stages = choices.pick("pipeline", PipelineConfig(min(legal[-1], 3)), stages=legal).stages
    a, b = tiles = [Tile.swizzled(kernel, shape, stages) for shape in shapes]
    for tile, side in zip(tiles, sides, strict=True):
        tiling.stage(*side, tile)

    top, left = kernel.thread // WARP // _WARPS * height, kernel.thread // WARP % _WARPS * width
    own = variable("element", config.rows * config.columns * HELD)
    totals, zero = kernel.new_private("total", own.extent.data, dtype), const(0, dtype)
    sizes = f"{config.rows}, {config.columns}, {depth}"
    function = f"opkiln_multiply<{mma_struct(found.instruction)}, {sizes}, {a.layout}, {b.layout}>"
    starts = a.start(tiling.step), top, b.start(tiling.step), left
    work: list[Statement] = [Do([invoke(function, address(totals, 0), *starts)])]

    def each(*effects: Expr) -> Statement:
        return Loop(own, [Do(effects)], unrolled=True)

    start, end = [write(totals, own, zero)], list[Statement]()
    if is_long:
        earlier = kernel.new_private("earlier", own.extent.data, dtype)
        both = fetch(earlier, own) + fetch(totals, own)
        work.append(When(tiling.ends_run(TENSOR_RUN), [each(write(earlier, own, both), *start)]))
        start, end = [*start, write(earlier, own, zero)], [each(write(totals, own, both))]

    # Bytes that are not deep are loaded as even places and odd ones.
    is_mixed = [itemsize(shape.dtype) == 1 and not shape.is_deep for shape in shapes]
    run = (0, 2, 1, 3) if is_mixed[1] else (0, 1)  # a thread's neighbouring columns
    i, j = variable("row", 2 * config.rows), variable("run", 4 * config.columns // len(run))
    row = top + i // 2 * SIDE + fragments.own_row(kernel.thread, i % 2, is_mixed[0])
    column = left + fragments.own_column(kernel.thread, j * len(run), is_mixed[1])
    first = i // 2 * config.columns * HELD
    places = [first + fragments.held_at(i % 2, j * len(run) + n) for n in run]
    finish = tiling.write_fragments(totals, places, (i, j), (row, column))
    return tiling.finish([each(*start), tiling.steps(stages, Work(work)), *end, *finish])


def _config(
    context: Context, choices: Choices, contraction: Contraction, is_long: bool
) -> TensorCoreConfig:
    """Take the largest tile that leaves a block for each multiprocessor."""
    heights = (1, 2) if is_long else (1, 2, 4)  # a long sum has two sets of totals
    share = volume(contraction.axes) // (context.gpu.multiprocessors * (_WARPS * SIDE) ** 2)
    rows, columns = (
        power_of_two(-(-volume(side) // (_WARPS * SIDE)), 1, most)
        for side, most in (
            (contraction.rows, heights[-1] if share >= 16 else 2),
            (contraction.columns, 4 if share >= 8 else 2),
        )
    )
    heuristic = TensorCoreConfig(rows, columns)
    return choices.pick("tensor_cores", heuristic, rows=heights, columns=(1, 2, 4))
