"""A float32 as three bfloat16 pieces, for an instruction that is quick enough to take all three."""

from collections.abc import Sequence

from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import Expr, constant_of
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.values import cast, const, is_nan, reinterpret, select
from opkiln.schedules.analysis.gaps import is_masked

PIECES = 3  # of 8 significant bits each
_UPPER_HALF = 0xFFFF0000


def piece_of(value: Expr, piece: Expr) -> Expr:
    """Return the piece of that number, as a float32. The pieces add up to `value` exactly."""

    def leading(e: Expr) -> Expr:
        return reinterpret(Op.BITAND(reinterpret(e, "uint32"), _UPPER_HALF), "float32")

    rest = value - leading(value)
    rest = select(is_nan(rest), 0, rest)  # an infinity or a NaN is all in the first piece
    later = select(logic.is_zero(piece - 1), rest, rest - leading(rest))
    return cast(_upper_half(select(logic.is_zero(piece), value, later)), "float32")


def word_of(parts: Sequence[Expr]) -> Expr | None:
    """Return the word of two pieces, which unlike other elements need no shuffle."""
    low, high = map(_whole, parts[:2])
    if low is None or high is None:
        return None
    return reinterpret(Op.BITOR(Op.SHIFT_RIGHT(low, 16), Op.BITAND(high, _UPPER_HALF)), "int32")


def _upper_half(value: Expr) -> Expr:
    bits = Op.SHIFT_RIGHT(reinterpret(value, "uint32"), 16)
    return reinterpret(cast(bits, "uint16"), "bfloat16")


def _whole(e: Expr) -> Expr | None:
    """Return the bits of the float32 that `e` is the upper half of, if it was made so."""
    if is_masked(e) and (bits := _whole(e.args[1])):
        return select(e.args[0], bits, 0)
    if e.dtype == "bfloat16" and constant_of(e) == 0:
        return const(0, "uint32")
    source = e
    for op in (Op.REINTERPRET, Op.CAST, Op.SHIFT_RIGHT, Op.REINTERPRET):
        if source.op is not op:
            return None
        source = source.args[0]
    return (
        reinterpret(source, "uint32")
        if source.dtype == "float32" and _upper_half(source) is e
        else None
    )
