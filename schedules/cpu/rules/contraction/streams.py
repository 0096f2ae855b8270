"""Prefetching the panels that all tasks share, which register tiles read from first to last."""

from typing import NamedTuple

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import Expr, Tensor
from opkiln.dsl.ir.numeric import Assume, typical
from opkiln.schedules.analysis.costs import size_in_bytes
from opkiln.schedules.cpu.rules.context import Context
from opkiln.schedules.cpu.rules.contraction.registers import TileAxes
from opkiln.schedules.cpu.statements import Prefetch
from opkiln.schedules.interface.program import ALIGNMENT, PACKED_READ_AHEAD


class Panel(NamedTuple):
    """The panel that a register tile is at. The next one follows it in memory."""

    tensor: Tensor
    start: Expr
    length: Expr


def prefetches(context: Context, axes: TileAxes, panel: Panel) -> list[Prefetch]:
    machine, tensor = context.machine, panel.tensor
    size, element = size_in_bytes(tensor, Assume.LONG), itemsize(tensor.dtype)
    if size <= machine.l1_bytes // 2:
        return []
    near = Prefetch(tensor, tensor, index.integer(PACKED_READ_AHEAD // element), into_l1=True)
    every, passes = axes.tile.steps * axes.tile.columns, axes.row.extent // axes.tile.rows
    if typical(passes) * ALIGNMENT < every * element:  # one to an iteration would miss lines
        return [near]
    far = [_next_panel(axes, panel, every, passes)] if size > machine.l2_bytes // 2 else []
    # A tile of several steps has no instruction to spare for each line.
    return far if axes.tile.steps > 1 else [near, *far]


def _next_panel(axes: TileAxes, panel: Panel, every: int, passes: Expr) -> Prefetch:
    """Let each pass over a panel fetch its share of the next.

    Otherwise the first pass waits for memory, which then idles through all the others.
    """
    tensor, line = panel.tensor, ALIGNMENT // itemsize(panel.tensor.dtype)
    pace = index.minimum(index.ceildiv(index.integer(every), index.maximum(passes, 1)), line)
    share = index.ceildiv(panel.length, every) * pace
    first = panel.start + panel.length + axes.row // axes.tile.rows * share
    first = index.minimum(first, index.product(tensor.shape) - share)
    ahead = first - panel.start // every * pace  # so that reading the start prefetches `first`
    return Prefetch(tensor, tensor, ahead, every=every, pace=pace)
