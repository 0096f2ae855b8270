"""The code that talks to a GPU: compiled for real, and run against a stand-in for the driver."""

import ctypes
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import opkiln
from opkiln import ops
from opkiln.schedules.interface.choices import dump
from opkiln.schedules.interface.grid import Launch
from opkiln.targets.cuda import bindings, compilers
from opkiln.targets.cuda.occupancy import describe
from opkiln.tools.bench.bundle.runner import Run
from opkiln.tools.measure.worker import Worker
from tests.targets.cuda import stand_in
from tests.targets.without_compiler import BLOCK

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
BY_WGMMA = dump({"0.chains.0": {"fused": True}, "0.sweeps.0": {"by_warpgroups": True}})
# The stand-in computes nothing here: it counts the kernels that the library starts.
WITHOUT_COMPILER = """
from tests.targets.cuda.stand_in import Driver

driver = Driver(sys.argv[1])
driver.cuLaunchKernel = (lambda self: driver.launches.append(1)).__get__(driver)
result = opkiln.load(sys.argv[1] + "/libsums.so")(np.ones((3, 4), "float32"))
assert result.shape == (3,) and driver.launches
"""
WITH_OLD_DRIVER = """
import ctypes, sys

ctypes.CDLL(sys.argv[1] + "/libcuda.so.1")
arguments = map(ctypes.c_int64, (1 << 20, 2 << 20, 1, 0))
assert ctypes.CDLL(sys.argv[1] + "/libsums.so").sums(*arguments) == 8
"""


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_calls_arrays_the_tuner_and_bundles_run_on_a_stand_in():
    files = sorted((HERE / "with_stand_in").glob("check_*.py"))
    run("-m", "pytest", "-q", "-n0", "-p", "no:cacheprovider", *files)


def test_a_library_needs_no_compiler_and_knows_an_old_driver(tmp_path):
    kernel = opkiln.build(ops.sum, [("n", 4)], attrs={"axis": 1}, target="cuda")
    kernel.export(tmp_path / "libsums.so")
    stand_in.build(tmp_path)
    run("-c", BLOCK + WITHOUT_COMPILER, tmp_path)
    stand_in.build(tmp_path, without=["cuCtxGetId"])
    run("-c", WITH_OLD_DRIVER, tmp_path)


