"""An exported library runs where NumPy is the only package."""

import subprocess
import sys

import pytest

import opkiln
from opkiln import ops
from tests.targets.without_compiler import BLOCK

NUMPY = """
x = np.arange(12, dtype="float32").reshape(3, 4)
kernel = opkiln.load("libsums.so")
assert isinstance(kernel, opkiln.Kernel) and "sum" in kernel.explain()
for given in (x, x, np.asfortranarray(x)):
    assert kernel(given).tolist() == [6, 22, 38]
assert kernel(x, out=np.empty(3, "float32")).tolist() == [6, 22, 38]
try:
    kernel(x.T)
except opkiln.Error as error:
    print(error)
try:
    opkiln.build
except ImportError as error:
    print(error)
"""
TORCH = """
import torch

assert opkiln.load("libsums.so")(torch.ones(3, 4)).tolist() == [4, 4, 4]
for rows in (3, 100_000):  # a large output lies in opkiln's own memory
    y = opkiln.load("libsums.so", "halves")(torch.ones(rows, 4, dtype=torch.bfloat16))
    assert y.dtype == torch.bfloat16 and y.tolist() == [4] * rows
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runtime")
    sums, halves = (
        opkiln.build(ops.sum, [("n", 4)], dtype, attrs={"axis": 1})
        for dtype in ("float32", "bfloat16")
    )
    sums.export(folder / "libsums.so", also={"halves": halves})
    return lambda script: subprocess.run(
        [sys.executable, "-c", BLOCK + script], cwd=folder, capture_output=True, text=True
    )


def test_numpy_arrays_and_the_error_without_the_compiler(run):
    done = run(NUMPY)
    assert done.returncode == 0, done.stderr
    misfit, missing = done.stdout.splitlines()
    assert "has shape (4, 3)" in misfit
    assert missing.startswith("opkiln.build needs ") and "pip install opkiln" in missing


def test_torch_tensors(run):
    done = run(TORCH)
    assert done.returncode == 0, done.stderr
