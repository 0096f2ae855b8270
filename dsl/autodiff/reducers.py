"""The derivative of a reduction with respect to each element that it folds."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from opkiln.dsl.autodiff.backprop import Seed, backpropagate
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.bounds import greatest
from opkiln.dsl.ir.expr import INDEX, TRUE, Expr, symbol, variable
from opkiln.dsl.ir.numeric import is_evaluable
from opkiln.dsl.ir.reductions import Reducer, Reduction, first_extreme, reduce
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.dsl.ir.values import apply, cast, const, select
from opkiln.dsl.reader.reducers import combined, is_associative, only_compares, probes

# Makes a stage of some values, over the reduction's outputs and any further axes, and loads them.
Store = Callable[..., Sequence[Expr]]

_SLOW = (
    "slow: the gradient of this reducer has no closed form here, so each element folds all the "
    "others; write it with te.sum and te.max, or give it a defvjp"
)


def seeds_of(
    reduction: Reduction, results: Sequence[Expr], heads: dict[int, Expr], store: Store
) -> list[Seed]:
    """What each source receives at a point of the reduction, given a head for some results."""
    reducer = reduction.reducer
    if reducer.kind in ("max", "min"):
        return _selected(
            reduction,
            heads,
            store,
            functools.partial(first_extreme, reducer.kind, results[0].dtype),
        )
    if (
        reducer.kind == "custom"
        and (keeps_left := _selection_test(reducer, list(heads))) is not None
    ):
        return _selected(
            reduction, heads, store, functools.partial(_with_position, reducer, keeps_left)
        )
    if reducer.kind == "custom" and not _is_log_sum_exp(reducer):
        return _through_the_others(reduction, heads, store)
    source, head = reduction.sources[0], heads[0]
    if reducer.kind == "mul":
        head = head * _product_of_others(reduction, store)
    elif reducer.kind == "custom":
        head = head * apply("exp", source - results[0])
    return [Seed(source, reduction.where, head)]


def _offset(axes: Sequence[Expr]) -> Expr:
    """A number for each point that grows in row-major order."""
    extents = [index.upper_bound(axis.extent) or index.integer(2**31) for axis in axes[1:]]
    return index.row_major(axes, [0, *extents])


def _selected(
    reduction: Reduction, heads: dict[int, Expr], store: Store, locating: Callable[[str], Reducer]
) -> list[Seed]:
    """All goes to the one element that was picked, found by reducing its position along."""
    offset = _offset(reduction.axes)
    dtype = "int32" if greatest(offset) < 2**31 - 1 else "int64"
    locator = replace(
        reduction, reducer=locating(dtype), sources=(*reduction.sources, cast(offset, dtype))
    )
    is_picked = apply("eq", cast(store(locator.results())[-1], INDEX), offset)
    where = logic.all_of([reduction.where, is_picked])
    return [Seed(reduction.sources[i], where, head) for i, head in heads.items()]


def _selection_test(reducer: Reducer, components: Sequence[int]) -> Expr | None:
    """The condition under which the combiner keeps its left operand's `components`, if any."""
    tests = []
    # An index decides first, so that the gradient goes to the element whose index is returned.
    for i in sorted(range(reducer.arity), key=lambda i: reducer.left[i].dtype in FLOATS):
        result, a, b = reducer.results[i], reducer.left[i], reducer.right[i]
        if result.op == "select" and result.args[1:] in ((a, b), (b, a)):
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
        "custom",
        (*reducer.left, a),
        (*reducer.right, b),
        (*reducer.results, select(keeps_left, a, b)),
        (*reducer.identity, const(-1, dtype)),
        reorderable=reducer.reorderable and has_index,
    )


def _product_of_others(reduction: Reduction, store: Store) -> Expr:
    """By counting zeros. Their sum is 0, but keeps the second derivative right."""
    x = reduction.sources[0]
    is_zero = apply("eq", x, 0)

    def total(kind: str, value: Expr) -> Expr:
        return store([reduce(kind, value, reduction.axes, reduction.where)])[0]

    nonzero = total("mul", select(is_zero, 1, x))
    other_zeros = total("add", cast(is_zero, x.dtype)) - cast(is_zero, x.dtype)
    other_zero = total("add", select(is_zero, x, 0)) - select(is_zero, x, 0)
    others = nonzero / select(is_zero, 1, x)
    return select(
        apply("eq", other_zeros, 0),
        others,
        select(apply("eq", other_zeros, 1), others * other_zero, 0),
    )


def _is_log_sum_exp(reducer: Reducer) -> bool:
    if reducer.arity != 1 or not is_evaluable(reducer.results[0]):
        return False
    a, b = np.meshgrid(*[np.array([-60, -17.3, -2.1, -0.4, 0, 0.7, 3.9, 11.2, 60])] * 2)
    actual = combined(reducer, reducer.results[0], [a], [b])
    return np.allclose(actual, np.logaddexp(a, b), rtol=1e-12, atol=1e-12)


def _through_the_others(reduction: Reduction, heads: dict[int, Expr], store: Store) -> list[Seed]:
    """Differentiates `combine(combine(before, x), after)`, which any associative reducer equals."""
    reducer, renamed = reduction.reducer, dict[Expr, Expr]()
    if not is_associative(reducer):
        raise UnsupportedError(
            "the gradient of a reducer that is not associative cannot be derived; move what it "
            "does to each element into the reduced expression, or give the operator a defvjp"
        )
    for axis in reduction.axes:
        renamed[axis] = variable(axis.data.name, substitute_all([axis.extent], renamed)[0])
    others = reduction.at(renamed, list(renamed.values()))
    mine, theirs = _offset(reduction.axes), _offset(others.axes)
    before, after = (
        store(
            replace(others, where=logic.all_of([others.where, side])).results(),
            reduction.axes,
            _SLOW,
        )
        for side in (logic.below(theirs, mine), logic.below(mine, theirs))
    )
    stand_ins = [[symbol("s", operand.dtype) for operand in reducer.left] for _ in range(3)]
    results = reducer.combine(reducer.combine(stand_ins[0], stand_ins[1]), stand_ins[2])
    actual = dict(
        zip(itertools.chain(*stand_ins), (*before, *reduction.sources, *after), strict=True)
    )
    seeds = [Seed(results[i], TRUE, head) for i, head in heads.items()]
    return [
        Seed(
            *substitute_all(
                [seed.node, logic.all_of([reduction.where, seed.where]), seed.gradient], actual
            )
        )
        for seed in backpropagate(seeds, lambda e: any(map(e.uses, stand_ins[1])))
    ]
