"""Python's `bool`, `int`, `float`, `hash` and `==` of the things in a declaration.

Each function takes TVM's own method first, for the cases that keep TVM's meaning.
"""

import operator
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import ir, te, tirx, topi

from opkiln.dsl import marks
from opkiln.dsl.dtypes import FLOATS, HALVES, numpy_dtype
from opkiln.dsl.ir.values import cast
from opkiln.dsl.te.nodes import dtype_of, variables_in
from opkiln.dsl.te.tracing.guards import Guards, NoAnswer, NotASize
from opkiln.dsl.te.tracing.state import caller, current, instruction, is_library

Original = Callable[..., Any]


def is_scalar(value: Any) -> bool:
    is_number = isinstance(value, int | float | np.number | np.bool_)
    return (
        is_number or isinstance(value, te.TensorSlice | tirx.expr.ExprOp) or ir.is_prim_expr(value)
    )


def as_expression(value: Any) -> Any:
    return tirx.convert(value)


def truth(original: Original, e: Any) -> bool:
    guards, asker = current().guards, caller()
    if is_library(asker) and not (guards and guards.has_sizes):
        return original(e)
    try:
        own = guards or Guards({})
        return own.truth(cast(own.read(as_expression(e)), "bool"), asker.f_code)
    except NotASize:
        # With no guards there is no telling a size from an index, and TVM builds the result.
        if is_library(asker) or guards is None:
            return original(e)
        raise


def truth_of_comparison(original: Original, comparison: Any) -> bool:
    """Return the truth of `a == b` or `a != b`, which TVM takes for a test of identity."""
    a, b = comparison.a, comparison.b
    if not (is_scalar(a) and is_scalar(b)):
        return original(comparison)
    is_same = isinstance(a, ir.Expr | tirx.IterVar) and a.same_as(b)
    if is_same and dtype_of(as_expression(a)) not in FLOATS:
        return original(comparison)
    # `axes.index(k)` and `k in reduction_axes` ask which axis it is.
    kind, asked_by = type(a), instruction(caller())
    is_search = "CALL" in asked_by or (asked_by == "CONTAINS_OP" and kind is tirx.IterVar)
    if is_search and kind is type(b) and kind in (tirx.Var, tirx.IterVar) and not is_size(a):
        return original(comparison)
    return truth(original, comparison)


def is_size(value: Any) -> bool:
    """Return whether `value` is made of constants and run-time dimensions alone."""
    try:
        (current().guards or Guards({})).read(as_expression(value))
    except NotASize:
        return False
    return True


def has_axis(value: Any) -> bool:
    """Return whether a scalar depends on an axis of the `te.compute` that is being declared."""
    if isinstance(value, int | float | np.generic):
        return False
    e = as_expression(value)
    variables = variables_in(e.var if isinstance(e, tirx.IterVar) else e)
    if current().guards is None:  # there is no telling a size from an index
        return bool(variables)
    return not all(map(is_size, variables))


def equality(original: Original, size: Any, other: Any) -> Any:
    """Compare a fixed size with anything, where TVM refuses what is no number."""
    return original(size, other) if is_scalar(other) else NotImplemented


def is_the_number(original: Original, size: Any, value: int) -> bool:
    """Answer TOPI's `equal_const_int`, which is otherwise false for any run-time size."""
    guards = current().guards
    if is_library(caller()) or guards is None or not ir.is_prim_expr(size):
        return original(size, value)
    return guards.truth(guards.read(size.equal(value)), caller().f_code)


def number(e: Any) -> Any:
    """Return the value of `e` as a Python number."""
    if isinstance(e, tirx.IntImm):
        return e.value
    trace, e = current(), as_expression(e)
    if isinstance(e, tirx.FloatImm):
        return e.value
    guards = trace.guards or Guards({})
    return guards.number(guards.read(e))


