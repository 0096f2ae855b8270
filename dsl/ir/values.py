"""Operations on values. None is folded in a way that could change a floating-point result."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opkiln.dsl.dtypes import FLOATS, HALVES
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.bounds import bounds
from opkiln.dsl.ir.expr import FALSE, INDEX, TRUE, Expr, Tensor, constant_of, integer, node
from opkiln.dsl.ir.ops import Dtypes, Op

_INDEX_OPERATIONS: dict[Op, Callable[[Expr, Expr], Expr]] = {
    Op.ADD: index.add,
    Op.SUB: index.subtract,
    Op.MUL: index.multiply,
    Op.FLOORDIV: index.floordiv,
    Op.FLOORMOD: index.floormod,
    Op.MIN: index.minimum,
    Op.MAX: index.maximum,
    Op.LT: logic.below,
    Op.LE: lambda a, b: logic.not_negative(index.subtract(b, a)),
    Op.EQ: lambda a, b: logic.is_zero(index.subtract(a, b)),
}
_FOLDED = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
}


def working_dtype(dtype: str) -> str:
    """Return the type that values stored as `dtype` are computed in."""
    return "float32" if dtype in HALVES else dtype


def const(value: Any, dtype: str) -> Expr:
    if dtype == INDEX:
        return integer(value)
    if dtype == "bool":
        return TRUE if value else FALSE
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            return node(Op.CONST, dtype, (), float(np.dtype(working_dtype(dtype)).type(value)))
    limits = np.iinfo(dtype)
    return node(Op.CONST, dtype, (), (int(value) - limits.min) % 2**limits.bits + limits.min)


def apply(op: Op, *operands: Expr | float) -> Expr:
    """Apply `op` to operands of one dtype, which plain numbers take on."""
    if op in _CONSTRUCTORS:
        return _CONSTRUCTORS[op](*operands)
    dtype = next(a.dtype for a in operands if isinstance(a, Expr))
    args = tuple([a if isinstance(a, Expr) else const(a, dtype) for a in operands])
    if dtype == INDEX:
        return _INDEX_OPERATIONS[op](*args)
    result_dtype = "bool" if op.row.dtypes is Dtypes.COMPARE else dtype
    known = [constant_of(arg) for arg in args]
    if known.count(None) == len(known):
        return node(op, result_dtype, args)
    if op in _FOLDED and None not in known:
        return const(_FOLDED[op](*known), result_dtype)
    if op in (Op.MUL, Op.DIV) and known[1] == 1:
        return args[0]
    if op is Op.MUL and known[0] == 1:
        return args[1]
    return node(op, result_dtype, args)


def is_nan(value: Expr) -> Expr:
    return logic.negate(Op.EQ(value, value)) if value.dtype in FLOATS else FALSE


def select(condition: Expr, a: Expr | float, b: Expr | float) -> Expr:
    dtype = next(side.dtype for side in (a, b) if isinstance(side, Expr))
    a, b = (side if isinstance(side, Expr) else const(side, dtype) for side in (a, b))
    if condition is TRUE or a is b:
        return a
    if condition is FALSE:
        return b
    if condition.op is Op.NOT:
        return select(condition.args[0], b, a)
    if a.op is Op.SELECT and a.args[2] is b:
        return select(logic.all_of([condition, a.args[0]]), a.args[1], b)
    return node(Op.SELECT, dtype, (condition, a, b))


def cast(value: Expr, dtype: str) -> Expr:
    if value.dtype == dtype:
        return value
    if dtype == "bool":
        return logic.negate(Op.EQ(value, 0))
    if (
        value.op is Op.CONST
        and dtype not in HALVES
        and (dtype in FLOATS or value.dtype not in FLOATS)
    ):
        return const(value.data, dtype)
    if value.op is Op.CAST and _is_exact(value.args[0], value.dtype):
        source = value.args[0]
        if source.dtype == dtype or value.dtype not in FLOATS:
            return cast(source, dtype)
    if (value.op, value.dtype, dtype) == (Op.CAST, "float64", "float32"):
        return cast(value.args[0], dtype)
    return node(Op.CAST, dtype, (value,))


def _is_exact(value: Expr, dtype: str) -> bool:
    """Return whether `dtype` holds all that `value` can be."""
    if value.dtype in HALVES:
        return dtype == "float32"
    if value.dtype in FLOATS or dtype in FLOATS:
        return False
    if dtype in (INDEX, "int64"):
        return value.dtype != "uint64"
    if value.dtype == INDEX:
        low, high = bounds(value)
        return np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max
    return np.can_cast(value.dtype, dtype)


def reinterpret(value: Expr, dtype: str) -> Expr:
    return value if value.dtype == dtype else node(Op.REINTERPRET, dtype, (value,))


def load(tensor: Tensor, indices: Sequence[Expr | int]) -> Expr:
    """Return an element of `tensor`, in its working dtype."""
    element = node(Op.LOAD, tensor.dtype, tuple([integer(i) for i in indices]), tensor)
    return cast(element, working_dtype(tensor.dtype))


def inside(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    return logic.all_of(logic.within(i, extent) for i, extent in index.rejoined(indices, shape))


# The operations that have a canonical form of their own.
_CONSTRUCTORS: dict[Op, Callable[..., Expr]] = {
    Op.PRODUCT: lambda *factors: index.product(factors),
    Op.GE0: logic.not_negative,
    Op.EQ0: logic.is_zero,
    Op.NOT: logic.negate,
    Op.AND: lambda *conditions: logic.all_of(conditions),
    Op.OR: lambda *conditions: logic.any_of(conditions),
    Op.SELECT: select,
}
