"""The laws of a `te.comm_reducer`, each shown from its combiner and never assumed.

TVM takes every reducer to be associative and commutative. Here one is folded in order, from its
identity, unless a law allows more.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opkiln.dsl.dtypes import FLOATS, HALVES
from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.ir.expr import FALSE, Expr, symbol, tokens, walk
from opkiln.dsl.ir.numeric import evaluate, is_evaluable
from opkiln.dsl.ir.ops import Law, Op
from opkiln.dsl.ir.reductions import Reducer, builtin
from opkiln.dsl.ir.values import const, select, working_dtype
from opkiln.dsl.te.nodes import dtype_of
from opkiln.dsl.te.reader.expressions import ExpressionReader

_LARGEST_PROBED_ARITY = 2


def read_reducer(combiner: Any, reader: ExpressionReader) -> Reducer:
    dtypes = [working_dtype(dtype_of(operand)) for operand in combiner.lhs]
    left, right = (tuple(symbol(side, dtype) for dtype in dtypes) for side in "ab")
    reader.variables.update(zip([*combiner.lhs, *combiner.rhs], left + right, strict=True))
    results = tuple(reader.value(result) for result in combiner.result)
    identity = tuple(reader.value(element) for element in combiner.identity_element)
    if any(e.reads or not e.free <= tokens(left + right) for e in results + identity):
        raise UnsupportedError(
            f"the reducer of stage {reader.stage} uses a tensor or an axis; it may only combine "
            "its operands, so move the rest into the reduced expression"
        )
    reducer = Reducer(None, left, right, results, identity, reorderable=False)
    return replace(reducer, reorderable=_selects_in_any_order(reducer))


def builtin_kind(reducer: Reducer, component: int) -> Op | None:
    """Return the built-in reducer that folds one of the values by itself, if there is one."""
    result = reducer.results[component]
    if set(result.args) != {reducer.left[component], reducer.right[component]}:
        return None
    kind = {Op.AND: Op.MIN, Op.OR: Op.MAX}.get(result.op, result.op)
    return kind if kind in (Op.ADD, Op.MUL, Op.MAX, Op.MIN) else None


def is_neutral(start: Expr, kind: Op, declared_dtype: str) -> bool:
    """Return whether a reducer's own starting value means "nothing yet"."""
    if start is builtin(kind, start.dtype).identity[0]:
        return True
    if kind not in (Op.MAX, Op.MIN) or start.op is not Op.CONST or start.dtype not in FLOATS:
        return False
    # TVM starts from the lowest finite value, which would hide -inf.
    largest = (
        {"float16": 65504.0, "bfloat16": 3.3e38}[declared_dtype]
        if declared_dtype in HALVES
        else None
    )
    return start.data * (-1 if kind is Op.MAX else 1) >= (largest or np.finfo(start.dtype).max)


def probes(reducer: Reducer, count: int, *, with_nan: bool = True) -> list[list[np.ndarray]]:
    """Return `count` tuples of operand arrays that cover every ordering of the operands."""
    # Values of one dtype may be compared with each other, so each needs a level of its own.
    dtypes = [operand.dtype for operand in reducer.left]
    ranks = [range(max(3, count * dtypes.count(dtype))) for dtype in dtypes]
    levels = [
        np.array([*rank, *[np.nan] * (with_nan and dtype in FLOATS)], dtype)
        for rank, dtype in zip(ranks, dtypes, strict=True)
    ]
    columns = [grid.ravel() for grid in np.meshgrid(*levels * count)]
    return [columns[i * reducer.arity : (i + 1) * reducer.arity] for i in range(count)]


def combined(reducer: Reducer, e: Expr, a: Sequence[Any], b: Sequence[Any]) -> np.ndarray:
    """Evaluate an expression of the reducer's operands on arrays of them."""
    symbols = [operand.data for operand in reducer.left + reducer.right]
    return np.asarray(evaluate(e, dict(zip(symbols, [*a, *b], strict=True))))


def from_start(reducer: Reducer) -> Reducer:
    """Return a reducer of (*element, *start, True) that folds from `start`, not the identity.

    Its last value tells whether it has met an element.
    """
    dtypes = [*(operand.dtype for operand in reducer.left * 2), "bool"]
    left, right = (tuple(symbol(side, dtype) for dtype in dtypes) for side in "ab")
    count = reducer.arity
    so_far = [select(left[-1], left[i], right[count + i]) for i in range(count)]
    results = (*reducer.combine(so_far, right[:count]), *left[count:-1], right[-1])
    return Reducer(None, left, right, results, (*reducer.identity * 2, FALSE), reorderable=False)


def is_log_sum_exp(reducer: Reducer) -> bool:
    """Return whether the combiner is log(exp(a) + exp(b)), however it guards against overflow.

    It may branch only on the order of a and b and on infinities. On each side of a == b it is then
    analytic, and so equal to that function everywhere if it is at scattered points.
    """
    (a, *others), b, result = reducer.left, reducer.right[0], reducer.results[0]
    if others or a.dtype not in FLOATS or not is_evaluable(result):
        return False
    ordered = {a, b}  # values that are a, b, their size or an infinity, as the order decides
    gaps = {const(0, a.dtype)}  # likewise for 0 and the difference of the two
    for e in walk(result):
        parts = {part for part in e.args if part.dtype != "bool"}
        sizes = {part.args[0] if part.op is Op.FABS else part for part in parts}
        is_infinity = e.op is Op.CONST and np.isinf(e.data)
        if is_infinity or (e.op in (Op.SELECT, Op.MIN, Op.MAX) and parts <= ordered):
            ordered.add(e)
        elif e.op is Op.SUB and parts <= ordered:
            gaps.add(e)
        elif e.op is Op.FABS and not parts <= ordered | gaps:
            return False
        elif e.op in (Op.LT, Op.LE, Op.EQ, Op.MIN, Op.MAX):
            is_infinity_test = sizes <= ordered and any(part.op is Op.CONST for part in parts)
            if not (parts <= ordered or parts <= gaps or is_infinity_test):
                return False
        elif e.op is not Op.FABS and not e.op.row.laws & (Law.ANALYTIC | Law.ORDER_ONLY):
            return False
    x, y = np.meshgrid(*[np.array([-60, -17.3, -2.1, -0.4, 0, 0.7, 3.9, 11.2, 60])] * 2)
    actual = combined(reducer, result, [x], [y])
    return np.allclose(actual, np.logaddexp(x, y), rtol=1e-12, atol=1e-12)


def _fold(reducer: Reducer, a: Sequence[Any], b: Sequence[Any]) -> list[np.ndarray]:
    return [combined(reducer, result, a, b) for result in reducer.results]


def only_compares(reducer: Reducer) -> bool:
    return reducer.arity <= _LARGEST_PROBED_ARITY and all(
        Law.ORDER_ONLY in part.op.row.laws for part in walk(*reducer.results)
    )


def _selects_in_any_order(reducer: Reducer) -> bool:
    """Return whether the reducer picks one element, the same one however they are grouped.

    It only compares, so trying every order of three elements is a proof. The usual argmax fails
    it, on ties or NaN.
    """
    if not only_compares(reducer) or not all(map(is_evaluable, reducer.identity)):
        return False

    fold = functools.partial(_fold, reducer)
    a, b, c = probes(reducer, 3)
    laws = [(fold(a, b), fold(b, a)), (fold(fold(a, b), c), fold(a, fold(b, c))), (fold(a, a), a)]
    return all(
        np.array_equal(x, y, equal_nan=True) for law in laws for x, y in zip(*law, strict=True)
    )
