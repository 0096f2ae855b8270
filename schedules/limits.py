"""What a user may forbid a plan to do."""

from collections.abc import Callable
from dataclasses import dataclass

from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.formula import evaluate
from opkiln.schedules.program import Program

# Where a size depends on run-time dimensions, a limit must hold for any that could be asked for.
_LONGEST_DIMENSION = 2**31


@dataclass(frozen=True)
class Limits:
    workspace_bytes: int | None = None  # all threads' scratch included
    winograd: bool = True
    reproducible: bool = False  # no sum may take its terms in an order that can change


def within_limits(attempt: Callable[[bool], Program], limits: Limits, threads: int) -> Program:
    """The usual plan, or if that takes too much memory the frugal one, `attempt(True)`."""
    needs = []
    for frugal in (False, True):
        program = attempt(frugal)
        interface = program.interface
        sizes = dict.fromkeys(interface.dimensions, _LONGEST_DIMENSION)
        scratch = max((evaluate(step.scratch_bytes, sizes) for step in interface.steps), default=0)
        needs.append(evaluate(interface.workspace_bytes, sizes) + threads * scratch)
        if limits.workspace_bytes is None or needs[-1] <= limits.workspace_bytes:
            return program
    least = f"the least that would do is {min(needs)} bytes"
    if min(needs) >= _LONGEST_DIMENSION and interface.dimensions:
        least = "every plan's workspace grows with the run-time dimensions, so give fixed shapes"
    raise ArgumentError(f"workspace_limit is {limits.workspace_bytes} bytes; {least}")
