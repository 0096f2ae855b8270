"""Sums whose terms are unpacked from narrow integers, and scaled by row or by group."""

from collections.abc import Sequence
from dataclasses import replace

from opkiln.dsl.dtypes import FLOATS, INTEGERS
from opkiln.dsl.ir.bounds import least
from opkiln.dsl.ir.expr import INDEX, TRUE, Expr, tokens, walk
from opkiln.dsl.ir.factors import Product
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction

_MOST_FIELDS = 8  # in one stored integer
_READS = (Op.LOAD, Op.FETCH)


def reads_in(*roots: Expr) -> list[Expr]:
    """Return the reads whose values `roots` compute with, as opposed to those in an index."""
    return [e for e in walk(*roots, skip=_READS) if e.op in _READS]


def is_quantised(reduction: Reduction) -> bool:
    """Return whether `reduction` is a sum of products, in any order, that reads integers."""
    source, reducer = reduction.sources[0], reduction.reducer
    if reducer.kind is not Op.ADD or not reducer.reorderable or source.op is not Op.MUL:
        return False
    parts = list(walk(source, skip=(*_READS, Op.GE0, Op.EQ0, Op.LT, Op.LE, Op.EQ)))
    has_integers = any(e.op in _READS and e.dtype in INTEGERS for e in parts)
    return has_integers and not any(e.op is Op.REDUCE for e in parts)


def unpacks(axis: Expr, roots: Sequence[Expr]) -> bool:
    """Return whether `axis` picks a field out of a stored integer, and so should be unrolled."""
    if axis.extent.op is not Op.CONST or axis.extent.data > _MOST_FIELDS:
        return False
    for e in walk(*roots):
        if e.op in (Op.SHR, Op.SHL, Op.SELECT) and e.dtype != INDEX and e.uses(axis):
            reads = reads_in(e)
            if any(r.dtype in INTEGERS for r in reads) and not any(r.uses(axis) for r in reads):
                return True
    return False


def without_scales(reduction: Reduction, axes: Sequence[Expr]) -> tuple[Reduction, Product]:
    """Take from a quantised sum the factors that are constant along `axes`, and return both."""
    source, along = reduction.sources[0], tokens(axes)
    # A sum of no terms is 0, whatever its scale.
    has_terms = reduction.where is TRUE and all(least(axis.extent) >= 1 for axis in axes)
    if source.dtype not in FLOATS or not (has_terms and is_quantised(reduction)):
        return reduction, Product(source.dtype, ())
    scales = list[Product]()

    def unscaled(side: Expr) -> Expr:
        product = Product.of(side, lambda e: e.op is not Op.SELECT and not e.free.isdisjoint(along))
        constant, rest = product.partition(lambda e: e.free.isdisjoint(along))
        scales.append(constant)
        return rest.value if constant.factors else side

    left, right = map(unscaled, source.args)
    factors = tuple(factor for scale in scales for factor in scale.factors)
    return replace(reduction, sources=(left * right,)), Product(source.dtype, factors)
