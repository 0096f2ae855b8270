"""Weights that are stored narrow stay so, and are unpacked where they are used."""

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te

import opkiln
from opkiln import ops
from opkiln.dsl.dtypes import itemsize
from opkiln.tools.bench.precision_declarations import GROUP, int4_linear, int8_linear, linear
from opkiln.tools.runtime.kernel import program_of

COUNT, DEPTH = 96, 4 * GROUP
RNG = np.random.default_rng(0)


def held_bytes(kernel):
    """Return the size of the constants that the kernel's steps read, and of its workspace."""
    interface = program_of(kernel).interface
    used = [interface.buffers[i] for i in interface.used_buffers]
    fixed = [b for b in used if b.role in ("input", "packed", "workspace") and b.name != "x"]
    return sum(np.prod(buffer.shape) * itemsize(buffer.dtype) for buffer in fixed)


def int4_in_notation(x, w, scales):
    fields = torch.stack([w & 15, w >> 4], -1).flatten(1).float() - 8
    return x @ (fields.unflatten(1, (-1, GROUP)) * scales[..., None]).flatten(1).T


def half_linear(x, w):
    return linear(x, w.astype("float32"))


def weights(fn):
    """Return the stored arrays, and the values that they stand for."""
    if fn is half_linear:
        w = RNG.standard_normal((COUNT, DEPTH)).astype(ml_dtypes.bfloat16)
        return [w], w.astype("float64")
    if fn is int8_linear:
        w, scales = RNG.integers(-128, 128, (COUNT, DEPTH), "int8"), RNG.random(COUNT, "float32")
        return [w, scales], w * scales[:, None].astype("float64")
    fields, scales = RNG.integers(0, 16, (COUNT, DEPTH), "uint8"), RNG.random((COUNT, 4), "float32")
    w = fields[:, ::2] | fields[:, 1::2] << 4
    return [w, scales], (fields - 8.0) * scales.repeat(GROUP, 1)


@pytest.mark.parametrize("fn", [half_linear, int8_linear, int4_linear, int4_in_notation])
@pytest.mark.parametrize(("rows", "is_constant"), [(1, True), (3, True), (20, True), (1, False)])
def test_weights_are_right_and_never_held_wider(fn, rows, is_constant):
    x, (stored, w) = RNG.standard_normal((rows, DEPTH), "float32"), weights(fn)
    shapes, dtypes = zip(*((a.shape, a.dtype.name) for a in (x, *stored)), strict=True)
    constants = dict(enumerate(stored, 1)) if is_constant else None
    kernel = opkiln.build(fn, shapes, dtypes, constants=constants)
    result = kernel(x) if is_constant else kernel(x, *stored)
    assert_allclose(result, x @ w.T, atol=1e-5 * np.abs(x @ w.T).max())
    assert held_bytes(kernel) <= 1.1 * sum(array.nbytes for array in stored) + 2 * x.nbytes


NIBBLES = {
    "unsigned": lambda w, book: w & 15,
    "offset": lambda w, book: (w >> 4).to(torch.int32) - 8,
    "signed": lambda w, book: (w.to(torch.int8) << 4) >> 4,
    "two bits": lambda w, book: ((w >> 2) & 3).to(torch.int64) + 1000,
    "wrapping": lambda w, book: ((w & 15) - 8).to(torch.uint8),
    "codebook": lambda w, book: book[(w & 15).long()],
    "short codebook": lambda w, book: book[:5].neg()[(w % 5).long()],
}


@pytest.mark.parametrize("name", NIBBLES)
def test_a_field_of_four_bits_is_looked_up_in_a_register(name):
    def value(w, book):
        return NIBBLES[name](w, book).float()

    w, book = np.arange(4099).astype("uint8"), RNG.standard_normal(16, "float32")
    inputs = [w.shape, book.shape], ["uint8", "float32"]
    expected = value(torch.from_numpy(w), torch.from_numpy(book))
    assert_array_equal(opkiln.build(value, *inputs)(w, book), expected)
    target = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "skylake-avx512"}
    code = opkiln.build(value, *inputs, target=target).source("ll")
    assert ("permvar" in code) == (name != "wrapping")


def test_int8_weights_of_an_integer_product_keep_their_width():
    w = RNG.integers(-128, 128, (DEPTH, COUNT), "int8")
    kernel = opkiln.build(
        lambda x, w: ops.matmul(x.astype("int32"), w.astype("int32")),
        [(64, DEPTH), w.shape],
        ["uint8", "int8"],
        constants={1: w},
    )
    assert held_bytes(kernel) <= 1.1 * w.nbytes


def test_an_empty_sum_is_zero_whatever_its_scale():
    def product(x, w, scales):
        k = te.reduce_axis((0, x.shape[0]))
        return te.compute(scales.shape, lambda j: te.sum(x[k] * (w[j, k] * scales[j]), k))

    kernel = opkiln.build(product, [("k",), (2, "k"), (2,)], ["float32", "int8", "float32"])
    scales = np.array([np.inf, np.nan], "float32")
    assert kernel(np.ones(0, "float32"), np.ones((2, 0), "int8"), scales).tolist() == [0, 0]


def test_a_convolution_of_an_upsampled_image_is_planned_as_one_of_a_stored_image():
    def upsampled_conv(x, w):
        shape = (*x.shape[:2], 2 * x.shape[2], 2 * x.shape[3])
        large = te.compute(shape, lambda n, c, i, j: x[n, c, i // 2, j // 2])
        return ops.conv2d(large, w, padding=1)

    x, w = (RNG.standard_normal(shape, "float32") for shape in [(1, 64, 14, 14), (64, 64, 3, 3)])
    kernel = opkiln.build(upsampled_conv, [x.shape, w.shape], constants={1: w})
    large = torch.from_numpy(x.repeat(2, 2).repeat(2, 3)).double()
    expected = torch.nn.functional.conv2d(large, torch.from_numpy(w).double(), padding=1).numpy()
    assert "Winograd F(4x4, 3x3)" in kernel.explain()
    assert_allclose(kernel(x), expected, atol=1e-5 * np.abs(expected).max())


def test_weights_that_are_unpacked_at_build_time_export_from_any_cpu(tmp_path):
    def scaled(x, w):
        return x * ((w & 15).float() + 0.5).square()

    w = np.arange(256).astype("uint8")
    target = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "skylake-avx512"}
    options = {"constants": {1: w}, "target": target}
    kernel = opkiln.build(scaled, [(8, 256), w.shape], ["float32", "uint8"], **options)
    assert program_of(kernel).interface.setup and "permvar" not in kernel.source("ll")
    kernel.export(tmp_path / "libscaled.so")
    assert ((w % 16 + np.float32(0.5)) ** 2).tobytes() in (tmp_path / "libscaled.so").read_bytes()
