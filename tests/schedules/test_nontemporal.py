"""Large outputs are stored past the caches, where their rows are whole cache lines."""

import platform

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opkiln
from opkiln.schedules.interface.choices import dump
from opkiln.targets.memory import aligned_bytes

FROM_A_MEGABYTE = dump({"0.tiles.0": {"nontemporal_megabytes": 1}})
ZEN = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "znver3", "num-cores": 2}


def swapped(x):
    return x.permute(1, 0, 2) + 1


def centred(x):
    return x - x.mean(1, keepdim=True)


def numbers(shape, dtype="float32"):
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize("misalignment", [0, 8, 32])
def test_an_output_may_lie_anywhere(dtype, misalignment):
    x = numbers((70, 33, 96), dtype)
    kernel = opkiln.build(swapped, [x.shape], dtype, config=FROM_A_MEGABYTE)
    assert "past the caches" in kernel.explain()
    if platform.machine() == "x86_64":
        assert "movnt" in kernel.source("asm") and "sfence" in kernel.source("asm")
    memory = aligned_bytes(x.nbytes + 128)
    memory[:] = 7
    out = memory[misalignment:][: x.nbytes].view(dtype).reshape(33, 70, 96)
    assert_array_equal(kernel(x, out=out), x.transpose(1, 0, 2) + 1)
    assert (memory[:misalignment] == 7).all() and (memory[misalignment + x.nbytes :] == 7).all()


def test_run_time_sizes_take_either_kind_of_store():
    kernel = opkiln.build(swapped, [("a", "b", "c")], config=FROM_A_MEGABYTE)
    assert "past the caches if it is large" in kernel.explain()
    for shape in [(70, 33, 96), (70, 33, 97), (2, 3, 16), (0, 3, 16)]:
        assert_array_equal(kernel(x := numbers(shape)), x.transpose(1, 0, 2) + 1)


def test_the_last_stage_of_a_tile_bypasses_the_caches():
    x = numbers((1201, 512))
    kernel = opkiln.build(centred, [x.shape], config=FROM_A_MEGABYTE)
    assert "past the caches" in kernel.explain()
    assert_allclose(kernel(x), x - x.mean(1, keepdims=True), atol=1e-4)


@pytest.mark.parametrize("rows", [0, 7, 1201])
def test_a_tile_of_several_stages_takes_either_kind_of_store_at_run_time(rows):
    kernel = opkiln.build(centred, [("rows", 512)], config=FROM_A_MEGABYTE)
    assert "past the caches if it is large" in kernel.explain()
    x = numbers((rows, 512))
    assert_allclose(kernel(x), x - x.mean(1, keepdims=True), atol=1e-4)


@pytest.mark.parametrize(
    ("function", "shape", "target", "bypasses"),
    [
        (swapped, (512, 512, 64), ZEN, True),
        (lambda x: x.half(), (4096, 4096), {**ZEN, "mcpu": "znver4"}, True),
        (swapped, (512, 128, 64), ZEN, False),  # it fits in L3
        (swapped, (512, 512, 64), {**ZEN, "num-cores": 64}, False),  # and so in eight of them
        (swapped, (512, 512, 72), ZEN, False),  # rows end inside a line
        (swapped, (512, 512, 64), {**ZEN, "mcpu": "skylake-avx512"}, False),
        (lambda x: (x + 1, x * 2), (4096, 4096), ZEN, False),  # two streams can stall each other
        (lambda x: x.sum(0), (16, 1 << 20), ZEN, False),  # its small output may stay in cache
    ],
)
def test_the_heuristic_bypasses_only_where_it_gains(function, shape, target, bypasses):
    kernel = opkiln.build(function, [shape], target=target)
    assert ("movnt" in kernel.source("asm")) == bypasses
