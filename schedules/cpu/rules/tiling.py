"""Cutting some axes into boxes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opkiln.dsl.ir import index
from opkiln.dsl.ir.bounds import least
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, integer, variable
from opkiln.dsl.ir.numeric import Assume, typical
from opkiln.dsl.ir.ops import Op

_MANY = 16  # the extent of a long axis; like the weights below, a rough estimate


@dataclass(frozen=True)
class Cut:
    """An axis as `outer * size + inner`. A part that would have one value is ZERO."""

    axis: Expr
    outer: Expr
    inner: Expr
    size: Expr  # of a whole box; the last may be shorter

    @classmethod
    def of(cls, axis: Expr, size: Expr | int | None) -> "Cut":
        """Cut `axis` into boxes of `size`. None leaves it whole."""
        name, extent = axis.data.name, axis.extent
        if size is None or least(size - extent) >= 0:
            return cls(axis, ZERO, ZERO if extent is ONE else variable(name, extent), extent)
        size = integer(size)
        outer = variable(f"{name}_tile", index.ceildiv(extent, size))
        inner = ZERO if size is ONE else variable(name, index.minimum(size, extent - outer * size))
        return cls(axis, outer, inner, size)

    def scaled(self, axis: Expr, scale: int) -> "Cut":
        """Return the same boxes on an axis that has `scale` steps for each of this one's."""
        if scale == 1:
            return self
        inner = variable(axis.data.name, self.length * scale)
        return Cut(axis, self.outer, inner, self.size * scale)

    @property
    def origin(self) -> Expr:
        return self.outer * self.size

    @property
    def span(self) -> Expr:
        """Return the distance from the box at `outer` to the next."""
        return self.size

    @property
    def position(self) -> Expr:
        return self.origin + self.inner

    @property
    def length(self) -> Expr:
        """Return the length of the box at `outer`."""
        return ONE if self.inner is ZERO else self.inner.extent

    @property
    def longest(self) -> Expr:
        """Return a bound on all boxes' lengths, which also holds `size` where that is a formula."""
        return index.minimum(*(index.upper_bound(e) or e for e in (self.length, self.size)))

    @property
    def most_boxes(self) -> Expr:
        """Return a bound on the number of boxes, which stays tight where `size` is a formula."""
        return index.ceildiv(index.upper_bound(self.axis.extent) or self.axis.extent, self.size)


class _UnevenCut(Cut):
    """A given number of boxes, whose lengths differ by at most one. `size` is a bound on them."""

    @property
    def origin(self) -> Expr:
        return _start(self.axis, self.outer, 0)

    @property
    def span(self) -> Expr:
        return index.minimum(self.size, _start(self.axis, self.outer, 1) - self.origin)


def _start(axis: Expr, outer: Expr, later: int) -> Expr:
    return (outer + later) * axis.extent // index.maximum(outer.extent, 1)


def shared_evenly(cuts: Sequence[Cut], others: Expr, threads: int) -> list[Cut]:
    """Cut a run-time axis into a few more boxes, so that no thread waits for another's last.

    Each box is `others` tasks.
    """
    place = next((i for i, c in enumerate(cuts) if ZERO not in (c.outer, c.inner)), None)
    if place is None or threads == 1 or cuts[place].outer.extent.op is Op.CONST:
        return list(cuts)
    cut, rest = cuts[place], [*cuts[:place], *cuts[place + 1 :]]
    others *= index.product(axis.extent for axis in outer_axes(rest))
    step = index.ceildiv(integer(threads), index.maximum(others, 1))
    count = index.minimum(index.round_up(cut.outer.extent, step), cut.axis.extent)
    outer = variable(cut.outer.data.name, count)
    uneven = _UnevenCut(cut.axis, outer, cut.inner, cut.size)
    length = index.minimum(uneven.span, cut.axis.extent - uneven.origin)
    uneven = replace(uneven, inner=variable(cut.inner.data.name, length))
    return [*cuts[:place], uneven, *cuts[place + 1 :]]


