"""The derivative of a reduction with respect to each element that it folds."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from opkiln.dsl.autodiff.backprop import Seed, backpropagate
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.bounds import greatest
from opkiln.dsl.ir.expr import INDEX, TRUE, Expr, symbol, variable
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reducer, Reduction, first_extreme, reduce
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.dsl.ir.values import cast, const, is_nan, select
from opkiln.dsl.te.reader.reducers import combined, is_log_sum_exp, only_compares, probes

# Makes a stage of some values, over the reduction's outputs and any further axes, and loads them.
Store = Callable[..., Sequence[Expr]]

_SLOW = (
    "slow: the gradient of this reducer has no closed form here, so each element folds all the "
    "others; write it with te.sum and te.max, or give it a defvjp"
)


def seeds_of(
    reduction: Reduction, results: Sequence[Expr], heads: dict[int, Expr], store: Store
) -> list[Seed]:
    """Return each source's gradient at a point of the reduction, given heads for its results."""
    reducer = reduction.reducer
    if reducer.kind in (Op.MAX, Op.MIN):
        return _selected(
            reduction,
            heads,
            store,
            functools.partial(first_extreme, reducer.kind, results[0].dtype),
        )
    if reducer.kind is None and (keeps_left := _selection_test(reducer, list(heads))) is not None:
        return _selected(
            reduction, heads, store, functools.partial(_with_position, reducer, keeps_left)
        )
    if reducer.kind is None and not is_log_sum_exp(reducer):
        return _through_the_fold(reduction, heads, store)
    source, head = reduction.sources[0], heads[0]
    if reducer.kind is Op.MUL:
        head = head * _product_of_others(reduction, store)
    elif reducer.kind is None:
        head = head * Op.EXP(source - results[0])
    return [Seed(source, reduction.where, head)]


def _offset(axes: Sequence[Expr]) -> Expr:
    """Return a number for each point of `axes` that grows in row-major order."""
    extents = [index.upper_bound(axis.extent) or index.integer(2**31) for axis in axes[1:]]
    return index.row_major(axes, [0, *extents])


def _selected(
    reduction: Reduction, heads: dict[int, Expr], store: Store, locating: Callable[[str], Reducer]
) -> list[Seed]:
    """Give the whole gradient to the picked element, found by reducing its position too."""
    offset = _offset(reduction.axes)
    dtype = "int32" if greatest(offset) < 2**31 - 1 else "int64"
    locator = replace(
        reduction, reducer=locating(dtype), sources=(*reduction.sources, cast(offset, dtype))
    )
    is_picked = Op.EQ(cast(store(locator.results())[-1], INDEX), offset)
    where = logic.all_of([reduction.where, is_picked])
    return [Seed(reduction.sources[i], where, head) for i, head in heads.items()]


def _selection_test(reducer: Reducer, components: Sequence[int]) -> Expr | None:
    """Return the condition, if any, on which the combiner keeps its left `components`."""
    tests = []
    # An index decides first, so that the gradient goes to the element whose index is returned.
    for i in sorted(range(reducer.arity), key=lambda i: reducer.left[i].dtype in FLOATS):
        result, a, b = reducer.results[i], reducer.left[i], reducer.right[i]
        if result.op is Op.SELECT and result.args[1:] in ((a, b), (b, a)):
            tests.append(result.args[0] if result.args[1] is a else logic.negate(result.args[0]))

    def decides(test: Expr, i: int) -> bool:
        picked = select(test, reducer.left[i], reducer.right[i])
        mirrored = select(logic.negate(test), reducer.right[i], reducer.left[i])
        if reducer.results[i] in (picked, mirrored) or not only_compares(reducer):
            return reducer.results[i] in (picked, mirrored)
        a, b = probes(reducer, 2, with_nan=False)
        return np.array_equal(
            combined(reducer, picked, a, b), combined(reducer, reducer.results[i], a, b)
        )

    return next((test for test in tests if all(decides(test, i) for i in components)), None)


def _with_position(reducer: Reducer, keeps_left: Expr, dtype: str) -> Reducer:
    a, b = symbol("a", dtype), symbol("b", dtype)
    # With an index among the values no two elements tie, so the position cannot depend on order.
    has_index = any(operand.dtype not in FLOATS for operand in reducer.left)
    return Reducer(
        None,
        (*reducer.left, a),
        (*reducer.right, b),
        (*reducer.results, select(keeps_left, a, b)),
        (*reducer.identity, const(-1, dtype)),
        reorderable=reducer.reorderable and has_index,
    )


