"""A value in a narrower type than the one it is computed in, where that loses nothing."""

from collections.abc import Mapping

import numpy as np

from opkiln.dsl.dtypes import HALVES, INTEGERS
from opkiln.dsl.ir.expr import Expr, Tensor
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.values import cast, const, select

Range = tuple[int, int]  # the least and the greatest value


def narrowed(e: Expr, dtype: str) -> Expr | None:
    """Return `e` as `dtype`, a half type or an integer type, if that is sure to hold it."""
    if e.dtype == dtype:
        return e
    if dtype in HALVES:
        return _as_half(e, dtype)
    if e.dtype not in INTEGERS or dtype not in INTEGERS:
        return None
    (low, high), (least, greatest) = range_of(e), limits(dtype)
    return as_integer(e, dtype) if least <= low and high <= greatest else None


def _as_half(e: Expr, dtype: str) -> Expr | None:
    if e.dtype != "float32":
        return None
    if e.op is Op.CAST and e.args[0].dtype == dtype:
        return e.args[0]
    if e.op is Op.CAST and e.args[0].dtype in ("int8", "uint8"):
        return cast(e, dtype)
    if e.op is Op.ROUNDED and e.data == dtype:
        return cast(e.args[0], dtype)
    if e.op is Op.CONST and e.data == 0:
        return const(e.data, dtype)
    if e.op is Op.SELECT:
        a, b = _as_half(e.args[1], dtype), _as_half(e.args[2], dtype)
        return select(e.args[0], a, b) if a and b else None
    return None


def as_integer(e: Expr, dtype: str) -> Expr:
    """Return `e` cast to `dtype`, with any selection outermost."""
    if e.op is Op.SELECT:
        return select(e.args[0], *(as_integer(side, dtype) for side in e.args[1:]))
    return cast(e, dtype)


def limits(dtype: str) -> Range:
    return (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def range_of(e: Expr, known: Mapping[Tensor, Range] | None = None) -> Range:
    """Return bounds on an integer value. Those that are `known` of a tensor must include 0."""
    found, whole = _unwrapped_range(e, known or {}), limits(e.dtype)
    return found if found and whole[0] <= found[0] and found[1] <= whole[1] else whole


def _unwrapped_range(e: Expr, known: Mapping[Tensor, Range]) -> Range | None:
    if e.op is Op.LOAD:
        return known.get(e.data)
    if e.op is Op.CONST:
        return e.data, e.data
    if e.op is Op.CAST:
        return range_of(e.args[0], known) if e.args[0].dtype in (*INTEGERS, "bool") else None
    if e.op not in (Op.SELECT, Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX, Op.BITAND, Op.SHR):
        return None
    (a, b), (c, d) = (range_of(arg, known) for arg in e.args[-2:])
    if e.op is Op.SELECT:
        return min(a, c), max(b, d)
    if e.op is Op.BITAND:
        masks = [high for low, high in ((a, b), (c, d)) if low >= 0]
        return (0, min(masks)) if masks else None
    if e.op is Op.SHR:
        return (a >> c, b >> c) if 0 <= c == d < 64 else (min(a, 0), max(b, 0))
    assert e.op.row.numpy is not None
    corners = e.op.row.numpy(np.array([[a], [b]], object), np.array([c, d], object))
    return corners.min(), corners.max()
