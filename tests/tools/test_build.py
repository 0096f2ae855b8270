import subprocess
import sys

import numpy as np
import pytest
import torch
from tvm import te, tirx

import opkiln
from opkiln import Policy, ops
from opkiln.targets.cpu import jit
from opkiln.targets.registry import resolve
from tests.targets import programs

SHAPES = [(6, 20), (20, 24)]
A, B = (np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32) for shape in SHAPES)


def test_importing_opkiln_imports_neither_tvm_nor_torch():
    code = (
        "import opkiln, sys; opkiln.Error, opkiln.Policy; print({'tvm', 'torch'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_every_public_name_exists():
    assert all(getattr(opkiln, name) for name in opkiln.__all__)
    with pytest.raises(AttributeError, match="no attribute 'compile'"):
        opkiln.compile  # noqa: B018


@pytest.mark.parametrize("convert", [np.copy, np.asfortranarray, torch.tensor])
def test_a_constant_is_copied_and_left_out_of_the_call(convert):
    weights = convert(B)
    kernel = opkiln.build(ops.matmul, SHAPES, constants={1: weights})
    other = opkiln.build(ops.matmul, SHAPES, constants={1: 2 * B})
    weights[...] = 0
    assert np.array_equal(kernel(A), A @ B)
    assert np.array_equal(other(A), 2 * A @ B)


def test_a_value_that_the_function_closes_over_is_never_stale():
    def shifted(x):
        return te.compute(x.shape, lambda *i: x(*i) + shift)

    for shift in (1.0, 2.0):
        assert np.array_equal(opkiln.build(shifted, [A.shape])(A), A + shift)


def test_a_config_replays():
    kernel = opkiln.build(ops.matmul, SHAPES)
    for config in (kernel.config, kernel.config.to_json()):
        again = opkiln.build(ops.matmul, SHAPES, config=config)
        assert again.config == kernel.config
        assert again.source("asm") == kernel.source("asm")
    assert kernel.trials == []


def test_sources():
    kernel = opkiln.build(ops.matmul, SHAPES)
    assert "target triple" in kernel.source()
    assert "prim_func" in kernel.source("tir")
    assert "\tret" in kernel.source("asm")
    with pytest.raises(opkiln.Error, match="kind is 'cuda'"):
        kernel.source("cuda")


def test_the_bits_do_not_depend_on_the_thread_count():
    x = np.random.default_rng(0).standard_normal((700, 900), np.float32)
    targets = [{"kind": "llvm", "num-cores": threads} for threads in (1, 2, 5)]
    kernels = [opkiln.build(ops.sum, [x.shape], target=target) for target in targets]
    assert all(kernel.reproducible for kernel in kernels)
    assert len({kernel(x).tobytes() for kernel in kernels for _ in range(5)}) == 1


def test_an_exported_kernel_loads_with_its_constants_and_dimensions(tmp_path):
    kernel = opkiln.build(ops.matmul, [("n", 20), (20, 24)], constants={1: B})
    kernel.export(tmp_path / "libdense.so")
    loaded = opkiln.load(tmp_path / "libdense.so")
    for rows in (0, 1, 6):
        assert np.array_equal(loaded(A[:rows]), A[:rows] @ B)
    assert loaded.config == kernel.config


@pytest.mark.parametrize("model", [None, "generic"])
def test_packed_constants_beside_a_workspace_of_run_time_size(model, tmp_path):
    def net(x, w):
        return ops.softmax(ops.max_pool2d(ops.conv2d(x, w, padding=1), 2))

    torch.manual_seed(0)
    x, w = torch.randn(2, 16, 14, 14), torch.randn(32, 16, 3, 3) / 12
    expected = torch.max_pool2d(torch.conv2d(x.double(), w.double(), padding=1), 2).softmax(-1)
    target = {"kind": "llvm"} | ({"mcpu": model} if model else {})
    kernel = opkiln.build(net, [("n", 16, 14, 14), w.shape], constants={1: w}, target=target)
    kernel.export(tmp_path / "libnet.so")
    for run in (kernel, opkiln.load(tmp_path / "libnet.so")):
        for batch in (0, 2):
            torch.testing.assert_close(run(x[:batch]), expected[:batch].float())


def test_a_call_of_a_missing_c_function_is_refused():
    def extern(x):
        return te.extern(x.shape, [x], lambda _, out: tirx.call_extern("int32", "no_such"))

    with pytest.raises(opkiln.Error, match="calls the C function no_such, which no loaded"):
        opkiln.build(extern, [(4,)])
    image = resolve("llvm").compile(programs.witness_program())
    with pytest.raises(opkiln.Error, match="calls the C function no_such, which no loaded"):
        jit.load_assembly(image.code.replace("usleep", "no_such"), ["witness"])


def test_a_c_function_in_a_formula_is_refused():
    def odd(x):
        return te.compute(x.shape, lambda i: tirx.call_pure_extern("float32", "no_such", x[i]))

    with pytest.raises(opkiln.Error, match="calls call_pure_extern, which is not supported"):
        opkiln.build(odd, [(4,)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constants": [B]}, "constants is a list"),
        ({"constants": {2: B}}, "allowed are 0 to 1"),
        ({"constants": {1: B.T}}, r"constants\[1\] has shape \(24, 20\)"),
        ({"constants": {1: B.astype("f8")}}, r"constants\[1\] has dtype float64"),
        ({"policy": "fast"}, "must be an opkiln.Policy"),
        ({"config": 3}, "config is 3"),
        ({"config": "{"}, "config is not JSON"),
        ({"target": "tpu"}, "target is 'tpu'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(opkiln.Error, match=message):
        opkiln.build(ops.matmul, SHAPES, **options)


@pytest.mark.parametrize(
    "options",
    [{"strategy": "heuristic"}, {"workspace_limit": -1}, {"workspace_limit": 1.5}, {"winograd": 0}],
)
def test_bad_policies(options):
    with pytest.raises(opkiln.Error, match=f"{next(iter(options))} is"):
        Policy(**options)
