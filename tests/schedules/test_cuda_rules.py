"""Each CUDA rule is chosen where it should be, and is right in the emulator."""

import json
import re

import numpy as np
import pytest
import torch
from tvm import te

import opkiln
from opkiln import ops
from opkiln.targets.cuda.emulator.counts import counting
from opkiln.tools.bench import torch_forms
from opkiln.tools.runtime.kernel import program_of


def farthest(a, b):
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute((a.shape[0], b.shape[0]), lambda i, j: te.max(te.abs(a[i, k] - b[j, k]), k))


def build(fn, shapes, dtypes="float32", **options):
    return opkiln.build(fn, shapes, dtypes, target="cuda-emu", **options)


CASES = {
    "softmax": (ops.softmax, [(5, 1000)], "float32", {}, "rows", 1),
    "layer norm": (ops.layer_norm, [(9, 64), (64,), (64,)], "float16", {}, "rows", 1),
    "two passes": (ops.sum, [(100_001,)], "float32", {}, "passes", 2),
    "columns": (ops.argmax, [(999, 40)], "float32", {"axis": 0}, "passes", 2),
    "convolution": (
        ops.conv2d,
        [(2, 8, 9, 9), (16, 8, 3, 3)],
        "float32",
        {"stride": 2},
        "contraction",
        1,
    ),
    "distance": (farthest, [(20, 30), (17, 30)], "float32", {}, "contraction", 1),
    "tensor cores": (ops.matmul, [(35, 1100), (1100, 33)], "float16", {}, "tensor_cores", 2),
    "depthwise": (ops.conv2d, [(1, 2, 19, 37), (2, 1, 3, 3)], "float32", {"groups": 2}, "spans", 1),
    "over channels": (ops.softmax, [(2, 21, 8, 12)], "float32", {"axis": 1}, "column_tile", 1),
    "few columns": (ops.mean, [(100, 24)], "float16", {"axis": 0}, "column_tile", 1),
    "small filter": (
        ops.conv2d,
        [(1, 1, 9, 13), (1, 1, 3, 3)],
        "float32",
        {"padding": 1},
        "windows",
        1,
    ),
    "pool": (ops.max_pool2d, [(1, 9, 9, 8)], "bfloat16", {"kernel": 2, "layout": "NHWC"}, "map", 1),
}


@pytest.mark.parametrize("case", CASES)
def test_the_rule_is_chosen_and_right(case):
    fn, shapes, dtype, attrs, rule, kernels = CASES[case]
    kernel = build(fn, shapes, dtype, attrs=attrs)
    assert f".{rule}.0" in kernel.config.to_json()
    assert kernel.source().count("__global__") == kernels
    report = opkiln.check(fn, shapes, dtype, attrs=attrs, target="cuda-emu")
    assert report.ok, str(report)


def test_other_configs_and_run_time_sizes_give_the_same_result():
    a, b = (np.arange(n * 37, dtype="f").reshape(n, 37) % 7 for n in (21, 70))
    shapes = [("n", "k"), ("k", "m")]
    space = program_of(build(ops.matmul, shapes)).space
    for end in (0, -1):
        choices = {key: {f: legal[end] for f, legal in space[key].items()} for key in space}
        kernel = build(ops.matmul, shapes, config=json.dumps({"version": 1, "choices": choices}))
        np.testing.assert_array_equal(kernel(a, b.T), a @ b.T)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_term_that_is_left_out_spreads_no_infinity(dtype):
    def causal(a, b):
        k = te.reduce_axis((0, 16))
        return te.compute((16, 16), lambda i, j: te.sum(a[i, k] * b[k, j], k, where=k <= i))

    a, b = np.ones((2, 16, 16), dtype)
    b[9, 3] = np.inf
    result = build(causal, [a.shape, b.shape], dtype)(a, b)
    np.testing.assert_array_equal(result, np.cumsum(b, axis=0))


@pytest.mark.parametrize(("reduce", "fold"), [("sum", np.add), ("max", np.maximum)])
@pytest.mark.parametrize("reproducible", [False, True])
def test_a_scatter_uses_atomics_unless_it_must_be_reproducible(reduce, fold, reproducible):
    values, indices = np.arange(120, dtype="f").reshape(40, 3), np.arange(40, dtype="int32") % 7
    strategy = opkiln.Strategy.HEURISTIC
    policy = opkiln.Policy(strategy | opkiln.Strategy.REPRODUCIBLE if reproducible else strategy)
    attrs = {"shape": (7, 3), "reduce": reduce}
    kernel = build(ops.scatter, [(40, 3), (40,)], ["float32", "int32"], attrs=attrs, policy=policy)
    assert kernel.reproducible == reproducible != ("opkiln_atomic" in kernel.source())
    expected = np.zeros((7, 3), "f")
    fold.at(expected, indices, values)
    np.testing.assert_array_equal(kernel(values, indices), expected)


def test_a_workspace_limit_forbids_partial_results():
    assert build(ops.sum, [(100_001,)]).workspace_bytes > 0
    policy = opkiln.Policy(opkiln.Strategy.HEURISTIC, workspace_limit=0)
    kernel = build(ops.sum, [(100_001,)], policy=policy)
    assert kernel.workspace_bytes == 0 and kernel(np.ones(100_001, "f")) == 100_001


def test_a_scatter_with_an_axis_of_one_element():
    shapes, dtypes = [(16, 1, 5), (16,)], ["float16", "int32"]
    kernel = opkiln.build(
        ops.scatter, shapes, dtypes, attrs={"shape": (8, 1, 5)}, target="cuda-emu"
    )
    assert (kernel(np.ones(shapes[0], "float16"), np.arange(16, dtype="int32") % 8) == 2).all()


