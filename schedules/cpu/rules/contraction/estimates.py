"""The ways to carry out a contraction: by which instruction, and which way round."""

from typing import NamedTuple

from opkiln.dsl.ir.numeric import volume
from opkiln.schedules.analysis.contractions import Contraction
from opkiln.schedules.analysis.costs import cost
from opkiln.schedules.analysis.guards import Unguarded, unguard
from opkiln.schedules.cpu.rules.context import Context
from opkiln.schedules.cpu.rules.contraction import blocking
from opkiln.schedules.cpu.rules.contraction.sides import Sides
from opkiln.schedules.cpu.rules.contraction.words import in_words

PLAIN = "none"  # in place of an instruction's name


class Estimate(NamedTuple):
    cycles: float
    declared: Contraction
    unguarded: Unguarded
    sides: tuple[Sides, ...]  # the better way round first

    @property
    def instruction(self) -> str:
        return row.name if (row := self.sides[0].instruction) else PLAIN


def estimates(context: Context, declared: Contraction) -> list[Estimate]:
    """Return an estimate with plain arithmetic, and one for each instruction that fits."""
    unguarded = unguard(declared)
    both = (unguarded.contraction, unguarded.contraction.transposed())
    ways = [[Sides(context, contraction) for contraction in both]]
    # A product of constants may have to run on the CPU that exports it for another.
    for row in () if context.is_constant(declared.node) else context.machine.instructions:
        found = (in_words(context, contraction, row) for contraction in both)
        ways.append([Sides(context, *each) for each in found if each])
    made = []
    for way in filter(None, ways):
        cycles, sides = zip(
            *sorted(((_cycles(s), s) for s in way), key=lambda p: p[0]), strict=True
        )
        made.append(Estimate(cycles[0], declared, unguarded, sides))
    return made


def _cycles(sides: Sides) -> float:
    """Estimate for one thread, since the packed side decides the order of sums."""
    cycles = blocking.best(sides, 1).cycles
    if sides.sums is None or sides.context.is_constant(*sides.sums.values):
        return cycles
    return cycles + volume(sides.sums.axes) * cost(sides.sums.values) / sides.context.lanes("int32")
