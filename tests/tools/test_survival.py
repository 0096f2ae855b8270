"""Threads, forks, signals, exits, huge arrays and long lives."""

import contextlib
import gc
import mmap
import multiprocessing
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tvm import te

import opkiln
from opkiln import ops
from opkiln.targets.cpu import executable
from opkiln.tools.compile import request
from opkiln.tools.compile.cache.records import Record, Records
from opkiln.tools.jit import function

X = np.arange(300 * 1000, dtype=np.float32).reshape(300, 1000) % 17


def plus(x, amount=1.0):
    return te.compute(x.shape, lambda *i: x(*i) + amount)


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def sums_are_right(rows):
    return np.array_equal(ops.sum(X[:rows], axis=1), X[:rows].sum(1))


def test_eight_threads_build_and_call_at_once():
    shared, start = opkiln.op(plus), threading.Barrier(8)

    def work(number):
        start.wait()
        own = opkiln.build(plus, [X.shape], attrs={"amount": number + 0.25})
        return all(
            np.array_equal(own(X), X + (number + 0.25))
            and np.array_equal(shared(X[: rows + number]), X[: rows + number] + 1)
            for rows in range(250, 280)
        )

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(8)))


@contextlib.contextmanager
def repeating(work):
    done = threading.Event()

    def keep_busy():
        while not done.is_set():
            work()

    with ThreadPoolExecutor(1) as thread:
        busy = thread.submit(keep_busy)
        try:
            yield
        finally:
            done.set()
        busy.result()


def test_a_forked_pool_builds_and_calls_while_the_parent_is_busy():
    assert sums_are_right(300)
    with (
        repeating(lambda: opkiln.build(plus, [X.shape])(X)),
        multiprocessing.get_context("fork").Pool(2) as pool,
    ):
        assert all(pool.map_async(sums_are_right, [300, 299, 298, 297]).get(60))


def test_a_fork_reads_the_records_that_another_thread_was_reading(tmp_path):
    records, record = Records(tmp_path, tolerant=False), Record("key", "plus", "{}", 1.0, 2.0)
    records.store(record)

    def read():
        sys.exit(records.find("key") != record)

    with repeating(records.all):
        for _ in range(30):  # with no lock around SQLite, several of these hang
            child = multiprocessing.get_context("fork").Process(target=read, daemon=True)
            child.start()
            child.join(30)
            assert child.exitcode == 0


@pytest.mark.parametrize("order", ["first, second", "second, first"])
def test_a_fork_waits_for_locks_that_are_nested_in_either_order(order):
    script = f"""
        import os, threading, time
        from opkiln.dsl import process
        first, second = process.fork_safe_lock(), process.fork_safe_lock()
        (outer, inner), inside, steps = ({order}), threading.Event(), []

        def work():
            with outer:
                inside.set()
                time.sleep(0.1)  # for the fork to begin
                with inner:
                    steps.append("done")

        threading.Thread(target=work).start()
        inside.wait()
        if os.fork() == 0:
            print(*steps, outer.acquire(False), inner.acquire(False))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    assert subprocess.check_output(command, text=True, timeout=30) == "done True True\n"


def test_an_op_can_be_sent_to_a_spawned_process():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert np.array_equal(pool.apply_async(ops.sum, (X, 1)).get(60), X.sum(1))


def test_ctrl_c_a_failed_allocation_and_a_clean_exit():
    script = """
        import resource, threading, numpy as np, opkiln
        from opkiln import ops
        x = np.ones((512, 512), np.float32)
        try:
            print("building", flush=True)
            for size in range(3, 10**6):
                opkiln.build(ops.conv2d, [(1, size, 9, 9), (8, size, 3, 3)])
        except KeyboardInterrupt:
            print("interrupted")

        kernel = opkiln.build(ops.matmul, [("n", 1), (1, "m")])
        column = np.ones((2**17, 1), np.float32)
        resource.setrlimit(resource.RLIMIT_AS, (2**35, 2**35))
        try:
            kernel(column, column.T)
        except MemoryError as error:
            print(isinstance(error, opkiln.Error))
        print(ops.sum(x))

        def call_forever():
            while True:
                ops.sum(x)

        threading.Thread(target=call_forever, daemon=True).start()
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            assert run.stdout.readline() == "building\n"
            with pytest.raises(subprocess.TimeoutExpired):
                run.wait(1)
            run.send_signal(signal.SIGINT)
            output = run.communicate(timeout=60)
        finally:
            run.kill()
    assert (run.returncode, *output) == (0, "interrupted\nTrue\n262144.0\n", "")


def test_a_tensor_of_more_than_2_to_the_31_elements():
    # Pages of zeros that are only read take no memory.
    x = np.zeros(2**31 + 100, np.int8)
    x[[5, 2**31 + 3, -1]] = 1, 2, 3

    def ends(x):
        return te.compute((100,), lambda i: x[x.shape[0] - 100 + i]), ops.max(x)

    for shape in (x.shape, ("n",)):
        tail, largest = opkiln.build(ends, [shape], "int8")(x)
        assert np.array_equal(tail, x[-100:])
        assert largest == 3


def test_memory_stays_flat_over_a_million_calls():
    kernel, x = opkiln.build(plus, [("n",)]), np.ones(4000, np.float32)
    few, many = x[:8], [x[:length] for length in range(4000)]
    for view in many[:1000]:
        kernel(view)
    before = resident_bytes()
    for _ in range(1_000_000):
        kernel(few)
    for view in many:
        kernel(view)
    assert resident_bytes() - before < 4 << 20


def test_memory_is_bounded_over_a_thousand_builds():
    """Past the caches' sizes, nothing more is kept however many builds follow."""
    shifted = opkiln.op(plus)
    kept = max(
        request.IMAGES_REMEMBERED, executable.CODES_REMEMBERED, function.TEMPLATES_REMEMBERED
    )
    sizes = []
    for amount in range(1000):
        assert shifted(X[0, :3], amount + 0.5)[0] == amount + 0.5
        if amount in (kept - 1, 999):
            sizes.append(resident_bytes())
    assert sizes[1] - sizes[0] < 8 << 20
