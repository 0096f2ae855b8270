"""One task of a contraction: a box of rows times a box of columns.

For each block of the depth it copies the rows' operand if that is more than a plain read (padded,
converted or computed), and adds the block's products to its totals. Then it finishes the totals
into the output.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import INDEX, ONE, ZERO, Expr, Tensor, find, node, tokens, variable
from opkiln.dsl.ir.numeric import Assume, typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.rewrite import substitute, transform
from opkiln.dsl.ir.values import cast, load
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import by_stride, flat_offset, principal_offset
from opkiln.schedules.analysis.windows import region_of
from opkiln.schedules.cpu.rules import tiling
from opkiln.schedules.cpu.rules.context import LINE, Builder
from opkiln.schedules.cpu.rules.contraction import blocking, registers
from opkiln.schedules.cpu.rules.contraction.blocking import BlockConfig
from opkiln.schedules.cpu.rules.contraction.panels import Panels
from opkiln.schedules.cpu.rules.contraction.registers import MatrixTile, RegisterTile, TileAxes
from opkiln.schedules.cpu.rules.contraction.sides import LARGE_MATRIX, Sides
from opkiln.schedules.cpu.rules.vectorise import nest
from opkiln.schedules.cpu.statements import Nest, Statement, loops, when
from opkiln.schedules.lowering.memory import fetch, fetch_at, flatten

_SHALLOW = 128  # terms; a rough estimate
_WHOLE = 1 << 20  # a block that cuts nothing


@dataclass(frozen=True)
class SliversConfig:
    is_used: bool


@dataclass(frozen=True)
class EpilogueConfig:
    in_registers: bool


def plan(builder: Builder, sides: Sides) -> tuple[list[tiling.Cut], list[Statement]]:
    """Return the cuts that divide the output into tasks, and the body of one task."""
    most = registers.MOST_ROWS, registers.MOST_VECTORS
    if sides.instruction and not sides.is_on_vectors:
        most = registers.matrix_tiles(sides.instruction)[-1].counts
    usual = blocking.best(sides, builder.context.machine.threads)
    config = builder.choices.pick(
        "contraction",
        usual.config,
        tile_rows=range(1, most[0] + 1),
        tile_vectors=range(1, most[1] + 1),
        rows=blocking.ROW_BLOCKS,
        columns=blocking.COLUMN_BLOCKS,
        depth=blocking.DEPTH_BLOCKS,
        packs_once=(False, True) if sides.is_whole else (),
    )
    slivers = SliversConfig(usual.packs_rows)
    if any(map(sides.lies_across, sides.left)):
        slivers = builder.choices.pick("slivers", slivers, is_used=(False, True))
    task = _Task(builder, sides, config, packs_rows=slivers.is_used, packs_columns=True)
    return task.cuts, task.body()


def as_one_block(
    builder: Builder, sides: Sides, sizes: tuple[int, int, int], around: Sequence[Expr]
) -> tuple[list[Statement], list[Statement]]:
    """Return the packing of the columns and the rest, for a part of another rule's task.

    `sizes` are the usual rows, columns and depth, and `around` the loops that repeat it.
    """
    tile = min(blocking.tiles_of(sides), key=lambda t: t.cycles(*sizes, sides.operations))
    config = BlockConfig(*tile.counts, _WHOLE, _WHOLE, _WHOLE, False)
    task = _Task(builder, sides, config, packs_rows=False, packs_columns=False, around=around)
    rest = task.body()
    return task.panels.copies, rest


class _Task:
    def __init__(
        self,
        builder: Builder,
        sides: Sides,
        config: BlockConfig,
        *,
        packs_rows: bool,
        packs_columns: bool,
        around: Sequence[Expr] = (),
    ) -> None:
        """Unless it `packs_columns`, the body leaves `panels.copies` to the caller."""
        self.builder, self.context, self.sides, self.config = builder, sides.context, sides, config
        contraction = self.contraction = sides.contraction
        self.batch = [tiling.Cut(axis, axis, ZERO, ONE) for axis in contraction.batch]
        self.columns = tiling.fitted_box(contraction.columns, config.columns, sides.run)
        self.depth = tiling.bounded_box(sides.depth, config.depth)
        if not contraction.reduction.reducer.reorderable:  # blocks would be folded apart
            self.depth = [tiling.Cut.of(axis, None) for axis in sides.depth]
        tile = RegisterTile(config.tile_rows, config.tile_vectors, self.context.lanes(sides.dtype))
        if sides.instruction and not sides.is_on_vectors:
            tile = MatrixTile.of(sides.instruction, config.tile_rows, config.tile_vectors)
        self.rows = tiling.fitted_box(contraction.rows, config.rows)
        if len(self.rows) == 1:
            self.rows = [tiling.evened(self.rows[0], tile.rows)]
        self.axes = TileAxes.covering(tile, tiling.points(self.rows), tiling.points(self.columns))
        cuts = self.batch, self.columns, self.depth
        self.panels = Panels(builder, sides, self.axes, cuts, config.packs_once)
        self.packs_rows, self.slivers = packs_rows, set[Tensor]()
        self.packs_columns, self.around = packs_columns, around
        # Rows beyond the box repeat its last one, so no tile needs a mask.
        row = index.minimum(self.axes.row, tiling.points(self.rows) - 1)
        self.at_row = tiling.unravelled(self.rows, row)

    @property
    def cuts(self) -> list[tiling.Cut]:
        """Return the cuts with phases last, so that tasks which fill the same rows are adjacent."""
        # The number of a sum's parts may depend on a phase, which must then come before them.
        needed = {token for cut in self.batch for token in cut.axis.extent.free}
        phases = [c for c in self.batch if volume([c.axis]) <= 4 and c.axis.data not in needed]
        others = [cut for cut in self.batch if cut not in phases]
        return [*others, *self.rows, *self.columns, *phases]

    @property
    def _packing(self) -> list[Statement]:
        return self.panels.copies if self.packs_columns else []

    def body(self) -> list[Statement]:
        if isinstance(self.axes.tile, MatrixTile):
            return self._on_tiles(self.axes.tile)
        return self._on_vectors()

    def _may_be_single(self, side: Sequence[Expr], other: Sequence[Expr]) -> bool:
        is_large = volume([*other, *self.sides.depth], Assume.SINGLE) >= LARGE_MATRIX
        return is_large and volume(side, Assume.SINGLE) == 1

    def _on_vectors(self) -> list[Statement]:
        copies: list[Statement] = []
        reads = {e: self._broadcast(e, copies) for e in self.sides.left}
        reads |= {e: self.panels.value(e) for e in self.sides.right}
        copies += self._packing
        reduction = self.contraction.reduction
        where, *sources = replace_nodes([reduction.where, *reduction.sources], reads)
        block = Reduction(reduction.reducer, reduction.axes, tuple(sources), where)
        block = block.at(tiling.positions([*self.rows, *self.depth]), tiling.inner_axes(self.depth))
        block, start = self._with_row_table(block.at(self.at_row, block.axes))
        steps = tiling.outer_axes(self.depth)
        if not steps and (store := self._straight_to_output(block)) is not None:
            return [*start, *copies, *self._multiply(store)]
        store, clearing = self._to_totals(block, (self.axes.row, self.axes.block_column))
        return [
            *start,
            *clearing,
            *loops(steps, [*copies, *self._multiply(store)]),
            self._epilogue(store.tensors),
        ]

    def _multiply(self, store: Store) -> list[Statement]:
        """Return the micro-kernel, and a narrower one if a large matrix may meet a single vector.

        So it is when a model with a run-time batch makes one token. A whole tile would then take
        longer over its padding than the matrix takes to arrive.
        """
        axes, contraction, hints = self.axes, self.contraction, self.panels.prefetches
        tile, by_rows = axes.tile, self._waits_for_writes(store)
        whole = axes.nest(store, (), () if by_rows else hints(axes), by_rows=by_rows)
        if tile.rows > 1 and self._may_be_single(contraction.rows, contraction.columns):
            narrow = replace(axes, tile=replace(tile, rows=1), row=variable("row", 1))
            fits, store = logic.is_zero(tiling.points(self.rows) - 1), store.at({axes.row: 0})
        elif tile.vectors > 1 and self._may_be_single(contraction.columns, contraction.rows):
            panel, column = variable("panel", 1), variable("column", tile.lanes)
            narrow = TileAxes(replace(tile, vectors=1), axes.row, panel, column)
            fits = logic.within(tiling.points(self.columns) - 1, tile.lanes)
            store = store.at({axes.panel: 0, axes.column: column})
        else:
            return [whole]
        return [
            *when(fits, [narrow.nest(store, (), hints(narrow))], "if the batch is small"),
            *when(logic.negate(fits), [whole], "if it is not"),
        ]

    def _waits_for_writes(self, store: Store) -> bool:
        """Return whether short sums fill an output in memory, which is best written row by row.

        Each row then reads all the panels, so they must stay in L1.
        """
        depth = volume(self.sides.depth)
        is_short = depth <= _SHALLOW and volume(self.contraction.rows) > _SHALLOW
        panels = depth * typical(tiling.capacity(self.columns)) * itemsize(self.sides.dtype)
        is_near = panels <= self.context.machine.l1_bytes
        return is_short and is_near and not self.context.is_cached(store.tensors)

    def _on_tiles(self, tile: MatrixTile) -> list[Statement]:
        """Return the body for an instruction on tiles, which reads both operands from copies."""
        (left,), (right,), (*outer, last) = self.sides.left, self.sides.right, self.depth
        own, row = tiling.used_by(left, outer), tiling.flat_position(self.rows)
        cuts = [*self.rows, *own, last]
        blocks = index.ceildiv(tiling.capacity(self.rows), tile.rows)
        shape = (blocks, tiling.capacity(own), tile.rows, tile.held.words)
        rows = self.builder.new_scratch("rows", shape, left.dtype)
        place = [row // tile.rows, tiling.flat_position(own), row % tile.rows, last.inner]
        value, copying = substitute(left, tiling.positions(cuts)), list[Statement]()
        if self.sides.is_prepared_first(left):
            value = self._broadcast(left, copying)
            order = by_stride(tiling.inner_axes(cuts), flat_offset(value))
            # From scratch to scratch, only these loops show that it is worth its transposing.
            tiles = [*self.around, *tiling.outer_axes([*self.cuts, *self.depth])]
            store = Store.single(rows, place, value)
            copying.append(nest.plan(self.context, order, store, tiles=tiles))
        else:
            order = by_stride(tiling.inner_axes(cuts), principal_offset(value))
            copying += self.builder.loops_for(order, Store.single(rows, place, value))
        panels, place = self.panels.element(right)
        step = variable("step", tiling.points(outer))
        block = variable("row", self.axes.row.extent // tile.rows)
        corners = (
            _address(rows, [block, _own_step(left, outer, step), 0, 0]),
            _address(panels, [*place[:-4], _own_step(right, outer, step), 0, 0, 0]),
        )
        whole = self.contraction.reduction
        term = node(Op.TILES, whole.sources[0].dtype, corners, tile.held)
        here = block * tile.rows, self.axes.panel * tile.columns
        store, clearing = self._to_totals(whole.over([step], [term]), here)
        multiply = Nest((self.axes.panel, block), flatten(store), splits_borders=False)
        each = loops(tiling.outer_axes(self.depth), [*copying, *self._packing, multiply])
        return [*clearing, *each, self._epilogue(store.tensors)]

    def _to_totals(self, block: Reduction, here: tuple[Expr, Expr]) -> tuple[Store, list[Nest]]:
        """Return the store of a block into the task's totals, and the nest that clears those."""
        tile = self.axes.tile
        shape = [
            index.round_up(tiling.capacity(cuts), multiple)
            for cuts, multiple in ((self.rows, tile.rows), (self.columns, tile.columns))
        ]
        totals = tuple(self.builder.new_scratch("totals", shape, s.dtype) for s in block.sources)
        if not tiling.outer_axes(self.depth):
            return Store(totals, here, block.results()), []
        values = block.reducer.combine([fetch_at(total, here) for total in totals], block.results())
        every = [variable("cell", size) for size in shape]
        clear = Store(totals, tuple(every), block.reducer.identity)
        return Store(totals, here, values), [nest.plan(self.context, every, clear)]

    def _with_row_table(self, block: Reduction) -> tuple[Reduction, list[Statement]]:
        """Make `block` look up where each row starts. Also return the nests that fill the tables.

        That saves a tile its divisions. It also hides from LLVM that under a window one row reads
        what the next has just read, which it would keep in a register that the totals need.
        """
        row, fills = self.axes.row, list[Statement]()
        depth = tokens([*block.axes, *tiling.outer_axes(self.depth)])

        def looked_up(e: Expr) -> Expr | None:
            start, rest = index.separate(e.args[0], {row.data}) if e.op is Op.FETCH else (ZERO, e)
            is_plain = len(block.axes) < 2 and not find(Op.FLOORDIV, start)
            if (
                start is ZERO
                or e.data in self.slivers
                or is_plain
                or start.reads
                or index.depends_on(start, depth)
            ):
                return None
            size = index.round_up(tiling.capacity(self.rows), self.axes.tile.rows)
            table = self.builder.new_scratch("starts", [size], "int64")
            fills.append(Nest((row,), flatten(Store.single(table, [row], cast(start, "int64")))))
            offset = cast(fetch_at(table, [row]), INDEX) + rest
            return fetch(e.data, offset, e.args[1])

        where, *sources = transform([block.where, *block.sources], looked_up)
        return Reduction(block.reducer, block.axes, tuple(sources), where), fills

    def _straight_to_output(self, block: Reduction) -> Store | None:
        """Return the store from a register tile to the output, if that is the quicker way."""
        column = self.axes.block_column
        stand_ins = [load(Tensor("total", (), source.dtype), ()) for source in block.sources]
        store = self.contraction.finished(stand_ins)
        store = store.at(tiling.positions([*self.rows, *self.columns]))
        store = store.at(self.at_row | tiling.unravelled(self.columns, column))
        if index.coefficient(store.offset, self.axes.column) is not ONE or any(
            e.uses(self.axes.column) for e in find(Op.FLOORDIV, *flatten(store))
        ):
            return None
        if nest.has_long_chain(store.values) and not self._finishes_in_registers():
            return None
        store = store.only_where(logic.below(column, tiling.points(self.columns)))
        totals = dict(zip(stand_ins, block.results(), strict=True))
        return store.with_values(replace_nodes(store.values, totals))

    def _finishes_in_registers(self) -> bool:
        """Decide where math functions run. A tile's totals leave them too few registers.

        A loop of their own takes workspace, and a whole config with no word of it is for none.
        """
        choices, is_limited = self.builder.choices, self.context.limits.workspace_bytes is not None
        usual = EpilogueConfig(is_limited or choices.group_omits("epilogue"))
        return choices.pick("epilogue", usual, in_registers=(False, True)).in_registers

    def _epilogue(self, totals: Sequence[Tensor]) -> Nest:
        place = [tiling.flat_position(self.rows), tiling.flat_position(self.columns)]
        store = self.contraction.finished([load(t, place) for t in totals])
        store = store.at(tiling.positions([*self.rows, *self.columns]))
        axes = store.in_memory_order(tiling.inner_axes([*self.rows, *self.columns]))
        return nest.plan(self.context, axes, store)

    def _in_slivers(self, operand: Expr, copies: list[Statement]) -> Expr:
        """Copy `operand` with each tile's rows side by side, so that a tile reads one stream."""
        rows, row = self.axes.tile.rows, self.axes.row
        tile, own = variable("tile", row.extent // rows), variable("row", registers.MOST_ROWS)
        # Slivers lie a line further apart, and so in different sets of the cache.
        length = tiling.capacity(self.depth) * own.extent + LINE
        shape = [index.ceildiv(tiling.capacity(self.rows), rows), length]
        slivers = self.builder.new_scratch("slivers", shape, operand.dtype)
        step = tiling.flat_position(self.depth) * own.extent
        value = substitute(operand, tiling.positions([*self.rows, *self.depth]))
        value = substitute(substitute(value, self.at_row), {row: tile * rows + own})
        store = Store.single(slivers, [tile, step + own], value)
        copies += self.builder.loops_for([*tiling.inner_axes(self.depth), tile, own], store)
        self.slivers.add(slivers)
        return fetch(slivers, row // rows * length + step + row % rows)

    def _broadcast(self, operand: Expr, copies: list[Statement]) -> Expr:
        if self.packs_rows and self.sides.lies_across(operand):
            return self._in_slivers(operand, copies)
        if self.sides.is_read_in_place(operand):
            return fetch_at(operand.data, operand.args)
        cuts = [*self.rows, *self.depth]
        region = region_of(substitute(operand, tiling.positions(cuts)), tiling.inner_axes(cuts))
        shape = [index.upper_bound(axis.extent) or axis.extent for axis in region.axes]
        copy = self.builder.new_scratch("rows", shape, operand.dtype)
        copies += self.builder.loops_for(region.axes, Store.single(copy, region.axes, region.value))
        return fetch_at(copy, region.positions)


def _own_step(operand: Expr, cuts: Sequence[tiling.Cut], step: Expr) -> Expr:
    """Return where `step` lies in the copy of `operand`, which has only the axes that it uses."""
    own = tiling.used_by(operand, cuts)
    if len(own) == len(cuts):
        return step
    return substitute(tiling.flat_position(own), tiling.unravelled(cuts, step))


def _address(tensor: Tensor, place: Sequence[Expr | int]) -> Expr:
    return node(Op.ADDRESS, "handle", (index.row_major(place, tensor.shape),), tensor)
