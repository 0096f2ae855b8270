"""The register tiles of a sweep: its matrix products, and the sinks that contract a side."""

import math
from collections.abc import Callable
from dataclasses import replace

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import TRUE, Expr, find, node, variable
from opkiln.dsl.ir.numeric import typical
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, reduce
from opkiln.dsl.ir.rewrite import substitute, transform
from opkiln.dsl.ir.values import inside
from opkiln.schedules.analysis.chains.sinks import Sink
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import by_stride, flat_offset, principal_offset, stride
from opkiln.schedules.cpu.rules import tiling
from opkiln.schedules.cpu.rules.chain import instruction
from opkiln.schedules.cpu.rules.chain.frame import Frame, assigning, best_tile
from opkiln.schedules.cpu.rules.contraction.registers import TileAxes
from opkiln.schedules.cpu.rules.contraction.sides import FAR_STRIDE
from opkiln.schedules.cpu.rules.vectorise.lanes import CACHE_WAY, CACHE_WAYS
from opkiln.schedules.cpu.statements import Nest, Statement, loops
from opkiln.schedules.interface.instructions import Instruction
from opkiln.schedules.lowering.memory import fetch_at

# From the sum of a tile's terms to the store that adds it to the sink's result.
Update = Callable[[Expr], Store]

_STRIP, _LEAST_STRIPS = 96, 4  # features, and strips that repay their copies; rough estimates


