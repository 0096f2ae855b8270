"""The rule for long reductions: the threads of a warp or a block share each row.

Stages that go on to use a row's totals, as in softmax and layer norm, join the same kernel, and
the totals stay in registers.
"""

import functools
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ONE, TRUE, ZERO, Expr, Tensor, find, integer, node, tokens, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import Assume, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, Values
from opkiln.dsl.ir.rewrite import substitute_all, transform
from opkiln.schedules.analysis.costs import outer_reductions
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import by_stride, leading_offset, stride
from opkiln.schedules.cuda.kernels import At, Barrier, Do, Kernel, Statement, tensor_of
from opkiln.schedules.cuda.rules import maps
from opkiln.schedules.cuda.rules.threads import (
    distributed,
    positions,
    power_of_two,
    real_axes,
    serial,
    size_of,
    writes_of,
)
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.gpu import WARP
from opkiln.schedules.lowering import reductions
from opkiln.schedules.lowering.memory import fetch, write

# These figures are rough estimates.
_LEAST_TERMS = 32
_TERMS_PER_THREAD = 8
_THREADS = 256
_FAR_STRIDE = 1024  # stands in for the stride of an axis that the leading read ignores
_LANES = (4, 8, 16, 32, 64, 128, 256, 512)


@dataclass(frozen=True)
class RowConfig:
    lanes: int  # threads that share a row


@dataclass(frozen=True)
class Member:
    """A stage of a group, in terms of the first stage's axes and those of its own."""

    stage: Stage
    store: Store
    inner: tuple[Expr, ...]


@dataclass(frozen=True)
class Match:
    members: Sequence[Member]
    lanes: int  # the heuristic's


def shareable(values: Sequence[Expr]) -> list[Reduction]:
    """Return the long reductions whose terms may be dealt out in any order."""
    return [r for r in map(Reduction.of, outer_reductions(values)) if _is_shareable(r)]


def _is_shareable(reduction: Reduction) -> bool:
    is_box = all(k.extent.free.isdisjoint(tokens(reduction.axes)) for k in reduction.axes)
    is_long = volume(reduction.axes, Assume.SHARED) >= _LEAST_TERMS
    return reduction.reducer.reorderable and is_box and is_long


def lanes_for(stage: Stage) -> int | Declined:
    """Return how many threads should share each output, or why only one should."""
    reductions, axes = shareable(stage.values), real_axes(stage)
    if not reductions:
        return Declined(
            f"it has no reduction of {_LEAST_TERMS} or more terms that may be reordered"
        )
    longest = max(reductions, key=lambda r: volume(r.axes, Assume.SHARED))
    offset = leading_offset(longest)
    if axes and volume(axes[-1:]) >= WARP // 4:
        along = min(stride(offset, k) or _FAR_STRIDE for k in longest.axes)
        if stride(offset, axes[-1]) <= max(along, 2):
            return Declined("neighbouring outputs read neighbouring elements")
    return power_of_two(
        volume(longest.axes, Assume.SHARED) // _TERMS_PER_THREAD, _LANES[1], _THREADS
    )


def match(first: Stage, following: Iterable[Stage]) -> Match | Declined:
    """Match `first`, and as many of the `following` stages as can work on its rows."""
    if isinstance(lanes := lanes_for(first), Declined):
        return lanes
    members = [Member(first, Store.of(first), ())]
    for stage in following:
        if (member := _joined(members, stage)) is None:
            break
        members.append(member)
    return Match(members, lanes)


def _joined(members: Sequence[Member], stage: Stage) -> Member | None:
    rows, own = real_axes(members[0].stage), real_axes(stage)
    owners = {tensor: member for member in members for tensor in member.stage.outputs}
    if any(not axis.extent.reads.isdisjoint(owners) for axis in find(Op.VAR, *stage.values)):
        return None

    def recomputed(e: Expr) -> Expr | None:
        """Recompute an element that another thread may have written."""
        owner = owners.get(e.data) if e.op is Op.LOAD else None
        if owner is None or not owner.inner or outer_reductions(owner.stage.values):
            return None
        return transform([owner.stage.value_at(e.data, e.args)], recomputed)[0]

    store = Store.of(stage).with_values(transform(stage.values, recomputed))
    reads = [e for e in find(Op.LOAD, *store.values) if e.data in owners]
    if any(owners[e.data].inner for e in reads):
        return None
    renamed = dict(zip(own, rows, strict=False))
    if reads:
        pairs = zip(reads[0].args, owners[reads[0].data].store.indices, strict=True)
        renamed = {mine: theirs for mine, theirs in pairs if theirs is not ZERO}
    elif len(own) != len(rows) or isinstance(lanes_for(stage), Declined):
        return None
    if len(renamed) != len(rows) or any(
        mine not in own or mine.extent is not theirs.extent for mine, theirs in renamed.items()
    ):
        return None
    store, inner = store.at(renamed), tuple(axis for axis in own if axis not in renamed)
    reads = [e for e in find(Op.LOAD, *store.values) if e.data in owners]
    is_on_row = all(e.args == owners[e.data].store.indices for e in reads)
    is_coalesced = not inner or (inner[-1] is own[-1] and not shareable(store.values))
    return Member(stage, store, inner) if is_on_row and is_coalesced else None


