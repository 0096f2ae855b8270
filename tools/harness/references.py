"""NumPy references for the pools, the convolution and their gradients, in float64.

They share no code with the operators, and loop over a window's taps so that full sizes are quick.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Array = np.ndarray


class _Windows:
    """The windows over the last two axes of a channels-first image."""

    def __init__(
        self, shape: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
    ) -> None:
        self.size, self.kernel, self.dilation = shape[-2:], _pair(kernel), _pair(dilation)
        self.stride = _pair(kernel if stride is None else stride)
        self.pads, self.counts, self._overhang = [], [], []
        for axis, (size, step) in enumerate(zip(self.size, self.stride, strict=True)):
            span = self.dilation[axis] * (self.kernel[axis] - 1) + 1
            if not isinstance(padding, str):
                before, after = _pair(_pair(padding)[axis])
            elif padding.lower() == "same":
                total = max(0, (math.ceil(size / step) - 1) * step + span - size)
                before, after = total // 2, total - total // 2
            else:
                before = after = 0
            room = size + before + after - span
            count = room // step + 1
            if ceil_mode and room % step and count * step < size + before:
                count += 1
            self.pads.append((before, after))
            self.counts.append(count)
            self._overhang.append((0, max(0, (count - 1) * step - room)))

    def pad(self, image: Array, fill: float, beyond: float | None = None) -> Array:
        """Return `image` padded with `fill`, and with `beyond` under windows that overhang."""
        lead = [(0, 0)] * (image.ndim - 2)
        padded = np.pad(image, lead + self.pads, constant_values=fill)
        if not np.any(self._overhang):
            return padded
        return np.pad(
            padded, lead + self._overhang, constant_values=fill if beyond is None else beyond
        )

    def crop(self, padded: Array) -> Array:
        (top, _), (left, _) = self.pads
        return padded[..., top : top + self.size[0], left : left + self.size[1]]

    def taps(self) -> Iterator[tuple[Any, ...]]:
        """Yield, for each tap in row-major order, the slice of a padded image that it reads."""
        along = [
            [slice(k * gap, k * gap + (count - 1) * step + 1, step) for k in range(taps)]
            for taps, gap, step, count in zip(
                self.kernel, self.dilation, self.stride, self.counts, strict=True
            )
        ]
        return ((..., *tap) for tap in itertools.product(*along))


def _pair(value: Any) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return values * (2 // len(values))


def _to_planes(image: Array, layout: str) -> Array:
    """Return a view with height and width last."""
    return image if layout == "NCHW" else np.moveaxis(image, -1, -3)


def _from_planes(image: Array, layout: str) -> Array:
    return image if layout == "NCHW" else np.moveaxis(image, -3, -1)


def _maxima(planes: Array, windows: _Windows, tie: str) -> tuple[Array, Array]:
    """Return each window's maximum, and the tap that gives it."""
    padded, real = windows.pad(planes, -np.inf), windows.pad(np.ones(planes.shape[-2:], bool), 0)
    taps = list(enumerate(windows.taps()))
    peak = padded[taps[0][1]].copy(order="K")
    for _, tap in taps:
        np.maximum(peak, padded[tap], out=peak)
    winner = np.zeros_like(peak, np.int32)
    for number, tap in taps if tie == "last" else taps[::-1]:
        np.copyto(winner, number, where=((padded[tap] == peak) | np.isnan(padded[tap])) & real[tap])
    return peak, winner


def max_pool2d(x: Array, dy: Array | None = None, **geometry: Any) -> Any:
    y, _, *dx = max_pool2d_with_index(x, dy, **geometry)
    return (y, *dx) if dx else y


def max_pool2d_with_index(
    x: Array,
    dy: Array | None = None,
    *,
    kernel: Any,
    stride: Any = None,
    padding: Any = 0,
    index: str = "plane",
    tie: str = "first",
    global_pooling: bool = False,
    dilation: Any = 1,
    ceil_mode: bool = False,
    layout: str = "NCHW",
) -> tuple[Array, ...]:
    planes = _to_planes(x.astype(np.float64, copy=False), layout)
    if global_pooling:
        kernel, stride, padding, dilation = planes.shape[-2:], 1, 0, 1
    windows = _Windows(planes.shape, kernel, stride, padding, dilation, ceil_mode)
    peak, winner = _maxima(planes, windows, tie)
    results = [peak, winner]
    if index == "plane":
        cells = windows.pad(np.arange(math.prod(windows.size)).reshape(windows.size), -1)
        under_taps = np.stack([cells[tap] for tap in windows.taps()])
        results[1] = under_taps[(winner, *np.indices(windows.counts, sparse=True))]
    if dy is not None:
        head, dx = _to_planes(dy, layout), windows.pad(np.zeros_like(planes), 0)
        for number, tap in enumerate(windows.taps()):
            dx[tap] += np.where(winner == number, head, 0)
        results.append(windows.crop(dx))
    return tuple(_from_planes(result, layout) for result in results)


