import multiprocessing
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, topi

import opkiln

X = np.random.default_rng(0).integers(-9, 9, (5, 7)).astype(np.float32)


def each(x, f):
    return te.compute(x.shape, lambda *i: f(x(*i)))


def chain(x, w):
    total = topi.cumsum(topi.multiply(x, w), axis=1)
    return topi.add(topi.sort(each(total, lambda v: -v)), total), total


def chain_reference(x, w):
    total = np.cumsum(x * w, 1)
    return np.sort(-total) + total, total


def take(x, indices):
    return te.compute(indices.shape, lambda i: x[indices[i]])


def sorted_squares(x):
    return each(take(x, topi.argsort(x, dtype="int32")), lambda v: v * v)


def test_externs_run_between_their_producers_and_consumers():
    affinity = os.sched_getaffinity(0)
    kernel = opkiln.build(chain, [("n", 7), (7,)], constants={1: X[0]})
    for rows in (5, 0, 1):
        assert_array_equal(kernel(X[:rows]), chain_reference(X[:rows], X[0]))
    assert os.sched_getaffinity(0) == affinity
    assert kernel.workspace_bytes == 4 * X[:1].nbytes
    assert "cumsum_generic, a te.extern" in kernel.explain()
    assert "tvm.contrib.sort.sort" in kernel.source("tir")

    child = multiprocessing.get_context("fork").Process(target=kernel, args=(X,), daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


@pytest.mark.parametrize("dtype", ["float16", "int64"])
def test_an_extern_has_its_declared_dtype(dtype):
    x = X.astype(dtype)
    assert_array_equal(opkiln.op(topi.cumsum)(x, axis=0), np.cumsum(x, 0, dtype), strict=True)


def test_check_takes_a_reference():
    assert opkiln.check(chain, [(5, 7), (7,)], reference=chain_reference).ok
    assert not opkiln.check(topi.sort, [(5, 7)], reference=lambda x: x).ok


def test_indices_from_an_extern_need_no_gradient():
    x, head = np.float32([3, -1, 2, 0.5]), np.float32([1, 10, 100, 1000])
    assert_allclose(opkiln.grad(sorted_squares)(x, head), 2 * x * head[np.argsort(np.argsort(x))])


def test_a_gradient_through_an_extern_takes_a_defvjp():
    @opkiln.op
    def running(x):
        return topi.cumsum(x, axis=1)

    def loss(x):
        return each(running(each(x, lambda v: 3 * v)), lambda v: v * v)

    with pytest.raises(opkiln.Error, match=r"cumsum.*te\.extern.*defvjp"):
        opkiln.grad(loss)(X, X)
    running.defvjp(lambda inputs, y, head: topi.flip(topi.cumsum(topi.flip(head, 1), axis=1), 1))
    inner = 2 * np.cumsum(3 * X, 1) * X
    assert_array_equal(opkiln.grad(loss)(X, X), 3 * np.cumsum(inner[:, ::-1], 1)[:, ::-1])


def test_indices_are_checked_before_and_after_an_extern():
    kernel = opkiln.op(lambda x, i: take(topi.sort(take(x, i)), topi.cumsum(i)))
    assert_array_equal(kernel(X[0], np.int32([1, 0, 1])), np.sort(X[0][[1, 0, 1]])[[1, 1, 2]])
    for indices, fault in (([0, 0, 9], "9"), ([2, 2, 0], "4")):
        with pytest.raises(IndexError, match=fault):
            kernel(X[0], np.int32(indices))


def test_what_an_extern_rules_out_is_refused_by_name(tmp_path):
    with pytest.raises(opkiln.Error, match=r"sort_cpu.*cannot be exported"):
        opkiln.build(topi.sort, [(5, 7)]).export(tmp_path / "libsort.so")
    with pytest.raises(opkiln.Error, match=r"sort_cpu.*cannot be tuned"):
        opkiln.tune(topi.sort, [(5, 7)])
    for options in ({"schedule": print}, {"policy": opkiln.Policy(workspace_limit=0)}):
        with pytest.raises(opkiln.Error, match="sort_cpu"):
            opkiln.build(topi.sort, [(5, 7)], **options)
