"""Turning "each point adds to `x[f(point)]`" into "each element of `x` gathers its points".

The index equations are solved for the points' axes. Axes that stay free become the axes of a sum,
narrowed to the values that can reach the element. An equation with no solution stays as a
condition of that sum, which a schedule runs as a scatter.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.bounds import bounds, least
from opkiln.dsl.ir.expr import FALSE, ONE, ZERO, Expr, Token, find, terms, tokens, variable, walk
from opkiln.dsl.ir.numeric import Assume, typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import replace, substitute_all

_MOST_CASE_SPLITS = 6
# A gather that tries this many times more terms than there are is given up for a scatter.
_MOST_WASTE = 4


@dataclass(frozen=True)
class Contribution:
    """A scatter that adds `value` at `indices`, at each point of `axes` where `where` holds."""

    axes: tuple[Expr, ...]
    indices: tuple[Expr, ...]
    where: Expr
    value: Expr


@dataclass(frozen=True)
class Placement:
    """A piece's place along one axis: its element i belongs at `start + step * i`."""

    axis: Expr
    start: Expr = ZERO
    step: int = 1


@dataclass(frozen=True)
class Piece:
    """The sum of `value` over `summed` where `where` holds, for each of its own elements."""

    placements: tuple[Placement, ...]
    summed: tuple[Expr, ...]
    where: Expr
    value: Expr
    unsolved: tuple[Expr, ...]  # the equations that stayed conditions

    @property
    def size(self) -> int:
        return volume(placement.axis for placement in self.placements)

    @property
    def work(self) -> int:
        """Estimate the terms to try. A condition that picks by data is a scatter anyway."""
        is_picked = any(c.op is Op.EQ0 and c.reads for c in logic.conjuncts(self.where))
        return 0 if is_picked else self.size * volume(self.summed)


def invert(
    contribution: Contribution, shape: Sequence[Expr], *, keeps_first_axis: bool = False
) -> Iterator[Piece]:
    """Split what `contribution` adds to a tensor of `shape` into pieces that can be gathered."""
    for case in _cases(contribution, _MOST_CASE_SPLITS):
        placements = tuple(
            _placement(f"i{i}", position, extent, tokens(case.axes))
            if i or not keeps_first_axis
            else Placement(variable("t", extent))
            for i, (position, extent) in enumerate(zip(case.indices, shape, strict=True))
        )
        piece = _System(case, placements).solve()
        if not piece.unsolved and piece.work > _MOST_WASTE * (volume(case.axes) + piece.size):
            piece = _System(case, placements, only_plain_axes=True).solve()
        if piece.where is not FALSE:
            yield piece


def _cases(whole: Contribution, splits: int) -> Iterator[Contribution]:
    """Split `whole` wherever an index chooses between affine forms, as at a clamped border."""
    choices = (
        e
        for position in whole.indices
        if not find(Op.CAST, position)  # from data, or through floating point
        for e in walk(position)
        if e.op in (Op.MIN, Op.MAX, Op.SELECT) and e.dtype == "index" and e.free
    )
    choice = next(choices, None)
    if choice is None or splits == 0:
        yield whole
        return
    a, b = choice.args[-2:]
    if choice.op is Op.SELECT:
        takes_first = choice.args[0]
    else:  # ties go to the side that varies, which keeps a border's own case small
        a, b = (b, a) if not a.free else (a, b)
        takes_first = logic.not_negative(b - a if choice.op is Op.MIN else a - b)
    for condition, side in ((takes_first, a), (logic.negate(takes_first), b)):
        where, *indices = replace([whole.where, *whole.indices], {choice: side})
        where = logic.all_of([where, condition])
        if not logic.implies(whole.where, logic.negate(condition)):
            yield from _cases(
                Contribution(whole.axes, tuple(indices), where, whole.value), splits - 1
            )