class Products:
    """Makes the nests of each tile. `packing` gathers those that run once for a block of rows."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.builder, self.domain = frame, frame.builder, frame.domain
        self.packing: list[Statement] = []

    def product(self, element: Expr, tile: Expr) -> list[Statement]:
        """Return the nests that fill `tile` with the product that `element` is of."""
        row = self.builder.context.sweeps_instruction
        if row and instruction.fits(row, self.domain, element):
            self.builder.remark(f"instruction {row.label}")
            packing, nests = instruction.product(self.frame, row, element, tile)
            self.packing += packing
            return nests
        frame, reduction, sides = self.frame, Reduction.of(element), self.domain.factors(element)
        assert sides is not None
        (depth,), registers = reduction.axes, frame.register_tile(element.dtype)
        axes = TileAxes.covering(registers, frame.column.extent, frame.padded_row.extent)
        own = substitute(sides[0], frame.at(axes.block_column))
        packed = self._packed(own, axes, frame.most_rows // registers.columns, depth, depth.extent)
        is_far = stride(principal_offset(sides[1]), depth) >= FAR_STRIDE
        broadcast, copies = self._broadcast(sides[1], depth, is_far)
        # Columns beyond the tile repeat its last one, so no register tile needs a mask.
        last = index.minimum(axes.row, frame.column.extent - 1)
        source = _unguarded(substitute(broadcast, frame.at(frame.row, last))) * packed
        total = replace(reduction, sources=(source,)).results()
        store = assigning([tile], total).at(frame.at(axes.block_column, axes.row))
        return [*copies, _micro_kernel(axes, store)]

    def sums(
        self, sink: Sink, weight: Expr, row: Instruction | None, update: Update
    ) -> list[Statement]:
        """Return the nests that add one tile's terms to a sink that contracts a side."""
        assert sink.operand is not None and sink.feature is not None
        if row is None:
            sums = self._over_columns if sink.kept is self.domain.rows else self._over_rows
            return sums(weight, sink.operand, sink.feature, update)
        self.builder.remark(f"{sink.stage.label} takes {row.name} too, with each weight in pieces")
        packing, nests = instruction.contraction(self.frame, row, sink, weight, update)
        self.packing += packing
        return nests

    def _over_columns(
        self, weight: Expr, operand: Expr, feature: Expr, update: Update
    ) -> list[Statement]:
        """Return the nests that sum `weight * operand` over the tile's columns.

        A wide operand whose rows would evict each other is copied, a strip of features at a time.
        """
        frame, registers = self.frame, self.frame.register_tile(weight.dtype)
        is_wide = typical(feature.extent) >= _LEAST_STRIPS * _STRIP
        is_copied = is_wide and _is_crowded(operand, self.domain.columns, frame.most_columns)
        strip = tiling.Cut.of(feature, _STRIP if is_copied else None)
        own = variable(feature.data.name, strip.length)
        moved = {feature: strip.origin + own}
        axes = TileAxes.covering(registers, own.extent, frame.padded_row.extent)
        axes = replace(axes, row=own)
        broadcast, copies = self._broadcast(substitute(operand, moved), own, is_copied)
        point = frame.at(axes.block_column)
        total = reduce(Op.ADD, substitute(broadcast * weight, point), [frame.column])
        store = update(total).at(point | moved)
        kernel = _micro_kernel(axes, store.with_values([_unguarded(store.values[0])]))
        return loops(tiling.outer_axes([strip]), [*copies, kernel])

    def _over_rows(
        self, weight: Expr, operand: Expr, feature: Expr, update: Update
    ) -> list[Statement]:
        """Return the nests that sum `weight * operand` over the tile's rows."""
        frame, context = self.frame, self.builder.context
        sizes = frame.most_columns, typical(feature.extent), frame.most_rows
        registers = best_tile(context, weight.dtype, *sizes)
        axes = TileAxes.covering(registers, frame.column.extent, feature.extent)
        last = index.minimum(axes.row, frame.column.extent - 1)
        own = substitute(operand, {**frame.at(frame.row), feature: axes.block_column})
        packed = self._packed(own, axes, axes.panel.extent, frame.row, frame.most_rows)
        source = _unguarded(substitute(weight, frame.at(frame.row, last))) * packed
        store = update(reduce(Op.ADD, source, [frame.row]))
        store = store.at({**frame.at(frame.row, axes.row), feature: axes.block_column})
        is_real = logic.below(axes.row, frame.column.extent)
        has_feature = logic.below(axes.block_column, feature.extent)
        return [_micro_kernel(axes, store.only_where(logic.all_of([is_real, has_feature])))]

    def _packed(
        self, value: Expr, axes: TileAxes, panels: Expr | int, depth: Expr, deepest: Expr | int
    ) -> Expr:
        place = [axes.panel, depth, axes.column]
        packed = self.builder.new_scratch(
            "panels", [panels, deepest, axes.tile.columns], value.dtype
        )
        order = [*by_stride(place[:-1], principal_offset(value)), axes.column]
        self.packing.append(self.frame.nest(order, Store.single(packed, place, value)))
        return fetch_at(packed, place)

    def _broadcast(self, operand: Expr, axis: Expr, copies: bool) -> tuple[Expr, list[Statement]]:
        """Return a load of the columns' operand, with the nest that copies it if one must."""
        is_plain = operand.op is Op.LOAD and inside(operand.args, operand.data.shape) is TRUE
        if is_plain and not copies and not find(Op.FLOORDIV, *_along(operand, axis)):
            return operand, []
        order = by_stride([self.domain.columns, axis], principal_offset(operand))
        copy = self.frame.scratch("columns", order, operand.dtype)
        store = assigning([copy], [operand]).at(self.frame.at(self.frame.row))
        inner = [self.frame.column if own is self.domain.columns else own for own in order]
        return copy, [self.frame.nest(inner, store)]


def _along(read: Expr, axis: Expr) -> list[Expr]:
    return [index.separate(flat_offset(read), {axis.data})[0]]


def _unguarded(e: Expr) -> Expr:
    """Turn the loads in `e`, which are known to be in range, into fetches with no guard."""

    def fetched(part: Expr) -> Expr | None:
        if part.op is not Op.LOAD:
            return None
        return node(Op.FETCH, part.dtype, (flat_offset(part), TRUE), part.data)

    return transform([e], fetched)[0]


def _micro_kernel(axes: TileAxes, store: Store) -> Nest:
    return replace(axes.nest(store), splits_borders=False)


def _is_crowded(operand: Expr, axis: Expr, count: int) -> bool:
    """Return whether `count` steps along `axis` fall in too few sets of L1 to stay there."""
    step = stride(principal_offset(operand), axis)
    return 0 < step < math.inf and count * math.gcd(int(step), CACHE_WAY) > CACHE_WAYS * CACHE_WAY
