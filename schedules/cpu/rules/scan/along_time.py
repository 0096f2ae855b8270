"""Vectors along time, for a running sum or extreme whose terms lie that way in memory.

A task takes one sequence. Each vector of terms is folded across its lanes, and then with the state
before it. Sequences side by side would have to be transposed on the way in and out.
"""

from collections.abc import Set
from dataclasses import dataclass

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ONE, Expr, Tensor, find, variable
from opkiln.dsl.ir.numeric import Assume, typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reducer, Reduction
from opkiln.dsl.ir.rewrite import substitute
from opkiln.dsl.ir.values import select
from opkiln.schedules.analysis.scans.laws import Step
from opkiln.schedules.analysis.scans.readers import Reader
from opkiln.schedules.analysis.scans.units import Scan
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import flat_offset, stride
from opkiln.schedules.cpu.rules.context import Context
from opkiln.schedules.cpu.rules.scan.blocking import ScanConfig
from opkiln.schedules.cpu.rules.scan.frame import Frame
from opkiln.schedules.cpu.statements import Nest
from opkiln.schedules.lowering.memory import flatten

STEPS = (128, 256, 512, 1024, 2048)  # in a block
_VECTORS = 4  # that are folded together, as each such run waits for the last one's store
_LEAST_LENGTH = 128  # of a sequence; a rough estimate


@dataclass(frozen=True)
class Fold:
    step: Step
    reducer: Reducer
    term: Expr


def match(scan: Scan, stored: Set[Tensor]) -> Fold | None:
    step = None if scan.replayed else Step.of(scan.recurrence)
    if step is None or (law := step.as_fold()) is None:
        return None
    (reducer, term), (time, *others), (state,) = law, step.stage.axes, step.stage.outputs
    # A part of a product may overflow where the running product does not.
    if reducer.kind is None or (reducer.kind is Op.MUL and term.dtype in FLOATS):
        return None
    if volume(others) == 0:
        return None
    sequences = [axis for axis in others if axis.extent is not ONE]
    is_in_window = state not in stored and scan.halos[state] is not None
    is_one_run = not sequences or (is_in_window and len(sequences) == len(scan.sequences))
    is_long = typical(time.extent, Assume.LONG) >= _LEAST_LENGTH
    reads = [stride(flat_offset(e), time) for e in find(Op.LOAD, term)]
    lies_along = max(reads, default=0) <= 1 and all(map(_follows_time, scan.readers))
    return Fold(step, reducer, term) if is_one_run and is_long and lies_along else None


def heuristic(context: Context) -> ScanConfig:
    """Return long blocks, unless their scratch has a limit to fit."""
    return ScanConfig(1, STEPS[-1] if context.limits.workspace_bytes is None else STEPS[0])


def _follows_time(reader: Reader) -> bool:
    """Return whether `reader` keeps the sequences apart, and has only neighbours along time."""
    folded = reader.reduction.axes if reader.reduction else ()
    if reader.time is None or not set(folded).isdisjoint(reader.sequences):
        return not folded
    offsets = [reader.store.offset]
    offsets += [
        flat_offset(e) for e in find(Op.LOAD, *reader.store.values) if e.data not in reader.reach
    ]
    return all(stride(offset, reader.time) <= 1 for offset in offsets)


def steps(frame: Frame, fold: Fold) -> Nest:
    """Return the nest that takes the task's sequence through one block."""
    step, reducer, count = fold.step, fold.reducer, frame.step.extent
    time, is_reverse = step.stage.axes[0], step.back > 0
    width = _VECTORS * frame.builder.context.lanes(fold.term.dtype)
    run = variable("run", index.ceildiv(count, width))
    lane, other = variable("lane", width), variable("t", width)
    start = (run.extent - 1 - run if is_reverse else run) * width
    term = substitute(fold.term, {time: frame.origin + start + other})
    term = select(logic.below(start + other, count), term, reducer.identity[0])
    is_earlier = logic.not_negative(other - lane if is_reverse else lane - other)
    own = Reduction(reducer, (other,), (term,), is_earlier).results()
    first = {
        time: frame.origin + (index.minimum(start + width, count) - 1 if is_reverse else start)
    }
    before = select(step.is_first, reducer.identity[0], step.previous)
    values = reducer.combine([substitute(before, first)], own)
    whole = Store.of(step.stage)
    store = whole.at({time: frame.origin + start + lane}).with_values(values)
    cuts = frame.cuts_by_dim(whole.tensors[0]).items()
    store = store.at({step.stage.axes[dim]: cut.position for dim, cut in cuts})
    stores = frame.in_windows(store.only_where(logic.below(start + lane, count)))
    return Nest((run,), flatten(*stores), lane)
