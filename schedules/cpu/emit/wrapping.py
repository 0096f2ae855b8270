"""Integer arithmetic that wraps. TVM tells LLVM that none does."""

from tvm import tirx

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.cpu.emit import tir
from opkiln.schedules.cpu.emit.scope import Scope
from opkiln.schedules.lowering.tir import Value

OPERATIONS = {Op.ADD: tirx.Add, Op.SUB: tirx.Sub, Op.MUL: tirx.Mul}


def wrapping(scope: Scope, op: Op, a: Value, b: Value, dtype: str) -> Value:
    if itemsize(dtype) < 8:  # this cannot overflow, and LLVM narrows it back to one instruction
        wide = "uint64" if op is Op.MUL and dtype == "uint32" else "int64"
        return tir.convert(OPERATIONS[op](tir.convert(a, wide), tir.convert(b, wide)), dtype)
    lanes = tir.lanes_of(a)
    name, words = f"opkiln_{op}_{lanes}", "i64" if lanes == 1 else f"<{lanes} x i64>"
    scope.shared.definitions[name] = f"""
        define linkonce_odr {words} @{name}({words} %a, {words} %b) alwaysinline {{
          %result = {op} {words} %a, %b
          ret {words} %result
        }}"""
    return tirx.call_pure_extern(tir.type_name(dtype, lanes), name, a, b)
