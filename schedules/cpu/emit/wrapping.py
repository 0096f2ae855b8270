"""Integer arithmetic that wraps. TVM tells LLVM that none does, so no step here overflows."""

from tvm import tirx

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.cpu.emit import tir
from opkiln.schedules.cpu.emit.scope import Scope
from opkiln.schedules.lowering.tir import Value

OPERATIONS = {Op.ADD: tirx.Add, Op.SUB: tirx.Sub, Op.MUL: tirx.Mul}


def wrapping(scope: Scope, op: Op, a: Value, b: Value, dtype: str) -> Value:
    if itemsize(dtype) < 8:  # LLVM narrows this back to one instruction
        wide = "uint64" if op is Op.MUL and dtype == "uint32" else "int64"
        return tir.convert(OPERATIONS[op](tir.convert(a, wide), tir.convert(b, wide)), dtype)
    mask, shift, one = (tir.number(n, "uint64", tir.lanes_of(a)) for n in (2**32 - 1, 32, 1))

    def halves(value: Value) -> tuple[Value, Value]:
        named = scope.bind(tir.convert(value, "uint64"))
        return tirx.BitwiseAnd(named, mask), tirx.RShift(named, shift)

    (a_low, a_high), (b_low, b_high) = halves(a), halves(b)
    if op is Op.MUL:
        low, carry = halves(tirx.Mul(a_low, b_low))
        high = tirx.Add(halves(tirx.Mul(a_low, b_high))[0], halves(tirx.Mul(a_high, b_low))[0])
    else:
        if op is Op.SUB:  # a + ~b + 1
            b_low = tirx.Add(tirx.BitwiseXor(b_low, mask), one)
            b_high = tirx.BitwiseXor(b_high, mask)
        low, carry = halves(tirx.Add(a_low, b_low))
        high = tirx.Add(a_high, b_high)
    return tir.convert(tirx.BitwiseOr(tirx.LShift(tirx.Add(high, carry), shift), low), dtype)
