"""Reductions over a vector's lanes, by shuffles: of all of them, or of those up to each."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import Expr, find, symbol, tokens
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reducer, Reduction
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.schedules.cpu.emit import tir
from opkiln.schedules.cpu.emit.scope import Scope
from opkiln.schedules.lowering.tir import Value


def applies(scope: Scope, e: Expr) -> bool:
    reduction = Reduction.of(e)
    return reduction.axes == (scope.shared.lane,) or _direction(scope, reduction) != 0


def emit(scope: Scope, nodes: Sequence[Expr]) -> None:
    """Compute some reductions. If there are several, they are totals with one reducer."""
    reductions = [Reduction.of(e) for e in nodes]
    direction = _direction(scope, reductions[0])
    made = [_running(scope, reductions[0], direction)] if direction else _totals(scope, reductions)
    for e, results in zip(nodes, made, strict=True):
        for i, value in enumerate(results):
            scope.known[e, Op.RESULT, i] = scope.bind(value)


def emit_totals(scope: Scope, roots: Sequence[Expr]) -> None:
    """Compute together the totals over all lanes that have a reducer in common."""
    groups: dict[tuple[Scope, Reducer], list[Expr]] = defaultdict(list)
    for e in find(Op.REDUCE, *roots, skip=(Op.REDUCE,)):
        reduction, home = Reduction.of(e), scope.home(e)
        if reduction.axes == (scope.shared.lane,) and (e, Op.RESULT, 0) not in home.known:
            groups[home, reduction.reducer].append(e)
    for (home, _), members in groups.items():
        if len(members) > 1:
            home.neighbours = scope.neighbours
            emit(home, members)


def _direction(scope: Scope, reduction: Reduction) -> int:
    """Return 1 if each lane folds a vector's terms up to its own, -1 if from its own on, else 0."""
    lane, axis = scope.shared.lane, reduction.axes[0]
    if lane is None or len(reduction.axes) > 1 or axis.extent is not lane.extent or axis is lane:
        return 0
    if not reduction.reducer.reorderable or any(scope.lanes(e) > 1 for e in reduction.sources):
        return 0
    return next((d for d in (1, -1) if reduction.where is logic.not_negative((lane - axis) * d)), 0)


def _totals(scope: Scope, reductions: Sequence[Reduction]) -> list[list[Value]]:
    """Fold each vector's halves together until one lane holds its result.

    A fold frees half of the lanes, so two vectors go through it as one.
    """
    lanes, reducer = reductions[0].axes[0].extent.data, reductions[0].reducer
    vectors = [[scope.value(v, lanes) for v in replace(r, axes=()).results()] for r in reductions]
    places = [(i, 0) for i in range(len(vectors))]  # each result's vector and lane
    for distance in (lanes >> step for step in range(1, lanes.bit_length())):
        near = [i + (lanes - distance) * bool(i & distance) for i in range(lanes)]
        far, swapped = [i + distance for i in near], [i ^ distance for i in range(lanes)]
        folded = []
        for a, b in itertools.zip_longest(vectors[::2], vectors[1::2]):
            sources = list(zip(a, b, strict=True) if b else zip(a))
            left = [scope.bind(tir.shuffle(source, near)) for source in sources] if b else a
            right = [scope.bind(tir.shuffle(source, far if b else swapped)) for source in sources]
            folded.append(_combined(scope, reducer, left, right))
        vectors, places = folded, [(i // 2, lane + i % 2 * distance) for i, lane in places]
    return [[tir.shuffle([value], [lane]) for value in vectors[i]] for i, lane in places]


def _running(scope: Scope, reduction: Reduction, direction: int) -> list[Value]:
    """Fold each half's total into the half after it, for halves of 1, 2, 4 lanes and so on.

    This is Sklansky's order. In it, a running sum of terms that are not negative never falls.
    """
    lane, (axis,) = scope.shared.lane, reduction.axes
    assert lane is not None
    lanes = lane.extent.data
    order = range(lanes)[::direction]  # its own inverse
    values = [scope.value(v, lanes) for v in substitute_all(reduction.sources, {axis: lane})]
    identity = [scope.value(e, lanes) for e in reduction.reducer.identity]
    in_register = scope.shared.machine.lanes(itemsize(reduction.sources[0].dtype))
    for half in (1 << step for step in range(lanes.bit_length() - 1)):
        picks = [order[i // half * half - 1] if i & half else lanes for i in order]
        ends = [scope.bind(tir.shuffle(pair, picks)) for pair in zip(values, identity, strict=True)]
        folded = _combined(scope, reduction.reducer, ends, values)
        if half >= in_register:  # whole registers stay as they are, and LLVM drops their work
            kept = [i + lanes * (pick == lanes) for i, pick in enumerate(picks)]
            folded = [scope.bind(tir.shuffle(p, kept)) for p in zip(folded, values, strict=True)]
        values = folded
    return values


def _combined(
    outside: Scope, reducer: Reducer, left: Sequence[Value], right: Sequence[Value]
) -> list[Value]:
    operands = [symbol("half", part.dtype) for part in reducer.left * 2]
    outside.shared.vectors.update(tokens(operands))
    scope = outside.child({s.data: v for s, v in zip(operands, [*left, *right], strict=True)})
    folded = reducer.combine(operands[: reducer.arity], operands[reducer.arity :])
    values = [scope.value(value, tir.lanes_of(left[0])) for value in folded]
    outside.statements += scope.statements
    return values
