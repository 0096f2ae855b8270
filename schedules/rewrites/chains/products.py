"""Telling a matrix product that can be computed a tile at a time."""

from dataclasses import replace

from opkiln.dsl.ir.expr import TRUE, Expr
from opkiln.dsl.ir.factors import Product
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import Assume, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.schedules.analysis import contractions
from opkiln.schedules.analysis.contractions import uses_any
from opkiln.schedules.analysis.costs import is_ragged
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.lowering.reductions import in_fixed_order

LEAST_SIDE = 16  # rows, and columns; a rough estimate
_DEEPEST = 1 << 14  # terms of one running sum


def as_product(stage: Stage) -> Stage | None:
    """Return `stage` as a sum, in a fixed order, of one factor for each side, if it is one.

    The fixed order gives an element the same bits wherever it is computed.
    """
    if len(stage.values) > 1 or stage.values[0].op is not Op.RESULT:
        return None
    reduction = Reduction.of(stage.values[0])
    source, is_sum = reduction.sources[0], reduction.reducer.kind is Op.ADD
    is_plain = (
        reduction.where is TRUE and len(reduction.axes) == 1 and not is_ragged(reduction.axes)
    )
    is_product = source.op in (Op.MUL, Op.DIV) and source.dtype.startswith("float")
    if not (is_sum and is_plain and is_product):
        return None
    found = contractions.match_stage(stage)
    if isinstance(found, Declined) or found.with_gaps or depth_of(stage) > _DEEPEST:
        return None
    if min(volume(side, Assume.STORED) for side in (found.rows, found.columns)) < LEAST_SIDE:
        return None
    if found.factors() is None:  # as in q * k * scale, or q * k / root
        rows, columns = (
            [a for a in side if a in stage.axes] for side in (found.rows, found.columns)
        )
        both = Product.of(source, lambda e: uses_any(e, rows) and uses_any(e, columns))
        right, left = both.partition(lambda e: uses_any(e, columns))
        if not (rows and columns) or uses_any(right.value, rows):
            return None
        reduction = replace(reduction, sources=(left.value * right.value,))
    return replace(stage, values=tuple(in_fixed_order(reduction.results(), in_blocks=False)))


def depth_of(product: Stage) -> int:
    return volume(Reduction.of(product.values[0]).axes)


def factors_of(element: Expr) -> tuple[Expr, ...]:
    """Return the two factors in an element of a product."""
    return Reduction.of(element).sources[0].args
