"""The sizes of a sweep's tiles, and the variables that run over one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import TRUE, Expr, find, node, variable
from opkiln.dsl.ir.numeric import Assume, typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.schedules.analysis.chains.sinks import Domain
from opkiln.schedules.analysis.chains.sweeps import Sweep
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cpu.rules.context import Builder, Context
from opkiln.schedules.cpu.rules.contraction import registers
from opkiln.schedules.cpu.rules.contraction.registers import RegisterTile
from opkiln.schedules.cpu.rules.grouping import ENOUGH_TILES
from opkiln.schedules.cpu.rules.vectorise import nest
from opkiln.schedules.cpu.statements import Nest

SIZES = (16, 32, 48, 64, 96, 128, 192, 256, 384)  # of a tile, along either side
PARTS = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class ChainConfig:
    tile_rows: int  # of a register tile: so many of the domain's columns
    tile_vectors: int  # along the domain's rows
    rows: int
    columns: int
    parts: int  # tasks for each matrix, if a sink folds the rows: each has results of its own


def heuristic(context: Context, sweep: Sweep, is_masked: bool) -> ChainConfig:
    domain = sweep.domain
    rows, batch = typical(domain.rows.extent, Assume.STORED), volume(domain.batch, Assume.SMALL)
    products = domain.products([e for sink in sweep.sinks for e in sink.parts])
    depth = sum(volume(Reduction.of(e).axes) for e in products)
    size = 32 if is_masked else 96  # more rows would reach more tiles that a mask leaves out
    tile = best_tile(context, "float32", 96, min(rows, size) if is_masked else rows, depth)
    while size > max(tile.columns, SIZES[0]) and batch * math.ceil(rows / size) < ENOUGH_TILES:
        size = SIZES[SIZES.index(size) - 1]
    parts = min(ENOUGH_TILES // batch, math.ceil(rows / size)) if sweep.folds_rows else 1
    return ChainConfig(
        tile.rows, tile.vectors, size, 96, max(p for p in PARTS if p <= max(parts, 1))
    )


def best_tile(context: Context, dtype: str, rows: int, columns: int, depth: int) -> RegisterTile:
    tiles = registers.fitting_tiles(context.machine, context.lanes(dtype))
    return min(tiles, key=lambda tile: tile.cycles(rows, columns, depth))


class Frame:
    """A tile: the rows of `block`, by `width` columns from `origin`. Vectors run along the rows.

    So a row's running results are folded lane by lane, and the columns' operands, which change from
    tile to tile, are broadcast from where they lie. The rows are padded to whole vectors. What the
    padding holds is never folded or written out.
    """

    def __init__(self, builder: Builder, domain: Domain, config: ChainConfig) -> None:
        self.builder, self.domain, self.config = builder, domain, config
        step, count = self.register_tile("float32").columns, domain.rows.extent
        self.most_rows = max(config.rows // step, 1) * step
        self.most_columns = max(config.columns // config.tile_rows, 1) * config.tile_rows
        self.block = variable("block", index.ceildiv(count, self.most_rows))
        self.row = variable("row", index.minimum(self.most_rows, count - self.first_row))
        self.padded_row = variable("row", index.round_up(self.row.extent, step))
        self.origin = variable("origin", domain.columns.extent)
        self.width = variable("width", self.most_columns + 1)
        self.column = variable(
            "column", index.minimum(self.width, self.origin.extent - self.origin)
        )

    @property
    def first_row(self) -> Expr:
        return self.block * self.most_rows

    def register_tile(self, dtype: str) -> RegisterTile:
        lanes = self.builder.context.lanes(dtype)
        return RegisterTile(self.config.tile_rows, self.config.tile_vectors, lanes)

    def at(self, row: Expr, column: Expr | None = None) -> dict[Expr, Expr]:
        """Return the point of the domain at a place in the tile."""
        column = self.column if column is None else column
        return {self.domain.rows: self.first_row + row, self.domain.columns: self.origin + column}

    def scratch(self, name: str, axes: Sequence[Expr], dtype: str) -> Expr:
        """Return the element at the domain's `axes` of a new tensor that covers one tile."""
        sizes = {self.domain.rows: self.most_rows, self.domain.columns: self.most_columns}
        origins = {self.domain.rows: self.first_row, self.domain.columns: self.origin}
        tensor = self.builder.new_scratch(
            name, [sizes.get(a) or index.upper_bound(a.extent) or a.extent for a in axes], dtype
        )
        return node(Op.LOAD, dtype, tuple(axis - origins.get(axis, 0) for axis in axes), tensor)

    def nest(self, axes: Sequence[Expr], *stores: Store) -> Nest:
        """Return a plain nest. One whose reads need no guards has no borders worth their code."""
        planned = nest.plan(
            self.builder.context, axes, *stores, tiles=[*self.domain.batch, self.block]
        )
        is_guarded = any(e.args[1] is not TRUE for e in find(Op.FETCH, *planned.writes))
        return replace(planned, splits_borders=is_guarded)


def assigning(elements: Sequence[Expr], values: Sequence[Expr]) -> Store:
    """Return the store of `values` in `elements`, which are loads at the same indices."""
    return Store(tuple(e.data for e in elements), elements[0].args, tuple(values))
