"""How one thread carries out a reduction: written out, or in blocks."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir import index
from opkiln.dsl.ir.bounds import least
from opkiln.dsl.ir.expr import INDEX, ZERO, Expr, find, walk
from opkiln.dsl.ir.numeric import typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reducer, Reduction, Values, builtin
from opkiln.dsl.ir.rewrite import rebuild
from opkiln.dsl.ir.values import cast

_MOST_UNROLLED_TERMS = 32
_LONGEST_UNROLLED_ROW = 11
_MOST_UNROLLED_NODES = 500
# A sum adds at most this many terms in a row, so its error does not grow with its length.
_RUN = 128
_LONG = 4096


def rewrite(roots: Sequence[Expr], change: Callable[[Reduction], Values]) -> list[Expr]:
    """`roots` with `change` applied to each reduction that is inside no other."""
    done: dict[Expr, Expr] = {}
    results = functools.cache(lambda e: change(Reduction.of(e)))
    for e in walk(*roots, skip=(Op.RESULT,)):
        if e.op is Op.RESULT:
            done[e] = results(e.args[0])[e.data]
        else:
            done[e] = e if e.op is Op.VAR else rebuild(e, [done[arg] for arg in e.args])
    return [done[root] for root in roots]


def inside(reduction: Reduction, change: Callable[[Reduction], Values]) -> Reduction:
    """`reduction` with `change` applied to the reductions directly in it."""
    where, *sources = rewrite([reduction.where, *reduction.sources], change)
    return replace(reduction, where=where, sources=tuple(sources))


@functools.cache
def fused_sum(dtype: str) -> Reducer:
    """The sum that may add a product without rounding it."""
    plain = builtin(Op.ADD, dtype)
    return replace(plain, results=(Op.ACCUMULATE(*plain.left, *plain.right),))


def fusing(reduction: Reduction) -> Reduction:
    """A floating-point sum whose order is free may also fuse its products."""
    reducer, dtype = reduction.reducer, reduction.sources[0].dtype
    is_free_sum = reducer.kind is Op.ADD and reducer.reorderable and dtype in FLOATS
    return replace(reduction, reducer=fused_sum(dtype)) if is_free_sum else reduction


def in_fixed_order(roots: Sequence[Expr], *, in_blocks: bool) -> list[Expr]:
    """`roots` with floating-point sums and products that round alike in any loop nest."""

    def fixed(reduction: Reduction) -> Values:
        reduction = inside(reduction, fixed)
        reducer, source = reduction.reducer, reduction.sources[0]
        if reducer.kind in (Op.ADD, Op.MUL) and reducer.reorderable and source.dtype in FLOATS:
            reducer = _ordered(fusing(reduction).reducer if source.op is Op.MUL else reducer)
        return replace(reduction, reducer=reducer).results()

    def in_runs(reduction: Reduction) -> Values:
        return blocked(inside(reduction, in_runs))

    return rewrite(rewrite(roots, in_runs) if in_blocks else roots, fixed)


@functools.cache
def _ordered(reducer: Reducer) -> Reducer:
    return replace(reducer, reorderable=False)


def is_short(reduction: Reduction) -> bool:
    """Whether it will be written out in full."""
    if any(axis.extent.op is not Op.CONST for axis in reduction.axes):
        return False
    size = sum(1 for e in walk(reduction.where, *reduction.sources) if e.reads)
    count = volume(reduction.axes)
    has_loop = any(
        not is_short(Reduction.of(e))
        for e in find(Op.REDUCE, *reduction.sources, skip=(Op.REDUCE,))
    )
    return (
        count <= _MOST_UNROLLED_TERMS
        and count * size <= _MOST_UNROLLED_NODES
        and (count <= 4 or not has_loop)
    )


def knowing_order(reduction: Reduction) -> Reduction:
    """With the cheapest reducer that is right if its elements are taken in row-major order."""
    position, reach = reduction.sources[-1], ZERO
    if not reduction.reducer.when_rising or position.op is not Op.CAST:
        return reduction
    for axis in reversed(reduction.axes):
        step = index.coefficient(cast(position.args[0], INDEX), axis)
        longest = index.upper_bound(axis.extent) or axis.extent
        if step is None or step.free or least(step - reach) < 1:
            return reduction
        reach += step * (longest - 1)
    return replace(reduction, reducer=reduction.reducer.when_rising)


def in_order(reduction: Reduction) -> Values:
    """Element by element, which suits a reduction whose outputs fill the lanes."""
    reduction = knowing_order(reduction)
    if is_short(reduction):
        return inside(reduction, in_order).unrolled()
    *outer, last = reduction.axes
    row = replace(reduction, axes=(last,))
    if (
        outer
        and reduction.reducer.reorderable
        and is_short(row)
        and last.extent.data <= _LONGEST_UNROLLED_ROW
    ):
        # A window's row is written out, so that the masks at its ends are known.
        return blocked(reduction.over(outer, inside(row, in_order).unrolled()))
    return blocked(inside(reduction, in_order))


def blocked(reduction: Reduction) -> Values:
    """A long floating-point sum as a sum of short sums. Anything else stays as it is."""
    axes = reduction.axes
    if (
        reduction.reducer.kind is not Op.ADD
        or not reduction.reducer.reorderable
        or reduction.sources[0].dtype not in FLOATS
        or volume(axes, _LONG) <= 2 * _RUN
    ):
        return reduction.results()
    place = max(i for i in range(len(axes)) if volume(axes[i:], _LONG) > _RUN)
    factor = _RUN // max(volume(axes[place + 1 :], _LONG), 1)

    if factor < 4 and place + 1 < len(axes):
        run = replace(reduction, axes=axes[place + 1 :]).results()
    elif typical(axes[place].extent, _LONG) <= 2 * factor and place:
        place, run = place - 1, replace(reduction, axes=axes[place:]).results()
    else:
        _, _, blocks, remainder = replace(reduction, axes=axes[place:]).split(axes[place], factor)
        runs = replace(blocks, axes=blocks.axes[1:]).results()
        # Runs are summed in runs in turn only if there are sure to be very many.
        outer = blocks.over(blocks.axes[:1], runs)
        total = blocked(outer) if volume(outer.axes, _LONG) > _RUN**2 // 8 else outer.results()
        place, run = place - 1, reduction.reducer.combine(total, remainder.results())
    around = reduction.over(axes[: place + 1], run)
    return blocked(around) if volume(around.axes) > _RUN**2 // 8 else around.results()
