import gc
import pickle

import numpy as np
import pytest
import torch

import opkiln
from opkiln.targets import memory, pages

SHAPE, DTYPE = (1000, 1000), np.dtype(np.float32)


def test_address_is_that_of_numpy():
    array = np.arange(20.0)
    for view in [array, array[3:], array[::-1], np.array(1.0), memory.empty(SHAPE, DTYPE)]:
        assert memory.address(view) == view.ctypes.data


def test_a_block_is_used_again_once_its_array_is_gone():
    array = memory.empty(SHAPE, DTYPE)
    array[...] = 7
    del array
    assert (memory.empty(SHAPE, DTYPE) == 7).all()  # fresh pages would hold zeros


@pytest.mark.parametrize(
    "keep",
    [
        lambda array: array[5:].T[::2],
        lambda array: array.reshape(-1).view(np.int32).view(np.float32),
        memoryview,
        lambda array: array.base,
        np.from_dlpack,
        lambda array: torch.from_numpy(array)[1:],
        lambda array: pickle.loads(pickle.dumps(array)),
    ],
)
def test_memory_that_is_still_referenced_is_never_handed_out(keep):
    array = memory.empty(SHAPE, DTYPE)
    array[...] = 1
    kept = keep(array)
    del array
    gc.collect()
    for other in [memory.empty(SHAPE, DTYPE) for _ in range(4)]:
        other[...] = 2
    assert (np.asarray(kept) == 1).all()


def test_zeros_are_aligned_apart_and_never_from_a_used_block():
    memory.empty((1 << 20,), np.dtype(np.uint8)).fill(7)
    sizes = [5, 0, 1 << 20, 64, 3]
    for size, array in zip(sizes, pages.zeros(sizes), strict=True):
        assert array.nbytes == size and not array.any()
        assert size == 0 or memory.address(array) % 64 == 0
        array.fill(1)


@pytest.mark.parametrize("megabytes", [1, 20, 50])
def test_warmed_pages_are_zeros_and_are_given_out_once(megabytes):
    with pages.warming(16 << 20):
        arrays = [*pages.zeros([megabytes << 20]), *pages.zeros([1 << 20, 3])]
        for array in arrays:
            assert not array.any()
            array.fill(1)
    assert all(array.all() for array in arrays)


@pytest.fixture
def pool(monkeypatch):
    gc.collect()
    monkeypatch.setattr(memory, "_pool", fresh := memory._Pool())
    return fresh


def idle_after(pool, megabytes):
    """Hold an array of each size at once, and return the blocks that are then kept."""
    arrays = [memory.empty((size << 20,), np.dtype(np.uint8)) for size in megabytes]
    del arrays
    return set(pool.idle)


def test_idle_memory_is_bounded(pool):
    assert 0 < sum(block.size for block in idle_after(pool, [40] * 30)) <= memory.IDLE_BYTES


@pytest.mark.parametrize("megabytes", [[40] * 30, [1, 2, 6] * 200, [640]])
def test_a_loop_that_needs_more_comes_to_use_the_same_blocks(pool, megabytes):
    _, before, after = (idle_after(pool, megabytes) for _ in range(3))
    assert before == after
    assert len(after) == len(megabytes)


def test_changing_sizes_keep_at_most_twice_what_was_in_use(pool):
    for size in [*range(16, 33, 2)] * 3:
        kept = idle_after(pool, [size] * 20)
    assert sum(block.size for block in kept) <= 2 * 20 * 32 << 20


@pytest.mark.parametrize("shape", [(2**55,), (2**40, 2**40)])
def test_a_failed_allocation_is_an_error(shape):
    with pytest.raises(opkiln.Error, match="could not allocate"):
        memory.empty(shape, DTYPE)
