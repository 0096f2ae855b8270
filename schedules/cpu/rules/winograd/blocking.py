"""The blocks of Winograd's algorithm, chosen by a model of its cycles."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.ir.numeric import Assume, volume
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.analysis.costs import size_in_bytes
from opkiln.schedules.analysis.strides import principal_offset, stride
from opkiln.schedules.cpu.rules import tiling
from opkiln.schedules.cpu.rules.context import Context
from opkiln.schedules.cpu.rules.contraction import registers
from opkiln.schedules.cpu.rules.contraction.registers import RegisterTile
from opkiln.schedules.cpu.rules.winograd.filters import are_transformed_in_tasks
from opkiln.schedules.cpu.rules.winograd.matching import Convolution
from opkiln.schedules.cpu.rules.winograd.transforms import outputs_of

# The block sizes that are tried. The model's figures, here and in formulas, are rough estimates.
PATCH_BLOCKS = (8, 12, 16, 24, 32, 48, 64, 96)
COLUMN_BLOCKS = (32, 64, 128, 256)
DEPTH_BLOCKS = (128, 256, 512)
_TRANSFORM_CYCLES = 2  # for a vector, at one point and in one direction
_FILTER_SHARE = 0.7  # of those cycles, for a filter: it has fewer cells
_COPY_CYCLES, _GATHER_CYCLES = 0.55, 1.5  # for an element
_STREAM_CYCLES = 0.12  # for an element from beyond the second cache
_SPILL_CYCLES = 0.5  # for an element that goes out to memory and back
_LATE_CHANNELS = 256  # filters, from which a layer is taken to be late in its network
_MOST_WORKSPACE = 2  # times the operands and the result
_MOST_HELD = 5  # times the second cache; beyond that the transforms wait for memory


@dataclass(frozen=True)
class WinogradConfig:
    tile_rows: int
    tile_vectors: int
    patches: int  # in a task
    columns: int  # multiplied at a time
    depth: int  # channels transformed at a time
    # Among tasks, each of which then transforms the same patches. Blocks of channels imply it.
    divides_columns: bool


def best(
    context: Context, convolution: Convolution, threads: int, depths: Sequence[int]
) -> tuple[float, WinogradConfig]:
    """Return the blocks with the fewest estimated cycles on each of `threads`."""
    lanes, cache, points = context.lanes("float32"), context.machine.l2_bytes, convolution.points
    batch, outputs = volume(convolution.batch), math.prod(s.outputs for s in convolution.slides)
    transform = _TRANSFORM_CYCLES * len(convolution.slides) * points
    # The transform back has less to add up the fewer its outputs.
    back = transform * outputs / math.prod(outputs_of(3) for _ in convolution.slides)
    copying, preparing = _copy_cycles(convolution), _filter_cycles(context, convolution, transform)
    ends = (*convolution.image.reads, *convolution.filters.reads, *convolution.store.tensors)
    room = _MOST_WORKSPACE * max(sum(map(size_in_bytes, ends)), 1)
    candidates, options = registers.fitting_tiles(context.machine, lanes), []
    share = _least_share(convolution)
    # For an element of the filters: to bring its points, or to bring its taps and transform them.
    bringing = _STREAM_CYCLES * points
    if are_transformed_in_tasks(context, convolution):
        taps = math.prod(slide.taps for slide in convolution.slides)
        bringing = _STREAM_CYCLES * taps + _FILTER_SHARE * transform / lanes
    for (patches, box), (columns, column_box), (depth, (k, steps, _)) in itertools.product(
        tiling.distinct_boxes(convolution.patch_axes, PATCH_BLOCKS).items(),
        tiling.distinct_boxes(convolution.columns, COLUMN_BLOCKS).items(),
        tiling.distinct_boxes(convolution.channels, depths).items(),
    ):
        m, (n, blocks, _) = box.points, column_box
        box = box._replace(fewest=math.ceil(box.number * share))
        tile = min(candidates, key=lambda t: _product_cycles(t, convolution, m, n, k))
        cycles = _product_cycles(tile, convolution, m, n, k)
        held = 4 * m * (points + outputs) * (k + n)
        padded = held * lanes * (math.ceil(k / lanes) + math.ceil(n / lanes)) / (k + n)
        spilled = max(1 - cache / held, 0) * held / 8
        entering = steps * m * (math.ceil(k / lanes) * transform + k * copying)
        products = steps * (points * cycles + bringing * k * n + spilled)
        leaving = m * (math.ceil(n / lanes) * back + n * outputs * _COPY_CYCLES)
        for divides in (False, True) if steps == 1 else (True,):
            task = entering + (1 if divides else blocks) * (products + leaving)
            task *= 1.3 if held > _MOST_HELD * cache else 1
            rounds = tiling.rounds([box, column_box] if divides else [box], batch, threads)
            task *= max(threads * padded / room, 1) ** 0.5
            config = WinogradConfig(tile.rows, tile.vectors, patches, columns, depth, divides)
            options.append((task * rounds + preparing / threads, config))
    return min(options, key=lambda option: option[0])


def _least_share(convolution: Convolution) -> float:
    """Return how few of the typical patches there may well be.

    A run-time batch is often 1. A run-time image is small only in a late layer of a network.
    """
    is_late = volume(convolution.columns) >= _LATE_CHANNELS
    plane = volume(
        [s.patch for s in convolution.slides], Assume.SMALL if is_late else Assume.TYPICAL
    )
    least = volume(convolution.rows, Assume.SINGLE) * plane
    return max(least, 1) / max(volume(convolution.patch_axes), 1)


def _product_cycles(tile: RegisterTile, convolution: Convolution, m: int, n: int, k: int) -> float:
    """Estimate one point's product. Rows of a run-time length leave the last tile half empty."""
    if convolution.patch_axes[-1].extent.op is Op.CONST:
        return tile.cycles(m, n, k)
    return tile.cycles(tile.rows, n, k) * (m / tile.rows + 0.5)


def _copy_cycles(convolution: Convolution) -> float:
    """Estimate the cycles to copy one channel of a patch. Neighbouring patches share margins."""
    slides, offset = convolution.slides, principal_offset(convolution.image)
    cells = math.prod(s.outputs + (s.taps - 1) / max(volume([s.patch]), 1) for s in slides)
    is_dense = 1 in (stride(offset, a) for a in (convolution.channels[-1], slides[-1].cell))
    return cells * (_COPY_CYCLES if is_dense else _GATHER_CYCLES)


def _filter_cycles(context: Context, convolution: Convolution, transform: float) -> float:
    if context.is_constant(convolution.filters):
        return 0
    step = stride(principal_offset(convolution.filters), convolution.columns[-1])
    taps = math.prod(slide.taps for slide in convolution.slides)
    lanes, columns = context.lanes("float32"), volume(convolution.columns)
    vectors, rows = math.ceil(columns / lanes), volume([*convolution.batch, *convolution.channels])
    written = rows * vectors * lanes * convolution.points
    cycles = rows * (vectors * transform + columns * taps * (0.2 if step == 1 else 0.8))
    return cycles + _SPILL_CYCLES * max(written - _MOST_HELD * context.machine.l2_bytes, 0)
