"""An expression over a tile in its fewest coordinates: `x[2 * h + k]` has one, not two."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import Expr, find, from_terms, terms, tokens, variable
from opkiln.dsl.ir.numeric import typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import transform
from opkiln.schedules.analysis.strides import by_stride, principal_offset


@dataclass(frozen=True)
class Region:
    """`value` over `axes`; the original expression is its element at `positions`."""

    axes: tuple[Expr, ...]
    positions: tuple[Expr, ...]
    value: Expr


def region_of(value: Expr, inner: Sequence[Expr]) -> Region:
    """Return the box that `value` covers as the axes `inner` take all their values."""
    positions = {axis: axis for axis in inner if index.depends_on(value, {axis.data})}
    indices = [position for e in find(Op.LOAD, value) for position in e.args]
    for form in dict.fromkeys(index.separate(position, tokens(inner))[0] for position in indices):
        coefficients, _ = terms(form)
        if len(coefficients) < 2 or not all(axis in positions for axis in coefficients):
            continue
        form //= math.gcd(*coefficients.values())
        low, high = (index.extreme(form, tokens(inner), upper=side) for side in (False, True))
        if low is None or high is None or typical(high - low) >= volume(list(coefficients)):
            continue
        coordinate = variable(next(iter(coefficients)).data.name, high - low + 1)
        rewritten = _in_terms_of(value, form, coordinate + low)
        if not index.depends_on(rewritten, tokens(coefficients)):
            positions = {a: p for a, p in positions.items() if a not in coefficients}
            value, positions[coordinate] = rewritten, form - low
    axes = by_stride(list(positions), principal_offset(value))
    return Region(tuple(axes), tuple(positions[axis] for axis in axes), value)


def _in_terms_of(value: Expr, form: Expr, replacement: Expr) -> Expr:
    pattern, _ = terms(form)
    first = next(iter(pattern))

    def matched(e: Expr) -> Expr | None:
        if e.op is not Op.SUM:
            return None
        coefficients, _ = terms(e)
        scale = coefficients.get(first, 0) // pattern[first]
        present = from_terms({axis: coefficients.get(axis, 0) for axis in pattern}, 0)
        return e + (replacement - form) * scale if scale and present is form * scale else None

    return transform([value], matched)[0]
