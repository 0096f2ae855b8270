"""How an access moves through memory as an axis advances."""

import math
from collections.abc import Sequence

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ZERO, Expr, find, terms, walk
from opkiln.dsl.ir.numeric import typical
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.schedules.analysis.costs import size_in_bytes


def flat_offset(read: Expr) -> Expr:
    """Return the offset in flat memory of a load or a fetch."""
    return read.args[0] if read.op is Op.FETCH else index.row_major(read.args, read.data.shape)


def principal_offset(value: Expr) -> Expr:
    """Return the offset of the read from the largest tensor, which decides the order in memory."""
    return _offset_in_largest(find(Op.LOAD, value))


def leading_offset(reduction: Reduction) -> Expr:
    """Return the principal offset among the reads that move with the axes of `reduction`."""
    reads = (e for e in walk(*reduction.sources, reduction.where) if e.op in (Op.LOAD, Op.FETCH))
    return _offset_in_largest([e for e in reads if any(map(e.uses, reduction.axes))])


def _offset_in_largest(reads: Sequence[Expr]) -> Expr:
    return flat_offset(max(reads, key=lambda e: size_in_bytes(e.data))) if reads else ZERO


def stride(offset: Expr, axis: Expr) -> float:
    """Return the mean step of `offset` along `axis`, or infinity if there is no pattern."""
    total = 0.0
    for atom, c in terms(offset)[0].items():
        if not index.depends_on(atom, {axis.data}):
            continue
        if (factor := index.coefficient(atom, axis)) is not None:
            total += c * typical(factor)
        elif atom.op is Op.FLOORDIV and not atom.reads:
            total += c * stride(atom.args[0], axis) / max(typical(atom.args[1]), 1)
        elif atom.op in (Op.MIN, Op.MAX, Op.SELECT) and not atom.reads:
            total += c * max(stride(side, axis) for side in atom.args[-2:])
        else:
            return math.inf
    return math.inf if math.isnan(total) else abs(total)


def by_stride(axes: Sequence[Expr], offset: Expr) -> list[Expr]:
    """Sort `axes` by falling stride in `offset`. Those that `offset` ignores come first."""
    return sorted(
        axes, key=lambda axis: (-(stride(offset, axis) or math.inf), -typical(axis.extent))
    )


def period(roots: Sequence[Expr], axis: Expr) -> int:
    """Return the steps of `axis` after which each quotient by a constant grows by an integer."""
    periods = [
        quotient.args[1].data // math.gcd(quotient.args[1].data, terms(quotient.args[0])[0][axis])
        for quotient in find(Op.FLOORDIV, *roots)
        if quotient.dtype == "index" and quotient.args[1].op is Op.CONST
        if axis in terms(quotient.args[0])[0]
    ]
    return math.lcm(*periods)
