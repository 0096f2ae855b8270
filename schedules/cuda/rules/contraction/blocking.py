"""The sizes of a product by warpgroups: those for which a model of a multiprocessor is quickest."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from opkiln.dsl.dtypes import FLOATS, itemsize
from opkiln.dsl.ir.expr import ZERO, Expr, variable
from opkiln.dsl.ir.numeric import Assume, volume
from opkiln.schedules.analysis.contractions import Contraction
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.contraction.tiles import as_matrix, guarded_factors, has_runs
from opkiln.schedules.cuda.rules.staging import warpgroups
from opkiln.schedules.cuda.rules.staging.tiles import Shape, is_deep, is_moved, vector_lengths
from opkiln.schedules.cuda.rules.threads import size_of
from opkiln.schedules.interface.gpu import MOST_SHARED_BYTES, WARPGROUP
from opkiln.schedules.interface.instructions import Instruction

GROUPS, COLUMNS, DEPTHS, STAGES = (1, 2, 4), (16, 32, 64, 128, 256), (32, 64, 128), (1, 2, 3, 4)
RUN = 4096  # terms, after which a long sum is added to its total

# Of an H100's multiprocessor.
_REGISTERS, _SHARED_BYTES = 65536, 227 << 10
_MULTIPLY_ADDS = 2048  # of halves, in a cycle
_LANES = 128
_L2_BYTES = 48  # in a cycle
# In cycles.
_LATENCY, _STEP, _BLOCK, _LAUNCH = 900, 150, 2000, 4000
_PIECES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


@dataclass(frozen=True)
class GroupConfig:
    swapped: bool  # the tile's rows, not its columns, lie along the output's memory
    groups: int  # of a block, each with 64 rows
    # These three are cut down to what registers and shared memory hold.
    columns: int
    depth: int
    stages: int


class Blocks(NamedTuple):
    cycles: float
    pieces: int  # of the reduction, each for other blocks
    config: GroupConfig


class Factor(NamedTuple):
    """An operand, and the way in which it reaches its tiles."""

    value: Expr
    layout: Shape  # but for its sizes
    vector: int  # elements of a thread's load
    is_moved: bool

    def shape(self, places: int, terms: int) -> Shape:
        return replace(self.layout, places=places, terms=terms)

    @property
    def instructions(self) -> float:
        """An estimate for one element."""
        return 14 / self.vector + 4 * (not self.is_moved) + 5 * self.layout.is_split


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
            return cls(found.instruction, left, right, has_runs(contraction, RUN))
        # wgmma reads bytes only along their terms.
        is_legal = left.layout.is_deep and right.layout.is_deep
        return cls(found.instruction, left, right, False) if is_legal else None

    @property
    def is_split(self) -> bool:
        return self.left.layout.is_split or self.right.layout.is_split

    def shapes(self, config: GroupConfig) -> tuple[Shape, Shape]:
        left = self.left.shape(config.groups * warpgroups.ROWS, config.depth)
        return left, self.right.shape(config.columns, config.depth)

    def shared_bytes(self, config: GroupConfig) -> int:
        return config.stages * sum(shape.bytes for shape in self.shapes(config))

    def registers(self, config: GroupConfig) -> int:
        """Estimate those of a thread."""
        total = config.columns // 2 * (2 if self.is_split or self.is_long else 1) + 44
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
        most = min(_REGISTERS // (config.groups * WARPGROUP), 256) // 2
        columns = min(config.columns, 2 * most // (2 if self.is_split or self.is_long else 1))
        config = replace(config, columns=columns)
        while self.shared_bytes(config) > MOST_SHARED_BYTES:
            if config.depth > DEPTHS[0]:
                config = replace(config, depth=config.depth // 2)
            else:
                config = replace(config, stages=config.stages - 1)
        return config


def _factor(contraction: Contraction, value: Expr, axes: tuple[Expr, ...]) -> Factor:
    terms = contraction.reduction.axes
    place, term = variable("place", size_of(axes)), variable("term", size_of(terms))
    matrix, deep = (
        as_matrix(contraction, value, axes, place, term),
        is_deep(value, terms[-1], axes[-1]),
    )
    along = term if deep else place
    # Where a thread reads single elements, those that it puts side by side are from other lines.
    lengths = [n for n in vector_lengths(matrix, along) if _divides(n, along)]
    vector, is_turned = max(lengths, default=1), not lengths and itemsize(value.dtype) > 1
    layout = Shape(0, 0, value.dtype, deep != is_turned, warpgroups.is_split(value), is_turned)
    return Factor(value, layout, vector, not is_turned and is_moved(layout, matrix, along, vector))


def _divides(count: int, axis: Expr) -> bool:
    return axis.extent % count is ZERO


def best(context: Context, contraction: Contraction, *, may_cut: bool = True) -> Blocks | None:
    """Return the quickest way to run `contraction` by warpgroups, if they can."""
    return min(_ways(context, contraction, may_cut), key=lambda way: way.cycles, default=None)


def _ways(context: Context, whole: Contraction, may_cut: bool) -> Iterator[Blocks]:
    for swapped, contraction in enumerate((whole, whole.transposed())):
        if (product := Product.of(context, contraction)) is None:
            continue
        parts = contraction.batch, contraction.rows, contraction.columns, contraction.reduction.axes
        sizes = Extents(*(max(volume(axes, Assume.SHARED), 1) for axes in parts))
        cuts = [n for n in _PIECES if n == 1 or (may_cut and sizes.terms >= 128 * n)]
        for fields in itertools.product(GROUPS, COLUMNS, DEPTHS, STAGES[1:]):
            config = GroupConfig(bool(swapped), *fields)
            if product.fitted(config) == config:
                for n in cuts:
                    yield Blocks(_cycles(context, product, config, sizes, n), n, config)


class Extents(NamedTuple):
    batch: int
    rows: int
    columns: int
    terms: int


def _cycles(
    context: Context, product: Product, config: GroupConfig, sizes: Extents, pieces: int
) -> float:
    factors, shapes = (product.left, product.right), product.shapes(config)
    rows, columns = shapes[0].places, shapes[1].places
    blocks = sizes.batch * pieces * -(-sizes.rows // rows) * -(-sizes.columns // columns)
    own = -(-blocks // context.gpu.multiprocessors)
    steps = -(-sizes.terms // (pieces * config.depth))
    count = (1, 3, 6)[sum(shape.is_split for shape in shapes)] * 16 / product.instruction.depth
    # With few columns, an instruction waits for shared memory.
    tensor = rows * max(columns, 32 + columns / 2) * config.depth * count / _MULTIPLY_ADDS
    pairs = list(zip(factors, shapes, strict=True))
    filling = sum(f.instructions * s.places for f, s in pairs) * config.depth / _LANES
    loading = sum(itemsize(s.dtype) * s.places for s in shapes) * config.depth / _L2_BYTES
    busy = max(tensor, filling, loading) + 0.2 * min(tensor, filling)
    is_moved = all(f.is_moved for f in factors)
    alone = max(busy, _LATENCY / (config.stages - 1 if is_moved else 1)) + _STEP
    writing = rows * columns * (0.12 if config.swapped else 0.08)
    waves = -(-own // product.residents(config))
    cycles = max(own * (steps * busy + writing), waves * (steps * alone + writing + _BLOCK))
    partials = 8 * pieces * sizes.batch * sizes.rows * sizes.columns
    merging = _LAUNCH + 20 * pieces + partials / (context.gpu.multiprocessors * _L2_BYTES / 2)
    return cycles + merging * (pieces > 1) + config.stages
