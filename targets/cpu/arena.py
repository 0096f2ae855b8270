"""Where things lie in the one allocation of a call: the statuses, the workspace, the scratches.

All is given as formulas, so that Python and exported C lay a call out alike.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.formula import Formula
from opkiln.schedules.program import ALIGNMENT, Interface, Step
from opkiln.targets.cpu.pool import CYCLES_PER_THREAD

# The name under which the formulas take the most threads that a call may use. A dimension's name
# is never empty.
THREADS = ""
STATUS_BYTES = 8


@dataclass(frozen=True)
class Arena:
    statuses: tuple[int, ...]  # positions among the buffers
    offsets: dict[int, Formula]  # of the statuses and workspace buffers, by position
    step_threads: tuple[Formula, ...]
    scratch_offset: Formula
    scratch_bytes: Formula  # of one thread
    total_bytes: Formula
    workspace_bytes: Formula  # the total without the statuses


def lay_out(interface: Interface, steps: Sequence[Step]) -> Arena:
    buffers = interface.buffers
    statuses = tuple(i for i, buffer in enumerate(buffers) if buffer.role == "status")
    start = -(-len(statuses) * STATUS_BYTES // ALIGNMENT) * ALIGNMENT
    offsets: dict[int, Formula] = {i: rank * STATUS_BYTES for rank, i in enumerate(statuses)}
    offsets |= {i: ("+", start, b.offset) for i, b in enumerate(buffers) if b.role == "workspace"}
    step_threads = tuple(
        ("max", 1, ("min", ("min", THREADS, step.tasks), ("//", step.cycles, CYCLES_PER_THREAD)))
        for step in steps
    )
    scratch_bytes = _largest([0, *(step.scratch_bytes for step in steps)])
    users = [t for t, step in zip(step_threads, steps, strict=True) if step.scratch_bytes != 0]
    # The set-up runs with every dimension 0, where a size may come out negative.
    shared_bytes = ("max", 0, interface.workspace_bytes)
    workspace_bytes = ("+", shared_bytes, ("*", _largest(users), scratch_bytes))
    return Arena(
        statuses=statuses,
        offsets=offsets,
        step_threads=step_threads,
        scratch_offset=("+", start, shared_bytes),
        scratch_bytes=scratch_bytes,
        total_bytes=("+", start, workspace_bytes),
        workspace_bytes=workspace_bytes,
    )


def _largest(formulas: Sequence[Formula]) -> Formula:
    """A balanced tree, since a chain over hundreds of steps would overflow Python's stack."""
    if len(formulas) <= 1:
        return formulas[0] if formulas else 0
    middle = len(formulas) // 2
    return ("max", _largest(formulas[:middle]), _largest(formulas[middle:]))
