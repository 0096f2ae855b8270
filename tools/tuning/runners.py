"""Where races are run."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from opkiln.tools.measure.worker import share_out
from opkiln.tools.tuning.stopwatch import Experiment, Race, stopwatch_worker


class Stations(Protocol):
    @property
    def count(self) -> int:
        """How many races can run at once; 0 once every machine is lost."""

    def run(
        self, races: Sequence[Race], seconds: float, deadline: float
    ) -> Iterator[tuple[Race, Any]]:
        """Each race with its times or a `Failure`. For the limits, see `share_out`."""

    def close(self) -> None: ...


class ThisMachine:
    count = 1

    def __init__(self, experiment: Experiment) -> None:
        self._worker = stopwatch_worker(experiment)

    def run(
        self, races: Sequence[Race], seconds: float, deadline: float
    ) -> Iterator[tuple[Race, Any]]:
        for _, race, outcome in share_out([self._worker], races, seconds, deadline):
            yield race, outcome

    def close(self) -> None:
        self._worker.close()
