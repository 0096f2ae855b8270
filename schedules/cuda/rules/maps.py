"""The rule that fits every stage: a thread for each output, or for each vector of outputs.

Neighbouring threads write neighbouring elements, whatever the layout.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ZERO, Expr, find, variable, walk
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.schedules.analysis.costs import cost
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import stride
from opkiln.schedules.cuda.kernels import At, Kernel, positions, puts, serial, size_of
from opkiln.schedules.cuda.rules.context import BLOCK_SIZES, Context, real_axes
from opkiln.schedules.interface.gpu import VECTOR_BYTES

_MOST_LANES = 8
_MOST_NODES = 600  # in all the copies of a body
_CHEAP = 64


@dataclass(frozen=True)
class MapConfig:
    threads: int
    vector: int  # outputs of one thread


def rule(context: Context, stage: Stage) -> list[Kernel]:
    return [over(context, real_axes(stage), puts(Store.of(stage)))]


def over(context: Context, axes: Sequence[Expr], effects: Sequence[Expr]) -> Kernel:
    """The kernel that has `effects` at every point of `axes`."""
    widths = vector_widths(axes, effects)
    has_threads_to_spare = volume(axes) >= widths[-1] * context.gpu.busy_threads
    vector = widths[-1] if has_threads_to_spare or cost(effects) <= _CHEAP else 1
    config = context.choices.pick("map", MapConfig(256, vector), threads=BLOCK_SIZES, vector=widths)
    flat, copies = in_vectors(axes, effects, config.vector)
    kernel = Kernel.of(index.ceildiv(flat.extent, config.threads), config.threads)
    kernel.body = [At(flat, kernel.block * config.threads + kernel.thread, [serial(copies)])]
    return kernel


def vector_widths(axes: Sequence[Expr], roots: Sequence[Expr]) -> list[int]:
    """How many neighbouring points one thread may take with wider accesses, in rising order."""
    if not axes or find(Op.ATOMIC, *roots):
        return [1]
    accesses = [e for e in walk(*roots) if e.op in (Op.FETCH, Op.PUT)]
    reads = [e for e in accesses if e.op is Op.FETCH and e.uses(axes[-1])]
    dense = [e for e in accesses if stride(e.args[0], axes[-1]) == 1]
    if not dense or (reads and not set(reads) & set(dense)):
        return [1]
    most = min(
        VECTOR_BYTES // min(itemsize(e.data.dtype) for e in dense),
        _MOST_NODES // sum(1 for e in walk(*roots) if e.reads or e.op is Op.PUT),
        _MOST_LANES,
    )
    # Where every access is at the flat position, a vector may run on into the next row.
    offset = index.row_major(axes, [axis.extent for axis in axes])
    is_flat = all(e.args[0] is offset or not e.args[0].free for e in accesses)
    length = size_of(axes) if is_flat else axes[-1].extent
    return [1, *(n for n in (2, 4, 8) if n <= most and length % n is ZERO)]


def in_vectors(axes: Sequence[Expr], roots: Sequence[Expr], width: int) -> tuple[Expr, list[Expr]]:
    """An axis over the vectors of `width` points, and `roots` at each point of one of them."""
    flat = variable("position", size_of(axes) // width)
    points = [positions(flat * width + lane, axes) for lane in range(width)]
    return flat, [e for point in points for e in substitute_all(roots, point)]
