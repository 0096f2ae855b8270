"""What both emitters take from TVM's low-level IR. Raw constructors fold nothing."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

Value = Any  # a TVM expression

# The operations that are one node on any target, once `rewrites.arithmetic` has had its turn.
NODES = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "div": tirx.Div,
    "divide": tirx.Div,
    "remainder": tirx.Mod,
    "lt": tirx.LT,
    "le": tirx.LE,
    "eq": tirx.EQ,
    "and": tirx.And,
    "or": tirx.Or,
    "bitand": tirx.BitwiseAnd,
    "bitor": tirx.BitwiseOr,
    "bitxor": tirx.BitwiseXor,
    "shift_left": tirx.LShift,
    "shift_right": tirx.RShift,
}


def sequence(statements: Sequence[Any]) -> Any:
    if len(statements) == 1:
        return statements[0]
    return tirx.SeqStmt(list(statements)) if statements else tirx.Evaluate(0)
