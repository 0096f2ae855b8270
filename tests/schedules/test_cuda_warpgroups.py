"""Products by `wgmma` are right in the emulator, and as accurate as float32 arithmetic."""

import json

import numpy as np
import pytest
import torch

import opkiln
from opkiln import ops
from opkiln.schedules.cuda.rules.staging import warpgroups
from opkiln.targets.cuda.emulator.counts import counting
from opkiln.tools.bench import attention_forms
from opkiln.tools.runtime.kernel import program_of
from tests.schedules import test_cuda_chains as chains
from tests.schedules.test_cuda_tensor_cores import integers, product

H100 = {"kind": "cuda-emu", "arch": "sm_90", "multiprocessors": 132}
USUALLY = warpgroups.IS_USUAL


@pytest.fixture(autouse=True)
def _as_if_tuned(monkeypatch, cache):
    monkeypatch.setattr(warpgroups, "IS_USUAL", True)


def build(fn, arrays, tile=None, **options):
    shapes, dtypes = [a.shape for a in arrays], [a.dtype.name for a in arrays]
    choices = {"0.warpgroups.0": {"used": True}, "0.group_tile.0": tile}
    config = tile and json.dumps({"version": 1, "choices": choices})
    kernel = opkiln.build(fn, shapes, dtypes, target=H100, config=config, **options)
    assert "opkiln_start_product<" in kernel.source()
    return kernel


def tile_of(swapped, groups, columns, depth, stages):
    return dict(locals())


@pytest.mark.parametrize(
    ("left", "right", "flipped", "sizes", "tile"),
    [
        ("float16", "float16", False, (136, 144, 200), (False, 2, 128, 64, 3)),
        ("bfloat16", "bfloat16", True, (136, 264, 168), (False, 2, 256, 32, 4)),
        ("bfloat16", "bfloat16", True, (35, 33, 71), (True, 1, 32, 128, 2)),
        ("float32", "float32", False, (132, 136, 100), (False, 2, 128, 32, 2)),
        ("float32", "float32", True, (70, 19, 71), (False, 1, 16, 64, 1)),
        ("float32", "int8", False, (16, 80, 72), (True, 1, 16, 32, 2)),
    ],
)
def test_operands_may_lie_either_way(left, right, flipped, sizes, tile):
    m, n, k = sizes
    a, b = integers((m, k), left), integers((k, n), right)
    arrays = [a.T.copy(), b.T.copy()] if flipped else [a, b]
    kernel = build(product, arrays, tile_of(*tile), attrs={"flipped": flipped})
    with counting() as counts:
        np.testing.assert_array_equal(kernel(*arrays), a.astype(int) @ b.astype(int))
    assert counts["kernel0"].tensor_share == 1 and counts["kernel0"].bank_conflicts == 0


def test_bytes_that_lie_along_their_terms_are_exact():
    a, b = integers((70, 160), "uint8"), integers((48, 160), "int8")
    kernel = build(lambda a, b: product(a, b.T), [a, b])
    np.testing.assert_array_equal(kernel(a, b), a.astype(int) @ b.T.astype(int))


def test_pieces_keep_every_bit_of_a_float32():
    rng = np.random.default_rng(0)
    a = (rng.standard_normal((64, 64)) * 10.0 ** rng.integers(-28, 38, (64, 64))).astype("f")
    a[0, 0], eye = np.finfo("f").max, np.eye(64, dtype="f")
    kernel = build(ops.matmul, [a, eye], tile_of(False, 1, 64, 32, 2))
    np.testing.assert_array_equal(kernel(a, eye), a)
    np.testing.assert_array_equal(kernel(eye, a), a)


def test_pieces_err_no_more_than_a_running_sum():
    a, b = np.random.default_rng(0).random((2, 64, 512), "f")
    kernel = build(ops.matmul, [a, b.T], tile_of(False, 1, 64, 32, 2))
    exact, running = a.astype("d") @ b.T, np.cumsum(a[:, None] * b, axis=2)[..., -1]
    assert np.abs(kernel(a, b.T) - exact).max() <= np.abs(running - exact).max()


