"""The limits that a user may set on a plan."""

from collections.abc import Callable
from dataclasses import dataclass

from opkiln.dsl.errors import ArgumentError
from opkiln.schedules.interface.footprint import workspace_bytes
from opkiln.schedules.interface.formula import evaluate
from opkiln.schedules.interface.program import Program

# Where a size depends on run-time dimensions, a limit must hold for any that could be asked for.
_LONGEST_DIMENSION = 2**31


@dataclass(frozen=True)
class Limits:
    workspace_bytes: int | None = None  # all threads' scratch included
    winograd: bool = True
    reproducible: bool = False  # no sum may take its terms in an order that can change
    tf32: bool = False  # tensor cores may round float32 factors
    # The share by which Winograd's filters may make the constants larger. None is any. Past
    # it, filters are transformed at each call.
    weight_growth: float | None = None


def within_limits(attempt: Callable[[bool], Program], limits: Limits, threads: int) -> Program:
    """Return the usual plan, or the frugal one, `attempt(True)`, if that takes too much memory."""
    if limits.workspace_bytes is None:
        return attempt(False)
    needs, misfit = [], None
    for frugal in (False, True):
        try:
            program = attempt(frugal)
        except ArgumentError as error:  # a config fits only the kind of plan that it came from
            misfit = misfit or error
            continue
        interface = program.interface
        sizes = dict.fromkeys(interface.dimensions, _LONGEST_DIMENSION)
        needs.append(evaluate(workspace_bytes(interface, interface.steps, threads), sizes))
        if needs[-1] <= limits.workspace_bytes:
            return program
    if misfit and not needs:
        raise misfit
    least = f"the least that would do{' with this config' if misfit else ''} is {min(needs)} bytes"
    if min(needs) >= _LONGEST_DIMENSION and interface.dimensions:
        least = "every plan's workspace grows with the run-time dimensions, so give fixed shapes"
    raise ArgumentError(f"workspace_limit is {limits.workspace_bytes} bytes; {least}")
