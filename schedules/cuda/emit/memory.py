"""Reads and writes. Those of one statement that fill an aligned vector become one access."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tvm import tirx

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir.expr import FALSE, TRUE, Expr, Tensor, from_terms, terms
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.cuda.emit.scope import (
    Scope,
    call,
    convert,
    memory_type,
    number,
    register_type,
)
from opkiln.schedules.cuda.kernels import tensor_of
from opkiln.schedules.interface.gpu import VECTOR_BYTES
from opkiln.schedules.lowering.memory import write
from opkiln.schedules.lowering.tir import Value, sequence


def element(scope: Scope, tensor: Tensor, offset: Expr) -> Value:
    return tirx.BufferLoad(scope.shared.buffers[tensor], [scope.value(offset)])


def read(scope: Scope, e: Expr) -> Value:
    """Return a fetch's value. Where its guard is false that is 0, which the staging relies on."""
    offset, guard = e.args
    value = element(scope, e.data, offset)
    if guard is not TRUE:
        value = tirx.Select(scope.value(guard), value, number(0, memory_type(e.dtype)))
    return from_memory(value, e.dtype)


def from_memory(value: Value, dtype: str) -> Value:
    return convert(value, register_type(dtype))


def read_vectors(outside: Scope, fetches: Sequence[Expr]) -> None:
    """Load those of `fetches` that fill whole vectors, and record their values in the scope."""
    for run in _vectors(outside, [e for e in fetches if e not in outside.home(e).known]):
        first, scope = run[0], outside.home(run[0])
        buffer = scope.allocate("vector", len(run), first.dtype, "local", VECTOR_BYTES)
        lanes = [tirx.BufferLoad(buffer, [number(lane)]) for lane in range(len(run))]
        move = _move(lanes[0], element(scope, first.data, first.args[0]), run)
        if first.args[1] is not TRUE:
            zero = number(0, memory_type(first.dtype))
            zeros = [tirx.BufferStore(buffer, zero, [number(i)]) for i in range(len(run))]
            move = tirx.IfThenElse(scope.value(first.args[1]), move, sequence(zeros))
        scope.statements.append(move)
        for e, lane in zip(run, lanes, strict=True):
            scope.known[e] = scope.bind(from_memory(lane, e.dtype))


def writes(scope: Scope, effects: Sequence[Expr]) -> list[Any]:
    """Return the statements for the writes among `effects`. Their operands are computed now."""
    singles = [
        write(tensor, e.args[0], value, e.args[1])
        for e in effects
        if e.op is Op.WRITE and e.args[1] is not FALSE
        for tensor, value in zip(e.data, e.args[2:], strict=True)
    ]
    values = {e: convert(scope.value(e.args[2]), memory_type(e.data[0].dtype)) for e in singles}
    statements = []
    for run in list(_vectors(scope, singles)):
        first, tensor = run[0], tensor_of(run[0])
        buffer = scope.allocate("vector", len(run), tensor.dtype, "local", VECTOR_BYTES)
        body = [tirx.BufferStore(buffer, values.pop(e), [number(i)]) for i, e in enumerate(run)]
        source = tirx.BufferLoad(buffer, [number(0)])
        body.append(_move(element(scope, tensor, first.args[0]), source, run))
        statements.append(only_if(scope, first.args[1], sequence(body)))
    for e, value in values.items():
        store = tirx.BufferStore(scope.shared.buffers[e.data[0]], value, [scope.value(e.args[0])])
        statements.append(only_if(scope, e.args[1], store))
    return statements


def only_if(scope: Scope, guard: Expr, statement: Any) -> Any:
    return statement if guard is TRUE else tirx.IfThenElse(scope.value(guard), statement, None)


def _move(destination: Value, source: Value, run: Sequence[Expr]) -> Any:
    function = f"opkiln_move<{len(run) * itemsize(tensor_of(run[0]).dtype)}>"
    return tirx.Evaluate(call("void", function, *map(tirx.address_of, (destination, source))))


def _vectors(scope: Scope, accesses: Sequence[Expr]) -> Iterator[list[Expr]]:
    """Yield the runs of `accesses` to memory that are whole vectors, the widest first."""
    families: dict[tuple[Tensor, Expr, Expr], dict[int, Expr]] = defaultdict(dict)
    for e in accesses:
        if tensor_of(e) not in scope.shared.private:
            coefficients, constant = terms(e.args[0])
            families[tensor_of(e), from_terms(coefficients, 0), e.args[1]][constant] = e
    for (tensor, base, _), members in families.items():
        for size in (VECTOR_BYTES, 8, 4):
            width = size // itemsize(tensor.dtype)
            if width < 2 or any(c % width for c in terms(base)[0].values()):
                continue
            for start in sorted(members):
                if start % width == 0 and all(start + i in members for i in range(width)):
                    yield [members.pop(start + i) for i in range(width)]
