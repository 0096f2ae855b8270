"""A loop that fills tiles some steps before it works on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ZERO, Expr, variable
from opkiln.schedules.cuda.kernels import At, Barrier, Do, Loop, Statement, When, invoke

COMMIT = Do([invoke("opkiln_commit")])
_PUBLISH = Do([invoke("opkiln_publish")])


@dataclass(frozen=True)
class PipelineConfig:
    stages: int  # steps whose tiles are in shared memory, or on their way


class Fill(NamedTuple):
    """What brings a step's operand into its tile."""

    stores: Sequence[Statement]
    loads: Sequence[Statement] = ()  # into registers, a turn before the stores


class Work(NamedTuple):
    """What is done with a step's tiles."""

    body: Sequence[Statement]
    is_by_warpgroups: bool = False
    # Products that run by themselves start before the fills. Their `end` comes before `body`, and
    # in every turn, as ptxas would not overlap them with anything if some path had no wait.
    start: Sequence[Statement] = ()
    end: Sequence[Statement] = ()
    lag: int = 0  # steps whose products `end` leaves running


def wait(pending: int) -> Statement:
    """Return the wait for all of a thread's groups of copies but the latest `pending`."""
    return Do([invoke(f"opkiln_wait<{pending}>")])


def pipeline(
    step: Expr,
    stages: int,
    fills: Sequence[Fill],
    work: Work,
    first: Expr = ZERO,
    count: Expr | None = None,
) -> Statement:
    """Run `fills` and then `work` at `count` values of `step` from `first`, or else at all.

    The tiles need a slot for each of `stages`. One barrier a step both shows the oldest slot to
    all threads and frees the slot that was worked on last.
    """
    steps, ahead = step.extent if count is None else count, stages - 1 - work.lag
    loads = [statement for fill in fills for statement in fill.loads]
    early = int(bool(loads))
    turn = variable("turn", index.maximum(steps, 0) + early + ahead)

    def delayed(turns: int, body: Sequence[Statement]) -> list[Statement]:
        is_due = logic.within(turn - turns, steps)
        return [When(is_due, [At(step, first + turn - turns, body)])] if body else []

    storing = [*delayed(early, [s for fill in fills for s in fill.stores]), COMMIT]
    starting, body = (delayed(early + ahead, each) for each in (work.start, work.body))
    showing: list[Statement] = [wait(max(ahead - 1, 0)), *[_PUBLISH] * work.is_by_warpgroups]
    rest = [*delayed(0, loads), *work.end, *body]
    if not ahead:
        return Loop(turn, [Barrier(), *storing, *showing, Barrier(), *starting, *rest])
    return Loop(turn, [*showing, Barrier(), *starting, *storing, *rest])
