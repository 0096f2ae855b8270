"""Staging a sweep's operands, and the calls that multiply them."""

from dataclasses import replace

from opkiln.dsl.dtypes import HALVES
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import TRUE, ZERO, Expr, Tensor, variable
from opkiln.dsl.ir.rewrite import substitute
from opkiln.dsl.ir.values import cast, const
from opkiln.schedules.cuda.kernels import Do, Statement, When, address, invoke
from opkiln.schedules.cuda.rules.chain.frame import Frame
from opkiln.schedules.cuda.rules.chain.operands import Operand, Operands, Product, Weighing
from opkiln.schedules.cuda.rules.staging.fragments import SIDE
from opkiln.schedules.cuda.rules.staging.pipeline import pipeline
from opkiln.schedules.cuda.rules.staging.tiles import Shape, Tile, zero_outside
from opkiln.schedules.interface.grid import mma_struct
from opkiln.schedules.lowering.memory import fetch, with_fetches, write


class Products:
    """`prologue` runs once in a block, `fills` ahead of each tile, and `multiplying` for each."""

    def __init__(self, frame: Frame, operands: Operands) -> None:
        self.frame, self.weighings = frame, operands.weighings
        self.prologue, self.fills, self.multiplying = (list[Statement]() for _ in range(3))
        self.held: dict[Expr, Expr] = {}  # each product's element, in a register
        self._moving: dict[object, Tile] = {}
        self._inexact = operands.inexact
        for product in operands.products:
            self._add(product)
        self._operand_tiles = {
            each.sink: self._moving_tile(each.operand, each.shape(frame.sizes.columns), each)
            for each in operands.weighings
        }

    def weigh(
        self, each: Weighing, totals: Tensor, weights: Tensor, kept: Tensor, is_first: Expr
    ) -> list[Statement]:
        """Add `weights` times the operand to `totals`. Unless `is_first`, do so exactly."""
        frame, tile = self.frame, self._operand_tiles[each.sink]
        kind, start = f"opkiln_{tile.shape.dtype}", tile.start(frame.tile)
        sizes = f"{frame.sizes.columns // SIDE}, {each.features // SIDE}, {tile.layout}"

        def call(function: str, *arrays: Tensor) -> Statement:
            return Do([invoke(function, *(address(t, 0) for t in (totals, *arrays)), start)])

        def exactly(is_masked: bool) -> Statement:
            return call(f"opkiln_weigh_floats<{is_masked:d}, {kind}, {sizes}>", weights, kept)

        if each.instruction is None:
            quick = [exactly(False)]
        elif each.instruction.left in HALVES:
            halves = frame.new_tile("halves", each.instruction.left)
            narrowing = write(halves, frame.cell, cast(fetch(weights, frame.cell), halves.dtype))
            quick = [frame.rows(frame.columns(Do([narrowing])))]
            quick.append(call(f"opkiln_weigh<{mma_struct(each.instruction)}, {sizes}>", halves))
        else:
            method = f"{mma_struct(each.instruction)}, {each.pieces}, {kind}"
            quick = [call(f"opkiln_weigh_in_pieces<{method}, {sizes}>", weights)]
        if each.sink not in self._inexact:
            return quick
        exact = exactly(each.sink.where is not TRUE)
        return [When(is_first, quick), When(logic.negate(is_first), [exact])]

    def _add(self, product: Product) -> None:
        frame, sizes = self.frame, self.frame.sizes
        depth, totals = product.depth(sizes.is_resident), frame.new_tile("product", "float32")
        self.held[product.element] = fetch(totals, frame.cell)
        clear = frame.rows(frame.columns(Do([write(totals, frame.cell, const(0, "float32"))])))
        left, right = product.left, product.right
        shapes = left.shape(frame.height, depth), right.shape(sizes.columns, depth)

        def multiply(a: Tile, b: Tile, step: Expr) -> Statement:
            common = f"{sizes.columns // SIDE}, {depth}, {a.layout}, {b.layout}"
            function = f"opkiln_multiply_floats<{common}>"
            if product.instruction:
                function = f"opkiln_multiply<{mma_struct(product.instruction)}, 1, {common}>"
            starts = a.start(step), frame.top, b.start(step), 0
            return Do([invoke(function, address(totals, 0), *starts)])

        if sizes.is_resident:
            a = Tile.swizzled(frame.kernel, shapes[0], 1)
            self.prologue.append(self._fill(a, left, frame.first_row, ZERO, ZERO))
            self.multiplying += [
                clear,
                multiply(a, self._moving_tile(right, shapes[1]), frame.tile),
            ]
            return
        step = variable("step", index.ceildiv(left.inner.extent, depth))
        a, b = (Tile.swizzled(frame.kernel, shape, 2) for shape in shapes)
        fills = [
            self._fill(a, left, frame.first_row, step * depth, step),
            self._fill(b, right, frame.first_column, step * depth, step),
        ]
        self.multiplying += [clear, pipeline(step, 2, fills, [multiply(a, b, step)])]

    def _moving_tile(self, operand: Operand, shape: Shape, user: Weighing | None = None) -> Tile:
        """Return the tile of an operand of the columns. A product and a sink often share one."""
        frame, is_sliced = self.frame, user is not None and not user.is_whole
        key = operand.key(shape), user.sink if user and is_sliced else None
        if key not in self._moving:
            tile = self._moving[key] = Tile.swizzled(frame.kernel, shape, frame.sizes.stages)
            start = frame.slice * shape.places if is_sliced else ZERO
            fill = self._fill(
                tile, operand, frame.first_column, start, frame.tile, user is not None
            )
            self.fills.append(fill)
        return replace(self._moving[key], shape=shape, layout=shape.layout)

    def _fill(
        self, tile: Tile, operand: Operand, first: Expr, start: Expr, step: Expr, sums: bool = False
    ) -> Statement:
        """Fill from `first` along the side, which `sums` or not, and `start` along the other."""
        place, term = variable("place", tile.shape.places), variable("term", tile.shape.terms)
        along, inner = (term, place) if sums else (place, term)
        point = {operand.side: first + along, operand.inner: start + inner}
        is_real = logic.all_of(logic.below(at, axis.extent) for axis, at in point.items())
        (value,) = with_fetches([substitute(operand.value, point)])
        return tile.fill(self.frame.kernel, zero_outside(value, is_real), place, term, step)
