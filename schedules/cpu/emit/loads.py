"""Reads. A vector comes from whole-vector loads and shuffles wherever its lanes have a pattern."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.bounds import least
from opkiln.dsl.ir.expr import FALSE, TRUE, ZERO, Expr, Tensor, find, terms
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import replace, substitute
from opkiln.dsl.ir.values import select
from opkiln.schedules.cpu.emit import tir
from opkiln.schedules.cpu.emit.indices import by_lane
from opkiln.schedules.cpu.emit.scope import SLACK, Scope
from opkiln.schedules.interface.program import ALIGNMENT
from opkiln.schedules.lowering.memory import fetch
from opkiln.schedules.lowering.tir import Value

# Beyond this many loads for one vector, fetching each element is estimated to be faster.
_MOST_LOADS = 4
_BLOCK = 4  # the side of a transposed square
_READ, _DATA, _NEAREST_CACHE, _SECOND_CACHE = 0, 1, 3, 2  # the arguments of llvm.prefetch


@dataclass(frozen=True)
class Access:
    """Lane i is at `base + varying(i)`. It counts if `uniform`, `valid[i]` and `masked(i)`."""

    lane: Expr
    base: Expr
    varying: Expr
    pattern: np.ndarray | None  # `varying` in each lane, if that is known now
    uniform: Expr
    valid: np.ndarray
    masked: Expr

    @classmethod
    def of(cls, scope: Scope, offset: Expr, guard: Expr) -> "Access":
        assert scope.shared.lane is not None
        varying, base = index.separate(offset, scope.shared.vectors)
        uniform, masked, valid = [], [], np.ones(scope.shared.lane.extent.data, bool)
        for condition in logic.conjuncts(guard):
            if scope.lanes(condition) == 1:
                uniform.append(condition)
            elif (known := by_lane(scope, condition)) is None:
                masked.append(condition)
            else:
                valid = valid & known
        lane, pattern = scope.shared.lane, by_lane(scope, varying)
        return cls(lane, base, varying, pattern, logic.all_of(uniform), valid, logic.all_of(masked))

    def in_each_lane(self, e: Expr) -> list[Expr]:
        """Return `e` in each lane. An invalid lane gets that of a valid one."""
        usable = np.where(self.valid, np.arange(len(self.valid)), np.argmax(self.valid))
        return [substitute(e, {self.lane: int(lane)}) for lane in usable]

    def offsets(self) -> list[Expr]:
        return [self.base + own for own in self.in_each_lane(self.varying)]

    @property
    def is_regular(self) -> bool:
        """Return whether each lane's offset is quick to compute by itself."""
        return self.pattern is not None or index.coefficient(self.varying, self.lane) is not None

    def mask(self, scope: Scope) -> Value:
        """Return the vector mask that combines all three kinds of condition."""
        unknown = scope.value(logic.all_of([self.uniform, self.masked]), len(self.valid))
        if self.valid.all():
            return unknown
        return tirx.And(unknown, tir.numbers(self.valid.tolist(), "bool"))


def load(scope: Scope, e: Expr) -> Value:
    """Emit the fetch `e`."""
    tensor, (offset, guard), lanes = e.data, e.args, scope.lanes(e)
    if guard is FALSE:
        return tir.number(0, e.dtype, lanes)
    if lanes == 1:
        raw = _scalar(scope, tensor, offset, guard)
    else:
        raw = _vector(scope, e, Access.of(scope, offset, guard))
    return tirx.NE(raw, tir.number(0, "uint8", lanes)) if e.dtype == "bool" else raw


def prefetch(scope: Scope, fetches: Sequence[Expr]) -> None:
    """Prefetch once for each cache line that `fetches` start in. A stray address cannot fault."""
    places = {(e.data, e.args[0]) for e in fetches}
    for e in sorted(fetches, key=lambda e: (terms(e.args[0])[1], e.serial)):
        for hint in scope.shared.prefetches:
            _, offset = index.separate(e.args[0], scope.shared.vectors)
            # A sum may have been moved out of a loop that its hint follows.
            if hint.beside is not e.data or scope.lanes(e) == 1 or not scope.has_bound(hint.ahead):
                continue
            if any((e.data, e.args[0] + stride) in places for stride in hint.strides):
                continue
            constant = terms(offset)[1]
            row, line = (hint, offset - constant), ALIGNMENT // itemsize(hint.tensor.dtype)
            if hint.every and constant % hint.every:
                continue
            asked = scope.prefetched.setdefault(row, [])
            if not any(0 <= constant - earlier < line for earlier in asked):
                asked.append(constant)
                progress = offset // hint.every * hint.pace if hint.every else offset
                ahead = scope.value(progress + hint.ahead)
                element = tirx.BufferLoad(scope.shared.buffers[hint.tensor], [ahead])
                cache = _NEAREST_CACHE if hint.into_l1 else _SECOND_CACHE
                options = (tir.number(option, "int32") for option in (_READ, cache, _DATA))
                call = tirx.call_llvm_intrin(
                    "void", "llvm.prefetch", tirx.address_of(element), *options
                )
                scope.statements.append(tirx.Evaluate(call))


