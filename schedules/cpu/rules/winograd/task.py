"""The loops of Winograd's algorithm.

A task copies a band of the image with its channels innermost, transforms each patch, makes a matrix
product with the transformed filters for each point of a patch, and transforms the products back.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.bounds import greatest
from opkiln.dsl.ir.expr import Expr, Tensor, integer, variable
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import reduce
from opkiln.dsl.ir.rewrite import substitute
from opkiln.dsl.ir.values import cast, const, load, select
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import by_stride, principal_offset
from opkiln.schedules.cpu.rules import tiling
from opkiln.schedules.cpu.rules.context import LINE, Builder
from opkiln.schedules.cpu.rules.contraction.registers import RegisterTile, TileAxes
from opkiln.schedules.cpu.rules.vectorise import nest
from opkiln.schedules.cpu.rules.winograd import transforms
from opkiln.schedules.cpu.rules.winograd.blocking import WinogradConfig
from opkiln.schedules.cpu.rules.winograd.filters import Filters, are_transformed_in_tasks
from opkiln.schedules.cpu.rules.winograd.matching import Convolution
from opkiln.schedules.cpu.rules.winograd.transforms import PATCH, Place
from opkiln.schedules.cpu.statements import Nest, Statement, When, loops
from opkiln.schedules.lowering.memory import fetch_at, flatten

_RUN = 32  # blocks of channels that are added up in float32; a rough estimate
_CHANNELS_AT_A_TIME = 64  # of the filters that a task transforms for itself


class Task:
    def __init__(self, builder: Builder, convolution: Convolution, config: WinogradConfig) -> None:
        self.builder, self.convolution, self.config = builder, convolution, config
        self.context, self.slides = builder.context, convolution.slides
        self.lanes = self.context.lanes("float32")
        self.columns = tiling.cut_box(convolution.columns, config.columns)
        self.channels = tiling.bounded_box(convolution.channels, config.depth)
        self.divides_columns = config.divides_columns or bool(tiling.outer_axes(self.channels))
        divided = tiling.outer_axes(self.columns) if self.divides_columns else []
        self.patches = tiling.shared_evenly(
            tiling.fitted_box(convolution.patch_axes, config.patches),
            index.product(axis.extent for axis in (*convolution.batch, *divided)),
            self.context.machine.threads,
        )
        tile = RegisterTile(config.tile_rows, config.tile_vectors, self.lanes)
        self.axes = TileAxes.covering(
            tile, tiling.points(self.patches), tiling.points(self.columns)
        )
        self.rows = self.patches[: len(convolution.rows)]
        self.plane = list(zip(self.slides, self.patches[len(self.rows) :], strict=True))
        self.sides = [PATCH] * len(self.slides)
        self.depth_room = index.round_up(tiling.capacity(self.channels), self.lanes)
        self.column_room = index.round_up(tiling.capacity(self.columns), tile.columns)
        self.patch_room = index.round_up(tiling.capacity(self.patches), tile.rows)

    def statements(self) -> list[Statement]:
        band, copy = self._band()
        inputs, transform = self._inputs(band)
        products = self._planes("products", self.column_room)
        multiply, finish = self._multiply(inputs, products), self._outputs(products)
        tasks = [*self.convolution.batch, *tiling.outer_axes(self.patches)]
        columns, steps = tiling.outer_axes(self.columns), tiling.outer_axes(self.channels)
        body = self._summed(steps, [copy, transform, *multiply], products)
        if self.divides_columns:
            return loops([*tasks, *columns], [*body, *finish], parallel=True)
        return loops(tasks, [copy, transform, *loops(columns, [*multiply, *finish])], parallel=True)

    def _summed(
        self, steps: Sequence[Expr], step: list[Statement], sums: Tensor
    ) -> list[Statement]:
        """Loop over a `step` that adds to `sums`. A long sum is carried over into float64."""

        def fill(tensor: Tensor, *terms: Tensor) -> Nest:
            every = [variable("cell", size) for size in sums.shape]
            total = sum((cast(load(t, every), "float64") for t in terms), const(0, "float64"))
            store = Store.single(tensor, every, cast(total, tensor.dtype))
            return nest.plan(self.context, every, store)

        if not steps:
            return step
        extents = [axis.extent for axis in steps]
        if greatest(index.product(extents)) <= _RUN:
            return [fill(sums), *loops(steps, step)]
        wide = self.builder.new_scratch("carried", sums.shape, "float64")
        ends_run = logic.is_zero((index.row_major(steps, extents) + 1) % _RUN)
        carry = When(ends_run, (fill(wide, wide, sums), fill(sums)), f"every {_RUN} steps")
        return [fill(sums), fill(wide), *loops(steps, [*step, carry]), fill(sums, wide, sums)]

    def _planes(self, name: str, width: Expr) -> Tensor:
        # The points' matrices lie a line apart, and so in different sets of the cache.
        shape = [integer(self.convolution.points), self.patch_room * width + LINE]
        return self.builder.new_scratch(name, shape, "float32")

    def _pixel_buffer(self, name: str, width: Expr, *, has_margin: bool) -> Tensor:
        sizes = [cut.size * s.outputs + has_margin * (s.taps - 1) for s, cut in self.plane]
        shape = [*(cut.size for cut in self.rows), *sizes, width]
        return self.builder.new_scratch(name, shape, "float32")

    def _in_pixels(self, cells: Sequence[Expr], channel: Expr) -> list[Expr]:
        return [*(cut.inner for cut in self.rows), *cells, channel]

    def _in_patch(self, place: Place, channel: Expr) -> list[Expr]:
        cells = [cut.inner * s.outputs + i for (s, cut), i in zip(self.plane, place, strict=True)]
        return self._in_pixels(cells, channel)

    def _point(self, place: Place) -> Expr:
        return index.row_major(place, self.sides)

    def _vectors(self, axes: Sequence[Expr], stores: Sequence[Store]) -> Nest:
        return Nest(tuple(axes), flatten(*stores), variable("lane", self.lanes), axes[-1])

    def _band(self) -> tuple[Tensor, Nest]:
        band = self._pixel_buffer("band", self.depth_room, has_margin=True)
        cells = [variable("cell", cut.length * s.outputs + s.taps - 1) for s, cut in self.plane]
        moved = {
            slide.cell: cut.origin * slide.outputs + cell
            for (slide, cut), cell in zip(self.plane, cells, strict=True)
        }
        cuts = [*self.rows, *self.channels]
        value = substitute(self.convolution.image, moved | tiling.positions(cuts))
        place = self._in_pixels(cells, tiling.flat_position(self.channels))
        order = by_stride([*tiling.inner_axes(cuts), *cells], principal_offset(value))
        return band, nest.plan(self.context, order, Store.single(band, place, value))

    def _inputs(self, band: Tensor) -> tuple[Tensor, Nest]:
        inputs = self._planes("inputs", self.depth_room)
        channel = variable("channel", index.round_up(tiling.points(self.channels), self.lanes))
        within = tiling.flat_position(self.patches) * self.depth_room + channel
        values = transforms.in_each_direction(
            [transforms.of_input] * len(self.slides),
            self.sides,
            lambda place: fetch_at(band, self._in_patch(place, channel)),
        )
        stores = [Store.single(inputs, [self._point(p), within], v) for p, v in values.items()]
        return inputs, self._vectors([*tiling.inner_axes(self.patches), channel], stores)

    def _multiply(self, inputs: Tensor, products: Tensor) -> list[Statement]:
        axes, point = self.axes, variable("point", self.convolution.points)
        channel = variable("channel", tiling.points(self.channels))
        row = index.minimum(axes.row, tiling.points(self.patches) - 1)
        left = fetch_at(inputs, [point, row * self.depth_room + channel])
        place = [point, axes.row * self.column_room + axes.block_column]
        earlier, has_blocks = fetch_at(products, place), bool(tiling.outer_axes(self.channels))
        filters = Filters(self.builder, self.convolution, axes, self.columns, self.channels)
        if not are_transformed_in_tasks(self.context, self.convolution):
            right, hints = filters.shared(point, channel)
            total = reduce(Op.ADD, left * right, [channel])
            store = Store.single(products, place, earlier + total if has_blocks else total)
            return [axes.nest(store, [point], hints)]
        run = tiling.Cut.of(channel, _CHANNELS_AT_A_TIME)
        transform, right, hint = filters.own(point, run)
        total = substitute(left, tiling.positions([run])) * right
        total = reduce(Op.ADD, total, tiling.inner_axes([run]))
        earlier = earlier if has_blocks else select(logic.is_zero(run.outer), 0, earlier)
        tile = axes.nest(Store.single(products, place, earlier + total), (), [hint])
        tile = replace(tile, axes=(point, axes.row, axes.column), splits_borders=False)
        return loops([axes.panel, *tiling.outer_axes([run])], [transform, tile])

    def _outputs(self, products: Tensor) -> list[Statement]:
        pixels = self._pixel_buffer("outputs", self.column_room, has_margin=False)
        column = variable("column", index.round_up(tiling.points(self.columns), self.lanes))
        within = tiling.flat_position(self.patches) * self.column_room + column
        values = transforms.in_each_direction(
            [functools.partial(transforms.of_output, slide.outputs) for slide in self.slides],
            self.sides,
            lambda place: fetch_at(products, [self._point(place), within]),
        )
        stores = [Store.single(pixels, self._in_patch(p, column), v) for p, v in values.items()]
        cells, moved = [], tiling.positions([*self.rows, *self.columns])
        for slide, cut in self.plane:
            origin = cut.origin * slide.outputs
            length = index.minimum(cut.span * slide.outputs, slide.row.extent - origin)
            cells.append(variable(slide.row.data.name, length))
            moved[slide.row] = origin + cells[-1]
        total = load(pixels, self._in_pixels(cells, tiling.flat_position(self.columns)))
        store = self.convolution.store.at(moved | {self.convolution.total: total})
        inner = store.in_memory_order([*tiling.inner_axes([*self.rows, *self.columns]), *cells])
        return [
            self._vectors([*tiling.inner_axes(self.patches), column], stores),
            nest.plan(self.context, inner, store),
        ]