def avg_pool2d(
    x: Array,
    dy: Array | None = None,
    *,
    kernel: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    layout: str = "NCHW",
) -> Any:
    planes = _to_planes(x, layout)
    windows = _Windows(planes.shape, kernel, stride, padding, dilation, ceil_mode)
    padded = windows.pad(planes, 0)
    counted = windows.pad(np.ones(windows.size), count_include_pad, beyond=0)
    count = sum(counted[tap] for tap in windows.taps())
    y = _from_planes(np.divide(sum(padded[tap] for tap in windows.taps()), count), layout)
    if dy is None:
        return y
    share, dx = _to_planes(dy, layout) / count, np.zeros_like(padded)
    for tap in windows.taps():
        dx[tap] += share
    return y, _from_planes(windows.crop(dx), layout)


def pooled_for_grad(x: Array, *, kernel: Any, stride: Any, pad: Any, behaviour: int = 0) -> Array:
    """Return the `y` that `maxpool_grad` takes."""
    planes = _to_planes(x.astype(np.float32 if x.itemsize < 4 else x.dtype), "NC1HWC0")
    windows = _Windows(planes.shape, kernel, stride, _sides(pad), 1, False)
    padded = windows.pad(planes, -np.inf)
    peak = functools.reduce(np.maximum, (padded[tap] for tap in windows.taps()))
    return np.ascontiguousarray(_from_planes(peak, "NC1HWC0"), x.dtype)


def maxpool_grad(
    x: Array, y: Array, dy: Array, *, kernel: Any, stride: Any, pad: Any, behaviour: int = 0
) -> Array:
    windows = _Windows(x.shape[2:4], kernel, stride, _sides(pad), 1, False)
    real = windows.pad(np.ones(windows.size, bool), 0)
    dx = np.empty_like(x)
    # An image at a time stays in the cache.
    for images in zip(x, y, dy, dx, strict=True):
        planes, peak, head, out = (_to_planes(image, "NC1HWC0") for image in images)
        padded, unclaimed = windows.pad(planes, 0), np.ones(peak.shape, bool)
        total, peak, head = np.zeros_like(padded), peak.copy(), head.copy()
        for tap in windows.taps():
            wins = ((padded[tap] == peak) | np.isnan(padded[tap])) & real[tap] & unclaimed
            total[tap] += np.where(wins, head, 0)
            if behaviour == 0:
                unclaimed &= ~wins
        out[...] = windows.crop(total)
    return dx


def _sides(pad: Any) -> Any:
    return (pad[:2], pad[2:]) if isinstance(pad, list | tuple) and len(pad) == 4 else pad


def mean_ad(head: Array, *, input_shape: Any, axis: Any, keepdims: bool) -> Array:
    named = range(len(input_shape)) if axis is None else np.ravel(axis).astype(int)
    axes = [a % len(input_shape) for a in named]
    kept = [1 if i in axes else size for i, size in enumerate(input_shape)]
    count = math.prod(input_shape[a] for a in axes)
    return np.broadcast_to(head.reshape(kept) / count, input_shape)


def conv2d(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str = "NCHW",
) -> Array:
    planes, filters = _to_planes(x, layout), _to_planes(w, layout) if layout == "NHWC" else w
    windows = _Windows(planes.shape, filters.shape[2:], stride, padding, dilation, False)
    count, depth = filters.shape[:2]
    padded = windows.pad(planes.reshape(len(x), groups, depth, *windows.size), 0)
    by_tap = np.moveaxis(filters.reshape(groups, count // groups, depth, -1), -1, 0)
    y = np.zeros((len(x), groups, count // groups, math.prod(windows.counts)))
    for weights, tap in zip(by_tap, windows.taps(), strict=True):
        y += np.ascontiguousarray(weights) @ padded[tap].reshape(len(x), groups, depth, y.shape[-1])
    if bias is not None:
        y += bias.reshape(groups, -1, 1)
    channels = (count // x.shape[-1], x.shape[-1]) if layout == "NC1HWC0" else (count,)
    return _from_planes(y.reshape(len(x), *channels, *windows.counts), layout)


# By operator and step. Given a head as well, a pool's reference also returns its gradient.
REFERENCES: dict[tuple[str, str], Callable[..., Any]] = {
    **{
        (reference.__name__, step): reference
        for reference in (max_pool2d, max_pool2d_with_index, avg_pool2d)
        for step in ("forward", "train")
    },
    ("maxpool_grad", "forward"): maxpool_grad,
    ("mean_ad", "forward"): mean_ad,
    ("conv2d", "forward"): conv2d,
}