def conversion(convert: Callable[..., Any]) -> Callable[..., Any]:
    def method(original: Original, e: Any, *more: Any) -> Any:
        is_fixed = isinstance(e, tirx.IntImm | tirx.FloatImm)
        if is_library(caller()) and not is_fixed:
            return original(e, *more)
        if convert is operator.index and not is_fixed:
            _note_probe()
        return convert(number(e), *more)

    return method


def _note_probe() -> None:
    trace, frame = current(), caller()
    if trace.guards and (trace.probe is None or trace.probe[:2] != (frame, frame.f_lasti)):
        trace.probe = frame, frame.f_lasti, trace.guards.unanswered


def forgive_probe() -> None:
    """Forget that the call under way asked for a size as a number, as it has taken the symbol.

    PyTorch's parser tries `__index__` on an argument before it hands the call over.
    """
    trace = current()
    if trace.guards and trace.probe:
        (asker, place, earlier), trace.probe = trace.probe, None
        if asker.f_lasti == place and any(f is asker for f, _ in traceback.walk_stack(None)):
            trace.guards.unanswered = earlier


def hash_of(original: Original, e: Any) -> int:
    """Hash a key of a dict or a set by its value, as `==` is asked only of equal hashes.

    A symbol has no value, and is a key only as itself. Looking one up that was never stored, as in
    `i in {0, 2}`, is refused when the trace ends.
    """
    trace, frame = current(), caller()
    if not ir.is_prim_expr(e) or trace.guards is None or is_library(frame):
        return original(e)
    try:
        return hash(number(e))
    except NoAnswer as refusal:
        if trace.guards.has_sizes and not isinstance(refusal, NotASize):
            raise
        asked_by = instruction(frame)
        is_get = "CALL" in asked_by and "get" in frame.f_code.co_names
        if is_get or asked_by in ("CONTAINS_OP", "BINARY_SUBSCR", "BINARY_OP"):
            trace.lookups[e.__chandle__()] = e, refusal
        else:
            trace.keys[e.__chandle__()] = e
        return original(e)


def comparison_of_tensors(name: str) -> Callable[..., Any]:
    """Return the method that compares element by element, for one of TOPI's comparisons."""

    def method(original: Original, tensor: te.Tensor, other: Any) -> Any:
        if is_library(caller()) or isinstance(other, str | None):
            return original(tensor, other)
        if not (isinstance(other, te.Tensor) or is_scalar(other)):
            is_identity = name in ("equal", "not_equal")
            return _OnlyTruth(name == "not_equal") if is_identity else NotImplemented
        if isinstance(other, float) and str(tensor.dtype) in HALVES:
            with np.errstate(over="ignore"):
                other = float(numpy_dtype(str(tensor.dtype)).type(other))
        if not isinstance(other, te.Tensor) or name not in ("equal", "not_equal"):
            return getattr(topi, name)(tensor, other)
        # `tensor in tensors` still asks which tensor it is.
        answer = (operator.truth if name == "equal" else operator.not_)(tensor.same_as(other))
        try:
            result = getattr(topi, name)(tensor, other)
        except RuntimeError:
            return _OnlyTruth(answer)
        is_one_value = all(isinstance(n, tirx.IntImm) and n.value == 1 for n in result.shape)
        is_test = is_one_value and instruction(caller()) == "COMPARE_OP"
        return result if is_test and not tensor.same_as(other) else marks.with_truth(result, answer)

    return method


def truth_of_tensor(original: Original, tensor: te.Tensor) -> bool:
    if (answer := marks.mark_of(tensor, marks.TRUTH)) is not None:
        return bool(answer)
    raise NoAnswer(
        f"Python's `if`, `and`, `or` or `not` was applied to the tensor {tensor.op.name}, whose "
        "values are known only when the kernel runs; use te.if_then_else(condition, a, b) in a "
        "te.compute, or `is None` to ask whether a tensor was given"
    )


class _OnlyTruth:
    """The `==` of a tensor and what does not broadcast with it. Using it as values is an error."""

    def __init__(self, answer: bool) -> None:
        self._answer = answer

    def __bool__(self) -> bool:
        return self._answer
