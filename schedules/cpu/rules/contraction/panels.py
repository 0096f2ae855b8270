"""Packing the columns' operand into panels, in the order in which register tiles read it.

A constant keeps the width that it is stored in. It is widened or unpacked as it is used: in the
register tile if only a few rows use it, and else once for each task.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ZERO, Expr, Tensor, integer
from opkiln.dsl.ir.numeric import typical, volume
from opkiln.dsl.ir.rewrite import replace, substitute
from opkiln.schedules.analysis.costs import cost
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import by_stride, principal_offset
from opkiln.schedules.cpu.rules import tiling
from opkiln.schedules.cpu.rules.context import Builder
from opkiln.schedules.cpu.rules.contraction import streams
from opkiln.schedules.cpu.rules.contraction.registers import MatrixTile, TileAxes
from opkiln.schedules.cpu.rules.contraction.sides import Sides
from opkiln.schedules.cpu.rules.tiling import Cut
from opkiln.schedules.cpu.statements import Prefetch, Statement, loops
from opkiln.schedules.lowering.memory import fetch

_PACKING_TASK = 1 << 16  # elements that one task packs; a rough estimate
_FEW_ROWS = 64  # up to which unpacking in each register tile beats a pass of its own


@dataclass(frozen=True)
class UnpackingConfig:
    in_registers: bool  # else each task unpacks its block into panels of its own


class Element(NamedTuple):
    """Where the element at the tile's column and the block's step lies."""

    tensor: Tensor
    place: list[Expr]

    @property
    def value(self) -> Expr:
        return fetch(self.tensor, index.row_major(self.place, self.tensor.shape))


class _Layout(NamedTuple):
    axes: list[Expr]  # in the order of packing
    shape: list[Expr]
    place: list[Expr]


class Panels:
    """Packs the operands of one task. `copies` gathers the nests that each block runs first."""

    def __init__(
        self,
        builder: Builder,
        sides: Sides,
        axes: TileAxes,
        cuts: tuple[Sequence[Cut], Sequence[Cut], Sequence[Cut]],
        packs_once: bool,
    ) -> None:
        self.builder, self.sides, self.axes, self.packs_once = builder, sides, axes, packs_once
        self.batch, self.columns, self.depth = cuts
        self.copies: list[Statement] = []
        self._streams: list[streams.Panel] = []

    def prefetches(self, axes: TileAxes) -> list[Prefetch]:
        """Return the prefetches for a register tile over `axes`, which may be a narrower one."""
        context, moved = self.builder.context, {self.axes.panel: axes.panel}
        panels = (p._replace(start=substitute(p.start, moved)) for p in self._streams)
        return [hint for panel in panels for hint in streams.prefetches(context, axes, panel)]

    def value(self, operand: Expr) -> Expr:
        """Return `operand` as a register tile is to read it."""
        if self.packs_once and self.sides.stored_parts(operand):
            # With 16 registers, a tile has few to spare for more than a conversion.
            has_room = self.builder.context.machine.vector_registers > 16 or cost([operand]) <= 2
            most = _FEW_ROWS if has_room else self.axes.tile.rows
            usual = UnpackingConfig(typical(self.axes.row.extent) <= most)
            if self.builder.choices.pick(
                "unpacking", usual, in_registers=(False, True)
            ).in_registers:
                return self._unpacked(operand)
        return self.element(operand).value

    def element(self, operand: Expr) -> Element:
        """Return the panels that hold `operand` itself."""
        is_narrow = self.packs_once and self.sides.stored_parts(operand)
        value = self._unpacked(operand) if is_narrow else self._at_tile(operand)
        layout = (
            self._layout(value)
            if self.sides.is_on_vectors
            else self._layout_of_tiles(operand, value)
        )
        if self.packs_once and not is_narrow:
            return self._shared(value, layout)
        packed = self.builder.new_scratch("panels", layout.shape, operand.dtype)
        store = Store.single(packed, layout.place, value)
        order = store.in_memory_order(layout.axes) if is_narrow else layout.axes
        self.copies += self.builder.loops_for(order, store)
        return Element(packed, layout.place)

    def _at_tile(self, e: Expr) -> Expr:
        value = substitute(e, tiling.positions([*self.columns, *self.depth]))
        return substitute(value, tiling.unravelled(self.columns, self.axes.block_column))

    def _unpacked(self, operand: Expr) -> Expr:
        """Pack the parts that `operand` is stored as, and return it in terms of those."""
        parts = {part: self._at_tile(part) for part in self.sides.stored_parts(operand)}
        reads = {part: self._shared(e, self._layout(e)).value for part, e in parts.items()}
        return self._at_tile(replace([operand], reads)[0])

    @property
    def _count(self) -> Expr:
        return index.ceildiv(tiling.capacity(self.columns), self.axes.tile.columns)

    def _order(self, depth: Sequence[Expr], value: Expr) -> list[Expr]:
        return [*by_stride([self.axes.panel, *depth], principal_offset(value)), self.axes.column]

    def _layout(self, value: Expr) -> _Layout:
        axes = self.axes
        depth = [k for k in tiling.inner_axes(self.depth) if index.depends_on(value, {k.data})]
        steps = [cut.longest for cut in self.depth if cut.inner in depth]
        shape = [self._count, *steps, integer(axes.tile.columns)]
        return _Layout(self._order(depth, value), shape, [axes.panel, *depth, axes.column])

    def _layout_of_tiles(self, operand: Expr, value: Expr) -> _Layout:
        """Return the layout that `Tiles` describes, for each step of the instruction."""
        axes, steps, last = self.axes, tiling.used_by(operand, self.depth[:-1]), self.depth[-1]
        assert isinstance(axes.tile, MatrixTile)
        held, word = axes.tile.held, last.inner
        side = held.packed_words
        inner = map(integer, (held.words // side, axes.tile.columns, side))
        shape = [self._count, tiling.capacity(steps), *inner]
        place = [axes.panel, tiling.flat_position(steps), word // side, axes.column, word % side]
        order = self._order(tiling.inner_axes([*steps, last]), value)
        return _Layout(order, shape, place)

    def _shared(self, value: Expr, layout: _Layout) -> Element:
        """Add the step that packs `value` for all tasks."""
        order, cuts = layout.axes, [*self.batch, *self.columns, *self.depth]
        outer = [a for a in tiling.outer_axes(cuts) if any(e.uses(a) for e in (value, *order))]
        sizes = [cut.most_boxes for cut in cuts if cut.outer in outer]
        packed = self.builder.new_shared("panels", (*sizes, *layout.shape), value)
        place = [*outer, *layout.place]
        piece = Cut.of(order[0], max(_PACKING_TASK // max(volume(order[1:]), 1), 1))
        store = Store.single(packed, place, value).at(tiling.positions([piece]))
        packing = self.builder.loops_for([*tiling.inner_axes([piece]), *order[1:]], store)
        corner = [*outer, self.axes.panel, *[ZERO] * len(layout.shape[1:])]
        start, length = index.row_major(corner, packed.shape), index.product(layout.shape[1:])
        self._streams.append(streams.Panel(packed, start, length))
        self.builder.add_step(loops([*outer, *tiling.outer_axes([piece])], packing, parallel=True))
        return Element(packed, place)
