"""Arithmetic on sizes and Python's numbers, where TVM would refuse it or lose precision.

Each function takes TVM's own function first.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import ir, te, tirx, topi

from opkiln.dsl.dtypes import FLOATS, HALVES
from opkiln.dsl.ir.ops import MATH
from opkiln.dsl.te.nodes import dtype_of
from opkiln.dsl.te.tracing.questions import Original, as_expression, is_scalar, is_size, number
from opkiln.dsl.te.tracing.state import DECLARING, caller, current

_LARGEST = {name: float(np.finfo(name).max) for name in ("float16", "float32")}


def operation(*, skip: int = 0) -> Callable[..., Any]:
    """Wrap one of TVM's functions of two operands, which follow `skip` other arguments."""

    def wrapper(original: Original, *args: Any) -> Any:
        a, b = args[skip : skip + 2]
        if not (is_scalar(a) and is_scalar(b)):
            return original(*args)
        if not skip and (wide := _in_float64(a, b)):
            return _rounded(original(*wide, *args[2:]))
        result = original(*args[:skip], _fitted(a, b), _fitted(b, a), *args[skip + 2 :])
        if dtype_of(result) == "float32" and _is_number(a) and _is_number(b):
            return _as_number(result)
        if dtype_of(result) == "float32":
            _note_widening(result, a, b)
        return result

    return wrapper


def negation(original: Original, e: Any) -> Any:
    return e * -1 if _dtype(e) in FLOATS and _is_number(e) else original(e)


def tensor_operation(original: Original, a: Any, b: Any) -> Any:
    """Call one of TOPI's functions of two operands, as the operators of a whole tensor do."""
    if not all(isinstance(side, te.Tensor) or is_scalar(side) for side in (a, b)):
        return original(a, b)
    result = original(_fitted(a, b), _fitted(b, a))
    if isinstance(result, te.Tensor) and str(result.dtype) == "float32":
        _note_widening(result.op.body[0], a, b)
    return result


def constant(original: Original, value: Any, dtype: Any, span: Any = None) -> Any:
    """Let `te.const` take a size, as it takes a number."""
    if not ir.is_prim_expr(value):
        return original(value, dtype, span)
    return original(number(value), dtype, span) if _are_fixed(value) else value.astype(dtype)


def true_division(original: Original, a: Any, b: Any) -> Any:
    """Divide, giving a float for two integers, which TVM refuses."""
    if is_scalar(b) and all(_dtype(side).startswith("int") for side in (a, b)):
        a = a * 1.0
    return original(a, b)


def power(base: Any, exponent: Any) -> Any:
    """Return `base ** exponent`. As in Python, whole numbers give a whole number if they can."""
    if not (is_scalar(base) and is_scalar(exponent)):
        return NotImplemented
    if _dtype(base) not in FLOATS and _dtype(exponent) not in FLOATS and number_of(exponent) >= 0:
        one = tirx.const(1, "int64")
        return functools.reduce(operator.mul, [base] * number_of(exponent), one)
    if _dtype(base) not in FLOATS:
        base = base * 1.0
    if not (wide := _in_float64(base, exponent)):
        return te.power(base, exponent)
    if _are_fixed(*wide):
        return _rounded(tirx.const(math.pow(*map(number, wide)), "float64"))
    return _rounded(te.power(*wide))


def number_of(value: Any) -> Any:
    return value if isinstance(value, int | float | np.generic) else number(value)


def quiet_power(original: Original, x: Any, y: Any, span: Any = None) -> Any:
    """Cast a constant exponent, without which TVM's C++ warns on stderr for `te.power(x, 3.0)`."""
    if is_scalar(x) and is_scalar(y):
        x = _fitted(x, y)
    if isinstance(y, int | float | tirx.IntImm | tirx.FloatImm) and is_scalar(x):
        if not isinstance(y, ir.Expr):
            y = tirx.const(y, _dtype(x)) if _dtype(x) in FLOATS and _is_symbol(x) else tirx.const(y)
        y = tirx.Cast(y.ty.dtype, y)
    return original(x, y, span)


def intrinsic(original: Original, dtype: Any, name: Any, *args: Any, **options: Any) -> Any:
    """Call an intrinsic. A math function of an integer, such as `te.sqrt(n)`, gives a float."""
    is_math = isinstance(name, str) and name.rpartition(".")[2] in MATH
    if not is_math or not all(is_scalar(arg) and _is_number(arg) for arg in args):
        return original(dtype, name, *args, **options)
    floats = [as_expression(arg).astype("float32") for arg in args]
    return _as_number(original("float32", name, *floats, **options))


