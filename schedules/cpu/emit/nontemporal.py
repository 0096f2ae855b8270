"""Stores that bypass the caches. TVM cannot mark a store so, and these are written in LLVM IR."""

from typing import Any

from tvm import tirx

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir.expr import Expr
from opkiln.schedules.cpu.emit import tir
from opkiln.schedules.cpu.emit.scope import Scope
from opkiln.schedules.interface.machine import Machine
from opkiln.schedules.lowering.tir import Value


def store(scope: Scope, buffer: Any, start: Expr, value: Value) -> Any:
    """Store a whole vector: past the caches, unless the caller's array is not aligned."""
    size = tir.lanes_of(value) * itemsize(tir.element_type(value))
    alignment = min(size, scope.shared.machine.vector_bytes)
    name, words = f"__opkiln_store_{size}", f"<{size // 4} x float>"
    # Were the plain store not volatile, LLVM would merge the two into it. Without the fence it
    # would merge a conversion into the other, and drop the mark.
    scope.shared.definitions[name] = f"""
        define linkonce_odr i32 @{name}(i64 %address, {words} %value) {{
          %pointer = inttoptr i64 %address to ptr
          %misfit = and i64 %address, {alignment - 1}
          %fits = icmp eq i64 %misfit, 0
          br i1 %fits, label %past, label %plain
        past:
          %kept = call {words} @llvm.arithmetic.fence({words} %value)
          store {words} %kept, ptr %pointer, align {alignment}, !nontemporal !{{i32 1}}
          ret i32 0
        plain:
          store volatile {words} %value, ptr %pointer, align 1
          ret i32 0
        }}"""
    first = tirx.BufferLoad(buffer, [scope.value(start)])
    address = tirx.reinterpret("int64", tirx.address_of(first))
    data = tirx.reinterpret(tir.type_name("float32", size // 4), value)
    return tirx.Evaluate(tirx.call_extern("int32", name, address, data))


def fence(machine: Machine) -> list[Any]:
    """Return what orders such stores before the one that reports the task as done."""
    if machine.architecture != "x86_64":
        return []
    return [tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.x86.sse.sfence"))]
