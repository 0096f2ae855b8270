"""Small inputs of the kinds that libraries get wrong: a worked example, then the whole kind."""

import itertools
from math import inf, nan

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import opkiln
from opkiln import ops
from opkiln.dsl.dtypes import FLOATS, numpy_dtype
from opkiln.dsl.evaluator import evaluate
from opkiln.dsl.te.trace import trace
from tests.dsl.operators import oracles
from tests.target import build, run


def row(values, dtype="float32"):
    return np.array(values, dtype).reshape(1, 1, 1, -1)


def along_width(kernel, stride, padding, **options):
    return {"kernel": (1, kernel), "stride": (1, stride), "padding": (0, padding), **options}


def formula(fn, *arrays, **attrs):
    declaration = trace(fn, [a.shape for a in arrays], [a.dtype for a in arrays], attrs)
    return evaluate(declaration.inputs, declaration.outputs, arrays)


# The operator, a row of input, the attributes, the result, and the gradient for a head of ones.
POOLS = {
    "ceil_mode adds no window that starts in the padding": (
        ops.max_pool2d, [1, 2, 3], along_width(2, 2, 1, ceil_mode=True), [1, 3], [1, 0, 1]),
    "ceil_mode's overhang is not in the divisor": (
        ops.avg_pool2d, [2, 4, 6, 8], along_width(3, 2, 1, ceil_mode=True), [2, 6, 4],
        [1 / 3, 2 / 3, 1 / 3, 5 / 6]),
    "nor in the gradient's": (
        ops.avg_pool2d, [1, 2, 3], along_width(2, 2, 0, ceil_mode=True), [1.5, 3], [0.5, 0.5, 1]),
    "ceil_mode's only window may be longer than the input": (
        ops.avg_pool2d, [1, 2, 6], along_width(1280, 1280, 0, ceil_mode=True), [3], [1 / 3] * 3),
    "NaN wins a max": (ops.max_pool2d, [1, nan, 2], along_width(3, 1, 0), [nan], [0, 1, 0]),
    "a window of -inf": (ops.max_pool2d, [-inf, -inf], along_width(2, 2, 0), [-inf], [1, 0]),
    "padding takes no gradient": (ops.max_pool2d, [0, -1], along_width(3, 1, 1), [0, 0], [2, 0]),
    "padding does not beat -inf": (
        ops.max_pool2d, [-inf, -inf], along_width(3, 1, 1), [-inf, -inf], [2, 0]),
    "uncovered cells get zero": (
        ops.max_pool2d, [1, 2, 3, 4, 5], along_width(2, 2, 0), [2, 4], [0, 1, 0, 1, 0]),
    "gaps between windows get zero": (
        ops.avg_pool2d, [1, 2, 3, 4, 5], along_width(1, 3, 0), [1, 4], [1, 0, 0, 1, 0]),
}  # fmt: skip


@pytest.mark.parametrize("kind", POOLS)
def test_pool(kind):
    fn, x, attrs, y, dx = POOLS[kind]
    assert_array_equal(run(fn, row(x), **attrs), row(y))
    assert_allclose(run(opkiln.grad(fn), row(x), np.ones_like(row(y)), **attrs), row(dx), 2e-7)


