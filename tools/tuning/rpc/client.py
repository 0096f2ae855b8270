"""The servers of one key on a tracker, as the runners of a search."""

import functools
import json
import socket
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from tvm import rpc

from opkiln.dsl.errors import ArgumentError, ExecutionError
from opkiln.targets.interface.target import Target
from opkiln.tools.measure.worker import Failure, Worker, share_out
from opkiln.tools.tuning.rpc import messages
from opkiln.tools.tuning.runners import Runners
from opkiln.tools.tuning.stopwatch import Experiment, Race

_CONNECTING_SECONDS = 30
_SETTLING_SECONDS = 1.0  # for the servers of a search that has just ended to be free again
_NETWORK_SECONDS = 5  # on top of a race's own patience, which the server enforces


class Servers(Runners):
    """Remote runners. Each blocking call is made in a worker, which fails if its server is lost."""

    def __init__(self, address: Any, like: Target) -> None:
        """Find the servers. `self.target` is theirs, and must be of the same kind as `like`."""
        tracker, _, self._key = str(address).partition("/")
        if not self._key:
            raise ArgumentError(f"rpc is {address!r}; it must be HOST:PORT/KEY")
        self._tracker = messages.parse_address(tracker, "the tracker")
        super().__init__([])
        with Worker(lambda: self._survey) as scout:
            found = scout.call(None, _CONNECTING_SECONDS)
        if isinstance(found, Failure):
            raise ExecutionError(f"the servers at {address} cannot be used: {found.cause}")
        self._free, description = found
        try:
            self.target = messages.parse_target(description, like)
        except ValueError:
            raise ArgumentError(f"the servers at {address} are of another kind of target") from None

    def open(self, experiment: Experiment) -> Self:
        start = functools.partial(self._session, experiment)
        self.workers = [Worker(start) for _ in range(self._free)]
        return self

    def run(
        self, races: Sequence[Race], seconds: float, deadline: float
    ) -> Iterator[tuple[Race, Any]]:
        """Run the races on the servers. A lost server's race goes to another."""
        waiting = [(race, seconds) for race in races]
        while waiting and self.workers and time.monotonic() < deadline:
            jobs, waiting = waiting[: len(self.workers)], waiting[len(self.workers) :]
            patience = seconds + _NETWORK_SECONDS
            # A race may pass the deadline, as cutting it short would cost the server's session.
            for worker, job, reply in share_out(self.workers, jobs, patience, float("inf")):
                if isinstance(reply, Failure):
                    self.workers.remove(worker)
                    waiting.append(job)
                    message = f"a server of the key {self._key} is lost: {reply.cause}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
                else:
                    yield job[0], Failure(**reply) if isinstance(reply, dict) else reply

    def _survey(self, _: None) -> tuple[int, str]:
        """Return how many servers to use, and the description of one."""
        socket.create_connection(self._tracker).close()  # TVM would try again for a minute
        tracker, end = rpc.connect_tracker(*self._tracker), time.monotonic() + _SETTLING_SECONDS
        while True:
            summary = tracker.summary()
            keys = [server["key"].removeprefix("server:") for server in summary["server_info"]]
            free = summary["queue_info"].get(self._key, {}).get("free", 0)
            if 0 < keys.count(self._key) <= free or time.monotonic() > end:
                break
            time.sleep(_SETTLING_SECONDS / 20)
        if self._key not in keys:
            raise ExecutionError(f"none has that key; there are {sorted(set(keys))}")
        try:
            describe = tracker.request(self._key).get_function(messages.DESCRIBE)
        except AttributeError:
            raise ExecutionError("start them with this version's `opkiln rpc server`") from None
        return max(free, 1), str(describe())

    def _session(self, experiment: Experiment) -> Callable[[tuple[Race, float]], Any]:
        remote = rpc.connect_tracker(*self._tracker).request(self._key)
        remote.get_function(messages.PREPARE)(*messages.dump_experiment(experiment))
        run_race = remote.get_function(messages.RACE)

        def run(job: tuple[Race, float]) -> Any:
            race, patience = job
            images = [image.to_json() for image in race.images]
            return json.loads(run_race(patience, race.seconds, *images))

        return run
