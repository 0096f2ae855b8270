"""Operations on values, as TVM nodes, LLVM intrinsics or calls into the C library."""

import functools

from tvm import tirx

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir.expr import INDEX, Expr, node, symbol, tokens
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.values import cast
from opkiln.schedules.cpu.emit import dots, scaling, tables, tir, vector_math, wrapping
from opkiln.schedules.cpu.emit.indices import index_test, index_value
from opkiln.schedules.cpu.emit.loads import load
from opkiln.schedules.cpu.emit.scope import Scope
from opkiln.schedules.lowering import arithmetic
from opkiln.schedules.lowering.tir import NODES, Value, fenced, may_be_fused, pure_intrinsic

_NODES = {**NODES, Op.GREATER: tirx.Max, Op.LESSER: tirx.Min}
_INTRINSICS = {
    **{op: f"llvm.{op}" for op in (Op.SQRT, Op.FABS, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.COPYSIGN)},
    Op.FMA: "llvm.fma",
    Op.MULADD: "llvm.fmuladd",
    Op.ROUND: "llvm.nearbyint",
    Op.POPCOUNT: "llvm.ctpop",
    Op.CLZ: "llvm.ctlz",
}
_ROUNDINGS = (Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND)
# These call the C library's function of the same name, unless `vector_math` has them.
_LIBRARY = {Op.EXP10, Op.POW, Op.NEXTAFTER, Op.ERF}


def operation(scope: Scope, e: Expr) -> Value:
    """Emit any node but a reduction."""
    if e.op is Op.CONST:
        return tir.number(e.data, e.dtype)
    if e.op is Op.SYMBOL or (e.op is Op.VAR and scope.lanes(e) == 1):
        return scope.lookup(e.data)
    if (entry := tables.looked_up(scope, e)) is not None:
        return entry
    if e.op is Op.FETCH:
        return load(scope, e)
    if (shortcut := vector_math.shortcut(e)) is not None:
        return _with_shortcut(scope, e, shortcut)
    if scaling.is_scaled(scope, e):
        return scaling.exp(scope, e)
    if e.op is Op.ACCUMULATE and scaling.is_scaled(scope, e.args[1]):
        return scope.value(e.args[0] + e.args[1], scope.lanes(e))
    simpler = dots.folded(e) or vector_math.expand(e) or arithmetic.expand(e)
    if (simpler := simpler or _divided_as_floats(e)) is not None:
        return scope.value(simpler, scope.lanes(e))
    if e.dtype == INDEX:
        return index_value(scope, e)
    if e.op in (Op.GE0, Op.EQ0):
        return index_test(scope, e)
    lanes = scope.lanes(e)
    dtype = tir.type_name(e.dtype, lanes)
    args = [scope.value(arg, lanes) for arg in e.args]
    if e.op is Op.SELECT:
        return tirx.Select(*args)
    if e.op is Op.PACK:
        return dots.pack(scope, args)
    if e.op is Op.DOT:
        return dots.dot(scope, e.data, *args)
    if e.op in wrapping.OPERATIONS and "int" in e.dtype:
        return wrapping.wrapping(scope, e.op, args[0], args[1], e.dtype)
    if may_be_fused(e):
        return fenced(_NODES[e.op](*args))
    if e.op in _NODES:
        return functools.reduce(_NODES[e.op], args)
    if e.op is Op.NOT:
        return tirx.Not(args[0])
    if e.op in (Op.CAST, Op.CONVERT):
        return tir.convert(args[0], e.dtype)
    if e.op is Op.REINTERPRET:
        return args[0] if str(args[0].ty.dtype) == dtype else tirx.reinterpret(dtype, args[0])
    if e.op in _ROUNDINGS and e.args[0].op is Op.CAST and e.args[0].args[0].dtype == "float16":
        args = [fenced(args[0])]  # LLVM would round in float16, a lane at a time
    if e.op in _INTRINSICS:
        zero_is_undefined = [tir.number(False, "bool")] if e.op is Op.CLZ else []
        return pure_intrinsic(dtype, _INTRINSICS[e.op], *args, *zero_is_undefined)
    assert e.op in _LIBRARY, f"the CPU emitter has no form for {e.op}"
    return _library_call(scope, e, args, lanes)


def _divided_as_floats(e: Expr) -> Expr | None:
    """Divide integers in a float that holds them, which is exact and has a vector instruction."""
    if e.op not in (Op.DIVIDE, Op.REMAINDER) or e.args[1].op is Op.CONST or itemsize(e.dtype) > 4:
        return None
    (a, b), wide = e.args, "float64" if itemsize(e.dtype) == 4 else "float32"
    quotient = node(Op.CONVERT, e.dtype, (cast(a, wide) / cast(b, wide),))
    return quotient if e.op is Op.DIVIDE else a - quotient * b


def _with_shortcut(scope: Scope, e: Expr, shortcut: vector_math.Shortcut) -> Value:
    """Emit the shortcut, and `e` in full only for a vector with a lane in which that fails."""
    lanes = scope.lanes(e)
    result = scope.slot(scope.value(shortcut.value, lanes))
    fails, *args = (scope.bind(scope.value(part, lanes)) for part in (shortcut.fails, *e.args))
    # With symbols of its own, nothing can move out of the branch.
    names = [symbol("argument", e.dtype) for _ in args]
    scope.shared.vectors.update(tokens(names) if lanes > 1 else ())
    rare = scope.child({name.data: arg for name, arg in zip(names, args, strict=True)})
    expanded = vector_math.expand(e.op(*names))
    full = rare.value(expanded, lanes) if expanded else _library_call(rare, e, args, lanes)
    rare.statements.append(result.write(tirx.Select(fails, full, result.value)))
    is_needed = fails if lanes == 1 else pure_intrinsic("bool", "llvm.vector.reduce.or", fails)
    scope.statements.append(tir.branch(is_needed, rare.statements))
    return result.value


def _library_call(scope: Scope, e: Expr, args: list[Value], lanes: int) -> Value:
    name = e.op.label + ("f" if e.dtype == "float32" else "")
    if lanes == 1:
        return tirx.call_pure_extern(e.dtype, name, *args)
    by_lane = ([tir.shuffle([arg], [lane]) for arg in args] for lane in range(lanes))
    calls = [scope.bind(tirx.call_pure_extern(e.dtype, name, *own)) for own in by_lane]
    return tir.shuffle(calls, range(lanes))
