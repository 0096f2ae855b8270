"""Chains of reductions: what is fused, what is skipped, and what stays as it was declared."""

import functools
import math
import re

import numpy as np
import pytest
import torch
from torch.nn import functional
from tvm import te

import opkiln
from opkiln import ops
from opkiln.schedules.interface.choices import dump
from opkiln.tools.runtime.kernel import program_of
from tests.dsl.programs.trial import try_seed

HIDDEN = -math.inf
SHAPE = (1, 2, 150, 16)
FUSED = dump({"0.chains.0": {"fused": True}})  # even where a product is small enough to store


def gaussians(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, "float32") for shape in shapes]


def in_float64(fn, *arrays):
    tensors = map(torch.from_numpy, arrays)
    return fn(*(t.double() if t.is_floating_point() else t for t in tensors)).numpy()


def built(fn, *arrays, config=FUSED, **options):
    shapes, dtypes = [a.shape for a in arrays], [a.dtype for a in arrays]
    return opkiln.build(fn, shapes, dtypes, config=config, **options)


def sweeps(kernel):
    return kernel.explain().count("rule chain for")


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5)


def positions(q, k):
    return torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])


def causal(q, k, v, hidden=HIDDEN):
    i, j = positions(q, k)
    return (q @ k.mT).masked_fill(j > i, hidden).softmax(-1) @ v


def additive(q, k, v):
    return (q @ k.mT + torch.full((q.shape[-2], k.shape[-2]), HIDDEN).triu(1)).softmax(-1) @ v


def through_numbers(q, k, v):
    keep = torch.ones(q.shape[-2], k.shape[-2]).tril()
    return (q @ k.mT).masked_fill(keep == 0, -1e9).softmax(-1) @ v


def capped_window(q, k, v):
    i, j = positions(q, k)
    scores = 5 * torch.tanh(q @ k.mT / 5) - 0.1 * (i - j)
    return torch.where((j <= i) & (i - j < 20), scores, HIDDEN).softmax(-1) @ v


def prefix_sigmoid(q, k, v):
    i, j = positions(q, k)
    return torch.where((j < 10) | (j <= i), torch.sigmoid(q @ k.mT), 0) @ v