def test_ceil_mode_agrees_with_pytorch_on_every_small_geometry():
    pools = [(ops.max_pool1d, oracles.max_pool, {})]
    pools += [(ops.avg_pool1d, oracles.avg_pool, {"count_include_pad": c}) for c in (True, False)]
    for size, kernel, stride in itertools.product(range(1, 7), range(1, 5), range(1, 5)):
        x = np.random.default_rng(size).standard_normal((1, 1, size))
        for padding, (fn, oracle, options) in itertools.product(range(kernel // 2 + 1), pools):
            if size + 2 * padding + stride > kernel:
                attrs = {"kernel": kernel, "stride": stride, "padding": padding, **options}
                expected = oracle(torch.tensor(x), **attrs, ceil_mode=True).numpy()
                assert_allclose(
                    formula(fn, x, **attrs, ceil_mode=True)[0], expected, 1e-14, strict=True
                )


def test_a_pool_is_refused_exactly_when_a_window_has_no_real_cell():
    geometries = itertools.product((1, 2, 4), (1, 2, 3), (1, 2), (1, 3), range(5), (0, 1, 3))
    for size, kernel, stride, dilation, before, after in geometries:
        starts = range(-before, size + after - (kernel - 1) * dilation, stride)
        real = [any(0 <= s + k * dilation < size for k in range(kernel)) for s in starts]
        attrs = {"kernel": kernel, "stride": stride, "dilation": dilation}
        attrs["padding"] = [(before, after)]
        if real and not all(real):
            with pytest.raises(opkiln.Error, match="padding"):
                trace(ops.max_pool1d, [(1, 1, size)], attrs=attrs)
        elif real and max(before, after) <= (kernel - 1) * dilation:
            (y,) = trace(ops.max_pool1d, [(1, 1, size)], attrs=attrs).outputs
            assert y.shape[2] == len(starts)


def test_a_window_wholly_in_the_padding_is_refused():
    with pytest.raises(opkiln.Error, match="padding"):
        run(ops.max_pool2d, row([3, 5]), **along_width(2, 2, 2))


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_wins_wherever_it_stands(dtype):
    # Channel c has its NaN in cell c, so every vector lane and every tap meets one.
    x = np.tile(np.arange(36.0), (36, 1))
    np.fill_diagonal(x, nan)
    x = x.reshape(1, 36, 6, 6).astype(numpy_dtype(dtype))
    head = np.ones((1, 36, 1, 1), x.dtype)
    y, index, dx = run(opkiln.value_and_grad(ops.max_pool2d_with_index), x, head, kernel=6)
    assert np.isnan(y.astype("float32")).all()
    assert np.isnan(run(ops.max_pool2d, x, kernel=6).astype("float32")).all()
    assert_array_equal(index.ravel(), np.arange(36))
    assert_array_equal(dx.astype("float32").reshape(36, 36), np.eye(36))


@pytest.mark.parametrize(("fn", "infinity"), [(ops.max, -inf), (ops.min, inf)])
def test_a_reduction_of_infinities(fn, infinity):
    x, head = np.full((3, 40), infinity, "float32"), np.ones(3, "float32")
    y, dx = run(opkiln.value_and_grad(fn), x, head, axis=1)
    assert_array_equal(y, [infinity] * 3)
    assert_array_equal(dx, [[1] + [0] * 39] * 3)


def test_same_padding_depends_on_the_stride():
    y = run(ops.conv2d, row([1, 2, 3, 4]), row([1, 10, 100]), stride=(1, 2), padding="same")
    assert_array_equal(y, row([321, 43]))
    for size, kernel, stride, dilation in itertools.product(*[range(1, 5)] * 3, (1, 2)):
        x, w = np.arange(1.0, size + 1)[None, None], 10.0 ** np.arange(kernel)[None, None]
        attrs = {"stride": stride, "dilation": dilation, "padding": "Same"}
        expected = oracles.conv(torch.tensor(x), torch.tensor(w), **attrs).numpy()
        assert expected.shape[2] == -(-size // stride)
        assert_array_equal(formula(ops.conv1d, x, w, **attrs)[0], expected, strict=True)


def test_convolution_padding_may_exceed_the_kernel():
    x, w, y = row([1, 2]), row([1, 10]), row([0, 0, 10, 21, 2, 0, 0])
    assert_array_equal(run(ops.conv2d, x, w, padding=(0, 3)), y)
    dx, dw = run(opkiln.grad(ops.conv2d, (0, 1)), x, w, np.ones_like(y), padding=(0, 3))
    assert_array_equal(dx, row([11, 11]))
    assert_array_equal(dw, row([3, 3]))


def test_float16_accumulates_in_float32():
    x = np.full((8, 8), 2000, "float16")
    assert run(ops.mean, x) == 2000
    assert run(ops.avg_pool2d, x[None, None], kernel=8) == 2000
    assert run(ops.mean, np.ones(100_000, "float16")) == 1
    assert run(ops.matmul, *[np.ones(5000, "float16")] * 2) == 5000


@pytest.mark.parametrize(
    ("shape", "axis"), [((1_000_000,), None), ((1_000_000, 3), 0), ((1000, 2, 1000), (0, 2))]
)
def test_long_float32_sums_do_not_drift(shape, axis):
    assert_allclose(run(ops.sum, np.full(shape, 0.1, "float32"), axis=axis), 100_000, 1e-5)


def test_an_empty_reduction_writes_its_identity():
    for shape in ((2, 0), ("n", "m")):
        out = np.full(2, nan, "float32")
        build(ops.sum, [shape], axis=1)(np.zeros((2, 0), "float32"), out=out)
        assert_array_equal(out, [0, 0])
    assert np.isnan(run(ops.mean, np.zeros((2, 0), "float32"), axis=1)).all()


@pytest.mark.parametrize(
    ("x", "w", "attrs"),
    [
        ((1, 4, 3, 3), (1, 2, 1, 1), {}),
        ((1, 2, 3, 3), (1, 4, 1, 1), {}),
        ((1, 3, 3, 4), (4, 1, 1, 2), {"layout": "NHWC"}),
        ((1, 2, 3, 3, 16), (16, 16, 1, 1), {"layout": "NC1HWC0"}),
        ((1, 4, 3, 3), (2, 4, 1, 1), {"groups": 2}),
    ],
)
def test_channels_that_disagree_are_refused(x, w, attrs):
    with pytest.raises(opkiln.Error, match="channel"):
        build(ops.conv2d, [x, w], **attrs)


@pytest.mark.parametrize("index", [-1, 4, 2**40])
def test_scatter_refuses_an_index_out_of_range(index):
    with pytest.raises(IndexError, match=str(index)):
        run(ops.scatter, np.ones(3, "float32"), np.array([0, index, 1]), shape=(4,))
