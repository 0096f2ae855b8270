"""Reads. A vector comes from whole-vector loads and shuffles wherever its lanes have a pattern."""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.bounds import least
from opkiln.dsl.ir.expr import FALSE, TRUE, ZERO, Expr, Tensor, node
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import substitute
from opkiln.dsl.ir.values import select
from opkiln.schedules.cpu.emit import tir
from opkiln.schedules.cpu.emit.indices import by_lane
from opkiln.schedules.cpu.emit.scope import Scope
from opkiln.schedules.lowering.tir import Value

# Beyond this many loads for one vector, its elements are better fetched one by one.
_MOST_LOADS = 4
_BLOCK = 4  # the side of a transposed square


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
        return cls(
            scope.shared.lane,
            base,
            varying,
            by_lane(scope, varying),
            logic.all_of(uniform),
            valid,
            logic.all_of(masked),
        )

    def offsets(self) -> list[Expr]:
        """Of each lane. One that is not valid gets that of one that is."""
        usable = np.where(self.valid, np.arange(len(self.valid)), np.argmax(self.valid))
        return [self.base + substitute(self.varying, {self.lane: int(lane)}) for lane in usable]

    @property
    def is_regular(self) -> bool:
        """Whether each lane's offset is quick to compute by itself."""
        return self.pattern is not None or index.coefficient(self.varying, self.lane) is not None

    def mask(self, scope: Scope) -> Value:
        """All three kinds of condition, by lane."""
        unknown = scope.value(logic.all_of([self.uniform, self.masked]), len(self.valid))
        return (
            unknown
            if self.valid.all()
            else tirx.And(unknown, tir.numbers(self.valid.tolist(), "bool"))
        )


def load(scope: Scope, e: Expr) -> Value:
    """The fetch `e`."""
    tensor, (offset, guard), lanes = e.data, e.args, scope.lanes(e)
    if guard is FALSE:
        return tir.number(0, e.dtype, lanes)
    if lanes == 1:
        raw = _scalar(scope, tensor, offset, guard)
    else:
        raw = _vector(scope, e, Access.of(scope, offset, guard))
    return tirx.NE(raw, tir.number(0, "uint8", lanes)) if e.dtype == "bool" else raw


def _holds(tensor: Tensor, count: int) -> bool:
    return least(index.product(tensor.shape)) >= count


def _scalar(scope: Scope, tensor: Tensor, offset: Expr, guard: Expr) -> Value:
    if guard is TRUE or _holds(tensor, 1):
        return tirx.BufferLoad(
            scope.shared.buffers[tensor], [scope.value(select(guard, offset, 0))]
        )
    element = tirx.BufferLoad(scope.shared.buffers[tensor], [scope.value(offset)])
    return tirx.if_then_else(
        scope.value(guard), element, tir.number(0, tir.memory_type(tensor.dtype))
    )


def _vector(scope: Scope, e: Expr, access: Access) -> Value:
    lanes = len(access.valid)
    if not access.valid.any():
        return tir.number(0, tir.memory_type(e.dtype), lanes)
    if access.pattern is not None:
        used = access.pattern[access.valid]
        span = int(used.max() - used.min()) + 1
        is_plain = access.masked is TRUE and (access.uniform is TRUE or _holds(e.data, span))
        if span <= _MOST_LOADS * lanes and is_plain:
            return _shuffled(scope, e.data, access, span)
        if span <= _MOST_LOADS * lanes and len(set(used)) == len(used):
            return _shuffled_under_mask(scope, e.data, access, span)
    if (
        access.masked is TRUE
        and access.uniform is TRUE
        and (column := _transposed(scope, e, access)) is not None
    ):
        return column
    return _gathered(scope, e, access)


