"""Four of the benchmark's rows, as someone who tunes with MetaSchedule would declare them.

Borders are padding stages, as TVM drops a reduction's `where`, and gradients are written by hand.
Each takes the row's inputs and heads, and returns its outputs and gradients.
"""

from collections.abc import Callable
from typing import Any

from tvm import te, topi


def _convolve(x: te.Tensor, w: te.Tensor) -> te.Tensor:
    return topi.nn.conv2d_nchw(x, w, 1, 1, 1, "float32")


def convolution(x: te.Tensor, w: te.Tensor) -> list[te.Tensor]:
    return [_convolve(x, w)]


def convolution_with_gradients(x: te.Tensor, w: te.Tensor, dy: te.Tensor) -> list[te.Tensor]:
    flipped = te.compute(
        (w.shape[1], w.shape[0], 3, 3), lambda c, k, r, s: w[k, c, 2 - r, 2 - s], name="flipped"
    )
    padded = topi.nn.pad(x, (0, 0, 1, 1), name="padded")
    n, i, j = (te.reduce_axis((0, dy.shape[axis]), f"r{axis}") for axis in (0, 2, 3))
    dw = te.compute(
        w.shape,
        lambda k, c, r, s: te.sum(dy[n, k, i, j] * padded[n, c, i + r, j + s], [n, i, j]),
        name="dw",
    )
    return [_convolve(x, w), _convolve(dy, flipped), dw]


def max_pool_with_gradient(x: te.Tensor, dy: te.Tensor) -> list[te.Tensor]:
    """Return a 3x3 max pool of stride 2 and padding 1, and its gradient.

    Every maximum of a window takes its gradient, which is the same as the first alone without ties.
    """
    y = topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), "max")

    def gradient(n: Any, c: Any, h: Any, w: Any) -> Any:
        total = te.const(0, "float32")
        # An even row lies in one window, and an odd row in that one and the next.
        for a, b in ((0, 0), (0, 1), (1, 0), (1, 1)):
            i, j = h // 2 + a, w // 2 + b
            is_inside = te.all(h % 2 >= a, w % 2 >= b, i < y.shape[2], j < y.shape[3])
            share = te.if_then_else(x[n, c, h, w] >= y[n, c, i, j], dy[n, c, i, j], 0.0)
            total += te.if_then_else(is_inside, share, 0.0)
        return total

    return [y, te.compute(x.shape, gradient, name="dx")]


def conv_relu_pool(x: te.Tensor, w: te.Tensor, bias: te.Tensor) -> list[te.Tensor]:
    y = _convolve(x, w)
    z = te.compute(y.shape, lambda n, c, i, j: te.max(y[n, c, i, j] + bias[c], 0.0), name="relu")
    return [topi.nn.pool2d(z, (2, 2), (2, 2), (1, 1), (0, 0, 0, 0), "max")]


BY_ROW: dict[str, Callable[..., list[te.Tensor]]] = {
    "conv3x3_56": convolution,
    "conv3x3_train_nchw": convolution_with_gradients,
    "maxpool_train_nchw": max_pool_with_gradient,
    "conv_relu_pool": conv_relu_pool,
}
