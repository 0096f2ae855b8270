"""Faults planted in generated CUDA are caught, and the same text without them runs."""

import functools

import numpy as np
import pytest
from tvm import te

import opkiln
from opkiln import ops
from opkiln.schedules.interface.choices import dump
from opkiln.targets.cuda.emulator import device
from opkiln.targets.cuda.emulator.counts import counting

KERNELS = {
    "product": (ops.matmul, [(20, 40), (40, 20)], "float32"),
    "half": (ops.matmul, [(20, 40), (40, 20)], "float16"),
    "by warpgroups": (ops.matmul, [(64, 640), (640, 64)], "float16"),
    "copy": (lambda x: te.compute(x.shape, lambda i: x[i] + 1), [(40,)], "float32"),
    "sum": (ops.sum, [(512,)], "float32"),
}
BARRIER = "__syncthreads();"


def last(text, old, new):
    return new.join(text.rsplit(old, 1))


FAULTS = {
    "no barrier between steps": ("product", lambda t: last(t, BARRIER, ""), "race"),
    "no barrier before ldmatrix": ("half", lambda t: last(t, BARRIER, ""), "race|waited"),
    "a wait for too few copies": (
        "half",
        lambda t: last(t, "opkiln_wait<1>", "opkiln_wait<2>"),
        "a read of a copy that has not been waited for",
    ),
    "an instruction that does not exist": (
        "half",
        lambda t: t.replace(
            'm16n8k16.row.col.f32.f16.f16.f32", float', 'm16n8k32.row.col.f32.f16.f16.f32", float'
        ),
        "no known instruction",
    ),
    "no fence before wgmma": (
        "by warpgroups",
        lambda t: last(t, "opkiln_publish();", ""),
        "with no proxy fence between",
    ),
    "a tile that is refilled while wgmma runs": (
        "by warpgroups",
        lambda t: t.replace("opkiln_wgmma_wait<Pending>()", "opkiln_wgmma_wait<Pending + 2>()"),
        "race|waited",
    ),
    "a descriptor past its tile": (
        "by warpgroups",
        lambda t: t.replace("(8 * bytes / 16) << 32", "(8 * bytes) << 32"),
        "wgmma reads out of bounds|waited|race",
    ),
    "a barrier for some": (
        "product",
        lambda t: last(t, BARRIER, f"if (threadIdx.x == 99) return; {BARRIER}"),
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
    return build(name)


def build(name):
    if name != "by warpgroups":
        return opkiln.build(*KERNELS[name], target="cuda-emu")
    one_block = {"kind": "cuda-emu", "arch": "sm_90", "multiprocessors": 1}
    config = dump({"0.warpgroups.0": {"used": True}})
    return opkiln.build(*KERNELS[name], target=one_block, config=config)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, monkeypatch):
    name, plant, message = FAULTS[fault]
    fn, shapes, dtype = KERNELS[name]
    arrays, load = [np.ones(shape, dtype) for shape in shapes], device.load
    with monkeypatch.context() as patch:
        patch.setattr(device, "load", lambda source, names: load(plant(source), names))
        with pytest.raises(opkiln.Error, match=message):
            build(name)(*arrays)
    np.testing.assert_array_equal(built(name)(*arrays), opkiln.build(fn, shapes, dtype)(*arrays))


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(opkiln.Error, match=r"needs a C\+\+ compiler.*no-such-compiler"):
        opkiln.build(ops.sum, [(11,)], target="cuda-emu")(np.ones(11, "float32"))


BY_HAND = """
// Each thread takes its elements by the PTX manual's formulas for m16n8k32.
OPKILN_MMA(bytes, "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32", int, "+r")
extern "C" void product(unsigned char *a, unsigned char *b, int *c) {
  unsigned group = threadIdx.x >> 2, own = threadIdx.x % 4, left[4] = {}, right[2] = {};
  for (int i = 0; i < 16; ++i) {
    int row = i < 4 || (8 <= i && i < 12) ? group : group + 8;
    left[i / 4] |= a[row * 32 + own * 4 + (i & 3) + (i < 8 ? 0 : 16)] << i % 4 * 8;
  }
  for (int i = 0; i < 8; ++i)
    right[i / 4] |= b[(own * 4 + (i & 3) + (i < 4 ? 0 : 16)) * 8 + group] << i % 4 * 8;
  int totals[4] = {};
  bytes::add(totals, left, right[0], right[1]);
  for (int i = 0; i < 4; ++i) c[(i < 2 ? group : group + 8) * 8 + own * 2 + (i & 1)] = totals[i];
}
extern "C" void strided(float *x, long step) {
  __shared__ float tile[1024];
  for (int turn = 0; turn < 2; ++turn)
    if (threadIdx.x / 16 == turn || step > 1) tile[threadIdx.x * step] = x[threadIdx.x * step];
}
"""


def by_hand(name, arrays, sizes=()):
    aligned = [device._fresh(array.nbytes)[: array.nbytes].view(array.dtype) for array in arrays]
    for copy, array in zip(aligned, arrays, strict=True):
        copy[...] = array.ravel()
    spans = [(array.ctypes.data, array.nbytes) for array in aligned]
    with counting() as counts:
        device.load(BY_HAND, ("product", "strided"))(name, 1, 32, spans, list(sizes), 0)
    return aligned[-1], counts[name]


def test_mma_follows_the_manuals_fragments():
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, (16, 32), "uint8"), rng.integers(-128, 128, (32, 8), "int8")
    c, counts = by_hand("product", [a, b, np.zeros((16, 8), "int32")])
    np.testing.assert_array_equal(c.reshape(16, 8), a.astype(int) @ b)
    assert (counts.mmas, counts.tensor_multiply_adds) == (1, 16 * 8 * 32)


@pytest.mark.parametrize(
    ("step", "sectors", "use", "conflicts"),
    [(1, 4, 1, 0), (2, 2 * 8, 1 / 2, 2), (3, 2 * 12, 1 / 3, 0), (32, 2 * 32, 1 / 8, 2 * 31)],
)
def test_sectors_and_bank_conflicts_are_counted_for_each_request(step, sectors, use, conflicts):
    counts = by_hand("strided", [np.zeros(1024, "f")], [step])[1]
    assert (counts.global_loads, counts.shared_stores) == (2, 2)
    assert (counts.sectors, counts.sector_use, counts.bank_conflicts) == (sectors, use, conflicts)
    assert counts.block_sectors == (sectors if step == 1 else sectors / 2)


def test_explain_adds_the_counts_of_a_call():
    text = built("copy").explain(np.ones(40, "f"))
    assert "1 global loads, 1 global stores" in text and "10 sectors, 100% used" in text
    with pytest.raises(opkiln.Error, match="the 1 of a call, but got 2"):
        built("copy").explain(np.ones(40, "f"), np.ones(40, "f"))
    with pytest.raises(opkiln.Error, match="cuda-emu"):
        opkiln.build(*KERNELS["copy"]).explain(np.ones(40, "f"))
