"""Staging a sweep's operands, and the calls that multiply them."""

from dataclasses import replace

from opkiln.dsl.dtypes import HALVES
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import TRUE, ZERO, Expr, Tensor, variable
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import substitute
from opkiln.dsl.ir.values import cast, const
from opkiln.schedules.cuda.kernels import Do, Statement, When, address, invoke
from opkiln.schedules.cuda.rules.chain.frame import Frame
from opkiln.schedules.cuda.rules.chain.operands import (
    SPLIT_RUN,
    WEIGHED_FEATURES,
    Operand,
    Operands,
    Product,
    Weighing,
)
from opkiln.schedules.cuda.rules.staging import warpgroups
from opkiln.schedules.cuda.rules.staging.fragments import SIDE, has_nan
from opkiln.schedules.cuda.rules.staging.pipeline import Fill, Work, pipeline
from opkiln.schedules.cuda.rules.staging.tiles import Shape, Tile, zero_outside
from opkiln.schedules.interface.grid import mma_struct, wgmma_struct
from opkiln.schedules.lowering.memory import fetch, with_fetches, write


class Products:
    """`prologue` runs once in a block, `fills` ahead of each tile, and `multiplying` for each."""

    def __init__(self, frame: Frame, operands: Operands) -> None:
        self.frame, self.weighings = frame, operands.weighings
        self.is_by_warpgroups = operands.is_by_warpgroups
        self._has_room = not operands.weighings  # in registers, for a step of each operand
        self.prologue, self.multiplying = list[Statement](), list[Statement]()
        self.fills: list[Fill] = []
        self._ending: list[Statement] = []
        self.held: dict[Expr, Expr] = {}  # each product's element, in a register
        self._moving: dict[object, Tile] = {}
        self._inexact = operands.inexact
        for product in operands.products:
            self._add(product)
        self.multiplying += self._ending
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
        elif self.is_by_warpgroups and each.pieces > 1:
            part = min(each.features, WEIGHED_FEATURES)
            method = f"{wgmma_struct(each.instruction, part)}, {part // SIDE}"
            quick = [call(f"opkiln_group_weigh_floats<{method}, {sizes}>", weights)]
        elif each.instruction.left in HALVES:
            halves = frame.new_tile("halves", each.instruction.left)
            narrowing = write(halves, frame.cell, cast(fetch(weights, frame.cell), halves.dtype))
            quick = [frame.rows(frame.columns(Do([narrowing])))]
            function = f"opkiln_weigh<{mma_struct(each.instruction)}"
            if self.is_by_warpgroups:
                function = f"opkiln_group_weigh<{wgmma_struct(each.instruction, each.features)}"
            quick.append(call(f"{function}, {sizes}>", halves))
        else:
            method = f"{mma_struct(each.instruction)}, {each.pieces}, {kind}"
            quick = [call(f"opkiln_weigh_in_pieces<{method}, {sizes}>", weights)]
        if each.sink not in self._inexact:
            return quick
        exact = exactly(each.sink.where is not TRUE)
        return [When(is_first, quick), When(logic.negate(is_first), [exact])]

    def _add(self, product: Product) -> None:
        frame, sizes = self.frame, self.frame.sizes
        depth, totals = product.depth(sizes.is_resident), self._cleared("product")
        self.held[product.element] = fetch(totals, frame.cell)
        left, right = product.left, product.right
        shapes = left.shape(frame.height, depth), right.shape(sizes.columns, depth)
        if sizes.is_resident:
            a = Tile.swizzled(frame.kernel, shapes[0], 1)
            self.prologue += self._fill(a, left, frame.first_row, ZERO, ZERO, is_early=False).stores
            b = self._moving_tile(right, shapes[1])
            work = self._multiply(product, totals, a, b, frame.tile)
            self.multiplying += work.start
            self._ending += [*work.end, *work.body]
            return
        step = variable("step", index.ceildiv(left.inner.extent, depth))
        a, b = (Tile.swizzled(frame.kernel, shape, product.streamed_stages) for shape in shapes)
        fills = [
            self._fill(a, left, frame.first_row, step * depth, step, is_early=self._has_room),
            self._fill(b, right, frame.first_column, step * depth, step, is_early=self._has_room),
        ]
        part = self._cleared("part") if product.is_split else totals
        work = self._multiply(product, part, a, b, step)
        if product.is_split:
            work = work._replace(body=[*work.body, warpgroups.add_to(totals, part)])
        self.multiplying.append(pipeline(step, product.streamed_stages, fills, work))

    def _cleared(self, name: str) -> Tensor:
        """Return registers for a product, which are 0 at the start of each tile."""
        totals = self.frame.new_tile(name, "float32")
        self.multiplying.append(self._clear(totals))
        return totals

    def _clear(self, totals: Tensor) -> Statement:
        frame = self.frame
        return frame.rows(frame.columns(Do([write(totals, frame.cell, const(0, "float32"))])))

    def _multiply(self, product: Product, totals: Tensor, a: Tile, b: Tile, step: Expr) -> Work:
        common = f"{b.shape.places // SIDE}, {a.shape.terms}, {a.layout}, {b.layout}"
        arguments = address(totals, 0), a.start(step), self.frame.top, b.start(step), 0
        kinds = f"opkiln_{a.shape.dtype}, opkiln_{b.shape.dtype}"
        exactly = Do([invoke(f"opkiln_multiply_floats<{kinds}, {common}>", *arguments)])
        if product.instruction is None:
            return Work([exactly])
        if not self.is_by_warpgroups:
            function = f"opkiln_multiply<{mma_struct(product.instruction)}, 1, {common}>"
            return Work([Do([invoke(function, *arguments)])])
        # A sweep over the transposed product adds the same pieces in the same order.
        is_swapped = Reduction.of(product.element).sources[0].args[0].uses(product.right.side)
        multiplier = warpgroups.Multiplier(product.instruction, a, b, self.frame.top, is_swapped)
        if not product.is_split:
            # Totals that are cleared while another product runs would make ptxas wait for that.
            start = multiplier.start(totals, step, adds=not self.frame.sizes.is_resident)
            return Work([], True, [start], [warpgroups.end_products(totals)])
        runs = [range(a.shape.terms)[n : n + SPLIT_RUN] for n in range(0, a.shape.terms, SPLIT_RUN)]
        parts = [totals, *(self._cleared("part") for _ in runs[1:])]
        pairs = zip(parts, runs, strict=True)
        starts = [multiplier.start(part, step, adds=False, terms=run) for part, run in pairs]
        body = [warpgroups.add_to(totals, part) for part in parts[1:]]
        # Pieces make NaN of an infinity.
        body.append(When(has_nan(totals), [self._clear(totals), exactly]))
        return Work(body, True, starts, [*map(warpgroups.end_products, parts)])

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
        self,
        tile: Tile,
        operand: Operand,
        first: Expr,
        start: Expr,
        step: Expr,
        sums: bool = False,
        *,
        is_early: bool = True,
    ) -> Fill:
        """Fill from `first` along the side, which `sums` or not, and `start` along the other."""
        place, term = variable("place", tile.shape.places), variable("term", tile.shape.terms)
        along, inner = (term, place) if sums else (place, term)
        point = {operand.side: first + along, operand.inner: start + inner}
        is_real = logic.all_of(logic.below(at, axis.extent) for axis, at in point.items())
        (value,) = with_fetches([substitute(operand.value, point)])
        value, early = zero_outside(value, is_real), self.is_by_warpgroups and is_early
        return tile.fill(self.frame.kernel, value, place, term, step, loads_early=early)
