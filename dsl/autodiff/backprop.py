"""Carrying a gradient from the top of an expression down to its loads."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import FALSE, TRUE, Expr, walk
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.values import select


class Seed(NamedTuple):
    """The gradient of `node`: `gradient` where `where` holds, and exactly 0 elsewhere.

    The condition is applied last, so that a branch which is not taken never makes 0 * NaN.
    """

    node: Expr
    where: Expr
    gradient: Expr


def backpropagate(
    seeds: Iterable[Seed],
    is_active: Callable[[Expr], bool],
    stored: Mapping[Expr, Expr] | None = None,
) -> Iterator[Seed]:
    """Yield a seed for each active load or symbol. `stored` maps nodes to loads that hold them."""
    received: dict[Expr, list[Seed]] = {}
    for seed in seeds:
        received.setdefault(seed.node, []).append(seed)
    for e in reversed(list(walk(*received))):
        if e not in received or e.dtype not in FLOATS or not is_active(e):
            continue
        seed = _total(received[e])
        if e.op in (Op.LOAD, Op.SYMBOL):
            yield seed
            continue
        for operand, condition, gradient in _shares(e, seed.gradient, (stored or {}).get(e, e)):
            if (where := logic.all_of([seed.where, condition])) is not FALSE:
                received.setdefault(operand, []).append(Seed(operand, where, gradient))


def _shares(e: Expr, gradient: Expr, result: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Yield each operand of `e` that has a gradient, with the condition and value of its share."""
    if (rule := e.op.row.gradient) is None:
        raise UnsupportedError(
            f"the gradient passes through {e.op}, which has no derivative here; put its operand "
            "behind ops.stop_gradient, or give the operator a defvjp"
        )
    for operand, share in zip(e.args, rule(gradient, result, *e.args), strict=True):
        if share is not None:
            yield operand, *(share if isinstance(share, tuple) else (TRUE, share))


def _total(seeds: Sequence[Seed]) -> Seed:
    shared = [
        c
        for c in logic.conjuncts(seeds[0].where)
        if all(c in logic.conjuncts(s.where) for s in seeds)
    ]
    own = [
        logic.all_of(c for c in logic.conjuncts(seed.where) if c not in shared) for seed in seeds
    ]
    parts = [
        select(condition, seed.gradient, 0) for condition, seed in zip(own, seeds, strict=True)
    ]
    where = logic.all_of([*shared, logic.any_of(own)])
    return Seed(seeds[0].node, where, functools.reduce(Expr.__add__, parts))
