"""Transforming the filters into panels: in a step for all tasks, or in each task for itself."""

from collections.abc import Callable, Sequence

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import Expr, Tensor, integer, variable
from opkiln.dsl.ir.rewrite import substitute
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cpu.rules import tiling
from opkiln.schedules.cpu.rules.context import LINE, Builder, Context
from opkiln.schedules.cpu.rules.contraction import streams
from opkiln.schedules.cpu.rules.contraction.registers import TileAxes
from opkiln.schedules.cpu.rules.tiling import Cut
from opkiln.schedules.cpu.rules.vectorise import nest
from opkiln.schedules.cpu.rules.winograd import transforms
from opkiln.schedules.cpu.rules.winograd.matching import Convolution
from opkiln.schedules.cpu.rules.winograd.transforms import PATCH
from opkiln.schedules.cpu.statements import Nest, Prefetch, loops
from opkiln.schedules.lowering.memory import fetch_at, flatten


def are_transformed_in_tasks(context: Context, convolution: Convolution) -> bool:
    """Return whether the filters are constants that may not grow, as a model's later ones are."""
    return context.is_constant(convolution.filters) and context.limits.weight_growth == 0


class Filters:
    def __init__(
        self,
        builder: Builder,
        convolution: Convolution,
        axes: TileAxes,
        columns: Sequence[Cut],
        channels: Sequence[Cut],
    ) -> None:
        self.builder, self.axes, self.channels = builder, axes, channels
        cuts = [*columns, *channels]
        value = substitute(convolution.filters, tiling.positions(cuts))
        self.value = substitute(value, tiling.unravelled(columns, axes.block_column))
        self.outer = [*filter(self.value.uses, convolution.batch), *tiling.outer_axes(cuts)]
        self.slides, self.points = convolution.slides, integer(convolution.points)
        self.panels = index.ceildiv(tiling.capacity(columns), axes.tile.columns)

    def shared(self, point: Expr, channel: Expr) -> tuple[Expr, list[Prefetch]]:
        """Add the step that transforms all the filters. Return a read of them, and prefetches."""
        axes, depth = self.axes, tiling.capacity(self.channels)
        size = self.panels * depth * axes.tile.columns + LINE
        shape = (*(axis.extent for axis in self.outer), self.points, size)
        packed = self.builder.new_shared("filters", shape, self.value)

        def place(at: Expr, own: Expr) -> list[Expr]:
            return [*self.outer, at, (axes.panel * depth + own) * axes.tile.columns + axes.column]

        own, inner = tiling.flat_position(self.channels), tiling.inner_axes(self.channels)
        transform = self._transform(self.value, inner, packed, lambda at: place(at, own))
        self.builder.add_step(loops([*self.outer, axes.panel], [transform], parallel=True))
        read = fetch_at(packed, place(point, channel))
        start = substitute(read.args[0], {channel: 0, axes.column: 0})
        panel = streams.Panel(packed, start, depth * axes.tile.columns)
        return read, streams.prefetches(self.builder.context, axes, panel)

    def own(self, point: Expr, run: Cut) -> tuple[Nest, Expr, Prefetch]:
        """Return the transform of one panel for a run of channels, a read of it, and a prefetch."""
        axes, taps = self.axes, [slide.tap for slide in self.slides]
        # The constants are stored in the order in which that nest reads them.
        tasks, last = [*self.outer, axes.panel], [*taps, axes.column]
        sizes = [self.panels, tiling.capacity(self.channels)]
        shape = [*(a.extent for a in self.outer), *sizes, *(a.extent for a in last)]
        stored = self.builder.new_shared("weights", shape, self.value)
        store = Store.single(
            stored, [*tasks, tiling.flat_position(self.channels), *last], self.value
        )
        copy = nest.plan(self.builder.context, [*tiling.inner_axes(self.channels), *last], store)
        self.builder.add_step(loops(tasks, [copy], parallel=True))

        shape = [self.points, run.longest * axes.tile.columns + LINE]
        packed = self.builder.new_scratch("filters", shape, stored.dtype)
        within = run.inner * axes.tile.columns + axes.column
        value = fetch_at(stored, [*tasks, run.position, *last])
        transform = self._transform(
            value, tiling.inner_axes([run]), packed, lambda at: [at, within]
        )
        # The tiles of each point fetch a share of the next run, so that no transform waits for it.
        each = index.product(axis.extent for axis in last)
        following = index.row_major([*tasks, run.origin + run.size, *[0] * len(last)], stored.shape)
        ahead = following + point * (run.size * each // self.points - packed.shape[1])
        return transform, fetch_at(packed, [point, within]), Prefetch(packed, stored, ahead)

    def _transform(
        self,
        value: Expr,
        channels: Sequence[Expr],
        packed: Tensor,
        place: Callable[[Expr], Sequence[Expr]],
    ) -> Nest:
        taps, column = [slide.tap for slide in self.slides], self.axes.column
        values = transforms.in_each_direction(
            [transforms.of_filter] * len(taps),
            [slide.taps for slide in self.slides],
            lambda cell: substitute(value, dict(zip(taps, cell, strict=True))),
        )
        points = (index.row_major(cell, [PATCH] * len(taps)) for cell in values)
        stores = (
            Store.single(packed, place(at), v)
            for at, v in zip(points, values.values(), strict=True)
        )
        lane = variable("lane", self.axes.tile.lanes)
        return Nest((*channels, column), flatten(*stores), lane, column)
