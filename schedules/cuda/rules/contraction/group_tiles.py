"""A product by warpgroups: how each operand reaches its tiles, and the room that those take."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from opkiln.dsl.dtypes import FLOATS, itemsize
from opkiln.dsl.ir.expr import ZERO, Expr, variable
from opkiln.schedules.analysis.contractions import Contraction
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.contraction.tiles import (
    TENSOR_RUN,
    as_matrix,
    guarded_factors,
    has_runs,
)
from opkiln.schedules.cuda.rules.staging import warpgroups
from opkiln.schedules.cuda.rules.staging.tiles import Shape, is_deep, is_moved, vector_lengths
from opkiln.schedules.cuda.rules.threads import size_of
from opkiln.schedules.interface.gpu import MOST_SHARED_BYTES, WARPGROUP
from opkiln.schedules.interface.instructions import Instruction

GROUPS, COLUMNS, DEPTHS, STAGES = (1, 2, 4), (16, 32, 64, 128, 256), (32, 64, 128), (1, 2, 3, 4)
_REGISTERS, _SHARED_BYTES = 65536, 227 << 10  # of an H100's multiprocessor


@dataclass(frozen=True)
class GroupConfig:
    swapped: bool  # the tile's rows, not its columns, lie along the output's memory
    groups: int  # of a block, each with 64 rows
    # These three are cut down to what registers and shared memory hold.
    columns: int
    depth: int
    stages: int


class Factor(NamedTuple):
    """An operand, and the way in which it reaches its tiles."""

    value: Expr
    layout: Shape  # but for its sizes
    vector: int  # elements of a thread's load
    is_moved: bool

    def shape(self, places: int, terms: int) -> Shape:
        return replace(self.layout, places=places, terms=terms)


class Product(NamedTuple):
    instruction: Instruction
    left: Factor
    right: Factor
    is_long: bool  # it is added in runs

    @classmethod
    def of(cls, context: Context, contraction: Contraction) -> "Product | None":
        if contraction.any_factors() is None or not contraction.reduction.reducer.reorderable:
            return None
        if (found := warpgroups.operands_for(context, *guarded_factors(contraction))) is None:
            return None
        left = _factor(contraction, found.left, contraction.rows)
        right = _factor(contraction, found.right, contraction.columns)
        if found.instruction.total in FLOATS:
            return cls(found.instruction, left, right, has_runs(contraction, TENSOR_RUN))
        # wgmma reads bytes only along their terms.
        is_legal = left.layout.is_deep and right.layout.is_deep
        return cls(found.instruction, left, right, False) if is_legal else None

    @property
    def is_split(self) -> bool:
        return self.left.layout.is_split or self.right.layout.is_split

    @property
    def sets_of_totals(self) -> int:
        """Two, if each run of terms is summed apart."""
        return 2 if self.is_split or self.is_long else 1

    def shapes(self, config: GroupConfig) -> tuple[Shape, Shape]:
        left = self.left.shape(config.groups * warpgroups.ROWS, config.depth)
        return left, self.right.shape(config.columns, config.depth)

    def shared_bytes(self, config: GroupConfig) -> int:
        return config.stages * sum(shape.bytes for shape in self.shapes(config))

    def registers(self, config: GroupConfig) -> int:
        """Estimate those of a thread."""
        total = config.columns // 2 * self.sets_of_totals + 44
        for factor, shape in zip((self.left, self.right), self.shapes(config), strict=True):
            own = shape.places * shape.terms // (config.groups * WARPGROUP)
            total += own // 4 if factor.is_moved else min(own, 32) * 3 // 2
        return total

    def residents(self, config: GroupConfig) -> int:
        """Return how many blocks a multiprocessor can hold."""
        by_registers = _REGISTERS // (config.groups * WARPGROUP * self.registers(config))
        return max(min(by_registers, _SHARED_BYTES // (self.shared_bytes(config) + 1024)), 1)

    def fitted(self, config: GroupConfig) -> GroupConfig:
        """Return `config`, with its sizes cut down to what there is room for."""
        # A set takes a register for every two columns, and the totals may take half of them all.
        registers = min(_REGISTERS // (config.groups * WARPGROUP), 256)
        config = replace(config, columns=min(config.columns, registers // self.sets_of_totals))
        while self.shared_bytes(config) > MOST_SHARED_BYTES:
            if config.depth > DEPTHS[0]:
                config = replace(config, depth=config.depth // 2)
            else:
                config = replace(config, stages=config.stages - 1)
        return config


def _factor(contraction: Contraction, value: Expr, axes: tuple[Expr, ...]) -> Factor:
    terms = contraction.reduction.axes
    place, term = variable("place", size_of(axes)), variable("term", size_of(terms))
    matrix = as_matrix(contraction, value, axes, place, term)
    deep = is_deep(value, terms[-1], axes[-1])
    along = term if deep else place
    lengths = [n for n in vector_lengths(matrix, along) if along.extent % n is ZERO]
    # Where a thread reads single elements, those that it puts side by side are from other lines.
    vector, is_turned = max(lengths, default=1), not lengths and itemsize(value.dtype) > 1
    layout = Shape(0, 0, value.dtype, deep != is_turned, warpgroups.is_split(value), is_turned)
    return Factor(value, layout, vector, not is_turned and is_moved(layout, matrix, along, vector))
