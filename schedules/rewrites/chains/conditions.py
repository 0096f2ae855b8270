"""Bringing out conditions: those on indices in a mask of whole tensors, and a sum's own."""

from collections.abc import Sequence
from dataclasses import replace

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir import logic
from opkiln.dsl.ir.bounds import bounds
from opkiln.dsl.ir.expr import INDEX, Expr, constant_of
from opkiln.dsl.ir.factors import Product
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Dtypes, Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import rebuild, transform
from opkiln.dsl.ir.values import cast, const, is_nan

_ARITHMETIC = (Op.ADD, Op.SUB, Op.MUL, Op.FLOORDIV, Op.FLOORMOD, Op.MIN, Op.MAX)
_LARGEST_NUMBER = 2**20  # a larger one may be a hash's, where wrapping around matters
_EXACT_IN_FLOAT32 = 2**24


def on_indices(roots: Sequence[Expr]) -> list[Expr]:
    """Rewrite masks such as `arange(n)[:, None] - arange(n) < 0` and `tril(ones) == 0`."""
    return transform(roots, lambda e: _as_index(e) or _by_cases(e))


def without_zero_terms(stage: Stage) -> Stage:
    """Turn a gradient's guard against 0 times infinity into a condition on the terms of its sum.

    The guard reads the whole term, and so hides that the sum is a matrix product.
    """
    if len(stage.values) > 1 or stage.values[0].op is not Op.RESULT:
        return stage
    reduction = Reduction.of(stage.values[0])
    if reduction.reducer.kind is not Op.ADD or reduction.sources[0].op is not Op.SELECT:
        return stage
    guard, zero, term = reduction.sources[0].args
    if constant_of(zero) != 0 or term.dtype not in FLOATS:
        return stage
    for factor, divides in Product.of(term).factors:
        if divides or factor.free == term.free:
            continue
        if set(logic.conjuncts(guard)) == {is_nan(term), Op.EQ(factor, 0)}:
            where = logic.all_of([reduction.where, logic.negate(Op.EQ(factor, 0))])
            return replace(stage, values=replace(reduction, sources=(term,), where=where).results())
    return stage


def _position(e: Expr) -> Expr | None:
    """Return the index that the number `e` equals, if there is one."""
    if e.op is Op.CONST and e.dtype not in (INDEX, "bool"):
        is_small = abs(e.data) <= _LARGEST_NUMBER and e.data == int(e.data)
        return const(int(e.data), INDEX) if is_small else None
    if e.op is not Op.CAST or (source := e.args[0]).dtype != INDEX or source.reads:
        return None
    is_short = max(map(abs, bounds(source))) <= _EXACT_IN_FLOAT32
    is_exact = e.dtype == "int64" or (is_short and e.dtype in ("int32", "float32", "float64"))
    return source if is_exact else None


def _as_index(e: Expr) -> Expr | None:
    is_comparison = e.op.row.dtypes is Dtypes.COMPARE
    if not (is_comparison or (e.op in _ARITHMETIC and e.dtype in ("int32", "int64"))):
        return None
    a, b = map(_position, e.args)
    is_known = [side is not None and side.op is not Op.CONST for side in (a, b)]
    if is_comparison and any(is_known) and e.args[0].dtype not in FLOATS:
        # Data, such as a length, may be compared with a position as an index too.
        a, b = (side or cast(arg, INDEX) for side, arg in zip((a, b), e.args, strict=True))
    if a is None or b is None or not any(is_known):
        return None
    if e.op is Op.MUL and all(is_known):
        return None
    return e.op(a, b) if is_comparison else cast(e.op(a, b), e.dtype)


def _by_cases(e: Expr) -> Expr | None:
    """Apply an operation with constants to both sides of a choice between constants."""
    if e.op is Op.SELECT and e.dtype == "bool":
        test, a, b = e.args
        return logic.any_of([logic.all_of([test, a]), logic.all_of([logic.negate(test), b])])
    varying = [arg for arg in e.args if arg.op is not Op.CONST]
    is_folded = e.op.row.dtypes is Dtypes.COMPARE or e.op in (Op.ADD, Op.SUB, Op.MUL, Op.CAST)
    if not is_folded or len(varying) != 1:
        return None
    (choice,) = varying
    if choice.op is Op.CAST and choice.args[0].dtype == "bool" and choice.dtype != INDEX:
        choice = Op.SELECT(choice.args[0], const(1, choice.dtype), 0)
    if choice.op is not Op.SELECT or any(side.op is not Op.CONST for side in choice.args[1:]):
        return None
    a, b = (
        rebuild(e, [side if arg is varying[0] else arg for arg in e.args])
        for side in choice.args[1:]
    )
    chosen = Op.SELECT(choice.args[0], a, b)
    return _by_cases(chosen) or chosen if e.dtype == "bool" else chosen
