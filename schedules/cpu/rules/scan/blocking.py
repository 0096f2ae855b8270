"""How many sequences a task of a scan takes, and how many steps make a block."""

from dataclasses import dataclass

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index
from opkiln.dsl.ir.bounds import least
from opkiln.dsl.ir.expr import find
from opkiln.dsl.ir.numeric import Assume, typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.analysis.contractions import is_contraction
from opkiln.schedules.analysis.costs import cost
from opkiln.schedules.analysis.scans.units import Scan
from opkiln.schedules.cpu.rules import tiling
from opkiln.schedules.cpu.rules.context import LINE, Context
from opkiln.schedules.cpu.rules.grouping import ENOUGH_TILES
from opkiln.schedules.cpu.rules.scan.steps import crosswise_reads
from opkiln.schedules.interface.choices import Sizes

SEQUENCES = Sizes(1 << n for n in range(2, 14))
STEPS = (4, 8, 16, 32, 64, 128, 256)
# These figures are rough estimates.
_ROWS_FOR_WEIGHTS = 16  # that share each pass over the weights of a step's product
_FEW_ROWS = 4  # with fewer, that product only waits for its weights
_TRANSPOSED = 32  # sequences that are each a stream of their own
_LEAST_STEPS = 8
_LIGHT = 16  # operations in a step
_NEAR_BYTES = 16 << 10  # half of any L1


@dataclass(frozen=True)
class ScanConfig:
    sequences: int  # side by side in a task
    steps: int  # in a block


def heuristic(context: Context, scan: Scan) -> ScanConfig:
    stages, own = scan.recurrence.stages, set(scan.outputs)
    count = max(volume((axis.variable for axis in scan.sequences), Assume.TILED), 1)
    # The boxes decide the order of any sum. With none, fewer tasks make longer runs in memory.
    tasks = ENOUGH_TILES if find(Op.REDUCE, *scan.values) else context.machine.threads
    each = max(_bytes_of_a_step(scan) // count, 1)
    fitting = context.machine.l2_bytes // 3 // (_LEAST_STEPS * each)
    sequences, is_crosswise = count // tasks, any(crosswise_reads(stage, own) for stage in stages)
    if any(map(is_contraction, stages)):
        sequences = max(min(sequences, fitting), _ROWS_FOR_WEIGHTS)
    else:
        sequences = min(sequences, _most_transposed(context, scan) if is_crosswise else fitting)
        sequences = max(sequences, LINE * 4 // each, 1)
    steps = max(n for n in STEPS if n <= max(_NEAR_BYTES // (sequences * each), _LEAST_STEPS))
    return ScanConfig(sequences, max(steps, LINE * 4) if is_crosswise else steps)


def cuts_of(scan: Scan, config: ScanConfig) -> list[tiling.Cut]:
    """Cut the sequences into boxes. An axis that is innermost in memory keeps whole vectors."""
    axes, tensor = [axis.variable for axis in scan.sequences], scan.recurrence.tensors[0]
    multiples = [
        LINE if all(typical(size) == 1 for size in tensor.shape[axis.dims[tensor] + 1 :]) else 1
        for axis in scan.sequences
    ]
    sizes = tiling.box_sizes(axes, config.sequences, multiples, Assume.TILED)
    return [tiling.Cut.of(axis, size) for axis, size in zip(axes, sizes, strict=True)]


def halved(scan: Scan, cuts: list[tiling.Cut]) -> list[tiling.Cut] | None:
    """Return cuts that give a small batch two tasks, or None if that is not worth a second core.

    Each task passes over the weights of a step's product, so it needs a few rows.
    """
    if len(cuts) != 1 or not any(map(is_contraction, scan.recurrence.stages)):
        return None
    (cut,) = cuts
    half = index.maximum(index.ceildiv(cut.axis.extent, 2), _FEW_ROWS)
    if volume([cut.axis], Assume.TILED) < 2 * _FEW_ROWS or least(half - cut.size) >= 0:
        return None
    return [tiling.Cut.of(cut.axis, index.minimum(half, cut.size))]


def _most_transposed(context: Context, scan: Scan) -> int:
    """Return how many sequences to transpose at once: fewer, if the scan waits for memory."""
    is_near = context.is_cached(scan.reads - set(scan.outputs), Assume.SINGLE)
    return _TRANSPOSED if is_near or cost(scan.values) > _LIGHT else _TRANSPOSED // 2


def _bytes_of_a_step(scan: Scan) -> int:
    stages = [stage for each in scan.recurrences for stage in each.stages]
    return sum(
        volume(stage.axes[1:], Assume.TILED) * itemsize(tensor.dtype)
        for stage in stages
        for tensor in stage.outputs
    )
