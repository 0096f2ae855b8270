"""What lies beyond a stated limit is refused by name, in bounded memory and processor time."""

import mmap
import multiprocessing
import resource
from pathlib import Path

import pytest
from tvm import te

import opkiln
from opkiln.dsl.te.nodes import MAX_DEPTH, MAX_OPERATIONS, MAX_STAGES
from opkiln.dsl.te.trace import MAX_RANK
from opkiln.tools.harness import cases

MORE_BYTES, PROCESSOR_SECONDS = 1 << 30, 60


def deep(x):
    def element(i):
        value = x[i]
        for _ in range(MAX_DEPTH):
            value = te.abs(value)
        return value

    return te.compute(x.shape, element)


def wide(x):
    def element(i):
        values = [x[i] * (k + 2.0) for k in range(2 ** (MAX_OPERATIONS // 4).bit_length())]
        while len(values) > 1:
            values = [a + b for a, b in zip(values[::2], values[1::2], strict=True)]
        return values[0]

    return te.compute(x.shape, element)


def long(x):
    for _ in range(MAX_STAGES):
        x = te.compute(x.shape, lambda i: x[i] + 1.0)  # noqa: B023
    return x


@pytest.mark.parametrize(
    ("attempt", "limit"),
    [
        (lambda: opkiln.build(deep, [(4,)]), f"nested {MAX_DEPTH} deep"),
        (lambda: opkiln.build(wide, [(4,)]), f"at most {MAX_OPERATIONS} operations"),
        (lambda: opkiln.build(long, [(4,)]), f"over {MAX_STAGES} stages"),
        (lambda: opkiln.build(deep, [(2,) * 10**6]), f"largest allowed is {MAX_RANK}"),
        (lambda: cases.load(Path("/dev/zero")), f"at most {cases.MAX_FILE_BYTES >> 20} MiB"),
    ],
    ids=["depth", "operations", "stages", "rank", "case file"],
)
def test_a_limit_is_refused_under_a_cap(attempt, limit):
    def capped():
        size = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (size + MORE_BYTES,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (PROCESSOR_SECONDS,) * 2)
        with pytest.raises(opkiln.Error, match=limit):
            attempt()

    child = multiprocessing.get_context("fork").Process(target=capped, daemon=True)
    child.start()
    child.join()
    assert child.exitcode == 0
