"""The register tile: some rows, each broadcast in turn, times a few vectors of packed columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import Expr, variable
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cpu.rules.vectorise import accumulation
from opkiln.schedules.cpu.statements import Nest, Prefetch, Tiles
from opkiln.schedules.interface.instructions import Instruction
from opkiln.schedules.interface.machine import Machine
from opkiln.schedules.lowering import reductions
from opkiln.schedules.lowering.memory import flatten

# Each row needs a pointer of its own, and there are only so many integer registers.
MOST_ROWS = 8
MOST_VECTORS = 4
# Assumed for every core: two FMA units and two load ports. The rest of `cycles` is estimated.
_OPERATIONS_PER_CYCLE, _LOADS_PER_CYCLE, _LATENCY = 2, 2, 4
_FEW_STREAMS = 6  # rows; beyond so many, they and the panel evict each other more
_SMALL = 12  # totals in a tile, which is the most that 16 registers hold
_STEPS = 4  # in each iteration of so small a tile


@dataclass(frozen=True)
class RegisterTile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def counts(self) -> tuple[int, int]:
        """Return the registers of totals along its rows and its columns."""
        return self.rows, self.vectors

    @property
    def steps(self) -> int:
        """Return the steps in an iteration. In a small tile, the loop's own instructions count."""
        return _STEPS if self.rows * self.vectors <= _SMALL else 1

    def cycles(self, rows: int, columns: int, depth: int, operations: float = 1) -> float:
        """Estimate the cycles to cover a block, if each point takes so many `operations`."""
        step = max(
            self.rows * self.vectors * operations / _OPERATIONS_PER_CYCLE,
            1.15 * (self.rows + self.vectors) / _LOADS_PER_CYCLE,
            1.15 * _LATENCY,
        )
        # Vectors come from a farther cache than broadcast rows do.
        step += 0.03 * self.rows + 0.15 * self.vectors
        step += 0.08 * max(self.rows - _FEW_STREAMS, 0)
        entering_and_leaving = 12 + 2 * self.rows + self.rows * self.vectors
        count = math.ceil(rows / self.rows) * math.ceil(columns / self.columns)
        return count * (depth * step + entering_and_leaving)


@dataclass(frozen=True)
class MatrixTile(RegisterTile):
    """Some of an instruction's two-dimensional tiles. `lanes` are the columns of one."""

    held: Tiles

    @classmethod
    def of(cls, row: Instruction, rows: int, columns: int) -> "MatrixTile":
        return cls(rows * row.rows, columns, row.columns, Tiles(row, rows, columns))

    @property
    def counts(self) -> tuple[int, int]:
        return self.held.rows, self.held.columns

    def cycles(self, rows: int, columns: int, depth: int, operations: float = 1) -> float:
        (down, across), each = self.counts, self.held.instruction.cycles
        step = each * max(down * across, 0.9 * (down + across))
        count = math.ceil(rows / self.rows) * math.ceil(columns / self.columns)
        return count * (depth / self.held.words * step + 12 + 3 * down * across * each)


def matrix_tiles(row: Instruction) -> list[MatrixTile]:
    """Return the tiles that fit in AMX's eight registers, or in Arm's 32."""
    counts = range(1, 3 if "amx-tile" in row.features else MOST_VECTORS + 1)
    return [MatrixTile.of(row, rows, columns) for rows in counts for columns in counts]


def fitting_tiles(
    machine: Machine, lanes: int, totals: int = 1, temporaries: int = 0
) -> list[RegisterTile]:
    """Return the tiles that fit in registers, with `totals` accumulators for each point."""

    def registers(rows: int, vectors: int) -> int:
        # Arm multiplies by a lane of a register, so each row's element stays in one.
        broadcasts = rows if machine.architecture == "aarch64" else 1
        return rows * vectors * totals + vectors + broadcasts + temporaries

    # LLVM spills a tile that leaves no register spare.
    return [
        RegisterTile(rows, vectors, lanes)
        for vectors in range(1, MOST_VECTORS + 1)
        for rows in range(1, MOST_ROWS + 1)
        if registers(rows, vectors) < machine.vector_registers or rows == vectors == 1
    ]


@dataclass(frozen=True)
class TileAxes:
    """The variables of a block that is covered with whole tiles."""

    tile: RegisterTile
    row: Expr
    panel: Expr
    column: Expr  # within the panel

    @classmethod
    def covering(cls, tile: RegisterTile, rows: Expr, columns: Expr) -> "TileAxes":
        row = variable("row", index.round_up(rows, tile.rows))
        panel = variable("panel", index.ceildiv(columns, tile.columns))
        return cls(tile, row, panel, variable("column", tile.columns))

    @property
    def block_column(self) -> Expr:
        return self.panel * self.tile.columns + self.column

    def nest(
        self,
        store: Store,
        outer: Sequence[Expr] = (),
        prefetches: Sequence[Prefetch] = (),
        *,
        by_rows: bool = False,
    ) -> Nest:
        """Return the micro-kernel's nest. Unless `by_rows`, all rows pass by one panel in L1."""
        writes = reductions.rewrite(flatten(store), accumulation.in_register_tile)
        unroll = {self.row: self.tile.rows, self.column: self.tile.vectors}
        blocks = (self.row, self.panel) if by_rows else (self.panel, self.row)
        axes = (*outer, *blocks, self.column)
        lane = variable("lane", self.tile.lanes)
        nest = Nest(axes, tuple(writes), lane, self.column, unroll, tuple(prefetches))
        return replace(nest, steps=self.tile.steps, is_register_tile=True)
