"""Cache blocks for a contraction, chosen by a model of its cycles."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir.expr import TRUE, Expr, walk
from opkiln.dsl.ir.numeric import typical, volume
from opkiln.dsl.ir.values import inside
from opkiln.schedules.analysis.contractions import Contraction, operands, uses_any
from opkiln.schedules.analysis.costs import cost, own_cost
from opkiln.schedules.analysis.strides import by_stride, flat_offset, principal_offset, stride
from opkiln.schedules.analysis.windows import region_of
from opkiln.schedules.cpu import tiles
from opkiln.schedules.cpu.context import Context
from opkiln.schedules.cpu.contraction.registers import fitting_tiles

ROW_BLOCKS = (12, 24, 48, 72, 96, 120, 168, 264, 384, 576, 1152)
COLUMN_BLOCKS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)
DEPTH_BLOCKS = (64, 128, 192, 256, 384, 512, 768)
# Rows this far apart along the depth would each fall on a page of their own.
_FAR_STRIDE = 512
_TASK_CYCLES = 400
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
        self.operations = (
            1
            if contraction.factors()
            else _OTHER_OPERATION * (sum(map(own_cost, inner)) + max(folding, 1))
        )
        # A shared copy cannot follow the loops of an enclosing tile.
        self.is_whole = context.is_whole(self.right, [*columns, *contraction.batch, *self.depth])

    def is_read_in_place(self, operand: Expr) -> bool:
        if operand.op != "load" or inside(operand.args, operand.data.shape) is not TRUE:
            return False
        return stride(flat_offset(operand), self.depth[-1]) < _FAR_STRIDE

    def depth_block(self) -> int:
        """A whole panel of this depth fits half the nearest cache, on the narrowest machines."""
        total = volume(self.depth)
        return 512 if total <= 512 else 256

    def best(self, threads: int) -> tuple[float, BlockConfig]:
        """The blocks with the fewest estimated cycles on each of `threads`."""
        machine, contraction = self.context.machine, self.contraction
        size, lanes = itemsize(self.dtype), self.context.lanes(self.dtype)
        totals, is_fused = contraction.reduction.reducer.arity, contraction.factors() is not None
        candidates = fitting_tiles(machine, lanes, totals, 0 if is_fused else 2)
        depth, batch = volume(self.depth), volume(contraction.batch)
        block = tiles.box_and_count(self.depth, self.depth_block())[0]
        copy_left, copy_right, finish = self._unit_costs(lanes)
        is_constant = self.context.is_constant(*self.right)
        options = []
        for (rows, (m, row_count)), (columns, (n, column_count)) in itertools.product(
            tiles.distinct_boxes(contraction.rows, ROW_BLOCKS).items(),
            tiles.distinct_boxes(contraction.columns, COLUMN_BLOCKS).items(),
        ):
            tile = min(candidates, key=lambda t: t.cycles(m, n, block, self.operations))
            rounds = math.ceil(batch * row_count * column_count / threads)
            task = tile.cycles(m, n, block, self.operations) * depth / max(block, 1) + _TASK_CYCLES
            task += m * depth * copy_left + m * n * finish
            for packs_once in (True, False) if self.is_whole else (False,):
                held = size * (m * n * totals + block * (m + (0 if packs_once else n)))
                own = n * depth * (0.12 if packs_once else copy_right)
                shared = (
                    0
                    if is_constant or not packs_once
                    else batch * column_count * n * depth * (copy_right + 0.6)
                )
                total = (
                    (task + own) * (rounds + 0.1) * max(held / (0.7 * machine.l2_bytes), 1) ** 0.2
                )
                config = BlockConfig(
                    tile.rows, tile.vectors, rows, columns, self.depth_block(), packs_once
                )
                options.append((total + shared / threads, config))
        return min(options, key=lambda option: option[0])

    def _unit_costs(self, lanes: int) -> tuple[float, float, float]:
        """Cycles for a row's element in one task, a column's element, and an output."""
        contraction = self.contraction
        left = 0.1
        for operand in self.left:
            if not self.is_read_in_place(operand):
                axes = [*contraction.rows, *self.depth]
                share = volume(region_of(operand, axes).axes) / max(volume(axes), 1)
                left += 1.3 * share * (0.4 + cost([operand]) / lanes / 2)
        right = sum(
            _copy_cycles(principal_offset(e), contraction.columns, self.depth, lanes)
            + cost([e]) / lanes / 2
            for e in self.right
        )
        output = contraction.store.offset
        step = min(stride(output, axis) for axis in contraction.axes)
        along_columns = any(stride(output, axis) == step for axis in contraction.columns)
        return left, right, 0.3 if along_columns else 1.0


def _copy_cycles(offset: Expr, columns: Sequence[Expr], depth: Sequence[Expr], lanes: int) -> float:
    """To pack one element, by how the lanes of a panel lie in the source."""
    steps = [stride(offset, axis) for axis in columns]
    is_flat = all(
        a == b * typical(inner.extent)
        for a, b, inner in zip(steps, steps[1:], columns[1:], strict=False)
    )
    last = columns[-1].extent
    if not is_flat and (last.op != "const" or last.data % lanes):
        return 3
    if steps[-1] == 1:
        return 0.4
    return 0.7 if any(stride(offset, axis) == 1 for axis in depth) else 1.5
