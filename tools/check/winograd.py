"""Tolerances for Winograd, the one plan that may be less exact than its formula."""

from typing import Any

import numpy as np

from opkiln.tools.measure.comparison import SAFETY
from opkiln.tools.runtime.kernel import Kernel
from opkiln.tools.via_tvm.parts import rules_of

_RELATIVE_ERROR = 1e-5


def uses_winograd(kernel: Any) -> bool:
    return isinstance(kernel, Kernel) and "winograd" in rules_of(kernel)


def spread_of(kernel: Any) -> float:
    """Return the error for the evaluator to give each sum of products, and carry to the outputs."""
    return _RELATIVE_ERROR / SAFETY if uses_winograd(kernel) else 0.0


def winograd_error(expected: np.ndarray) -> float:
    """Return the error to allow. It follows a tile's largest values, not each element's own."""
    if expected.dtype.kind in "iub":
        return 0.0
    size = np.abs(expected.astype(np.float64))
    return _RELATIVE_ERROR * float(size.max(initial=0, where=np.isfinite(size)))
