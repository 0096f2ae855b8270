"""TOPI's own declarations, unchanged: each builds, and has the right values and gradients."""

import numpy as np
import pytest
from tvm import topi
from tvm.topi import image, nn

from tests.target import assert_checks

IMAGE, MATRIX = (2, 4, 7, 6), (5, 12)
WINDOW = {"kernel": (3, 2), "stride": (2, 1), "dilation": (1, 1), "padding": (1, 0, 1, 1)}

DECLARATIONS = {
    "add, broadcast": (topi.add, [(3, 1, 5), (4, 1)]),
    "divide": (topi.divide, [MATRIX, (12,)]),
    "power": (topi.power, [MATRIX, MATRIX]),
    "maximum": (topi.maximum, [MATRIX, (5, 1)]),
    "clip": (lambda x: topi.clip(x, -0.5, 0.7), [MATRIX]),
    "where": (lambda c, a, b: topi.where(topi.greater(c, a), a, b), [MATRIX] * 3),
    "sum": (lambda x: topi.sum(x, axis=(0, 2), keepdims=True), [IMAGE]),
    "prod": (lambda x: topi.prod(x, axis=1), [IMAGE]),
    "min": (lambda x: topi.min(x, axis=(1, 3)), [IMAGE]),
    "argmax": (lambda x: topi.argmax(x, axis=1), [MATRIX]),
    "transpose": (lambda x: topi.transpose(x, (2, 0, 3, 1)), [IMAGE]),
    "reshape": (lambda x: topi.reshape(x, (21, 16)), [IMAGE]),
    "flip": (lambda x: topi.flip(x, 2), [IMAGE]),
    "tile": (lambda x: topi.tile(x, (2, 3)), [MATRIX]),
    "repeat": (lambda x: topi.repeat(x, 3, 1), [MATRIX]),
    "concatenate": (lambda a, b: topi.concatenate([a, b, a], 1), [MATRIX, (5, 3)]),
    "stack": (lambda a, b: topi.stack([a, b], 1), [MATRIX] * 2),
    "split": (lambda x: topi.split(x, [2, 9], 1), [MATRIX]),
    "strided_slice": (lambda x: topi.strided_slice(x, [4, 1], [0, 11], [-1, 3]), [MATRIX]),
    "einsum": (lambda a, b: topi.einsum("bij,jk->bki", a, b), [(2, 3, 5), (5, 4)]),
    "tensordot": (lambda a, b: topi.tensordot(a, b, 2), [(3, 4, 5), (4, 5, 6)]),
    "leaky_relu": (lambda x: nn.leaky_relu(x, 0.1), [MATRIX]),
    "prelu": (nn.prelu, [IMAGE, (4,)]),
    "softmax": (nn.softmax, [MATRIX]),
    "log_softmax": (nn.log_softmax, [MATRIX]),
    "dense": (nn.dense, [MATRIX, (7, 12), (7,)]),
    "batch_matmul": (nn.batch_matmul, [(2, 5, 6), (2, 7, 6)]),
    "pad": (lambda x: nn.pad(x, (1, 2), (0, 3), 1.5), [MATRIX]),
    "mirror_pad": (lambda x: nn.mirror_pad(x, (1, 2), (2, 3), "REFLECT"), [MATRIX]),
    "dilate": (lambda x: nn.dilate(x, (2, 3)), [MATRIX]),
    "conv1d": (lambda x, w: nn.conv1d(x, w, 2, 1, 2), [(2, 3, 17), (4, 3, 3)]),
    "conv2d_nchw": (lambda x, w: nn.conv2d_nchw(x, w, 2, 1, 1), [IMAGE, (5, 4, 3, 3)]),
    "conv2d_nhwc": (lambda x, w: nn.conv2d_nhwc(x, w, 1, 1, 2), [IMAGE, (2, 3, 6, 5)]),
    "group_conv2d": (lambda x, w: nn.group_conv2d_nchw(x, w, 1, 1, 1, 2), [IMAGE, (6, 2, 3, 3)]),
    "depthwise": (lambda x, w: nn.depthwise_conv2d_nchw(x, w, 1, 1, 1), [IMAGE, (4, 2, 3, 3)]),
    "conv2d_transpose": (
        lambda x, w: nn.conv2d_transpose_nchw(x, w, (2, 2), 1, "float32", (1, 0)),
        [IMAGE, (4, 3, 3, 3)],
    ),
    "max pool": (lambda x: nn.pool2d(x, **WINDOW, pool_type="max", ceil_mode=True), [IMAGE]),
    "avg pool": (
        lambda x: nn.pool2d(x, **WINDOW, pool_type="avg", count_include_pad=False),
        [IMAGE],
    ),
    "adaptive_pool": (lambda x: nn.adaptive_pool(x, (3, 4), "avg"), [IMAGE]),
    "lrn": (lambda x: nn.lrn(x, 3, alpha=0.5), [IMAGE]),
    "batch_norm": (lambda *x: nn.batch_norm(*x, axis=1)[0], [IMAGE, *[(4,)] * 4]),
    "layer_norm": (lambda x, g, b: nn.layer_norm(x, g, b, [1]), [MATRIX, (12,), (12,)]),
    "group_norm": (lambda x, g, b: nn.group_norm(x, g, b, 2, 1, [2, 3]), [IMAGE, (4,), (4,)]),
    "rms_norm": (lambda x, w: nn.rms_norm(x, w, [1]), [MATRIX, (12,)]),
    "depth_to_space": (lambda x: nn.depth_to_space(x, 2), [IMAGE]),
    "upsampling": (lambda x: nn.upsampling(x, 2, 3), [IMAGE]),
    "resize, linear": (lambda x: image.resize2d(x, [0.0] * 4, (10, 4)), [IMAGE]),
    "affine_grid": (lambda theta: image.affine_grid(theta, (4, 5)), [(2, 2, 3)]),
    "grid_sample": (image.grid_sample, [IMAGE, (2, 2, 3, 4)]),
}

ROWS = np.array([4, 0, 0, 2, 4])
WITH_INDICES = {
    "take": (lambda x, rows: topi.take(x, rows, 0), ROWS),
    "gather": (lambda x, index: topi.gather(x, 1, index), np.arange(15).reshape(5, 3) * 5 % 12),
    "gather_nd": (topi.gather_nd, np.stack([ROWS, 2 * ROWS])),
}


@pytest.mark.parametrize("name", DECLARATIONS)
def test_declaration(name):
    assert_checks(*DECLARATIONS[name])


@pytest.mark.parametrize("name", WITH_INDICES)
def test_declaration_with_indices(name):
    fn, indices = WITH_INDICES[name]
    x = np.random.default_rng(0).standard_normal(MATRIX).astype("float32")
    assert_checks(fn, inputs=[x, indices])
