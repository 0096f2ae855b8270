"""A long reduction with too few outputs to fill the GPU is split in two passes.

The first stores a partial result for each piece, and the second folds those in a fixed order.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import Expr, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import Assume, typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.schedules.analysis.costs import is_ragged
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.analysis.strides import by_stride, leading_offset
from opkiln.schedules.cuda.rules import rows
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.lanes import shareable
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.lowering.splitting import split_stage

# These figures are rough estimates.
_LEAST_TERMS_PER_THREAD = 32
_MOST_PIECES = 1024


@dataclass(frozen=True)
class PassConfig:
    pieces: int


def match(context: Context, stage: Stage) -> dict[Reduction, int] | Declined:
    """Return how many pieces the heuristic cuts each of the stage's long reductions into."""
    lanes, pieces = rows.lanes_for(stage), {}
    lanes = 1 if isinstance(lanes, Declined) else lanes
    for reduction in shareable(stage.values):
        wanted = min(
            context.gpu.busy_threads // max(volume(stage.axes) * lanes, 1),
            volume(reduction.axes, Assume.LONGEST) // (lanes * _LEAST_TERMS_PER_THREAD),
            _MOST_PIECES,
        )
        if wanted >= 4 and not is_ragged(reduction.axes):
            pieces[reduction] = wanted
    return pieces or Declined("it has enough outputs for its terms")


def apply(choices: Choices, stage: Stage, found: Mapping[Reduction, int]) -> list[Stage]:
    """Return the first passes, and then what remains of the stage."""
    firsts = []
    for reduction, wanted in found.items():
        options = (wanted // 4, wanted // 2, 2 * wanted)
        if (pieces := choices.pick("passes", PassConfig(wanted), pieces=options).pieces) > 1:
            first, stage = in_pieces(stage, reduction, pieces)
            firsts.append(first)
    return [*firsts, stage]


def in_pieces(
    stage: Stage, reduction: Reduction, pieces: int, *, even: bool = False
) -> tuple[Stage, Stage]:
    """Cut `reduction` into about so many `pieces`, from its slowest axis in memory on.

    If `even`, the last piece is as long as the others, and a condition ends it.
    """
    axes, cut = by_stride(reduction.axes, leading_offset(reduction)), list[Expr]()
    moved, left, terms = dict[Expr, Expr](), list(axes), reduction
    for axis in axes:
        if pieces < 2:
            break
        if axis.extent.op is Op.CONST and axis.extent.data <= pieces and len(left) > 1:
            moved[axis] = variable("piece", axis.extent)
            cut.append(moved[axis])
            left.remove(axis)
            pieces //= max(axis.extent.data, 1)
            continue
        length = index.ceildiv(axis.extent, pieces)
        if typical(length, Assume.LONGEST) >= 64:
            length = index.round_up(length, 16 if even else 8)  # each piece starts on a vector
        count = index.ceildiv(axis.extent, length) if length.op is Op.CONST else pieces
        piece = variable("piece", count)
        remaining = axis.extent - piece * length
        rest = variable(axis.data.name, length if even else index.minimum(length, remaining))
        if even:
            where = logic.all_of([terms.where, logic.below(rest, remaining)])
            terms = replace(terms, where=where)
        moved[axis], left[left.index(axis)] = piece * length + rest, rest
        cut.append(piece)
        break
    return split_stage(stage, reduction, terms.at(moved, left), cut)
