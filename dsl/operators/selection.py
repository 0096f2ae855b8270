"""The reducer that finds an extreme value together with its index."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from opkiln.dsl.dtypes import FLOATS

Pair = Sequence[tirx.Expr]


def selector(*, largest: bool = True, first: bool = True) -> Callable[..., Any]:
    """Return a commutative reducer of (value, index) pairs with distinct, non-negative indices.

    NaN beats every number. Among equal values, or NaNs, the lowest index wins if `first`, else
    the highest. The identity loses every tie, so a real element is always the one selected.
    """

    def combine(a: Pair, b: Pair) -> Pair:
        better = a[0] > b[0] if largest else a[0] < b[0]
        wins_tie = a[1] < b[1] if first else a[1] > b[1]
        wins = tirx.any(better, tirx.all(a[0].equal(b[0]), wins_tie))
        if str(a[0].ty.dtype) in FLOATS:
            wins = tirx.any(
                wins, tirx.all(is_nan(a[0]), tirx.any(tirx.Not(is_nan(b[0])), wins_tie))
            )
        return tirx.Select(wins, a[0], b[0]), tirx.Select(wins, a[1], b[1])

    def identity(value_dtype: Any, index_dtype: Any) -> Pair:
        if str(value_dtype) in FLOATS:
            worst = tirx.const(float("-inf" if largest else "inf"), value_dtype)
        else:
            worst = te.min_value(value_dtype) if largest else te.max_value(value_dtype)
        return worst, te.max_value(index_dtype) if first else tirx.const(-1, index_dtype)

    return te.comm_reducer(combine, identity, name="argmax" if largest else "argmin")


def is_nan(value: tirx.Expr) -> tirx.Expr:
    # te.isnan refuses bfloat16.
    return te.isnan(value.astype("float32") if str(value.ty.dtype) == "bfloat16" else value)
