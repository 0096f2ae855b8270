"""Neighbouring axes that walk memory as one become one, so that short rows make long vectors."""

from collections.abc import Sequence

from opkiln.dsl.ir.expr import Expr, find, tokens, variable, walk
from opkiln.dsl.ir.numeric import typical
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.schedules.analysis.strides import stride
from opkiln.schedules.cpu.rules.vectorise.lanes import can_vectorise

# A row this short is merged even if conditions must then divide to find it (a rough estimate).
_TINY_ROW = 4


def merge_axes(axes: Sequence[Expr], roots: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
    axes, roots = list(axes), list(roots)
    for place in reversed(range(len(axes) - 1)):
        outer, inner = axes[place : place + 2]
        if not (can_vectorise(outer, axes, roots) and can_vectorise(inner, axes, roots)):
            continue
        merged = variable(f"{outer.data.name}_{inner.data.name}", outer.extent * inner.extent)
        if _advance_together(outer, inner, roots):
            roots = substitute_all(roots, {outer: 0, inner: merged})
        elif place == len(axes) - 2 and _is_tiny_row(outer, inner, roots):
            roots = substitute_all(
                roots, {outer: merged // inner.extent, inner: merged % inner.extent}
            )
        else:
            continue
        axes[place : place + 2] = [merged]
    return axes, roots


def _advance_together(outer: Expr, inner: Expr, roots: Sequence[Expr]) -> bool:
    """Return whether the axes occur only as `outer * inner.extent + inner`."""
    both = tokens([outer, inner])
    uses = [
        arg
        for e in walk(*roots)
        if e.op not in (Op.SUM, Op.PRODUCT, Op.VAR)
        for arg in e.args
        if arg.dtype == "index" and not arg.free.isdisjoint(both)
    ]
    uses += [root for root in roots if root.dtype == "index"]
    anywhere = variable("merged", outer.extent * inner.extent)
    flat = substitute_all(uses, {outer: 0, inner: anywhere})
    return substitute_all(flat, {anywhere: outer * inner.extent + inner}) == uses


def _is_tiny_row(outer: Expr, inner: Expr, roots: Sequence[Expr]) -> bool:
    """Return whether rows are tiny and contiguous, so that merging pays despite the divisions."""
    length = typical(inner.extent)
    offsets = [e.args[0] for e in find(Op.WRITE, *roots)]
    if inner.extent.op is not Op.CONST or length > _TINY_ROW or not offsets:
        return False
    reads = [e.args[0] for e in find(Op.FETCH, *roots)]
    steps = [(stride(offset, outer), stride(offset, inner)) for offset in offsets + reads]
    return steps[0] == (length, 1) and all(step in ((length, 1), (0, 0), (1, 0)) for step in steps)