def outer_axes(cuts: Sequence[Cut]) -> list[Expr]:
    return [cut.outer for cut in cuts if cut.outer is not ZERO]


def inner_axes(cuts: Sequence[Cut]) -> list[Expr]:
    return [cut.inner for cut in cuts if cut.inner is not ZERO]


def used_by(e: Expr, cuts: Sequence[Cut]) -> list[Cut]:
    return [cut for cut in cuts if index.depends_on(e, {cut.axis.data})]


def positions(cuts: Sequence[Cut]) -> dict[Expr, Expr]:
    return {cut.axis: cut.position for cut in cuts}


def points(cuts: Sequence[Cut]) -> Expr:
    """Return the number of points in the box at the cuts' outer positions."""
    return index.product(cut.length for cut in cuts)


def capacity(cuts: Sequence[Cut]) -> Expr:
    """Return the number of points in the largest box."""
    return index.product(index.upper_bound(cut.size) or cut.size for cut in cuts)


def _radices(cuts: Sequence[Cut]) -> list[Expr]:
    return [axis.extent for axis in inner_axes(cuts)]


def flat_position(cuts: Sequence[Cut]) -> Expr:
    """Return the row-major position of the inner axes in their box."""
    return index.row_major(inner_axes(cuts), _radices(cuts))


def unravelled(cuts: Sequence[Cut], position: Expr) -> dict[Expr, Expr]:
    """Return the inner axes at a flat position."""
    return dict(zip(inner_axes(cuts), index.unravel(position, _radices(cuts)), strict=True))


