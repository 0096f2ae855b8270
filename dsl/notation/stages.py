"""The two kinds of stage that most functions are made of, maps and views, and PyTorch's dtypes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import ir, te, tirx

from opkiln.dsl import marks
from opkiln.dsl.dtypes import FLOATS, HALVES
from opkiln.dsl.errors import ArgumentTypeError
from opkiln.dsl.ir.values import working_dtype
from opkiln.dsl.notation import sizes
from opkiln.dsl.notation.operands import literal
from opkiln.dsl.operators.sizes import Size, shape_of, wide
from opkiln.dsl.te.nodes import tensors_read
from opkiln.dsl.te.tracing.questions import has_axis

Formula = Callable[..., Any]


def stage(name: str, shape: Sequence[Size], formula: Formula, *flags: str) -> te.Tensor:
    """Return a `te.compute`, with the marks that `flags` names."""
    extents = [wide(sizes.simplest(size)) for size in shape]
    attrs = dict.fromkeys(flags, True) or None
    return te.compute(extents, lambda *i: formula(*i), name=name, attrs=attrs)


def view(name: str, x: te.Tensor, shape: Sequence[Size], position: Formula) -> te.Tensor:
    """Return the tensor whose element at `i` is that of `x` at `position(*i)`, which is inside."""
    return stage(name, shape, lambda *i: x(*map(wide, position(*i))), marks.IN_RANGE, marks.VIEW)


def lifted(name: str, formula: Formula, operands: Sequence[Any], *flags: str) -> Any:
    """Apply `formula` to the elements of `operands`, which broadcast. Scalars pass as they are."""
    tensors = [operand for operand in operands if isinstance(operand, te.Tensor)]
    shape, repeats = sizes.broadcast(*map(shape_of, tensors))

    def element(*i: Any) -> Any:
        loads = (
            t(*(0 if r else k for k, r in zip(i[len(i) - t.ndim :], repeated, strict=True)))
            for t, repeated in zip(tensors, repeats, strict=True)
        )
        return formula(*(next(loads) if isinstance(o, te.Tensor) else o for o in operands))

    if not shape and any(ir.is_prim_expr(o) and has_axis(o) for o in operands):
        return element()  # an element of a te.compute
    return stage(name, shape, element, marks.IN_RANGE, *flags)


def pointwise(name: str, formula: Formula, *operands: Any, dtype: str | None = None) -> Any:
    """Apply `formula` in `dtype`, by default the operands' common one. A condition gives bool."""
    declared = dtype or common_dtype(*operands)
    working = working_dtype(declared)

    def typed(*values: Any) -> Any:
        result = tirx.convert(formula(*(literal(value, working) for value in values)))
        return result if result.ty.dtype == "bool" else literal(result, declared)

    return lifted(name, typed, operands, *[marks.EXACT] * (declared in HALVES))


def cast(x: Any, dtype: str | None) -> Any:
    """Return `x` in `dtype`, rounded to it."""
    if dtype is None or dtype_of(x) == dtype:
        return x
    if dtype == "bool":
        return pointwise("cast", lambda v: tirx.NE(v, literal(0, dtype_of(v))), x)
    return lifted("cast", lambda v: literal(v, dtype), [x])


def choose(condition: Any, a: Any, b: Any) -> Any:
    """Return `a` where `condition` holds, else `b`. One of the two may be a Python number."""
    dtype = dtype_of(b if isinstance(a, int | float) else a)
    return tirx.Select(tirx.convert(condition), literal(a, dtype), literal(b, dtype))


def dtype_of(value: Any) -> str:
    if isinstance(value, te.Tensor):
        return str(value.dtype)
    if isinstance(value, int | float):
        return "bool" if isinstance(value, bool) else "int64" if type(value) is int else "float32"
    if not ir.is_prim_expr(value):
        raise ArgumentTypeError(f"an operand is {value!r}; it must be a tensor or a number")
    return str(value.ty.dtype)


def common_dtype(*operands: Any) -> str:
    """Return PyTorch's result type: 0-d tensors, then numbers, count only if of a higher kind."""
    groups: list[list[str]] = [[], [], []]
    for operand in operands:
        groups[_weakness(operand)].append(dtype_of(operand))
    dtypes = [functools.reduce(_promoted, group) for group in groups if group]
    return max(dtypes, key=_kind)


def floating_dtype(*operands: Any) -> str:
    """Return the result type of a function that makes integers floating."""
    return dtype if (dtype := common_dtype(*operands)) in FLOATS else "float32"


def require_floating(x: Any) -> str:
    if (dtype := dtype_of(x)) not in FLOATS:
        raise ArgumentTypeError(f"the input has dtype {dtype}; convert it first, with .float()")
    return dtype


def _weakness(operand: Any) -> int:
    if isinstance(operand, te.Tensor):
        return 0 if operand.ndim else 1
    return 0 if ir.is_prim_expr(operand) and tensors_read("a value", [operand]) else 2


def _kind(dtype: str) -> int:
    return 2 if dtype in FLOATS else int(dtype != "bool")


def _promoted(a: str, b: str) -> str:
    if a == b or _kind(a) != _kind(b):
        return max(a, b, key=_kind)
    if a in FLOATS:
        return "float64" if "float64" in (a, b) else "float32"
    return name if (name := np.promote_types(a, b).name) not in FLOATS else "int64"
