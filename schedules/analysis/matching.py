"""What a rule's `match` returns when it declines, and the decisions that it may look at."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from opkiln.schedules.interface.choices import Choices

Config = TypeVar("Config")


@dataclass(frozen=True)
class Decision(Generic[Config]):
    """The arguments of `Choices.pick`, for a config that decides whether a rule applies at all."""

    name: str
    heuristic: Config
    options: Mapping[str, Sequence[Any]]

    def take(self, choices: Choices) -> Config:
        return choices.pick(self.name, self.heuristic, **self.options)

    def preview(self, choices: Choices) -> Config:
        """Return what `take` would, without recording anything."""
        return self.take(copy.deepcopy(choices)) if choices.given else self.heuristic


@dataclass(frozen=True)
class Declined:
    reason: str  # completes "rule ...: declined, as"
    # The decision that ruled the rule out. The plan records it, so that a tuner can change it.
    decision: Decision[Any] | None = None
