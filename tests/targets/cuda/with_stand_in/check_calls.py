"""Built and exported kernels on two GPUs, with streams and graphs, and on each library's arrays."""

import ctypes
import gc
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from tvm import te

import opkiln
from opkiln import ops
from opkiln.targets.cuda.code import Code
from opkiln.targets.cuda.device import on_device
from opkiln.tools.compile.request import Request
from opkiln.tools.tuning.stopwatch import Experiment, Race, Stopwatch

VALUES, WEIGHTS = np.arange(40, dtype="f").reshape(10, 4), np.arange(12, dtype="f").reshape(4, 3)
INDICES = np.arange(10, dtype="int32") % 6
EXPECTED = np.eye(6, dtype="f")[INDICES].T @ VALUES @ WEIGHTS


def weighted_counts(values, indices, weights):
    return ops.matmul(ops.scatter(values, indices, (6, 4)), weights)


def scaled_total(x, scale):
    return ops.sum(x, axis=0) * scale


def build_counts():
    shapes, dtypes = [("n", 4), ("n",), (4, 3)], ["float32", "int32", "float32"]
    return opkiln.build(weighted_counts, shapes, dtypes, constants={2: WEIGHTS}, target="cuda")


@pytest.fixture(scope="module")
def library(_driver, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "libcounts.so"
    build_counts().export(path)
    return path


@pytest.fixture(params=["built", "exported"])
def counts(request, library, tmp_path):
    """A kernel that no GPU has loaded yet, with constants, a workspace and an index check."""
    if request.param == "built":
        return build_counts()
    (tmp_path / library.name).write_bytes(library.read_bytes() + bytes(tmp_path))
    return opkiln.load(tmp_path / library.name)


@pytest.fixture(scope="module")
def total(_driver):
    """A kernel of two passes with a workspace between them, and a scalar."""
    kernel = opkiln.build(scaled_total, [(256, 8), ()], target="cuda")
    assert kernel.workspace_bytes
    return kernel


def on_gpu(array, device=0):
    return torch.from_numpy(array).to(f"cuda:{device}")


def test_host_arrays_go_to_the_chosen_gpu_and_leave_nothing_there(driver, counts):
    assert "132 multiprocessors" in counts.explain()
    for device in (0, 1):
        with on_device(device):
            np.testing.assert_array_equal(counts(VALUES, INDICES), EXPECTED)
            driver.synchronize()
            held = len(driver.blocks)
            with pytest.raises(IndexError):
                counts(VALUES, INDICES + 1)
        driver.synchronize()
        assert driver.launches[-1][1:] == (device, 0) and len(driver.blocks) == held
    with pytest.raises(opkiln.Error, match="GPUs 0 to 1"), on_device(2):
        counts(VALUES, INDICES)
    # The second GPU has no pools, and the first one's keep their memory.
    assert driver.pools and all(p == {"device": 0, "keeps": 1 << 30} for p in driver.pools.values())


def test_tensors_are_used_on_their_gpu_and_its_current_stream(driver, libraries, counts):
    stream, context = driver.new_stream(1), driver.device
    with libraries.on_stream(1, stream):
        result = counts(on_gpu(VALUES, 1), on_gpu(INDICES, 1))
    assert result.device == torch.device("cuda:1") and driver.launches[-1][1:] == (1, stream)
    assert driver.device == context
    np.testing.assert_array_equal(result.to("cpu"), EXPECTED)
    with pytest.raises(opkiln.Error, match="is on cuda:0; other arrays are on cuda:1"):
        counts(on_gpu(VALUES, 1), on_gpu(INDICES, 0))


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_offsets_and_strides_are_honoured(driver, libraries, total, name):
    def placed(array):
        tensor = on_gpu(array, 1)
        return tensor if name == "torch" else libraries.cupy.from_dlpack(tensor)

    wide = np.arange(258 * 16, dtype="f").reshape(258, 16) % 11
    views = [
        (wide, np.s_[1:257, ::2]),
        (wide[:, :8].copy(), np.s_[2:]),
    ]
    with libraries.on_stream(1, driver.new_stream(1)):
        for array, where in views:
            room = on_gpu(np.zeros(17, "f"), 1)
            out = room if name == "torch" else libraries.cupy.from_dlpack(room)
            for part in (np.s_[1::2], np.s_[1:9], np.s_[4:12]):
                total(placed(array)[where], 2.0, out=out[part])
                np.testing.assert_array_equal(room.to("cpu")[part], 2 * array[where].sum(0))
        x = placed(wide[:256, :8].copy())
        with pytest.raises(opkiln.Error, match="overlaps"):
            total(x, 1.0, out=x[3])


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_calls_on_two_streams_wait_for_nothing_and_share_no_workspace(
    driver, libraries, total, name
):
    wrap = (lambda t: t) if name == "torch" else libraries.cupy.from_dlpack
    inputs = [wrap(on_gpu(np.full((256, 8), n, "f"))) for n in range(4)]
    total(inputs[0], 1.0)
    streams, results = [driver.new_stream(0), driver.new_stream(0)] * 2, []
    driver.calls.clear()
    for x, stream in zip(inputs, streams, strict=True):
        with libraries.on_stream(0, stream):
            results.append(total(x, 3.0))
        assert (0, stream, total.workspace_bytes) in libraries.allocations
    assert not [call for call in driver.calls if "Synchronize" in call or "Alloc" in call]
    driver.synchronize()
    values = [r.to("cpu").numpy() if name == "torch" else r.values for r in results]
    np.testing.assert_array_equal(values, np.outer(range(4), np.full(8, 3 * 256)))


def test_a_graph_captures_a_first_call_and_its_fault_is_raised_later(driver, libraries, counts):
    values, indices, stream = on_gpu(VALUES), on_gpu(INDICES), driver.new_stream(0)
    with libraries.on_stream(0, stream):
        with driver.capture(0, stream) as replay:
            result = counts(values, indices)
        for wrong in (0, 10**6, 0):
            indices.copy_(torch.from_numpy(INDICES + wrong))
            values.copy_(torch.from_numpy(2 * VALUES))
            replay()
        np.testing.assert_array_equal(result.to("cpu"), 2 * EXPECTED)
        with pytest.raises(IndexError):
            counts(values, indices)
        np.testing.assert_array_equal(counts(values, indices).to("cpu"), 2 * EXPECTED)


def test_a_graph_runs_no_range_from_data_that_has_failed_its_check(driver, libraries):
    def segments(x, ends):
        def total(i):
            k = te.reduce_axis((ends[i], ends[i + 1]))
            return te.sum(x[k], k)

        return te.compute((2,), total)

    kernel = opkiln.build(segments, [(9,), (3,)], ["float32", "int64"], target="cuda")
    x, ends, stream = on_gpu(np.ones(9, "f")), on_gpu(np.array([0, 4, 9])), driver.new_stream(0)
    with libraries.on_stream(0, stream):
        with driver.capture(0, stream) as replay:
            result = kernel(x, ends)
        replay()
        assert result.to("cpu").tolist() == [4, 5]
        ends.copy_(torch.tensor([0, 4, 2**45]))
        replay()
        driver.synchronize()
        with pytest.raises(IndexError, match="earlier replay"):
            kernel(x, ends)


@pytest.mark.parametrize("scale", [0.5, torch.tensor(0.5)])
def test_a_graph_captures_host_scalars(driver, libraries, total, scale):
    x, stream = on_gpu(np.ones((256, 8), "f")), driver.new_stream(0)
    with libraries.on_stream(0, stream), driver.capture(0, stream) as replay:
        result = total(x, scale)
    replay()
    assert result.to("cpu").tolist() == [128] * 8


def test_a_dropped_kernel_stays_until_its_work_has_ended(driver, libraries):
    def used_and_dropped():
        before = set(driver.modules)
        kernel = opkiln.build(ops.matmul, [(10, 4), (4, 3)], constants={1: WEIGHTS}, target="cuda")
        with libraries.on_stream(0, driver.new_stream(0)):
            result = kernel(x)
        driver.calls.clear()
        del kernel
        gc.collect()
        assert not driver.calls
        return result, set(driver.modules) - before

    x = on_gpu(VALUES)
    result, first = used_and_dropped()
    used_and_dropped()
    assert first and first <= set(driver.modules)
    np.testing.assert_array_equal(result.to("cpu"), VALUES @ WEIGHTS)
    used_and_dropped()
    assert first.isdisjoint(driver.modules)


def test_an_op_and_its_gradient_run_on_the_current_stream(driver, libraries):
    x = on_gpu(VALUES / 10, 1).requires_grad_()
    head, reference = on_gpu(VALUES, 1), torch.tensor(VALUES / 10, requires_grad=True)
    reference.softmax(-1).backward(torch.from_numpy(VALUES))
    driver.launches.clear()
    with libraries.on_stream(1, stream := driver.new_stream(1)):
        (gradient,) = torch.autograd.grad(ops.softmax(x), x, head)
    assert len(driver.launches) >= 2 and {each[1:] for each in driver.launches} == {(1, stream)}
    torch.testing.assert_close(gradient.to("cpu"), reference.grad)


@pytest.mark.parametrize(
    ("refusal", "version", "code", "message"),
    [
        ({"cuInit": 100}, 13010, 4, "no usable CUDA driver, or it finds no GPU"),
        ({"cuModuleLoadData": 222}, 13000, 8, "too old for code from CUDA 13"),
        ({"cuModuleLoadData": 200}, 12040, 8, "too old"),
        ({"cuModuleLoadData": 209}, 13010, 9, "runs no code for sm_90"),
        ({"cuModuleLoadData": 2}, 13010, 3, "no memory"),
        ({"cuMemAllocFromPoolAsync": 2}, 13010, 3, "no memory"),
        ({"cuModuleLoadData": 999}, 13010, 7, "a call of the CUDA driver failed"),
    ],
)
def test_a_library_tells_why_it_cannot_load(
    driver, library, tmp_path, monkeypatch, refusal, version, code, message
):
    loaded = ctypes.CDLL(shutil.copy(library, tmp_path))
    loaded.counts_error.restype = ctypes.c_char_p
    driver.refusals.update(refusal)
    monkeypatch.setattr(driver, "version", version)
    pointers = [ctypes.c_void_p(n << 20) for n in (1, 2, 3)]
    assert loaded.counts(*pointers, ctypes.c_int64(1), None) == code
    assert message in loaded.counts_error(code).decode()


@pytest.fixture
def stopwatch():
    def doubled(x):
        return te.compute(x.shape, lambda i: 2 * x[i], name="y")

    request = Request.of(doubled, [(41,)], "float32", None, None, "cuda", None)
    image = request.compile(None).image

    def planted(old, new):
        code = Code.from_json(image.code)
        assert old in code.source
        source = new.join(code.source.rsplit(old, 1))
        return replace(image, code=Code(source, code.launches).to_json())

    return Stopwatch(Experiment(request.target, image, [(41,)], frozenset(), {})), image, planted


def test_the_tuner_times_resident_data_between_events_after_a_flush(driver, stopwatch):
    watch, image, _ = stopwatch
    times = watch(Race([image], 0))
    assert times == [[0.001] * 3] * 2
    calls = driver.calls[driver.calls.index("cuMemsetD8Async") :]
    order = "".join(call[2] for call in calls if call.startswith(("cuMemset", "cuLaunch")))
    assert re.fullmatch("(M+L){6}", order)
    assert not [call for call in calls if "Memcpy" in call]


@pytest.mark.parametrize(
    ("guard", "fault"),
    [("if (false && ", "did not write 41 elements"), ("if (true || ", "past the end of output 0")],
)
def test_the_tuner_sees_what_a_candidate_writes_on_the_gpu(stopwatch, guard, fault):
    watch, _, planted = stopwatch
    with pytest.raises(opkiln.Error, match=fault):
        watch(Race([planted("if (", guard)], 0))


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_launch_asks_for_the_shared_memory_that_is_too_much_to_declare(
    driver, tmp_path, is_exported
):
    a = np.arange(64 * 64, dtype="f").reshape(64, 64) % 7
    choices = {
        "0.warpgroups.0": {"used": True},
        "0.group_tile.0": {"columns": 64, "depth": 64, "stages": 2},
    }
    config = json.dumps({"version": 1, "choices": choices})
    kernel = opkiln.build(ops.matmul, [a.shape] * 2, target="cuda", config=config)
    if is_exported:
        kernel.export(tmp_path / "libproduct.so")
        kernel = opkiln.load(tmp_path / "libproduct.so")
    np.testing.assert_array_equal(kernel(a, a), a @ a)
    assert "cuFuncSetAttribute" in driver.calls
