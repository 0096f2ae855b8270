"""A block's place in a sweep, and the points of a tile that each of its threads holds."""

import functools
from collections.abc import Sequence

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, Tensor, integer, variable
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.schedules.analysis.chains.sinks import Domain
from opkiln.schedules.cuda.kernels import At, Kernel, Loop, Statement
from opkiln.schedules.cuda.rules.chain.operands import Operands
from opkiln.schedules.cuda.rules.chain.sizes import Sizes
from opkiln.schedules.cuda.rules.staging import fragments, warpgroups
from opkiln.schedules.cuda.rules.staging.fragments import QUAD, SIDE
from opkiln.schedules.cuda.rules.threads import serial
from opkiln.schedules.interface.gpu import WARP
from opkiln.schedules.lowering.memory import with_fetches


class Frame:
    """A thread holds two rows, `i`, by a quarter of the tile's columns, `j`.

    Tiles may reach past the domain. What is computed there is never folded or written.
    """

    def __init__(self, domain: Domain, operands: Operands, sizes: Sizes) -> None:
        self.domain, self.sizes, self.height = domain, sizes, sizes.warps * SIDE
        self.features = {each.sink: each.features for each in operands.weighings}
        cuts = (index.ceildiv(w.operand.inner.extent, w.features) for w in operands.weighings)
        counts = [
            *(axis.extent for axis in domain.batch),
            index.ceildiv(domain.rows.extent, self.height),
            integer(sizes.parts),
            functools.reduce(index.maximum, cuts, ONE),
        ]
        self.kernel = Kernel.of(index.product(counts), sizes.warps * WARP)
        if operands.is_by_warpgroups:
            warpgroups.prepare(self.kernel)
        axes = [*domain.batch, *(variable("share", count) for count in counts[-3:])]
        self._places = dict(zip(axes, index.unravel(self.kernel.block, counts), strict=True))
        block, self.part, self.slice = (
            integer(0) if axis.extent is ONE else axis for axis in axes[-3:]
        )
        self._row_block = block
        self.first_row, thread = block * self.height, self.kernel.thread
        self.top = thread // WARP * SIDE  # of the warp's rows, in the block
        self.tile = variable("tile", index.ceildiv(domain.columns.extent, sizes.columns))
        self.first_column = self.tile * sizes.columns
        self.i, self.j = variable("row", 2), variable("column", sizes.columns // QUAD)
        self.cell = integer(fragments.held_at(self.i, self.j))
        self.row = self.first_row + self.top + fragments.own_row(thread, self.i)
        self.column = self.first_column + fragments.own_column(thread, self.j)
        self.is_real_row = logic.below(self.row, domain.rows.extent)
        self.is_real_column = logic.below(self.column, domain.columns.extent)

    def take_last_rows_first(self) -> None:
        if self._row_block is not ZERO:
            self._places[self._row_block] = (
                self._row_block.extent - 1 - self._places[self._row_block]
            )

    def finish(self, body: list[Statement]) -> Kernel:
        for axis, position in reversed(self._places.items()):
            body = [At(axis, position, body)]
        self.kernel.body = body
        return self.kernel

    def new_tile(self, name: str, dtype: str) -> Tensor:
        """Return registers for a value at each of a thread's points."""
        return self.kernel.new_private(name, 2 * self.j.extent.data, dtype)

    def do(self, effects: Sequence[Expr]) -> Statement:
        """Return the statement that has `effects`, over the domain, at the point `i`, `j`."""
        point = {self.domain.rows: self.row, self.domain.columns: self.column}
        return serial(with_fetches(substitute_all(effects, point)))

    def rows(self, *body: Statement) -> Statement:
        return Loop(self.i, body, unrolled=True)

    def columns(self, *body: Statement) -> Statement:
        return Loop(self.j, body, unrolled=True)