def _product_of_others(reduction: Reduction, store: Store) -> Expr:
    """Multiply all other elements, counting zeros in a way that keeps second derivatives."""
    x = reduction.sources[0]
    is_zero = Op.EQ(x, 0)

    def total(kind: Op, value: Expr) -> Expr:
        return store([reduce(kind, value, reduction.axes, reduction.where)])[0]

    nonzero = total(Op.MUL, select(is_zero, 1, x))
    other_zeros = total(Op.ADD, cast(is_zero, x.dtype)) - cast(is_zero, x.dtype)
    other_zero = total(Op.ADD, select(is_zero, x, 0)) - select(is_zero, x, 0)
    others = nonzero / select(is_zero, 1, x)
    return select(
        Op.EQ(other_zeros, 0),
        others,
        select(Op.EQ(other_zeros, 1), others * other_zero, 0),
    )


def _through_the_fold(reduction: Reduction, heads: dict[int, Expr], store: Store) -> list[Seed]:
    """Apply the chain rule along the fold, which needs no law of the reducer.

    An element's gradient is the heads, times the Jacobians of all later steps, times its own.
    """
    reducer, renamed = reduction.reducer, dict[Expr, Expr]()
    for axis in reduction.axes:
        renamed[axis] = variable(axis.data.name, substitute_all([axis.extent], renamed)[0])
    others = reduction.at(renamed, list(renamed.values()))
    mine, theirs = _offset(reduction.axes), _offset(others.axes)
    earlier = replace(others, where=logic.all_of([others.where, logic.below(theirs, mine)]))
    before = store(earlier.results(), reduction.axes, _SLOW)
    step = dict(zip(reducer.left + reducer.right, (*before, *reduction.sources), strict=True))

    def pulled_back(gradients: dict[int, Expr], operands: Sequence[Expr]) -> list[Seed]:
        seeds = [Seed(reducer.results[i], TRUE, gradient) for i, gradient in gradients.items()]
        return list(backpropagate(seeds, lambda e: any(map(e.uses, operands))))

    floats = [i for i, operand in enumerate(reducer.left) if operand.dtype in FLOATS]
    dtype = max(reducer.left[i].dtype for i in floats)
    jacobian = []
    for i in floats:
        row = pulled_back({i: const(1, reducer.left[i].dtype)}, reducer.left)
        slopes = {seed.node: cast(select(seed.where, seed.gradient, 0), dtype) for seed in row}
        jacobian += [slopes.get(reducer.left[j], const(0, dtype)) for j in floats]
    steps = store(substitute_all(jacobian, step), reduction.axes, _SLOW)
    later = Reduction(
        _matrix_product(len(floats), dtype),
        others.axes,
        tuple(substitute_all(steps, renamed)),
        logic.all_of([others.where, logic.below(mine, theirs)]),
    )
    onward = store(later.results(), reduction.axes, _SLOW)
    received = {}
    for column, j in enumerate(floats):
        terms = (
            _times(cast(head, dtype), onward[floats.index(i) * len(floats) + column])
            for i, head in heads.items()
        )
        received[j] = cast(functools.reduce(Expr.__add__, terms), reducer.left[j].dtype)
    return [
        Seed(*substitute_all([s.node, logic.all_of([reduction.where, s.where]), s.gradient], step))
        for s in pulled_back(received, reducer.right)
    ]


@functools.cache
def _matrix_product(size: int, dtype: str) -> Reducer:
    """Return the reducer that multiplies row-major square matrices, each new one from the left."""
    cells = list(itertools.product(range(size), repeat=2))
    total, step = ({cell: symbol(side, dtype) for cell in cells} for side in "ab")
    results = tuple(
        functools.reduce(Expr.__add__, (_times(step[i, k], total[k, j]) for k in range(size)))
        for i, j in cells
    )
    identity = tuple(const(i == j, dtype) for i, j in cells)
    left, right = tuple(total.values()), tuple(step.values())
    return Reducer(None, left, right, results, identity, reorderable=False)


def _times(a: Expr, b: Expr) -> Expr:
    """Return `a * b`, or 0 where a zero meets an infinite slope, as in a branch not taken."""
    has_zero = logic.any_of([Op.EQ(a, 0), Op.EQ(b, 0)])
    return select(logic.all_of([is_nan(a * b), has_zero]), 0, a * b)
