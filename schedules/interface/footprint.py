"""The threads and the memory that a program's steps take, as formulas."""

from collections.abc import Sequence

from opkiln.schedules.interface.formula import Formula
from opkiln.schedules.interface.program import Interface, Step

# A thread is worth waking for about this much work.
CYCLES_PER_THREAD = 15_000


def threads_of(step: Step, most: Formula) -> Formula:
    return ("max", 1, ("min", ("min", most, step.tasks), ("//", step.cycles, CYCLES_PER_THREAD)))


def shared_bytes(interface: Interface) -> Formula:
    # The set-up runs with every dimension 0, where a size may come out negative.
    return ("max", 0, interface.workspace_bytes)


def scratch_bytes(steps: Sequence[Step]) -> Formula:
    """Return the size of one thread's scratch."""
    return _largest([0, *(step.scratch_bytes for step in steps)])


def workspace_bytes(interface: Interface, steps: Sequence[Step], threads: Formula) -> Formula:
    """Return the size of the shared workspace, plus the scratch of every thread that needs one."""
    users = [threads_of(step, threads) for step in steps if step.scratch_bytes != 0]
    return ("+", shared_bytes(interface), ("*", _largest(users), scratch_bytes(steps)))


def _largest(formulas: Sequence[Formula]) -> Formula:
    """Return the maximum as a balanced tree: a chain of hundreds would overflow Python's stack."""
    if len(formulas) <= 1:
        return formulas[0] if formulas else 0
    middle = len(formulas) // 2
    return ("max", _largest(formulas[:middle]), _largest(formulas[middle:]))
