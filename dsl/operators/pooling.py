"""Max and average pooling over sliding windows, for any number of spatial axes."""

import math
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.operators import arguments
from opkiln.dsl.operators.arguments import NUMERIC, Ints
from opkiln.dsl.operators.layouts import Layout, layout_of
from opkiln.dsl.operators.selection import selector
from opkiln.dsl.operators.sizes import (
    Requirements,
    Shape,
    as_float,
    row_major,
    shape_of,
    show,
    wide,
)
from opkiln.dsl.operators.windows import Padding, Window, require_real_cells, slide

_INT32_INDICES = 2**31 - 1


def max_pool(
    rank: int,
    x: te.Tensor,
    kernel: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str = "NCHW",
) -> te.Tensor:
    """Return the maximum of each window. NaN wins, and padding never does."""
    arguments.dtype_of("x", x, NUMERIC)
    pool = Pool.over(x, rank, kernel, stride, padding, dilation, ceil_mode, layout)

    def maximum(*out: tirx.Expr) -> tirx.Expr:
        taps, cell, real = pool.window(out)
        return te.max(x(*cell), axis=taps, where=real)

    return pool.requirements.guard(te.compute(pool.shape, maximum, name="max_pool"))


def max_pool_with_index(
    rank: int,
    x: te.Tensor,
    kernel: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    index: str = "plane",
    tie: str = "first",
    global_pooling: bool = False,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str = "NCHW",
) -> tuple[te.Tensor, te.Tensor]:
    """Return each window's maximum, and its int32 index in the input's plane or in the window.

    `global_pooling` makes the whole plane one window, whatever the other arguments say.
    """
    arguments.dtype_of("x", x, NUMERIC)
    in_plane = arguments.choice("index", index, ("plane", "window")) == "plane"
    select = selector(first=arguments.choice("tie", tie, ("first", "last")) == "first")
    if arguments.flag("global_pooling", global_pooling):
        pool = Pool.whole(x, rank, layout)
    else:
        pool = Pool.over(x, rank, kernel, stride, padding, dilation, ceil_mode, layout)
    extents = [window.size if in_plane else window.kernel for window in pool.windows]
    pool.requirements.add(
        math.prod(extents) <= _INT32_INDICES,
        f"the {index} of x has shape {show(extents)}; "
        f"int32 indices allow at most {_INT32_INDICES} cells",
    )

    def maximum(*out: tirx.Expr) -> Any:
        taps, cell, real = pool.window(out)
        offset = row_major([tap.var for tap in taps], [window.kernel for window in pool.windows])
        return select((x(*cell), offset.astype("int32")), axis=taps, where=real)

    def in_the_plane(*out: tirx.Expr) -> tirx.Expr:
        """Compute the index from the winning tap, which is cheaper than reducing it along."""
        rest, cells = winners(*out), []
        for axis, window in enumerate(pool.windows):
            later = math.prod(other.kernel for other in pool.windows[axis + 1 :])
            first = wide(window.cell(pool.layout.spatial(out)[axis], 0)).astype("int32")
            cells.append(first + te.truncdiv(rest, later) * window.dilation)
            rest = te.truncmod(rest, later)
        return row_major(cells, [tirx.Cast("int32", wide(size)) for size in extents])

    values, winners = te.compute(pool.shape, maximum, name="max_pool")
    is_same = global_pooling or not in_plane
    indices = winners if is_same else te.compute(pool.shape, in_the_plane, name="plane_index")
    return pool.requirements.guard(values), pool.requirements.guard(indices)


def avg_pool(
    rank: int,
    x: te.Tensor,
    kernel: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    layout: str = "NCHW",
) -> te.Tensor:
    """Return the mean of each window. What `ceil_mode` adds beyond the padding is never counted."""
    dtype = arguments.dtype_of("x", x, FLOATS)
    include_padding = arguments.flag("count_include_pad", count_include_pad)
    pool = Pool.over(x, rank, kernel, stride, padding, dilation, ceil_mode, layout)
    sums = pool.sums(x)

    def average(*out: tirx.Expr) -> tirx.Expr:
        count = math.prod(
            window.taps(position, include_padding=include_padding)
            for window, position in zip(pool.windows, pool.layout.spatial(out), strict=True)
        )
        return sums(*out) / as_float(count, dtype)

    return pool.requirements.guard(te.compute(pool.shape, average, name="avg_pool"))


@dataclass(frozen=True, eq=False)
class Pool:
    """The windows of a pool over an input of one shape."""

    input_shape: Shape
    layout: Layout
    windows: list[Window]
    requirements: Requirements

    @classmethod
    def over(
        cls,
        x: te.Tensor,
        rank: int,
        kernel: Ints,
        stride: Ints | None,
        padding: Padding,
        dilation: Ints,
        ceil_mode: bool,
        layout: str,
    ) -> "Pool":
        axes, requirements = layout_of(x, layout, rank), Requirements()
        windows = slide(
            axes.spatial(shape_of(x)),
            arguments.per_axis("kernel", kernel, rank),
            arguments.per_axis("stride", kernel if stride is None else stride, rank),
            arguments.per_axis("dilation", dilation, rank),
            padding,
            requirements,
            ceil_mode=arguments.flag("ceil_mode", ceil_mode),
        )
        require_real_cells(windows, padding, requirements)
        return cls(shape_of(x), axes, windows, requirements)

    @classmethod
    def whole(cls, x: te.Tensor, rank: int, layout: str) -> "Pool":
        axes, requirements = layout_of(x, layout, rank), Requirements()
        require_plane(x, axes, requirements)
        windows = [Window(size, size, 1, 1, 0, 0, 1) for size in axes.spatial(shape_of(x))]
        return cls(shape_of(x), axes, windows, requirements)

    @property
    def shape(self) -> Shape:
        return self.layout.with_spatial(self.input_shape, [w.count for w in self.windows])

    def window(self, out: Shape) -> tuple[list[tirx.IterVar], Shape, tirx.Expr | None]:
        """Return axes over an output's taps, the input's index, and whether it is no padding."""
        taps = [te.reduce_axis((0, w.kernel), f"k{i}") for i, w in enumerate(self.windows)]
        cells, conditions = [], []
        for window, position, tap in zip(self.windows, self.layout.spatial(out), taps, strict=True):
            cells.append(window.cell(position, tap.var))
            conditions += window.inside(cells[-1])
        real = tirx.all(*conditions) if conditions else None
        return taps, self.layout.with_spatial(out, cells), real

    def sums(self, x: te.Tensor) -> te.Tensor:
        def total(*out: tirx.Expr) -> tirx.Expr:
            taps, cell, real = self.window(out)
            return te.sum(x(*cell), axis=taps, where=real)

        return te.compute(self.shape, total, name="pool_sum")


def require_plane(x: te.Tensor, layout: Layout, requirements: Requirements) -> None:
    for size in layout.spatial(shape_of(x)):
        requirements.add(
            size >= 1, f"x has shape {show(shape_of(x))}; every spatial size must be at least 1"
        )