def _placement(name: str, position: Expr, extent: Expr, axes: frozenset[Token]) -> Placement:
    """Return the sparsest lattice that `position` stays on, so that no sum is spent on zeros."""
    varying, fixed = index.separate(position, axes)
    if position.reads:
        return Placement(variable(name, extent))
    if varying is ZERO:
        return Placement(variable(name, 1), fixed)
    step = math.gcd(*terms(varying)[0].values())
    low, high = bounds(position)
    if extent.op is Op.CONST and 2 * (min(high, extent.data - 1) - max(low, 0) + 1) <= extent.data:
        start = fixed % step + index.ceildiv(int(max(low, 0)) - fixed % step, step) * step
        count = index.maximum(index.ceildiv(int(min(high + 1, extent.data)) - start, step), 0)
        return Placement(variable(name, count), start, step)
    return Placement(variable(name, index.ceildiv(extent - fixed % step, step)), fixed % step, step)


class _System:
    """Equations over unknown axes. An unknown that is solved for leaves its range as conditions."""

    def __init__(
        self,
        case: Contribution,
        placements: tuple[Placement, ...],
        *,
        only_plain_axes: bool = False,
    ) -> None:
        self.only_plain_axes = only_plain_axes  # no other index is solved
        self.placements, self.where, self.value = placements, case.where, case.value
        self.unknowns = list(case.axes)
        self.equations = [
            (position - p.start) // p.step - (ZERO if p.axis.extent is ONE else p.axis)
            for position, p in zip(case.indices, placements, strict=True)
        ]

    def solve(self) -> Piece:
        unsolved = []
        while self.equations:
            # The simplest first: what it fixes makes the others simpler.
            self.equations.sort(key=lambda equation: len(self._unknowns_in(equation)))
            if not self._advance():
                equation = self.equations.pop(0)
                unsolved += [equation] if self._unknowns_in(equation) else []
                self._require(logic.is_zero(equation))
        # A condition such as `k == argmax[i]` fixes an axis just as an index does.
        for _ in range(0 if self.only_plain_axes else len(self.unknowns)):
            self.equations = [c.args[0] for c in logic.conjuncts(self.where) if c.op is Op.EQ0]
            self.equations = [e for e in self.equations if self._solvable(e)][:1]
            if self.equations:
                self._eliminate()
        summed = []
        while self.unknowns:
            summed += self._narrow_next()
        return Piece(self.placements, tuple(summed), self.where, self.value, tuple(unsolved))

    def _unknowns_in(self, e: Expr) -> list[Expr]:
        return [u for u in self.unknowns if index.depends_on(e, {u.data})]

    def _require(self, condition: Expr) -> None:
        self.where = logic.all_of([self.where, condition])

    def _assign(self, unknown: Expr, value: Expr, new: Sequence[Expr] = ()) -> None:
        self.unknowns = [*(u for u in self.unknowns if u.data is not unknown.data), *new]
        self._require(logic.within(value, unknown.extent))
        count = len(self.equations)
        self.where, self.value, *rest = substitute_all(
            [self.where, self.value, *self.equations, *self.unknowns], {unknown: value}
        )
        self.equations, self.unknowns = rest[:count], rest[count:]

    def _advance(self) -> bool:
        """Make progress on the first equation, if any can be made."""
        equation = self.equations[0]
        factors = self._solvable(equation)
        if self.only_plain_axes and (len(self._unknowns_in(equation)) > 1 or not factors):
            return False
        quotients = {
            atom: c
            for atom, c in terms(equation)[0].items()
            if atom.op in (Op.FLOORDIV, Op.FLOORMOD) and self._unknowns_in(atom) and not atom.reads
        }
        # One plain quotient may stay: a range condition on it is still affine.
        may_stay = [(q.op, q.args[1].op, abs(c)) for q, c in quotients.items()] == [
            (Op.FLOORDIV, Op.CONST, 1)
        ]
        if quotients and not (may_stay and 1 in map(abs, factors.values())):
            return self._name_quotient(next(iter(quotients)))
        if factors:
            self._eliminate()
        return bool(factors)

    def _solvable(self, equation: Expr) -> dict[Expr, int]:
        """Return the unknowns that `equation` can be solved for, with their coefficients."""
        if any(self._unknowns_in(atom) for atom in terms(equation)[0] if atom.reads):
            return {}
        present, found = self._unknowns_in(equation), {}
        for unknown in present:
            factor = index.coefficient(equation, unknown)
            bounds_another = any(u.extent.uses(unknown) for u in present)
            if factor is not None and factor.op is Op.CONST and not bounds_another:
                found[unknown] = factor.data
        return found

    def _eliminate(self) -> None:
        equation = self.equations[0]
        factors = self._solvable(equation)
        # The longest axis goes, so that the short ones are summed over.
        unknown = max(factors, key=lambda u: (abs(factors[u]) == 1, typical(u.extent, Assume.LONG)))
        factor, step = factors[unknown], abs(factors[unknown])
        rest = equation - unknown * factor
        partner = next((u for u in factors if math.gcd(factors[u], step) == 1), None)
        if step > 1 and partner is not None:
            # Only every `step`th value of the partner leaves a whole solution.
            first = (partner * factors[partner] - rest) * pow(factors[partner], -1, step) % step
            count = variable(partner.data.name, index.ceildiv(partner.extent, step))
            (rest,) = substitute_all([rest], {partner: first + count * step})
            self._assign(partner, first + count * step, [count])
        self._require(logic.is_zero(rest % step))
        self._assign(unknown, -rest // factor)
        self.equations.pop(0)

    def _name_quotient(self, atom: Expr) -> bool:
        """Make a quotient and its remainder unknowns of their own."""
        dividend, divisor = atom.args
        whole = index.floordiv(dividend, divisor)
        low, high = least(whole), index.upper_bound(whole)
        if low == -math.inf or high is None or divisor.free or least(divisor) < 0:
            return False
        quotient, remainder = variable("q", high - int(low) + 1), variable("r", divisor)
        named = {whole: quotient + int(low)}
        if atom.op is Op.FLOORMOD or divisor.op is not Op.CONST:
            named[index.floormod(dividend, divisor)] = remainder
        self.where, self.value, *self.equations = replace(
            [self.where, self.value, *self.equations], named
        )
        self.equations.append(dividend - named[whole] * divisor - remainder)
        self.unknowns += [quotient, remainder]
        return True

    def _narrow_next(self) -> list[Expr]:
        """Narrow the unknown with the fewest useful values. Return its axis, if it has one."""
        ready = [u for u in self.unknowns if not self._unknowns_in(u.extent)]
        unknown, (count, origin, direction) = min(
            ((u, self._shortest_range(u)) for u in ready),
            key=lambda pair: typical(pair[1][0], Assume.LONG),
        )
        axis = variable(unknown.data.name, index.maximum(count, 0))
        self._assign(unknown, origin if count is ONE else origin + axis * direction)
        return [] if count is ONE else [axis]

    def _shortest_range(self, unknown: Expr) -> tuple[Expr, Expr, int]:
        """Return a count, origin and direction that cover all values meeting the conditions."""
        others = tokens(self.unknowns) - {unknown.data}
        lows, highs = [(ONE, ZERO)], [(ONE, unknown.extent - 1)]  # on a multiple of the unknown
        for margin in (c.args[0] for c in logic.conjuncts(self.where) if c.op is Op.GE0):
            factor = index.coefficient(margin, unknown)
            if factor is None or factor is ZERO or factor.free or factor.reads:
                continue
            rest = index.extreme(margin - factor * unknown, others, upper=True)
            if (
                rest is not None
                and not rest.uses(unknown)
                and max(least(factor), least(-factor)) >= 0
            ):
                lows += [(factor, -rest)] if least(factor) >= 0 else []
                highs += [(-factor, rest)] if least(factor) < 0 else []
        ranges = [(unknown.extent, ZERO, 1)]
        for (c, low), (d, high) in itertools.product(lows, highs):
            first, last = index.ceildiv(low, c), high // d
            if c is d and least(c - (high - low)) >= 1:
                count: Expr | None = ONE
            else:
                count = index.upper_bound(
                    ((high - low) // c if c is d and low.free else last - first) + 1
                )
            if count is not None:
                ranges.append((count, last, -1) if low.free or low.reads else (count, first, 1))
        return min(ranges, key=lambda option: typical(option[0], Assume.LONG))
