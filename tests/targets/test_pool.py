import contextlib
import ctypes
import os
import platform
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tvm import te

import opkiln
from tests.targets import programs


def witness(threads, cycles=programs.HEAVY):
    return programs.kernel(programs.witness_program(cycles), **{"num-cores": threads})


def observe(kernel, pauses):
    """How often each task ran, on which thread, and with which scratch."""
    pauses = np.asarray(pauses, np.int32)
    return kernel(pauses, out=np.zeros((len(pauses), 3), np.uint64)).T


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_every_task_runs_once(threads):
    kernel = witness(threads)
    for tasks in [0, 1, 2, 5, 64, 1001, 100_003] * 5:
        assert np.array_equal(observe(kernel, np.zeros(tasks))[0], np.ones(tasks))


def test_each_thread_has_an_aligned_scratch_of_its_own():
    kernel = witness(3)
    _, threads, scratches = observe(kernel, [5000] * 60)
    assert len(set(threads)) == len(set(zip(threads, scratches, strict=True))) == 3
    starts = np.unique(scratches)
    assert np.array_equal(np.diff(starts), [128, 128])
    assert starts[0] % 64 == 0
    assert kernel.workspace_bytes == 3 * 128


def test_an_idle_thread_steals_and_a_sleeping_one_wakes():
    kernel = witness(2)
    observe(kernel, [0] * 8)
    time.sleep(0.2)
    _, threads, _ = observe(kernel, [10_000] * 32 + [0] * 32)
    assert len(set(threads[:32])) == 2


def test_a_small_step_stays_on_the_caller():
    _, threads, _ = observe(witness(4, cycles=1000), [1000] * 20)
    assert set(threads) == {threading.get_ident()}


def test_several_callers_at_once():
    kernel = witness(3)

    def call(tasks):
        return all((observe(kernel, np.zeros(tasks))[0] == 1).all() for _ in range(300))

    with ThreadPoolExecutor(8) as callers:
        assert all(callers.map(call, range(500, 508)))


def test_affinity_is_left_alone():
    before = os.sched_getaffinity(0)
    observe(witness(4), [100] * 16)
    assert os.sched_getaffinity(0) == before


def test_the_child_of_a_fork_gets_workers_of_its_own():
    kernel = witness(2)
    observe(kernel, [100] * 16)
    if (child := os.fork()) == 0:
        counts, threads, _ = observe(kernel, [5000] * 40)
        os._exit(0 if (counts == 1).all() and len(set(threads)) == 2 else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_torch_tensors_run_on_the_threads_of_torch():
    kernel, pauses = witness(2), [5000] * 40
    own = set(observe(kernel, pauses)[1])
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    seen = kernel(
        torch.tensor(pauses, dtype=torch.int32), out=torch.zeros(40, 3, dtype=torch.uint64)
    )
    torch.set_num_threads(before)
    counts, threads, _ = seen.numpy().T
    assert (counts == 1).all()
    assert len(set(threads)) == 2
    assert set(threads) & own == {threading.get_ident()}


def test_set_up_workspace_and_checks():
    table = np.arange(16, dtype=np.float32)
    kernel = programs.kernel(programs.lookup_program(), {1: table})
    indices = np.random.default_rng(0).integers(0, 16, 100_000)
    assert np.array_equal(kernel(indices), 2 * table[indices][::-1])
    # Were the later steps to run, this index would crash them.
    with pytest.raises(IndexError, match=f"indices holds {2**45}"):
        kernel(np.array([1, 2**45]))
    with pytest.raises(opkiln.Error, match=r"two indices or more \(here n = 1\)"):
        kernel(np.array([1]))
    assert np.array_equal(kernel(np.array([1, 2])), [4, 2])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("library", [np, torch])
def test_ctrl_c_stops_a_long_kernel_at_its_next_task(threads, library):
    kernel, tasks = witness(threads, cycles=10**12), 3000
    pauses = library.full((tasks,), 2000, dtype=library.int32)
    seen = np.zeros((tasks, 3), np.uint64)
    with interrupted_once(seen.any), pytest.raises(KeyboardInterrupt):
        kernel(pauses, out=library.asarray(seen))
    assert 0 < seen[:, 0].sum() < tasks / 2
    assert (observe(kernel, [0] * 50)[0] == 1).all()


def test_a_handler_that_raises_nothing_lets_the_kernel_finish():
    kernel, seen, progress = witness(2, cycles=10**12), np.zeros((500, 3), np.uint64), []
    before = signal.signal(signal.SIGINT, lambda *_: progress.append(seen[:, 0].sum()))
    try:
        with interrupted_once(seen.any):
            kernel(np.full(500, 2000, np.int32), out=seen)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (seen[:, 0] == 1).all()
    assert 0 < progress[0] < 500


@contextlib.contextmanager
def interrupted_once(has_started):
    def interrupt():
        while not has_started():
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    thread = threading.Thread(target=interrupt, daemon=True)
    thread.start()
    yield
    thread.join()


@contextlib.contextmanager
def flushing():
    torch.set_flush_denormal(True)
    yield
    torch.set_flush_denormal(False)


@contextlib.contextmanager
def rounding_upward():
    libm = ctypes.CDLL("libm.so.6")
    assert libm.fesetround({"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]) == 0
    yield
    libm.fesetround(0)


@pytest.mark.parametrize("way", ["numpy", "torch", "exported", "tvm"])
def test_every_thread_computes_in_the_callers_floating_point_mode(way, tmp_path, monkeypatch):
    monkeypatch.setenv("OPKILN_NUM_THREADS", "2")
    x = np.tile(np.float32([1e-39, 1 + 2**-23]), 1 << 20)
    by_hand = {"schedule": lambda s: s.parallel(s.get_loops("third")[0])} if way == "tvm" else {}
    kernel = opkiln.build(
        lambda x: te.compute(x.shape, lambda i: x[i] * 1.25, "third"), [x.shape], **by_hand
    )
    if way == "exported":
        kernel.export(tmp_path / "libthird.so")
        kernel = opkiln.load(tmp_path / "libthird.so")
    given, results = torch.from_numpy(x) if way == "torch" else x, set()
    for mode in (contextlib.nullcontext, flushing, rounding_upward, contextlib.nullcontext):
        with mode():
            expected = (x * np.float32(1.25)).tobytes()
            agree = [np.asarray(kernel(given)).tobytes() == expected for _ in range(5)]
        assert all(agree)
        results.add(expected)
    assert len(results) == 3
    assert torch.from_numpy(x).mul(1.25).numpy().tobytes() == expected  # their threads are restored
