"""A value has one rounding, which is the one that its declaration says."""

import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, tirx, topi

import opkiln
from opkiln import ops
from tests.target import TARGET, assert_checks, build, run

RNG = np.random.default_rng(0)
HALVES = [np.float16, ml_dtypes.bfloat16]


def mapping(function):
    return lambda *xs: te.compute(xs[0].shape, lambda *i: function(*(x(*i) for x in xs)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [1, 7, 64, 1000])
def test_a_scaled_softmax_of_a_masked_row_is_uniform(dtype, width):
    x = np.array([[-1e30], [np.finfo(dtype).min], [1e20]], dtype).repeat(width, 1)
    assert_allclose(run(lambda x: ops.softmax(x * 0.3), x), 1 / width, rtol=1e-6)


FORMULAS = [
    lambda a, b, c: a * a - b * b,
    lambda a, b, c: a * b + c,
    lambda a, b, c: c - a * b,
    lambda a, b, c: -(a * b) - c,
    lambda a, b, c: (a * b + c) * a + b,
    lambda a, b, c: a * 0.3 + b / 4 - c,
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_is_rounded_before_it_is_added(dtype):
    a, b, c = RNG.standard_normal((3, 203)).astype(dtype)
    b[::2] = a[::2]
    results = run(lambda *xs: [mapping(formula)(*xs) for formula in FORMULAS], a, b, c)
    for result, formula in zip(results, FORMULAS, strict=True):
        assert_array_equal(result, formula(a, b, c))


def test_the_cross_product_of_a_vector_with_itself():
    def cross(a, b):
        def component(n, i):
            j, k = (i + 1) % 3, (i + 2) % 3
            return a[n, j] * b[n, k] - a[n, k] * b[n, j]

        return te.compute(a.shape, component)

    v = RNG.standard_normal((50, 3), "float32")
    assert not run(cross, v, v).any()


@pytest.mark.parametrize(
    ("rows", "depth", "limit"), [(50, 3, None), (40, 24, 0), (12, 300, 0), (3000, 24, None)]
)
def test_a_sum_that_is_recomputed_has_the_same_bits(rows, depth, limit):
    def margin(q, k, best):
        d = te.reduce_axis((0, depth))
        scores = te.compute((rows, rows), lambda i, j: te.sum(q[i, d] * k[j, d], d))
        peak = ops.max(scores, 1)
        return te.compute(peak.shape, lambda i: peak[i] - scores[i, best[i]])

    q, k = RNG.standard_normal((2, rows, depth), "float32")
    kernel = opkiln.build(
        margin,
        [q.shape, k.shape, (rows,)],
        ["float32", "float32", "int64"],
        target=TARGET,
        policy=opkiln.Policy(workspace_limit=limit),
    )
    assert kernel.workspace_bytes < 4 * rows * rows or depth == 3
    assert not kernel(q, k, (q.astype("float64") @ k.T).argmax(1)).any()


def test_a_schedule_of_ones_own_rounds_products_too():
    a = RNG.standard_normal(64, "float32")
    kernel = opkiln.build(mapping(lambda a, b: a * a - b * b), [(64,)] * 2, schedule=lambda s: s)
    assert not kernel(a, a).any()


def test_an_explicit_fma_rounds_once():
    a, b = RNG.standard_normal((2, 33), "float32")
    lost = run(mapping(lambda a, b: tirx.op.fma(a, b, -(a * b))), a, b)
    assert_array_equal(lost, a.astype("float64") * b - a * b)


@pytest.mark.parametrize("half", HALVES)
def test_a_cast_to_the_declared_half_type_rounds(half):
    name, h = np.dtype(half).name, np.array([300, 3.3, 0.01], half)
    widened = mapping(lambda h: tirx.Cast(name, h * h).astype("float32"))
    with np.errstate(over="ignore"):
        assert_array_equal(run(widened, h), (h * h).astype("float32"))
    assert_checks(widened, inputs=[h[1:]], wrt=())


def test_a_run_time_scalar_is_not_rounded_to_a_half_type():
    scale = opkiln.op(lambda x, s: te.compute(x.shape, lambda i: x[i] * s()))
    for value, s in [(1e4, 1e-8), (1e-3, 1e5), (3.0, 0.1)]:
        x = np.array([value], "float16")
        expected = (x.astype("float32") * np.float32(s)).astype("float16")
        assert_array_equal(scale(x, s), expected, strict=True)
        assert_array_equal(scale(torch.from_numpy(x), s).numpy(), expected, strict=True)
        assert_array_equal(opkiln.grad(scale)(x, s, x), expected, strict=True)


def test_a_kernel_refuses_a_number_that_its_half_type_would_lose():
    kernel = opkiln.build(lambda x, s: x * s(), [(1,), ()], "float16")
    x = np.ones(1, "float16")
    assert [kernel(x, s)[0] for s in (0.0, 0.5, np.inf)] == [0, 0.5, np.inf]
    for s in (1e-8, -1e5):
        with pytest.raises(opkiln.Error, match="in float16; build the kernel with float32"):
            kernel(x, s)


def test_a_run_time_scalar_is_as_precise_as_the_widest_input():
    scale = opkiln.op(lambda x, y, s: te.compute(x.shape, lambda i: y[i] * s()))
    assert scale(np.ones(1, "float32"), np.ones(1), 0.1) == 0.1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_gradients_of_atan2_and_hypot_at_the_extremes(dtype):
    limits = np.finfo(dtype)
    sizes = np.array([0, 1e-25, limits.tiny * 4, 1, limits.max / 4], dtype)
    ones, slope = np.ones_like(sizes), np.array([0, *(0.5 / sizes[1:])])
    gradients = run(opkiln.grad(mapping(tirx.atan2), (0, 1)), sizes, sizes, ones)
    assert_allclose(gradients, [slope, -slope], rtol=1e-6)
    gradient = run(opkiln.grad(mapping(tirx.hypot)), sizes, sizes, ones)
    assert_allclose(gradient, (sizes > 0) * 0.5**0.5, rtol=1e-6)
    for function in (te.asinh, te.acosh):
        gradient = run(opkiln.grad(mapping(function)), sizes[-1:], ones[-1:])
        assert_allclose(gradient, 1 / sizes[-1:], rtol=1e-6)


@pytest.mark.parametrize("fn", [mapping(te.logaddexp), topi.log_add_exp])
def test_logaddexp(fn):
    a, b = (
        g.ravel()
        for g in np.meshgrid(*[np.float32([-np.inf, -200, 0, 1, 100, np.inf, np.nan])] * 2)
    )
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp(a, b)
    assert_allclose(run(fn, a, b), expected, rtol=1e-6)
    a, b, expected = (v[np.isfinite(expected)].astype("float64") for v in (a, b, expected))
    gradients = run(opkiln.grad(fn, (0, 1)), a, b, np.ones_like(a))
    assert_allclose(gradients, np.exp([a - np.logaddexp(a, b), b - np.logaddexp(a, b)]), rtol=1e-12)


def test_logaddexp_of_numbers():
    softplus, x = mapping(lambda x: te.logaddexp(0, x)), np.float32([0, 100])
    assert_allclose(run(softplus, x), [np.log(2), 100])
    assert_allclose(run(opkiln.grad(softplus), x, np.ones_like(x)), [0.5, 1])
    assert run(lambda: te.compute((), lambda: te.logaddexp(0, 100))) == 100


# Of x, the index and the size; `m` is te or NumPy.
BESIDE_FLOAT64 = [
    lambda m, x, i, n: x * (1.0 / n),
    lambda m, x, i, n: x * (1 / n) + n * 0.1,
    lambda m, x, i, n: x * n**-0.5,
    lambda m, x, i, n: x / m.sqrt(n) + m.sqrt(2.0),
    lambda m, x, i, n: x * (np.where if m is np else te.if_then_else)(x > 1, 0.1, 0.2),
    lambda m, x, i, n: x + m.cos(i * m.power(10000.0, i / n * -1)),
    lambda m, x, i, n: x * m.floor(i * 0.7 + 0.1),
    lambda m, x, i, n: x + 2e50,
    lambda m, x, i, n: x * float(10**30) if m is np else x * 10**30,
    lambda m, x, i, n: (x < 1e300) * 1e-300 * x,
]


@pytest.mark.parametrize("size", [11, "n"])
def test_python_floats_keep_their_digits_beside_float64(size):
    def each(x):
        def stage(formula):
            return te.compute(x.shape, lambda i: formula(te, x[i], i, x.shape[0]))

        weights = te.compute(x.shape, lambda i: (i + 1) * 0.1)
        return [*map(stage, BESIDE_FLOAT64), x * weights / ops.sum(weights), x - 2e50]

    x, i = RNG.uniform(0.5, 2, 11), np.arange(11)
    expected = [formula(np, x, i, 11) for formula in BESIDE_FLOAT64] + [x * (i + 1) / 66, x - 2e50]
    assert_allclose(build(each, [(size,)], "float64")(x), expected, rtol=1e-14)
    slope = build(opkiln.grad(lambda x: each(x)[4]), [(size,)] * 2, "float64")(x, np.ones(11))
    assert_array_equal(slope, np.where(x > 1, 0.1, 0.2))


@pytest.mark.parametrize("size", [11, "n"])
def test_a_size_keeps_its_digits_beside_a_value_that_was_widened(size):
    mean = build(lambda x: ops.sum(x.astype("float64")) * (1.0 / x.shape[0]), [(size,)])
    assert mean(np.ones(11, "float32")) == 11 * (1 / 11)


def test_float32_stays_float32_beside_float64():
    def both(x, y):
        return x * 0.1, y + x * 0.1, y.astype("float32").astype("float64")

    x, y = RNG.standard_normal(9, "float32"), RNG.standard_normal(9)
    outputs = x * np.float32(0.1), y + x * np.float32(0.1), y.astype("float32").astype("float64")
    for actual, expected in zip(run(both, x, y), outputs, strict=True):
        assert_array_equal(actual, expected, strict=True)


def test_a_half_is_divided_by_a_size_that_it_could_not_hold():
    mean = run(lambda x: ops.sum(x) / x.shape[0], np.full(70_000, 0.5, "float16"))
    assert_array_equal(mean, np.float16(0.5), strict=True)


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize(
    "declaration",
    [
        lambda x: x * 0.5,
        lambda x: ops.sum(0.5 * x + x),
        lambda x: x * (1 / x.shape[0]),
        lambda x: topi.mod(x, 0.5),
        lambda x: mapping(lambda v: te.exp(te.max(v, 0.0)))(x),
    ],
)
def test_an_output_that_a_python_float_widens_warns_once(half, declaration):
    op = opkiln.op(declaration)
    with pytest.warns(UserWarning, match=rf'astype\("{np.dtype(half).name}"\)') as caught:
        assert {op(np.ones(n, half)).dtype.name for n in (2, 3)} == {"float32"}
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "declaration",
    [
        lambda h, f: (h * 0.5).astype("float16"),
        lambda h, f: (h * 0.5).astype("float32"),
        lambda h, f: mapping(lambda v: (v * 0.5).astype("float32"))(h),
        lambda h, f: h.astype("float32") * 0.5,
        lambda h, f: h * 0.5 + f,
        lambda h, f: h * tirx.const(0.5, "float32"),
        lambda h, f: h * 2,
        lambda h, f: mapping(lambda v: te.if_then_else(v > 0.5, v, v * 2))(h),
    ],
)
def test_no_warning_where_the_dtype_has_another_reason(declaration):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        build(declaration, [(2,), (2,)], ["float16", "float32"])
