"""The rule for long reductions: the threads of a warp or a block share each row.

Stages that go on to use a row's totals, as in softmax and layer norm, join the same kernel, and
the totals stay in registers.
"""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ZERO, Expr, Tensor, find, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import Assume, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import substitute_all, transform
from opkiln.schedules.analysis.costs import outer_reductions
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import leading_offset, stride
from opkiln.schedules.cuda.kernels import At, Do, Kernel, tensor_of
from opkiln.schedules.cuda.rules import maps
from opkiln.schedules.cuda.rules.lanes import LEAST_TERMS, Lanes, shareable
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
from opkiln.schedules.interface.gpu import WARP, Gpu
from opkiln.schedules.lowering.memory import write

# These figures are rough estimates.
_TERMS_PER_THREAD, _MOST_TERMS_PER_THREAD = 8, 32
THREADS = 256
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


@dataclass(frozen=True)
class Layout:
    """How a block's threads are dealt out."""

    lanes: int  # that share a row
    rows: int  # sets of such lanes
    vector: int = 1  # neighbouring rows of each set
    is_across: bool = False  # neighbouring threads have neighbouring rows


def lie_across(stage: Stage, reduction: Reduction) -> bool:
    """Return whether neighbouring outputs read elements that are nearer than one's own terms."""
    axes, offset = real_axes(stage), leading_offset(reduction)
    along = min(stride(offset, k) or _FAR_STRIDE for k in reduction.axes)
    return (
        bool(axes) and volume(axes[-1:]) >= WARP // 4 and stride(offset, axes[-1]) <= max(along, 2)
    )


def lanes_for(stage: Stage) -> int | Declined:
    """Return how many threads should share each output, or why only one should."""
    if not (reductions := shareable(stage.values)):
        return Declined(f"it has no reduction of {LEAST_TERMS} or more terms that may be reordered")
    longest = max(reductions, key=lambda r: volume(r.axes, Assume.SHARED))
    if lie_across(stage, longest):
        return Declined("neighbouring outputs read neighbouring elements")
    return power_of_two(
        volume(longest.axes, Assume.SHARED) // _TERMS_PER_THREAD, _LANES[1], THREADS
    )


def match(gpu: Gpu, first: Stage, following: Iterable[Stage]) -> Match | Declined:
    """Match `first`, and as many of the `following` stages as can work on its rows."""
    if isinstance(lanes := lanes_for(first), Declined):
        return lanes
    # Where there are rows enough, a thread with more terms spends less on the exchanges.
    terms = max(volume(r.axes, Assume.SHARED) for r in shareable(first.values))
    for _ in range((_MOST_TERMS_PER_THREAD // _TERMS_PER_THREAD).bit_length() - 1):
        is_light = terms <= lanes // 2 * _MOST_TERMS_PER_THREAD
        if lanes > WARP and is_light and volume(first.axes) * lanes >= 8 * gpu.busy_threads:
            lanes //= 2
    return Match(members_from(first, following, is_across=False), lanes)


def members_from(first: Stage, following: Iterable[Stage], *, is_across: bool) -> list[Member]:
    members = [Member(first, Store.of(first), ())]
    for stage in following:
        if (member := _joined(members, stage, is_across)) is None:
            break
        members.append(member)
    return members


def _joined(members: Sequence[Member], stage: Stage, is_across: bool) -> Member | None:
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
    elif len(own) != len(rows) or is_across or isinstance(lanes_for(stage), Declined):
        return None
    if len(renamed) != len(rows) or any(
        mine not in own or mine.extent is not theirs.extent for mine, theirs in renamed.items()
    ):
        return None
    store, inner = store.at(renamed), tuple(axis for axis in own if axis not in renamed)
    reads = [e for e in find(Op.LOAD, *store.values) if e.data in owners]
    is_on_row = all(e.args == owners[e.data].store.indices for e in reads)
    last = renamed.get(own[-1]) if own else None
    is_coalesced = not inner or (
        last is (rows[-1] if is_across else None) and not shareable(store.values)
    )
    return Member(stage, store, inner) if is_on_row and is_coalesced else None


def apply(choices: Choices, found: Match, kept: Set[Tensor]) -> Kernel:
    lanes = choices.pick("rows", RowConfig(found.lanes), lanes=_LANES).lanes
    return kernel_for(found.members, Layout(lanes, THREADS // lanes if lanes <= WARP else 1), kept)


def kernel_for(members: Sequence[Member], layout: Layout, kept: Set[Tensor]) -> Kernel:
    """Return the kernel for a group of rows. Only the tensors in `kept` are written to memory."""
    axes = real_axes(members[0].stage)
    row, lane = variable("row", size_of(axes) // layout.vector), variable("lane", layout.lanes)
    kernel = Kernel.of(index.ceildiv(row.extent, layout.rows), layout.lanes * layout.rows)
    own, place = kernel.thread // layout.lanes, kernel.thread % layout.lanes
    if layout.is_across:
        own, place = kernel.thread % layout.rows, kernel.thread // layout.rows
    wanted = kernel.block * layout.rows + own
    # Threads past the last row repeat it and write nothing, as a shuffle needs its whole warp.
    is_real = logic.below(wanted, row.extent)
    lanes = Lanes(kernel, lane, layout.rows if layout.is_across else 1)
    points = [positions(row * layout.vector + n, axes) for n in range(layout.vector)]
    held = [dict[Tensor, Expr]() for _ in points]
    for member in members:
        store = member.store.only_where(is_real)
        copies = [_writes_at(store, *each) for each in zip(points, held, strict=True)]
        effects = [e for copy in copies for e in copy]
        if not member.inner:
            values = iter(lanes.hold(lanes.share([e.args[2] for e in effects])))
            is_first, writes = logic.all_of([is_real, logic.is_zero(lane)]), list[Expr]()
            for copy, known in zip(copies, held, strict=True):
                for e in copy:
                    known[tensor_of(e)] = value = next(values)
                    writes.append(write(tensor_of(e), e.args[0], value, is_first))
            lanes.body.append(Do([e for e in writes if tensor_of(e) in kept]))
        elif effects := [e for e in effects if tensor_of(e) in kept]:
            width = maps.vector_widths(member.inner, effects, only_dense=True)[-1]
            flat, effects = maps.in_vectors(member.inner, effects, width)
            lanes.body.append(distributed(flat, lane, [serial(effects)]))
    kernel.body = [At(row, index.minimum(wanted, row.extent - 1), [At(lane, place, lanes.body)])]
    return kernel


def _writes_at(store: Store, point: dict[Expr, Expr], held: dict[Tensor, Expr]) -> list[Expr]:
    values = transform(store.values, lambda e: held.get(e.data) if e.op is Op.LOAD else None)
    return substitute_all(writes_of(store.with_values(values)), point)
