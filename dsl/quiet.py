"""Keeps TVM from printing a warning for `te.power(x, 3.0)`, which opkiln computes rightly."""

from contextvars import ContextVar
from typing import Any

from tvm import ir, tirx


def silence_power(is_declaring: ContextVar[bool]) -> None:
    """The warning comes from C++ and has no switch. It is not given for an exponent in a cast."""
    original = tirx._ffi_api._OpPow

    def power(x: Any, y: Any, span: Any = None) -> Any:
        if is_declaring.get() and isinstance(y, int | float | tirx.IntImm | tirx.FloatImm):
            base = x.asobject() if hasattr(x, "asobject") else x
            if isinstance(base, ir.Expr) and not isinstance(y, ir.Expr):
                y = tirx.const(y, base.ty.dtype) if "float" in str(base.ty.dtype) else tirx.const(y)
            y = tirx.Cast(y.ty.dtype, y) if isinstance(y, ir.Expr) else y
        return original(x, y, span)

    tirx._ffi_api._OpPow = power