def box_sizes(
    axes: Sequence[Expr],
    points: int,
    multiples: Sequence[int] | None = None,
    dimension: Assume = Assume.TYPICAL,
) -> list[int | None]:
    """Size a box of about `points`: inner axes whole, one cut evenly, the rest one at a time.

    A cut is a multiple of the axis's entry in `multiples`. `dimension` stands for a run-time size.
    """
    sizes: list[int | None] = []
    left = float(points)
    for place, axis in reversed(list(enumerate(axes))):
        extent = max(typical(axis.extent, dimension), 1)
        multiple = multiples[place] if multiples else 1
        is_known = axis.extent.op is Op.CONST
        if extent <= left and (is_known or place):
            sizes.append(None)
        elif is_known:
            sizes.append(_even_size(extent, max(left, 1), multiple))
        else:
            sizes.append(max(int(left) // multiple, 1) * multiple)
        left = left / extent if extent <= left else 1
    return sizes[::-1]


def _even_size(extent: int, wanted: float, multiple: int) -> int:
    """Return a size near `wanted` that divides `extent`, or else leaves a long last box."""
    low, high = math.ceil(wanted * 0.6 / multiple), int(wanted * 1.3 / multiple)
    divisors = [
        n * multiple for n in range(low, min(high, low + 4096) + 1) if extent % (n * multiple) == 0
    ]
    if divisors:
        return min(divisors, key=lambda size: abs(size - wanted))
    return math.ceil(extent / math.ceil(extent / wanted) / multiple) * multiple


def cut_box(axes: Sequence[Expr], points: int, dimension: Assume = Assume.TYPICAL) -> list[Cut]:
    sizes = box_sizes(axes, points, dimension=dimension)
    return [Cut.of(axis, size) for axis, size in zip(axes, sizes, strict=True)]


def fitted_box(axes: Sequence[Expr], points: int, among: Sequence[Expr] | None = None) -> list[Cut]:
    """Cut as `cut_box` does, but follow the run-time dimensions: all, or those of `among`."""
    sizes = box_sizes(axes, points)
    fitted = fitted_sizes(axes, sizes, integer(points), [1] * len(axes))
    return [
        Cut.of(axis, own if among is None or axis in among else size)
        for axis, size, own in zip(axes, sizes, fitted, strict=True)
    ]


def evened(cut: Cut, multiple: int) -> Cut:
    """Return `cut` with no short last box, if only its axis's extent is known at run time."""
    extent = cut.axis.extent
    if extent.op is Op.CONST or extent.free or cut.size.op is not Op.CONST or cut.inner is ZERO:
        return cut
    size = index.round_up(index.ceildiv(extent, index.maximum(cut.most_boxes, 1)), multiple)
    return Cut.of(cut.axis, index.minimum(index.maximum(size, 1), cut.size))


def bounded_box(axes: Sequence[Expr], points: int) -> list[Cut]:
    """Cut as `fitted_box` does, for a sum that must stay short whatever the run-time sizes."""
    sizes: list[Expr | int | None] = [*box_sizes(axes, points)]
    for place, axis in enumerate(axes):
        longest = index.upper_bound(axis.extent)
        if sizes[place] is None and longest is not None and longest.op is not Op.CONST:
            sizes[place] = index.maximum(index.ceildiv(longest, index.ceildiv(longest, points)), 1)
    fitted = fitted_sizes(axes, sizes, integer(points), [1] * len(axes))
    return [Cut.of(axis, size) for axis, size in zip(axes, fitted, strict=True)]


def fitted_sizes(
    axes: Sequence[Expr], sizes: Sequence[Expr | int | None], points: Expr, multiples: Sequence[int]
) -> list[Expr | int | None]:
    """Replace the estimated `sizes` with formulas, where the run-time dimensions matter.

    So a box takes many small planes, or a few rows of a large one. Beyond the first long fixed
    axis that is cut, the guess stands, as each formula costs a loop.
    """
    fitted: list[Expr | int | None] = list(sizes)
    for place in reversed(range(len(axes))):
        extent, multiple = axes[place].extent, multiples[place]
        extent = index.upper_bound(extent) or integer(typical(extent))
        if sizes[place] is not None and points.op is not Op.CONST and extent is not ONE:
            units = index.ceildiv(extent, multiple)
            count = index.ceildiv(units, index.maximum(points // multiple, 1))
            fitted[place] = index.maximum(index.ceildiv(units, count), 1) * multiple
        if sizes[place] is not None and extent.op is Op.CONST and extent.data >= _MANY:
            break
        points = points // extent
    return fitted


class Box(NamedTuple):
    points: int
    number: int  # that cover the axes
    fewest: int  # the same, if the run-time dimensions are 1


def box_of(axes: Sequence[Expr], wanted: int) -> Box:
    def measure(dimension: Assume) -> tuple[int, int]:
        extents = [max(typical(axis.extent, dimension), 1) for axis in axes]
        sizes = box_sizes(axes, wanted, dimension=dimension)
        box = [min(size or n, n) for size, n in zip(sizes, extents, strict=True)]
        counts = [math.ceil(n / size) for n, size in zip(extents, box, strict=True)]
        return math.prod(box), math.prod(counts)

    return Box(*measure(Assume.TYPICAL), measure(Assume.SINGLE)[1])


def distinct_boxes(axes: Sequence[Expr], options: Sequence[int]) -> dict[int, Box]:
    """Return `box_of` for each of `options` that gives a box of its own."""
    boxes = {box_of(axes, wanted): wanted for wanted in options}
    return {wanted: box for box, wanted in boxes.items()}


def rounds(boxes: Sequence[Box], batch: int, threads: int) -> float:
    """Estimate the tasks of the busiest thread, allowing for small run-time dimensions."""
    usual = max(batch * math.prod(box.number for box in boxes), 1)
    fewest = max(batch * math.prod(box.fewest for box in boxes), 1)
    busiest = (math.ceil(usual / threads), math.ceil(fewest / threads) * usual / fewest)
    return 0.75 * busiest[0] + 0.25 * busiest[1] + 0.1
