"""A contraction as a sum, over channels, of short windows that slide by one element.

The parts of a long window, and the phases of a stride, become more channels. The phases of a
dilation become more rows. A filter's gradient is a window as long as the image, with few outputs.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import INDEX, ONE, ZERO, Expr, constant_of, symbol, variable, walk
from opkiln.dsl.ir.numeric import typical, volume
from opkiln.dsl.ir.rewrite import substitute, substitute_all
from opkiln.dsl.ir.values import select
from opkiln.schedules.analysis.contractions import Contraction
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import by_stride, principal_offset
from opkiln.schedules.cpu.rules.winograd.transforms import PATCH, outputs_of

_MOST_SLIDES = 2  # a third would multiply the error again
_LENGTHS = (2, 3, 4, 5)  # of the windows that have transforms
_WORTH_SLIDING = 0.85  # of the direct multiplications; a rough margin
_SHORT = 4  # channels that are too few for a vector; a rough estimate


@dataclass(frozen=True)
class Slide:
    """One direction in which a window slides."""

    row: Expr  # of the output
    tap: Expr  # of the filters
    cell: Expr  # of the image: the sum of the two
    patch: Expr

    @property
    def taps(self) -> int:
        return self.tap.extent.data

    @property
    def outputs(self) -> int:
        """Return the number of outputs of one patch in this direction."""
        return outputs_of(self.taps)


@dataclass(frozen=True)
class Convolution:
    store: Store  # of `total`
    total: Expr
    image: Expr
    filters: Expr
    batch: tuple[Expr, ...]
    rows: tuple[Expr, ...]  # those along which nothing slides
    slides: tuple[Slide, ...]
    columns: tuple[Expr, ...]
    channels: tuple[Expr, ...]

    @property
    def patch_axes(self) -> list[Expr]:
        return [*self.rows, *(slide.patch for slide in self.slides)]

    @property
    def points(self) -> int:
        """Return the number of points in a transformed patch."""
        return PATCH ** len(self.slides)

    @property
    def name(self) -> str:
        outputs, taps = zip(*((str(s.outputs), str(s.taps)) for s in self.slides), strict=True)
        return f"F({'x'.join(outputs)}, {'x'.join(taps)})"


def match(contraction: Contraction) -> Convolution | None:
    factors, depth = contraction.factors(), contraction.reduction.axes
    if factors is None or factors[0].dtype != "float32" or any(k.extent.free for k in depth):
        return None
    if not contraction.reduction.reducer.reorderable:
        return None
    total = symbol("total", "float32")
    store, rows, columns = contraction.finished([total]), contraction.rows, contraction.columns
    found = Convolution(store, total, *factors, contraction.batch, rows, (), columns, depth)
    for row, tap in itertools.product(contraction.rows[::-1], depth):
        if len(found.slides) < _MOST_SLIDES and row in found.rows and tap in found.channels:
            found = _sliding(found, row, tap) or found
    ordered = by_stride(found.channels, principal_offset(found.image))
    channels = sorted(ordered, key=lambda k: volume([k]) >= _SHORT)  # vectors run along the last
    return replace(found, channels=tuple(channels)) if found.slides and channels else None


def _sliding(found: Convolution, row: Expr, tap: Expr) -> Convolution | None:
    """Add a slide, if the image depends only on `stride * row + dilation * tap`."""
    stride, dilation = _steps(found.image, row, tap)
    flip = {tap: tap.extent - 1 - tap} if stride * dilation < 0 else {}
    image, filters = substitute_all([found.image, found.filters], flip)
    stride, dilation = abs(stride), abs(dilation)
    if (
        min(stride, dilation) != 1
        or substitute(image, {row: row + dilation, tap: tap - stride}) is not image
    ):
        return None
    count, span = index.ceildiv(row.extent, dilation), index.ceildiv(tap.extent, stride)

    def products(length: int) -> int:
        patches = math.ceil(typical(count) / outputs_of(length))
        return math.ceil(typical(span) / length) * stride * patches * dilation * PATCH

    length = min(_LENGTHS, key=lambda n: (products(n), n < typical(span)))
    if products(length) >= _WORTH_SLIDING * volume([row, tap]):
        return None
    name, patches = row.data.name, index.ceildiv(count, outputs_of(length))
    slide = Slide(
        variable(name, count),
        variable(tap.data.name, length),
        variable(name, patches * outputs_of(length) + length - 1),
        variable(f"{name}_patch", patches),
    )
    row_phase = _axis(f"{name}_phase", dilation)
    tap_phase = _axis(f"{tap.data.name}_phase", stride)
    part = _axis(f"{tap.data.name}_part", index.ceildiv(span, length))
    first_tap = part * length * stride + tap_phase
    own_row, own_tap = slide.row * dilation + row_phase, slide.tap * stride + first_tap
    moved = {row: slide.cell * dilation + row_phase, tap: first_tap}
    # What a patch holds beyond the image would reach its real outputs through rounding.
    beyond = (moved[row] - row.extent + 1) * stride + (first_tap - tap.extent + 1) * dilation
    return replace(
        found,
        store=found.store.at({row: own_row}).only_where(logic.below(own_row, row.extent)),
        image=select(logic.below(beyond, 1), substitute(image, moved), 0),
        filters=select(logic.below(own_tap, tap.extent), substitute(filters, {tap: own_tap}), 0),
        rows=_in_place_of(found.rows, row, [row_phase]),
        slides=(slide, *found.slides),
        channels=_in_place_of(found.channels, tap, [part, tap_phase]),
    )


def _steps(image: Expr, row: Expr, tap: Expr) -> tuple[int, int]:
    """Return the steps of `row` and `tap` in an index that uses both, in lowest terms."""
    for position in (e for e in walk(image) if e.dtype == INDEX):
        a, b = (constant_of(index.coefficient(position, axis) or axis) for axis in (row, tap))
        if a and b:
            return a // math.gcd(a, b), b // math.gcd(a, b)
    return 0, 0


def _axis(name: str, extent: Expr | int) -> Expr:
    return ZERO if index.integer(extent) is ONE else variable(name, extent)


def _in_place_of(axes: Sequence[Expr], old: Expr, new: Sequence[Expr]) -> tuple[Expr, ...]:
    return tuple(a for axis in axes for a in (new if axis is old else [axis]) if a is not ZERO)
