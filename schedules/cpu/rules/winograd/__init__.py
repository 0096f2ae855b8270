"""Winograd's algorithm, as F(4x4, 3x3), which takes a quarter of a 3x3 window's multiplications.

`matching` brings other windows, and the gradient of a filter, into the same form.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import Expr
from opkiln.schedules.analysis import contractions
from opkiln.schedules.analysis.contractions import Contraction, uses_any
from opkiln.schedules.analysis.guards import unguard
from opkiln.schedules.analysis.matching import Decision, Declined
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cpu.rules.context import Builder, Context
from opkiln.schedules.cpu.rules.contraction import registers
from opkiln.schedules.cpu.rules.contraction.estimates import estimates
from opkiln.schedules.cpu.rules.winograd import blocking, matching
from opkiln.schedules.cpu.rules.winograd.task import Task
from opkiln.schedules.cpu.statements import Statement

_WORTH_THE_ERROR = 0.85  # of the direct rule's cycles; a rough margin


@dataclass(frozen=True)
class WinogradChoice:
    is_used: bool


@dataclass(frozen=True)
class Match:
    convolution: matching.Convolution
    depth: int  # channels in a block
    algorithm: Decision[WinogradChoice]


def match(context: Context, axes: Sequence[Expr], store: Store) -> Match | Declined:
    if isinstance(readings := contractions.readings(axes, store), Declined):
        return Declined("it is no contraction")
    if not context.limits.winograd or context.is_frugal:
        return Declined("the policy rules it out")
    if all(map(_is_masked, readings)):
        return Declined("a NaN that its condition leaves out would reach every output")
    plain = (unguard(reading).contraction for reading in readings if not _is_masked(reading))
    found = [each for c in plain if (each := matching.match(c) or matching.match(c.transposed()))]
    if not found or not context.is_whole(readings[0].store.values, readings[0].axes):
        return Declined("it is no float32 sum of products over a sliding window")
    direct = min(each.cycles for reading in readings for each in estimates(context, reading))
    # The depth of a block decides the order of the sums, so the thread count has no say in it.
    cycles, alone, convolution = min(
        ((*blocking.best(context, each, 1, blocking.DEPTH_BLOCKS), each) for each in found),
        key=lambda option: option[0],
    )
    heuristic = WinogradChoice(cycles < _WORTH_THE_ERROR * direct)
    algorithm = Decision("algorithm", heuristic, {"is_used": (False, True)})
    if not context.preview(algorithm).is_used:
        return Declined("its transforms would cost more than they save", algorithm)
    return Match(convolution, alone.depth, algorithm)


def apply(builder: Builder, axes: Sequence[Expr], store: Store, found: Match) -> list[Statement]:
    context, convolution = builder.context, found.convolution
    found.algorithm.take(builder.choices)
    config = builder.choices.pick(
        "winograd",
        blocking.best(context, convolution, context.machine.threads, [found.depth])[1],
        tile_rows=range(1, registers.MOST_ROWS + 1),
        tile_vectors=range(1, registers.MOST_VECTORS + 1),
        patches=blocking.PATCH_BLOCKS,
        columns=blocking.COLUMN_BLOCKS,
        depth=blocking.DEPTH_BLOCKS,
        divides_columns=(False, True),
    )
    builder.remark(
        f"Winograd {convolution.name}: its relative error may reach 1e-5, "
        "and a NaN spreads over its tile"
    )
    return Task(builder, convolution, config).statements()


def _is_masked(contraction: Contraction) -> bool:
    """Return whether `where` may hide an element from all outputs, which a border never does."""
    reduction, sides = contraction.reduction, (*contraction.rows, *contraction.columns)
    return any(
        uses_any(condition, reduction.axes) and (condition.reads or not uses_any(condition, sides))
        for condition in logic.conjuncts(reduction.where)
    )
