"""A loop that fills tiles some steps before it works on them."""

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ZERO, Expr, variable
from opkiln.schedules.cuda.kernels import At, Barrier, Do, Loop, Statement, When, invoke

COMMIT = Do([invoke("opkiln_commit")])


@dataclass(frozen=True)
class PipelineConfig:
    stages: int  # steps whose tiles are in shared memory, or on their way


def wait(pending: int) -> Statement:
    """Return the wait for all of a thread's groups of copies but the latest `pending`."""
    return Do([invoke(f"opkiln_wait<{pending}>")])


def pipeline(
    step: Expr,
    stages: int,
    fills: Sequence[Statement],
    work: Sequence[Statement],
    first: Expr = ZERO,
    count: Expr | None = None,
) -> Statement:
    """Run `fills` and then `work` at `count` values of `step` from `first`, or else at all.

    The tiles need a slot for each of `stages`. One barrier a step both shows the oldest slot to
    all threads and frees the slot that was worked on last.
    """
    count, ahead = step.extent if count is None else count, stages - 1
    turn = variable("turn", index.maximum(count, 0) + ahead)
    filling = When(logic.below(turn, count), [At(step, first + turn, fills)])
    working = When(logic.not_negative(turn - ahead), [At(step, first + turn - ahead, work)])
    if not ahead:
        return Loop(turn, [Barrier(), filling, COMMIT, wait(0), Barrier(), working])
    return Loop(turn, [wait(ahead - 1), Barrier(), filling, COMMIT, working])
