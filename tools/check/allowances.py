"""Tolerances for the plans that may be less exact than their formula: Winograd, and halves."""

from typing import Any

import numpy as np

from opkiln.tools.measure.comparison import SAFETY
from opkiln.tools.runtime.kernel import Kernel
from opkiln.tools.via_tvm.parts import rules_of

_RELATIVE_ERROR = 1e-5


def uses_winograd(kernel: Any) -> bool:
    return isinstance(kernel, Kernel) and "winograd" in rules_of(kernel)


def allowances(kernel: Any) -> dict[str, Any]:
    """Return the errors that the evaluator is to give each sum of products, and carry on."""
    rules = rules_of(kernel) if isinstance(kernel, Kernel) else frozenset()
    spread = _RELATIVE_ERROR / SAFETY if "winograd" in rules else 0.0
    return {"spread": spread, "rounds_factors": "halves" in rules}


def winograd_error(expected: np.ndarray) -> float:
    """Return the error to allow. It follows a tile's largest values, not each element's own."""
    if expected.dtype.kind in "iub":
        return 0.0
    size = np.abs(expected.astype(np.float64))
    return _RELATIVE_ERROR * float(size.max(initial=0, where=np.isfinite(size)))