def blocks_of_log_sums(q, k, v):
    i, j = positions(q, k)
    return (q @ k.mT).masked_fill(i // 32 != j // 32, HIDDEN).logsumexp(-1)


def over_the_other_side(q, k, v):
    i, j = positions(q, k)
    return (q @ k.mT).masked_fill(j > i, HIDDEN).log_softmax(-2).exp().mT @ v


VARIANTS = [
    *(causal, additive, through_numbers, capped_window),
    *(prefix_sigmoid, blocks_of_log_sums, over_the_other_side),
]


@pytest.mark.parametrize("fn", VARIANTS)
def test_a_variant_takes_one_sweep_and_skips_tiles(fn):
    arrays = gaussians(SHAPE, SHAPE, SHAPE)
    kernel = built(fn, *arrays)
    assert_close(kernel(*arrays), in_float64(fn, *arrays))
    assert sweeps(kernel) == 1 and "tiles are skipped" in kernel.explain()
    assert "150, 150" not in kernel.explain().splitlines()[-1]


def in_te(q, k, v, ranged=False):
    """Causal attention in five stages, with the mask as a condition or as a range."""
    length, width = q.shape

    def fold(reducer, term):
        def body(i, *rest):
            j = te.reduce_axis((0, i + 1 if ranged else length))
            return reducer(term(i, j, *rest), j, where=None if ranged else j.var <= i)

        return body

    d = te.reduce_axis((0, width))
    s = te.compute((length, length), lambda i, j: te.sum(q[i, d] * k[j, d] * 0.25, d))
    peak = te.compute((length,), fold(te.max, lambda i, j: s[i, j]))
    total = te.compute((length,), fold(te.sum, lambda i, j: te.exp(s[i, j] - peak[i])))
    weight = te.compute(s.shape, lambda i, j: te.exp(s[i, j] - peak[i]) / total[i])
    return te.compute(v.shape, fold(te.sum, lambda i, j, e: weight[i, j] * v[j, e]))


@pytest.mark.parametrize("ranged", [False, True])
def test_a_term_that_is_left_out_never_meets_its_operand(ranged):
    q, k, v = gaussians(*[(150, 16)] * 3)
    kernel = built(functools.partial(in_te, ranged=ranged), q, k, v)
    assert sweeps(kernel) == 1 and "tiles are skipped" in kernel.explain()
    expected = in_float64(causal, q / 4, k, v)
    v[100, 3] = expected[100:, 3] = np.nan
    assert_close(kernel(q, k, v), expected)


@pytest.mark.parametrize("fn", [causal, additive, functools.partial(causal, hidden=-1e4)])
def test_what_is_not_finite_or_is_vast_behaves_as_declared(fn):
    kernel = built(fn, *gaussians(SHAPE, SHAPE, SHAPE))
    for operand in range(3):
        for row in (3, 140):
            for value in (np.nan, np.inf, -np.inf, 3e4):
                arrays = gaussians(SHAPE, SHAPE, SHAPE)
                arrays[operand][0, 1, row, 5] = value
                actual, expected = kernel(*arrays), fn(*map(torch.from_numpy, arrays)).numpy()
                assert (np.isnan(actual) == np.isnan(expected)).all(), (operand, row, value)
                np.testing.assert_allclose(actual, expected, rtol=0.02, atol=0.02)


def test_hidden_scores_count_where_the_others_are_no_higher():
    q, k, v = gaussians(SHAPE, SHAPE, SHAPE)
    q[..., 0], k[..., 0] = 100, -200  # so every score is far below the hidden ones
    fn = functools.partial(causal, hidden=-1e4)
    expected = in_float64(fn, q, k, v)
    assert_close(expected[..., 0, :], v[..., 1:, :].mean(-2))
    assert_close(built(fn, q, k, v)(q, k, v)[..., :-1, :], expected[..., :-1, :])


def test_the_running_maximum_keeps_large_scores_in_range():
    q, k, v = gaussians(SHAPE, SHAPE, SHAPE)
    q[..., 0], k[..., 0] = 1, np.linspace(-900, 300, SHAPE[2]) * [[[1], [-1]]]
    np.testing.assert_allclose(
        built(causal, q, k, v)(q, k, v), in_float64(causal, q, k, v), atol=1e-3
    )


def by_document(q, k, v, documents, lengths):
    _, j = positions(q, k)
    keep = (documents[:, None] == documents) & (j < lengths[:, None, None])
    return (q @ k.mT).masked_fill(~keep, HIDDEN).softmax(-1) @ v


def test_a_mask_from_data_and_rows_with_no_key():
    documents, lengths = np.repeat(np.arange(4), [7, 100, 1, 42]), np.array([150, 60])
    arrays = [*gaussians(SHAPE, SHAPE, SHAPE), documents, lengths]
    kernel, expected = built(by_document, *arrays), in_float64(by_document, *arrays)
    assert "if any point is kept" in kernel.explain()
    assert np.isnan(expected[0, 1, 107:]).all() and np.isfinite(expected[0, 0]).all()
    assert_close(kernel(*arrays), expected)


def test_a_weight_that_is_masked_after_the_softmax_is_zero_in_an_empty_row():
    def fn(q, k, v):
        i, j = positions(q, k)
        return (q @ k.mT).masked_fill(j >= i, HIDDEN).softmax(-1).masked_fill(j >= i, 0) @ v

    arrays = gaussians(SHAPE, SHAPE, SHAPE)
    kernel = built(fn, *arrays)
    assert sweeps(kernel) == 1 and not kernel(*arrays)[..., 0, :].any()
    assert_close(kernel(*arrays), in_float64(fn, *arrays))


def test_a_sum_that_no_law_repairs_takes_a_second_sweep():
    def fn(q, k, v):
        scores = q @ k.mT
        return (1 / (1 + (scores - scores.amax(-1, keepdim=True)) ** 2)) @ v

    arrays = gaussians(SHAPE, SHAPE, SHAPE)
    kernel = built(fn, *arrays)
    assert sweeps(kernel) == 2
    assert_close(kernel(*arrays), in_float64(fn, *arrays))


def test_a_log_sum_of_an_infinite_score_is_infinite():
    def log_sums(q, k):
        return (q @ k.mT).logsumexp(-1)

    q, k = gaussians(SHAPE, SHAPE)
    q[0, 0, 3, 0] = k[0, 1, 140, 0] = np.inf
    kernel = built(log_sums, q, k)
    assert sweeps(kernel) == 1
    assert_close(kernel(q, k), in_float64(log_sums, q, k))


@pytest.mark.parametrize(
    "seed", [3521, 4418, 6420], ids=["a half type by row", "narrow tiles", "an inner reduction"]
)
def test_a_random_chain(seed):
    assert try_seed(seed, "llvm").verdict == "passed"


def test_a_small_product_is_stored_unless_it_has_a_mask():
    def full(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    assert "fits in cache" in opkiln.build(full, [SHAPE] * 3).explain()
    assert sweeps(opkiln.build(full, [(1, 2, 1500, 16)] * 3)) == 1
    assert sweeps(opkiln.build(causal, [SHAPE] * 3)) == 1


def test_scores_that_are_returned_are_stored():
    kernel = opkiln.build(lambda q, k: (q @ k.mT).softmax(-1), [SHAPE, SHAPE])
    assert not sweeps(kernel) and "a tensor of its size is stored" in kernel.explain()


def contrastive(a, b):
    logits, pairs = a @ b.T, torch.arange(a.shape[0])
    return functional.cross_entropy(logits, pairs) + functional.cross_entropy(logits.T, pairs)


def test_scores_may_be_returned_in_a_half_type():
    def weights(q, k):
        scores = q @ k.mT
        return scores.half(), scores.tanh() @ k, scores.tanh().mT @ q

    q, k = gaussians(SHAPE, SHAPE)
    kernel, scores = built(weights, q, k), in_float64(lambda q, k: q @ k.mT, q, k)
    assert sweeps(kernel) == 1
    np.testing.assert_allclose(kernel(q, k)[0], scores, rtol=2**-11, atol=2e-5)


def test_both_sides_are_reduced_in_one_sweep_and_parts_give_the_same_bits():
    arrays = gaussians((300, 16), (300, 16))
    kernel = built(contrastive, *arrays)
    assert sweeps(kernel) == 1 and re.search("parts=[2-9]", kernel.explain())
    assert_close(kernel(*arrays), in_float64(contrastive, *arrays))
    assert kernel.reproducible and len({kernel(*arrays).tobytes() for _ in range(20)}) == 1


def test_wide_values_are_copied_in_strips():
    def attention(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    arrays = gaussians((1100, 16), (1100, 16), (1100, 512))
    kernel = built(attention, *arrays)
    assert sweeps(kernel) == 1 and "_tile < 6" in kernel.explain()
    assert_close(kernel(*arrays), in_float64(attention, *arrays))


def test_run_time_lengths_from_none_to_many():
    kernel = opkiln.build(causal, [(1, 2, "n", 16), (1, 2, "m", 16), (1, 2, "m", 16)])
    assert sweeps(kernel) == 1
    for n, m in [(0, 5), (1, 1), (1, 200), (17, 3), (49, 97), (230, 230)]:
        arrays = gaussians((1, 2, n, 16), (1, 2, m, 16), (1, 2, m, 16))
        assert_close(kernel(*arrays), in_float64(causal, *arrays))


def test_training_at_16384_tokens_takes_memory_linear_in_the_length():
    step = opkiln.value_and_grad(functools.partial(ops.attention, causal=True), (0, 1, 2))
    short, long = (opkiln.build(step, [(1, 8, n, 64)] * 4).workspace_bytes for n in (4096, 16384))
    assert long <= 4 * short and long < 8 * 16384**2 * 4 / 100


def test_a_loss_over_50257_classes_takes_under_a_quarter_of_its_logits():
    def shifted_loss(x, w, labels):
        logits = functional.linear(x, w)[:, :-1]
        return functional.cross_entropy(logits.reshape(-1, w.shape[0]), labels[:, 1:].reshape(-1))

    step, dtypes = opkiln.value_and_grad(shifted_loss, (0, 1)), ["float32"] * 4
    dtypes[2] = "int64"
    kernel = opkiln.build(step, [(4, 512, 768), (50257, 768), (4, 512), ()], dtypes)
    assert kernel.workspace_bytes < 2048 * 50257 * 4 / 4
    x, w = gaussians((2, 20, 16), (300, 16))
    labels = np.random.default_rng(0).integers(0, 300, (2, 20))
    labels[0, 5] = -100
    assert opkiln.check(shifted_loss, inputs=[x, w, labels]).ok


def thin(x, w, deep, other):
    return (deep @ other).relu().sum(0)


def beside_a_deep_product(x, w, deep, other):
    return (x @ w + deep @ other).relu().sum(0)


@pytest.mark.parametrize(
    ("fn", "depth", "columns", "reason"),
    [(thin, 128, 16, "operand is much the larger"), (beside_a_deep_product, 640, 300, "deep")],
)
def test_a_chain_that_would_lose_is_fused_only_for_a_config_that_had_it(fn, depth, columns, reason):
    rows = (5 << 20) // (4 * columns)
    arrays = gaussians((rows, 32), (32, columns), (rows, depth), (depth, columns))
    stored, fused = built(fn, *arrays, config=None), built(fn, *arrays)
    assert not sweeps(stored) and re.search(f"begins no chain, as .*{reason}", stored.explain())
    assert sweeps(fused)
    for kernel in (stored, fused):
        assert built(fn, *arrays, config=kernel.config).config == kernel.config
        assert_close(kernel(*arrays), in_float64(fn, *arrays))


def test_a_config_from_before_chains_still_gives_its_plan():
    apart = opkiln.build(causal, [SHAPE] * 3, config=dump({"0.chains.0": {"fused": False}}))
    settings = program_of(apart).space.keys() - {"0.chains.0"}
    older = opkiln.build(causal, [SHAPE] * 3, config=dump({key: {} for key in settings}))
    assert not sweeps(older) and older.config == apart.config


def test_on_cuda_a_chain_is_right_by_the_other_rules():
    report = opkiln.check(capped_window, [(1, 2, 40, 16)] * 3, target="cuda-emu")
    assert report.ok, report


def divided_inside(q, k, v):
    """Causal attention with the scale and the total inside their sums."""
    (length, width), (d, j) = q.shape, (te.reduce_axis((0, n)) for n in q.shape[::-1])
    s = te.compute((length, length), lambda i, j: te.sum(q[i, d] * k[j, d] / 3.0, d))
    peak = te.compute((length,), lambda i: te.max(s[i, j], j, where=j.var <= i))
    e = te.compute(s.shape, lambda i, j: te.if_then_else(j <= i, te.exp(s[i, j] - peak[i]), 0.0))
    total = te.compute((length,), lambda i: te.sum(e[i, j], j))
    return te.compute((length, width), lambda i, c: te.sum(e[i, j] * v[j, c] / total[i], j))


def test_factors_inside_the_sums_store_no_scores_in_the_gradient():
    arrays = gaussians(*[(300, 16)] * 4)
    kernel = built(opkiln.grad(divided_inside, (0, 1, 2)), *arrays)
    assert "300, 300" not in kernel.explain().splitlines()[-1]
    *inputs, head = (torch.from_numpy(a).double() for a in arrays)
    expected = torch.func.vjp(lambda q, k, v: causal(q / 3, k, v), *inputs)[1](head)
    assert_close(kernel(*arrays), torch.stack(expected))
    arrays[1][200, 3] = np.inf  # a key that the earlier rows do not see
    assert_close(kernel(*arrays)[0][:200], expected[0][:200])


def test_a_few_diagonals_of_a_gradient_do_not_store_it():
    def biased(q, k, v, table):
        def score(s, b, h, i, j):
            return s + table[te.min(te.max(i - j, 0), 7)]

        return ops.attention(q, k, v, scale=1, causal=True, score=score)

    def reference(q, k, v, table):
        i, j = positions(q, k)
        return (q @ k.mT + table[(i - j).clamp(0, 7)]).masked_fill(j > i, HIDDEN).softmax(-1) @ v

    arrays = gaussians(SHAPE, SHAPE, SHAPE, (8,), SHAPE)
    kernel = built(opkiln.grad(biased, (0, 3)), *arrays)
    assert "150, 150" not in kernel.explain().splitlines()[-1]
    *inputs, head = (torch.from_numpy(a).double() for a in arrays)
    expected = torch.func.vjp(reference, *inputs)[1](head)[::3]
    for actual, wanted in zip(kernel(*arrays), expected, strict=True):
        assert_close(actual, wanted)
