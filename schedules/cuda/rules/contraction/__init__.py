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
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.analysis.strides import by_stride, leading_offset
from opkiln.schedules.cuda.kernels import Kernel
from opkiln.schedules.cuda.rules import maps, two_pass
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.contraction import blocking, registers, tensor_cores, warpgroups
from opkiln.schedules.cuda.rules.contraction.group_tiles import Product
from opkiln.schedules.cuda.rules.staging import warpgroups as staged
from opkiln.schedules.interface.choices import Choices, Sizes

# These figures are rough estimates.
_LEAST_SIDE = 8
_TILE = 64 * 64  # outputs of a usual block
_LEAST_PIECE = 512  # terms


@dataclass(frozen=True)
class DepthConfig:
    pieces: int  # of the reduction, each for other blocks


def match(context: Context, stage: Stage) -> Contraction | Declined:
    """Match with the columns along the output's memory, and the terms in an operand's order."""
    found = contractions.match_stage(stage)
    if isinstance(found, Declined):
        return found
    if found.with_gaps is not None:  # leaving out terms of 0 would lose a NaN
        declared = max(outer_reductions(found.with_gaps.values), key=_terms)
        found = replace(found, store=found.with_gaps, node=declared, with_gaps=None)
    if min(volume(found.rows), volume(found.columns)) < _LEAST_SIDE:
        return Declined(f"one of its sides is shorter than {_LEAST_SIDE}")
    if find(Op.REDUCE, found.reduction.where, *found.reduction.sources):
        return Declined("its terms hold reductions of their own")
    if not registers.fits(found):
        return Declined("its operands' tiles do not fit in shared memory")
    if found.store.in_memory_order([*found.rows, *found.columns])[-1] in found.rows:
        found = found.transposed()
    if found.reduction.reducer.reorderable:
        axes = by_stride(found.reduction.axes, leading_offset(found.reduction))
        ordered = replace(found.reduction, axes=tuple(axes))
        found = replace(found, store=found.finished(ordered.results()), node=ordered.node)
    return found


def apply(context: Context, choices: Choices, stage: Stage, found: Contraction) -> list[Kernel]:
    blocks = blocking.best(context, found) if _goes_by_warpgroups(context, choices, found) else None
    contraction, rest = found, list[Kernel]()
    if (pieces := _pieces(context, choices, contraction, blocks)) > 1:
        reduction = Reduction.of(max(outer_reductions(stage.values), key=_terms))
        first, second = two_pass.in_pieces(stage, reduction, pieces, even=True)
        if not isinstance(part := match(context, first), Declined):
            contraction, rest = part, maps.apply(context, choices, second)
    if blocks and (rest or pieces != blocks.pieces):
        blocks = blocking.best(context, contraction, may_cut=False)
    if blocks:
        return [warpgroups.plan(context, choices, contraction, blocks.config), *rest]
    operands = tensor_cores.match(context, contraction)
    # A config may say that the totals are in plain registers, as older ones for most types do.
    if operands and f"{choices.group}.contraction.0" not in choices.given:
        return [tensor_cores.plan(context, choices, contraction, operands), *rest]
    return [registers.plan(context, choices, contraction), *rest]


def _goes_by_warpgroups(context: Context, choices: Choices, contraction: Contraction) -> bool:
    usual = staged.IS_USUAL and not choices.group_omits("warpgroups")
    return bool(Product.of(context, contraction)) and choices.switch("warpgroups", "used", usual)


def _terms(node: Expr) -> int:
    return volume(Reduction.of(node).axes)


def _pieces(
    context: Context, choices: Choices, whole: Contraction, blocks: blocking.Blocks | None
) -> int:
    """Return how many pieces to cut the depth into, where few outputs would give too few blocks."""
    if context.is_frugal or not whole.reduction.reducer.reorderable:
        return 1
    count = volume(whole.axes) // _TILE + 1
    wanted = min(2 * context.gpu.multiprocessors // count, _terms(whole.node) // _LEAST_PIECE)
    if blocks is None and wanted < 2:
        return 1
    wanted = blocks.pieces if blocks else wanted
    options = Sizes((1, max(wanted // 2, 1), 2 * wanted))
    return choices.pick("depth", DepthConfig(wanted), pieces=options).pieces
