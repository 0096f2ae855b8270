"""A tile in shared memory, and the copy that fills it. `targets/cuda/tiles.h` has the layouts."""

from dataclasses import dataclass

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import TRUE, ZERO, Expr, Tensor, find, variable
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.dsl.ir.values import const, select
from opkiln.schedules.analysis.strides import stride
from opkiln.schedules.cuda.kernels import (
    Do,
    Kernel,
    Loop,
    Statement,
    When,
    address,
    invoke,
    storage_type,
)
from opkiln.schedules.cuda.rules.staging.pipeline import Fill
from opkiln.schedules.cuda.rules.threads import power_of_two, serial
from opkiln.schedules.interface.gpu import BANKS_BYTES, VECTOR_BYTES
from opkiln.schedules.lowering.memory import fetch, with_fetches, write

_WORD_BYTES = 4  # the least that an asynchronous copy moves
_SECTOR_ELEMENTS = 8
_MOST_UNROLLED = 16  # runs of one thread
_MOST_HELD_BYTES = 128  # of one thread, for each tile
PIECES = 3  # of bfloat16, whose sum is a float32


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
    is_split: bool = False  # it holds each float32 as pieces
    is_turned: bool = False  # its source lies across its lines

    @property
    def stored(self) -> str:
        return "bfloat16" if self.is_split else self.dtype

    @property
    def lines(self) -> int:
        return self.places if self.is_deep else self.terms

    @property
    def length(self) -> int:
        return self.terms if self.is_deep else self.places

    @property
    def width(self) -> int:
        """The length of a line in a swizzled tile, which is padded to suit the pattern."""
        size = itemsize(self.stored)
        # Lines that are not deep are read in other groups, which need more banks to spread over.
        least = 32 if self.is_deep else {1: 64, 2: 32, 4: BANKS_BYTES}[size]
        if self.length * size <= BANKS_BYTES:
            return power_of_two(self.length * size, least, BANKS_BYTES) // size
        return self.length + -self.length % (BANKS_BYTES // size)

    @property
    def bytes(self) -> int:
        return self.lines * self.width * itemsize(self.stored) * PIECES**self.is_split

    @property
    def layout(self) -> str:
        sizes = f"{self.lines}, {self.width}, {self.is_deep:d}"
        plain = f"opkiln_swizzled<{storage_type(self.stored)}, {sizes}>"
        return f"opkiln_pieces<{plain}>" if self.is_split else plain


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
        tensor = kernel.new_shared(
            "tile", slots * shape.bytes // itemsize(shape.stored), shape.stored
        )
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

    def fill(
        self,
        kernel: Kernel,
        value: Expr,
        place: Expr,
        term: Expr,
        step: Expr,
        *,
        loads_early: bool = False,
    ) -> Fill:
        """Copy `value`, of fetches at the variables `place` and `term`, into the slot of `step`.

        What is only moved goes by asynchronous copies, which the caller must wait for. If it
        `loads_early`, anything else waits in registers for a turn, as far as there is room.
        """
        shape = self.shape
        across, along = (place, term) if shape.is_deep else (term, place)
        count = self._run_length(value, along)
        turn, is_used, line, element = self._cells(kernel.thread, count)
        points = [{across: line, along: element + i} for i in range(count)]
        where = f"{self.layout}, {count}", self.start(step), line, element

        turns, plain = turn.extent.data, _as_copy(value)

        def each(*body: Statement, unrolled: bool = turns <= _MOST_UNROLLED) -> list[Statement]:
            return [Loop(turn, [When(is_used, body)], unrolled)]

        if plain and is_moved(shape, value, along, count):
            offset, is_real = substitute_all(plain.args, points[0])
            origin = address(plain.data, select(is_real, offset, 0))
            return Fill(each(Do([invoke(f"opkiln_copy<{where[0]}>", *where[1:], origin, is_real)])))
        if loads_early and plain:  # a selection would wait for the load
            value = plain
        loads_early &= turns * count * max(itemsize(value.dtype), 2) <= _MOST_HELD_BYTES
        first, size = (turn * count, turns * count) if loads_early else (ZERO, count)
        held = kernel.new_private("staged", size, value.dtype)
        values = (substitute_all([value], point)[0] for point in points)
        loading = serial([write(held, first + i, e) for i, e in enumerate(values)])
        function = f"opkiln_put{'_pieces' * shape.is_split}<{where[0]}>"
        putting = Do([invoke(function, *where[1:], address(held, first))])
        if loads_early:
            return Fill(each(putting, unrolled=True), each(loading, unrolled=True))
        return Fill(each(loading, putting))

    def _run_length(self, value: Expr, along: Expr) -> int:
        """Return how many neighbouring elements of a line a thread takes at a time."""
        if self.shape.is_turned:
            return VECTOR_BYTES // itemsize(self.shape.stored)
        counts = [n for n in vector_lengths(value, along) if self.pitch % n == 0]
        return max(counts, default=2 if self.shape.is_split else 1)

    def _cells(self, thread: Expr, count: int) -> tuple[Expr, Expr, Expr, Expr]:
        """Return an axis over a thread's runs of `count`, whether each exists, and its place."""
        lines, length = self.shape.lines, self.shape.length
        runs = (length if self.shape.is_turned else self.width) // count
        turn = variable("turn", index.ceildiv(lines * runs, thread.extent))
        cell = turn * thread.extent + thread
        if self.shape.is_turned:
            line, element = cell % lines, cell // lines * count
        elif self.pitch == 1:  # a warp takes a sector from each of four lines, and so all banks
            rest = cell // _SECTOR_ELEMENTS
            line, element = rest % lines, rest // lines * _SECTOR_ELEMENTS + cell % _SECTOR_ELEMENTS
        else:
            line, element = cell // runs, cell % runs * count
        is_used = logic.all_of([logic.below(cell, lines * runs), logic.below(element, length)])
        return turn, is_used, line, element


def vector_lengths(value: Expr, axis: Expr) -> list[int]:
    """Return the numbers of steps of `axis` over which each fetch in `value` reads one vector."""
    fetches, size = [e for e in find(Op.FETCH, value) if e.uses(axis)], itemsize(value.dtype)
    counts = [n // size for n in (VECTOR_BYTES, 8, _WORD_BYTES) if n > size]
    return [n for n in counts if all(_reach(e, axis, n) for e in fetches)]


def is_moved(shape: Shape, value: Expr, axis: Expr, count: int) -> bool:
    """Return whether runs of `count` along `axis` can go into a tile by asynchronous copies."""
    plain = _as_copy(value)
    if not plain or shape.is_split or count * itemsize(value.dtype) < _WORD_BYTES:
        return False
    return _reach(plain, axis, count) == count


def _as_copy(value: Expr) -> Expr | None:
    """Return a fetch, if `value` is that where its guard holds, and else 0."""
    if value.op is Op.FETCH:
        return value
    if value.op is Op.SELECT:
        test, a, b = value.args
        for holds, kept, other in ((test, a, b), (logic.negate(test), b, a)):
            if other is const(0, value.dtype) and (inner := _as_copy(kept)):
                return fetch(inner.data, inner.args[0], logic.all_of([holds, inner.args[1]]))
    return None


def _reach(e: Expr, axis: Expr, count: int) -> int:
    """Return the length of the aligned vector that a fetch reads over `count` steps, or else 0."""
    run = variable("run", index.ceildiv(axis.extent, count))
    lanes = [substitute_all(e.args, {axis: run * count + i}) for i in range(count)]
    (first, guard), offsets = lanes[0], list(dict.fromkeys(offset for offset, _ in lanes))
    is_vector = first % len(offsets) is ZERO and offsets == [first + i for i in range(len(offsets))]
    return len(offsets) if is_vector and all(own is guard for _, own in lanes) else 0


def zero_outside(value: Expr, is_real: Expr) -> Expr:
    return value if is_real is TRUE else select(is_real, value, const(0, value.dtype))
