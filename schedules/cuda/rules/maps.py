"""The rule that fits every stage: a thread for each output, or for each vector of outputs.

Neighbouring threads write neighbouring elements, whatever the layout.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ZERO, Expr, Tensor, find, variable, walk
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.schedules.analysis.costs import cost, elements
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import stride
from opkiln.schedules.cuda.kernels import At, Kernel, tensor_of
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.threads import positions, real_axes, serial, size_of, writes_of
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.gpu import VECTOR_BYTES

# These figures are rough estimates.
_BLOCK_SIZES = (64, 128, 256, 512)
_MOST_LANES = 8  # outputs of one thread
_MOST_NODES = 600  # in all the copies of a body
_USUAL_ROWS = 2
_NEAR = 2  # the stride up to which a thread's reads still fill vectors
_SMALL = 8  # times fewer elements than there are points
_CHEAP = 64  # operations for an output that is bound by memory


@dataclass(frozen=True)
class MapConfig:
    threads: int
    vector: int  # outputs of one thread, along the last axis
    rows: int  # and along the axis before that, where windows overlap


def apply(context: Context, choices: Choices, stage: Stage) -> list[Kernel]:
    return [over(context, choices, real_axes(stage), writes_of(Store.of(stage)))]


def over(
    context: Context, choices: Choices, axes: Sequence[Expr], effects: Sequence[Expr]
) -> Kernel:
    """Return the kernel that has `effects` at every point of `axes`."""
    widths, heights = vector_widths(axes, effects), _heights(axes, effects)
    points, busy = volume(axes), context.gpu.busy_threads
    is_cheap = cost(effects) + len(effects) <= _CHEAP
    # More would take two accesses of the widest type, each of half of every sector.
    widest = max((itemsize(tensor_of(e).dtype) for e in _dense(axes, effects)), default=1)
    most = max(n for n in widths if n * widest <= VECTOR_BYTES)
    vector = most if points >= widths[-1] * busy or is_cheap else 1
    rows = max(
        n for n in heights if n == 1 or (n <= _USUAL_ROWS and points >= 2 * n * vector * busy)
    )
    usual = MapConfig(256, vector, rows)
    config = choices.pick("map", usual, threads=_BLOCK_SIZES, vector=widths, rows=heights)
    if config.rows > 1:
        pile = variable("pile", axes[-2].extent // config.rows)
        rows_at = ({axes[-2]: pile * config.rows + n} for n in range(config.rows))
        effects = [e for point in rows_at for e in substitute_all(effects, point)]
        axes = [*axes[:-2], pile, axes[-1]]
    flat, copies = in_vectors(axes, effects, config.vector)
    kernel = Kernel.of(index.ceildiv(flat.extent, config.threads), config.threads)
    kernel.body = [At(flat, kernel.block * config.threads + kernel.thread, [serial(copies)])]
    return kernel


def vector_widths(
    axes: Sequence[Expr], roots: Sequence[Expr], *, only_dense: bool = False
) -> list[int]:
    """Return the numbers of neighbouring points that a thread can access as a vector, ascending.

    Unless `only_dense`, its reads may also take small strides, or be of small tensors.
    """
    if not axes or find(Op.ATOMIC, *roots):
        return [1]
    accesses = [e for e in walk(*roots) if e.op in (Op.FETCH, Op.WRITE)]
    dense = _dense(axes, roots)
    if not only_dense:  # reads of a small tensor come from the cache, however they lie
        accesses = [e for e in accesses if e in dense or not _is_small_read(e, axes)]
    strides = {stride(e.args[0], axes[-1]) for e in accesses if e.op is Op.FETCH} - {0}
    if not dense or min(strides, default=1) > (1 if only_dense else _NEAR):
        return [1]
    most = min(
        VECTOR_BYTES // min(itemsize(tensor_of(e).dtype) for e in dense),
        _MOST_NODES // sum(1 for e in walk(*roots) if e.reads or e.op is Op.WRITE),
        _MOST_LANES,
    )
    # Where every access is at the flat position, a vector may run on into the next row.
    offset = index.row_major(axes, [axis.extent for axis in axes])
    is_flat = all(e.args[0] is offset or not e.args[0].free for e in accesses)
    length = size_of(axes) if is_flat else axes[-1].extent
    return [1, *(n for n in (2, 4, 8) if n <= most and length % n is ZERO)]


def _is_small_read(access: Expr, axes: Sequence[Expr]) -> bool:
    return access.op is Op.FETCH and _SMALL * elements(access.data) < volume(axes)


def _heights(axes: Sequence[Expr], effects: Sequence[Expr]) -> list[int]:
    """Return the numbers of rows that a thread may take, if neighbouring ones read the same."""
    if len(axes) < 2 or find(Op.ATOMIC, *effects) or cost(effects) > _MOST_NODES:
        return [1]

    def places(row: Expr) -> set[tuple[Tensor, Expr]]:
        unrolled = serial(substitute_all(effects, {axes[-2]: row})).effects
        return {(e.data, e.args[0]) for e in find(Op.FETCH, *unrolled) if e.uses(axes[-2])}

    is_shared = not places(axes[-2] * 2).isdisjoint(places(axes[-2] * 2 + 1))
    return [n for n in (1, 2, 4) if n == 1 or (is_shared and axes[-2].extent % n is ZERO)]


def _dense(axes: Sequence[Expr], roots: Sequence[Expr]) -> list[Expr]:
    """Return the accesses that move by one element along the last axis."""
    accesses = (e for e in walk(*roots) if e.op in (Op.FETCH, Op.WRITE))
    return [e for e in accesses if axes and stride(e.args[0], axes[-1]) == 1]


def in_vectors(axes: Sequence[Expr], roots: Sequence[Expr], width: int) -> tuple[Expr, list[Expr]]:
    """Return an axis over vectors of `width` points, and `roots` at each point of one vector."""
    flat = variable("position", size_of(axes) // width)
    points = [positions(flat * width + lane, axes) for lane in range(width)]
    return flat, [e for point in points for e in substitute_all(roots, point)]
