"""What a `te.comm_reducer` does, found from its combiner and never from its name."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opkiln.dsl.dtypes import FLOATS, HALVES
from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.ir.expr import Expr, symbol, tokens, walk
from opkiln.dsl.ir.numeric import evaluate, is_evaluable
from opkiln.dsl.ir.reductions import Reducer, builtin
from opkiln.dsl.ir.values import working_dtype
from opkiln.dsl.reader.expressions import ExpressionReader, dtype_of

# A combiner made of these sees only how its operands are ordered.
_ORDER_ONLY = ("symbol", "select", "lt", "le", "eq", "not", "and", "or", "min", "max")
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
    reducer = Reducer("custom", left, right, results, identity, reorderable=False)
    return replace(reducer, reorderable=_selects_in_any_order(reducer))


def builtin_kind(reducer: Reducer, component: int) -> str | None:
    """The built-in reducer that one value is folded by, if it is folded by itself with one."""
    result = reducer.results[component]
    if set(result.args) != {reducer.left[component], reducer.right[component]}:
        return None
    kind = {"and": "min", "or": "max"}.get(result.op, result.op)
    return kind if kind in ("add", "mul", "max", "min") else None


def is_neutral(start: Expr, kind: str, declared_dtype: str) -> bool:
    """Whether a reducer's own starting value means "nothing yet"."""
    if start is builtin(kind, start.dtype).identity[0]:
        return True
    if kind not in ("max", "min") or start.op != "const" or start.dtype not in FLOATS:
        return False
    # TVM starts from the lowest finite value, which would hide -inf.
    largest = (
        {"float16": 65504.0, "bfloat16": 3.3e38}[declared_dtype]
        if declared_dtype in HALVES
        else None
    )
    return start.data * (-1 if kind == "max" else 1) >= (largest or np.finfo(start.dtype).max)


def probes(reducer: Reducer, count: int, *, with_nan: bool = True) -> list[list[np.ndarray]]:
    """`count` operand tuples of arrays, which between them stand in every order to each other."""
    levels = [
        [0.0, 1.0, 2.0, *[np.nan] * with_nan] if operand.dtype in FLOATS else [0, 1, 2]
        for operand in reducer.left
    ]
    rows = list(itertools.product(*levels * count))
    columns = [np.array(column) for column in zip(*rows, strict=True)]
    return [columns[i * reducer.arity : (i + 1) * reducer.arity] for i in range(count)]


def combined(reducer: Reducer, e: Expr, a: Sequence[Any], b: Sequence[Any]) -> np.ndarray:
    """An expression of the reducer's operands, for arrays of them."""
    symbols = [operand.data for operand in reducer.left + reducer.right]
    return np.asarray(evaluate(e, dict(zip(symbols, [*a, *b], strict=True))))


def is_associative(reducer: Reducer) -> bool:
    """As TVM takes every reducer to be. Tried on falling positive tuples, which most allow."""
    if not all(map(is_evaluable, reducer.results)):
        return True
    draws = -np.sort(-np.random.default_rng(0).uniform(0.5, 9, (3, reducer.arity, 32)), axis=1)
    a, b, c = (
        [
            v if s.dtype in FLOATS else v.astype(int) + 1
            for v, s in zip(d, reducer.left, strict=True)
        ]
        for d in draws
    )
    return np.allclose(
        _fold(reducer, _fold(reducer, a, b), c),
        _fold(reducer, a, _fold(reducer, b, c)),
        equal_nan=True,
    )


def _fold(reducer: Reducer, a: Sequence[Any], b: Sequence[Any]) -> list[np.ndarray]:
    return [combined(reducer, result, a, b) for result in reducer.results]


def only_compares(reducer: Reducer) -> bool:
    return reducer.arity <= _LARGEST_PROBED_ARITY and all(
        part.op in _ORDER_ONLY for part in walk(*reducer.results)
    )


def _selects_in_any_order(reducer: Reducer) -> bool:
    """Whether the reducer picks one of its elements, the same one however they are grouped.

    TVM takes every reducer to be commutative, but the usual argmax is not, on ties or NaN.
    """
    if not only_compares(reducer) or not all(map(is_evaluable, reducer.identity)):
        return False

    fold = functools.partial(_fold, reducer)
    a, b, c = probes(reducer, 3)
    laws = [(fold(a, b), fold(b, a)), (fold(fold(a, b), c), fold(a, fold(b, c))), (fold(a, a), a)]
    return all(np.array_equal(x, y, equal_nan=True) for x, y in laws)
