"""A NumPy evaluator of raw `te`, in float64. It shares no code with the compiler that it checks.

Beside each value it can give how far a correct kernel of the declared dtypes may stray from it.
"""

from opkiln.dsl.evaluator.stages import Evaluator, evaluate
from opkiln.dsl.evaluator.values import Estimate

__all__ = ["Estimate", "Evaluator", "evaluate"]
