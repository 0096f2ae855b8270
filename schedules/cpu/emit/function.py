"""One step of a program as a function over a range of its tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ZERO, Expr, Tensor, variable
from opkiln.schedules.cpu.emit import tir
from opkiln.schedules.cpu.emit.nests import compute, emit_nest
from opkiln.schedules.cpu.emit.scope import Scope, Surroundings
from opkiln.schedules.cpu.loops import Loop, Nest, Statement, tasks_of, tensors_of
from opkiln.schedules.machine import Machine
from opkiln.schedules.program import ALIGNMENT
from opkiln.schedules.tir import sequence
from opkiln.schedules.workspace import aligned_size

# Before and after the scratch tensors, so that a vector may hang over either end.
_SLACK = 2 * ALIGNMENT


@dataclass(frozen=True)
class Function:
    definition: Any
    tasks: Expr
    scratch_bytes: Expr


def emit_function(
    name: str,
    body: Sequence[Statement],
    machine: Machine,
    slots: Mapping[Tensor, int],
    dimensions: Sequence[str],
) -> Function:
    """`slots` gives each tensor's place in the table of buffers. Any other tensor is scratch."""
    table, sizes, scratch = (_pointer(label, dtype) for label, dtype in _PARAMETERS)
    begin, end, task = (tirx.Var(label, "int64") for label in ("begin", "end", "task"))
    tensors = tensors_of(body)
    local = [tensor for tensor in tensors if tensor not in slots]
    buffers: dict[Tensor, Any] = {}
    known_sizes: dict[str, Any] = {}
    scope = Scope(Surroundings(machine, buffers, known_sizes, frozenset(local), compute))
    addresses, extents = (
        _declare(scope, "buffers", table, "int64"),
        _declare(scope, "dimensions", sizes, "int64"),
    )
    known_sizes.update(
        {d: scope.bind(tirx.BufferLoad(extents, [i])) for i, d in enumerate(dimensions)}
    )
    used = index.integer(_SLACK)
    for tensor in tensors:
        if tensor in slots:
            address = tirx.BufferLoad(addresses, [slots[tensor]])
        else:
            address = tirx.Add(tirx.reinterpret("int64", scratch), scope.value(used))
            used += aligned_size(tensor)
        dtype = tir.memory_type(tensor.dtype)
        pointer = _pointer("data", dtype)
        scope.statements.append(tirx.Bind(pointer, tirx.reinterpret(pointer.ty, address)))
        buffers[tensor] = _declare(scope, tensor.name, pointer, dtype)
    axes, body = tasks_of(body)
    counter = variable("task", index.product(axis.extent for axis in axes))
    inside = scope.child({counter.data: task})
    positions = index.unravel(counter, [axis.extent for axis in axes])
    inside.bound.update(
        {axis.data: inside.value(p) for axis, p in zip(axes, positions, strict=True)}
    )
    _emit_all(inside, body)
    scope.statements.append(tir.loop(task, begin, tirx.Sub(end, begin), inside.statements))
    definition = tirx.PrimFunc([table, sizes, scratch, begin, end], sequence(scope.statements))
    return Function(
        definition.with_attr("global_symbol", name),
        counter.extent,
        used + _SLACK if local else ZERO,
    )


_PARAMETERS = (("buffers", "int64"), ("dimensions", "int64"), ("scratch", "uint8"))


def _pointer(name: str, dtype: str) -> Any:
    return tirx.Var(name, ir.PointerType(ir.PrimType(dtype)))


def _declare(scope: Scope, name: str, pointer: Any, dtype: str) -> Any:
    buffer = tirx.decl_buffer((tir.number(2**60),), dtype, name, data_alignment=itemsize(dtype))
    scope.statements.append(tirx.DeclBuffer(buffer, data=pointer))
    return buffer


def _emit_all(scope: Scope, statements: Sequence[Statement]) -> None:
    for statement in statements:
        if isinstance(statement, Nest):
            emit_nest(scope, statement)
        elif isinstance(statement, Loop):
            counter = tirx.Var(statement.axis.data.name, "int64")
            inside = scope.child({statement.axis.data: counter})
            _emit_all(inside, statement.body)
            count = scope.value(statement.axis.extent)
            scope.statements.append(tir.loop(counter, tir.number(0), count, inside.statements))
        else:
            inside = scope.child()
            _emit_all(inside, statement.body)
            scope.statements.append(tir.branch(scope.value(statement.condition), inside.statements))
