"""Whether two kernels of one declaration agree, as far as the order of their sums lets them."""

from collections.abc import Sequence

import numpy as np

from opkiln.tools.check.comparison import compare, fixed_tolerance
from opkiln.tools.check.reference import typical_size

# As a part of an element's size plus the typical size in its array.
_TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-4, "float64": 1e-11}


def disagreement(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> str:
    """The first difference, or "" if there is none."""
    for position, (result, due) in enumerate(zip(actual, expected, strict=True)):
        if result.tobytes() == due.tobytes():
            continue
        part = _TOLERANCES.get(due.dtype.name, 0.0)
        comparison = compare(result, due, fixed_tolerance(due, part, part * typical_size(due)))
        if not comparison.ok:
            return f"in output {position}, {comparison.message}"
    return ""
