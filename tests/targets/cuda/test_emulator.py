"""Faults planted in generated CUDA are caught, and the same text without them runs."""

import functools

import numpy as np
import pytest
from tvm import te

import opkiln
from opkiln import ops
from opkiln.targets.cuda.emulator import device

KERNELS = {
    "product": (ops.matmul, [(20, 40), (40, 20)], "float32"),
    "half": (ops.matmul, [(20, 40), (40, 20)], "float16"),
    "copy": (lambda x: te.compute(x.shape, lambda i: x[i] + 1), [(40,)], "float32"),
    "sum": (ops.sum, [(512,)], "float32"),
}
BARRIER = "__syncthreads();"


def last(text, old, new):
    return new.join(text.rsplit(old, 1))


FAULTS = {
    "no barrier after a fill": ("product", lambda t: t.replace(BARRIER, "", 1), "race"),
    "no barrier before a fill": ("product", lambda t: last(t, BARRIER, ""), "race"),
    "no barrier before wmma": ("half", lambda t: t.replace(BARRIER, "", 1), "race"),
    "a barrier for some": (
        "product",
        lambda t: t.replace(BARRIER, f"if (threadIdx.x == 99) return; {BARRIER}", 1),
        "not all threads reach the barrier",
    ),
    "a shuffle for some": (
        "sum",
        lambda t: t.replace(
            "  return (T)__shfl", "  if (threadIdx.x == 3) return 0;\n  return (T)__shfl"
        ),
        "only 31 threads",
    ),
    "no guard on the tail": ("copy", lambda t: last(t, "if (", "if (true || "), "out of bounds"),
    "a short shared array": (
        "sum",
        lambda t: t.replace("warps_ptr[2];", "warps_ptr[1];"),
        "out of bounds",
    ),
    "a misaligned vector": (
        "copy",
        lambda t: t.replace("*(const uint4 *)from", "*(const uint4 *)((const float *)from + 1)"),
        "misaligned read",
    ),
}


@functools.cache
def built(name):
    return opkiln.build(*KERNELS[name], target="cuda-emu")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, monkeypatch):
    name, plant, message = FAULTS[fault]
    fn, shapes, dtype = KERNELS[name]
    arrays, load = [np.ones(shape, dtype) for shape in shapes], device.load
    with monkeypatch.context() as patch:
        patch.setattr(device, "load", lambda source, names: load(plant(source), names))
        with pytest.raises(opkiln.Error, match=message):
            opkiln.build(fn, shapes, dtype, target="cuda-emu")(*arrays)
    np.testing.assert_array_equal(built(name)(*arrays), opkiln.build(fn, shapes, dtype)(*arrays))


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(opkiln.Error, match=r"needs a C\+\+ compiler.*no-such-compiler"):
        opkiln.build(ops.sum, [(11,)], target="cuda-emu")(np.ones(11, "float32"))
