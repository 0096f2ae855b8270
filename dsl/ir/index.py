"""Index arithmetic in a canonical form: a constant plus whole multiples of atoms.

A remainder by a constant is written `x - d * (x // d)`, so it recombines with its quotient by
mere addition.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence, Set

from opkiln.dsl.ir.bounds import INFINITY, bounds, greatest, least
from opkiln.dsl.ir.expr import INDEX, ONE, ZERO, Expr, Token, find, from_terms, integer, node, terms
from opkiln.dsl.ir.ops import Op

Index = Expr | int
_SUM, _CONST = Op.SUM, Op.CONST


def linear(pairs: Iterable[tuple[Expr, int]], constant: int = 0) -> Expr:
    """Return `constant` plus the sum of expression times coefficient."""
    total: dict[Expr, int] = {}
    for e, scale in pairs:
        coefficients, offset = terms(e)
        constant += offset * scale
        for atom, c in coefficients.items():
            total[atom] = total.get(atom, 0) + c * scale
    return from_terms(total, constant)


def add(a: Index, b: Index) -> Expr:
    a, b = integer(a), integer(b)
    if a.op is _SUM and b.op is _CONST and (constant := a.data[1] + b.data):
        return node(_SUM, INDEX, a.args, (a.data[0], constant))  # the commonest case by far
    return a if b is ZERO else b if a is ZERO else linear([(a, 1), (b, 1)])


def subtract(a: Index, b: Index) -> Expr:
    return linear([(integer(a), 1), (integer(b), -1)])


def multiply(a: Index, b: Index) -> Expr:
    (left, left_constant), (right, right_constant) = terms(integer(a)), terms(integer(b))
    if not (left and right):
        scale, scaled = (right_constant, left) if left else (left_constant, right)
        return from_terms({x: c * scale for x, c in scaled.items()}, left_constant * right_constant)
    pairs = [(atom, c * right_constant) for atom, c in left.items()]
    pairs += [(atom, c * left_constant) for atom, c in right.items()]
    pairs += [
        (_monomial([*factors(x), *factors(y)]), c * d)
        for x, c in left.items()
        for y, d in right.items()
    ]
    return linear(pairs, left_constant * right_constant)


def product(values: Iterable[Index]) -> Expr:
    return functools.reduce(multiply, values, ONE)


def factors(atom: Expr) -> tuple[Expr, ...]:
    return atom.args if atom.op is Op.PRODUCT else (atom,)


def _monomial(parts: Sequence[Expr]) -> Expr:
    if len(parts) < 2:
        return parts[0] if parts else ONE
    return node(Op.PRODUCT, INDEX, tuple(sorted(parts, key=lambda part: part.serial)))


def divided(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Return `whole` and `rest` such that `a` is `whole * b + rest`, by long division."""
    coefficients, constant = terms(b)
    if not coefficients:
        parts = {atom: c // constant for atom, c in terms(a)[0].items() if c % constant == 0}
        whole = from_terms(parts, 0)
        return whole, subtract(a, multiply(whole, b))
    leader = max(coefficients, key=_degree)
    whole, scale = ZERO, coefficients[leader]
    while True:
        for atom, c in sorted(terms(a)[0].items(), key=lambda term: _degree(term[0]), reverse=True):
            others = Counter(factors(atom))
            others.subtract(factors(leader))
            if c % scale == 0 and min(others.values()) >= 0:
                step = multiply(_monomial(list(others.elements())), c // scale)
                whole, a = add(whole, step), subtract(a, multiply(step, b))
                break
        else:
            return whole, a


def _degree(atom: Expr) -> tuple[int, list[int]]:
    """Order monomials, in a way that multiplication keeps, so that long division ends."""
    return len(factors(atom)), [factor.serial for factor in reversed(factors(atom))]


def floordiv(a: Index, b: Index) -> Expr:
    a, b = integer(a), integer(b)
    if a is ZERO or _is_below(a, b):
        return ZERO
    if b.op is not Op.CONST:
        times, rest = _without_multiples(a, b)
        is_whole = rest is ZERO or _is_below(rest, b)
        return times if is_whole else add(times, node(Op.FLOORDIV, INDEX, (rest, b)))
    divisor = b.data
    if divisor <= 0:
        return floordiv(multiply(a, -1), -divisor) if divisor else ZERO
    coefficients, constant = terms(a)
    whole = {atom: c // divisor for atom, c in coefficients.items() if c % divisor == 0}
    left = {atom: c for atom, c in coefficients.items() if c % divisor}
    quotient = _irreducible_quotient(left, constant % divisor, divisor)
    return add(from_terms(whole, constant // divisor), quotient)


def _is_below(a: Expr, b: Expr) -> bool:
    """Return whether `a // b` is 0, where a run-time size is in `b` or divides `a`."""
    if a.op is Op.FLOORDIV and a.args[1].op is not Op.CONST and least(a.args[1]) >= 0:
        return _is_below(a.args[0], multiply(a.args[1], b))
    return b.op is not Op.CONST and least(a) >= 0 and least(subtract(b, a)) >= 1


def _without_multiples(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Return `divided(a, b)`, if a run-time `b` cannot be 0, which makes any quotient 0."""
    times, rest = divided(a, b)
    if times is ZERO:
        return ZERO, a
    # An axis has a value only if its extent is not 0.
    extents = product(axis.extent for axis in find(Op.VAR, a) if not axis.extent.free)
    is_a_factor = extents is not ZERO and divided(extents, b)[1] is ZERO
    return (times, rest) if is_a_factor or _is_below(rest, b) else (ZERO, a)


def _irreducible_quotient(coefficients: dict[Expr, int], constant: int, divisor: int) -> Expr:
    dividend = from_terms(coefficients, constant)
    low, high = bounds(dividend)
    if low > -INFINITY and high < INFINITY and low // divisor == high // divisor:
        return integer(int(low // divisor))
    # (g * x + y) // (g * d) is (x + y // g) // d, which helps where y // g is a constant.
    shared = {math.gcd(c, divisor) for c in coefficients.values()}
    for g in sorted({*shared, math.gcd(*shared)} - {1}, reverse=True):
        fine = floordiv(from_terms({a: c for a, c in coefficients.items() if c % g}, constant), g)
        if fine.op is Op.CONST:
            coarse = {a: c // g for a, c in coefficients.items() if c % g == 0}
            return floordiv(from_terms(coarse, fine.data), divisor // g)
    if len(coefficients) == 1:
        ((atom, c),) = coefficients.items()
        if c == 1 and atom.op is Op.FLOORDIV and atom.args[1].op is Op.CONST:
            inner = atom.args[1].data
            return floordiv(add(atom.args[0], constant * inner), inner * divisor)
    return node(Op.FLOORDIV, INDEX, (dividend, integer(divisor)))


def ceildiv(a: Index, b: Index) -> Expr:
    """Return `a / b` rounded up, for a positive `b`."""
    return floordiv(add(a, add(b, -1)), b)


def round_up(a: Index, multiple: Expr | int) -> Expr:
    return multiply(ceildiv(a, multiple), multiple)


def floormod(a: Index, b: Index) -> Expr:
    a, b = integer(a), integer(b)
    if b is ZERO:
        return ZERO
    if b.op is Op.CONST:
        return subtract(a, multiply(floordiv(a, b), b))
    rest = _without_multiples(a, b)[1]
    return rest if rest is ZERO or _is_below(rest, b) else node(Op.FLOORMOD, INDEX, (rest, b))


def minimum(a: Index, b: Index) -> Expr:
    return _extremum(Op.MIN, integer(a), integer(b))


def maximum(a: Index, b: Index) -> Expr:
    return _extremum(Op.MAX, integer(a), integer(b))


def _extremum(op: Op, a: Expr, b: Expr) -> Expr:
    low, high = bounds(subtract(a, b))
    if low >= 0 or high <= 0:
        return a if (low >= 0) == (op is Op.MAX) else b
    return node(op, INDEX, (a, b) if a.serial < b.serial else (b, a))


def row_major(position: Sequence[Index], extents: Sequence[Index]) -> Expr:
    offset = ZERO
    for value, extent in rejoined(position, extents):
        offset = add(multiply(offset, extent), value)
    return offset


def rejoined(position: Sequence[Index], extents: Sequence[Index]) -> list[tuple[Expr, Expr]]:
    """Pair each index with its extent, merging a quotient and its remainder into one."""
    pairs: list[tuple[Expr, Expr]] = []
    for value, extent in zip(map(integer, position), map(integer, extents), strict=True):
        if pairs and value.op is Op.FLOORMOD and value.args[1] is extent:
            (outer, count), quotient = pairs[-1], floordiv(*value.args)
            if terms(outer)[0].get(quotient) == 1:
                pairs[-1] = (outer - quotient) * extent + value.args[0], count * extent
                continue
        pairs.append((value, extent))
    return pairs


def unravel(offset: Expr, extents: Sequence[Expr]) -> list[Expr]:
    """Return the position whose `row_major` offset is `offset`."""
    position = []
    for extent in reversed(extents[1:]):
        position.append(floormod(offset, extent))
        offset = floordiv(offset, extent)
    return [offset, *reversed(position)] if extents else []


def depends_on(atom: Expr, variables: Set[Token]) -> bool:
    """Return whether the value of `atom`, and not just a range in it, depends on `variables`."""
    if atom.free.isdisjoint(variables):
        return False
    if atom.op in (Op.VAR, Op.SYMBOL):
        return atom.data in variables
    return atom.op is Op.REDUCE or any(depends_on(arg, variables) for arg in atom.args)


def separate(e: Expr, variables: Set[Token]) -> tuple[Expr, Expr]:
    """Split `e` into the terms that depend on `variables`, and the rest."""
    varying = from_terms({a: c for a, c in terms(e)[0].items() if depends_on(a, variables)}, 0)
    return varying, subtract(e, varying)


def coefficient(e: Expr, variable: Expr) -> Expr | None:
    """Return `c` such that `e - c * variable` does not depend on the variable, if there is one."""
    pairs, only = [], {variable.data}
    for atom, c in terms(e)[0].items():
        using = [f for f in factors(atom) if depends_on(f, only)]
        if using:
            if len(using) > 1 or using[0].data is not variable.data:
                return None
            pairs.append((_monomial([f for f in factors(atom) if f is not using[0]]), c))
    return linear(pairs)


def extreme(e: Expr, variables: Set[Token], *, upper: bool) -> Expr | None:
    """Return a bound on `e` over all values of `variables` that does not mention them."""
    while not e.free.isdisjoint(variables):
        coefficients, _ = terms(e)
        atom = max(
            (a for a in coefficients if not a.free.isdisjoint(variables)), key=lambda a: a.serial
        )
        if not depends_on(atom, variables):
            return None
        bound = _atom_extreme(atom, variables, upper == (coefficients[atom] > 0))
        if bound is None:
            return None
        e = linear([(e, 1), (atom, -coefficients[atom]), (bound, coefficients[atom])])
    return e


def _atom_extreme(atom: Expr, variables: Set[Token], upper: bool) -> Expr | None:
    if atom.op is Op.VAR:
        return add(atom.extent, -1) if upper else ZERO
    if atom.op in (Op.MIN, Op.MAX, Op.FLOORDIV, Op.PRODUCT):
        parts = [extreme(arg, variables, upper=upper) for arg in atom.args]
        known = [part for part in parts if part is not None]
        if len(known) == len(parts):
            if atom.op in (Op.MIN, Op.MAX):
                return _extremum(atom.op, *known)
            if atom.op is Op.PRODUCT and all(least(arg) >= 0 for arg in atom.args):
                return product(known)
            if atom.op is Op.FLOORDIV and known[1] is atom.args[1] and least(known[1]) >= 0:
                return floordiv(*known)
    if atom.op is Op.FLOORMOD and upper and atom.args[1].free.isdisjoint(variables):
        return maximum(add(atom.args[1], -1), 0)
    value = greatest(atom) if upper else least(atom)
    return integer(int(value)) if abs(value) < INFINITY else None


def upper_bound(e: Expr) -> Expr | None:
    """Return a bound on `e` in terms of the run-time dimensions alone."""
    if e.free or e.reads:
        if greatest(e) < 2**31 - 1:
            return integer(int(greatest(e)))
        e = extreme(e, e.free, upper=True) or e
    return None if e.free or e.reads else e
