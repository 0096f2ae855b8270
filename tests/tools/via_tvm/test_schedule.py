import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te

import opkiln
from opkiln import ops

A, B = (np.random.default_rng(0).integers(-9, 9, s).astype("f4") for s in [(6, 20), (20, 32)])


def dense(a, b):
    k = te.reduce_axis((0, a.shape[1]), "k")
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], k), "C")


def tiled(schedule):
    block = schedule.get_sblock("C")
    i, j, k = schedule.get_loops(block)
    outer, inner = schedule.split(j, [None, 16])
    schedule.reorder(i, outer, k, inner)
    schedule.parallel(i)
    schedule.vectorize(inner)


def as_it_stands(fn, *arrays):
    shapes, dtypes = [a.shape for a in arrays], [a.dtype for a in arrays]
    return opkiln.build(fn, shapes, dtypes, schedule=lambda schedule: None)(*arrays)


def test_a_schedule_is_applied_and_takes_any_alignment():
    kernel = opkiln.build(dense, [("n", 20), B.shape], constants={1: B}, schedule=tiled)
    assert "T.vectorized" in kernel.source("tir")
    room = np.empty(6 * 32 + 16, "f4")
    for shift in range(16):
        assert_array_equal(kernel(A, out=room[shift:][: 6 * 32].reshape(6, 32)), A @ B)
    assert kernel(A[:0]).shape == (0, 32)
    assert kernel.workspace_bytes == 0


def test_stored_stages_count_as_workspace():
    kernel = opkiln.build(ops.mean, [("n", 20)], attrs={"axis": 1}, schedule=lambda s: None)
    assert_allclose(kernel(A), A.mean(1), rtol=1e-6)
    assert kernel.workspace_bytes == 6 * 4


def test_where_and_init_are_kept():
    def lower_sums(a):
        k = te.reduce_axis((0, 20), "k")
        return te.compute((6,), lambda i: te.sum(a[i, k], k, where=k <= i, init=5.0))

    assert_array_equal(as_it_stands(lower_sums, A), np.tril(A).sum(1) + 5)


def test_a_maximum_keeps_nan_and_minus_infinity():
    x = np.float32([[1, 9, np.nan, 2], [-np.inf] * 4])
    assert_array_equal(as_it_stands(lambda x: ops.max(x, 1), x), [np.nan, -np.inf])
    assert_array_equal(as_it_stands(lambda x: ops.argmax(x, 1), x), [2, 0])


def test_halves_are_summed_in_float32():
    assert as_it_stands(ops.sum, np.ones(5000, "f2")) == 5000


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda x, y: (x + y) - y, [0, np.nan, np.nan]),
        (lambda x, y: te.if_then_else(x != y, 1.0, 0.0), [1, 1, 0]),
        (lambda x, y: te.if_then_else(x != x, 1.0, 0.0), [0, 1, 0]),
        (lambda x, y: te.tanh(x), [1e-8, np.nan, 1]),
    ],
)
def test_arithmetic_is_ieee(formula, expected):
    x, y = np.float32([1e-8, np.nan, np.inf]), np.float32([1, 1, np.inf])
    result = as_it_stands(lambda x, y: te.compute((3,), lambda i: formula(x[i], y[i])), x, y)
    assert_allclose(result, expected, rtol=1e-6)


def test_an_index_from_data_is_checked():
    def rows(b, indices):
        return te.compute((2, 32), lambda i, j: b[indices[i], j])

    assert_array_equal(as_it_stands(rows, B, np.int32([3, 19])), B[[3, 19]])
    with pytest.raises(IndexError, match="20"):
        as_it_stands(rows, B, np.int32([3, 20]))


def test_a_schedule_that_changes_the_result_is_refused():
    def narrowing(schedule):
        block = schedule.get_sblock("C")
        schedule.cache_write(block, 0, "global")
        schedule.unsafe_set_dtype(block, 0, "float16")

    with pytest.raises(opkiln.Error, match="narrowing changes the result"):
        opkiln.build(dense, [A.shape, B.shape], schedule=narrowing)


def test_refusals(tmp_path):
    with pytest.raises(opkiln.Error, match="needs a term"):
        opkiln.build(dense, [(6, "k"), ("k", 32)], schedule=tiled)(A[:, :0], B[:0])
    with pytest.raises(opkiln.Error, match="tiled failed, on the blocks sum"):
        opkiln.build(ops.sum, [(4,)], schedule=tiled)
    with pytest.raises(opkiln.Error, match="is bfloat16"):
        opkiln.build(dense, [A.shape, B.shape], "bfloat16", schedule=tiled)
    with pytest.raises(opkiln.Error, match="divides integers by data"):
        as_it_stands(lambda x: te.compute((2,), lambda i: 7 // x[i]), np.int32([1, 0]))
    with pytest.raises(opkiln.Error, match="schedule is 3"):
        opkiln.build(ops.sum, [(4,)], schedule=3)
    with pytest.raises(opkiln.Error, match="cannot be exported"):
        opkiln.build(dense, [A.shape, B.shape], schedule=tiled).export(tmp_path / "libc.so")
