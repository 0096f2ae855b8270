"""What both emitters take from TVM's low-level IR. Raw constructors fold nothing."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir.expr import Expr, constant_of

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


def may_be_fused(e: Expr) -> bool:
    """Whether LLVM could skip the rounding of `e`, by fusing it into an addition.

    It makes a product of a division by a power of two. A negation has no rounding to skip.
    """
    if e.dtype not in FLOATS or e.op not in ("mul", "div"):
        return False
    return -1 not in map(constant_of, e.args) if e.op == "mul" else e.args[1].op == "const"


def fenced(value: Value) -> Value:
    """`value`, rounded before any use. TVM lets LLVM fuse all that it can, and has no switch."""
    return tirx.call_llvm_pure_intrin(value.ty.dtype, "llvm.arithmetic.fence", value)
