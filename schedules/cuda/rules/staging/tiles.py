"""A tile in shared memory, and the copy that fills it. `targets/cuda/tiles.h` has the layouts."""

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import TRUE, ZERO, Expr, Tensor, find, integer, variable
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.dsl.ir.values import const, select
from opkiln.schedules.analysis.strides import stride
from opkiln.schedules.cuda.kernels import Do, Kernel, Statement, When, address, invoke, storage_type
from opkiln.schedules.cuda.rules.threads import distributed, power_of_two, serial
from opkiln.schedules.interface.gpu import BANKS_BYTES, VECTOR_BYTES
from opkiln.schedules.lowering.memory import with_fetches, write

_WORD_BYTES = 4  # the least that an asynchronous copy moves
_SECTOR_ELEMENTS = 8


def is_deep(value: Expr, term: Expr, place: Expr) -> bool:
    """Return whether `value` has a smaller stride along the axis `term` than along `place`."""
    offsets = [e.args[0] for e in find(Op.FETCH, *with_fetches([value]))]
    steps = [
        min((s for offset in offsets if (s := stride(offset, axis))), default=float("inf"))
        for axis in (term, place)
    ]
    return steps[0] < steps[1]


@dataclass(frozen=True)
class Shape:
    """So many places, which are a product's rows or its columns, by so many terms."""

    places: int
    terms: int
    dtype: str
    is_deep: bool  # its lines run along the terms

    @property
    def lines(self) -> int:
        return self.places if self.is_deep else self.terms

    @property
    def length(self) -> int:
        return self.terms if self.is_deep else self.places

    @property
    def width(self) -> int:
        """The length of a line in a swizzled tile, which is padded to suit the pattern."""
        size = itemsize(self.dtype)
        # Lines that are not deep are read in other groups, which need more banks to spread over.
        least = 32 if self.is_deep else {1: 64, 2: 32, 4: BANKS_BYTES}[size]
        if self.length * size <= BANKS_BYTES:
            return power_of_two(self.length * size, least, BANKS_BYTES) // size
        return self.length + -self.length % (BANKS_BYTES // size)

    @property
    def bytes(self) -> int:
        return self.lines * self.width * itemsize(self.dtype)

    @property
    def layout(self) -> str:
        return f"opkiln_swizzled<{storage_type(self.dtype)}, {self.width}, {self.is_deep:d}>"


@dataclass(frozen=True)
class Tile:
    """A tile for each of `slots` steps that are in flight."""

    tensor: Tensor
    shape: Shape
    slots: int
    layout: str  # a C++ type, which finds an element of a line
    width: int  # of a line, as far as threads are dealt out along it
    pitch: int  # from one line to the next. It is 1 if the tile is transposed

    @classmethod
    def swizzled(cls, kernel: Kernel, shape: Shape, slots: int) -> "Tile":
        tensor = kernel.new_shared("tile", slots * shape.lines * shape.width, shape.dtype)
        return cls(tensor, shape, slots, shape.layout, shape.width, shape.width)

    @classmethod
    def by_terms(cls, kernel: Kernel, shape: Shape, slots: int, pitch: int) -> "Tile":
        """Return a tile in which each term's places lie together, `pitch` from the next one's."""
        tensor = kernel.new_shared("tile", slots * shape.terms * pitch, shape.dtype)
        strides = f"1, {pitch}" if shape.is_deep else f"{pitch}, 1"
        layout = f"opkiln_strided<{storage_type(shape.dtype)}, {strides}>"
        return cls(tensor, shape, slots, layout, shape.length, 1 if shape.is_deep else pitch)

    def offset(self, step: Expr) -> Expr:
        return step % self.slots * (self.tensor.shape[0] // self.slots)

    def start(self, step: Expr = ZERO) -> Expr:
        return address(self.tensor, self.offset(step))

    def fill(self, kernel: Kernel, value: Expr, place: Expr, term: Expr, step: Expr) -> Statement:
        """Copy `value`, of fetches at the variables `place` and `term`, into the slot of `step`.

        What is only moved goes by asynchronous copies, which the caller must wait for.
        """
        shape, size = self.shape, itemsize(value.dtype)
        across, along = (place, term) if shape.is_deep else (term, place)
        plain = _as_copy(value)
        fetches = [e for e in find(Op.FETCH, value) if e.uses(along)]
        counts = [n // size for n in (VECTOR_BYTES, 8, _WORD_BYTES) if n > size]
        counts = [n for n in counts if self.pitch % n == 0]
        count = next((n for n in counts if _are_vectors(fetches, along, n)), 1)
        cell, line, element = self._cells(count)
        points = [{across: line, along: element + i} for i in range(count)]
        where = f"{self.layout}, {count}", self.start(step), line, element
        is_used = logic.below(element, shape.length)
        if plain and count * size >= _WORD_BYTES:
            source, condition = plain
            lanes = [substitute_all([source.args[0], condition], point) for point in points]
            offset, is_real = lanes[0]
            if (fetches or count == 1) and all(own is is_real for _, own in lanes):
                origin = address(source.data, select(is_real, offset, 0))
                copy = invoke(f"opkiln_copy<{where[0]}>", *where[1:], origin, is_real)
                return distributed(cell, kernel.thread, [When(is_used, [Do([copy])])])
        held = kernel.new_private("staged", count, value.dtype)
        writes = [write(held, i, *substitute_all([value], at)) for i, at in enumerate(points)]
        put = invoke(f"opkiln_put<{where[0]}>", *where[1:], address(held, 0))
        return distributed(cell, kernel.thread, [When(is_used, [serial(writes), Do([put])])])

    def _cells(self, count: int) -> tuple[Expr, Expr, Expr]:
        """Return an axis over the tile's runs of `count` elements, and each one's place."""
        lines, length = self.shape.lines, self.shape.length
        if self.pitch == 1:  # a warp takes a sector from each of four lines, and so all banks
            cell = variable("cell", lines * length)
            counts = map(integer, (length // _SECTOR_ELEMENTS, lines, _SECTOR_ELEMENTS))
            sector, line, element = index.unravel(cell, list(counts))
            return cell, line, sector * _SECTOR_ELEMENTS + element
        runs = self.width // count
        cell = variable("cell", lines * runs)
        return cell, cell // runs, cell % runs * count


def _as_copy(value: Expr) -> tuple[Expr, Expr] | None:
    """Return a fetch and a condition, if `value` is that fetch where it holds and else 0."""
    if value.op is Op.FETCH:
        return value, value.args[1]
    if value.op is Op.SELECT:
        test, a, b = value.args
        for holds, kept, other in ((test, a, b), (logic.negate(test), b, a)):
            if other is const(0, value.dtype) and (inner := _as_copy(kept)):
                return inner[0], logic.all_of([holds, inner[1]])
    return None


def _are_vectors(fetches: Sequence[Expr], axis: Expr, count: int) -> bool:
    """Return whether each fetch reads an aligned vector over `count` steps of `axis`."""
    run = variable("run", index.ceildiv(axis.extent, count))
    for e in fetches:
        lanes = [substitute_all(e.args, {axis: run * count + i}) for i in range(count)]
        first, guard = lanes[0]
        if first % count is not ZERO or any(
            offset is not first + i or own is not guard for i, (offset, own) in enumerate(lanes)
        ):
            return False
    return True


def zero_outside(value: Expr, is_real: Expr) -> Expr:
    return value if is_real is TRUE else select(is_real, value, const(0, value.dtype))
