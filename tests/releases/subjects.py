"""The operators that a release's files were made from. Stored keys and pickles depend on them."""

import numpy as np
from tvm import te

import opkiln
from opkiln import ops

# Named in full, so that a record's key is the same on every machine.
TARGET = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "x86-64-v2", "num-cores": 2}
OTHER_TARGETS = {
    "avx512": TARGET | {"mcpu": "sapphirerapids"},
    "arm": TARGET | {"mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-v2"},
    "cuda": {"kind": "cuda", "arch": "sm_90"},
}
MATMUL_SHAPES = [(48, 64), (64, 40)]
WEIGHTS = np.arange(12, dtype="float32").reshape(4, 3)


def halve(x):
    return te.compute(x.shape, lambda *i: x(*i) * 0.5)


def straight_through(inputs, output, head):
    return (head,)


@opkiln.op
def gem_pool(x, p=3.0):
    powered = te.compute(x.shape, lambda *i: te.power(te.max(x(*i), 1e-6), p))
    mean = ops.mean(powered, axis=(2, 3))
    return te.compute(mean.shape, lambda *i: te.power(mean(*i), 1 / p))


def leaky(x):
    scale = te.rsqrt(x.shape[-1].astype(x.dtype))
    return te.compute(
        x.shape, lambda i, j: te.if_then_else(x[i, j] > 0, 1.0, 0.1) * x[i, j] * scale
    )


IMAGE, POOLED = (2, 8, 12, 12), (2, 8, 6, 6)
# By name: the function, shapes, dtypes and attributes.
BUILDS = {
    "matmul": (ops.matmul, MATMUL_SHAPES, "float32", {}),
    "conv": (ops.conv2d, [IMAGE, (8, 8, 3, 3)], "float32", {"padding": 1}),
    "pool gradient": (opkiln.grad(ops.max_pool2d), [IMAGE, POOLED], "float16", {"kernel": 2}),
    "pool, any size": (ops.avg_pool2d, [("n", 8, "h", "w")], "float32", {"kernel": 3}),
    "softmax gradient": (opkiln.grad(ops.softmax), [("n", 10)] * 2, "float32", {}),
    "layer norm": (ops.layer_norm, [(4, 16), (16,), (16,)], "float64", {}),
    "gem pool": (opkiln.value_and_grad(gem_pool), [IMAGE, IMAGE[:2]], "float32", {}),
    "leaky": (leaky, [("n", 24)], "float32", {}),
}


def export(path):
    """A library of two kernels, with a constant and a run-time dimension."""
    scores = opkiln.build(ops.matmul, [("n", 4), (4, 3)], constants={1: WEIGHTS}, target=TARGET)
    pool = opkiln.build(ops.max_pool1d, [(1, 1, "w")], attrs={"kernel": 2}, target=TARGET)
    scores.export(path, also={"pool": pool})
