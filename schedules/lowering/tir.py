"""What both emitters take from TVM's low-level IR. Raw constructors fold nothing."""

import functools
from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir.expr import Expr, constant_of
from opkiln.dsl.ir.ops import Op

Value = Any  # a TVM expression

# The operations that are one node on any target, once `arithmetic.expand` has had its turn.
NODES = {
    Op.ADD: tirx.Add,
    Op.SUB: tirx.Sub,
    Op.MUL: tirx.Mul,
    Op.DIV: tirx.Div,
    Op.DIVIDE: tirx.Div,
    Op.REMAINDER: tirx.Mod,
    Op.LT: tirx.LT,
    Op.LE: tirx.LE,
    Op.EQ: tirx.EQ,
    Op.AND: tirx.And,
    Op.OR: tirx.Or,
    Op.BITAND: tirx.BitwiseAnd,
    Op.BITOR: tirx.BitwiseOr,
    Op.BITXOR: tirx.BitwiseXor,
    Op.SHIFT_LEFT: tirx.LShift,
    Op.SHIFT_RIGHT: tirx.RShift,
}


def sequence(statements: Sequence[Any]) -> Any:
    if len(statements) == 1:
        return statements[0]
    return tirx.SeqStmt(list(statements)) if statements else tirx.Evaluate(0)


def may_be_fused(e: Expr) -> bool:
    """Return whether LLVM could skip the rounding of `e`, by fusing it into an addition.

    It makes a product of a division by a power of two. A negation has no rounding to skip.
    """
    if e.dtype not in FLOATS or e.op not in (Op.MUL, Op.DIV):
        return False
    return -1 not in map(constant_of, e.args) if e.op is Op.MUL else e.args[1].op is Op.CONST


def fenced(value: Value) -> Value:
    """Force `value` to be rounded before any use. TVM has no switch to stop LLVM from fusing."""
    return pure_intrinsic(value.ty, "llvm.arithmetic.fence", value)


def pure_intrinsic(kind: Any, name: str, *args: Value) -> Value:
    """Return `tirx.call_llvm_pure_intrin`, which is slow as it looks `name` up each time."""
    operation, number = _intrinsic(name)
    return ir.Call(operation, [number, *args], ret_ty=kind)


@functools.cache
def _intrinsic(name: str) -> tuple[Any, Value]:
    call = tirx.call_llvm_pure_intrin("void", name)
    return call.op, call.args[0]