def _holds(scope: Scope, tensor: Tensor, count: int) -> bool:
    """Return whether the first `count` elements may be read, whatever the run-time sizes."""
    if tensor in scope.shared.has_slack and count * itemsize(tensor.dtype) <= SLACK:
        return True
    least_sizes = {dimension: dimension + 1 for dimension in scope.shared.positive}
    return least(replace([index.product(tensor.shape)], least_sizes)[0]) >= count


def _scalar(scope: Scope, tensor: Tensor, offset: Expr, guard: Expr) -> Value:
    buffer = scope.shared.buffers[tensor]
    if guard is TRUE or _holds(scope, tensor, 1):
        return tirx.BufferLoad(buffer, [scope.value(select(guard, offset, 0))])
    element = tirx.BufferLoad(buffer, [scope.value(offset)])
    zero = tir.number(0, tir.memory_type(tensor.dtype))
    return tirx.if_then_else(scope.value(guard), element, zero)


def _vector(scope: Scope, e: Expr, access: Access) -> Value:
    lanes = len(access.valid)
    if not access.valid.any():
        return tir.number(0, tir.memory_type(e.dtype), lanes)
    if access.pattern is not None:
        used = access.pattern[access.valid]
        span = int(used.max() - used.min()) + 1
        is_plain = access.masked is TRUE and (access.uniform is TRUE or _holds(scope, e.data, span))
        if span <= _MOST_LOADS * lanes and is_plain:
            return _shuffled(scope, e.data, access, span)
        if span <= _MOST_LOADS * lanes:
            return _shuffled_under_mask(scope, e.data, access, span)
    column = _transposed(scope, e, access)
    return _gathered(scope, e, access) if column is None else column


def _run(scope: Scope, tensor: Tensor, start: Expr, count: int) -> Value:
    """Load `count` contiguous elements."""
    key = (fetch(tensor, start), "run", count)
    if key not in scope.known:
        position = tir.ramp(scope.value(start), count)
        scope.known[key] = scope.bind(tirx.BufferLoad(scope.shared.buffers[tensor], [position]))
    return scope.known[key]


def _masked_run(scope: Scope, tensor: Tensor, start: Expr, mask: Value) -> Value:
    lanes = tir.lanes_of(mask)
    dtype = tir.type_name(tir.memory_type(tensor.dtype), lanes)
    position = tir.ramp(scope.value(start), lanes)
    mask = scope.bind(mask)
    run = tirx.op.masked_load(dtype, scope.shared.buffers[tensor], position, mask)
    # TVM leaves the other lanes poison, which would spoil even `false and lane == 0`.
    return scope.bind(tirx.Select(mask, run, tir.number(0, tir.memory_type(tensor.dtype), lanes)))


