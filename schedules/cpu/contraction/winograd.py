"""Winograd's F(4x4, 3x3): a 3x3 window of stride 1 in a quarter of the multiplications.

A task copies a band of the image with its channels innermost, transforms each 6x6 patch, makes 36
matrix products with the transformed filters, and transforms the products back into 4x4 outputs.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import Expr, Tensor, integer, variable
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.reductions import reduce
from opkiln.dsl.ir.rewrite import substitute, substitute_all
from opkiln.dsl.ir.values import load, select
from opkiln.schedules.analysis import contractions
from opkiln.schedules.analysis.contractions import Contraction
from opkiln.schedules.analysis.guards import unguard
from opkiln.schedules.analysis.strides import by_stride, principal_offset
from opkiln.schedules.cpu import nest, tiles
from opkiln.schedules.cpu.context import Context
from opkiln.schedules.cpu.contraction import registers, transforms
from opkiln.schedules.cpu.contraction.blocking import Sides
from opkiln.schedules.cpu.contraction.registers import RegisterTile, TileAxes
from opkiln.schedules.cpu.contraction.transforms import OUT, PATCH, TAPS
from opkiln.schedules.cpu.loops import Nest, Prefetch, Statement, fetch, flatten, loops
from opkiln.schedules.stores import Store

_PATCH_BLOCKS = (8, 12, 16, 24, 32, 48, 64, 96)
_COLUMN_BLOCKS = (32, 64, 128, 256)
# The cycles, beside the products, for one vector of channels of one patch.
_INPUT_CYCLES, _OUTPUT_CYCLES, _FILTER_CYCLES = 220, 210, 190
_MOST_HELD = 5  # times the second cache; beyond that the transforms wait for memory
_WORTH_THE_ERROR = 0.85


@dataclass(frozen=True)
class Convolution:
    contraction: Contraction
    plane: tuple[Expr, Expr]  # the rows that the window slides along
    taps: tuple[Expr, Expr]
    channels: tuple[Expr, ...]  # the rest of the depth
    image: Expr  # over `reach`, in place of the plane and the taps
    filters: Expr
    reach: tuple[Expr, Expr]


@dataclass(frozen=True)
class WinogradChoice:
    is_used: bool


@dataclass(frozen=True)
class WinogradConfig:
    tile_rows: int
    tile_vectors: int
    patches: int  # in a task
    columns: int  # multiplied at a time
    divides_columns: bool  # among tasks, each of which then transforms the same patches


def rule(context: Context, axes: Sequence[Expr], store: Store) -> list[Statement] | str:
    declared = contractions.match(axes, store)
    if isinstance(declared, str):
        return "it is no contraction"
    if not context.limits.winograd or context.is_frugal:
        return "the policy rules it out"
    contraction = unguard(declared).contraction
    convolution = _match(contraction) or _match(contraction.transposed())
    if convolution is None or not context.is_whole(declared.store.values, declared.axes):
        return "it is no float32 sum of products over a 3x3 window of stride 1"
    direct = min(Sides(context, c).best(1)[0] for c in (contraction, contraction.transposed()))
    heuristic = WinogradChoice(_best(context, convolution, 1)[0] < _WORTH_THE_ERROR * direct)
    if not context.choices.pick("algorithm", heuristic, is_used=(False, True)).is_used:
        return "its transforms would cost more than they save"
    config = context.choices.pick(
        "winograd",
        _best(context, convolution, context.machine.threads)[1],
        tile_rows=range(1, registers.MOST_ROWS + 1),
        tile_vectors=range(1, registers.MOST_VECTORS + 1),
        patches=_PATCH_BLOCKS,
        columns=_COLUMN_BLOCKS,
        divides_columns=(False, True),
    )
    context.remarks.append(
        "Winograd F(4x4, 3x3): its relative error may reach 1e-5, and a NaN spreads over its tile"
    )
    return _Plan(context, convolution, config).statements()


def _match(contraction: Contraction) -> Convolution | None:
    factors, depth = contraction.factors(), contraction.reduction.axes
    if factors is None or factors[0].dtype != "float32" or any(k.extent.free for k in depth):
        return None
    (image, filters), pairs = factors, dict[Expr, Expr]()
    for row, tap in itertools.product(contraction.rows[::-1], depth):
        if (
            tap.extent is not integer(TAPS)
            or len(pairs) == 2
            or row in pairs
            or tap in pairs.values()
        ):
            continue
        for flip in ({}, {tap: TAPS - 1 - tap}):
            turned = substitute_all([image, filters], flip)
            if image.uses(tap) and substitute(turned[0], {row: row + 1, tap: tap - 1}) is turned[0]:
                (image, filters), pairs[row] = turned, tap
                break
    channels = by_stride([k for k in depth if k not in pairs.values()], principal_offset(image))
    if len(pairs) < 2 or not channels:
        return None
    (width, across), (height, down) = pairs.items()
    reach = {row: variable(row.data.name, row.extent + TAPS - 1) for row in pairs}
    image = substitute(image, {height: reach[height], width: reach[width], down: 0, across: 0})
    return Convolution(
        contraction,
        (height, width),
        (down, across),
        tuple(channels),
        image,
        filters,
        (reach[height], reach[width]),
    )


def _patch_axes(convolution: Convolution) -> list[Expr]:
    """The rows that the window does not slide along, then the patches down and across."""
    others = [row for row in convolution.contraction.rows if row not in convolution.plane]
    return [
        *others,
        *(
            variable(f"{r.data.name}_patch", index.ceildiv(r.extent, OUT))
            for r in convolution.plane
        ),
    ]


def _best(context: Context, convolution: Convolution, threads: int) -> tuple[float, WinogradConfig]:
    contraction, lanes = convolution.contraction, context.lanes("float32")
    channels, batch = volume(convolution.channels), volume(contraction.batch)
    candidates, options = registers.fitting_tiles(context.machine, lanes), []
    filters = batch * channels * volume(contraction.columns)
    preparing = 0 if context.is_constant(convolution.filters) else filters * _FILTER_CYCLES / lanes
    for (patches, (m, count)), (columns, (n, blocks)), divides in itertools.product(
        tiles.distinct_boxes(_patch_axes(convolution), _PATCH_BLOCKS).items(),
        tiles.distinct_boxes(contraction.columns, _COLUMN_BLOCKS).items(),
        (False, True),
    ):
        tile = min(candidates, key=lambda t: t.cycles(m, n, channels))
        # Filters stream in from beyond the second cache, once for each task.
        block = (
            PATCH**2 * (tile.cycles(m, n, channels) + 0.12 * channels * n)
            + m * math.ceil(n / lanes) * _OUTPUT_CYCLES
        )
        moving = m * math.ceil(channels / lanes) * _INPUT_CYCLES
        held = 4 * m * (PATCH**2 + OUT**2) * (channels + n)
        spilled = max(1 - context.machine.l2_bytes / held, 0) * held / 8
        task = moving + (1 if divides else blocks) * (block + spilled)
        task *= 1.3 if held > _MOST_HELD * context.machine.l2_bytes else 1
        rounds = math.ceil(batch * count * (blocks if divides else 1) / threads)
        options.append(
            (
                task * (rounds + 0.1) + preparing / threads,
                WinogradConfig(tile.rows, tile.vectors, patches, columns, divides),
            )
        )
    return min(options, key=lambda option: option[0])


class _Plan:
    def __init__(self, context: Context, convolution: Convolution, config: WinogradConfig) -> None:
        self.context, self.convolution, self.config = context, convolution, config
        self.lanes = context.lanes("float32")
        self.patches = tiles.cut_box(_patch_axes(convolution), config.patches)
        self.columns = tiles.cut_box(convolution.contraction.columns, config.columns)
        tile = RegisterTile(config.tile_rows, config.tile_vectors, self.lanes)
        self.axes = TileAxes.covering(tile, tiles.points(self.patches), tiles.points(self.columns))
        self.others, self.plane = self.patches[:-2], self.patches[-2:]
        self.depth = index.product(k.extent for k in convolution.channels)
        self.depth_room = index.round_up(self.depth, self.lanes)
        self.column_room = index.round_up(tiles.capacity(self.columns), tile.columns)
        self.patch_room = index.round_up(tiles.capacity(self.patches), tile.rows)

    def statements(self) -> list[Statement]:
        band, copy = self._band()
        inputs, transform = self._inputs(band)
        products = self._planes("products", self.column_room)
        point, channel = variable("point", PATCH**2), variable("channel", self.depth)
        axes = self.axes
        row = index.minimum(axes.row, tiles.points(self.patches) - 1)
        filters = self._filters(point, channel)
        term = fetch(inputs, [point, row * self.depth_room + channel]) * filters
        next_panel = Prefetch(filters.data, filters.data, self.depth * axes.tile.columns)
        place = [point, axes.row * self.column_room + axes.block_column]
        block = [
            axes.nest(
                Store.single(products, place, reduce("add", term, [channel])), [point], [next_panel]
            ),
            *self._outputs(products),
        ]
        tasks, columns = (
            [*self.convolution.contraction.batch, *tiles.outer_axes(self.patches)],
            tiles.outer_axes(self.columns),
        )
        if self.config.divides_columns:
            return loops([*tasks, *columns], [*copy, transform, *block], parallel=True)
        return loops(tasks, [*copy, transform, *loops(columns, block)], parallel=True)

    def _planes(self, name: str, width: Expr) -> Tensor:
        """A matrix for each of the 36 points, a cache line apart to fall in different sets."""
        return self.context.new_scratch(name, [PATCH**2, self.patch_room * width + 16], "float32")

    def _picture(self, name: str, margin: int, width: Expr) -> Tensor:
        sizes = [
            *(cut.size for cut in self.others),
            *(cut.size * OUT + margin for cut in self.plane),
        ]
        return self.context.new_scratch(name, [*sizes, width], "float32")

    def _cell(self, i: int, j: int, channel: Expr) -> list[Expr]:
        """In a picture, of a patch's element."""
        down, across = (cut.inner * OUT for cut in self.plane)
        return [*(cut.inner for cut in self.others), down + i, across + j, channel]

    def _vectors(self, axes: Sequence[Expr], stores: Sequence[Store]) -> Nest:
        return Nest(tuple(axes), flatten(*stores), variable("lane", self.lanes), axes[-1])

    def _band(self) -> tuple[Tensor, list[Statement]]:
        convolution, band = self.convolution, self._picture("band", TAPS - 1, self.depth_room)
        cells = [variable("cell", cut.length * OUT + TAPS - 1) for cut in self.plane]
        where = {
            reach: cut.origin * OUT + cell
            for reach, cut, cell in zip(convolution.reach, self.plane, cells, strict=True)
        }
        # What a last patch holds beyond the image reaches its real outputs through rounding.
        is_real = logic.all_of(
            logic.below(position, reach.extent) for reach, position in where.items()
        )
        value = select(
            is_real, substitute(convolution.image, where | tiles.positions(self.others)), 0
        )
        channel = index.row_major(convolution.channels, [k.extent for k in convolution.channels])
        store = Store.single(band, [*(cut.inner for cut in self.others), *cells, channel], value)
        order = by_stride(
            [*tiles.inner_axes(self.others), *cells, *convolution.channels], principal_offset(value)
        )
        return band, [nest.plan(self.context, order, store)]

    def _inputs(self, band: Tensor) -> tuple[Tensor, Nest]:
        inputs, channel = (
            self._planes("inputs", self.depth_room),
            variable("channel", self.depth_room),
        )
        place = tiles.flat_position(self.patches) * self.depth_room + channel
        values = transforms.in_both_directions(
            transforms.of_input, PATCH, lambda i, j: fetch(band, self._cell(i, j, channel))
        )
        stores = [Store.single(inputs, [i * PATCH + j, place], value) for i, j, value in values]
        return inputs, self._vectors([*tiles.inner_axes(self.patches), channel], stores)

    def _filters(self, point: Expr, channel: Expr) -> Expr:
        """Adds the step that transforms and packs the filters, and gives a read of them."""
        convolution, axes = self.convolution, self.axes
        value = substitute(convolution.filters, tiles.positions(self.columns))
        value = substitute(value, tiles.unravelled(self.columns, axes.block_column))
        outer = [
            a
            for a in (*convolution.contraction.batch, *tiles.outer_axes(self.columns))
            if value.uses(a)
        ]
        panels = self.column_room // axes.tile.columns
        shape = (
            *(a.extent for a in outer),
            integer(PATCH**2),
            panels * self.depth * axes.tile.columns + 16,
        )
        packed = Tensor("filters", shape, "float32")
        self.context.constants.update([packed] if self.context.is_constant(value, *shape) else [])

        def place(at: Expr | int, depth: Expr) -> list[Expr | int]:
            return [*outer, at, (axes.panel * self.depth + depth) * axes.tile.columns + axes.column]

        own = index.row_major(convolution.channels, [k.extent for k in convolution.channels])
        down, across = convolution.taps
        values = transforms.in_both_directions(
            transforms.of_filter, TAPS, lambda i, j: substitute(value, {down: i, across: j})
        )
        stores = [
            Store.single(packed, place(i * PATCH + j, own), element) for i, j, element in values
        ]
        transform = self._vectors([*convolution.channels, axes.column], stores)
        self.context.add_step(loops([*outer, axes.panel], [transform], parallel=True))
        return fetch(packed, place(point, channel))

    def _outputs(self, products: Tensor) -> list[Statement]:
        contraction, picture = (
            self.convolution.contraction,
            self._picture("outputs", 0, self.column_room),
        )
        column = variable("column", index.round_up(tiles.points(self.columns), self.lanes))
        place = tiles.flat_position(self.patches) * self.column_room + column
        values = transforms.in_both_directions(
            transforms.of_output, PATCH, lambda i, j: fetch(products, [i * PATCH + j, place])
        )
        stores = [Store.single(picture, self._cell(i, j, column), value) for i, j, value in values]
        cells = [
            variable(row.data.name, index.minimum(cut.size * OUT, row.extent - cut.origin * OUT))
            for row, cut in zip(self.convolution.plane, self.plane, strict=True)
        ]
        total = load(
            picture,
            [*(cut.inner for cut in self.others), *cells, tiles.flat_position(self.columns)],
        )
        moved = {
            r: cut.origin * OUT + cell
            for r, cut, cell in zip(self.convolution.plane, self.plane, cells, strict=True)
        }
        store = contraction.finished([total]).at(
            moved | tiles.positions([*self.others, *self.columns])
        )
        inner = store.in_memory_order([*tiles.inner_axes([*self.others, *self.columns]), *cells])
        return [
            self._vectors([*tiles.inner_axes(self.patches), column], stores),
            nest.plan(self.context, inner, store),
        ]
