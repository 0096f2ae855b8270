"""Sums in which only every nth term counts, as in a transposed convolution written as a gather."""

from dataclasses import replace

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import Expr, constant_of, terms, variable
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction


def without_gaps(reduction: Reduction) -> Reduction | None:
    """Return the sum over only the terms that count, or None if it has no gaps.

    A gap is where a test of divisibility fails, in `where` or in a factor that is then 0.
    """
    dense, tests = gaps_of(reduction)
    return dense if tests else None


def gaps_of(reduction: Reduction) -> tuple[Reduction, list[Expr]]:
    """Return the sum without its gaps, and the tests that all of its terms then pass."""
    if reduction.reducer.kind is not Op.ADD:
        return reduction, []
    dense, tried, passed = reduction, set[Expr](), []
    while gap := next((c for c in _tests(dense) if c.op is Op.EQ0 and c not in tried), None):
        tried.add(gap)
        before, dense = dense, _stepping_over(dense, gap.args[0])
        passed += [gap] * (dense is not before)
    return (dense, passed) if dense.axes else (reduction, [])


def is_masked(factor: Expr) -> bool:
    """Return whether `factor` is 0 unless a condition holds, which is then its first operand."""
    return factor.op is Op.SELECT and constant_of(factor.args[2]) == 0


def _tests(reduction: Reduction) -> list[Expr]:
    """Return the conditions that must hold for a term not to be 0."""
    source, tests = reduction.sources[0], list(logic.conjuncts(reduction.where))
    for factor in source.args if source.op is Op.MUL else ():
        if is_masked(factor):
            tests += logic.conjuncts(factor.args[0])
    return tests


def _stepping_over(reduction: Reduction, remainder: Expr) -> Reduction:
    """Make an axis step through just the values for which `remainder` is 0, if one can."""
    quotients = [a for a in terms(remainder)[0] if a.op is Op.FLOORDIV and a.args[1].op is Op.CONST]
    if len(quotients) != 1 or remainder.reads:
        return reduction
    dividend, step = quotients[0].args[0], quotients[0].args[1].data
    moving = [k for k in reduction.axes if dividend.uses(k)]
    if len(moving) != 1 or remainder not in (dividend % step, -(dividend % step)):
        return reduction
    (axis,) = moving
    sign = constant_of(index.coefficient(dividend, axis) or axis)
    if sign not in (1, -1):
        return reduction
    count = variable(axis.data.name, index.ceildiv(axis.extent, step))
    position = (axis - dividend * sign) % step + count * step
    dense = reduction.at({axis: position}, [count if k is axis else k for k in reduction.axes])
    return replace(dense, where=logic.all_of([dense.where, logic.below(position, axis.extent)]))
