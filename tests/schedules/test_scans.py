"""The schedules of scans: what is stored, packed, computed again or cut into chunks."""

import json
import re

import numpy as np
import pytest
import torch
from tvm import te

import opkiln
from opkiln import ops
from opkiln.schedules.interface.choices import dump
from opkiln.tools.bench import scan_declarations, scan_forms, torch_forms
from opkiln.tools.compile.request import Request

TARGETS = pytest.mark.parametrize("target", ["llvm", "cuda-emu"])


def uniform(*shapes):
    rng = np.random.default_rng(0)
    return [rng.uniform(-1, 1, shape).astype("float32") for shape in shapes]


def training(name, count):
    return opkiln.value_and_grad(getattr(scan_declarations, name), tuple(range(count)))


def assert_trains(kernel, name, arrays):
    wide = [torch.from_numpy(array).double() for array in arrays]
    expected = torch_forms.step(getattr(scan_forms, name), wide, len(arrays) - 1)()
    for ours, wanted in zip(kernel(*arrays), expected, strict=True):
        np.testing.assert_allclose(ours, wanted, rtol=1e-4, atol=2e-5 * wanted.abs().max())


def selective_shapes(time, channels):
    wide, narrow = (time, channels), (time, 16)
    return [wide, wide, (channels, 16), narrow, narrow, wide]


def test_training_a_selective_scan_takes_under_a_quarter_of_its_states():
    kernel = opkiln.build(training("selective_scan", 5), selective_shapes(1024, 1536))
    assert kernel.workspace_bytes < 1024 * 1536 * 16 * 4 / 4


def test_steps_are_computed_again_from_checkpoints_at_any_length():
    kernel = opkiln.build(training("selective_scan", 5), selective_shapes("t", 70))
    assert "computed again between" in kernel.explain()
    for length in (1, 8, 9, 61):
        assert_trains(kernel, "selective_scan", uniform(*selective_shapes(length, 70)))


@pytest.mark.parametrize(("sequences", "steps"), [(4, 4), (64, 16), (8192, 256)])
def test_any_box_and_block_gives_the_values(sequences, steps):
    shapes = selective_shapes(37, 21)
    usual = opkiln.build(training("selective_scan", 5), shapes).config.to_json()
    keys = re.findall(r"\d+\.scan\.0", usual)
    config = dump({key: {"sequences": sequences, "steps": steps} for key in keys})
    kernel = opkiln.build(training("selective_scan", 5), shapes, config=config)
    assert f"sequences={sequences}, steps={steps}" in kernel.explain()
    assert_trains(kernel, "selective_scan", uniform(*shapes))


def lstm_shapes(batch):
    return [(9, batch, 24), (128, 24), (128, 32), (128,), (128,), (9, batch, 32)]


@pytest.mark.parametrize(("batch", "tasks"), [(7, 1), (8, 2), (13, 2), (64, 4)])
def test_a_small_batch_of_a_layer_is_shared_by_two_tasks(batch, tasks):
    text = opkiln.build(scan_declarations.lstm, lstm_shapes(batch)[:-1]).explain()
    found = re.search(r"in parallel for i0_tile < (\d+)", text.split("rule scan")[1])
    assert (int(found[1]) if found else 1) == tasks


def test_a_config_from_before_halved_batches_still_gives_its_plan():
    step, shapes = training("lstm", 5), lstm_shapes(16)
    keys = re.findall(r"\d+\.small_batch\.0", opkiln.build(step, shapes).config.to_json())
    request = Request.of(step, shapes, "float32", None, None, "llvm", None)
    unhalved = dump({key: {"halved": False} for key in keys})
    taken = json.loads(request.schedule(unhalved, strict=False).config)["choices"]
    earlier = dump({key: fields for key, fields in taken.items() if key not in keys})
    kernel = opkiln.build(step, shapes, config=earlier)
    assert keys and "halved=True" not in kernel.explain()
    assert_trains(kernel, "lstm", uniform(*shapes))


def test_a_layer_trains_at_any_run_time_batch():
    kernel = opkiln.build(training("lstm", 5), lstm_shapes("n"))
    for batch in (1, 5, 9, 20, 35):
        assert_trains(kernel, "lstm", uniform(*lstm_shapes(batch)))


