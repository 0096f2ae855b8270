"""Resizing, one axis at a time, and sampling on a grid."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln.dsl.dtypes import FLOATS, numpy_dtype
from opkiln.dsl.notation import call, sizes
from opkiln.dsl.notation.resampling import resized
from opkiln.dsl.notation.sizes import axes_of, require
from opkiln.dsl.notation.table import refuse
from opkiln.dsl.operators.sizes import Size, is_known, is_static, shape_of
from opkiln.tools.models.onnx import values
from opkiln.tools.models.onnx.table import Fixed, Tensor, define
from opkiln.tools.models.onnx.values import along

_LONGEST_AXIS = 2**20  # of one whose positions are tabulated
_ROUNDING: dict[str, Any] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda v: np.ceil(v - 0.5),
    "round_prefer_ceil": lambda v: np.floor(v + 0.5),
}


@dataclass(frozen=True)
class _Method:
    """The attributes of a `Resize` that concern one axis."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0
    extrapolation_value: float = 0.0

    def along(self, x: Any, axis: int, count: Size, scale: Any, region: Any) -> Any:
        """Resize one axis. `scale` is None if it is `count` over the axis's size."""
        size, how = shape_of(x)[axis], self.coordinate_transformation_mode
        is_cropped = how == "tf_crop_and_resize" and region != (0, 1)
        if scale is None and not is_cropped and how != "tf_half_pixel_for_nn":
            if sizes.is_same(size, count):
                return x
            whole = sizes.quotient(count, size)
            is_whole = is_static(whole) and sizes.is_same(whole * size, count)
            is_centred = how.endswith("half_pixel") and not is_known(count, 1)
            is_repeat = (how, self.nearest_mode) == ("asymmetric", "floor") or (
                is_centred and self.nearest_mode.startswith("round")
            )
            if self.mode == "nearest" and is_whole and is_repeat:
                return x.repeat_interleave(whole, axis)
            is_plain = self.mode == "linear" and not self.antialias and values.dtype(x) in FLOATS
            if is_plain and (is_centred or how == "align_corners"):
                if how == "pytorch_half_pixel":
                    require(count >= 2, "a resized axis must have at least 2 elements")
                return resized(x, axis, count, None, "linear", not is_centred)
        size, count = sizes.fixed(size), sizes.fixed(count)
        require(max(size, count) <= _LONGEST_AXIS, f"an axis may have {_LONGEST_AXIS:,} elements")
        return self._by_table(x, axis, size, count, scale or count / size, region)

    def _by_table(self, x: Any, axis: int, size: int, count: int, scale: float, region: Any) -> Any:
        places = self._places(size, count, scale, *region)
        if self.mode == "nearest":
            cells = _ROUNDING[self.nearest_mode](places).clip(0, size - 1)
            y = x.index_select(axis, cells.astype("int32"))
        else:
            if values.dtype(x) not in FLOATS:
                refuse(f"interpolating {values.dtype(x)}", "cast it to a float first")
            cells, weights = self._taps(places, size, min(scale, 1) if self.antialias else 1)
            taps = call("Tensor.__getitem__", x, (*[slice(None)] * axis, cells.astype("int32")))
            shape = (*weights.shape, *[1] * (x.ndim - 1 - axis))
            y = taps.mul(weights.astype(numpy_dtype(values.dtype(x))).reshape(shape)).sum(axis + 1)
        if self.coordinate_transformation_mode != "tf_crop_and_resize":
            return y
        is_outside = along((places < 0) | (places > size - 1), axis, x.ndim)
        return y.masked_fill(is_outside, self.extrapolation_value)

    def _places(self, size: int, count: int, scale: float, start: float, end: float) -> Any:
        """Return where in the input each element of the output lies."""
        i, length, last = np.arange(count, dtype=float), scale * size, size - 1
        centred = (i + 0.5) / scale - 0.5
        places = {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + size / 2 * (1 - count / length),
            "pytorch_half_pixel": centred if count > 1 else 0 * i,
            "tf_half_pixel_for_nn": centred + 0.5,
            "asymmetric": i / scale,
            "align_corners": i * last / max(count - 1, 1),
            "tf_crop_and_resize": start * last
            + (end - start) * last * (i + 0.5 * (count == 1)) / (count - 1 or 1),
        }
        if self.coordinate_transformation_mode not in places:
            refuse(repr(self.coordinate_transformation_mode), f"use one of {', '.join(places)}")
        return places[self.coordinate_transformation_mode]

    def _taps(self, places: Any, size: int, stretch: float) -> tuple[Any, Any]:
        """Return the cells that each place reads, and their weights."""
        reach, a = math.ceil((2 if self.mode == "cubic" else 1) / stretch), self.cubic_coeff_a
        cells = np.floor(places)[:, None] + np.arange(1 - reach, reach + 1)
        d = np.abs(cells - places[:, None]) * stretch
        weights = (1 - d).clip(0)
        if self.mode == "cubic":
            near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
            weights = np.where(d <= 1, near, np.where(d < 2, far, 0))
        if self.exclude_outside:
            weights *= (cells >= 0) & (cells < size)
        totals = weights.sum(1, keepdims=True)
        return cells.clip(0, size - 1), weights / np.where(totals == 0, 1, totals)


@define("Resize")
def resize(
    x: Tensor,
    roi: Fixed = None,
    scales: Fixed = None,
    counts: Fixed = None,
    *,
    axes: Any = None,
    keep_aspect_ratio_policy: str = "stretch",
    opset: int,
    **attributes: Any,
) -> Any:
    method, axes = _Method(**attributes), range(x.ndim) if axes is None else axes_of(axes, x.ndim)
    if opset < 11 or method.mode not in ("nearest", "linear", "cubic"):
        refuse(
            f"the mode {method.mode!r} of opset {opset}", "use nearest, linear or cubic, from 11"
        )
    require(bool(scales) != bool(counts), "one of scales and sizes must be given")
    old = [shape_of(x)[axis] for axis in axes]
    if counts and keep_aspect_ratio_policy != "stretch":
        ratios = [sizes.fixed(new) / sizes.fixed(n) for new, n in zip(counts, old, strict=True)]
        scales = [(min if keep_aspect_ratio_policy == "not_larger" else max)(ratios)] * len(old)
        counts = [int(scales[0] * n + 0.5) for n in old]
    elif not counts:
        pairs = zip(old, scales, strict=True)
        counts = [
            n * int(s) if s == int(s) else int(np.float32(s) * sizes.fixed(n)) for n, s in pairs
        ]
    for k, axis in reversed(list(enumerate(axes))):
        scale = scales[k] if scales and scales[k] != int(scales[k]) else None
        region = (roi[k], roi[len(axes) + k]) if roi else (0, 1)
        x = method.along(x, axis, sizes.simplest(counts[k]), scale, region)
    return x


@define("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Any:
    mode = "bilinear" if mode == "linear" else mode
    return call("F.grid_sample", x, grid, mode, padding_mode, bool(align_corners))


@define("AffineGrid")
def affine_grid(theta: Tensor, size: Fixed, *, align_corners: int = 0) -> Any:
    return call("F.affine_grid", theta, size, bool(align_corners))
