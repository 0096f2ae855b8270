"""AKG's test harness, on opkiln: a script that uses these runs once its imports are changed."""

from opkiln.tools.harness.akg_build import mod_launch, op_build, op_build_test
from opkiln.tools.harness.akg_data import (
    cal_pad_shapes_by_strategy,
    compare_tensor,
    get_rtol_atol,
    random_gaussian,
)

__all__ = [
    "cal_pad_shapes_by_strategy",
    "compare_tensor",
    "get_rtol_atol",
    "mod_launch",
    "op_build",
    "op_build_test",
    "random_gaussian",
]
