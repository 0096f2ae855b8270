"""Folding a block of terms, one row per output element, into a running result."""

import numpy as np
from tvm import tirx

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.evaluator import values
from opkiln.dsl.evaluator.tape import Context, Tape
from opkiln.dsl.evaluator.values import Value

# A kernel adds at most this many terms in a row, so the error of a longer sum stops growing.
_LONGEST_RUN = 4096
# Independent errors add in quadrature; this many deviations are allowed for.
_DEVIATIONS = 8


class Reducer:
    def __init__(self, reduction: tirx.Reduce, rounds: bool) -> None:
        combiner = reduction.combiner
        self.combine = Tape([*combiner.lhs, *combiner.rhs], list(combiner.result), rounds)
        self._dtype = str(reduction.source[0].ty.dtype)
        # Any other reducer may lack every law, so it takes its terms one by one.
        self.is_associative = _plain_kind(combiner) is not None
        self._kind = _plain_kind(combiner) if self._dtype in FLOATS else None
        self.identity = list(combiner.identity_element)
        if self._kind in (tirx.Max, tirx.Min):
            # TVM starts from the last finite number, which would hide an infinity.
            start = getattr(self.identity[0], "value", 0.0)
            if abs(start) >= tirx.max_value(self._dtype).value:
                self.identity = [tirx.const(float(np.copysign(np.inf, start)), self._dtype)]

    @property
    def is_float32_sum(self) -> bool:
        return self._kind is tirx.Add and values.working_type(self._dtype) == "float32"

    def fold(
        self, context: Context, state: list[Value], terms: list[Value], present: Value
    ) -> list[Value]:
        """Combine the column `state`, in order, with the `terms` that are `present`."""
        shape = present.data.shape
        if self._kind is tirx.Add:
            term = values.select(present, terms[0], Value(np.float64(0)))
            return self.combine.run(context, [*state, self._sum(context, term)])
        terms = [_spread(term, shape) for term in terms]
        present = _spread(present, shape)
        while self.is_associative and present.data.shape[1] > 1:
            terms, present = self._halve(context, terms, present)
        for column in np.arange(present.data.shape[1])[:, None]:
            step = [_columns(term, column) for term in terms]
            state = self._merge(context, state, step, _columns(present, column))
        return state

    def _halve(
        self, context: Context, terms: list[Value], present: Value
    ) -> tuple[list[Value], Value]:
        """Combine neighbours."""
        width = present.data.shape[1]
        even = np.arange(0, width, 2)
        odd = np.minimum(even + 1, width - 1)
        left, right = ([_columns(term, side) for term in terms] for side in (even, odd))
        has_left = _columns(present, even)
        has_right = values.select(Value(odd > even), _columns(present, odd), Value(np.False_))
        merged = self._merge(context, left, right, has_right)
        either = values.select(has_left, Value(np.True_), has_right)
        shape = has_left.data.shape
        results = [values.select(has_left, a, b) for a, b in zip(merged, right, strict=True)]
        return [_spread(result, shape) for result in results], _spread(either, shape)

    def _merge(
        self, context: Context, left: list[Value], right: list[Value], has_right: Value
    ) -> list[Value]:
        both = self.combine.run(context, [*left, *right])
        return [values.select(has_right, a, b) for a, b in zip(both, left, strict=True)]

    def _sum(self, context: Context, term: Value) -> Value:
        dtype = context.mode.working_type(self._dtype)
        accumulator = dtype if context.mode.stepwise else "float64"
        total = term.data.sum(axis=1, keepdims=True, dtype=accumulator).astype(np.float64)
        if not context.mode.bounded:
            return Value(total)
        size = np.where(np.isfinite(term.data), np.abs(term.data), 0.0)
        run = np.sqrt(np.minimum(np.count_nonzero(size, axis=1, keepdims=True), _LONGEST_RUN))
        # Partial sums wander like the terms' norm, and drift like their total.
        partial = _norm(size) + np.where(np.isfinite(total), np.abs(total), 0.0)
        error = values.rounding_error(size.sum(axis=1, keepdims=True), dtype)
        error = error + run * values.rounding_error(partial, dtype)
        if term.error is not None:
            carried = np.broadcast_to(term.error, size.shape)
            error = error + np.fmin(
                carried.sum(axis=1, keepdims=True), _DEVIATIONS * _norm(carried)
            )
        return Value(total, error)


def _plain_kind(combiner: tirx.CommReducer) -> type | None:
    """Return Add, Mul, Max or Min, if the combiner is just that of its two operands."""
    result, *others = combiner.result
    if others or not isinstance(result, tirx.Add | tirx.Mul | tirx.Max | tirx.Min):
        return None
    return type(result) if {result.a, result.b} == {*combiner.lhs, *combiner.rhs} else None


def _norm(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(rows).sum(axis=1, keepdims=True))


def _spread(value: Value, shape: tuple[int, ...]) -> Value:
    error = None if value.error is None else np.broadcast_to(value.error, shape)
    return Value(np.broadcast_to(value.data, shape), error)


def _columns(value: Value, columns: np.ndarray) -> Value:
    return Value(value.data[:, columns], None if value.error is None else value.error[:, columns])
