import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from tvm import te

import opkiln
from opkiln.tools.compile.cache.records import Records
from opkiln.tools.compile.request import Request
from opkiln.tools.tuning import session
from opkiln.tools.tuning.rpc.server import advertised_address
from opkiln.tools.tuning.tune import Budget, tune_request

X = np.random.default_rng(0).standard_normal((40, 64), np.float32)
# TVM imports PyTorch if it can, which takes seconds.
MAIN = """
import sys
sys.modules["torch"] = None
import tvm
del sys.modules["torch"]
from opkiln.tools.cli import main
main()
"""


def scale(x, w):
    return te.compute(x.shape, lambda i, j: x[i, j] * w[j])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def kill(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def running(*words):
    command = [sys.executable, "-c", MAIN, "rpc", *map(str, words)]
    options = {"env": os.environ | {"OPKILN_NUM_THREADS": "3"}, "start_new_session": True}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            kill(process)


def test_two_servers_share_a_search_and_one_may_die(cache, monkeypatch):
    port = free_port()
    address = f"127.0.0.1:{port}"
    with contextlib.ExitStack() as stack:
        tracker = stack.enter_context(running("tracker", "--port", port))
        assert tracker.stderr.readline() == f"tracker on {address}\n"
        # The tracker sees the servers come from 127.0.0.1, where they do not listen.
        words = ("server", "--tracker", address, "--key", "board", "--host", "127.0.0.2", "--port")
        servers = [stack.enter_context(running(*words, free_port())) for _ in range(2)]
        assert all("on 127.0.0.2:" in server.stderr.readline() for server in servers)
        with pytest.raises(opkiln.Error, match=r"there are \['board'\]"):
            opkiln.tune(scale, [X.shape, (64,)], rpc=f"{address}/phone")

        store = Records.store_trial
        monkeypatch.setattr(Records, "store_trial", lambda *a: [store(*a), kill(servers[0])])
        monkeypatch.setattr(session, "_LONGEST_FINAL_SECONDS", 0.05)
        request = Request.of(scale, [X.shape, (64,)], "float32", None, {1: X[0]}, "llvm", None)
        with pytest.warns(RuntimeWarning, match="a server of the key board is lost"):
            budget = Budget(time.monotonic(), 600, candidates=5)
            kernel, outcome = tune_request(request, budget, rpc=f"{address}/board")
    assert (len(kernel.trials), outcome.failures) == (6, {})
    assert "3 threads" in kernel.explain()
    assert np.array_equal(kernel(X), X * X[0])
    assert [record.config for record in Records(cache).all()] == [kernel.config.to_json()]


def test_a_server_is_advertised_only_where_it_listens():
    remote = "192.0.2.1"  # only parsed: nothing connects
    assert advertised_address("127.0.0.1", "localhost") == "127.0.0.1"
    assert advertised_address("192.0.2.7", remote) == "192.0.2.7"
    assert advertised_address("0.0.0.0", remote) is None
    for host in ("127.0.0.1", "localhost"):
        with pytest.raises(opkiln.Error, match="give --host an address of this machine"):
            advertised_address(host, remote)
