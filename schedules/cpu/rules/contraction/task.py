"""One task of a contraction: a box of rows times a box of columns.

For each block of the depth it copies the rows' operand if that is more than a plain read (padded,
converted or computed), and adds the block's products to its totals. Then it finishes the totals
into the output.
"""

from collections.abc import Sequence

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import INDEX, ONE, ZERO, Expr, Tensor, find, symbol, tokens, variable
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.rewrite import substitute, transform
from opkiln.dsl.ir.values import cast, load
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import by_stride, principal_offset
from opkiln.schedules.analysis.windows import region_of
from opkiln.schedules.cpu.rules import prefetching, tiling
from opkiln.schedules.cpu.rules.context import Builder
from opkiln.schedules.cpu.rules.contraction import blocking, registers
from opkiln.schedules.cpu.rules.contraction.blocking import BlockConfig, Sides
from opkiln.schedules.cpu.rules.contraction.registers import RegisterTile, TileAxes
from opkiln.schedules.cpu.rules.vectorise import nest
from opkiln.schedules.cpu.statements import Nest, Prefetch, Statement, loops
from opkiln.schedules.lowering.memory import fetch, fetch_at, flatten

_PACKING_TASK = 1 << 16  # elements that one task packs; a rough estimate


def plan(builder: Builder, sides: Sides) -> tuple[list[tiling.Cut], list[Statement]]:
    """Return the cuts that divide the output into tasks, and the body of one task."""
    config = builder.choices.pick(
        "contraction",
        sides.best(builder.context.machine.threads)[1],
        tile_rows=range(1, registers.MOST_ROWS + 1),
        tile_vectors=range(1, registers.MOST_VECTORS + 1),
        rows=blocking.ROW_BLOCKS,
        columns=blocking.COLUMN_BLOCKS,
        depth=blocking.DEPTH_BLOCKS,
        packs_once=(False, True) if sides.is_whole else (),
    )
    task = _Task(builder, sides, config)
    return task.cuts, task.body()


