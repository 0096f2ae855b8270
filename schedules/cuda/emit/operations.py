"""Operations on values, as TVM nodes or calls of device functions."""

import functools

import numpy as np
from tvm import tirx

from opkiln.dsl.dtypes import FLOATS, HALVES, INTEGERS, itemsize, numpy_dtype
from opkiln.dsl.ir.bounds import bounds, least
from opkiln.dsl.ir.expr import INDEX, Expr, from_terms, terms
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.cuda.emit.scope import Scope, call, convert, number, register_type
from opkiln.schedules.cuda.kernels import storage_type
from opkiln.schedules.lowering import arithmetic
from opkiln.schedules.lowering.tir import NODES, Value

_MAY_OVERFLOW = (Op.ADD, Op.SUB, Op.MUL, Op.SHIFT_LEFT)
# CUDA's math functions, without the suffix for float32.
_LIBRARY = {Op.ROUND: "nearbyint", Op.MULADD: "fma"} | {
    op: op.label
    for op in (
        *(Op.FABS, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.COPYSIGN, Op.NEXTAFTER, Op.FMOD, Op.FMA),
        *(Op.SQRT, Op.POW, Op.HYPOT, Op.ERF, Op.EXP, Op.EXP2, Op.EXP10),
        *(Op.LOG, Op.LOG2, Op.LOG10, Op.LOG1P),
        *(Op.SIN, Op.COS, Op.TAN, Op.ASIN, Op.ACOS, Op.ATAN, Op.ATAN2),
        *(Op.SINH, Op.COSH, Op.TANH, Op.ASINH, Op.ACOSH, Op.ATANH),
    )
}
_NARROW = 2**30  # leaves a bit to spare in an int32


def operation(scope: Scope, e: Expr) -> Value:
    """Emit any node that is no reduction and touches no memory."""
    if e.op in (Op.VAR, Op.SYMBOL):
        return scope.lookup(e.data)
    if e.dtype == INDEX:
        return _index(scope, e)
    if e.op is Op.CONST:
        return _constant(e)
    if (function := _by_instruction(e)) is not None:
        return call(register_type(e.dtype), function, *map(scope.value, e.args))
    if (simpler := arithmetic.expand(e)) is not None:
        return scope.value(simpler)
    args, dtype = [scope.value(arg) for arg in e.args], register_type(e.dtype)
    if e.op in (Op.GE0, Op.EQ0):
        return (tirx.GE if e.op is Op.GE0 else tirx.EQ)(args[0], number(0, args[0].ty.dtype))
    if e.op is Op.SELECT:
        return tirx.Select(*args)
    if e.op in (Op.GREATER, Op.LESSER):
        return tirx.Select((tirx.GT if e.op is Op.GREATER else tirx.LT)(*args), *args)
    if e.op in _MAY_OVERFLOW and e.dtype in INTEGERS:  # which C++ defines only for unsigned types
        unsigned = f"uint{max(8 * itemsize(e.dtype), 32)}"
        return convert(NODES[e.op](*(convert(arg, unsigned) for arg in args)), dtype)
    if e.op in NODES:
        return functools.reduce(NODES[e.op], args)
    if e.op is Op.NOT:
        return tirx.Not(args[0])
    if e.op in (Op.CAST, Op.CONVERT):
        return _cast(args[0], e.args[0].dtype, e.dtype)
    if e.op is Op.REINTERPRET:
        return call(dtype, f"opkiln_bits<{storage_type(dtype)}>", *args)
    if e.op in (Op.SHUFFLE, Op.POPCOUNT, Op.CLZ):
        return call(dtype, f"opkiln_{e.op}", *args)
    return call(dtype, _LIBRARY[e.op] + "f" * (e.dtype == "float32"), *args)


def _by_instruction(e: Expr) -> str | None:
    """Return the device function for what would be expanded, but is one instruction on a GPU."""
    if e.op in (Op.MIN, Op.MAX) and e.dtype == "float32":
        return f"opkiln_{e.op}imum"
    is_rounding = e.op is Op.CAST and e.dtype == "bfloat16" and e.args[0].op is not Op.ROUNDED
    return "opkiln_to_bfloat16" if is_rounding and e.args[0].dtype == "float32" else None


def _constant(e: Expr) -> Value:
    if e.dtype in HALVES:
        return number(int(np.array(e.data, numpy_dtype(e.dtype)).view(np.uint16)), "uint16")
    if e.dtype in FLOATS and (e.dtype == "float64" or not np.isfinite(e.data)):
        # TVM prints only fifteen digits of a double.
        signed = f"int{8 * itemsize(e.dtype)}"
        bits = number(int(np.array(e.data, e.dtype).view(signed)), signed)
        return call(e.dtype, f"opkiln_bits<{storage_type(e.dtype)}>", bits)
    return number(e.data, e.dtype)


def _cast(value: Value, source: str, dtype: str) -> Value:
    if source == "float16":
        value = call("float32", "opkiln_from_half", value)
    if dtype == "float16":
        wide = "float64" if source == "float64" else "float32"
        return call("uint16", "opkiln_to_half", convert(value, wide))
    return convert(value, dtype)


def index_type(e: Expr) -> str:
    """Return int32, a GPU's native width, unless a step towards `e` needs 64 bits."""
    coefficients, constant = terms(e)
    sizes = [abs(c) * max(1, *map(abs, bounds(atom))) for atom, c in coefficients.items()]
    if e.op not in (Op.SUM, Op.VAR):
        sizes += [max(map(abs, bounds(arg))) for arg in e.args if arg.dtype == INDEX]
    return "int32" if sum(sizes) + abs(constant) <= _NARROW else "int64"


def _index(scope: Scope, e: Expr) -> Value:
    dtype = index_type(e)

    def part(operand: Expr) -> Value:
        return convert(scope.value(operand), dtype)

    if e.op is Op.CONST:
        return number(e.data, dtype)
    if e.op is Op.DIM:
        return scope.shared.dimensions[e.data]
    if e.op is Op.CAST:
        return part(arithmetic.within_reach(e.args[0]))
    if e.op is Op.SUM:
        coefficients, constant = terms(e)
        if constant:  # added last, so that neighbouring accesses share the rest
            return tirx.Add(part(from_terms(coefficients, 0)), number(constant, dtype))
        scaled = [
            part(atom) if c == 1 else tirx.Mul(part(atom), number(c, dtype))
            for atom, c in coefficients.items()
        ]
        return functools.reduce(tirx.Add, scaled)
    args = [part(arg) for arg in e.args if arg.dtype == INDEX]
    if e.op is Op.SELECT:
        return tirx.Select(scope.value(e.args[0]), *args)
    if e.op in (Op.MIN, Op.MAX):
        return tirx.Select((tirx.LT if e.op is Op.MIN else tirx.GT)(*args), *args)
    if e.op is Op.PRODUCT:
        return functools.reduce(tirx.Mul, args)
    dividend, divisor = e.args
    if divisor.op is Op.CONST and divisor.data & (divisor.data - 1) == 0:
        return tirx.RShift(args[0], number(divisor.data.bit_length() - 1, dtype))
    if divisor.op is Op.CONST and least(dividend) >= 0:
        return convert(tirx.Div(*(convert(arg, f"u{dtype}") for arg in args)), dtype)
    return convert(call("int64", f"opkiln_{e.op}", *args), dtype)
