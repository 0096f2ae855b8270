"""Index arithmetic. A scalar is an int64; a vector has 32-bit lanes where its values allow."""

import functools
from typing import Any

import numpy as np
from tvm import tirx

from opkiln.dsl.ir import index
from opkiln.dsl.ir.bounds import bounds, least
from opkiln.dsl.ir.expr import INDEX, ZERO, Expr, find, from_terms, node, terms
from opkiln.dsl.ir.numeric import evaluate, is_evaluable
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.values import cast
from opkiln.schedules.cpu.emit import tir
from opkiln.schedules.cpu.emit.scope import Scope
from opkiln.schedules.lowering.arithmetic import within_reach
from opkiln.schedules.lowering.tir import Value

_NARROW = 2**29  # leaves room in 32 bits to add two such values and compare them


def by_lane(scope: Scope, e: Expr) -> np.ndarray | None:
    """Return the value of `e` in each lane, if that is known now."""
    lane = scope.shared.lane
    if lane is None or not e.free <= {lane.data} or e.reads:
        return None
    return _evaluated(e, lane)


@functools.lru_cache(256)
def _evaluated(e: Expr, lane: Expr) -> np.ndarray | None:
    if find(Op.DIM, e) or not is_evaluable(e):
        return None
    positions = np.arange(lane.extent.data)
    return np.broadcast_to(evaluate(e, {lane.data: positions}), positions.shape)


def _is_narrow(e: Expr) -> bool:
    """Return whether `e` and every step towards it fit 32 bits, with room to spare."""
    parts = [e, *(atom * c for atom, c in terms(e)[0].items()), *e.args]
    sizes = [abs(limit) for part in parts if part.dtype == INDEX for limit in bounds(part)]
    return max([*sizes, *map(abs, terms(e)[0].values())]) <= _NARROW


def index_value(scope: Scope, e: Expr) -> Value:
    lanes = scope.lanes(e)
    dtype = "int32" if lanes > 1 and _is_narrow(e) else "int64"
    if lanes > 1 and (known := by_lane(scope, e)) is not None:
        return tir.numbers(known.tolist(), dtype)
    if e.op is Op.DIM:
        return scope.shared.dimensions[e.data]
    if e.op is Op.CAST:
        return tir.convert(scope.value(within_reach(e.args[0])), dtype)
    if e.op is Op.SUM:
        return _sum(scope, e, dtype, lanes)
    args = [tir.convert(scope.value(arg, lanes), dtype) for arg in e.args if arg.dtype == INDEX]
    if e.op is Op.SELECT:
        return tirx.Select(scope.value(e.args[0]), *args)
    if e.op in (Op.FLOORDIV, Op.FLOORMOD):
        return _division(scope, e, args, dtype, lanes)
    return functools.reduce({Op.PRODUCT: tirx.Mul, Op.MIN: tirx.Min, Op.MAX: tirx.Max}[e.op], args)


def _sum(scope: Scope, e: Expr, dtype: str, lanes: int) -> Value:
    """Emit a sum with its loop-invariant terms first, so that their sum can be hoisted."""
    coefficients, constant = terms(e)
    if lanes > 1:
        late, early = index.separate(e, scope.shared.vectors)
    elif constant:
        late, early = index.integer(constant), e - constant
    else:
        late = from_terms({a: c for a, c in coefficients.items() if scope.home(a) is scope}, 0)
        early = e - late
    if ZERO not in (late, early):
        return tirx.Add(*(tir.convert(scope.value(part, lanes), dtype) for part in (early, late)))
    scaled = [
        tirx.Mul(tir.convert(scope.value(atom, lanes), dtype), tir.number(c, dtype, lanes))
        for atom, c in coefficients.items()
    ]
    return functools.reduce(tirx.Add, scaled)


def _division(scope: Scope, e: Expr, args: list[Any], dtype: str, lanes: int) -> Value:
    dividend, divisor = e.args
    if divisor.op is Op.CONST and divisor.data & (divisor.data - 1) == 0:
        return tirx.RShift(args[0], tir.number(divisor.data.bit_length() - 1, dtype, lanes))
    if least(dividend) >= 0 and divisor.op is Op.CONST:
        unsigned = [tir.convert(arg, f"u{dtype}") for arg in args]
        return tir.convert(tirx.Div(*unsigned), dtype)
    if min(least(dividend), least(divisor)) >= 0:
        safe = tirx.Max(args[1], tir.number(1, dtype, lanes))
        result = (tirx.Div if e.op is Op.FLOORDIV else tirx.Mod)(args[0], safe)
        return tirx.Select(tirx.EQ(args[1], safe), result, tir.number(0, dtype, lanes))
    # Raw casts: folded, they would undo the limit that `within_reach` puts on an index.
    wide = [node(Op.CAST, "int64", (arg,)) for arg in e.args]
    return tir.convert(scope.value(node(e.op, "int64", tuple(wide))), dtype)


def index_test(scope: Scope, e: Expr) -> Value:
    """Emit `GE0` or `EQ0`. The part that all lanes share is moved across, and kept to 32 bits."""
    lanes = scope.lanes(e)
    compare = tirx.GE if e.op is Op.GE0 else tirx.EQ
    if lanes == 1:
        return compare(scope.value(e.args[0]), tir.number(0))
    if (known := by_lane(scope, e)) is not None:
        return tir.numbers(known.tolist(), "bool")
    margin = e.args[0]
    for atom, c in terms(margin)[0].items():
        is_int32 = atom.op is Op.CAST and atom.args[0].dtype == "int32"
        if is_int32 and abs(c) == 1 and _is_narrow(other := atom - margin * c):
            sides = [scope.value(atom.args[0], lanes), scope.value(cast(other, "int32"), lanes)]
            return compare(*sides[::c])
    varying, shared = index.separate(margin, scope.shared.vectors)
    if _is_narrow(varying):
        limit = index.maximum(index.minimum(-shared, 2 * _NARROW), -2 * _NARROW)
        return compare(
            tir.convert(scope.value(varying), "int32"), scope.value(cast(limit, "int32"), lanes)
        )
    return compare(tir.convert(scope.value(margin), "int64"), tir.number(0, "int64", lanes))
