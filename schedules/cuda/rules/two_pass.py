"""A long reduction with too few outputs to fill the GPU is split in two passes.

The first stores a partial result for each piece, and the second folds those in a fixed order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import Expr, Tensor, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.values import load
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import by_stride, leading_offset
from opkiln.schedules.cuda.rules import rows
from opkiln.schedules.cuda.rules.context import Context

_LEAST_TERMS_PER_THREAD = 32
_MOST_PIECES = 1024
# A run-time length is taken to be long: short pieces cost a launch, and too few the whole GPU.
_LONG = 1 << 14


@dataclass(frozen=True)
class PassConfig:
    pieces: int


def split(context: Context, stage: Stage) -> list[Stage]:
    """`stage` as it is, or its first passes and then what remains of it."""
    lanes, firsts = rows.lanes_for(stage), []
    lanes = 1 if isinstance(lanes, str) else lanes
    for reduction in () if context.is_frugal else rows.shareable(stage.values):
        wanted = min(
            context.gpu.busy_threads // max(volume(stage.axes) * lanes, 1),
            volume(reduction.axes, _LONG) // (lanes * _LEAST_TERMS_PER_THREAD),
            _MOST_PIECES,
        )
        if wanted < 4 or any(k.extent.free or k.extent.reads for k in reduction.axes):
            continue
        axes = by_stride(reduction.axes, leading_offset(reduction))
        options = (wanted // 4, wanted // 2, 2 * wanted)
        pieces = context.choices.pick("passes", PassConfig(wanted), pieces=options).pieces
        if pieces > 1:
            first, stage = in_pieces(stage, reduction, axes, pieces)
            firsts.append(first)
    return [*firsts, stage]


def in_pieces(
    stage: Stage, reduction: Reduction, axes: Sequence[Expr], pieces: int, *, even: bool = False
) -> tuple[Stage, Stage]:
    """Cuts `reduction` into about so many `pieces`, from the first of its `axes` on.

    If `even`, the last piece is as long as the others, and a condition ends it.
    """
    cut: list[Expr] = []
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
        if typical(length, _LONG) >= 64:
            length = index.round_up(length, 8)  # so that each piece starts on a vector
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
    whole = (*cut, *stage.axes)
    name, shape = f"{stage.outputs[0].name}_partial", tuple(axis.extent for axis in whole)
    partials = tuple(Tensor(name, shape, source.dtype) for source in reduction.sources)
    first = Stage(partials, whole, terms.at(moved, left).results())
    again = [variable("piece", piece.extent) for piece in cut]
    here = (*again, *Store.of(stage).indices)
    totals = reduction.over(again, [load(partial, here) for partial in partials]).results()
    values = replace_nodes(stage.values, dict(zip(reduction.results(), totals, strict=True)))
    return first, replace(stage, values=tuple(values))
