"""Compare an array with the expected one, and say how many elements differ, how far and where."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.evaluator import Estimate
from opkiln.dsl.evaluator.values import distance, rounding_error

# The evaluator's bound is of first order, and the evaluator rounds too.
SAFETY = 2
# The tolerance of an element that may be any number, but no NaN or infinity.
ANY_FINITE = float(np.finfo(np.float64).max)
# How far reordering a sum may move it, as a part of its size plus the typical size in its array.
_REORDERING = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-4, "float64": 1e-11}


@dataclass(frozen=True)
class Comparison:
    ok: bool
    error: float  # of the element that uses the most of its tolerance
    allowed: float  # for that element
    message: str = ""  # of a failure

    @property
    def ratio(self) -> float:
        if not self.error:
            return 0.0
        return self.error / self.allowed if self.allowed else float("inf")


def fixed_tolerance(expected: np.ndarray, rtol: float, atol: float) -> np.ndarray:
    """Return atol + rtol * |expected|. A NaN or an infinity is matched only by itself."""
    size = np.abs(np.asarray(expected, np.float64))
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(size), atol + rtol * size, 0.0)


def derived_tolerance(estimate: Estimate, dtype: str) -> np.ndarray:
    """Return the error of the arithmetic, and of rounding the result to `dtype`."""
    if dtype not in FLOATS:
        return estimate.error
    with np.errstate(over="ignore", invalid="ignore"):
        size = np.abs(estimate.values) + estimate.error
        allowed = SAFETY * (estimate.error + rounding_error(size, dtype))
    # However ill-conditioned, what is finite step by step is finite in a right kernel.
    is_finite = estimate.stepwise is not None and np.isfinite(estimate.stepwise)
    return np.where(allowed < ANY_FINITE, allowed, np.where(is_finite, ANY_FINITE, np.inf))


def compare(actual: Any, expected: Any, allowed: Any, *, equal_nan: bool = True) -> Comparison:
    """Compare `actual` with `expected`: each element must be within `allowed`."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        message = f"the shape is {actual.shape}, where {expected.shape} is expected"
        return Comparison(False, float("inf"), 0.0, message)
    if actual.size == 0:
        return Comparison(True, 0.0, 0.0)
    error = distance(actual, expected)
    if actual.dtype.kind in "iu" and expected.dtype.kind in "iu":
        # float64 cannot tell large neighbours apart.
        error = np.maximum(error, actual != expected)
    if not equal_nan:
        error = np.where(np.isnan(expected.astype(np.float64)), np.inf, error)
    allowed = np.broadcast_to(allowed, error.shape)
    if (is_open := allowed == np.float64(ANY_FINITE)).any():
        error = np.where(is_open, np.where(np.isfinite(actual), 0.0, np.inf), error)
        allowed = np.where(is_open, 0.0, allowed)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        used = np.fmax(error / allowed, 0.0)
    index = tuple(map(int, np.unravel_index(np.argmax(used), error.shape)))
    wrong = error > allowed
    if not wrong.any():
        return Comparison(True, float(error[index]), float(allowed[index]))
    if np.isinf(used[index]):
        largest = np.argmax(np.where(np.isinf(used), error, 0.0))
        index = tuple(map(int, np.unravel_index(largest, error.shape)))
    wanted = f"{_show(expected[index])} is expected (off by {error[index]:.3g}, "
    wanted += f"allowed {allowed[index]:.3g})"
    if is_open[index]:
        wanted = "the declaration is finite in its own dtype"
    message = (
        f"{np.count_nonzero(wrong):,} of {wrong.size:,} elements differ, {locate(wrong)}. "
        f"The worst is at {list(index)}: {_show(actual[index])}, where {wanted}"
    )
    return Comparison(False, float(error[index]), float(allowed[index]), message)


def locate(wrong: np.ndarray) -> str:
    """Describe the pattern that the marked elements make: a border, a tail, one channel."""
    if wrong.all():
        return "everywhere"
    places = []
    for axis, extent in enumerate(wrong.shape):
        hit = wrong.any(axis=tuple(other for other in range(wrong.ndim) if other != axis))
        if not hit.all() and (place := _along(np.flatnonzero(hit), extent)):
            places.append(f"{place} of axis {axis}")
    if places:
        return "all " + " and ".join(places)
    for axis in range(wrong.ndim - 1):
        interior = wrong[(slice(None),) * axis + (slice(1, -1), slice(1, -1))]
        if interior.size and not interior.any():
            return f"all on the border of axes {axis} and {axis + 1}"
    if len(flat := np.flatnonzero(wrong)) == wrong.size - flat[0]:
        return "all in the tail of the array"
    return "scattered"


def _along(hits: np.ndarray, extent: int) -> str:
    first, last = int(hits[0]), int(hits[-1])
    span = f"index {first}" if first == last else f"indices {first} to {last}"
    if last - first + 1 == len(hits):
        if last == extent - 1:
            return f"in the tail ({span})"
        return f"at the start ({span})" if first == 0 else f"at {span}"
    if list(hits) == [0, extent - 1]:
        return "at the two ends"
    step = int(hits[1]) - first
    if len(hits) > 2 and list(hits) == list(range(first % step, extent, step)):
        return f"at indices {first}, {first + step}, {first + 2 * step}, ..."
    return ""


def _show(element: Any) -> str:
    return str(element) if element.dtype.kind in "iub" else f"{float(element):.9g}"


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def typical_size(values: np.ndarray) -> float:
    """Return the root mean square of the finite elements."""
    finite = values[np.isfinite(values)].astype(np.float64, copy=False)
    return float(np.linalg.norm(finite) / np.sqrt(max(finite.size, 1)))


def disagreement(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> str:
    """Describe how two kernels' results differ beyond the order of their sums, or return ""."""
    for position, (result, wanted) in enumerate(zip(actual, expected, strict=True)):
        if result.tobytes() == wanted.tobytes():
            continue
        part = _REORDERING.get(wanted.dtype.name, 0.0)
        allowed = fixed_tolerance(wanted, part, part * typical_size(wanted))
        if not (comparison := compare(result, wanted, allowed)).ok:
            return f"in output {position}, {comparison.message}"
    return ""
