"""Make and compare arrays, under AKG's names."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.operators import arguments
from opkiln.dsl.operators.arguments import Axes
from opkiln.dsl.operators.sizes import Requirements
from opkiln.dsl.operators.windows import Padding, from_sides, slide
from opkiln.dsl.te.trace import check_dtypes, check_shapes
from opkiln.tools.measure.comparison import compare, fixed_tolerance


def compare_tensor(
    acu_output: Any,
    exp_output: Any,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> bool:
    """Return whether the shapes are equal and each element is within atol + rtol * |expected|.

    A failure is described on stderr. Two lists of arrays are compared pair by pair.
    """
    if not (rtol >= 0 and atol >= 0):
        raise ArgumentError(f"rtol is {rtol!r} and atol is {atol!r}; each must be at least 0")
    if _holds_arrays(acu_output) and _holds_arrays(exp_output):
        if len(acu_output) != len(exp_output):
            return _fail(f"there are {len(acu_output)} arrays, not {len(exp_output)}")
        pairs = zip(acu_output, exp_output, strict=True)
        verdicts = [compare_tensor(a, e, rtol, atol, equal_nan) for a, e in pairs]
        return all(verdicts)
    # AKG has no 0-d tensors, so a scalar from NumPy is compared with an array of shape (1,).
    acu_output, exp_output = np.atleast_1d(acu_output, exp_output)
    allowed = fixed_tolerance(exp_output, rtol, atol)
    comparison = compare(acu_output, exp_output, allowed, equal_nan=equal_nan)
    return comparison.ok or _fail(comparison.message)


def get_rtol_atol(
    op_name: str, dtype: Any, rtol: float = 5e-3, atol: float = 5e-3
) -> tuple[float, float]:
    """Return `rtol` and `atol`. AKG's 5e-3 allows for references that are computed in float16."""
    return rtol, atol


def get_bytes(dtype: Any) -> int:
    """Return the size of an element of `dtype`."""
    return itemsize(*check_dtypes(dtype, 1))


def get_value(val: Any, type: type) -> Any:
    """Return the number in `val` if it is a TVM constant of `type`, and otherwise `val`."""
    return getattr(val, "value", val) if isinstance(val, type) else val


def get_reduce_out_shape(
    in_shape: Sequence[int], axis: Axes = None, keepdims: bool = False
) -> list[int]:
    """Return the shape that is left by a reduction over `axis`. A scalar has the shape [1]."""
    axes = arguments.axes(axis, len(in_shape))
    kept = [(i, size) for i, size in enumerate(in_shape) if keepdims or i not in axes]
    return [1 if i in axes else size for i, size in kept] or [1]


def random_gaussian(
    size: int | Sequence[int],
    miu: float = 0,
    sigma: float = 8,
    epsilon: float = 0,
    seed: int | None = None,
) -> np.ndarray:
    """Return a float64 normal sample in which no element is closer to zero than `epsilon`."""
    if not sigma > 0:
        raise ArgumentError(f"sigma is {sigma!r}; it must be above 0")
    sample = np.random.default_rng(seed).normal(miu, sigma, arguments.shape("size", size))
    return np.where(np.abs(sample) < epsilon, np.copysign(epsilon, sample), sample)


def cal_pad_shapes_by_strategy(
    shape: Sequence[int], kernel: Sequence[int], stride: Sequence[int], strategy: Padding
) -> tuple[list[int], list[int]]:
    """Return ([top, bottom, left, right], [out_h, out_w]) for a pool over axes 2 and 3."""
    (sizes,) = check_shapes([shape])
    if len(sizes) not in (4, 5):
        raise ArgumentError(f"shape is {shape!r}; it must be NCHW or NC1HWC0, of rank 4 or 5")
    windows = slide(
        arguments.shape("shape", sizes[2:4]),
        arguments.per_axis("kernel", kernel, 2),
        arguments.per_axis("stride", stride, 2),
        (1, 1),
        from_sides(strategy),
        Requirements(),
    )
    return [side for w in windows for side in (w.before, w.after)], [w.count for w in windows]


def _holds_arrays(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(v, np.ndarray) for v in value)


def _fail(message: str) -> bool:
    print(f"compare_tensor: {message}", file=sys.stderr)
    return False
