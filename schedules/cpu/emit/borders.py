"""Finding a loop's interior: the range in which its body needs no border conditions."""

import functools
from collections.abc import Sequence, Set
from dataclasses import dataclass

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.bounds import bounds, least
from opkiln.dsl.ir.expr import FALSE, INDEX, TRUE, ZERO, Expr, Token, walk
from opkiln.dsl.ir.numeric import Assume, typical
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import replace

_MOST_PEELED = 3  # steps; a rough estimate of what is worth its code
_SHORTEST_PERIOD = 16  # of a wrapping index that is worth an interior; also a rough estimate


@dataclass(frozen=True)
class Interior:
    start: Expr
    stop: Expr
    effects: list[Expr]  # good only from `start` to `stop`

    def edges(self, extent: Expr, most: int) -> tuple[range, range]:
        """Return the steps to peel before and after the interior: none, if they exceed `most`."""
        before, after = range(0), range(0)
        if self.start.op is Op.CONST:
            before = range(
                min(self.start.data, extent.data) if extent.op is Op.CONST else self.start.data
            )
            if self.stop.op is extent.op is Op.CONST:
                after = range(max(self.stop.data, before.stop), extent.data)
        is_few = len(before) + len(after) <= min(most, _MOST_PEELED)
        return (before, after) if is_few else (range(0), range(0))


def interior(
    axis: Expr, effects: Sequence[Expr], inner: Set[Token], ignoring: Set[Token] = frozenset()
) -> Interior | None:
    """Return the range of `axis` in which no border is crossed, and the effects simplified for it.

    `inner` are the variables that take all their values in each step of `axis`.
    Conditions on the variables in `ignoring` are left to those variables' own loops.
    """
    starts, stops, settled = [ZERO], [axis.extent], {}
    middle = typical(axis.extent, Assume.LONG) // 2
    for e in walk(*effects):
        if not e.uses(axis) or e.reads or index.depends_on(e, ignoring):
            continue
        for margins, outcome in _outcomes(e):
            tests = [_linear_test(margin, axis, inner) for margin in margins]
            limits = [test for test in tests if test is not None]
            if len(limits) == len(tests) and all(
                typical(rest + slope * middle, Assume.LONG) >= 0 for slope, rest in limits
            ):
                starts += [index.ceildiv(-rest, slope) for slope, rest in limits if slope > 0]
                stops += [rest // -slope + 1 for slope, rest in limits if slope < 0]
                settled[e] = outcome
                break
    if not settled:
        return None
    # An outcome may itself hold a settled node, as a clamp on both sides does.
    for e, outcome in settled.items():
        settled[e] = replace([outcome], {k: v for k, v in settled.items() if k is not e})[0]
    start, stop = functools.reduce(index.maximum, starts), functools.reduce(index.minimum, stops)
    return Interior(start, stop, replace(effects, settled))


def _linear_test(margin: Expr, axis: Expr, inner: Set[Token]) -> tuple[int, Expr] | None:
    """Return `slope, rest` such that `slope * axis + rest >= 0` implies `margin >= 0`."""
    worst = index.extreme(margin, inner, upper=False)
    test = TRUE if worst is None else logic.not_negative(worst)
    slope = index.coefficient(test.args[0], axis) if test.op is Op.GE0 else None
    if slope is None or slope.op is not Op.CONST or slope is ZERO:
        return None
    return slope.data, test.args[0] - slope * axis


def _outcomes(e: Expr) -> list[tuple[list[Expr], Expr]]:
    """List the simpler forms of `e`, each with the margins that must not be negative for it."""
    if e.op is Op.GE0:
        return [([e.args[0]], TRUE), ([-e.args[0] - 1], FALSE)]
    if e.op is Op.EQ0:
        return [([e.args[0] - 1], FALSE), ([-e.args[0] - 1], FALSE)]
    if e.op in (Op.MIN, Op.MAX) and e.dtype == INDEX:
        a, b = e.args
        return [([a - b], a if e.op is Op.MAX else b), ([b - a], b if e.op is Op.MAX else a)]
    if e.op is Op.FLOORDIV and e.dtype == INDEX and e.args[1].op is Op.CONST:
        (a, b), (low, high) = e.args, bounds(e)
        if high - low <= 2 and b.data >= _SHORTEST_PERIOD:  # an index that wraps around
            limits = {q: (a - b * q, b * (q + 1) - 1 - a) for q in range(int(low), int(high) + 1)}
            return [
                ([margin for margin in both if least(margin) < 0], index.integer(q))
                for q, both in limits.items()
            ]
    return []
