"""The rule for reductions across memory, in which neighbouring threads take neighbouring outputs.

It makes the kernels of `rows.py`. Threads share an output's terms only if there are few outputs.
"""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from itertools import takewhile

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir.expr import ZERO, Tensor, find
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import Assume, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.schedules.analysis.costs import elements, outer_reductions
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.cuda.kernels import Kernel
from opkiln.schedules.cuda.rules import rows
from opkiln.schedules.cuda.rules.lanes import shareable
from opkiln.schedules.cuda.rules.rows import THREADS, Layout, Member
from opkiln.schedules.cuda.rules.threads import power_of_two, real_axes
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.gpu import VECTOR_BYTES, Gpu

# These figures are rough estimates.
_LANES = (1, 2, 4, 8, 16, 32)
_TERMS_PER_THREAD = 4  # at the least
_MOST_GROWTH = 4  # times the terms that a later stage may write
_MOST_TOTALS, _MOST_LOADS = 16, 96  # of one thread


@dataclass(frozen=True)
class ColumnConfig:
    lanes: int  # threads that share an output
    vector: int  # outputs of one thread


@dataclass(frozen=True)
class Match:
    members: Sequence[Member]
    usual: ColumnConfig
    vectors: Sequence[int]


def match(gpu: Gpu, first: Stage, following: Iterable[Stage]) -> Match | Declined:
    reductions = [Reduction.of(e) for e in outer_reductions(first.values)]
    if not reductions or not all(rows.lie_across(first, each) for each in reductions):
        return Declined("it has no reduction that lies across memory")
    members = rows.members_from(first, following, is_across=True)
    # The threads were counted for the reduction, and would be too few for a much larger map.
    longest = _MOST_GROWTH * max(volume(each.axes, Assume.SHARED) for each in reductions)
    members = list(takewhile(lambda m: volume(m.inner, Assume.SHARED) <= longest, members))
    terms = max((volume(r.axes, Assume.SHARED) for r in shareable(first.values)), default=1)
    most = power_of_two(terms // _TERMS_PER_THREAD, 1, _LANES[-1])
    outputs, length = max(volume(first.axes), 1), real_axes(first)[-1].extent
    totals = max(
        sum(len(r.sources) for r in map(Reduction.of, outer_reductions(m.stage.values)))
        for m in members
    )
    vectors = [
        n for n in (1, 2, 4, 8) if n == 1 or (length % n is ZERO and n * totals <= _MOST_TOTALS)
    ]
    size = itemsize(max(first.reads, key=elements, default=first.outputs[0]).dtype)
    fitting = [n for n in vectors if n * size <= VECTOR_BYTES]
    vector = max(n for n in fitting if n == 1 or 2 * outputs * most >= n * gpu.busy_threads)
    lanes = power_of_two(3 * gpu.busy_threads * vector // (2 * outputs), 1, most)
    if lanes == len(members) == 1:
        return Declined("a thread for each output fills the GPU")
    if lanes > 1:  # a short loop is unrolled, and all its loads wait in registers
        loads = terms * vector * len(find(Op.LOAD, *first.values))
        lanes = power_of_two(loads // _MOST_LOADS, lanes, most)
    return Match(members, ColumnConfig(lanes, vector), vectors)


def apply(choices: Choices, found: Match, kept: Set[Tensor]) -> Kernel:
    config = choices.pick("column_tile", found.usual, lanes=_LANES, vector=found.vectors)
    layout = Layout(config.lanes, THREADS // config.lanes, config.vector, is_across=True)
    return rows.kernel_for(found.members, layout, kept)
