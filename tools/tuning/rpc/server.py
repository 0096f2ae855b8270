"""TVM's tracker, and TVM's server with the functions that a search calls."""

import importlib.util
import json
import multiprocessing
import signal
import sys
import time
from typing import Any, NoReturn

import tvm_ffi
from tvm.rpc.server import PopenRPCServerState

from opkiln.dsl.errors import ArgumentError, ExecutionError
from opkiln.targets.image import Image
from opkiln.targets.registry import resolve
from opkiln.tools.tuning.rpc import messages
from opkiln.tools.tuning.stopwatch import Race, stopwatch_worker
from opkiln.tools.tuning.workers import Failure

_PORTS_TRIED = 100


def run_tracker(host: str, port: int) -> None:
    if importlib.util.find_spec("tornado") is None:
        raise ExecutionError("a tracker needs tornado: pip install 'opkiln[rpc]'")
    from tvm.rpc.tracker import PopenTrackerServerState

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # TVM's thread has no way to be stopped
    try:
        tracker = PopenTrackerServerState(host, port, port + 1, silent=True)
    except ValueError:
        raise ArgumentError(f"the port {port} of {host} is in use") from None
    print(f"tracker on {host}:{port}", file=sys.stderr, flush=True)
    tracker.thread.join()


def run_server(host: str, port: int, tracker: tuple[str, int], key: str, target: Any) -> NoReturn:
    """Listens on the first free port from `port`."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    multiprocessing.set_start_method("fork")  # each session inherits the functions below
    session = _Session(target)
    tvm_ffi.register_global_func(messages.DESCRIBE, session.describe)
    tvm_ffi.register_global_func(messages.PREPARE, session.prepare)
    tvm_ffi.register_global_func(messages.RACE, session.race)
    # TVM's listener ends for good when a client vanishes in the middle of a call.
    while True:
        last = min(port + _PORTS_TRIED, 2**16)
        server = PopenRPCServerState(host, port, last, tracker_addr=tracker, key=key, silent=True)
        print(f"server {key} on {host}:{server.port}", file=sys.stderr, flush=True)
        server.thread.join()
        server.sock.close()
        time.sleep(1)


class _Session:
    """Each client has a copy, in a process of its own. Candidates run in a child of that."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def describe(self) -> str:
        return messages.dump_target(resolve(self._target))

    def prepare(self, header: str, *contents: bytes) -> None:
        own = resolve(self._target)
        experiment = messages.parse_experiment(header, contents, own)
        if experiment.target != own:
            raise ExecutionError("it differs from the first server of its key")
        self._worker = stopwatch_worker(experiment)

    def race(self, patience: float, seconds: float, *images: str) -> str:
        outcome = self._worker.call(Race(list(map(Image.from_json, images)), seconds), patience)
        return json.dumps(outcome._asdict() if isinstance(outcome, Failure) else outcome)