def apply(choices: Choices, found: Match, kept: Set[Tensor]) -> Kernel:
    """Return the kernel for a group of rows. Only the tensors in `kept` are written to memory."""
    lanes = choices.pick("rows", RowConfig(found.lanes), lanes=_LANES).lanes
    rows = real_axes(found.members[0].stage)
    together = _THREADS // lanes if lanes <= WARP else 1
    kernel = Kernel.of(index.ceildiv(size_of(rows), together), lanes * together)
    wanted = kernel.block * together + kernel.thread // lanes
    # Threads past the last row repeat it and write nothing, as a shuffle needs its whole warp.
    is_real, row = logic.below(wanted, size_of(rows)), variable("row", size_of(rows))
    threads = RowThreads(kernel, variable("lane", lanes))
    held: dict[Tensor, Expr] = {}
    for member in found.members:
        store = member.store
        store = store.with_values(
            transform(store.values, lambda e: held.get(e.data) if e.op is Op.LOAD else None)
        )
        effects = substitute_all(writes_of(store.only_where(is_real)), positions(row, rows))
        if not member.inner:
            values = threads.hold(reductions.rewrite([e.args[2] for e in effects], threads.reduce))
            held.update(zip(store.tensors, values, strict=True))
            is_first = logic.all_of([is_real, logic.is_zero(threads.lane)])
            each = zip(store.tensors, effects, values, strict=True)
            threads.body += [
                Do([write(t, e.args[0], v, is_first) for t, e, v in each if t in kept])
            ]
        elif effects := [e for e in effects if tensor_of(e) in kept]:
            width = maps.vector_widths(member.inner, effects)[-1]
            flat, copies = maps.in_vectors(member.inner, effects, width)
            threads.body.append(distributed(flat, threads.lane, [serial(copies)]))
    body = [At(threads.lane, kernel.thread % lanes, threads.body)]
    kernel.body = [At(row, index.minimum(wanted, row.extent - 1), body)]
    return kernel


class RowThreads:
    """The threads of one row."""

    def __init__(self, kernel: Kernel, lane: Expr) -> None:
        self.kernel, self.lane, self.lanes = kernel, lane, lane.extent.data
        self.body: list[Statement] = []

    def hold(self, values: Sequence[Expr]) -> Values:
        """Compute `values` now in every thread, and return reads of them."""
        tensors = [self.kernel.new_private("held", 1, value.dtype) for value in values]
        self.body.append(serial([write(t, 0, v) for t, v in zip(tensors, values, strict=True)]))
        return tuple(fetch(tensor, 0) for tensor in tensors)

    def reduce(self, reduction: Reduction) -> Values:
        """Reduce across the row's threads, and return the results, which every thread holds."""
        if not _is_shareable(reduction):
            return reduction.results()
        combine, totals = reduction.reducer.combine, self.hold(self._own_terms(reduction))
        for bit in range(min(self.lanes, WARP).bit_length() - 1):
            others = [node(Op.SHUFFLE, t.dtype, (t, integer(1 << bit))) for t in totals]
            totals = self.hold(combine(totals, others))
        if self.lanes <= WARP:
            return totals
        warps, is_first = self.lanes // WARP, logic.is_zero(self.lane % WARP)
        exchanges = [self.kernel.new_shared("warps", warps, total.dtype) for total in totals]
        pairs = zip(exchanges, totals, strict=True)
        self.body += [Do([write(b, self.lane // WARP, t, is_first) for b, t in pairs]), Barrier()]
        parts = [tuple(fetch(exchange, warp) for exchange in exchanges) for warp in range(warps)]
        return self.hold(functools.reduce(combine, parts))

    def _own_terms(self, reduction: Reduction) -> Values:
        axes = by_stride(reduction.axes, leading_offset(reduction))
        width = maps.vector_widths(axes, [reduction.where, *reduction.sources])[-1]
        step = variable("step", index.ceildiv(size_of(axes) // width - self.lane, self.lanes))
        element = variable("element", width)
        flat = (step * self.lanes + self.lane) * width + element
        own = reduction.at(positions(flat, axes), [step, element])
        if step.extent is ONE or width == 1:
            return own.results()
        vector = replace(own, axes=(element,)).results()
        return replace(own, axes=(step,), sources=vector, where=TRUE).results()