def _shuffled(scope: Scope, tensor: Tensor, access: Access, span: int) -> Value:
    """Load whole vectors and shuffle them. All that lies between two valid lanes is in bounds."""
    assert access.pattern is not None
    lanes, first = len(access.valid), int(access.pattern[access.valid].min())
    start = select(access.uniform, access.base + first, 0)
    wanted = np.where(access.valid, access.pattern - first, 0)
    if span == 1:
        return tir.spread(_run(scope, tensor, start, 1), lanes)
    if span >= lanes:
        origins = [min(origin, span - lanes) for origin in range(0, span, lanes)]
        runs = [_run(scope, tensor, start + origin, lanes) for origin in origins]
        if span == lanes and np.array_equal(wanted, np.arange(lanes)):
            return runs[0]
        return tir.shuffle(runs, [i // lanes * lanes + i - origins[i // lanes] for i in wanted])
    lead = int(np.argmax(access.valid))
    if not np.array_equal(wanted[access.valid], np.flatnonzero(access.valid) - lead):
        lead = 0  # else the elements can be loaded straight into their lanes
    if tensor in scope.shared.has_slack:
        run = _run(scope, tensor, start - lead, lanes)
    else:
        mask = tir.numbers([lead <= i < lead + span for i in range(lanes)], "bool")
        run = _masked_run(scope, tensor, start - lead, mask)
    is_in_place = np.array_equal(wanted[access.valid] + lead, np.flatnonzero(access.valid))
    return run if is_in_place else tir.shuffle([run], wanted + lead)


def _shuffled_under_mask(scope: Scope, tensor: Tensor, access: Access, span: int) -> Value:
    assert access.pattern is not None
    lanes, first = len(access.valid), int(access.pattern[access.valid].min())
    # Lanes that are masked off are harmless, but very slow on a page that is not mapped.
    mask, base = scope.bind(access.mask(scope)), select(access.uniform, access.base, 0)
    if np.array_equal(access.pattern - access.pattern[0], np.arange(lanes)):
        return _masked_run(scope, tensor, base + int(access.pattern[0]), mask)
    readers: dict[int, list[int]] = defaultdict(list)  # the lanes that want each element
    for lane in np.flatnonzero(access.valid):
        readers[int(access.pattern[lane]) - first].append(int(lane))
    ones, zeros = (tir.number(n, "int32", lanes) for n in (-1, 0))
    flags = [scope.bind(tirx.Select(mask, ones, zeros)), zeros]
    runs = []
    for origin in range(0, span, lanes):
        turns = itertools.zip_longest(
            *(readers[origin + i] or [lanes] for i in range(lanes)), fillvalue=lanes
        )
        moved = functools.reduce(tirx.BitwiseOr, [tir.shuffle(flags, picks) for picks in turns])
        runs.append(_masked_run(scope, tensor, base + first + origin, tirx.LT(moved, zeros)))
    return tir.shuffle(runs, np.where(access.valid, access.pattern - first, 0))


def _transposed(scope: Scope, e: Expr, access: Access) -> Value | None:
    """Load a column by transposing rows, if the body needs four neighbouring columns."""
    lanes, (offset, guard) = len(access.valid), e.args
    unknown = logic.all_of([access.uniform, access.masked])
    if lanes % _BLOCK or not access.is_regular or unknown.reads or find(Op.SYMBOL, unknown):
        return None
    if unknown is not TRUE and not _holds(scope, e.data, _BLOCK):  # for the lanes that are off
        return None

    def is_needed(shift: int) -> bool:
        return fetch(e.data, offset + shift, guard) in scope.neighbours

    behind = 0
    while is_needed(-behind - 1):
        behind += 1
    column = behind % _BLOCK
    if not all(is_needed(i - column) for i in range(_BLOCK)):
        return None
    key = (fetch(e.data, offset - column, guard), "columns")
    if key not in scope.known:
        starts = zip(access.in_each_lane(unknown), access.offsets(), strict=True)
        quarters = [_run(scope, e.data, select(ok, at - column, 0), _BLOCK) for ok, at in starts]
        rows = [scope.bind(tir.shuffle(quarters[i::_BLOCK], range(lanes))) for i in range(_BLOCK)]
        scope.known[key] = _transpose_squares(scope, rows)
    return scope.known[key][column]


def _transpose_squares(scope: Scope, rows: list[Value]) -> list[Value]:
    """Transpose each square of four, with shuffles that never cross one."""
    lanes = tir.lanes_of(rows[0])

    def mix(a: Value, b: Value, picks: tuple[int, ...]) -> Value:
        chosen = [
            start + pick % 4 + pick // 4 * lanes for start in range(0, lanes, 4) for pick in picks
        ]
        return scope.bind(tir.shuffle([a, b], chosen))

    low, high = (
        [mix(a, b, picks) for a, b in (rows[:2], rows[2:])]
        for picks in ((0, 4, 1, 5), (2, 6, 3, 7))
    )
    return [mix(a, b, picks) for a, b in (low, high) for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _gathered(scope: Scope, e: Expr, access: Access) -> Value:
    tensor, (offset, guard), lanes = e.data, e.args, len(access.valid)
    if access.masked is TRUE and access.is_regular:
        each = [scope.bind(_scalar(scope, tensor, at, access.uniform)) for at in access.offsets()]
        return tir.shuffle(each, range(lanes))
    if guard is TRUE:
        # The lanes' own parts are taken out once, for all the reads that differ only in their base.
        base, buffer = scope.value(access.base), scope.shared.buffers[tensor]
        own = _each_lane(scope.home(access.varying), access.varying)
        each = [scope.bind(tirx.BufferLoad(buffer, [tirx.Add(base, part)])) for part in own]
        return tir.shuffle(each, range(lanes))
    positions = scope.value(select(guard, offset, ZERO), lanes)
    elements = tirx.BufferLoad(scope.shared.buffers[tensor], [positions])
    if _holds(scope, tensor, 1):
        return elements
    has_any = scope.value(logic.below(0, index.product(tensor.shape)))
    return tirx.if_then_else(has_any, elements, tir.number(0, tir.memory_type(e.dtype), lanes))


def _each_lane(scope: Scope, e: Expr) -> list[Value]:
    if (e, "lanes") not in scope.known:
        vector = scope.bind(scope.value(e))
        picks = (tir.shuffle([vector], [lane]) for lane in range(scope.lanes(e)))
        scope.known[e, "lanes"] = [scope.bind(tir.convert(pick, "int64")) for pick in picks]
    return scope.known[e, "lanes"]
