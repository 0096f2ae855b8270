"""Cache blocks for a contraction, chosen by a model of its cycles."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ZERO, Expr
from opkiln.dsl.ir.numeric import Assume, typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import substitute
from opkiln.schedules.analysis.costs import cost
from opkiln.schedules.analysis.strides import principal_offset, stride
from opkiln.schedules.analysis.windows import region_of
from opkiln.schedules.cpu.rules import tiling
from opkiln.schedules.cpu.rules.context import LINE
from opkiln.schedules.cpu.rules.contraction import registers
from opkiln.schedules.cpu.rules.contraction.registers import RegisterTile
from opkiln.schedules.cpu.rules.contraction.sides import Sides

# The block sizes that are tried. The model's figures, here and in formulas, are rough estimates.
ROW_BLOCKS = (12, 24, 48, 72, 96, 120, 168, 264, 384, 576, 1152)
COLUMN_BLOCKS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)
DEPTH_BLOCKS = (64, 128, 192, 256, 384, 512, 768, 1152)
_ROOMY_L2 = 1 << 20  # bytes
_FEW_ROWS = 64  # for which packing a panel takes much of the time, and a smaller one is quicker
_TASK_CYCLES = 400  # to start a task
_WRITE_CYCLES = 0.1  # for an output that goes straight from its register
_STREAMED = 0.1  # the share of rows read in place that takes up room in L2
_MOST_PHASES = 8  # that are sampled for the mean depth
_LINE_PER_STEP = 1.08  # the slowdown of a tile whose rows begin a new line at each step
_SLIVER_CYCLES = 0.6  # to pack an element of the rows
_PANEL_CYCLES = 0.12  # for an element of a panel that another step has packed


@dataclass(frozen=True)
class BlockConfig:
    tile_rows: int  # these two count an instruction's tiles, if it works on such
    tile_vectors: int
    rows: int
    columns: int
    depth: int
    packs_once: bool  # the columns' operand, for all tasks; else each task packs its own part


class Blocks(NamedTuple):
    cycles: float
    config: BlockConfig
    packs_rows: bool  # into slivers


def best(sides: Sides, threads: int) -> Blocks:
    """Return the blocks with the fewest estimated cycles on each of `threads`."""
    context, contraction, operations = sides.context, sides.contraction, sides.operations
    size, lanes = itemsize(sides.dtype), context.lanes(sides.dtype)
    totals, candidates = contraction.reduction.reducer.arity, tiles_of(sides)
    depth, batch = _mean_depth(sides), volume(contraction.batch)
    block = tiling.box_of(sides.depth, _depth_block(sides)).points
    block = math.ceil(block * depth / max(volume(sides.depth), 1))
    readings, finish = _readings(sides, lanes), _finishing_cycles(sides)
    is_constant = context.is_constant(*sides.right)
    unpacking = sum(cost([e]) / lanes / 3 for e in sides.right if sides.stored_parts(e))
    kept = totals if depth > block or finish > _WRITE_CYCLES else 0
    column_boxes = tiling.distinct_boxes(contraction.columns, COLUMN_BLOCKS)
    weight = _weight_of_packing(contraction.rows)
    packing = {b: weight * _column_cycles(sides, b.points, lanes) for b in column_boxes.values()}
    options, sharings = [], (True, False) if sides.is_whole else (False,)
    for (rows, row_box), (columns, column_box) in itertools.product(
        tiling.distinct_boxes(contraction.rows, ROW_BLOCKS).items(), column_boxes.items()
    ):
        m, n, copy_right = row_box.points, column_box.points, packing[column_box]
        tile = min(candidates, key=lambda t: t.cycles(m, n, block, operations))
        rounds = tiling.rounds([row_box, column_box], batch, threads)
        products = tile.cycles(m, n, block, operations) * depth / max(block, 1)
        for packs_once, left in itertools.product(sharings, readings):
            task = products * left.slowdown + m * depth * left.cycles + m * n * finish
            own_panels = n if unpacking or not packs_once else 0
            held = size * (m * n * kept + block * (m * left.held + own_panels))
            own = n * depth * (_PANEL_CYCLES + unpacking if packs_once else copy_right)
            is_shared = packs_once and not is_constant
            shared = is_shared * batch * column_box.number * n * depth * (copy_right + 0.6)
            crowding = max(held / (0.7 * context.machine.l2_bytes), 1) ** 0.2
            total = (task + own + _TASK_CYCLES) * rounds * crowding
            blocks = rows, columns, _depth_block(sides)
            config = BlockConfig(*tile.counts, *blocks, packs_once)
            total += shared / threads / context.repeats
            options.append(Blocks(total, config, left.is_packed))
    return min(options, key=lambda option: option.cycles)


def _weight_of_packing(rows: Sequence[Expr]) -> float:
    """Return how much packing counts. Several run-time sizes are seldom all as large as typical."""
    excess = volume(rows) / max(Assume.TYPICAL * volume(rows, Assume.SINGLE), 1)
    return 0.75 + 0.25 * max(excess, 1)


class _Reading(NamedTuple):
    """A way to read the rows' operand."""

    is_packed: bool
    cycles: float  # to prepare an element
    slowdown: float  # of the register tile
    held: float  # the room that an element takes up in L2


