"""The rule for a sweep: a task takes blocks of rows, and goes through each a tile at a time."""

from collections.abc import Set

from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, Tensor, variable
from opkiln.dsl.ir.show import show
from opkiln.dsl.ir.values import select
from opkiln.schedules.analysis.chains.masks import mask_of
from opkiln.schedules.analysis.chains.sweeps import Sweep
from opkiln.schedules.cpu.rules.chain.frame import PARTS, SIZES, Frame, heuristic
from opkiln.schedules.cpu.rules.chain.skipping import Skipping
from opkiln.schedules.cpu.rules.chain.tile import Tile
from opkiln.schedules.cpu.rules.chain.totals import Totals
from opkiln.schedules.cpu.rules.context import Builder
from opkiln.schedules.cpu.rules.contraction import registers
from opkiln.schedules.cpu.statements import Let, Statement, loops


def apply(builder: Builder, sweep: Sweep, read_later: Set[Tensor]) -> None:
    """Add the sweep's steps. Of its sinks' outputs, only those in `read_later` need be written."""
    domain, mask = sweep.domain, mask_of(sweep.domain, sweep.sinks)
    config = builder.choices.pick(
        "chain",
        heuristic(builder.context, sweep, mask is not None),
        tile_rows=range(1, registers.MOST_ROWS + 1),
        tile_vectors=range(1, registers.MOST_VECTORS + 1),
        rows=SIZES,
        columns=SIZES,
        parts=PARTS if sweep.folds_rows else (),
    )
    frame = Frame(builder, domain, config)
    blocks = frame.block.extent
    part = variable("part", config.parts if sweep.folds_rows else blocks)
    totals = Totals(frame, sweep, part)
    skipping = Skipping(totals, mask)
    tile = Tile(totals, skipping)
    block = [
        *tile.prologue,
        *skipping.over_tiles(totals.start(domain.rows), tile.body),
        *totals.finish_rows(read_later),
    ]
    if mask is not None:
        builder.remark(f"tiles are skipped unless {show(mask.keeps)} somewhere in them")

    def taking(number: Expr) -> list[Statement]:
        return [Let(frame.block, _from_both_ends(number, blocks) if mask else number, tuple(block))]

    here = ZERO if part.extent is ONE else part
    task = taking(here)
    if sweep.folds_rows:
        first, stop = (blocks * each // config.parts for each in (here, here + 1))
        own = variable("block", stop - first)
        task = [*totals.start(domain.columns), *loops([own], taking(first + own))]
    skipping.magnitudes.add_step()
    builder.add_step(loops([*domain.batch, part], task, parallel=True))
    for stage in totals.merging_stages():
        builder.add_stage(stage)


def _from_both_ends(number: Expr, count: Expr) -> Expr:
    """Take the first, the last, the second and so on: under a triangle, each pair is equal work."""
    return select(logic.is_zero(number % 2), number // 2, count - 1 - number // 2)