@pytest.mark.parametrize(
    ("fn", "shape", "attrs", "expected"),
    [
        (ops.mean, (300, 49), {"axis": 1}, lambda x: x.mean(1)),
        (
            ops.max_pool2d,
            (1, 9, 35, 35),
            {"kernel": 3, "stride": 1, "padding": 1},
            lambda x: torch.max_pool2d(torch.from_numpy(x), 3, 1, 1),
        ),
    ],
)
def test_short_rows_and_windows_are_read_in_whole_sectors(fn, shape, attrs, expected):
    x = np.random.default_rng(0).integers(0, 99, shape).astype("f")
    kernel = build(fn, [shape], attrs=attrs)
    with counting() as counts:
        np.testing.assert_allclose(kernel(x), expected(x), rtol=1e-6)
    assert "rule spans: chosen" in kernel.explain() and counts["kernel0"].sector_use >= 0.9


@pytest.mark.parametrize(("shape", "axis"), [((9001,), 0), ((1100, 16), 0), ((3, 600), 1)])
def test_a_long_scan_is_shared_out_and_stores_no_states(shape, axis):
    x = np.random.default_rng(0).integers(-9, 9, shape).astype("f")
    kernel = build(ops.cumsum, [shape], attrs={"axis": axis})
    with counting() as counts:
        np.testing.assert_array_equal(kernel(x), x.cumsum(axis))
    assert len(counts) == (1 if axis else 2) and kernel.workspace_bytes < x.nbytes / 8
    assert counts[max(counts)].block_sector_use >= 0.9


def test_a_transposed_read_takes_whole_sectors_and_meets_no_bank_twice():
    x = np.arange(2 * 40 * 72, dtype="f").reshape(2, 40, 72)
    with counting() as counts:
        np.testing.assert_array_equal(build(lambda x: x.mT + 1, [("n", 40, "m")])(x), x.mT + 1)
    assert (counts["kernel0"].sector_use, counts["kernel0"].bank_conflicts) == (1, 0)


def test_a_filter_alone_is_no_span_to_stage():
    shapes, attrs = [(8, 56, 56, 144), (144, 3, 3, 1)], {"groups": 144, "layout": "NHWC"}
    kernel = build(ops.conv2d, shapes, attrs=attrs | {"padding": 1})
    assert int(re.search(r"grid (\d+)", kernel.explain())[1]) > 108


def batch_norm(x, gain):
    centred = x - x.mean(0)
    return centred * (centred.square().mean(0) + 1e-5).rsqrt() * gain


@pytest.mark.parametrize("choices", [{}, {"lanes": 2, "vector": 4}, {"lanes": 32, "vector": 2}])
def test_the_sums_of_a_normalisation_share_their_passes(choices):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator) for shape in [(1000, 20), (20,), (1000, 20)]]
    step, shapes = opkiln.value_and_grad(batch_norm, (0, 1)), [t.shape for t in tensors]
    config = json.loads(build(step, shapes).config.to_json())
    for key in (key for key in config["choices"] if "column_tile" in key):
        config["choices"][key] |= choices
    kernel = build(step, shapes, config=json.dumps(config))
    expected = torch_forms.step(batch_norm, [t.double() for t in tensors], 2)()
    for result, wanted in zip(kernel(*(t.numpy() for t in tensors)), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-5)
    assert kernel.source().count("__global__") == 3 * 2 + 2  # rounds of two passes, and maps


def test_a_pool_with_indices_is_one_kernel_that_reads_vectors():
    x = np.random.default_rng(0).permutation(2 * 16 * 32).reshape(1, 2, 16, 32).astype("f")
    attrs = {"kernel": 3, "stride": 2, "padding": 1}
    choices = {
        "0.siblings.0": {},
        "0.spans.0": {"staged": False},
        "0.map.0": {"vector": 4, "rows": 2},
    }
    config = {"version": 1, "choices": choices}
    kernel = build(ops.max_pool2d_with_index, [x.shape], attrs=attrs, config=json.dumps(config))
    expected = torch.nn.functional.max_pool2d(torch.from_numpy(x), 3, 2, 1, return_indices=True)
    with counting() as counts:
        for result, wanted in zip(kernel(x), expected, strict=True):
            np.testing.assert_array_equal(result, wanted)
    (own,) = counts.values()
    assert own.global_loads < 5 * 9 / 2  # the one warp's threads each read 5 rows of 9


def test_nothing_that_reads_through_an_index_moves_before_its_check():
    def picked(x, ids):
        return x + 1, te.compute(x.shape, lambda i: x[ids[i]] * 2)

    kernel, x = build(picked, [(8,), (8,)], ["float32", "int32"]), np.arange(8, dtype="f")
    np.testing.assert_array_equal(kernel(x, np.arange(8, dtype="int32")[::-1])[1], 2 * x[::-1])
    with pytest.raises(IndexError, match="8"):
        kernel(x, np.arange(1, 9, dtype="int32"))


def test_rounding_to_bfloat16_and_extremes_keep_their_edge_cases():
    def both(a, b):
        rounded = te.compute(a.shape, lambda i: a[i].astype("bfloat16"))
        greatest = te.compute(a.shape, lambda i: te.max(a[i], b[i]))
        return rounded, greatest, te.compute(a.shape, lambda i: te.min(a[i], b[i]))

    a = np.array([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, 1e-40, np.nan, 1, -np.inf, -2], "f")
    b = np.array([2, -1, np.inf, 0, 1, np.nan, -np.inf, -2], "f")
    rounded, greatest, least = build(both, [a.shape, b.shape])(a, b)
    np.testing.assert_array_equal(rounded.astype("f"), torch.from_numpy(a).bfloat16().float())
    np.testing.assert_array_equal([greatest, least], [np.maximum(a, b), np.minimum(a, b)])
