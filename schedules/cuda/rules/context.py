"""What a rule is given."""

from collections.abc import Callable
from dataclasses import dataclass

from opkiln.dsl.ir.expr import ONE, Expr
from opkiln.dsl.ir.graph import Stage
from opkiln.schedules.cuda.kernels import Kernel
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.gpu import Gpu
from opkiln.schedules.interface.limits import Limits

# The kernels that compute a stage, or why the rule does not apply.
Rule = Callable[["Context", Stage], list[Kernel] | str]

BLOCK_SIZES = (64, 128, 256, 512)
# What a run-time length is taken to be when a reduction is shared out.
LONG = 1024


@dataclass(frozen=True)
class Context:
    gpu: Gpu
    limits: Limits
    choices: Choices
    is_frugal: bool  # no rule may store partial results


def real_axes(stage: Stage) -> list[Expr]:
    return [axis for axis in stage.axes if axis.extent is not ONE]


def power_of_two(size: int, least: int, most: int) -> int:
    """The smallest one that holds `size`, kept within the bounds."""
    return max(least, min(1 << max(size - 1, 0).bit_length(), most))
