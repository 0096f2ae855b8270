"""Attention and fused losses on a GPU: right against PyTorch, with no scores in memory."""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional

import opkiln
from opkiln import ops
from opkiln.targets.cuda.emulator.counts import counting
from opkiln.tools.bench import attention_forms, torch_forms
from opkiln.tools.runtime.torch_tensors import from_numpy


def gaussian(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def build(fn, tensors, choices=None, **options):
    shapes, dtypes = [t.shape for t in tensors], [str(t.dtype)[6:] for t in tensors]
    config = choices and json.dumps({"version": 1, "choices": choices})
    kernel = opkiln.build(fn, shapes, dtypes, target="cuda-emu", config=config, **options)
    assert "rule chain: chosen" in kernel.explain()
    return kernel


def run(kernel, tensors):
    arrays = [
        t.view(torch.int16).numpy().view("bfloat16") if t.dtype is torch.bfloat16 else t.numpy()
        for t in tensors
    ]
    results = kernel(*arrays)
    return [from_numpy(r).double() for r in (results if isinstance(results, tuple) else [results])]


def assert_matches(results, fn, tensors, count, rtol=2e-5):
    wide = [t.double() if t.is_floating_point() else t for t in tensors]
    for result, expected in zip(results, torch_forms.step(fn, wide, count)(), strict=True):
        torch.testing.assert_close(result, expected, rtol=rtol, atol=2e-5, equal_nan=True)


def causal(q, k, v):
    return attention_forms.attention(q, k, v, causal=True)


def test_the_forward_pass_is_one_kernel_with_no_workspace():
    tensors = gaussian((1, 2, 70, 24), (1, 2, 90, 24), (1, 2, 90, 20))
    kernel = build(ops.attention, tensors)
    with counting() as counts:
        assert_matches(run(kernel, tensors), functional.scaled_dot_product_attention, tensors, 3)
    assert kernel.workspace_bytes == 0 and [c.bank_conflicts for c in counts.values()] == [0]


def test_half_training_is_on_tensor_cores_stores_no_scores_and_is_reproducible():
    tensors = gaussian(*[(1, 1, 200, 16)] * 4, dtype=torch.bfloat16)
    step = opkiln.value_and_grad(ops.attention, (0, 1, 2))
    kernel = build(step, tensors, attrs={"causal": True})
    with counting() as counts:
        assert_matches(run(kernel, tensors), causal, tensors, 3, rtol=2**-8)
    sweeps = [each for each in counts.values() if each.mmas]
    assert [(each.tensor_share, each.bank_conflicts) for each in sweeps] == [(1, 0)] * 3
    assert kernel.reproducible and kernel.workspace_bytes < 200 * 200


@pytest.mark.parametrize("mask", ["indices", "data"])
def test_hidden_tiles_are_skipped_unless_they_could_count(mask):
    def attention(q, k, v, ids):
        positions = torch.arange(q.shape[0])
        hidden = ids[:, None] != ids if mask == "data" else positions[:, None] < positions
        return (q @ k.T).masked_fill(hidden, -1e9).softmax(-1) @ v

    tensors = [*gaussian(*[(128, 16)] * 3), torch.arange(128) // 64]
    kernel, work = build(attention, tensors), []
    whole = 2 * 128 * 128 * 16
    for change in (None, "infinity", "low scores"):
        q, k, v, _ = tensors = [t.clone() for t in tensors]
        v[-1, 3] = np.inf if change == "infinity" else 0
        if change == "low scores":
            q[:], k[:] = 2.0**14, -(2.0**14)
        with counting() as counts:
            assert_matches(run(kernel, tensors), attention, tensors, 4)
        work.append(sum(each.scalar_multiply_adds for each in counts.values()) / whole)
    assert work[0] == (0.5 if mask == "data" else 0.75) and min(work[1:]) >= 1


def test_weights_in_pieces_keep_an_infinity():
    tensors = gaussian(*[(1, 1, 32, 16)] * 3, dtype=torch.float16)
    tensors[2][0, 0, 5, 7] = np.inf
    results = run(build(ops.attention, tensors), tensors)
    assert_matches(results, attention_forms.attention, tensors, 3, rtol=2**-11)
    assert results[0][..., 7].isposinf().all()


def test_a_hidden_layer_that_is_declared_half_goes_from_registers_to_tensor_cores():
    def layers(x, up, down):
        return (x @ up).relu() @ down

    tensors = [t.round() for t in gaussian((40, 16), (16, 72), (72, 24), dtype=torch.float16)]
    kernel = build(layers, tensors)
    assert "opkiln_weigh<" in kernel.source()
    assert_matches(run(kernel, tensors), layers, tensors, 3, rtol=0)


def test_a_loss_with_deep_products_wide_gradients_and_columns_in_parts():
    x, w = (t / 4 for t in gaussian((20, 330), (70, 330)))
    tensors = [x, w, torch.arange(20) * 3, torch.tensor(1.0)]
    step = opkiln.value_and_grad(attention_forms.linear_cross_entropy, (0, 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("opkiln.schedules.rewrites.chains._SHALLOW", 512)
        patch.setattr("opkiln.schedules.cuda.rules.chain.fusing._HUGE_BYTES", 0)
        choices = json.loads(build(step, tensors).config.to_json())["choices"]
        for key in (key for key in choices if ".chain." in key):
            choices[key]["parts"] = 2
        kernel = build(step, tensors, choices)
    assert_matches(run(kernel, tensors), attention_forms.linear_cross_entropy, tensors, 3)


@pytest.mark.parametrize(
    ("tokens", "limit", "is_fused"),
    [(2048, None, False), (2048, 64 << 20, True), (8192, None, True)],
)
def test_a_wide_product_is_stored_unless_memory_is_short(tokens, limit, is_fused):
    shapes, dtypes = [(tokens, 768), (50257, 768), (tokens,)], ["float32", "float32", "int64"]
    options = {"target": "cuda-emu", "policy": opkiln.Policy(workspace_limit=limit)}
    kernel = opkiln.build(attention_forms.linear_cross_entropy, shapes, dtypes, **options)
    assert ("rule chain: chosen" in kernel.explain()) == is_fused
    assert (kernel.workspace_bytes < tokens * 50257) == is_fused


def test_a_config_from_before_chains_were_fused_still_fits():
    tensors = gaussian(*[(1, 1, 32, 16)] * 3)
    shapes, config = [t.shape for t in tensors], {"0.contraction.0": {"rows": 2}}
    text = json.dumps({"version": 1, "choices": config})
    kernel = opkiln.build(ops.attention, shapes, target="cuda-emu", config=text)
    assert "rule chain" not in kernel.explain()
