"""The benchmark's operators that are not built in, written as a user would write them."""

import math
from typing import Any

from tvm import te
from tvm.te import Tensor

from opkiln import ops
from opkiln.tools.op import op


def conv_relu_pool(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    y = ops.conv2d(x, w, bias, padding=1)
    return ops.max_pool2d(te.compute(y.shape, lambda *i: te.max(y(*i), 0.0)), 2)


def gem_pool(x: Tensor, p: float = 3.0) -> Tensor:
    powered = te.compute(x.shape, lambda *i: te.power(te.max(x(*i), 1e-6), p))
    mean = ops.mean(powered, axis=(2, 3))
    return te.compute(mean.shape, lambda *i: te.power(mean(*i), 1 / p))


def blur_pool(x: Tensor) -> Tensor:
    peaks = _pad(ops.max_pool2d(x, 2, 1), 0, 0, 1, 1)
    n, c, h, w = peaks.shape
    r, s = _axes(3, 3)
    taps = te.compute((3,), lambda i: te.if_then_else(i == 1, 0.5, 0.25))
    return te.compute(
        (n, c, (h - 3) // 2 + 1, (w - 3) // 2 + 1),
        lambda b, k, i, j: te.sum(peaks[b, k, 2 * i + r, 2 * j + s] * taps[r] * taps[s], [r, s]),
    )


def plain_conv(image: Tensor, filters: Tensor) -> Tensor:
    count, channels, height, width = filters.shape
    padded = _pad(image, 0, 0, height // 2, width // 2)
    dx, dy, c = _axes(width, height, channels)
    return te.compute(
        (image.shape[0], count, *image.shape[2:]),
        lambda n, f, y, x: te.sum(
            filters[f, c, dy, dx] * padded[n, c, y + dy, x + dx], [dx, dy, c]
        ),
    )


def causal_conv(x: Tensor, w: Tensor, dilation: int) -> Tensor:
    count, channels, taps = w.shape
    c, k = _axes(channels, taps)

    def output(n: Any, f: Any, t: Any) -> Any:
        past = t - (taps - 1 - k) * dilation
        return te.sum(te.if_then_else(past >= 0, x[n, c, past], 0.0) * w[f, c, k], [c, k])

    return te.compute((x.shape[0], count, x.shape[2]), output)


def volume_conv(x: Tensor, w: Tensor) -> Tensor:
    padded = _pad(x, 0, 0, 1, 1, 1)
    c, p, q, r = _axes(*w.shape[1:])
    return te.compute(
        (x.shape[0], w.shape[0], *x.shape[2:]),
        lambda n, f, i, j, k: te.sum(
            padded[n, c, i + p, j + q, k + r] * w[f, c, p, q, r], [c, p, q, r]
        ),
    )


def grouped_conv(x: Tensor, w: Tensor, groups: int) -> Tensor:
    count, channels, height, width = w.shape
    padded = _pad(x, 0, 0, height // 2, width // 2)
    c, r, s = _axes(channels, height, width)
    return te.compute(
        (x.shape[0], count, *x.shape[2:]),
        lambda n, f, i, j: te.sum(
            padded[n, f // (count // groups) * channels + c, i + r, j + s] * w[f, c, r, s],
            [c, r, s],
        ),
    )


def transposed_conv(x: Tensor, w: Tensor) -> Tensor:
    """Return a transposed convolution of kernel 4, stride 2 and padding 1."""
    batch, channels, height, width = x.shape
    c, r, s = _axes(channels, 4, 4)

    def output(n: Any, f: Any, i: Any, j: Any) -> Any:
        u, v = i + 1 - r, j + 1 - s
        is_hit = te.all(u % 2 == 0, v % 2 == 0, u >= 0, v >= 0, u < 2 * height, v < 2 * width)
        value = te.if_then_else(is_hit, x[n, c, u // 2, v // 2], 0.0)
        return te.sum(value * w[c, f, r, s], [c, r, s])

    return te.compute((batch, w.shape[1], 2 * height, 2 * width), output)


def batch_norm(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    batch, channels, height, width = x.shape

    def average(term: Any) -> Tensor:
        n, i, j = _axes(batch, height, width)
        total = te.compute((channels,), lambda c: te.sum(term(n, c, i, j), [n, i, j]))
        return te.compute((channels,), lambda c: total[c] / (batch * height * width))

    mean = average(x)
    variance = average(lambda n, c, i, j: _square(x[n, c, i, j] - mean[c]))
    return te.compute(
        x.shape,
        lambda n, c, i, j: (
            (x[n, c, i, j] - mean[c]) / te.sqrt(variance[c] + 1e-5) * gamma[c] + beta[c]
        ),
    )


def group_norm(x: Tensor, gamma: Tensor, beta: Tensor, groups: int) -> Tensor:
    batch, channels, height, width = x.shape
    size = channels // groups

    def average(term: Any) -> Tensor:
        k, i, j = _axes(size, height, width)
        total = te.compute(
            (batch, groups), lambda n, g: te.sum(term(x[n, g * size + k, i, j], n, g), [k, i, j])
        )
        return te.compute(total.shape, lambda n, g: total[n, g] / (size * height * width))

    mean = average(lambda value, n, g: value)
    variance = average(lambda value, n, g: _square(value - mean[n, g]))

    def output(n: Any, c: Any, i: Any, j: Any) -> Any:
        scale = te.rsqrt(variance[n, c // size] + 1e-5)
        return (x[n, c, i, j] - mean[n, c // size]) * scale * gamma[c] + beta[c]

    return te.compute(x.shape, output)


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    rows, width = x.shape
    (k,) = _axes(width)
    energy = te.compute((rows,), lambda i: te.sum(x[i, k] * x[i, k], k))
    return te.compute(x.shape, lambda i, j: x[i, j] * te.rsqrt(energy[i] / width + 1e-6) * gain[j])


def channel_log_softmax(x: Tensor) -> Tensor:
    batch, channels, height, width = x.shape
    c, k = _axes(channels, channels)
    peak = te.compute((batch, height, width), lambda n, i, j: te.max(x[n, c, i, j], c))
    total = te.compute(peak.shape, lambda n, i, j: te.sum(te.exp(x[n, k, i, j] - peak[n, i, j]), k))
    return te.compute(
        x.shape, lambda n, f, i, j: x[n, f, i, j] - peak[n, i, j] - te.log(total[n, i, j])
    )


def heat_step(u: Tensor) -> Tensor:
    p = _pad(u, 1, 1)
    return te.compute(
        u.shape,
        lambda i, j: (
            0.6 * u[i, j] + 0.1 * (p[i, j + 1] + p[i + 2, j + 1] + p[i + 1, j] + p[i + 1, j + 2])
        ),
    )


def laplacian(u: Tensor) -> Tensor:
    def output(x: Any, y: Any, z: Any) -> Any:
        i, j, k = x + 1, y + 1, z + 1
        around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
        return around + u[i, j, k - 1] + u[i, j, k + 1] - 6.0 * u[i, j, k]

    return te.compute([extent - 2 for extent in u.shape], output)


def volume_max_pool(x: Tensor) -> Tensor:
    p, q, r = _axes(2, 2, 2)
    return te.compute(
        (*x.shape[:2], *(extent // 2 for extent in x.shape[2:])),
        lambda n, c, i, j, k: te.max(x[n, c, 2 * i + p, 2 * j + q, 2 * k + r], [p, q, r]),
    )


def l2_pool(x: Tensor) -> Tensor:
    """Return the L2 norm of each window of 5, at a stride of 3."""
    batch, channels, length = x.shape
    (k,) = _axes(5)
    energy = te.compute(
        (batch, channels, (length - 5) // 3 + 1),
        lambda n, c, t: te.sum(_square(x[n, c, 3 * t + k]), k),
    )
    return te.compute(energy.shape, lambda *i: te.sqrt(energy(*i)))


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    z = te.compute(x.shape, lambda i, j: x[i, j] + bias[j])
    return te.compute(x.shape, lambda *i: 0.5 * z(*i) * (1.0 + te.erf(z(*i) * math.sqrt(0.5))))


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    heads, length, width = q.shape
    d, a, b, c = _axes(width, length, length, length)
    scale = int(width) ** -0.5
    score = te.compute((heads, length, length), lambda h, i, j: te.sum(q[h, i, d] * k[h, j, d], d))
    peak = te.compute((heads, length), lambda h, i: te.max(score[h, i, a], a))
    weight = te.compute(score.shape, lambda h, i, j: te.exp((score[h, i, j] - peak[h, i]) * scale))
    total = te.compute(peak.shape, lambda h, i: te.sum(weight[h, i, b], b))
    mixed = te.compute(q.shape, lambda h, i, j: te.sum(weight[h, i, c] * v[h, c, j], c))
    return te.compute(q.shape, lambda h, i, j: mixed[h, i, j] / total[h, i])


def embedding(indices: Tensor, table: Tensor) -> Tensor:
    return te.compute((*indices.shape, table.shape[1]), lambda b, t, j: table[indices[b, t], j])


def grid_sample(image: Tensor, grid: Tensor) -> Tensor:
    """Sample bilinearly, with zeros outside, and -1 and 1 at the centres of the corner pixels."""
    batch, channels, height, width = image.shape

    def output(n: Any, c: Any, i: Any, j: Any) -> Any:
        x = (grid[n, i, j, 0] + 1.0) * 0.5 * (width - 1)
        y = (grid[n, i, j, 1] + 1.0) * 0.5 * (height - 1)
        left, top = te.floor(x), te.floor(y)

        def pixel(down: int, right: int) -> Any:
            row, column = top.astype("int32") + down, left.astype("int32") + right
            is_inside = te.all(row >= 0, row < height, column >= 0, column < width)
            return te.if_then_else(is_inside, image[n, c, row, column], 0.0)

        u, v = x - left, y - top
        upper = pixel(0, 0) * (1.0 - u) + pixel(0, 1) * u
        lower = pixel(1, 0) * (1.0 - u) + pixel(1, 1) * u
        return upper * (1.0 - v) + lower * v

    return te.compute((batch, channels, *grid.shape[1:3]), output)


def chamfer(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the squared distance from each point of one cloud to the nearest of the other."""
    k, p, q = _axes(a.shape[1], a.shape[0], b.shape[0])
    apart = te.compute((a.shape[0], b.shape[0]), lambda i, j: te.sum(_square(a[i, k] - b[j, k]), k))
    return (
        te.compute((a.shape[0],), lambda i: te.min(apart[i, q], q)),
        te.compute((b.shape[0],), lambda j: te.min(apart[p, j], p)),
    )


def adder_conv(x: Tensor, w: Tensor) -> Tensor:
    """Return a convolution with minus the absolute difference in place of the product."""
    padded = _pad(x, 0, 0, 1, 1)
    c, r, s = _axes(*w.shape[1:])
    return te.compute(
        (x.shape[0], w.shape[0], *x.shape[2:]),
        lambda n, f, i, j: te.sum(-te.abs(padded[n, c, i + r, j + s] - w[f, c, r, s]), [c, r, s]),
    )


@op
def quantize(x: Tensor) -> Tensor:
    """Round to sixteenths from -2 to 2. In that range the gradient passes straight through."""
    return te.compute(x.shape, lambda *i: te.round(te.min(te.max(x(*i), -2.0), 2.0) * 16.0) / 16.0)


@quantize.defvjp
def _straight_through(inputs: tuple[Tensor], output: Tensor, head: Tensor) -> tuple[Tensor]:
    (x,) = inputs
    return (te.compute(x.shape, lambda *i: te.if_then_else(te.abs(x(*i)) <= 2.0, head(*i), 0.0)),)


def _axes(*extents: Any) -> list[Any]:
    return [te.reduce_axis((0, extent), f"r{i}") for i, extent in enumerate(extents)]


def _square(value: Any) -> Any:
    return value * value


def _pad(x: Tensor, *widths: Any) -> Tensor:
    def element(*index: Any) -> Any:
        inner = [i - width for i, width in zip(index, widths, strict=True)]
        tests = [te.all(i >= 0, i < extent) for i, extent in zip(inner, x.shape, strict=True)]
        return te.if_then_else(te.all(*tests), x(*inner), 0.0)

    return te.compute([e + 2 * width for e, width in zip(x.shape, widths, strict=True)], element)
