"""The least and greatest values of index expressions, from the ranges of their variables."""

import math
from collections.abc import Iterator

import numpy as np

from opkiln.dsl.ir.expr import INDEX, Expr, constant_of, node, terms
from opkiln.dsl.ir.ops import Op

INFINITY = math.inf
# How many relaxations one question may try. Giving up only gives a looser bound.
_EFFORT = 48

Terms = dict[Expr, int]


def bounds(e: Expr) -> tuple[float, float]:
    """Return whole numbers, or infinities, between which `e` always lies."""
    if e.bounds is None:
        e.bounds = _sum_bounds(e) if e.op in (Op.SUM, Op.CONST) else _atom_bounds(e)
    return e.bounds


def least(e: Expr) -> float:
    return bounds(e)[0]


def greatest(e: Expr) -> float:
    return bounds(e)[1]


def _sum_bounds(e: Expr) -> tuple[float, float]:
    coefficients, constant = terms(e)
    negated = {atom: -c for atom, c in coefficients.items()}
    return (
        _least(coefficients, constant, iter(range(_EFFORT))),
        -_least(negated, -constant, iter(range(_EFFORT))),
    )


def _atom_bounds(e: Expr) -> tuple[float, float]:
    if e.op is Op.DIM:
        return 0, INFINITY
    if e.op is Op.VAR:
        return 0, max(greatest(e.extent) - 1, 0)
    if e.op is Op.CAST:
        value = e.args[0]
        source, limit = value.dtype, constant_of(value.args[-1]) if value.args else None
        if value.op in (Op.FLOORMOD, Op.BITAND) and limit is not None and 0 < limit < 2**40:
            return 0, limit - (value.op is Op.FLOORMOD)
        if source == "bool":
            return 0, 1
        if np.iinfo(source).bits < 64:
            return int(np.iinfo(source).min), int(np.iinfo(source).max)
    if e.op in (Op.MIN, Op.MAX, Op.SELECT):
        lows, highs = zip(*(bounds(arg) for arg in e.args[-2:]), strict=True)
        return (max if e.op is Op.MAX else min)(lows), (min if e.op is Op.MIN else max)(highs)
    if e.op is Op.PRODUCT:
        low: float = 1
        high: float = 1
        for factor in e.args:
            corners = [a * b if a and b else 0 for a in (low, high) for b in bounds(factor)]
            low, high = min(corners), max(corners)
        return low, high
    if e.op is Op.FLOORDIV:
        (low, high), divisor = bounds(e.args[0]), e.args[1]
        if divisor.op is Op.CONST:
            return _floor(low, divisor.data), _floor(high, divisor.data)
        if least(divisor) >= 0:
            return min(low, 0), max(high, 0)
    if e.op is Op.FLOORMOD and least(e.args[1]) >= 0:
        return 0, max(greatest(e.args[1]) - 1, 0)
    return -INFINITY, INFINITY


def _floor(value: float, divisor: int) -> float:
    return value if value in (INFINITY, -INFINITY) else value // divisor


def _least(coefficients: Terms, constant: int, effort: Iterator[int]) -> float:
    """Return a lower bound from intervals, improved by bounding the outermost atom by the rest."""
    plain = constant + sum(c * bounds(atom)[c < 0] for atom, c in coefficients.items())
    related = [
        a for a in coefficients if a.op not in (Op.DIM, Op.CAST, Op.SYMBOL) and not _is_box(a)
    ]
    if len(coefficients) < 2 or not related or next(effort, None) is None:
        return plain
    atom = max(related, key=lambda a: a.serial)
    c = coefficients[atom]
    rest = {a: k for a, k in coefficients.items() if a is not atom}

    def replaced(bound: Expr, shift: int = 0, scale: int = 1) -> float:
        """Return the lower bound with `(bound + shift) / scale` in place of the atom."""
        inner, offset = terms(bound)
        merged = {a: k * scale for a, k in rest.items()}
        for a, k in inner.items():
            merged[a] = merged.get(a, 0) + k * c
        merged = {a: k for a, k in merged.items() if k}
        return -_floor(-_least(merged, constant * scale + (offset + shift) * c, effort), scale)

    if atom.op is Op.VAR and c < 0:
        return max(plain, replaced(atom.extent, -1))
    if atom.op is Op.FLOORMOD and c < 0 and least(atom.args[1]) >= 1:
        return max(plain, replaced(atom.args[1], -1))
    if atom.op is Op.FLOORDIV and atom.args[1].op is Op.CONST:
        divisor = atom.args[1].data
        plain = max(plain, replaced(atom.args[0], 1 - divisor if c > 0 else 0, divisor))
    elif atom.op in (Op.MIN, Op.MAX, Op.SELECT):
        either_will_do = atom.op is (Op.MAX if c > 0 else Op.MIN)
        plain = max(plain, (max if either_will_do else min)(replaced(a) for a in atom.args[-2:]))
    elif atom.op is Op.PRODUCT and c < 0 and (upper := _product_upper_bound(atom)) is not None:
        plain = max(plain, replaced(upper))
    return max(plain, c * bounds(atom)[c < 0] + _least(rest, constant, effort))


def _is_box(atom: Expr) -> bool:
    return atom.op is Op.VAR and atom.extent.op is Op.CONST


def _product_upper_bound(product: Expr) -> Expr | None:
    """Return `product` with its last variable at its greatest."""
    from opkiln.dsl.ir import index  # which simplifies by these bounds

    last = next((f for f in reversed(product.args) if f.op is Op.VAR), None)
    if last is None or any(least(factor) < 0 for factor in product.args):
        return None
    others = list(product.args)
    others.remove(last)
    cofactor = others[0] if len(others) == 1 else node(Op.PRODUCT, INDEX, tuple(others))
    return index.multiply(cofactor, index.add(last.extent, -1))
