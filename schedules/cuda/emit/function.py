"""A kernel's statements, and the loops of its reductions."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import Expr, Tensor, find, symbol
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.schedules.analysis.costs import outer_reductions
from opkiln.schedules.cuda.emit import memory
from opkiln.schedules.cuda.emit.operations import index_type, operation
from opkiln.schedules.cuda.emit.scope import Environment, Scope, call, convert, memory_type, number
from opkiln.schedules.cuda.kernels import At, Barrier, Do, Kernel, Loop, Statement
from opkiln.schedules.interface.gpu import STATIC_SHARED_BYTES, VECTOR_BYTES
from opkiln.schedules.lowering.memory import with_fetches
from opkiln.schedules.lowering.tir import Value, sequence

_DEVICE_KERNEL = 2  # TVM's CallingConv::kDeviceKernelLaunch


def emit_kernel(
    name: str, kernel: Kernel, tensors: Sequence[Tensor], dimensions: Sequence[str]
) -> Any:
    """Return the kernel as a function of a pointer to each of `tensors`, then the dimensions."""
    sizes = {dimension: tirx.Var(f"size{i}", "int64") for i, dimension in enumerate(dimensions)}
    block, thread = tirx.Var("block", "int32"), tirx.Var("thread", "int32")
    buffers: dict[Tensor, Any] = {}
    private = frozenset(kernel.private)
    mutable = private.union(kernel.shared, kernel.written())
    shared = Environment(buffers, sizes, mutable, private, _compute)
    scope = Scope(shared, None, {kernel.block.data: block, kernel.thread.data: thread})
    pointers = []
    for position, tensor in enumerate(tensors):
        dtype = memory_type(tensor.dtype)
        label = f"t{position}_{re.sub(r'[^A-Za-z0-9]+', '_', tensor.name)[:24]}"
        pointers.append(tirx.Var(label, ir.PointerType(ir.PrimType(dtype), "global")))
        buffers[tensor] = tirx.decl_buffer(
            (number(2**60, "int64"),), dtype, label, data_alignment=itemsize(dtype), layout=None
        )
        scope.statements.append(tirx.DeclBuffer(buffers[tensor], data=pointers[-1]))
    buffers |= _shared_arrays(scope, kernel)
    for t in kernel.private:
        buffers[t] = scope.allocate(t.name, t.shape[0].data, t.dtype, "local", VECTOR_BYTES)
    _emit_all(scope, kernel.body)
    body = sequence(scope.statements)
    # The launcher sets the grid; only the block's size is printed.
    for var, tag, extent in ((thread, "threadIdx.x", kernel.threads), (block, "blockIdx.x", 1)):
        axis = tirx.IterVar(None, var, tirx.IterVar.ThreadIndex, tag)
        body = tirx.AttrStmt(axis, "thread_extent", number(extent), body)
    attributes = {"global_symbol": name, "calling_conv": _DEVICE_KERNEL, "tirx.noalias": True}
    # Unless told how many blocks will do, ptxas spills a few registers to fit in one more.
    attributes["tirx.launch_bounds_min_blocks_per_sm"] = kernel.residents
    return tirx.PrimFunc([*pointers, *sizes.values()], body).with_attr(attributes)


def _shared_arrays(scope: Scope, kernel: Kernel) -> dict[Tensor, Any]:
    """Declare the arrays, or where they are too large for that, find them in dynamic memory."""
    buffers, offset = {}, 0
    for t in kernel.shared:
        size, dtype = t.shape[0].data, memory_type(t.dtype)
        if kernel.shared_bytes <= STATIC_SHARED_BYTES:
            buffers[t] = scope.allocate(t.name, size, t.dtype, "shared", kernel.alignment)
            continue
        pointer = tirx.Var(t.name, ir.PointerType(ir.PrimType(dtype), "global"))
        place = number(offset), number(size * itemsize(dtype))
        buffers[t] = tirx.decl_buffer((number(size),), dtype, t.name, layout=None)
        scope.statements += [
            tirx.Bind(pointer, tirx.call_extern(pointer.ty, "OPKILN_SHARED", *place)),
            tirx.DeclBuffer(buffers[t], data=pointer),
        ]
        offset += kernel.room_for(t)
    return buffers


def _compute(scope: Scope, e: Expr) -> Value:
    if e.op is Op.LOAD:
        return scope.value(with_fetches([e])[0])
    if e.op is Op.FETCH:
        return memory.read(scope, e)
    if e.op is not Op.RESULT:
        return operation(scope, e)
    _prepare(scope, [e])
    return scope.home(e.args[0]).known[e.args[0]][e.data]


def _emit_all(scope: Scope, statements: Sequence[Statement]) -> None:
    for statement in statements:
        if isinstance(statement, Do):
            _do(scope, statement.effects)
        elif isinstance(statement, Barrier):
            scope.statements.append(tirx.Evaluate(call("void", "__syncthreads")))
        elif isinstance(statement, Loop):
            inside = _enter(scope, statement.axis)
            _emit_all(inside, statement.body)
            _leave(inside, statement.axis, unrolled=statement.unrolled)
        elif isinstance(statement, At):
            axis, position = statement.axis, scope.value(statement.position)
            bound = {axis.data: scope.bind(convert(position, index_type(axis)))}
            inside = scope.child(bound, is_guarded=True)
            _emit_all(inside, statement.body)
            is_inside = logic.below(statement.position, axis.extent)
            scope.statements.append(memory.only_if(scope, is_inside, sequence(inside.statements)))
        else:
            inside = scope.child({}, is_guarded=True)
            _emit_all(inside, statement.body)
            body = sequence(inside.statements)
            scope.statements.append(memory.only_if(scope, statement.condition, body))
        scope.end_statement()


def _enter(scope: Scope, axis: Expr) -> Scope:
    return scope.child({axis.data: tirx.Var("i", index_type(axis))})


def _leave(inside: Scope, axis: Expr, *, unrolled: bool = False) -> None:
    """Add the loop whose body is `inside` to the scope around it."""
    scope, counter, dtype = inside.parent, inside.bound[axis.data], index_type(axis)
    assert scope is not None
    count = convert(scope.value(index.maximum(axis.extent, 0)), dtype)
    kind = tirx.ForKind.UNROLLED if unrolled else tirx.ForKind.SERIAL
    scope.statements.append(
        tirx.For(counter, number(0, dtype), count, kind, sequence(inside.statements))
    )


def _do(scope: Scope, effects: Sequence[Expr]) -> None:
    _prepare(scope, effects)
    statements = memory.writes(scope, effects)
    for e in effects:
        if e.op is Op.ATOMIC:
            (offset, guard, value), (tensor, kind) = e.args, e.data
            place = tirx.address_of(memory.element(scope, tensor, offset))
            update = call("void", f"opkiln_atomic_{kind}", place, scope.value(value))
            statements.append(memory.only_if(scope, guard, tirx.Evaluate(update)))
        elif e.op is Op.CALL:
            arguments = [
                tirx.address_of(memory.element(scope, arg.data, arg.args[0]))
                if arg.op is Op.ADDRESS
                else scope.value(arg)
                for arg in e.args
            ]
            statements.append(tirx.Evaluate(call("void", e.data, *arguments)))
    scope.statements += statements


def _prepare(scope: Scope, roots: Sequence[Expr]) -> None:
    """Compute what is cheaper together: reads as vectors, and reductions in one loop."""
    memory.read_vectors(scope, find(Op.FETCH, *roots, skip=(Op.REDUCE,)))
    groups: dict[tuple[Scope, tuple[Expr, ...]], list[Expr]] = defaultdict(list)
    for e in outer_reductions(roots):
        groups[scope.home(e), Reduction.of(e).axes].append(e)
    for (home, axes), nodes in groups.items():
        if pending := [e for e in nodes if e not in home.known]:
            _reduce(home, axes, pending)


def _reduce(scope: Scope, axes: Sequence[Expr], nodes: Sequence[Expr]) -> None:
    slots, updates, first = {}, {}, [number(0)]
    totals = {e: [symbol("total", s.dtype) for s in Reduction.of(e).sources] for e in nodes}
    for e, own in totals.items():
        reduction = Reduction.of(e)
        folded = reduction.reducer.fold(own, reduction.sources, reduction.where)
        for total, identity, new in zip(own, reduction.reducer.identity, folded, strict=True):
            slots[total], updates[total] = scope.allocate("total", 1, total.dtype, "local"), new
            start = convert(scope.value(identity), memory_type(total.dtype))
            scope.statements.append(tirx.BufferStore(slots[total], start, first))

    def read(reader: Scope, total: Expr) -> Value:
        return reader.bind(memory.from_memory(tirx.BufferLoad(slots[total], first), total.dtype))

    levels = [scope]
    for axis in axes:
        levels.append(_enter(levels[-1], axis))
    body = levels[-1].child({total.data: read(levels[-1], total) for total in slots})
    _prepare(body, list(updates.values()))
    for total, new in updates.items():
        value = convert(body.value(new), memory_type(total.dtype))
        body.statements.append(tirx.BufferStore(slots[total], value, first))
    levels[-1].statements += body.statements
    for axis, inside in reversed(list(zip(axes, levels[1:], strict=True))):
        _leave(inside, axis)
    for e, own in totals.items():
        scope.known[e] = [read(scope, total) for total in own]