def explicit_cast(original: Original, dtype: Any, e: Any, span: Any = None) -> Any:
    result = original(dtype, e, span)
    if ir.is_prim_expr(e) and result.same_as(e):
        current().widenings.forget(result)
    return result


def log_add_exp(original: Original, a: Any, b: Any, span: Any = None) -> Any:
    """Return log(exp(a) + exp(b)) with no overflow, and with the right slopes at a tie."""
    a, b = (side if _dtype(side) in FLOATS or _is_symbol(side) else float(side) for side in (a, b))
    if _dtype(a) not in FLOATS and _dtype(b) not in FLOATS:
        a = a * 1.0
    high, low = te.if_then_else(a > b, a, b), te.if_then_else(a > b, b, a)
    is_infinite = te.abs(high).equal(tirx.const(math.inf, dtype_of(high)))
    return te.if_then_else(
        te.all(is_infinite, high.equal(low)), high, high + tirx.log1p(te.exp(low - high))
    )


def log_add_exp_of_tensors(original: Original, a: Any, b: Any) -> Any:
    if not isinstance(total := topi.add(a, b), te.Tensor):
        return te.logaddexp(a, b)
    sides = [topi.broadcast_to(s, total.shape) if isinstance(s, te.Tensor) else s for s in (a, b)]

    def element(*i: Any) -> Any:
        return te.logaddexp(*(s(*i) if isinstance(s, te.Tensor) else s for s in sides))

    return te.compute(total.shape, element, name="T_log_add_exp")


def _is_symbol(value: Any) -> bool:
    return not isinstance(value, int | float | np.generic)


def _dtype(value: Any) -> str:
    """Return the dtype that TVM gives an operand."""
    if not _is_symbol(value):
        return "float32" if isinstance(value, float | np.floating) else "int32"
    return str(value.expr_ty().dtype)


def _is_number(value: Any) -> bool:
    """Return whether `value` is an integer, or a float that nobody has given a dtype."""
    if not _is_symbol(value) or _dtype(value) not in FLOATS:
        return True
    return ir.is_prim_expr(value) and value.__chandle__() in current().numbers


def _are_fixed(*values: Any) -> bool:
    return all(not _is_symbol(v) or isinstance(v, tirx.IntImm | tirx.FloatImm) for v in values)


def _in_float64(a: Any, b: Any) -> list[Any] | None:
    """Return both in float64, if they are sizes and Python's numbers, and one is a float."""
    if "float32" not in (_dtype(a), _dtype(b)) or not (_is_number(a) and _is_number(b)):
        return None
    wide = []
    for side in (a, b):
        if not _is_symbol(side):
            wide.append(tirx.const(float(side), "float64"))
        elif _dtype(side) in FLOATS:
            wide.append(current().numbers[side.__chandle__()][1])
        else:
            wide.append(as_expression(side).astype("float64") if is_size(side) else None)
    return None if any(side is None for side in wide) else wide


def _rounded(wide: Any) -> Any:
    """Give a result of float64 arithmetic on sizes the dtype that `te` would have given it."""
    if dtype_of(wide) != "float64":  # a comparison
        return wide
    # A constant keeps its digits under any dtype, and one beyond float32 may stay as it is.
    if isinstance(wide, tirx.FloatImm):
        if not _overflows_float32(wide.value):
            return _as_number(tirx.const(wide.value, "float32"), wide)
        if current().has_float64:
            return wide
    return _as_number(tirx.Cast("float32", wide), wide)


def _overflows_float32(value: float) -> bool:
    return _LARGEST["float32"] < abs(value) < math.inf


def _as_number(result: Any, wide: Any = None) -> Any:
    current().numbers[result.__chandle__()] = result, wide
    return result


def _fitted(value: Any, other: Any) -> Any:
    """Convert `value` if it is too large for the type that TVM would give it."""
    if isinstance(value, int) and abs(value) >= 2**63 and _dtype(other) in FLOATS:
        value = float(value)
    if isinstance(value, float) and _overflows_float32(value):
        is_allowed = _dtype(other) == "float64" or (_is_number(other) and current().has_float64)
        return tirx.const(value, "float64") if is_allowed else value
    if isinstance(value, int | tirx.IntImm) and _dtype(other) == "float16":
        whole = int(value)
        if abs(whole) > _LARGEST["float16"]:
            return tirx.Cast("float16", tirx.const(whole, "int64"))
    return value


def _note_widening(result: Any, a: Any, b: Any) -> None:
    for half, other in ((a, b), (b, a)):
        if _dtype(half) in HALVES:
            is_by_number = not isinstance(other, te.Tensor) and _is_number(other)
            place = caller(through_tvm=True) if is_by_number else None
            current().widenings.note(result, _dtype(half), DECLARING.get(), place)