def _run(scope: Scope, tensor: Tensor, start: Expr, count: int) -> Value:
    """`count` elements that lie side by side."""
    key = (node(Op.FETCH, tensor.dtype, (start, TRUE), tensor), "run", count)
    if key not in scope.known:
        position = tir.ramp(scope.value(start), count)
        scope.known[key] = scope.bind(tirx.BufferLoad(scope.shared.buffers[tensor], [position]))
    return scope.known[key]


def _masked_run(scope: Scope, tensor: Tensor, start: Expr, mask: Value) -> Value:
    lanes = tir.lanes_of(mask)
    dtype, position = (
        tir.type_name(tir.memory_type(tensor.dtype), lanes),
        tir.ramp(scope.value(start), lanes),
    )
    mask = scope.bind(mask)
    run = tirx.op.masked_load(dtype, scope.shared.buffers[tensor], position, mask)
    # TVM leaves the other lanes poison, which would spoil even `false and lane == 0`.
    return scope.bind(tirx.Select(mask, run, tir.number(0, tir.memory_type(tensor.dtype), lanes)))


def _shuffled(scope: Scope, tensor: Tensor, access: Access, span: int) -> Value:
    """All that lies between two valid lanes is inside the tensor, so it can be loaded freely."""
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
    mask = scope.bind(access.mask(scope))
    if np.array_equal(access.pattern - access.pattern[0], np.arange(lanes)):
        return _masked_run(scope, tensor, access.base + int(access.pattern[0]), mask)
    readers = {
        int(access.pattern[lane]) - first: int(lane) for lane in np.flatnonzero(access.valid)
    }
    flags = [
        scope.bind(
            tirx.Select(mask, tir.number(-1, "int32", lanes), tir.number(0, "int32", lanes))
        ),
        tir.number(0, "int32", lanes),
    ]
    runs = []
    for origin in range(0, span, lanes):
        moved = tir.shuffle(flags, [readers.get(origin + i, lanes) for i in range(lanes)])
        runs.append(
            _masked_run(scope, tensor, access.base + first + origin, tirx.LT(moved, flags[1]))
        )
    return tir.shuffle(runs, np.where(access.valid, access.pattern - first, 0))


def _transposed(scope: Scope, e: Expr, access: Access) -> Value | None:
    """One column of four that the body needs, which are then all loaded as rows and turned."""
    lanes, (offset, guard) = len(access.valid), e.args
    if lanes % _BLOCK or not access.is_regular:
        return None

    def is_needed(shift: int) -> bool:
        return node(Op.FETCH, e.dtype, (offset + shift, guard), e.data) in scope.neighbours

    behind = 0
    while is_needed(-behind - 1):
        behind += 1
    column = behind % _BLOCK
    if not all(is_needed(i - column) for i in range(_BLOCK)):
        return None
    key = (node(Op.FETCH, e.dtype, (offset - column, guard), e.data), "columns")
    if key not in scope.known:
        quarters = [_run(scope, e.data, start - column, _BLOCK) for start in access.offsets()]
        rows = [scope.bind(tir.shuffle(quarters[i::_BLOCK], range(lanes))) for i in range(_BLOCK)]
        scope.known[key] = _turn(scope, rows)
    return scope.known[key][column]


def _turn(scope: Scope, rows: list[Value]) -> list[Value]:
    """Transposes each square of four, with shuffles that never cross one."""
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
    if guard is TRUE or _holds(tensor, 1):
        return elements
    has_any = scope.value(logic.below(0, index.product(tensor.shape)))
    return tirx.if_then_else(has_any, elements, tir.number(0, tir.memory_type(e.dtype), lanes))


def _each_lane(scope: Scope, e: Expr) -> list[Value]:
    if (e, "lanes") not in scope.known:
        vector = scope.bind(scope.value(e))
        picks = (tir.shuffle([vector], [lane]) for lane in range(scope.lanes(e)))
        scope.known[e, "lanes"] = [scope.bind(tir.convert(pick, "int64")) for pick in picks]
    return scope.known[e, "lanes"]