def test_constants_and_structures_are_those_of_the_header():
    values = {name: int(value) for name, value in bindings.Constant.__members__.items()}
    runtime = (ROOT / "targets/cuda/export/runtime.h").read_text()
    facts = [*values.items(), *re.findall(r"OPKILN_(CU\w+) = (\d+)", runtime)]
    facts += [("sizeof(CUmemPoolProps)", 88), ("offsetof(CUmemPoolProps, location.id)", 12)]
    source = "#include <cuda.h>\n#include <stddef.h>\n"
    source += "".join(f'_Static_assert({name} == {value}, "");' for name, value in facts)
    command = ["cc", "-fsyntax-only", f"-I{stand_in.cuda_headers()}", "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def test_the_ptx_of_a_library_is_tied_to_no_card(tmp_path):
    kernel = opkiln.build(ops.sum, [(3,)], target={"kind": "cuda", "arch": "sm_90a"})
    kernel.export(tmp_path / "libtotal.so")
    assert b".target sm_90\n" in (tmp_path / "libtotal.so").read_bytes()


def test_a_plan_for_wgmma_compiles_to_it_and_to_mma_for_other_gpus():
    target = {"kind": "cuda", "arch": "sm_90"}
    kernel = opkiln.build(ops.attention, [(1, 1, 128, 64)] * 3, target=target, config=BY_WGMMA)
    assert b"wgmma.mma_async" in compilers.compile_for(kernel.source(), "compute_90a").data
    assert "mma.sync" in kernel.source("ptx") and "wgmma.mma_async" not in kernel.source("ptx")
    assert b"sm_90a" in compilers.compile_for(kernel.source(), "sm_90").data


def test_ptxas_lets_the_products_of_a_backward_sweep_overlap():
    step, target = opkiln.grad(ops.attention, (0,)), {"kind": "cuda-emu", "arch": "sm_90"}
    source = opkiln.build(
        step, [(1, 1, 128, 64)] * 4, "bfloat16", target=target, config=BY_WGMMA
    ).source()
    binary, log = compilers._with_nvrtc(source, "sm_90a")
    assert binary and "opkiln_start_product<" in source and "(C75" not in log


@pytest.mark.parametrize("arch", ["sm_70", "sm_99"])
def test_an_architecture_that_the_compiler_lacks_is_refused_with_the_oldest(arch):
    with pytest.raises(opkiln.Error, match=f"{compilers.version()} .* sm_75 at the least"):
        opkiln.build(ops.sum, [(3,)], target={"kind": "cuda", "arch": arch})


@pytest.mark.parametrize(
    ("registers", "threads", "shared", "architecture", "expected"),
    [
        (32, 256, 0, "sm_80", "100% (8 blocks)"),
        (33, 256, 0, "sm_90a", "75% (6 blocks)"),
        (168, 128, 0, "sm_80", "19% (3 blocks)"),
        (40, 128, 48 << 10, "sm_86", "17% (2 blocks)"),
        (16, 32, 0, "sm_75", "50% (16 blocks)"),
    ],
)
def test_occupancy_is_that_of_the_scarcest_resource(
    registers, threads, shared, architecture, expected
):
    text = describe(compilers.Usage(registers, 0), Launch(threads, shared, [], []), architecture)
    assert text.endswith(expected)


def test_sm_75_has_tensor_cores_for_float16_alone():
    def ptx(dtype):
        target = {"kind": "cuda", "arch": "sm_75"}
        return opkiln.build(ops.matmul, [(16, 32), (32, 16)], dtype, target=target).source("ptx")

    assert "m16n8k8" in ptx("float16") and "mma" not in ptx("bfloat16")
    later = opkiln.build(ops.matmul, [(16, 32), (32, 16)], "bfloat16", target="cuda-emu")
    with pytest.raises(opkiln.Error, match="bfloat16 only from sm_80"):
        compilers.compile_for(later.source(), "sm_75")


def test_a_bundles_run_goes_on_after_a_hang():
    options = SimpleNamespace(minutes=1, timeout=0.1)
    with Worker(lambda: lambda job: time.sleep(*job) or {"status": "passed"}) as worker:
        run = Run(worker, options)
        assert run.job(999)["status"] == "hung"
        options.timeout = 999
        assert run.job(0)["status"] == "passed"


def test_half_products_compile_to_tensor_cores_and_export(tmp_path):
    target = {"kind": "cuda", "arch": ["sm_120", "sm_80"]}
    kernel = opkiln.build(ops.matmul, [("n", 72), (72, 100)], "float16", target=target)
    ptx = kernel.source("ptx")
    assert all(name in ptx for name in ("mma.sync.aligned.m16n8k16", "ldmatrix", "cp.async.cg"))
    for architecture in target["arch"]:
        assert re.search(
            rf"on {architecture}: \d+ registers, 0 bytes spilled, occupancy", kernel.explain()
        )
    kernel.export(tmp_path / "libproduct.so")
    assert "int64_t n, void *stream);" in (tmp_path / "libproduct.h").read_text()
    assert b".target sm_80" in (tmp_path / "libproduct.so").read_bytes()
    library = ctypes.CDLL(str(tmp_path / "libproduct.so"))
    library.product_error.restype = ctypes.c_char_p

    def message(first):
        pointers = map(ctypes.c_void_p, (first, 2 << 20, 3 << 20))
        return library.product_error(library.product(*pointers, ctypes.c_int64(1), None)).decode()

    assert "16 bytes" in message((1 << 20) + 2)
    if not bindings.is_present():
        assert "no usable CUDA driver" in message(1 << 20)
        with pytest.raises(opkiln.Error, match=r"driver.*cuda-emu"):
            kernel(np.ones((3, 72), "float16"), np.ones((72, 100), "float16"))


@pytest.mark.parametrize("arch", ["sm_50", "hopper", [], 90])
def test_a_bad_architecture_is_refused(arch):
    with pytest.raises(opkiln.Error, match="arch is"):
        opkiln.build(ops.sum, [(3,)], target={"kind": "cuda", "arch": arch})


def test_too_large_a_grid_is_refused_before_launch():
    kernel = opkiln.build(ops.softmax, [("n", 4096)], target="cuda-emu")
    with pytest.raises(opkiln.Error, match="needs 2147483648 blocks"):
        kernel._prepare(((2**31, 4096),))
