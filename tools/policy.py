"""The policy by which a build chooses among the plans for a declaration."""

import enum
import numbers
from dataclasses import KW_ONLY, dataclass

from opkiln.dsl.errors import ArgumentError, ArgumentTypeError


class Strategy(enum.Flag):
    """Flags that combine with `|`."""

    HEURISTIC = enum.auto()  # take the plan that the rules favour, measuring nothing
    # Take the stored record, or measure and store one; with HEURISTIC, never measure.
    PROFILE = enum.auto()
    OPTIMIZED = enum.auto()  # with PROFILE: measure only the likely few
    # The same bits on every run and thread count. It overrules PROFILE: two plans may add in
    # different orders, and which is faster depends on the thread count and on chance.
    REPRODUCIBLE = enum.auto()


@dataclass(frozen=True)
class Policy:
    """A strategy, and the limits that every plan must keep to."""

    strategy: Strategy = Strategy.PROFILE | Strategy.HEURISTIC
    _: KW_ONLY
    workspace_limit: int | None = None  # in bytes
    winograd: bool = True
    tf32: bool = False  # a GPU's tensor cores may round float32 factors to 11 significant bits

    def __post_init__(self) -> None:
        if not isinstance(self.strategy, Strategy):
            raise ArgumentTypeError(
                f"strategy is {self.strategy!r}; it must be made of "
                + ", ".join(f"Strategy.{flag.name}" for flag in Strategy)
            )
        limit = self.workspace_limit
        allowed = "it must be a whole number of bytes from 0, or None"
        if isinstance(limit, bool) or not isinstance(limit, numbers.Integral | None):
            raise ArgumentTypeError(f"workspace_limit is {limit!r}; {allowed}")
        if limit is not None and limit < 0:
            raise ArgumentError(f"workspace_limit is {limit!r}; {allowed}")
        for name in ("winograd", "tf32"):
            if not isinstance(flag := getattr(self, name), bool):
                raise ArgumentTypeError(f"{name} is {flag!r}; it must be True or False")
