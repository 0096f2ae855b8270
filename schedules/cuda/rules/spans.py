"""The rule for short windows and rows along memory, which a warp would read in scraps of sectors.

A block takes a run of outputs whose inputs are one span of a tensor. It copies the span to shared
memory in whole vectors, and its threads read from there.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, Tensor, find, tokens, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import substitute_all, transform
from opkiln.schedules.analysis.costs import elements, size_in_bytes
from opkiln.schedules.analysis.matching import Decision, Declined
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import stride
from opkiln.schedules.cuda.kernels import At, Barrier, Do, Kernel, Statement, When, address, invoke
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.staging.pipeline import COMMIT, wait
from opkiln.schedules.cuda.rules.threads import (
    distributed,
    positions,
    real_axes,
    serial,
    size_of,
    writes_of,
)
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.gpu import VECTOR_BYTES, WARP
from opkiln.schedules.lowering.memory import fetch, write

# These figures are rough estimates.
_THREADS = 256
_USUAL_BYTES, _MOST_BYTES = 16 << 10, 40 << 10  # of a block's spans
_LEAST_BYTES = 1 << 10  # of a tensor; a smaller one is not worth a barrier
_MOST_TERMS = 64
_SECTOR = 8  # outputs
_MOST_POINTS = 16 << 10  # of a block
_BULK = 4  # times the staged elements that another tensor may have


@dataclass(frozen=True)
class SpanConfig:
    staged: bool


@dataclass(frozen=True)
class Share:
    """What one block takes."""

    effects: Sequence[Expr]  # over `block`, `own` and `inner`
    block: Expr
    own: Expr  # a block's share of the outer axes, taken as one
    inner: Sequence[Expr]
    is_real: Expr
    spans: dict[Tensor, tuple[Expr, int]]  # each one's first element, and its length


@dataclass(frozen=True)
class Match:
    share: Share
    decision: Decision[SpanConfig]


def match(context: Context, stage: Stage) -> Match | Declined:
    axes, effects = real_axes(stage), writes_of(Store.of(stage))
    taps = [axis for e in find(Op.REDUCE, *effects) for axis in Reduction.of(e).axes]
    lengths = [volume(Reduction.of(e).axes) for e in find(Op.REDUCE, *effects)]
    is_fixed = all(axis.extent.op is Op.CONST for axis in axes[1:]) and all(
        not axis.extent.reads for axis in taps
    )
    if not axes or not is_fixed or max(lengths, default=0) > _MOST_TERMS:
        return Declined("its reductions are not short, or its inner sizes not fixed")
    if not (tensors := _read_in_scraps(effects, axes[-1], taps)):
        return Declined("a warp reads whole sectors")
    for cut in range(len(axes), 0, -1):
        outer, inner = axes[:cut], axes[cut:]
        step, best = _SECTOR // math.gcd(_SECTOR, volume(inner)), None
        for share in (n for n in (1 << bit for bit in range(13)) if n < 2 * volume(outer)):
            found = _taking(effects, outer, inner, taps, share, tensors)
            size = sum(n * itemsize(t.dtype) for t, (_, n) in found.spans.items()) if found else 0
            if not found or size > (_USUAL_BYTES if best and share > step else _MOST_BYTES):
                break
            best = found if _is_dense(found, volume(outer)) else best
        if best:
            usual = SpanConfig(context.may_add("spans") and _pays(context, best, effects))
            decision = Decision("spans", usual, {"staged": (False, True)})
            if not context.preview(decision).staged:
                return Declined("the config says so", decision)
            return Match(best, decision)
    return Declined("no run of its outputs reads one short span")


def _pays(context: Context, found: Share, effects: Sequence[Expr]) -> bool:
    """Return whether the spans are the bulk of what is read, and leave blocks enough."""
    staged = sum(map(elements, found.spans))
    is_bulk = all(_BULK * staged >= elements(e.data) for e in find(Op.FETCH, *effects))
    fills_gpu = volume([found.block]) >= context.gpu.multiprocessors
    return is_bulk and (fills_gpu or volume([found.own, *found.inner]) <= _MOST_POINTS)


def apply(context: Context, choices: Choices, stage: Stage, matched: Match) -> list[Kernel]:
    matched.decision.take(choices)
    found = matched.share
    point = variable("point", size_of([found.own, *found.inner]))
    kernel = Kernel(found.block, variable("thread", _THREADS))
    starts, copies = dict[Tensor, Expr](), dict[Tensor, Tensor]()
    for tensor, (first, length) in found.spans.items():
        width = VECTOR_BYTES // itemsize(tensor.dtype)
        cell = variable("cell", (length + 2 * width - 2) // width)
        starts[tensor] = first // width * width
        copies[tensor] = kernel.new_shared("span", cell.extent.data * width, tensor.dtype)
        place, end = starts[tensor] + cell * width, first + length
        filling = _copy(tensor, place, copies[tensor], cell * width, width)
        kernel.body.append(
            distributed(cell, kernel.thread, [When(logic.below(place, end), filling)])
        )

    def staged(e: Expr) -> Expr | None:
        if e.op is not Op.FETCH or e.data not in copies:
            return None
        return fetch(copies[e.data], e.args[0] - starts[e.data], e.args[1])

    body: list[Statement] = [When(found.is_real, [serial(transform(found.effects, staged))])]
    for axis, position in reversed(positions(point, [found.own, *found.inner]).items()):
        body = [At(axis, position, body)]
    kernel.body += [COMMIT, wait(0), Barrier(), distributed(point, kernel.thread, body)]
    return [kernel]


def _copy(tensor: Tensor, source: Expr, copy: Tensor, place: Expr, width: int) -> list[Statement]:
    """Copy a vector, or those of its elements that lie in the tensor."""
    size = index.product(tensor.shape)
    is_whole = logic.all_of([logic.not_negative(source), logic.below(source + width - 1, size)])
    vector = invoke("opkiln_copy_async<16>", address(copy, place), address(tensor, source), ONE)
    singles = [
        write(copy, place + i, fetch(tensor, source + i, is_inside), is_inside)
        for i in range(width if size % width is not ZERO else 0)
        for is_inside in [logic.within(source + i, size)]
    ]
    return [When(is_whole, [Do([vector])]), When(logic.negate(is_whole), [Do(singles)])]


def _read_in_scraps(effects: Sequence[Expr], last: Expr, taps: Sequence[Expr]) -> list[Tensor]:
    """Return the large tensors of which neighbouring threads read no plain run, or shifted ones."""
    reads: dict[Tensor, list[Expr]] = {}
    for e in find(Op.FETCH, *effects):
        reads.setdefault(e.data, []).append(e.args[0])
    return [
        tensor
        for tensor, offsets in reads.items()
        if size_in_bytes(tensor) >= _LEAST_BYTES
        and not any(offset.reads for offset in offsets)
        and (
            any(
                stride(offset, k) == 1 and k.extent % _SECTOR is not ZERO
                for offset in offsets
                for k in taps
            )
            or any(
                (a - b).op is Op.CONST and (a - b).data % _SECTOR
                for a in offsets
                for b in offsets[:1]
            )
        )
    ]


def _taking(
    effects: Sequence[Expr],
    outer: Sequence[Expr],
    inner: Sequence[Expr],
    taps: Sequence[Expr],
    share: int,
    tensors: Sequence[Tensor],
) -> Share | None:
    """Return that of blocks of `share` points of `outer`, if their spans have one length."""
    block, own = variable("block", index.ceildiv(size_of(outer), share)), variable("own", share)
    flat, spans = block * share + own, dict[Tensor, tuple[Expr, int]]()
    effects = substitute_all(effects, positions(flat, outer))
    varying = tokens([own, *inner, *taps])
    for tensor in tensors:
        offsets = [e.args[0] for e in find(Op.FETCH, *effects) if e.data is tensor]
        ends = [index.extreme(e, varying, upper=up) for e in offsets for up in (False, True)]
        known = [end for end in ends if end is not None]
        if (
            not known
            or len(known) < len(ends)
            or any((e - known[0]).op is not Op.CONST for e in known)
        ):
            return None
        distances = [(end - known[0]).data for end in known]
        spans[tensor] = known[0] + min(distances), max(distances) - min(distances) + 1
    return Share(effects, block, own, inner, logic.below(flat, size_of(outer)), spans)


def _is_dense(found: Share, count: int) -> bool:
    """Return whether all blocks together copy little more than each tensor, and have work to do."""
    blocks, points = count / found.own.extent.data, volume([found.own, *found.inner])
    is_lean = all(blocks * n <= 1.6 * elements(t) for t, (_, n) in found.spans.items())
    return is_lean and points >= WARP
