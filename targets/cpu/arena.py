"""The layout of a call's one allocation: the statuses, the workspace and the scratches.

All is given as formulas, so that Python and exported C lay a call out alike.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.schedules.interface import footprint
from opkiln.schedules.interface.formula import Formula
from opkiln.schedules.interface.program import ALIGNMENT, Interface, Step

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
    table: tuple[int, ...]  # the buffers of each step in turn, by position
    table_starts: tuple[int, ...]  # by step


def lay_out(interface: Interface, steps: Sequence[Step]) -> Arena:
    buffers = interface.buffers
    statuses = tuple(i for i, buffer in enumerate(buffers) if buffer.role == "status")
    start = -(-len(statuses) * STATUS_BYTES // ALIGNMENT) * ALIGNMENT
    offsets: dict[int, Formula] = {i: rank * STATUS_BYTES for rank, i in enumerate(statuses)}
    offsets |= {i: ("+", start, b.offset) for i, b in enumerate(buffers) if b.role == "workspace"}
    tables = [range(len(buffers)) if step.buffers is None else step.buffers for step in steps]
    return Arena(
        table=tuple(itertools.chain(*tables)),
        table_starts=tuple(itertools.accumulate(map(len, tables), initial=0))[:-1],
        statuses=statuses,
        offsets=offsets,
        step_threads=tuple(footprint.threads_of(step, THREADS) for step in steps),
        scratch_offset=("+", start, footprint.shared_bytes(interface)),
        scratch_bytes=footprint.scratch_bytes(steps),
        total_bytes=("+", start, footprint.workspace_bytes(interface, steps, THREADS)),
    )
