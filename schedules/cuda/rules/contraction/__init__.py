"""The rule for contractions: matrix products, convolutions, their gradients, and distances."""

from dataclasses import dataclass, replace

from opkiln.dsl.ir.expr import Expr, find
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.schedules.analysis import contractions
from opkiln.schedules.analysis.contractions import Contraction
from opkiln.schedules.analysis.costs import outer_reductions
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import by_stride, leading_offset
from opkiln.schedules.cuda.kernels import Kernel
from opkiln.schedules.cuda.rules import maps, two_pass
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.contraction import registers, tensor_cores
from opkiln.schedules.interface.gpu import MOST_SHARED_BYTES

_LEAST_SIDE = 8
_TILE = 64 * 64  # outputs of a usual block
_LEAST_PIECE = 512  # terms


@dataclass(frozen=True)
class DepthConfig:
    pieces: int  # of the reduction, each for other blocks


def rule(context: Context, stage: Stage) -> list[Kernel] | str:
    contraction = match(stage)
    if isinstance(contraction, str):
        return contraction
    rest: list[Kernel] = []
    if (halves := _split_in_depth(context, stage, contraction)) is not None:
        contraction, rest = halves[0], maps.rule(context, halves[1])
    kernel = (tensor_cores if tensor_cores.fits(contraction) else registers).plan(
        context, contraction
    )
    if kernel.shared_bytes > MOST_SHARED_BYTES:
        return "its operands' tiles do not fit in shared memory"
    return [kernel, *rest]


def match(stage: Stage) -> Contraction | str:
    """With the columns along the output's memory, and the terms in an operand's order."""
    found = contractions.match(stage.axes, Store.of(stage))
    if isinstance(found, str):
        return found
    if found.with_gaps is not None:  # leaving out terms of 0 would lose a NaN
        declared = max(outer_reductions(found.with_gaps.values), key=_terms)
        found = replace(found, store=found.with_gaps, node=declared, with_gaps=None)
    if min(volume(found.rows), volume(found.columns)) < _LEAST_SIDE:
        return f"one of its sides is shorter than {_LEAST_SIDE}"
    if find(Op.REDUCE, found.reduction.where, *found.reduction.sources):
        return "its terms hold reductions of their own"
    if found.store.in_memory_order([*found.rows, *found.columns])[-1] in found.rows:
        found = found.transposed()
    if not found.reduction.reducer.reorderable:
        return found
    axes = by_stride(found.reduction.axes, leading_offset(found.reduction))
    ordered = replace(found.reduction, axes=tuple(axes))
    return replace(found, store=found.finished(ordered.results()), node=ordered.node)


def _terms(node: Expr) -> int:
    return volume(Reduction.of(node).axes)


def _split_in_depth(
    context: Context, stage: Stage, whole: Contraction
) -> tuple[Contraction, Stage] | None:
    """Few outputs with many terms, as in a weight's gradient, give too few blocks otherwise."""
    blocks = volume(whole.axes) // _TILE + 1
    wanted = min(2 * context.gpu.multiprocessors // blocks, _terms(whole.node) // _LEAST_PIECE)
    if context.is_frugal or wanted < 2 or not whole.reduction.reducer.reorderable:
        return None
    options = (1, wanted // 2, 2 * wanted)
    pieces = context.choices.pick("depth", DepthConfig(wanted), pieces=options).pieces
    reduction = Reduction.of(max(outer_reductions(stage.values), key=_terms))
    axes = by_stride(reduction.axes, leading_offset(reduction))
    first, second = two_pass.in_pieces(stage, reduction, axes, pieces, even=True)
    part = match(first)
    return None if pieces < 2 or isinstance(part, str) else (part, second)
