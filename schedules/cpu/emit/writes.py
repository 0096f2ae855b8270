"""Writes. Nothing outside the valid lanes is ever touched, as another thread may own it."""

import functools
from typing import Any

import numpy as np
from tvm import tirx

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import FALSE, TRUE, Expr
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.cpu.emit import nontemporal, tir
from opkiln.schedules.cpu.emit.loads import Access
from opkiln.schedules.cpu.emit.scope import Scope
from opkiln.schedules.lowering.tir import Value

# With narrower vectors, x86 stores under a mask are slower than a few short stores.
_FAST_MASK_BYTES = 64


def write(scope: Scope, e: Expr) -> None:
    offset, guard, *values = e.args
    if guard is FALSE:
        return
    lanes = scope.lanes(e)
    data = [
        scope.bind(tir.convert(scope.value(value, lanes), tir.memory_type(value.dtype)))
        for value in values
    ]
    pairs = zip((scope.shared.buffers[tensor] for tensor in e.data), data, strict=True)
    if lanes == 1:
        stores = [tirx.BufferStore(buffer, value, [scope.value(offset)]) for buffer, value in pairs]
    else:
        access = Access.of(scope, offset, guard)
        stores = [s for buffer, value in pairs for s in _vector(scope, buffer, value, access)]
        guard = access.uniform
    scope.statements += stores if guard is TRUE else [tir.branch(scope.value(guard), stores)]
    scope.forget(e.data)


def _vector(scope: Scope, buffer: Any, value: Value, access: Access) -> list[Any]:
    lanes, valid = len(access.valid), np.flatnonzero(access.valid)
    if access.pattern is None or np.any(np.diff(access.pattern) != 1):
        return [_one_lane(scope, buffer, value, access, int(lane)) for lane in valid]
    start = access.base + int(access.pattern[0])
    if access.masked is TRUE and len(valid) == lanes and scope.shared.is_nontemporal:
        return [nontemporal.store(scope, buffer, start, value)]
    has_fast_masks = scope.shared.machine.vector_bytes >= _FAST_MASK_BYTES
    if not has_fast_masks and len(valid) == lanes and (n := _leading(access)) is not None:
        return _first_lanes(scope, buffer, value, start, n)
    if access.masked is not TRUE or (has_fast_masks and len(valid) < lanes):
        position = tir.ramp(scope.value(start), lanes)
        value = _fenced(value) if has_fast_masks else value
        return [tirx.Evaluate(tirx.op.masked_store(buffer, value, position, access.mask(scope)))]
    stores, lane = [], 0
    while lane < lanes:
        run = int(np.argmin([*access.valid[lane:], False]))
        count = 1 << max(run.bit_length() - 1, 0)
        if run:
            part = value if count == lanes else tir.shuffle([value], range(lane, lane + count))
            stores.append(
                tirx.BufferStore(buffer, part, [tir.ramp(scope.value(start + lane), count)])
            )
        lane += count
    return stores


def _fenced(value: Value) -> Value:
    """Hide `value` from LLVM, at no cost, if it may have been narrowed from wider integers.

    On AVX-512, LLVM 22 merges the narrowing into a masked store. If it then finds that one lane is
    live, it stores that lane at the old width, over its neighbours.
    """
    dtype = value.ty.dtype
    if "int" not in tir.element_type(value) or dtype.bits == 64:
        return value
    floats = tir.type_name("float32", dtype.lanes * dtype.bits // 32)
    fenced = tirx.call_llvm_pure_intrin(
        floats, "llvm.arithmetic.fence", tirx.reinterpret(floats, value)
    )
    return tirx.reinterpret(dtype, fenced)


def _leading(access: Access) -> Expr | None:
    """Return the run-time number of active lanes, if they are the first ones."""
    tests = logic.conjuncts(access.masked)
    counts = [test.args[0] + access.lane + 1 for test in tests if test.op is Op.GE0]
    if not tests or len(counts) < len(tests) or any(e.uses(access.lane) for e in counts):
        return None
    return functools.reduce(index.minimum, counts)


def _first_lanes(scope: Scope, buffer: Any, value: Value, start: Expr, count: Expr) -> list[Any]:
    """Store the first `count` lanes, choosing the stores by a binary search."""
    first, stop = scope.value(start), scope.value(count)

    def stores(lane: int, width: int) -> list[Any]:
        if not width:
            return []
        part = tir.shuffle([value], range(lane, lane + width))
        store = tirx.BufferStore(buffer, part, [tir.ramp(tirx.Add(first, tir.number(lane)), width)])
        rest = stores(lane + width, width // 2) if width < tir.lanes_of(value) else []
        fits = tirx.GE(stop, tir.number(lane + width))
        return [tir.branch(fits, [store, *rest], stores(lane, width // 2))]

    return stores(0, tir.lanes_of(value))


def _one_lane(scope: Scope, buffer: Any, value: Value, access: Access, lane: int) -> Any:
    if access.is_regular:
        position = scope.value(access.offsets()[lane])
    else:
        position = tir.shuffle([scope.value(access.base + access.varying)], [lane])
    store = tirx.BufferStore(buffer, tir.shuffle([value], [lane]), [position])
    if access.masked is TRUE:
        return store
    return tir.branch(tir.shuffle([scope.value(access.masked)], [lane]), [store])
