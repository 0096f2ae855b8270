"""The order in which one thread carries out a reduction: unrolled, or in blocks."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir import index
from opkiln.dsl.ir.bounds import least
from opkiln.dsl.ir.expr import INDEX, ZERO, Expr, walk
from opkiln.dsl.ir.numeric import Assume, typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reducer, Reduction, Values, builtin
from opkiln.dsl.ir.rewrite import rebuild
from opkiln.dsl.ir.values import cast
from opkiln.schedules.analysis.costs import outer_reductions

# These thresholds are rough estimates.
_MOST_UNROLLED_TERMS = 32
_LONGEST_UNROLLED_ROW = 11
_MOST_UNROLLED_NODES = 500
# A sum adds at most this many terms in a row, so its error does not grow with its length.
_RUN = 128


def rewrite(roots: Sequence[Expr], change: Callable[[Reduction], Values]) -> list[Expr]:
    """Return `roots` with `change` applied to each reduction that is inside no other."""
    done: dict[Expr, Expr] = {}
    results = functools.cache(lambda e: change(Reduction.of(e)))
    for e in walk(*roots, skip=(Op.RESULT,)):
        if e.op is Op.RESULT:
            done[e] = results(e.args[0])[e.data]
        else:
            done[e] = e if e.op is Op.VAR else rebuild(e, [done[arg] for arg in e.args])
    return [done[root] for root in roots]


def rewrite_inner(reduction: Reduction, change: Callable[[Reduction], Values]) -> Reduction:
    """Return `reduction` with `change` applied to the reductions directly in it."""
    where, *sources = rewrite([reduction.where, *reduction.sources], change)
    return replace(reduction, where=where, sources=tuple(sources))


@functools.cache
def fused_sum(dtype: str) -> Reducer:
    """Return the sum that may add a product without rounding it."""
    plain = builtin(Op.ADD, dtype)
    return replace(plain, results=(Op.ACCUMULATE(*plain.left, *plain.right),))


def _is_free_sum(reduction: Reduction) -> bool:
    reducer = reduction.reducer
    return reducer.kind is Op.ADD and reducer.reorderable and reduction.sources[0].dtype in FLOATS


def fusing(reduction: Reduction) -> Reduction:
    """Let a floating-point sum whose order is free fuse its products too."""
    dtype = reduction.sources[0].dtype
    return replace(reduction, reducer=fused_sum(dtype)) if _is_free_sum(reduction) else reduction


def in_fixed_order(roots: Sequence[Expr], *, in_blocks: bool) -> list[Expr]:
    """Fix the order of floating-point sums and products, so that they round alike in any nest."""

    def fixed(reduction: Reduction) -> Values:
        reduction = rewrite_inner(reduction, fixed)
        reducer, source = reduction.reducer, reduction.sources[0]
        if reducer.kind in (Op.ADD, Op.MUL) and reducer.reorderable and source.dtype in FLOATS:
            reducer = _ordered(fusing(reduction).reducer if source.op is Op.MUL else reducer)
        return replace(reduction, reducer=reducer).results()

    def in_runs(reduction: Reduction) -> Values:
        return blocked(rewrite_inner(reduction, in_runs))

    return rewrite(rewrite(roots, in_runs) if in_blocks else roots, fixed)


@functools.cache
def _ordered(reducer: Reducer) -> Reducer:
    return replace(reducer, reorderable=False)


def is_short(reduction: Reduction) -> bool:
    """Return whether `reduction` will be fully unrolled."""
    if any(axis.extent.op is not Op.CONST for axis in reduction.axes):
        return False
    size = sum(1 for e in walk(reduction.where, *reduction.sources) if e.reads)
    count = volume(reduction.axes)
    has_loop = not all(is_short(Reduction.of(e)) for e in outer_reductions(reduction.sources))
    is_small = count <= _MOST_UNROLLED_TERMS and count * size <= _MOST_UNROLLED_NODES
    return is_small and (count <= 4 or not has_loop)


def for_rising_order(reduction: Reduction) -> Reduction:
    """Switch to the cheapest reducer that is right if elements arrive in row-major order."""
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
    """Reduce element by element, which suits a reduction whose outputs fill the lanes."""
    reduction = for_rising_order(reduction)
    if is_short(reduction):
        return rewrite_inner(reduction, in_order).unrolled()
    *outer, last = reduction.axes
    row = replace(reduction, axes=(last,))
    is_short_row = is_short(row) and last.extent.data <= _LONGEST_UNROLLED_ROW
    if outer and reduction.reducer.reorderable and is_short_row:
        # A window's row is written out, so that the masks at its ends are known.
        return blocked(reduction.over(outer, rewrite_inner(row, in_order).unrolled()))
    return blocked(rewrite_inner(reduction, in_order))


def blocked(reduction: Reduction) -> Values:
    """Turn a long floating-point sum into a sum of short sums. Leave anything else as it is."""
    axes = reduction.axes
    if not _is_free_sum(reduction) or volume(axes, Assume.LONG) <= 2 * _RUN:
        return reduction.results()
    place = max(i for i in range(len(axes)) if volume(axes[i:], Assume.LONG) > _RUN)
    factor = _RUN // max(volume(axes[place + 1 :], Assume.LONG), 1)

    if factor < 4 and place + 1 < len(axes):
        run = replace(reduction, axes=axes[place + 1 :]).results()
    elif typical(axes[place].extent, Assume.LONG) <= 2 * factor and place:
        place, run = place - 1, replace(reduction, axes=axes[place:]).results()
    else:
        _, _, blocks, remainder = replace(reduction, axes=axes[place:]).split(axes[place], factor)
        runs = replace(blocks, axes=blocks.axes[1:]).results()
        # Runs are summed in runs in turn only if there are sure to be very many.
        outer = blocks.over(blocks.axes[:1], runs)
        total = (
            blocked(outer) if volume(outer.axes, Assume.LONG) > _RUN**2 // 8 else outer.results()
        )
        place, run = place - 1, reduction.reducer.combine(total, remainder.results())
    around = reduction.over(axes[: place + 1], run)
    return blocked(around) if volume(around.axes) > _RUN**2 // 8 else around.results()
