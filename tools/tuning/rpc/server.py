"""TVM's tracker, and TVM's server with the functions that a search calls."""

import importlib.util
import ipaddress
import json
import multiprocessing
import os
import socket
import sys
import time
from typing import Any, NoReturn

import tvm_ffi
from tvm.rpc.server import PopenRPCServerState

from opkiln.dsl import process
from opkiln.dsl.errors import ArgumentError, ExecutionError
from opkiln.targets.interface.image import Image
from opkiln.targets.registry import resolve
from opkiln.tools.measure.worker import Failure
from opkiln.tools.tuning.rpc import messages
from opkiln.tools.tuning.stopwatch import Race, stopwatch_worker

_PORTS_TRIED = 100


def run_tracker(host: str, port: int) -> None:
    if importlib.util.find_spec("tornado") is None:
        raise ExecutionError("a tracker needs tornado: pip install 'opkiln[rpc]'")
    from tvm.rpc.tracker import PopenTrackerServerState

    process.die_on_ctrl_c()  # TVM's thread has no way to be stopped
    try:
        tracker = PopenTrackerServerState(host, port, port + 1, silent=True)
    except ValueError:
        raise ArgumentError(f"the port {port} of {host} is in use") from None
    print(f"tracker on {host}:{port}", file=sys.stderr, flush=True)
    tracker.thread.join()


def run_server(host: str, port: int, tracker: tuple[str, int], key: str, target: Any) -> NoReturn:
    """Serve for ever, on the first free port from `port`."""
    advertised = advertised_address(host, tracker[0])
    process.die_on_ctrl_c()
    multiprocessing.set_start_method("fork")  # each session inherits the functions below
    # TVM forks a process for each session, and offers no other hook in it.
    process.after_each_fork(lambda: process.die_with(os.getppid()))
    session = _Session(target)
    tvm_ffi.register_global_func(messages.DESCRIBE, session.describe)
    tvm_ffi.register_global_func(messages.PREPARE, session.prepare)
    tvm_ffi.register_global_func(messages.RACE, session.race)
    # TVM's listener ends for good when a client vanishes in the middle of a call.
    while True:
        last = min(port + _PORTS_TRIED, 2**16)
        server = PopenRPCServerState(
            host, port, last, tracker_addr=tracker, key=key, custom_addr=advertised, silent=True
        )
        print(f"server {key} on {host}:{server.port}", file=sys.stderr, flush=True)
        server.thread.join()
        server.sock.close()
        time.sleep(1)


def advertised_address(host: str, tracker: str) -> str | None:
    """Return where clients find a server that listens on `host`, or None for any of its addresses.

    Left to itself, a tracker gives out the address from which the server reached it.
    """
    own = _resolve(host or "0.0.0.0", "--host")
    if own.is_loopback and not _is_local(_resolve(tracker, "--tracker")):
        raise ArgumentError(
            f"the tracker is at {tracker}, but the server would listen on {host}, which no other "
            "machine can reach; give --host an address of this machine on a network that you trust"
        )
    return None if own.is_unspecified else str(own)


def _is_local(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    return address.is_loopback or address.is_unspecified


def _resolve(host: str, option: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    try:
        return ipaddress.ip_address(socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"{option} names {host!r}, which has no address: {error}") from None


class _Session:
    """One client's state, in a process of its own. Candidates run in a child of that process."""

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
