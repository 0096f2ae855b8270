"""The operators under AKG's signatures, built and launched as its scripts do, against PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

import opkiln
from opkiln import kernel_exec as akg

WINDOW = [(3, 2), (2, 1), (1, 0, 0, 1)]  # a kernel, a stride, and (top, bottom, left, right)


def data(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def tensor(*shape):
    return torch.tensor(data(*shape), requires_grad=True)


def assert_gives(op, inputs, attrs, *outputs, shapes=None, as_list=False, tolerance=1e-4):
    shapes, dtypes = shapes or [x.shape for x in inputs], [x.dtype.name for x in inputs]
    mod = akg.op_build_test(op, *([[shapes], [dtypes]] if as_list else [shapes, dtypes]), attrs)
    args = [*inputs, *map(np.zeros_like, outputs)]
    results = akg.mod_launch(mod, args, range(len(inputs), len(args)))
    for result, expected in zip(results if outputs[1:] else [results], outputs, strict=True):
        assert_allclose(result, expected, tolerance, tolerance, strict=True)


def blocked(x):
    n, c, h, w = x.shape
    return x.detach().reshape(n, c // 16, 16, h, w).permute(0, 1, 3, 4, 2).numpy().copy()


def fractal_filters(w):
    return blocked(w).transpose(1, 2, 3, 0, 4).reshape(-1, len(w) // 16, 16, 16)


def padded(x, value=0.0):
    top, bottom, left, right = WINDOW[2]
    return functional.pad(x, (left, right, top, bottom), value=value)


def test_average_pools():
    x = tensor(2, 16, 7, 6)
    y = functional.avg_pool2d(padded(x), *WINDOW[:2])
    head = tensor(*y.shape)
    x5, y5, head5, dx5 = map(blocked, (x, y, head, *torch.autograd.grad(y, x, head)))
    assert_gives(akg.avgpool, [x5], WINDOW, y5)
    assert_gives(akg.avgpool_ad, [head5, x5], WINDOW, dx5)
    assert_gives(akg.avgpool_grad, [x5, head5], WINDOW, dx5)


def test_max_pools():
    x = tensor(2, 16, 7, 6)
    y = functional.max_pool2d(padded(x, -np.inf), *WINDOW[:2])
    head = tensor(*y.shape)
    x5, y5, head5, dx5 = map(blocked, (x, y, head, *torch.autograd.grad(y, x, head)))
    windows = padded(x, -np.inf).unfold(2, 3, 2).unfold(3, 2, 1)
    taps = [[blocked(windows[..., i, j]) == y5 for j in range(2)] for i in range(3)]
    mask = np.array(taps, "float32").transpose(2, 3, 0, 1, 4, 5, 6)
    any_image = [(*(akg.tvm.var(f"I{axis}") for axis in range(4)), 16)]
    assert_gives(akg.maxpool, [x5], WINDOW, y5, shapes=any_image)
    assert_gives(akg.maxpool_with_argmax, [x5], WINDOW, y5, mask)
    assert_gives(akg.maxpool_ad, [head5, x5, y5, mask], WINDOW, dx5)


def test_equal_maxima_all_take_the_head():
    x, head = np.ones((1, 1, 2, 2, 16), "float16"), np.full((1, 1, 1, 1, 16), 3, "float16")
    assert_gives(akg.maxpool_ad_all_max, [head, x], [2, 2, "VALID"], 3 * x)


def test_indices_are_int32_and_a_scalar_has_one_element():
    x = data(5, 9)
    assert_gives(akg.argmax, [x], [-1], x.argmax(1).astype("int32"))
    assert_gives(akg.argmin, [x[0]], [0], np.array([x[0].argmin()], "int32"))


def test_relu_and_softmax_with_their_gradients():
    x, head = data(4, 9), data(9, 4).T
    x[0, 0] = 0
    y = torch.tensor(x).softmax(0).numpy()
    assert_gives(akg.relu, [x], None, np.maximum(x, 0))
    assert_gives(akg.relu_ad, [head, x], None, head * (x > 0))
    assert_gives(akg.softmax_ad, [head, x], [0], y * (head - (head * y).sum(0)))


@pytest.mark.parametrize(("trans_a", "trans_b"), [(False, True), (True, False)])
def test_batched_products_of_run_time_sizes(trans_a, trans_b):
    a, b = data(2, 5, 7), data(2, 7, 3)
    stored = [x.swapaxes(1, 2) if swap else x for x, swap in ((a, trans_a), (b, trans_b))]
    sizes = {size: akg.tvm.var("I") for size in (2, 5, 7, 3)}
    shapes = [[sizes[size] for size in x.shape] for x in stored] + [[akg.tvm.var("I")]]
    for bias in (data(3), data(1)):
        inputs = [*stored, bias]
        assert_gives(akg.batchmatmul_bias, inputs, [trans_a, trans_b], a @ b + bias, shapes=shapes)
    with pytest.raises(opkiln.Error, match="it must broadcast"):
        inputs = [*stored, data(2)]
        assert_gives(akg.batchmatmul_bias, inputs, [trans_a, trans_b], a @ b, shapes=shapes)


def test_a_convolution_and_its_gradients():
    x, w, bias = tensor(2, 32, 7, 6), tensor(16, 32, 3, 2), tensor(16)
    y = functional.conv2d(padded(x), w, bias, WINDOW[1], dilation=(1, 2))
    head = tensor(*y.shape)
    dx, dw = torch.autograd.grad(y, (x, w), head)
    attrs = [tuple(x.shape), tuple(w.shape), WINDOW[2], WINDOW[1], (1, 2)]
    x5, w4, head5 = blocked(x), fractal_filters(w), blocked(head)
    inputs = [x5, w4, blocked(bias.reshape(1, 16, 1, 1))]
    assert_gives(akg.conv, inputs, [*attrs, True, {}], blocked(y), as_list=True)
    assert_gives(akg.conv_backprop_input, [head5, w4], attrs, blocked(dx), as_list=True)
    halves = [head5.astype("float16"), x5.astype("float16")]
    expected = fractal_filters(dw)
    assert_gives(akg.conv_backprop_filter, halves, attrs, expected, as_list=True, tolerance=1e-2)


def fractal(matrix, form):
    rows, columns = matrix.shape
    blocks = matrix.reshape(rows // 16, 16, columns // 16, 16)
    between, within = {"Z": "ac", "N": "ca"}[form[1]], {"z": "bd", "n": "db"}[form[0]]
    return np.einsum(f"abcd->{between}{within}", blocks)[None]


@pytest.mark.parametrize(
    ("forms", "transposes", "dtype", "out_dtype"),
    [
        (("zZ", "nZ", "zN"), (False, False), "float16", "float16"),
        (("zN", "nN", "zZ"), (True, False), "float16", "float32"),
        (("zZ", "zN", "zN"), (False, True), "int8", "int32"),
    ],
)
def test_fractal_products(forms, transposes, dtype, out_dtype):
    x, y, bias = (np.rint(4 * data(*shape)) for shape in [(32, 48), (48, 64), (64,)])
    stored = [m.T if swap else m for m, swap in zip((x, y), transposes, strict=True)]
    inputs = [*(fractal(m, form).astype(dtype) for m, form in zip(stored, forms, strict=False))]
    expected = fractal(x @ y + bias, forms[2]).astype(out_dtype)
    attrs = [out_dtype, *forms, *transposes, {}]
    assert_gives(akg.matmul, [*inputs, bias.astype(out_dtype)], attrs, expected, tolerance=0)


IMAGE, FILTERS = (1, 1, 4, 4, 16), (9, 1, 16, 16)
GEOMETRY = [(1, 16, 4, 4), (16, 16, 3, 3), 0, 1, 1]


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "message"),
    [
        (akg.conv, [[IMAGE, FILTERS]], [*GEOMETRY, True], "bias of rank 5"),
        (akg.conv, [[IMAGE, (4, 1, 16, 16)]], GEOMETRY, r"it must be \(9, 1, 16, 16\)"),
        (akg.conv_backprop_input, [[IMAGE, FILTERS]], GEOMETRY, "head has shape"),
        (akg.matmul, [FILTERS, FILTERS], [None, "float32", "ZZ"], "left_format is 'ZZ'"),
        (akg.matmul, [(16, 16), FILTERS], [None, "float32"], "rank 4 or more"),
        (akg.batchmatmul, [(3,), (3, 3)], [True], "only a matrix"),
        (akg.relu_ad, [(3,), (4,)], None, "the shape of a"),
    ],
)
def test_bad_operands(op, shapes, attrs, message):
    with pytest.raises(opkiln.Error, match=message):
        akg.op_build(op, shapes, "float32", attrs)


def test_a_variable_may_be_an_attribute_and_part_of_a_formula():
    n = akg.tvm.var("n")

    def spread(head, like, shape):
        return akg.mean_ad(head, shape, 1, False), akg.relu(like)

    mod = akg.op_build(spread, [(n,), (2 * n,)], "float32", [(n, 4)])
    args = [data(3), data(6), np.zeros((3, 4), "float32"), np.zeros(6, "float32")]
    assert_array_equal(akg.mod_launch(mod, args, (2,)), np.repeat(data(3)[:, None] / 4, 4, 1))
