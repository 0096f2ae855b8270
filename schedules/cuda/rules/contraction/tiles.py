"""A contraction as an implicit matrix product: each block stages tiles of both sides in turn."""

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import Expr, Tensor, find, variable
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.dsl.ir.values import const, select
from opkiln.schedules.analysis.contractions import Contraction
from opkiln.schedules.analysis.guards import side_guards
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import stride
from opkiln.schedules.cuda.kernels import At, Barrier, Kernel, Loop, Statement
from opkiln.schedules.cuda.rules.threads import distributed, positions, serial, size_of, writes_of
from opkiln.schedules.lowering.memory import guarded, with_fetches, write

# A long sum is added to its total after this many terms, so that its error does not keep growing.
RUN = 512  # a rough estimate


@dataclass(frozen=True)
class Side:
    """The rows or the columns of one block."""

    axes: tuple[Expr, ...]
    start: Expr
    size: int


class Tiling:
    def __init__(
        self, contraction: Contraction, rows: int, columns: int, depth: int, threads: int
    ) -> None:
        self.contraction, self.depth = contraction, depth
        counts = [
            size_of(contraction.batch),
            index.ceildiv(size_of(contraction.rows), rows),
            index.ceildiv(size_of(contraction.columns), columns),
        ]
        self.kernel = Kernel.of(index.product(counts), threads)
        self._batch, row, column = index.unravel(self.kernel.block, counts)
        self.rows = Side(contraction.rows, row * rows, rows)
        self.columns = Side(contraction.columns, column * columns, columns)
        self.terms = size_of(contraction.reduction.axes)
        self.step = variable("step", index.ceildiv(self.terms, depth))
        self._fills: list[Statement] = []

    def finish(self, body: list[Statement]) -> Kernel:
        """Return the kernel that runs `body` in each block."""
        for axis, position in reversed(positions(self._batch, self.contraction.batch).items()):
            body = [At(axis, position, body)]
        self.kernel.body = body
        return self.kernel

    def factors(self) -> tuple[Expr, Expr] | None:
        """Return the sides of a sum of products, each 0 in the terms that its conditions omit."""
        if (factors := self.contraction.factors()) is None:
            return None
        on_left, on_right = side_guards(self.contraction)
        return select(on_left, factors[0], 0), select(on_right, factors[1], 0)

    def is_dense_in_depth(self, value: Expr, side: Side) -> bool:
        """Return whether `value` has a smaller stride along the reduction than along `side`."""
        offsets = [e.args[0] for e in find(Op.FETCH, *with_fetches([value]))]
        steps = [
            min((s for offset in offsets if (s := stride(offset, axis))), default=float("inf"))
            for axis in (self.contraction.reduction.axes[-1], side.axes[-1])
        ]
        return steps[0] < steps[1]

    def stage(self, value: Expr, side: Side, tile: Tensor, strides: tuple[int, int]) -> None:
        """Have each step copy `value` into `tile`, with these strides along the side and depth."""
        cell = variable("cell", side.size * self.depth)
        if self.is_dense_in_depth(value, side):
            place, term = cell // self.depth, cell % self.depth
        else:
            place, term = cell % side.size, cell // side.size
        across, down = side.start + place, self.step * self.depth + term
        is_real = logic.all_of(
            [logic.below(across, size_of(side.axes)), logic.below(down, self.terms)]
        )
        point = positions(across, side.axes) | positions(down, self.contraction.reduction.axes)
        (value,) = substitute_all(guarded(with_fetches([value]), is_real), point)
        value = select(is_real, value, const(0, value.dtype))
        fill = serial([write(tile, place * strides[0] + term * strides[1], value)])
        self._fills.append(distributed(cell, self.kernel.thread, [fill]))

    def steps(self, work: Sequence[Statement]) -> Statement:
        """Return the loop that fills the tiles and does `work` on them."""
        return Loop(self.step, [*self._fills, Barrier(), *work, Barrier()])

    def ends_run(self) -> Expr | None:
        """Return the condition that a step ends a run of a long sum, or None for a short sum."""
        if self.terms.op is Op.CONST and self.terms.data <= 2 * RUN:
            return None
        return logic.is_zero((self.step + 1) % (RUN // self.depth))

    def write(self, store: Store, row: Expr, column: Expr) -> Statement:
        """Return the statement that makes `store` at this place in the block's tile."""
        i, j = (variable("position", size_of(s.axes)) for s in (self.rows, self.columns))
        point = positions(i, self.rows.axes) | positions(j, self.columns.axes)
        body = [serial(substitute_all(writes_of(store), point))]
        return At(i, self.rows.start + row, [At(j, self.columns.start + column, body)])
