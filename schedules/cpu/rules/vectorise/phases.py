"""Splitting a stride's phases off the vector axis, as under a transposed convolution.

Neighbouring outputs there take different taps, so each step of a sum would shuffle both operands.
Outputs of one phase take the same tap, from neighbouring inputs. Only their stores lie apart.
"""

from collections.abc import Sequence

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import Expr, variable
from opkiln.dsl.ir.numeric import typical, volume
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.schedules.analysis.costs import outer_reductions, reduced_axes
from opkiln.schedules.analysis.strides import period
from opkiln.schedules.lowering.memory import guarded

# These limits are rough estimates.
_LEAST_TERMS = 16  # of a sum that repays storing its lanes one by one
_MOST_PHASES = 4


def split(vector: Expr, lanes: int, writes: Sequence[Expr]) -> tuple[Expr, Expr, list[Expr]] | None:
    """Return the quotient and the phase that stand for `vector`, and the writes over them."""
    sums = outer_reductions(writes)
    count = period(sums, vector)
    is_long = sums and volume(reduced_axes(sums)) >= _LEAST_TERMS
    if not (is_long and 1 < count <= _MOST_PHASES and typical(vector.extent) >= count * lanes):
        return None
    whole = variable(vector.data.name, index.ceildiv(vector.extent, count))
    phase = variable(f"{vector.data.name}_phase", count)
    position = whole * count + phase
    moved = substitute_all(writes, {vector: position})
    return whole, phase, guarded(moved, logic.below(position, vector.extent), whole)
