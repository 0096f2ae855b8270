"""Making and comparing arrays, under AKG's names."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.operators import arguments
from opkiln.dsl.operators.sizes import Requirements
from opkiln.dsl.operators.windows import Padding, from_sides, slide
from opkiln.dsl.trace import check_dtypes, check_shapes
from opkiln.tools.check.comparison import compare, fixed_tolerance
from opkiln.tools.harness import tolerances


def compare_tensor(
    acu_output: Any,
    exp_output: Any,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> bool:
    """Whether the shapes are equal and each element is within atol + rtol * |expected|.

    A failure is described on stderr. Two lists of arrays are compared pair by pair.
    """
    if not (rtol >= 0 and atol >= 0):
        raise ArgumentError(f"rtol is {rtol!r} and atol is {atol!r}; each must be at least 0")
    if _holds_arrays(acu_output) and _holds_arrays(exp_output):
        if len(acu_output) != len(exp_output):
            return _fail(f"there are {len(acu_output)} arrays, where {len(exp_output)} are due")
        pairs = zip(acu_output, exp_output, strict=True)
        verdicts = [compare_tensor(a, e, rtol, atol, equal_nan) for a, e in pairs]
        return all(verdicts)
    allowed = fixed_tolerance(exp_output, rtol, atol)
    comparison = compare(acu_output, exp_output, allowed, equal_nan=equal_nan)
    return comparison.ok or _fail(comparison.message)


def get_rtol_atol(
    op_name: str, dtype: Any, rtol: float = 5e-3, atol: float = 5e-3
) -> tuple[float, float]:
    """The tolerance table's row for this operator and dtype, or else `rtol` and `atol`."""
    (name,) = check_dtypes(dtype.lower() if isinstance(dtype, str) else dtype, 1)
    return tolerances.lookup(op_name.lower(), name) or (rtol, atol)


def random_gaussian(
    size: int | Sequence[int],
    miu: float = 0,
    sigma: float = 8,
    epsilon: float = 0,
    seed: int | None = None,
) -> np.ndarray:
    """A float64 normal sample in which no element is closer to zero than `epsilon`."""
    if not sigma > 0:
        raise ArgumentError(f"sigma is {sigma!r}; it must be above 0")
    sample = np.random.default_rng(seed).normal(miu, sigma, arguments.shape("size", size))
    return np.where(np.abs(sample) < epsilon, np.copysign(epsilon, sample), sample)


def cal_pad_shapes_by_strategy(
    shape: Sequence[int], kernel: Sequence[int], stride: Sequence[int], strategy: Padding
) -> tuple[list[int], list[int]]:
    """([top, bottom, left, right], [out_h, out_w]) for a pool over axes 2 and 3 of `shape`."""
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
