"""The evaluator against plain NumPy, and its error bounds against float32 arithmetic."""

import tracemalloc
from math import inf, nan

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, tirx, topi

import opkiln
from opkiln import ops
from opkiln.dsl import marks
from opkiln.dsl.evaluator import Evaluator, evaluate
from opkiln.dsl.te.trace import trace

X = np.random.default_rng(0).standard_normal((4, 5))


def evaluator(fn, *arrays):
    declaration = trace(fn, [a.shape for a in arrays], [a.dtype for a in arrays])
    return Evaluator(declaration.inputs, declaration.outputs)


def value(fn, *arrays):
    return evaluator(fn, *arrays).values(arrays)[0]


def rows(reduce):
    def fn(x):
        k = te.reduce_axis((0, x.shape[1]), "k")
        return te.compute(x.shape[:1], lambda i: reduce(x, i, k))

    return fn


def test_where_and_init():
    fn = rows(lambda x, i, k: te.sum(x[i, k], axis=k, where=k < i, init=x[i, 4]))
    assert_allclose(value(fn, X), np.tril(X, -1).sum(1) + X[:, 4])


def test_max_keeps_nan_and_infinity():
    x = np.array([[1, 9, nan, 2], [-inf] * 4], "float32")
    assert_array_equal(value(rows(lambda x, i, k: te.max(x[i, k], axis=k)), x), [nan, -inf])


def test_a_tuple_reducer_sees_its_terms_in_order():
    x = np.random.default_rng(0).integers(0, 3, (6, 70_001)).astype("float32")
    assert_array_equal(value(lambda x: topi.argmax(x, axis=1), x), x.argmax(1))


def test_a_guard_protects_a_read():
    def shifted(x):
        def body(i, j):
            rises = tirx.all(j > 0, x[i, j - 1] < x[i, j])
            return te.if_then_else(rises, x[i, j - 1], tirx.const(0, "float64"))

        return te.compute(x.shape, body)

    assert_array_equal(value(shifted, X)[:, 1:], np.where(X[:, :-1] < X[:, 1:], X[:, :-1], 0))


def test_an_unguarded_read_is_named():
    with pytest.raises(IndexError, match=r"next reads x at \[0, 5\], outside its shape \(4, 5\)"):
        value(lambda x: te.compute(x.shape, lambda i, j: x[i, j + 1], name="next"), X)


def test_indices_and_bounds_from_data():
    def segments(x, order, offsets):
        def body(s):
            k = te.reduce_axis((offsets[s], offsets[s + 1]), "k")
            return te.sum(x[order[k]], axis=k)

        return te.compute((3,), body)

    arrays = np.array([1.0, 10, 100]), np.array([2, 2, 0, 1]), np.array([0, 3, 3, 4])
    assert_array_equal(value(segments, *arrays), [201, 0, 10])


def test_a_range_that_depends_on_another_reduction_axis():
    def triangle(x):
        row = te.reduce_axis((0, 4), "row")
        column = te.reduce_axis((row + 1, 5), "column")
        return te.compute((), lambda: te.sum(x[row, column], axis=[row, column]))

    assert_allclose(value(triangle, X), np.triu(X, 1).sum())


def test_run_time_dimensions():
    declaration = trace(ops.mean, [("n", "m")], "float64", {"axis": 1})
    for x in (X, X.T):
        assert_allclose(evaluate(declaration.inputs, declaration.outputs, [x])[0], x.mean(1))


@pytest.mark.parametrize(
    ("divide", "expected"),
    [
        (te.floordiv, [-4, -4, 0]),
        (te.floormod, [1, -1, 0]),
        (te.truncdiv, [-3, -3, 0]),
        (te.truncmod, [-1, 1, 0]),
    ],
)
def test_integer_division(divide, expected):
    a, b = np.array([-7, 7, 5], "int32"), np.array([2, -2, 0], "int32")
    assert_array_equal(
        value(lambda a, b: te.compute((3,), lambda i: divide(a[i], b[i])), a, b), expected
    )