def test_a_layers_input_product_leaves_the_loop_and_no_step_packs_its_weights():
    shapes = [(20, 24, 64), (256, 64), (256, 64), (256,), (256,)]
    before, scan = opkiln.build(scan_declarations.lstm, shapes).explain().split("rule scan")
    assert "rule contraction" in before and "chosen" in before
    inside = scan[scan.index("for block") :]
    assert re.search(r"row < \d+ \(\d at a time\), column", inside)
    assert "write panels for panel" not in inside


@TARGETS
def test_a_recurrent_layer_trains(target):
    shapes = [(5, 3, 8), (24, 8), (24, 8), (24,), (24,), (5, 3, 8)]
    assert_trains(opkiln.build(training("gru", 5), shapes, target=target), "gru", uniform(*shapes))


@TARGETS
def test_a_long_linear_scan_runs_in_parallel_along_time(target):
    kernel = opkiln.build(training("gated_recurrence", 2), [("t", 2)] * 3, target=target)
    assert ("chunk" if target == "llvm" else "lanes=128") in kernel.explain()
    for length in (1, 1040, 2100):
        assert_trains(kernel, "gated_recurrence", uniform(*[(length, 2)] * 3))


@TARGETS
def test_factors_that_overflow_together_leave_a_state_of_zero_alone(target):
    a, b = np.full(5000, 3, "float32"), np.zeros(5000, "float32")
    b[-2] = 1
    kernel = opkiln.build(scan_declarations.gated_recurrence, [a.shape] * 2, target=target)
    assert kernel(a, b).tolist() == [0] * 4998 + [1, 3]


@TARGETS
def test_a_long_log_sum_passes_runs_of_minus_infinity(target):
    (x,) = uniform(5000)
    x[:3] = x[1000:2200] = -np.inf
    kernel = opkiln.build(ops.logcumsumexp, [x.shape], target=target)
    np.testing.assert_allclose(kernel(x), np.logaddexp.accumulate(x.astype("float64")), rtol=1e-5)


def running(x, combine, start, is_reverse=False):
    first = x.new_full((x.shape[0],), start)
    return ops.scan(lambda h, row: (combine(h, row),) * 2, first, x, axis=1, reverse=is_reverse)[1]