class _Task:
    def __init__(self, builder: Builder, sides: Sides, config: BlockConfig) -> None:
        self.builder, self.context, self.sides, self.config = builder, sides.context, sides, config
        contraction = self.contraction = sides.contraction
        self.batch = [tiling.Cut(axis, axis, ZERO, ONE) for axis in contraction.batch]
        self.rows = tiling.fitted_box(contraction.rows, config.rows)
        self.columns = tiling.fitted_box(contraction.columns, config.columns, sides.run)
        self.depth = tiling.bounded_box(sides.depth, config.depth)
        if not contraction.reduction.reducer.reorderable:  # blocks would be folded apart
            self.depth = [tiling.Cut.of(axis, None) for axis in sides.depth]
        tile = RegisterTile(config.tile_rows, config.tile_vectors, self.context.lanes(sides.dtype))
        self.axes = TileAxes.covering(tile, tiling.points(self.rows), tiling.points(self.columns))
        self.prefetches: list[Prefetch] = []
        # Rows beyond the box repeat its last one, so no tile needs a mask.
        row = index.minimum(self.axes.row, tiling.points(self.rows) - 1)
        self.at_row = tiling.unravelled(self.rows, row)

    @property
    def cuts(self) -> list[tiling.Cut]:
        """Return the cuts with phases last, so that tasks which fill the same rows are adjacent."""
        phases = [cut for cut in self.batch if volume([cut.axis]) <= 4]
        others = [cut for cut in self.batch if cut not in phases]
        return [*others, *self.rows, *self.columns, *phases]

    def body(self) -> list[Statement]:
        copies: list[Statement] = []
        reads = {e: self._broadcast(e, copies) for e in self.sides.left}
        reads |= {e: self._packed(e, copies) for e in self.sides.right}
        reduction = self.contraction.reduction
        where, *sources = replace_nodes([reduction.where, *reduction.sources], reads)
        block = Reduction(reduction.reducer, reduction.axes, tuple(sources), where)
        block = block.at(tiling.positions([*self.rows, *self.depth]), tiling.inner_axes(self.depth))
        block, start = self._with_row_table(block.at(self.at_row, block.axes))
        steps = tiling.outer_axes(self.depth)
        if not steps and (store := self._straight_to_output(block)) is not None:
            return [*start, *copies, self.axes.nest(store, (), self.prefetches)]
        tile, here = self.axes.tile, (self.axes.row, self.axes.block_column)
        shape = [
            index.round_up(tiling.capacity(cuts), multiple)
            for cuts, multiple in ((self.rows, tile.rows), (self.columns, tile.columns))
        ]
        totals = tuple(self.builder.new_scratch("totals", shape, s.dtype) for s in block.sources)
        values = block.results()
        if steps:
            values = block.reducer.combine([fetch_at(total, here) for total in totals], values)
            every = [variable("cell", size) for size in shape]
            clear = Store(totals, tuple(every), block.reducer.identity)
            start.append(nest.plan(self.context, every, clear))
        multiply = self.axes.nest(Store(totals, here, values), (), self.prefetches)
        return [*start, *loops(steps, [*copies, multiply]), self._epilogue(totals)]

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
            if start is ZERO or is_plain or start.reads or index.depends_on(start, depth):
                return None
            size = index.round_up(tiling.capacity(self.rows), self.axes.tile.rows)
            table = self.builder.new_scratch("starts", [size], "int64")
            fills.append(Nest((row,), flatten(Store.single(table, [row], cast(start, "int64")))))
            offset = cast(fetch_at(table, [row]), INDEX) + rest
            return fetch(e.data, offset, e.args[1])

        where, *sources = transform([block.where, *block.sources], looked_up)
        return Reduction(block.reducer, block.axes, tuple(sources), where), fills

    def _straight_to_output(self, block: Reduction) -> Store | None:
        """Return the store from a register tile to the output, if its vectors are contiguous."""
        column = self.axes.block_column
        stand_ins = [symbol("total", source.dtype) for source in block.sources]
        store = self.contraction.finished(stand_ins)
        store = store.at(tiling.positions([*self.rows, *self.columns]))
        store = store.at(self.at_row | tiling.unravelled(self.columns, column))
        if index.coefficient(store.offset, self.axes.column) is not ONE or any(
            e.uses(self.axes.column) for e in find(Op.FLOORDIV, *flatten(store))
        ):
            return None
        store = store.only_where(logic.below(column, tiling.points(self.columns)))
        return store.at(dict(zip(stand_ins, block.results(), strict=True)))

    def _epilogue(self, totals: Sequence[Tensor]) -> Nest:
        place = [tiling.flat_position(self.rows), tiling.flat_position(self.columns)]
        store = self.contraction.finished([load(t, place) for t in totals])
        store = store.at(tiling.positions([*self.rows, *self.columns]))
        axes = store.in_memory_order(tiling.inner_axes([*self.rows, *self.columns]))
        return nest.plan(self.context, axes, store)

    def _broadcast(self, operand: Expr, copies: list[Statement]) -> Expr:
        if self.sides.is_read_in_place(operand):
            return fetch_at(operand.data, operand.args)
        cuts = [*self.rows, *self.depth]
        region = region_of(substitute(operand, tiling.positions(cuts)), tiling.inner_axes(cuts))
        shape = [index.upper_bound(axis.extent) or axis.extent for axis in region.axes]
        copy = self.builder.new_scratch("rows", shape, operand.dtype)
        copies += self.builder.loops_for(region.axes, Store.single(copy, region.axes, region.value))
        return fetch_at(copy, region.positions)

    def _packed(self, operand: Expr, copies: list[Statement]) -> Expr:
        axes, cuts = self.axes, [*self.columns, *self.depth]
        value = substitute(operand, tiling.positions(cuts))
        depth = [k for k in tiling.inner_axes(self.depth) if index.depends_on(value, {k.data})]
        value = substitute(value, tiling.unravelled(self.columns, axes.block_column))
        panels = index.ceildiv(tiling.capacity(self.columns), axes.tile.columns)
        steps = [cut.longest for cut in self.depth if cut.inner in depth]
        shape = [panels, *steps, index.integer(axes.tile.columns)]
        place = [axes.panel, *depth, axes.column]
        order = [*by_stride(place[:-1], principal_offset(value)), axes.column]
        if not self.config.packs_once:
            packed = self.builder.new_scratch("panels", shape, operand.dtype)
            copies += self.builder.loops_for(order, Store.single(packed, place, value))
            return fetch_at(packed, place)
        around = tiling.outer_axes([*self.batch, *cuts])
        outer = [axis for axis in around if any(e.uses(axis) for e in (value, *place))]
        sizes = [cut.most_boxes for cut in (*self.batch, *cuts) if cut.outer in outer]
        packed, place = self.builder.new_shared("panels", (*sizes, *shape), value), [*outer, *place]
        piece = tiling.Cut.of(order[0], max(_PACKING_TASK // max(volume(order[1:]), 1), 1))
        store = Store.single(packed, place, value).at(tiling.positions([piece]))
        packing = self.builder.loops_for([*tiling.inner_axes([piece]), *order[1:]], store)
        self.prefetches += prefetching.along_panels(self.context, packed)
        self.builder.add_step(loops([*outer, *tiling.outer_axes([piece])], packing, parallel=True))
        return fetch_at(packed, place)
