"""Cutting some axes into boxes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, integer, variable
from opkiln.dsl.ir.numeric import typical


@dataclass(frozen=True)
class Cut:
    """An axis as `outer * size + inner`. A part that would have one value is ZERO."""

    axis: Expr
    outer: Expr
    inner: Expr
    size: Expr  # of a whole box; the last may be shorter

    @classmethod
    def of(cls, axis: Expr, size: int | None) -> "Cut":
        """None leaves the axis whole."""
        name, extent = axis.data.name, axis.extent
        if size is None or (extent.op == "const" and size >= extent.data):
            return cls(axis, ZERO, ZERO if extent is ONE else variable(name, extent), extent)
        outer = variable(f"{name}_tile", index.ceildiv(extent, size))
        inner = ZERO if size == 1 else variable(name, index.minimum(size, extent - outer * size))
        return cls(axis, outer, inner, integer(size))

    @property
    def origin(self) -> Expr:
        return self.outer * self.size

    @property
    def position(self) -> Expr:
        return self.origin + self.inner

    @property
    def length(self) -> Expr:
        """Of the box at `outer`."""
        return ONE if self.inner is ZERO else self.inner.extent


def outer_axes(cuts: Sequence[Cut]) -> list[Expr]:
    return [cut.outer for cut in cuts if cut.outer is not ZERO]


def inner_axes(cuts: Sequence[Cut]) -> list[Expr]:
    return [cut.inner for cut in cuts if cut.inner is not ZERO]


def positions(cuts: Sequence[Cut]) -> dict[Expr, Expr]:
    return {cut.axis: cut.position for cut in cuts}


def box_sizes(
    axes: Sequence[Expr], points: int, multiples: Sequence[int] | None = None, dimension: int = 128
) -> list[int | None]:
    """Sizes for a box of about `points`: inner axes whole, one cut evenly, the rest one at a time.

    A cut is a multiple of the axis's entry in `multiples`. `dimension` stands for a run-time size.
    """
    sizes: list[int | None] = []
    left = float(points)
    for place, axis in reversed(list(enumerate(axes))):
        extent, multiple = (
            max(typical(axis.extent, dimension), 1),
            multiples[place] if multiples else 1,
        )
        is_known = axis.extent.op == "const"
        if extent <= left and (is_known or place):
            sizes.append(None)
        elif is_known:
            sizes.append(_even_size(extent, max(left, 1), multiple))
        else:
            sizes.append(max(int(left) // multiple, 1) * multiple)
        left = left / extent if extent <= left else 1
    return sizes[::-1]


def _even_size(extent: int, wanted: float, multiple: int) -> int:
    """Near `wanted`, dividing `extent` if something near does, else leaving a long last box."""
    low, high = math.ceil(wanted * 0.6 / multiple), int(wanted * 1.3 / multiple)
    divisors = [
        n * multiple for n in range(low, min(high, low + 4096) + 1) if extent % (n * multiple) == 0
    ]
    if divisors:
        return min(divisors, key=lambda size: abs(size - wanted))
    return math.ceil(extent / math.ceil(extent / wanted) / multiple) * multiple


def cut_box(axes: Sequence[Expr], points: int, dimension: int = 128) -> list[Cut]:
    sizes = box_sizes(axes, points, dimension=dimension)
    return [Cut.of(axis, size) for axis, size in zip(axes, sizes, strict=True)]
