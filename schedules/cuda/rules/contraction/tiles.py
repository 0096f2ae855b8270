"""A contraction as an implicit matrix product: each block stages tiles of both sides in turn."""

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import TRUE, ZERO, Expr, Tensor, variable
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.dsl.ir.values import select
from opkiln.schedules.analysis.contractions import Contraction
from opkiln.schedules.analysis.guards import side_guards
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cuda.kernels import At, Kernel, Loop, Statement, When
from opkiln.schedules.cuda.rules.staging.fragments import QUAD, has_nan
from opkiln.schedules.cuda.rules.staging.pipeline import Fill, Work, pipeline
from opkiln.schedules.cuda.rules.staging.tiles import Shape, Tile, is_deep, zero_outside
from opkiln.schedules.cuda.rules.threads import positions, serial, size_of, writes_of
from opkiln.schedules.lowering.memory import fetch, guarded, with_fetches

# Blocks go down so many rows of tiles before the next column, so that those which run together
# share both operands in L2. A rough estimate.
_BAND = 8
TENSOR_RUN = 4096  # terms, after which a long sum on tensor cores is added to its total


@dataclass(frozen=True)
class Side:
    """The rows or the columns of one block."""

    axes: tuple[Expr, ...]
    start: Expr
    size: int
    run: int = 2  # neighbours that each thread's totals have, as the tile's places are permuted

    def position(self, place: Expr) -> Expr:
        """Return the row or the column that a place in the tile stands for."""
        group, within = place // (QUAD * self.run), place % (QUAD * self.run)
        permuted = within % 8 // 2 * self.run + within // 8 * 2 + within % 2
        return self.start + (group * QUAD * self.run + permuted if self.run > 2 else place)


def guarded_factors(contraction: Contraction) -> tuple[Expr, Expr]:
    """Return the sides of a sum of products, each 0 in the terms that its conditions omit."""
    factors, (on_left, on_right) = contraction.any_factors(), side_guards(contraction)
    assert factors is not None
    return select(on_left, factors[0], 0), select(on_right, factors[1], 0)


def has_runs(contraction: Contraction, run: int) -> bool:
    """Return whether the sum is long enough to be added in runs, so that its error stays small."""
    terms = size_of(contraction.reduction.axes)
    return terms.op is not Op.CONST or terms.data > 2 * run


def as_matrix(
    contraction: Contraction,
    value: Expr,
    axes: Sequence[Expr],
    across: Expr,
    down: Expr,
    is_inside: Expr = TRUE,
) -> Expr:
    """Return an operand at a flat position on `axes` and a term, or 0 unless both are inside."""
    terms = contraction.reduction.axes
    is_real = logic.all_of([is_inside, logic.below(down, size_of(terms))])
    point = positions(across, axes) | positions(down, terms)
    return zero_outside(substitute_all(guarded(with_fetches([value]), is_real), point)[0], is_real)


class Tiling:
    def __init__(
        self, contraction: Contraction, rows: int, columns: int, depth: int, threads: int
    ) -> None:
        self.contraction, self.depth = contraction, depth
        down = index.ceildiv(size_of(contraction.rows), rows)
        across = index.ceildiv(size_of(contraction.columns), columns)
        counts = [size_of(contraction.batch), down * across]
        self.kernel = Kernel.of(index.product(counts), threads)
        batch, tile = index.unravel(self.kernel.block, counts)
        row, column = variable("row_tile", down), variable("column_tile", across)
        self._places = positions(batch, contraction.batch)
        if volume([row]) > 1 and volume([column]) > _BAND:
            first, rest = tile // (across * _BAND) * _BAND, tile % (across * _BAND)
            height = index.minimum(down - first, _BAND)
            self._places |= {row: first + rest % height, column: rest // height}
        else:
            row, column = index.unravel(tile, [down, across])
        self.rows = Side(contraction.rows, row * rows, rows)
        self.columns = Side(contraction.columns, column * columns, columns)
        self.terms = size_of(contraction.reduction.axes)
        self.step = variable("step", index.ceildiv(self.terms, depth))
        self._fills: list[Fill] = []

    def finish(self, body: list[Statement]) -> Kernel:
        """Return the kernel that runs `body` in each block."""
        for axis, position in reversed(self._places.items()):
            body = [At(axis, position, body)]
        self.kernel.body = body
        return self.kernel

    def shape_of(self, value: Expr, side: Side) -> Shape:
        deep = is_deep(value, self.contraction.reduction.axes[-1], side.axes[-1])
        return Shape(side.size, self.depth, value.dtype, deep)

    def stage(self, value: Expr, side: Side, tile: Tile, *, loads_early: bool = False) -> None:
        """Have each step copy `value` into `tile`."""
        place, term = variable("place", side.size), variable("term", self.depth)
        across, down = side.position(place), self.step * self.depth + term
        is_whole = size_of(side.axes) % (QUAD * side.run) is ZERO  # no permuted group is cut
        is_inside = logic.below(side.start + place if is_whole else across, size_of(side.axes))
        value = as_matrix(self.contraction, value, side.axes, across, down, is_inside)
        fill = tile.fill(self.kernel, value, place, term, self.step, loads_early=loads_early)
        self._fills.append(fill)

    def steps(self, stages: int, work: Work) -> Statement:
        """Return the loop that fills the tiles and does `work` on them."""
        return pipeline(self.step, stages, self._fills, work)

    def ends_run(self, run: int) -> Expr:
        """Return the condition that a step ends a run of so many terms."""
        return logic.is_zero((self.step + 1) % (run // self.depth))

    def write(self, stores: Sequence[Store], row: Expr, column: Expr) -> list[Statement]:
        """Make `stores` at neighbouring columns of the block's tile, from a multiple of as many."""
        count, columns = len(stores), size_of(self.columns.axes)
        if columns % count is not ZERO:
            return [s for n, e in enumerate(stores) for s in self.write([e], row, column + n)]
        i, j = variable("position", size_of(self.rows.axes)), variable("position", columns // count)
        effects = []
        for n, store in enumerate(stores):
            point = positions(i, self.rows.axes) | positions(j * count + n, self.columns.axes)
            effects += substitute_all(writes_of(store), point)
        inner = At(j, (self.columns.start + column) // count, [serial(effects)])
        return [At(i, self.rows.start + row, [inner])]

    def write_fragments(
        self,
        totals: Tensor,
        places: Sequence[Expr | int],
        loops: tuple[Expr, Expr],
        corner: tuple[Expr, Expr],
        *,
        is_split: bool = False,
    ) -> list[Statement]:
        """Write the totals at `places` from the row and column `corner`, in each turn of `loops`.

        A term that is left out became 0 times the other side, which is NaN if that is not finite,
        and pieces make NaN of an infinity. A thread that has one computes its results as declared.
        """
        contraction, (i, j), (row, column) = self.contraction, loops, corner
        stores = [contraction.finished([fetch(totals, place)]) for place in places]
        writes = self.write(stores, row, column)
        body: list[Statement] = [Loop(i, [Loop(j, writes, unrolled=True)], unrolled=True)]
        if is_split or (totals.dtype in FLOATS and contraction.reduction.where is not TRUE):
            n = variable("column", len(places))
            exact = Loop(i, [Loop(j, [Loop(n, self.write([contraction.store], row, column + n))])])
            body.append(When(has_nan(totals), [exact]))
        return body
