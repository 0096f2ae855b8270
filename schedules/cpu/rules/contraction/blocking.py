"""Cache blocks for a contraction, chosen by a model of its cycles."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import TRUE, ZERO, Expr, find, walk
from opkiln.dsl.ir.numeric import typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import substitute
from opkiln.dsl.ir.values import inside
from opkiln.schedules.analysis.contractions import Contraction, operands, uses_any
from opkiln.schedules.analysis.costs import cost, own_cost
from opkiln.schedules.analysis.guards import Unguarded, unguard
from opkiln.schedules.analysis.strides import by_stride, flat_offset, principal_offset, stride
from opkiln.schedules.analysis.windows import region_of
from opkiln.schedules.cpu.rules import tiling
from opkiln.schedules.cpu.rules.context import LINE, Context
from opkiln.schedules.cpu.rules.contraction.registers import fitting_tiles
from opkiln.schedules.lowering.memory import with_fetches

# The block sizes that are tried. The model's figures, here and in formulas, are rough estimates.
ROW_BLOCKS = (12, 24, 48, 72, 96, 120, 168, 264, 384, 576, 1152)
COLUMN_BLOCKS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)
DEPTH_BLOCKS = (64, 128, 192, 256, 384, 512, 768)
# Rows this far apart along the depth would each fall on a page of their own.
FAR_STRIDE = 512
_TASK_CYCLES = 400  # to start a task
_WRITE_CYCLES = 0.1  # for an output that goes straight from its register
_STREAMED = 0.1  # the share of rows read in place that takes up room in L2
_MOST_PHASES = 8  # that are sampled for the mean depth
_LINE_PER_STEP = 1.08  # the slowdown of a tile whose rows begin a new line at each step
_OTHER_OPERATION = 0.6  # beside a multiply-add, which fewer of the core's units can do


@dataclass(frozen=True)
class BlockConfig:
    tile_rows: int
    tile_vectors: int
    rows: int
    columns: int
    depth: int
    packs_once: bool  # the columns' operand, for all tasks; else each task packs its own part


class Sides:
    """A contraction's operands. The rows' are broadcast, and the columns' packed into panels."""

    def __init__(self, context: Context, contraction: Contraction) -> None:
        self.context, self.contraction = context, contraction
        reduction, rows, columns = contraction.reduction, contraction.rows, contraction.columns
        parts = [reduction.where, *reduction.sources]
        self.left = [e for e in operands(parts, rows, columns) if e.reads]
        self.right = operands(parts, columns, rows)
        self.dtype = max((e.dtype for e in (*reduction.sources, *self.right)), key=itemsize)
        self.depth = list(reduction.axes)
        if reduction.reducer.reorderable:
            ordered = by_stride(self.depth, principal_offset(self.left[0]))
            self.depth = sorted(ordered, key=lambda k: not k.extent.free)
        inner = [e for e in walk(*parts) if uses_any(e, rows) and uses_any(e, columns)]
        folding = sum(own_cost(e) for e in walk(*reduction.reducer.results))
        unfused = _OTHER_OPERATION * (sum(map(own_cost, inner)) + max(folding, 1))
        self.operations = 1 if contraction.factors() else unfused
        # The last columns, as far as they walk memory as one.
        self.run = min((_run(operand, columns) for operand in self.right), key=len)
        # A shared copy cannot follow the loops of an enclosing tile.
        self.is_whole = context.is_whole(self.right, [*columns, *contraction.batch, *self.depth])

    def is_read_in_place(self, operand: Expr) -> bool:
        if operand.op is not Op.LOAD or inside(operand.args, operand.data.shape) is not TRUE:
            return False
        return stride(flat_offset(operand), self.depth[-1]) < FAR_STRIDE

    def depth_block(self) -> int:
        """Return a deep block: changing blocks costs more than a panel that outgrows L1."""
        return DEPTH_BLOCKS[-1] if volume(self.depth) <= DEPTH_BLOCKS[-1] else 512

    def best(self, threads: int) -> tuple[float, BlockConfig]:
        """Return the blocks with the fewest estimated cycles on each of `threads`."""
        machine, contraction = self.context.machine, self.contraction
        size, lanes = itemsize(self.dtype), self.context.lanes(self.dtype)
        totals, is_fused = contraction.reduction.reducer.arity, contraction.factors() is not None
        candidates = fitting_tiles(machine, lanes, totals, 0 if is_fused else 2)
        depth, batch = self._mean_depth(), volume(contraction.batch)
        block = tiling.box_of(self.depth, self.depth_block()).points
        block = math.ceil(block * depth / max(volume(self.depth), 1))
        copy_left, finish = self._row_cycles(lanes), self._finishing_cycles()
        is_constant = self.context.is_constant(*self.right)
        is_sparse = stride(principal_offset(self.left[0]), self.depth[-1]) >= LINE
        steps = depth / max(block, 1) * (_LINE_PER_STEP if is_sparse else 1)
        kept = totals if depth > block or finish > _WRITE_CYCLES else 0
        # Rows that are read in place may stream in from farther away.
        copied = _STREAMED if all(map(self.is_read_in_place, self.left)) else 1
        column_boxes = tiling.distinct_boxes(contraction.columns, COLUMN_BLOCKS)
        packing = {box: self._column_cycles(box.points, lanes) for box in column_boxes.values()}
        options = []
        for (rows, row_box), (columns, column_box) in itertools.product(
            tiling.distinct_boxes(contraction.rows, ROW_BLOCKS).items(), column_boxes.items()
        ):
            m, n, copy_right = row_box.points, column_box.points, packing[column_box]
            tile = min(candidates, key=lambda t: t.cycles(m, n, block, self.operations))
            rounds = tiling.rounds([row_box, column_box], batch, threads)
            task = tile.cycles(m, n, block, self.operations) * steps + _TASK_CYCLES
            task += m * depth * copy_left + m * n * finish
            for packs_once in (True, False) if self.is_whole else (False,):
                held = size * (m * n * kept + block * (m * copied + (0 if packs_once else n)))
                own = n * depth * (0.12 if packs_once else copy_right)
                is_shared = packs_once and not is_constant
                shared = is_shared * batch * column_box.number * n * depth * (copy_right + 0.6)
                total = (task + own) * rounds * max(held / (0.7 * machine.l2_bytes), 1) ** 0.2
                config = BlockConfig(
                    tile.rows, tile.vectors, rows, columns, self.depth_block(), packs_once
                )
                options.append((total + shared / threads / self.context.repeats, config))
        return min(options, key=lambda option: option[0])

    def _mean_depth(self) -> float:
        """Return the mean depth over the phases of a stride, which differ in their taps."""
        size = index.product(axis.extent for axis in self.depth)
        phases = [a for a in self.contraction.batch if size.uses(a) and a.extent.op is Op.CONST]
        points = itertools.product(*(range(min(a.extent.data, _MOST_PHASES)) for a in phases))
        sizes = [typical(substitute(size, dict(zip(phases, p, strict=True)))) for p in points]
        return sum(sizes) / max(len(sizes), 1)

    def _row_cycles(self, lanes: int) -> float:
        """Estimate the cycles that one task spends preparing an element of a row."""
        total, axes = 0.1, [*self.contraction.rows, *self.depth]
        for operand in self.left:
            if not self.is_read_in_place(operand):
                share = volume(region_of(operand, axes).axes) / max(volume(axes), 1)
                total += 1.3 * share * (0.4 + cost([operand]) / lanes / 2)
        return total

    def _column_cycles(self, points: int, lanes: int) -> float:
        """Estimate the cycles to pack an element, in a box of `points` columns."""
        total, run = 0.0, index.product(axis.extent for axis in self.run)
        for operand in self.right:
            offset = principal_offset(operand)
            step = stride(offset, self.run[-1])
            if points > typical(run) and run % lanes is not ZERO:
                total += 3
            elif step == 1:
                total += 0.4
            else:
                total += 0.7 if any(stride(offset, axis) == 1 for axis in self.depth) else 1.5
            total += cost([operand]) / lanes / 2
        return total

    def _finishing_cycles(self) -> float:
        """Estimate the cycles that the epilogue spends on one output."""
        contraction, output = self.contraction, self.contraction.store.offset
        step = min(stride(output, axis) for axis in contraction.axes)
        if not any(stride(output, axis) == step for axis in contraction.columns):
            return 1.0
        return _WRITE_CYCLES if volume(self.depth) <= self.depth_block() else 0.3


class Estimate(NamedTuple):
    cycles: float
    declared: Contraction
    unguarded: Unguarded
    sides: tuple[Sides, Sides]  # the better way round first


def estimate(context: Context, declared: Contraction) -> Estimate:
    """Estimate both ways round on one thread, since the packed side decides the order of sums."""
    unguarded = unguard(declared)
    both = [Sides(context, c) for c in (unguarded.contraction, unguarded.contraction.transposed())]
    (cycles, better), (_, worse) = sorted(((s.best(1)[0], s) for s in both), key=lambda p: p[0])
    return Estimate(cycles, declared, unguarded, (better, worse))


def _run(operand: Expr, axes: Sequence[Expr]) -> list[Expr]:
    offset = principal_offset(operand)
    run, step = [axes[-1]], stride(offset, axes[-1])
    if axes[-1].extent.op is not Op.CONST and find(Op.GE0, *with_fetches([operand])):
        return run  # to test a border, each lane would have to divide
    for axis in reversed(axes[:-1]):
        if stride(offset, axis) != step * volume(run):
            break
        run.insert(0, axis)
    return run
