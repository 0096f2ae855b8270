"""The sizes of a product by warpgroups: those for which a model of a multiprocessor is quickest."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir.numeric import Assume, volume
from opkiln.schedules.analysis.contractions import Contraction
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.contraction.group_tiles import (
    COLUMNS,
    DEPTHS,
    GROUPS,
    STAGES,
    Factor,
    GroupConfig,
    Product,
)

# What an H100's multiprocessor does in a cycle. All but the first two figures are rough estimates.
_MULTIPLY_ADDS, _LANES, _L2_BYTES = 2048, 128, 48
_LATENCY, _STEP, _BLOCK, _LAUNCH = 900, 150, 2000, 4000  # cycles
_PIECES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_LEAST_PIECE = 128  # terms


class Blocks(NamedTuple):
    cycles: float
    pieces: int  # of the reduction, each for other blocks
    config: GroupConfig


class _Block(NamedTuple):
    """The cycles of one block."""

    busy: float  # in a step, for which it keeps other blocks waiting
    alone: float  # in a step, if it has a multiprocessor to itself
    writing: float


def best(context: Context, whole: Contraction, *, may_cut: bool = True) -> Blocks | None:
    """Return the quickest way to run a contraction by warpgroups, if they can."""
    ways = (way for swapped in (False, True) for way in _ways(context, whole, swapped, may_cut))
    return min(ways, key=lambda way: way.cycles, default=None)


def _ways(context: Context, whole: Contraction, swapped: bool, may_cut: bool) -> Iterator[Blocks]:
    own, multiprocessors = whole.transposed() if swapped else whole, context.gpu.multiprocessors
    if (product := Product.of(context, own)) is None:
        return
    batch, rows, columns, terms = (
        max(volume(axes, Assume.SHARED), 1)
        for axes in (own.batch, own.rows, own.columns, own.reduction.axes)
    )
    cuts = [n for n in _PIECES if n == 1 or (may_cut and terms >= n * _LEAST_PIECE)]
    # Each piece's totals are written and read again.
    partials = 8 * batch * rows * columns / (multiprocessors * _L2_BYTES / 2)
    for sizes in itertools.product(GROUPS, COLUMNS, DEPTHS, STAGES[1:]):
        if product.fitted(config := GroupConfig(swapped, *sizes)) != config:
            continue
        block, residents = _block(product, config), product.residents(config)
        tiles = batch * -(-rows // product.shapes(config)[0].places) * -(-columns // config.columns)
        for pieces in cuts:
            blocks = -(-tiles * pieces // multiprocessors)
            steps = -(-terms // (pieces * config.depth))
            shared = blocks * (steps * block.busy + block.writing)
            in_turn = -(-blocks // residents) * (steps * block.alone + block.writing + _BLOCK)
            merging = _LAUNCH + pieces * (20 + partials) if pieces > 1 else 0
            yield Blocks(max(shared, in_turn) + merging, pieces, config)


def _block(product: Product, config: GroupConfig) -> _Block:
    factors, shapes = (product.left, product.right), product.shapes(config)
    rows, columns = (shape.places for shape in shapes)
    count = (1, 3, 6)[sum(shape.is_split for shape in shapes)] * 16 / product.instruction.depth
    # With few columns, an instruction waits for shared memory.
    tensor = rows * max(columns, 32 + columns / 2) * count / _MULTIPLY_ADDS
    filling = (_instructions(factors[0]) * rows + _instructions(factors[1]) * columns) / _LANES
    loading = sum(itemsize(shape.dtype) * shape.places for shape in shapes) / _L2_BYTES
    busy = config.depth * (max(tensor, filling, loading) + 0.2 * min(tensor, filling))
    ahead = config.stages - 1 if all(factor.is_moved for factor in factors) else 1
    writing = rows * columns * (0.12 if config.swapped else 0.08)
    return _Block(busy, max(busy, _LATENCY / ahead) + _STEP, writing)


def _instructions(factor: Factor) -> float:
    """Estimate those that bring one element into its tile."""
    return 14 / factor.vector + 4 * (not factor.is_moved) + 5 * factor.layout.is_split
