"""The code that talks to a GPU: compiled for real, and run against a stand-in for the driver."""

import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opkiln
from opkiln import ops
from opkiln.targets.cuda import driver
from tests.targets.without_compiler import BLOCK

HERE = Path(__file__).parent
# The stand-in computes nothing here: it counts the kernels that the library starts.
WITHOUT_COMPILER = """
import ctypes

driver, launches = ctypes.CDLL("./libcuda.so.1"), []
on_launch = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: launches.append(1) or 0)
ctypes.c_void_p.in_dll(driver, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
assert opkiln.load("libsums.so")(np.ones((3, 4), "float32")).shape == (3,) and launches
"""


def cuda_headers():
    """Of the `cuda` extra, or else of the toolkit."""
    spec = importlib.util.find_spec("nvidia")
    folders = [Path(f, "cu13/include") for f in (spec.submodule_search_locations if spec else ())]
    if shutil.which("nvcc"):
        plan = subprocess.run(["nvcc", "--dryrun", "-c", "x.cu"], capture_output=True, text=True)
        folders += map(Path, re.findall(r'INCLUDES="-I([^"]+)"', plan.stderr))
    return next(folder for folder in folders if (folder / "cuda.h").exists())


def test_calls_libraries_and_bundles_run_on_a_stand_in(tmp_path):
    checks = [
        f'-DCHECK_{name}=_Static_assert({name} == {value}, "");'
        for name, value in driver.CONSTANTS.items()
    ]
    source = (HERE / "driver.c").read_text() + "".join(f"CHECK_{n}\n" for n in driver.CONSTANTS)
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{cuda_headers()}", *checks]
    command = ["cc", *flags, "-o", "libcuda.so.1", "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, cwd=tmp_path, check=True)
    environment = {**os.environ, "OPKILN_CACHE_DIR": str(tmp_path)}
    script = [sys.executable, str(HERE / "with_driver.py")]
    done = subprocess.run(script, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    script = [sys.executable, "-c", BLOCK + WITHOUT_COMPILER]
    done = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_half_products_compile_to_tensor_cores_and_export(tmp_path):
    target = {"kind": "cuda", "arch": ["sm_90", "sm_80"]}
    kernel = opkiln.build(ops.matmul, [("n", 72), (72, 100)], "float16", target=target)
    assert "wmma.mma.sync" in kernel.source("ptx")
    for architecture in target["arch"]:
        assert re.search(rf"on {architecture}: \d+ registers, 0 bytes spilled", kernel.explain())
    kernel.export(tmp_path / "libproduct.so")
    assert "int64_t n, void *stream);" in (tmp_path / "libproduct.h").read_text()
    assert b".target sm_80" in (tmp_path / "libproduct.so").read_bytes()
    library = ctypes.CDLL(str(tmp_path / "libproduct.so"))
    library.product_error.restype = ctypes.c_char_p

    def message(first):
        pointers = map(ctypes.c_void_p, (first, 2 << 20, 3 << 20))
        return library.product_error(library.product(*pointers, ctypes.c_int64(1), None)).decode()

    assert "16 bytes" in message((1 << 20) + 2)
    if not driver.is_present():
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