def test_only_an_explicit_cast_rounds():
    x = np.array([2049.0], "float32")
    halved = evaluator(lambda x: topi.cast(x, "float16"), x)
    assert halved.values([x])[0] == 2048
    assert halved.values([x], rounding=False)[0] == 2049
    assert value(ops.sum, np.ones(2049, "float16")) == 2049


def widened(body, attrs=None):
    def fn(x):
        half = te.compute(x.shape, lambda i: body(x, i), attrs=attrs)
        return topi.cast(half, "float32")

    return fn


def test_a_cast_rounds_what_is_already_declared_as_a_half_unless_the_stage_is_exact():
    def square(x, i):
        return tirx.Cast("float16", x[i] * x[i])

    h = np.array([300], "float16")
    assert value(widened(square), h) == inf
    assert value(widened(square, {marks.EXACT: True}), h) == 90_000


@pytest.mark.parametrize(
    ("operand", "expected"),
    [
        (lambda x, i: x[i], 2048),
        (lambda x, i: x[i] + i, 2048),
        (lambda x, i: i + 2049, 2049),
        (lambda x, i: (i + 2049).astype("float32"), 2048),
        (lambda x, i: tirx.const(2049, "float32"), 2049),
    ],
    ids=["data", "data and an axis", "a count", "a floating value", "a constant"],
)
def test_a_cast_to_a_half_rounds_as_in_a_kernel(operand, expected):
    fn, x = widened(lambda x, i: tirx.Cast("float16", operand(x, i))), np.full(2, 2049, "int32")
    assert value(fn, x)[0] == opkiln.op(fn)(x)[0] == expected


@pytest.mark.parametrize(("dtype", "expected"), [("float16", 0), ("float32", 0), ("float64", 1)])
def test_each_step_can_be_rounded_and_halves_compute_in_float32(dtype, expected):
    def absorbed(x):
        return te.compute((2,), lambda i: x[0] * x[i] + x[2] - x[0] * x[i])

    x = np.array([8192, 8, 1], dtype)
    assert_array_equal(evaluator(absorbed, x).stepwise([x])[0], [expected, 1])


def test_deep_and_shared_expressions_take_linear_work():
    def doubled(x):
        def body(i, j):
            total = x[i, j]
            for _ in range(12):
                total = total + total
            for _ in range(1500):
                total = total + x[i, j]
            return total

        return te.compute(x.shape, body)

    x = te.placeholder(X.shape, "float64")  # a trace would refuse this depth
    assert_allclose(Evaluator([x], [doubled(x)]).values([X])[0], X * (2**12 + 1500))


def test_memory_does_not_follow_the_number_of_terms():
    a = np.random.default_rng(0).standard_normal((200, 200))
    tracemalloc.start()
    try:
        product = value(ops.matmul, a, a)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_allclose(product, a @ a, atol=1e-12)
    assert peak < 200**3 * 8 / 4


def test_an_extern_stage_is_refused():
    with pytest.raises(opkiln.Error, match="reference"):
        evaluator(topi.cumsum, X)


def test_the_bound_covers_float32_arithmetic_and_little_more():
    x = np.random.default_rng(0).standard_normal((50, 300)).astype("float32")
    ((values, error, _),) = evaluator(ops.softmax, x).estimates([x])
    powers = np.exp(x - x.max(1, keepdims=True))
    assert (abs(powers / powers.sum(1, keepdims=True) - values) <= error).all()
    assert (error < 1e-5 * values).all()


def test_the_bound_grows_where_rounding_can_flip_a_branch():
    x = np.array([1 / 3, 0.5], "float32")
    ((_, error, _),) = evaluator(lambda x: topi.floor(x * 3.0), x).estimates([x])
    assert_array_equal(error, [1, 0])


def test_the_sine_of_a_vast_rounded_value_may_be_anything():
    x = np.linspace(1e20, 1e29, 4000, dtype="float32")
    assert opkiln.check(lambda x: (x * 0.144).sin(), inputs=[x], wrt=()).ok