@pytest.mark.parametrize("is_reverse", [False, True])
@pytest.mark.parametrize(
    ("combine", "start", "reference", "dtype"),
    [
        (torch.add, 0, np.add, "float32"),
        (torch.add, 0, np.add, "int8"),
        (torch.mul, 1, np.multiply, "int64"),
        (torch.maximum, -np.inf, np.maximum, "float64"),
    ],
)
def test_a_fold_along_rows_runs_in_vectors_at_any_length(
    combine, start, reference, dtype, is_reverse
):
    kernel = opkiln.build(lambda x: running(x, combine, start, is_reverse), [(9, "t")], [dtype])
    assert "vectors run along time" in kernel.explain()
    for length in (1, 15, 16, 33, 2048, 2049, 4100):
        x = (np.random.default_rng(0).integers(-length, length, (9, length)) | 1).astype(dtype)
        if "float" in dtype:
            x[0, length // 2], x[1, length // 3] = np.nan, np.inf
        order = -1 if is_reverse else 1
        expected = reference.accumulate(x[:, ::order], 1, dtype)[:, ::order]
        np.testing.assert_array_equal(kernel(x), expected)


def test_a_running_sum_in_vectors_never_falls_and_stands_still_at_zeros():
    x = np.exp(30 * uniform((8, 3000))[0].astype("float64")) * (uniform((3000,))[0] > 0)
    kernel = opkiln.build(lambda x: x.cumsum(1), [x.shape], ["float64"])
    assert "vectors run along time" in kernel.explain()
    rises = np.diff(kernel(x))
    assert (rises >= 0).all()
    assert (rises[x[:, 1:] == 0] == 0).all()


@pytest.mark.parametrize("shape", [(0, 300), (3, 0, 300)])
def test_a_running_sum_of_no_sequences(shape):
    assert opkiln.op(lambda x: x.cumsum(-1))(np.zeros(shape, "float32")).shape == shape


def test_a_running_sum_fits_a_small_workspace():
    policy = opkiln.Policy(workspace_limit=4096)
    kernel = opkiln.build(lambda x: x.cumsum(-1), [(3000,)], policy=policy)
    np.testing.assert_array_equal(kernel(np.ones(3000, "float32")), np.arange(1, 3001))


def test_a_running_product_of_floats_keeps_its_order():
    x = np.ones((8, 256), "float32")
    x[:, 1:4] = 1e-30, 1e30, 1e30  # the last two overflow together
    product = opkiln.op(lambda x: running(x, torch.mul, 1))
    np.testing.assert_array_equal(product(x), np.cumprod(x, 1))


def test_a_config_with_sequences_side_by_side_still_gives_its_plan():
    config = dump({"0.scan.0": {"sequences": 32, "steps": 64}})
    kernel = opkiln.build(lambda x: x.cumsum(1), [(64, 300)], config=config)
    assert "x_transposed" in kernel.explain()


def test_a_step_with_no_law_keeps_its_order():
    def squashed(x):
        return ops.scan(lambda h, now: ((h + now).tanh(),) * 2, x.new_zeros(()), x)[1]

    assert "chunk" not in opkiln.build(squashed, [(50_000,)]).explain()


def earlier_maximum(x):
    k = te.reduce_axis((0, x.shape[1]), "k")
    return te.compute(x.shape, lambda i, j: te.max(x[i, k], k, where=k < j))


@TARGETS
def test_a_reduction_over_earlier_positions_is_a_scan(target):
    (x,) = uniform((3, 300))
    kernel = opkiln.build(earlier_maximum, [x.shape], target=target)
    assert "rule scan" in kernel.explain()
    expected = np.maximum.accumulate(np.pad(x, [(0, 0), (1, 0)], constant_values=-np.inf), 1)
    np.testing.assert_array_equal(kernel(x), expected[:, :-1])


def masked_wholes(x):
    i, j = torch.arange(90)[:, None], torch.arange(x.shape[1])
    return (
        torch.where(j <= i - 3, x[:, None], 0).sum(-1),
        x[:, None].masked_fill(j < i, -np.inf).amax(-1),
        x[:, None].expand(-1, 90, -1).triu(2).sum(-1),
    )


def test_a_mask_of_whole_tensors_makes_a_scan_too():
    for x in uniform((3, 70), (3, 120)):
        kernel = opkiln.build(masked_wholes, [x.shape])
        assert kernel.explain().count("rule scan for") == 3
        x[1, 40], x[2, 20] = np.nan, np.inf
        for actual, expected in zip(kernel(x), masked_wholes(torch.from_numpy(x)), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_a_product_with_a_triangle_of_ones_is_said_to_be_quadratic():
    kernel = opkiln.build(lambda x: x @ torch.ones(99, 99).triu(), [(3, 99)])
    assert "quadratic time" in kernel.explain()


def test_one_with_no_law_is_said_to_be_quadratic():
    def nearest(x):
        k = te.reduce_axis((0, x.shape[0]), "k")
        return te.compute(x.shape, lambda j: te.min(te.abs(x[k] - x[j]), k, where=k < j))

    assert "quadratic time" in opkiln.build(nearest, [(300,)]).explain()


def test_a_config_from_before_scans_still_gives_its_plan():
    config = dump({"0.tiles.0": {"kilobytes": 32, "prefetches": False}})
    assert "rule scan" not in opkiln.build(earlier_maximum, [(3, 300)], config=config).explain()


def test_the_bits_do_not_depend_on_the_threads(monkeypatch):
    shapes, results = selective_shapes(40, 200), []
    for threads in ("1", "5"):
        monkeypatch.setenv("OPKILN_NUM_THREADS", threads)
        results.append(opkiln.build(training("selective_scan", 5), shapes)(*uniform(*shapes)))
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("sequences", [0, 2**62, 1.5])
def test_an_absurd_number_of_sequences_is_refused(sequences):
    config = dump({"0.scan.0": {"sequences": sequences}})
    with pytest.raises(opkiln.Error, match="it sets sequences"):
        opkiln.build(lambda x: x.cumsum(-1), [(70, 500)], config=config)


@pytest.mark.parametrize("sequences", [None, 11])
def test_a_scan_from_memory_prefetches_and_takes_any_stored_size(sequences):
    x = np.random.default_rng(0).choice(np.float32([-1, 1]), (70, 125_000))
    config = sequences and dump({"0.scan.0": {"sequences": sequences}})
    kernel = opkiln.build(lambda x: x.cumprod(-1), [x.shape], config=config)
    assert f"sequences={sequences or 16}," in kernel.explain()
    assert "llvm.prefetch" in kernel.source("ll")
    np.testing.assert_array_equal(kernel(x), x.cumprod(-1))
