"""One step of a program as a function over a range of its tasks.

Where a task has several nests, each is a function of its own. In one function LLVM would hoist the
constants of all out of the loop over tasks, and spill a register tile's totals to keep them.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tvm import ir, tirx

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ZERO, Expr, Tensor, Token, find, variable
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import replace
from opkiln.schedules.cpu.emit import nontemporal, tir
from opkiln.schedules.cpu.emit.loops import compute, emit_nest
from opkiln.schedules.cpu.emit.scope import SLACK, Environment, Scope
from opkiln.schedules.cpu.statements import (
    Let,
    Loop,
    Nest,
    Statement,
    nests_of,
    tasks_of,
    tensors_of,
)
from opkiln.schedules.interface.machine import Machine
from opkiln.schedules.interface.program import CODE_SIZE
from opkiln.schedules.lowering.memory import with_fetches
from opkiln.schedules.lowering.tir import Value, sequence
from opkiln.schedules.lowering.workspace import aligned_size

_PARAMETERS = (("buffers", "int64"), ("dimensions", "int64"), ("scratch", "uint8"))


class _Buffers(dict[Tensor, Any]):
    """A function's buffers. One that reads another's memory is declared on its first use."""

    scope: Scope

    def __init__(self) -> None:
        self.pointers: dict[Tensor, Any] = {}

    def __missing__(self, view: Tensor) -> Any:
        assert view.base is not None, f"{view.name} has no buffer"
        alignment = itemsize(view.base.dtype)
        self[view] = _declare(
            self.scope, view.name, self.pointers[view.base], view.dtype, alignment
        )
        return self[view]


class StepEmitter:
    # These last for one call of `emit`.
    _take: Callable[[str, Any], None]
    _numbers: Iterator[int]

    def __init__(
        self,
        name: str,
        step: Sequence[Statement],
        machine: Machine,
        slots: Mapping[Tensor, int],
        dimensions: Sequence[str],
        is_portable: bool,
    ) -> None:
        """Lay out the step's scratch, which holds every tensor that has no buffer in `slots`."""
        self._name, self._machine, self._slots, self._dimensions = name, machine, slots, dimensions
        self._is_portable = is_portable
        self._offsets: dict[Tensor, Expr] = {}
        used = index.integer(SLACK)
        for tensor in (tensor for tensor in tensors_of(step) if tensor not in slots):
            self._offsets[tensor], used = used, used + aligned_size(tensor)
        self.scratch_bytes = used + SLACK if self._offsets else ZERO
        self._axes, self._task = tasks_of(step)
        # A nest and its shortcut count as one.
        self._has_one_nest = sum(not nest.shortcut for nest in nests_of(step)) == 1
        self.tasks = index.product(axis.extent for axis in self._axes)
        self._positive = frozenset(
            dimension
            for dimension in find(Op.DIM, self.tasks)
            if replace([self.tasks], {dimension: ZERO})[0] is ZERO
        )

    def emit(self, take: Callable[[str, Any], None]) -> None:
        """Write the step's function and those that it calls, whose names begin with its own."""
        self._take, self._numbers = take, itertools.count()
        begin, end, task = (tirx.Var(label, "int64") for label in ("begin", "end", "task"))
        pointers, scope = self._enter(tensors_of(self._task))
        # A condition between nests may read what one of them has written.
        scope.shared.written = frozenset(self._offsets)
        counter = variable("task", self.tasks)
        inside = scope.child({counter.data: task})
        positions = index.unravel(counter, [axis.extent for axis in self._axes])
        counters = {a.data: inside.value(p) for a, p in zip(self._axes, positions, strict=True)}
        inside.bound.update(counters)
        self._emit_all(inside, self._task, pointers, counters)
        scope.statements.append(tir.loop(task, begin, tirx.Sub(end, begin), inside.statements))
        if any(nest.is_nontemporal for nest in nests_of(self._task)):
            scope.statements += nontemporal.fence(self._machine)
        self._define(self._name, [*pointers, begin, end], scope)

    def _enter(self, tensors: Sequence[Tensor]) -> tuple[list[Any], Scope]:
        """Start a function. Return its first parameters, and a scope that has `tensors`."""
        table, sizes, scratch = pointers = [_pointer(label, dtype) for label, dtype in _PARAMETERS]
        buffers = _Buffers()
        known: dict[str, Any] = {}
        has_slack = frozenset(self._offsets)
        scope = Scope(
            Environment(self._machine, buffers, known, has_slack, compute, self._is_portable)
        )
        scope.shared.positive = self._positive
        buffers.scope = scope
        addresses = _declare(scope, "buffers", table, "int64")
        extents = _declare(scope, "dimensions", sizes, "int64")
        for position, dimension in enumerate(self._dimensions):
            known[dimension] = scope.bind(tirx.BufferLoad(extents, [position]))
        for tensor in tensors:
            if tensor in self._slots:
                address = tirx.BufferLoad(addresses, [self._slots[tensor]])
            else:
                offset = scope.value(self._offsets[tensor])
                address = tirx.Add(tirx.reinterpret("int64", scratch), offset)
            dtype = tir.memory_type(tensor.dtype)
            pointer = _pointer("data", dtype)
            scope.statements.append(tirx.Bind(pointer, tirx.reinterpret(pointer.ty, address)))
            buffers[tensor] = _declare(scope, tensor.name, pointer, dtype)
            buffers.pointers[tensor] = pointer
        return pointers, scope

    def _define(self, name: str, parameters: Sequence[Any], scope: Scope) -> None:
        body = sequence(scope.statements)
        for definition in scope.shared.definitions.values():
            body = tirx.AttrStmt(0, "pragma_import_llvm", definition, body)
        function = tirx.PrimFunc(list(parameters), body)
        attributes = {"global_symbol": name, CODE_SIZE: len(scope.shared.named)}
        self._take(name, function.with_attr(attributes))

    def _emit_all(
        self,
        scope: Scope,
        statements: Sequence[Statement],
        pointers: Sequence[Any],
        counters: Mapping[Token, Value],
    ) -> None:
        """Emit `statements`, inside loops with these `counters`."""
        for statement in statements:
            if isinstance(statement, Nest) and self._has_one_nest:
                emit_nest(scope, statement)
            elif isinstance(statement, Nest):
                name = self._outline(statement, list(counters))
                call = tirx.call_extern("int32", name, *pointers, *counters.values())
                scope.statements.append(tirx.Evaluate(call))
            elif isinstance(statement, Loop):
                counter = tirx.Var(statement.axis.data.name, "int64")
                own = {statement.axis.data: counter}
                inside = scope.child(own)
                self._emit_all(inside, statement.body, pointers, {**counters, **own})
                count = scope.value(statement.axis.extent)
                scope.statements.append(tir.loop(counter, tir.number(0), count, inside.statements))
            elif isinstance(statement, Let):
                own = {statement.variable.data: scope.bind(_value(scope, statement.value))}
                inside = scope.child(own)
                self._emit_all(inside, statement.body, pointers, {**counters, **own})
                scope.statements += inside.statements
            else:
                inside = scope.child()
                self._emit_all(inside, statement.body, pointers, counters)
                condition = _value(scope, statement.condition)
                scope.statements.append(tir.branch(condition, inside.statements))
            scope.forget(tuple(self._offsets))

    def _outline(self, nest: Nest, around: Sequence[Token]) -> str:
        name = f"{self._name}_nest{next(self._numbers)}"
        pointers, scope = self._enter(tensors_of([nest]))
        counters = {token: tirx.Var(token.name, "int64") for token in around}
        scope.bound.update(counters)
        emit_nest(scope, nest)
        self._define(name, [*pointers, *counters.values()], scope)
        return name


def _value(scope: Scope, e: Expr) -> Value:
    return scope.value(with_fetches([e])[0])


def _pointer(name: str, dtype: str) -> Any:
    return tirx.Var(name, ir.PointerType(ir.PrimType(dtype)))


def _declare(scope: Scope, name: str, pointer: Any, dtype: str, alignment: int = 0) -> Any:
    shape, alignment = (tir.number(2**60),), alignment or itemsize(dtype)
    buffer = tirx.decl_buffer(shape, dtype, name, data_alignment=alignment, layout=None)
    scope.statements.append(tirx.DeclBuffer(buffer, data=pointer))
    return buffer
