"""Answers to Python's questions about run-time sizes, each kept as a condition for every call."""

import contextlib
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import CodeType
from typing import Any, NoReturn

import numpy as np
from tvm import tirx

from opkiln.dsl.errors import ArgumentTypeError, Error
from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import INDEX, Expr, dimension, find, walk
from opkiln.dsl.ir.numeric import evaluate, is_evaluable
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.show import show
from opkiln.dsl.te.reader.expressions import ExpressionReader

# More come only from a loop that counts up to a size, and that needs a number.
_MOST_GUARDS = 256
# The general case: sizes that are large, unlike each other, and no multiples of 2, 3, 5, 7 or 11.
_GENERAL_STEP = 2310
_FIRST_GENERAL = 5 * _GENERAL_STEP + 1

_AT_HAND = ContextVar[Mapping[str, int] | None]("sizes at hand", default=None)


class NoAnswer(ArgumentTypeError):
    """Python needs the truth or the value of something that is known only when a kernel runs."""


@contextlib.contextmanager
def sizes_at_hand(patterns: Iterable[Sequence[Any]], shapes: Iterable[Any]) -> Iterator[None]:
    """Answer questions about the dimensions that `patterns` name from `shapes`, for a while."""
    pairs = (
        pair for both in zip(patterns, shapes, strict=False) for pair in zip(*both, strict=False)
    )
    outer = _AT_HAND.set({name: size for name, size in pairs if isinstance(name, str)})
    try:
        yield
    finally:
        _AT_HAND.reset(outer)


class Guards:
    def __init__(self, variables: Mapping[str, Any], assumed: Mapping[str, int] | None = None):
        """Start with no conditions. `variables` has te's variable for each dimension."""
        self.variables = variables
        self._names = {variable.__chandle__(): name for name, variable in variables.items()}
        at_hand = _AT_HAND.get() or {}
        self.has_sizes = all(name in at_hand for name in variables)
        general = {name: _FIRST_GENERAL + i * _GENERAL_STEP for i, name in enumerate(variables)}
        self._sizes: dict[Any, int] = dict(at_hand if self.has_sizes else assumed or general)
        # Each condition that a call must meet, with the code that asked about it.
        self.conditions: dict[Expr, CodeType | None] = {}
        self.unanswered: NoAnswer | None = None

    def read(self, e: Any) -> Expr:
        """Read a TVM expression of sizes and constants. Refuse an index or a value."""
        return ExpressionReader("a size", _refuse, self._dimension, has_float64=True).exact(e)

    def truth(self, condition: Expr, asker: CodeType | None) -> bool:
        if not find(Op.DIM, condition):
            return bool(self.number(condition))
        is_formula = all(e.dtype in (INDEX, "bool") for e in walk(condition))
        if not is_formula or len(self.conditions) >= _MOST_GUARDS:
            self._refuse_number(condition)
        answer = bool(evaluate(condition, self._sizes))
        self.conditions.setdefault(condition if answer else logic.negate(condition), asker)
        return answer

    def number(self, e: Expr) -> Any:
        if find(Op.DIM, e) or not is_evaluable(e):
            self._refuse_number(e)
        return np.asarray(evaluate(e, {})).item()

    def guard_broadcast(self, operation: Any) -> None:
        """Refuse a run-time size that is 1 now, as TOPI broadcasts only a fixed size of 1."""
        if operation.tag != "broadcast" or not self.has_sizes or not self.variables:
            return
        extents = {self.read(n) for n in operation.output(0).shape}
        for size in (self.read(n) for tensor in operation.input_tensors for n in tensor.shape):
            is_one = logic.is_zero(size - 1)
            if size not in extents and find(Op.DIM, size) and self.truth(is_one, None):
                self._refuse_number(size)

    def meeting_the_assertion(self, error: Error) -> "Guards | None":
        """Return guards that answer the latest question the other way, if it raised `error`.

        So `assert n % 8 == 0` becomes a condition for each call, though it is no general case.
        """
        if self.has_sizes or not self.conditions or isinstance(error, NoAnswer):
            return None
        *earlier, latest = self.conditions
        *_, (raiser, _) = traceback.walk_tb((error.__cause__ or error).__traceback__)
        if raiser.f_code is not self.conditions[latest]:
            return None
        wanted = logic.all_of([*earlier, logic.negate(latest)])
        for name in (e.data for e in find(Op.DIM, latest)):
            candidates = self._candidates(wanted)
            meets = evaluate(wanted, {**self._sizes, name: candidates})
            if np.any(meets):
                size = int(candidates[np.argmax(meets)])
                return Guards(self.variables, {**self._sizes, name: size})
        return None

    def _candidates(self, condition: Expr) -> np.ndarray:
        """Return sizes that may meet `condition`: all small ones, and those near its numbers."""
        numbers = [e.data[1] for e in find(Op.SUM, condition)] + list(self._sizes.values())
        near = [abs(n) * scale + step for n in numbers for scale in (1, 2, 3, 4) for step in (0, 1)]
        return np.array([*range(2**16, -1, -1), *near])

    def _dimension(self, variable: tirx.Var) -> Expr:
        if variable.__chandle__() not in self._names:
            _refuse(variable)
        return dimension(self._names[variable.__chandle__()])

    def _refuse_number(self, e: Expr) -> NoReturn:
        self.unanswered = NoAnswer(
            f"Python needs {show(e)} as a number, but it is known only when the kernel runs; give "
            "the size as a number, or use te's functions on it, such as te.sqrt and te.if_then_else"
        )
        raise self.unanswered


class NotASize(NoAnswer):
    """The expression holds an index or a value."""


def _refuse(symbol: Any) -> NoReturn:
    what = f"the index or value {symbol.name}"
    if not isinstance(symbol, tirx.Var):
        what = f"a value of {symbol.op.name}"
    raise NotASize(
        f"Python's `if`, `and`, `or`, `not`, `in`, min, max, int or a lookup was applied to {what}"
        ", which differs from element to element; use te.if_then_else(condition, a, b), and "
        "te.all, te.any, te.min or te.max; to ask which symbol it is, use a.same_as(b)"
    )