def test_pieces_keep_infinities_and_nan():
    a, b = np.ones((2, 64, 64), "f")
    a[3, 5], a[4, 6], b[7, 8], b[5, 9] = np.inf, np.nan, -np.inf, 0
    with np.errstate(invalid="ignore"):
        expected = (a[:, None] * b.T).sum(2)
    kernel = build(ops.matmul, [a, b], tile_of(False, 1, 64, 32, 2))
    np.testing.assert_array_equal(kernel(a, b), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_run_time_sizes_and_a_long_sum(dtype):
    a, b = integers((20, 4200), dtype) // 8, integers((4200, 24), dtype) // 8
    kernel = opkiln.build(product, [("m", "k"), ("k", "n")], dtype, target=H100)
    assert "opkiln_start_product<" in kernel.source()
    np.testing.assert_array_equal(kernel(a, b), a.astype(int) @ b.astype(int))
    assert not kernel(a[:5, :0], b[:0, :9]).any()


@pytest.mark.parametrize(("layout", "dtype"), [("NCHW", "float32"), ("NHWC", "float16")])
def test_a_convolution_and_both_its_gradients(layout, dtype):
    shapes = (2, 16, 9, 9), (24, 16, 3, 3), (2, 24, 5, 5)
    x, w, head = tensors = [torch.tensor(integers(s, dtype) // 32).double() for s in shapes]
    order, attrs = (0, 2, 3, 1) if layout == "NHWC" else (0, 1, 2, 3), {"stride": 2, "padding": 1}
    arrays = [t.permute(order).numpy().astype(dtype) for t in tensors]
    step = opkiln.value_and_grad(ops.conv2d, (0, 1))
    results = build(step, arrays, attrs=attrs | {"layout": layout})(*arrays)
    y = torch.conv2d(x.requires_grad_(), w.requires_grad_(), **attrs)
    for result, expected in zip(results, (y, *torch.autograd.grad(y, (x, w), head)), strict=True):
        np.testing.assert_array_equal(result, expected.detach().permute(order))


def build_chain(fn, tensors, **options):
    shapes, dtypes = [t.shape for t in tensors], [str(t.dtype)[6:] for t in tensors]
    kernel = opkiln.build(fn, shapes, dtypes, target=H100, **options)
    assert "opkiln_group_weigh" in kernel.source()
    return kernel


@pytest.mark.parametrize(
    ("dtype", "features", "rtol"),
    [(torch.float32, 24, 2e-5), (torch.float32, 128, 2e-5), (torch.bfloat16, 80, 2**-8)],
)
def test_attention_in_training(dtype, features, rtol):
    tensors = chains.gaussian(*[(1, 1, 70, features)] * 4, dtype=dtype)
    step = opkiln.value_and_grad(ops.attention, (0, 1, 2))
    kernel = build_chain(step, tensors, attrs={"causal": True})
    with counting() as counts:
        chains.assert_matches(chains.run(kernel, tensors), chains.causal, tensors, 3, rtol=rtol)
    sweeps = [each for each in counts.values() if each.mmas]
    assert [(each.tensor_share, each.bank_conflicts) for each in sweeps] == [(1, 0)] * 3


def test_attention_keeps_an_infinite_score_and_an_infinite_value():
    q, k, v = tensors = chains.gaussian(*[(1, 1, 40, 16)] * 3)
    q[..., 2], k[0, 0, 9, 2], v[0, 0, 5, 7] = 1, -np.inf, np.inf
    results = chains.run(build_chain(ops.attention, tensors), tensors)
    chains.assert_matches(results, attention_forms.attention, tensors, 3)
    assert results[0][..., 7].isposinf().all() and results[0][..., :7].isfinite().all()


def test_weights_that_are_declared_half_go_in_whole():
    def layers(x, up, down):
        return (x @ up).relu() @ down

    shapes = (40, 16), (16, 72), (72, 24)
    tensors = [t.round() for t in chains.gaussian(*shapes, dtype=torch.float16)]
    kernel = build_chain(layers, tensors)
    assert "opkiln_group_weigh<" in kernel.source()
    chains.assert_matches(chains.run(kernel, tensors), layers, tensors, 3, rtol=0)


def test_the_same_text_runs_on_a_gpu_without_wgmma(monkeypatch):
    monkeypatch.setenv("CXX", "g++ -D__CUDA_ARCH__=800")
    tensors = chains.gaussian(*[(1, 1, 33, 32)] * 3)
    with counting() as counts:
        results = chains.run(build_chain(ops.attention, tensors), tensors)
    chains.assert_matches(results, attention_forms.attention, tensors, 3)
    assert counts["kernel0"].matrix_loads


@pytest.mark.parametrize(
    ("fn", "count", "decision"),
    [(ops.matmul, 2, "0.warpgroups.0"), (ops.attention, 3, "0.sweeps.0")],
)
def test_only_a_tuner_turns_to_wgmma(monkeypatch, fn, count, decision):
    monkeypatch.setattr(warpgroups, "IS_USUAL", USUALLY)
    kernel = opkiln.build(fn, [(1, 1, 64, 64)] * count, target=H100)
    assert "opkiln_start_product" not in kernel.source()
    assert [*program_of(kernel).space[decision].values()] == [[False, True]]
