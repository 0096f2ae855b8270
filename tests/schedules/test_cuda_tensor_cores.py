"""Contractions on tensor cores are right in the emulator, and meet no bank twice."""

import json
import pickle

import numpy as np
import pytest
import torch
from tvm import te

import opkiln
from opkiln import ops
from opkiln.dsl.dtypes import numpy_dtype
from opkiln.targets.cuda.emulator.counts import counting
from opkiln.tools.runtime.kernel import program_of

TF32 = opkiln.Policy(tf32=True)


def product(a, b, flipped=False):
    """Return a @ b, or a.T @ b.T, in 32 bits."""
    dtype = "int32" if "int" in str(a.dtype) else "float32"
    a, b = (a.T, b.T) if flipped else (a, b)
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute(
        (a.shape[0], b.shape[1]),
        lambda i, j: te.sum(a[i, k].astype(dtype) * b[k, j].astype(dtype), k),
    )


def integers(shape, dtype):
    values = np.random.default_rng(len(dtype)).integers(0 if "u" in dtype else -99, 99, shape)
    return values.astype(numpy_dtype(dtype))


def build(fn, arrays, **options):
    shapes, dtypes = [a.shape for a in arrays], [a.dtype.name for a in arrays]
    return opkiln.build(fn, shapes, dtypes, target="cuda-emu", **options)


@pytest.mark.parametrize(
    ("left", "right", "flipped", "sizes"),
    [
        ("float16", "float16", False, (80, 96, 160)),
        ("bfloat16", "bfloat16", True, (35, 33, 71)),
        ("uint8", "int8", False, (35, 80, 144)),
        ("int8", "uint8", True, (80, 33, 144)),
        ("float32", "float32", True, (40, 36, 71)),
    ],
)
def test_each_instruction_takes_operands_that_lie_either_way(left, right, flipped, sizes):
    m, n, k = sizes
    a, b = integers((m, k), left), integers((k, n), right)
    arrays = [a.T.copy(), b.T.copy()] if flipped else [a, b]
    kernel = build(product, arrays, attrs={"flipped": flipped}, policy=TF32)
    with counting() as counts:
        np.testing.assert_array_equal(kernel(*arrays), a.astype(int) @ b.astype(int))
    assert counts["kernel0"].tensor_share == 1 and counts["kernel0"].bank_conflicts == 0


def test_float32_is_rounded_only_where_the_policy_allows():
    a, b = np.full((16, 16), 1 + 2**-11 + 2**-20, "f"), np.eye(16, dtype="f")
    with counting() as counts:
        np.testing.assert_array_equal(build(ops.matmul, [a, b])(a, b), a)
    assert counts["kernel0"].async_copies and counts["kernel0"].bank_conflicts == 0
    assert (build(ops.matmul, [a, b], policy=TF32)(a, b) == 1 + 2**-10).all()
    assert pickle.loads(pickle.dumps(TF32)).tf32
    with pytest.raises(opkiln.Error, match="tf32 is 1; it must be True or False"):
        opkiln.Policy(tf32=1)


def test_any_stages_and_a_band_of_blocks_with_run_time_sizes():
    a, b = integers((290, 72), "float16"), integers((72, 300), "float16")
    shapes, options = [("m", "k"), ("k", "n")], {"target": "cuda-emu"}
    space = program_of(opkiln.build(product, shapes, "float16", **options)).space
    assert space["0.pipeline.0"] == {"stages": [2, 3, 4]}
    choices = {"0.tensor_cores.0": {"rows": 1, "columns": 1}, "0.pipeline.0": {"stages": 4}}
    config = json.dumps({"version": 1, "choices": choices})
    kernel = opkiln.build(product, shapes, "float16", config=config, **options)
    np.testing.assert_array_equal(kernel(a, b), a.astype(int) @ b.astype(int))
    assert not kernel(a[:5, :0], b[:0, :9]).any()


def test_a_config_from_before_an_instruction_was_used_still_fits():
    arrays = [integers((20, 24), "bfloat16"), integers((24, 20), "bfloat16")]
    choices = {"0.contraction.0": {"rows": 2, "columns": 2, "depth": 16}}
    config = json.dumps({"version": 1, "choices": choices}, sort_keys=True)
    kernel = build(product, arrays, config=config)
    assert kernel.config.to_json() == config and "opkiln_mma" not in kernel.source()


def test_a_convolution_and_both_its_gradients_are_on_tensor_cores():
    x, w = integers((2, 9, 9, 16), "float16") // 32, integers((24, 3, 3, 16), "float16") // 32
    head, attrs = integers((2, 5, 5, 24), "float16") // 32, {"stride": 2, "padding": 1}
    step = opkiln.value_and_grad(ops.conv2d, (0, 1))
    with counting() as counts:
        results = build(step, [x, w, head], attrs=attrs | {"layout": "NHWC"})(x, w, head)
    x, w, head = (torch.tensor(a).double().permute(0, 3, 1, 2) for a in (x, w, head))
    y = torch.conv2d(x.requires_grad_(), w.requires_grad_(), **attrs)
    for result, expected in zip(results, (y, *torch.autograd.grad(y, (x, w), head)), strict=True):
        np.testing.assert_array_equal(result, expected.detach().permute(0, 2, 3, 1))
    products = [each for each in counts.values() if each.mmas]
    assert len(products) == 3 and not any(each.bank_conflicts for each in products)
    assert not any(each.scalar_multiply_adds for each in counts.values())


def test_a_tile_of_booleans_is_filled_by_aligned_vectors():
    def masked(keep, x, w):
        k = te.reduce_axis((0, 8))
        return te.compute(
            (32, 16), lambda i, j: te.sum(te.if_then_else(keep[k, i], x[k, j], w[k, j]), k)
        )

    keep, x = integers((8, 32), "int8") > 0, integers((8, 16), "float32")
    expected = keep.T.astype("f") @ x - (~keep).T.astype("f") @ x
    np.testing.assert_array_equal(build(masked, [keep, x, x])(keep, x, -x), expected)
