"""Run by test_driver.py in a process of its own, where driver.c has become libcuda.so.1."""

import ctypes
import json
import re
import runpy
import sys
from ctypes import POINTER, c_char_p, c_int, c_long, c_uint, c_uint64, c_void_p
from pathlib import Path

import numpy as np
import pytest

import opkiln
from opkiln import ops
from opkiln.targets.cuda import compilers
from opkiln.targets.cuda.device import Stream, on_device
from opkiln.targets.cuda.emulator.device import load
from opkiln.tools.bench import rows
from opkiln.tools.bench.bundle.packing import pack
from opkiln.tools.harness import cases

driver, launches = ctypes.CDLL("./libcuda.so.1"), []
allocations = c_long.in_dll(driver, "allocations")


@ctypes.CFUNCTYPE(
    c_int, c_char_p, c_char_p, c_uint, c_uint, POINTER(POINTER(c_uint64)), c_void_p, c_long
)
def on_launch(image, name, blocks, threads, table, stream, device):
    source, name = image.decode(), name.decode()
    parameters = re.search(rf" {name}\((.*)\) {{", source)[1].split(",")
    spans = [(table[i][0], 2**40) for i, text in enumerate(parameters) if "*" in text]
    sizes = [table[i][0] for i in range(len(spans), len(parameters))]
    load(source, tuple(re.findall(r" (kernel\d+)\(", source)))(
        name, blocks, threads, spans, sizes, 0
    )
    launches.append((device, stream))
    return 0


c_void_p.in_dll(driver, "on_launch").value = ctypes.cast(on_launch, c_void_p).value
# The stand-in runs text, not machine code.
compilers.compile_for = lambda source, architecture: compilers.Binary(source.encode(), {})


def weighted_counts(values, indices, weights):
    return ops.matmul(ops.scatter(values, indices, (6, 4)), weights)


values, weights = np.arange(40, dtype="f").reshape(10, 4), np.arange(12, dtype="f").reshape(4, 3)
indices = np.arange(10, dtype="int32") % 6
expected = np.eye(6, dtype="f")[indices].T @ values @ weights
built = opkiln.build(
    weighted_counts,
    [("n", 4), ("n",), (4, 3)],
    ["float32", "int32", "float32"],
    constants={2: weights},
    target="cuda",
)
assert "132 multiprocessors" in built.explain()
built.export("libcounts.so")
opkiln.build(ops.sum, [("n", 4)], attrs={"axis": 1}, target="cuda").export("libsums.so")
for kernel in (built, opkiln.load("libcounts.so")):
    for device in (0, 1):
        with on_device(device):
            np.testing.assert_array_equal(kernel(values, indices), expected)
        assert launches[-1] == (device, None)
    held = allocations.value
    with pytest.raises(opkiln.Error, match="GPUs 0 to 1"), on_device(2):
        kernel(values, indices)
    with pytest.raises(IndexError):
        kernel(values, indices + 1)
    # Arrays that are on the device already are used in place, on the caller's stream.
    out = np.empty_like(expected)
    prepared, _ = kernel._prepare((values.shape, indices.shape))
    prepared.run([array.ctypes.data for array in (values, indices, out)], Stream(1, 77))
    np.testing.assert_array_equal(out, expected)
    assert launches[-1] == (1, 77) and allocations.value == held


row = rows.Row(
    name="tiny", group="rows", op="softmax", attrs={"axis": 1}, shapes=[(2, 40)], steps=["train"]
)
pack(Path("cuda.pyz"), cases.select([], ["1x1x4x4x16"], None), [row], ["sm_90"], scale=2)
sys.argv = ["cuda.pyz", "--device=cpu", "--no-compile", "--repeat=1"]
with pytest.raises(SystemExit) as stopped:
    runpy.run_path("cuda.pyz", run_name="__main__")
report = json.loads(Path("results.json").read_text())
assert not stopped.value.code, report
assert [entry["status"] for entry in report["cases"] + report["rows"]] == ["passed"] * 3, report
assert set(report["rows"][0]["seconds"]) == {"opkiln", "copy", "torch"}
