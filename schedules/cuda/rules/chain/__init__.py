"""The rule for a sweep: a block takes some rows, and goes through their columns a tile at a time.

Each warp has 16 of the rows. Their products, terms and running results stay in its registers.
"""

from collections.abc import Set

from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import FALSE, TRUE, Tensor, variable
from opkiln.dsl.ir.show import show
from opkiln.schedules.analysis.chains.sweeps import Sweep
from opkiln.schedules.cuda.kernels import Do, Kernel, Loop, When, address, invoke
from opkiln.schedules.cuda.rules import maps
from opkiln.schedules.cuda.rules.chain.frame import Frame
from opkiln.schedules.cuda.rules.chain.operands import Operands
from opkiln.schedules.cuda.rules.chain.products import Products
from opkiln.schedules.cuda.rules.chain.sizes import choose_sizes
from opkiln.schedules.cuda.rules.chain.skipping import Skipping
from opkiln.schedules.cuda.rules.chain.tile import tile_work
from opkiln.schedules.cuda.rules.chain.totals import Totals
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.staging.pipeline import COMMIT, Work, pipeline, wait
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.lowering.memory import fetch, write


def apply(
    context: Context, choices: Choices, sweep: Sweep, kept: Set[Tensor]
) -> tuple[list[Kernel], list[str]]:
    """Return the sweep's kernels, and remarks. Only the tensors in `kept` need be written."""
    operands = Operands.of(context, sweep)
    operands = (context.sweeps_by_warpgroups and operands.for_warpgroups(context)) or operands
    frame = Frame(sweep.domain, operands, choose_sizes(context, choices, sweep, operands))
    products, totals = Products(frame, operands), Totals(frame, sweep)
    skipping = Skipping(choices, totals)

    # A second attempt skips nothing, and leaves out no term by making its weight 0.
    fails = logic.any_of([skipping.fails, totals.have_nan(operands.inexact)])
    attempt, failed = variable("attempt", 2), frame.kernel.new_private("failed", 1, "bool")
    is_first = TRUE if fails is FALSE else logic.is_zero(attempt)
    steps = skipping.around(tile_work(totals, products, is_first), is_first)
    work = Work(steps, operands.is_by_warpgroups)
    bounds, first, count = skipping.tiles(is_first)
    loop = pipeline(frame.tile, frame.sizes.stages, products.fills, work, first, count)
    body = [*totals.start(), bounds([loop]), *totals.join_quads()]
    if fails is not FALSE:
        fails = logic.all_of([frame.is_real_row, fails])
        note = frame.do([write(failed, 0, logic.any_of([fetch(failed, 0), fails]))])
        body += [Do([write(failed, 0, FALSE)]), frame.rows(note)]
        body.append(Do([invoke("opkiln_any", address(failed, 0))]))
        body = [Do([write(failed, 0, TRUE)]), Loop(attempt, [When(fetch(failed, 0), body)])]
    # If no tile was run, the rows' operands may still be on their way.
    body = [*products.prologue, *skipping.prologue, *body, COMMIT, wait(0), *totals.finish(kept)]
    merges = [k for stage in totals.later_stages() for k in maps.apply(context, choices, stage)]
    remarks = [f"tiles are skipped unless {show(m.keeps)}" for m in [skipping.mask] if m]
    return [*skipping.kernels, frame.finish(body), *merges], remarks
