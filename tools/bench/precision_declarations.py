"""The low-precision suite's operators, written as a user would write them."""

from typing import Any

from tvm import te
from tvm.te import Tensor

from opkiln import ops
from opkiln.tools.bench.quantisation import GROUP, SCALE, ZERO_POINT


def linear(x: Tensor, w: Tensor) -> Tensor:
    return x @ w.T


def mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return ops.gelu(x @ up.T) @ down.T


def integer_matmul(a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a.astype("int32"), b.astype("int32"))


def requantised_conv(x: Tensor, w: Tensor) -> Tensor:
    """Return the 3x3 convolution of an NHWC image, padded by 1, as uint8 again."""
    (batch, height, width, channels), count = x.shape, w.shape[0]
    r, s, c = (te.reduce_axis((0, extent)) for extent in (3, 3, channels))

    def pixel(n: Any, i: Any, j: Any) -> Any:
        inside = te.all(i >= 0, i < height, j >= 0, j < width)
        return te.if_then_else(inside, x[n, i, j, c].astype("int32"), 0)

    y = te.compute(
        (batch, height, width, count),
        lambda n, i, j, o: te.sum(
            pixel(n, i + r - 1, j + s - 1) * w[o, r, s, c].astype("int32"), [r, s, c]
        ),
    )
    return ((y.astype("float32") * SCALE).round() + ZERO_POINT).clamp(0, 255).astype("uint8")


def int8_linear(x: Tensor, w: Tensor, scales: Tensor) -> Tensor:
    return x @ (w.astype("float32") * scales[:, None]).T


def int4_linear(x: Tensor, w: Tensor, scales: Tensor) -> Tensor:
    """Return `x` times weights of which each byte holds two, the first in its low bits."""

    def weight(j: Any, k: Any) -> Any:
        field = (w[j, k // 2].astype("int32") >> (k % 2 * 4).astype("int32")) & 15
        return (field - 8).astype("float32") * scales[j, k // GROUP]

    return x @ te.compute((w.shape[0], x.shape[1]), weight).T
