"""Pooling to a given size. Window o covers floor(o * in / out) to ceil((o + 1) * in / out)."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tvm import te, tirx

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.operators import arguments
from opkiln.dsl.operators.arguments import NUMERIC
from opkiln.dsl.operators.layouts import Layout, layout_of
from opkiln.dsl.operators.pooling import require_plane
from opkiln.dsl.operators.sizes import (
    Requirements,
    Shape,
    Size,
    as_float,
    ceil_div,
    is_known,
    is_static,
    shape_of,
)

OutputSize: TypeAlias = int | Sequence[int | None]


def adaptive_max_pool(
    rank: int, x: te.Tensor, output_size: OutputSize, *, layout: str = "NCHW"
) -> te.Tensor:
    """Return the maximum of each adaptive window. A size of None keeps the input's."""
    arguments.dtype_of("x", x, NUMERIC)
    pool = _AdaptivePool(x, layout_of(x, layout, rank), output_size)
    return pool.requirements.guard(pool.reduce(te.max, "adaptive_max_pool"))


def adaptive_avg_pool(
    rank: int, x: te.Tensor, output_size: OutputSize, *, layout: str = "NCHW"
) -> te.Tensor:
    """Return the mean of each adaptive window. A size of None keeps the input's."""
    dtype = arguments.dtype_of("x", x, FLOATS)
    pool = _AdaptivePool(x, layout_of(x, layout, rank), output_size)
    sums = pool.reduce(te.sum, "pool_sum")

    def average(*out: tirx.Expr) -> tirx.Expr:
        return sums(*out) / as_float(math.prod(length for _, length in pool.window(out)), dtype)

    return pool.requirements.guard(te.compute(sums.shape, average, name="adaptive_avg_pool"))


class _AdaptivePool:
    def __init__(self, x: te.Tensor, layout: Layout, output_size: OutputSize) -> None:
        self.x, self.layout, self.requirements = x, layout, Requirements()
        require_plane(x, layout, self.requirements)
        self.sizes = layout.spatial(shape_of(x))
        rank = layout.spatial_rank
        if isinstance(output_size, Sequence) and len(output_size) == rank:
            self.counts = tuple(
                size if count is None else arguments.positive("output_size", count)
                for size, count in zip(self.sizes, output_size, strict=True)
            )
        else:
            self.counts = arguments.per_axis("output_size", output_size, rank)

    def window(self, out: Shape) -> list[tuple[Size, Size]]:
        """Return the start and length of an output's window along each spatial axis."""
        return list(map(_extent, self.layout.spatial(out), self.sizes, self.counts))

    def reduce(self, reducer: Callable[..., tirx.Expr], name: str) -> te.Tensor:
        def body(*out: tirx.Expr) -> tirx.Expr:
            window = self.window(out)
            taps = [te.reduce_axis((0, length), f"k{i}") for i, (_, length) in enumerate(window)]
            cells = [start + tap.var for (start, _), tap in zip(window, taps, strict=True)]
            return reducer(self.x(*self.layout.with_spatial(out, cells)), axis=taps)

        return te.compute(self.layout.with_spatial(shape_of(self.x), self.counts), body, name=name)


def _extent(position: tirx.Expr, size: Size, count: Size) -> tuple[Size, Size]:
    if count is size:
        return position, 1
    if is_known(count, 1):
        return 0, size
    if is_static(size, count) and size % count == 0:
        return position * (size // count), size // count
    start = position * size // count
    return start, ceil_div((position + 1) * size, count) - start