def _readings(sides: Sides, lanes: int) -> list[_Reading]:
    step, cycles = (
        stride(principal_offset(sides.left[0]), sides.depth[-1]),
        _row_cycles(sides, lanes),
    )
    slowdown = _LINE_PER_STEP if sides.is_on_vectors and step >= LINE else 1
    # Rows that are read in place may stream in from farther away.
    held = _STREAMED if all(map(sides.is_read_in_place, sides.left)) else 1
    plain = _Reading(False, cycles, slowdown, held)
    if not any(map(sides.lies_across, sides.left)):
        return [plain]
    return [plain, _Reading(True, max(cycles, _SLIVER_CYCLES), 1, 1.3)]


def tiles_of(sides: Sides) -> list[RegisterTile]:
    if sides.instruction and not sides.is_on_vectors:
        return list(registers.matrix_tiles(sides.instruction))
    context, totals = sides.context, sides.contraction.reduction.reducer.arity
    lanes = context.lanes(sides.dtype)
    return registers.fitting_tiles(context.machine, lanes, totals, sides.temporaries)


def _depth_block(sides: Sides) -> int:
    """Return a deep block: changing blocks costs more than a panel that outgrows L1.

    A matrix unit is too fast to take both its operands from L2.
    """
    has_room = sides.context.machine.l2_bytes >= _ROOMY_L2
    deepest = 1152 if has_room and volume(sides.contraction.rows) > _FEW_ROWS else 768
    whole, usual = (deepest, 512) if sides.is_on_vectors else (384, 256)
    return whole if volume(sides.depth) <= whole else usual


def _mean_depth(sides: Sides) -> float:
    """Return the mean depth over the phases of a stride, which differ in their taps."""
    size = index.product(axis.extent for axis in sides.depth)
    phases = [a for a in sides.contraction.batch if size.uses(a) and a.extent.op is Op.CONST]
    points = itertools.product(*(range(min(a.extent.data, _MOST_PHASES)) for a in phases))
    sizes = [typical(substitute(size, dict(zip(phases, p, strict=True)))) for p in points]
    return sum(sizes) / max(len(sizes), 1)


def _row_cycles(sides: Sides, lanes: int) -> float:
    """Estimate the cycles that one task spends preparing an element of a row."""
    total, axes = 0.1, [*sides.contraction.rows, *sides.depth]
    for operand in sides.left:
        if not sides.is_on_vectors:  # every window is copied, along the tile's words
            is_dense = stride(principal_offset(operand), sides.depth[-1]) <= 4
            total += (0.15 if is_dense else 0.8) + cost([operand]) / lanes / 2
        elif not sides.is_read_in_place(operand):
            share = volume(region_of(operand, axes).axes) / max(volume(axes), 1)
            total += 1.3 * share * (0.4 + cost([operand]) / lanes / 2)
    return total


def _column_cycles(sides: Sides, points: int, lanes: int) -> float:
    """Estimate the cycles to pack an element, in a box of `points` columns."""
    total, run = 0.0, index.product(axis.extent for axis in sides.run)
    for operand in sides.right:
        offset = principal_offset(operand)
        step = stride(offset, sides.run[-1])
        if points > typical(run) and run % lanes is not ZERO:
            total += 3
        elif step == 1:
            total += 0.4
        elif operand.op is Op.PACK:
            total += 0.7 * len(operand.args)
        else:
            total += 0.7 if any(stride(offset, axis) == 1 for axis in sides.depth) else 1.5
        total += cost([operand]) / lanes / 2
    return total


def _finishing_cycles(sides: Sides) -> float:
    """Estimate the cycles that the epilogue spends on one output."""
    contraction, output = sides.contraction, sides.contraction.store.offset
    step = min(stride(output, axis) for axis in contraction.axes)
    if not any(stride(output, axis) == step for axis in contraction.columns):
        return 1.0
    is_straight = sides.is_on_vectors and volume(sides.depth) <= _depth_block(sides)
    return _WRITE_CYCLES if is_straight else 0.3
