"""The machines on which a search times its candidates."""

from collections.abc import Iterator, Sequence
from typing import Any

from opkiln.tools.measure.worker import Worker, share_out
from opkiln.tools.tuning.stopwatch import Race


class Runners:
    """A worker for each machine that can run races. There is none once every machine is lost."""

    def __init__(self, workers: list[Worker]) -> None:
        self.workers = workers

    def run(
        self, races: Sequence[Race], seconds: float, deadline: float
    ) -> Iterator[tuple[Race, Any]]:
        """Yield each race with its times or a `Failure`. For the limits, see `share_out`."""
        for _, race, outcome in share_out(self.workers, races, seconds, deadline):
            yield race, outcome
