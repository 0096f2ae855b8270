"""Reading an image between its pixels."""

import functools
import itertools
import math
import operator
from typing import Any

from tvm import te, tirx

from opkiln.dsl import marks
from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.ir.values import working_dtype
from opkiln.dsl.notation import sizes
from opkiln.dsl.notation.operands import literal
from opkiln.dsl.notation.sizes import listed, replaced, require, require_shape
from opkiln.dsl.notation.stages import choose, dtype_of, require_floating, stage, view
from opkiln.dsl.notation.table import call, define, refuse
from opkiln.dsl.operators.sizes import Size, is_static, shape_of, wide

_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}
_CUBIC = -0.75  # PyTorch's slope at a distance of 1


@define("F.interpolate")
def interpolate(
    x: te.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> te.Tensor:
    if antialias:
        refuse("antialias", "use mode='area', or blur first")
    if mode not in ("nearest", "nearest-exact", "area", *_RANKS):
        raise ArgumentError(f"mode is {mode!r}; use nearest, area or {', '.join(_RANKS)}")
    rank, plane = x.ndim - 2, shape_of(x)[2:]
    require(rank >= 1 and _RANKS.get(mode, rank) == rank, f"{mode} cannot take rank {x.ndim}")
    require((size is None) != (scale_factor is None), "give one of size and scale_factor")
    require(align_corners is None or mode in _RANKS, f"{mode} takes no align_corners")
    given = listed(scale_factor if size is None else size)
    require(len(given) in (1, rank), f"give one size or factor, or {rank}")
    counts = given = given * (rank // len(given))
    if size is None:
        counts = tuple(
            n * int(f) if f == int(f) else math.floor(sizes.fixed(n) * f)
            for n, f in zip(plane, given, strict=True)
        )
    if mode == "area":
        return call(f"F.adaptive_avg_pool{rank}d", x, counts)
    factors = given if size is None and not recompute_scale_factor else [None] * rank
    for axis, (count, factor) in reversed(list(enumerate(zip(counts, factors, strict=True), 2))):
        x = resized(x, axis, sizes.simplest(count), factor, mode, bool(align_corners))
    return x


def resized(x: Any, axis: int, count: Size, factor: Any, mode: str, corners: bool) -> te.Tensor:
    """Resample one axis. Positions are rounded as PyTorch rounds them."""
    size, shape = shape_of(x)[axis], replaced(shape_of(x), axis, count)
    require(wide(size) * wide(count) >= 1, "the input and the output must not be empty")
    whole = sizes.quotient(count, size)
    is_whole = is_static(whole) and sizes.is_same(whole * size, count) and factor in (None, whole)
    if mode not in _RANKS and is_whole:
        return x.repeat_interleave(whole, axis)
    if sizes.is_same(size, count) and mode != "bicubic":
        return x
    real = "float64" if dtype_of(x) == "float64" and mode in _RANKS else "float32"
    if corners:
        ratio = literal(wide(size - 1), real) / literal(te.max(wide(count - 1), 1), real)
    else:
        ratio = literal(1 / factor, real) if factor else _rounded_ratio(size, count, real)

    def clamped(cell: Any) -> Any:
        return te.max(te.min(cell, wide(size - 1)), 0)

    def nearest(*i: Any) -> Any:
        source = (literal(i[axis], real) + (0.5 if mode == "nearest-exact" else 0.0)) * ratio
        return replaced(i, axis, clamped(literal(tirx.floor(source), "int64")))

    def blended(*i: Any) -> Any:
        place = literal(i[axis], real)
        source = place * ratio if corners else (place + 0.5) * ratio - 0.5
        source = source if mode == "bicubic" else te.max(source, literal(0, real))
        cell, t = literal(tirx.floor(source), "int64"), source - tirx.floor(source)
        if is_whole and not corners:  # in whole numbers, which the gradient can invert
            twice = 2 * i[axis] + 1 - whole
            twice = twice if mode == "bicubic" else te.max(twice, 0)
            cell, t = twice // (2 * whole), literal(twice % (2 * whole), real) / (2 * whole)
        weights = _cubic(t) if mode == "bicubic" else {0: 1 - t, 1: t}
        terms = [x(*replaced(i, axis, clamped(cell + k))) * w for k, w in weights.items()]
        return literal(functools.reduce(operator.add, terms), require_floating(x))

    if mode not in _RANKS:
        return view("nearest", x, shape, nearest).clone()
    return stage(mode, shape, blended, marks.IN_RANGE, marks.EXACT)


def _rounded_ratio(a: Size, b: Size, dtype: str) -> Any:
    return tirx.Div(tirx.Cast(dtype, wide(a)), tirx.Cast(dtype, wide(b)))


def _cubic(t: Any) -> dict[int, Any]:
    def near(d: Any) -> Any:
        return ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1

    def far(d: Any) -> Any:
        return ((_CUBIC * d - 5 * _CUBIC) * d + 8 * _CUBIC) * d - 4 * _CUBIC

    return {-1: far(t + 1), 0: near(t), 1: near(1 - t), 2: far(2 - t)}


@define("F.grid_sample")
def grid_sample(
    x: te.Tensor,
    grid: te.Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> te.Tensor:
    if mode not in ("bilinear", "nearest") or padding_mode not in ("zeros", "border"):
        refuse(f"{mode} with {padding_mode}", "use bilinear or nearest, with zeros or border")
    (batch, channels, *plane), dtype = shape_of(x), require_floating(x)
    points, working = shape_of(grid)[1 : x.ndim - 1], working_dtype(dtype)
    require_shape("grid", shape_of(grid), (batch, *points, len(plane)))

    def choices(coordinate: Any, size: Size) -> list[tuple[Any, Any]]:
        """Return the cells that a coordinate reads along one axis, with their weights."""
        last, unit = literal(wide(size - 1), working), literal(coordinate, working) + 1
        place = unit * 0.5 * last if align_corners else (unit * (last + 1) - 1) * 0.5
        if padding_mode == "border":
            place = choose(place <= 0, 0, choose(place >= last, last, place))
        low = tirx.round(place) if mode == "nearest" else tirx.floor(place)
        cell = literal(low, "int32")
        return (
            [(cell, 1)]
            if mode == "nearest"
            else [(cell, 1 - (place - low)), (cell + 1, place - low)]
        )

    def element(n: Any, c: Any, *i: Any) -> Any:
        axes = [choices(grid(n, *i, len(plane) - 1 - a), size) for a, size in enumerate(plane)]
        terms = []
        for corner in itertools.product(*axes):
            cells, weights = zip(*corner, strict=True)
            inside = [te.all(k >= 0, k < size) for k, size in zip(cells, plane, strict=True)]
            value = literal(x(n, c, *cells), working)
            value = te.if_then_else(te.all(*inside), value, literal(0, working))
            terms.append(value * math.prod(weights))
        return literal(functools.reduce(operator.add, terms), dtype)

    return stage("grid_sample", (batch, channels, *points), element, marks.IN_RANGE, marks.EXACT)


@define("F.affine_grid")
def affine_grid(theta: te.Tensor, size: Any, align_corners: bool | None = None) -> te.Tensor:
    (batch, _, *plane), dtype = listed(size), require_floating(theta)
    rank, working = len(plane), working_dtype(dtype)
    require_shape("theta", shape_of(theta), (batch, rank, rank + 1))

    def coordinate(i: Any, extent: Size) -> Any:
        steps = te.max(wide(extent) - 1, 1) if align_corners else wide(extent)
        return literal(2 * i + 1 - wide(extent), working) / literal(steps, working)

    def element(n: Any, *i: Any) -> Any:
        point = [*map(coordinate, i[-2::-1], plane[::-1]), 1]
        terms = (literal(theta(n, i[-1], k), working) * c for k, c in enumerate(point))
        return literal(functools.reduce(operator.add, terms), dtype)

    return stage("affine_grid", (batch, *plane, rank), element, marks.IN_RANGE, marks.EXACT)
