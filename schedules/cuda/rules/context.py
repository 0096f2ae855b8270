"""What a rule may read, and what a rule is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from opkiln.dsl.ir.graph import Stage
from opkiln.schedules.analysis.matching import Decision
from opkiln.schedules.cuda.kernels import Kernel
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.gpu import Gpu
from opkiln.schedules.interface.limits import Limits


@dataclass(frozen=True)
class Context:
    gpu: Gpu
    limits: Limits
    is_frugal: bool  # no rule may store partial results
    preview: Callable[[Decision[Any]], Any]  # gives the config that a decision would get
    # Whether a rule that stored configs may not know of can be used: no whole config omits it.
    may_add: Callable[[str], bool]
    # A chain's product must have the same bits wherever it is computed: no tensor cores for it.
    is_ordered: bool = False
    sweeps_by_warpgroups: bool = False


class Rule(Protocol):
    """A module with a pure `match`, and an `apply` that turns any match into kernels."""

    def match(self, context: Context, stage: Stage) -> object: ...
    def apply(
        self, context: Context, choices: Choices, stage: Stage, found: Any
    ) -> list[Kernel]: ...
