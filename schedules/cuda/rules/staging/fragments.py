"""The choice of a matrix instruction, and where a warp's threads hold its totals."""

from collections.abc import Iterable
from typing import NamedTuple

from opkiln.dsl.ir.expr import Expr, Tensor
from opkiln.dsl.ir.values import is_nan
from opkiln.schedules.analysis.narrowing import narrowed
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.interface.gpu import WARP
from opkiln.schedules.interface.grid import first_level
from opkiln.schedules.interface.instructions import GPU, Instruction
from opkiln.schedules.lowering.memory import fetch

SIDE = 16  # of a fragment, which is the totals of two instructions side by side
HELD = SIDE**2 // WARP  # by each thread
QUAD = 4  # threads that share a row


class Operands(NamedTuple):
    """Two factors in the types that `instruction` takes."""

    instruction: Instruction
    left: Expr
    right: Expr


def instructions(context: Context) -> list[Instruction]:
    return [row for row in GPU if first_level(row) <= context.gpu.level]


def for_tensor_cores(context: Context, left: Expr, right: Expr) -> Operands | None:
    """Return the factors as an instruction takes them. Only under tf32 does that round them."""
    for row in instructions(context):
        if row.total != left.dtype:
            continue
        if row.left == "tf32":
            if context.limits.tf32:
                return Operands(row, left, right)
        elif (a := narrowed(left, row.left)) and (b := narrowed(right, row.right)):
            return Operands(row, a, b)
    return None


def held_at(row: Expr | int, column: Expr | int) -> Expr | int:
    """Return the position, among a thread's totals, of its first or second row and a column.

    A thread has four columns in each fragment.
    """
    return column // 2 * 4 + row * 2 + column % 2


def own_row(thread: Expr, row: Expr | int, is_interleaved: bool = False) -> Expr:
    """Return the place in a fragment of a thread's first or second row."""
    group = thread % WARP // QUAD
    return group * 2 + row if is_interleaved else group + row * 8


def own_column(thread: Expr, column: Expr | int, is_interleaved: bool = False) -> Expr:
    """Return the place, in a row of fragments, of one of a thread's columns."""
    pair = thread % QUAD * 2 + column % 2
    if is_interleaved:
        return pair * 2 + column // 4 * SIDE + column // 2 % 2
    return pair + column // 2 * 8


def has_nan(totals: Tensor, places: Iterable[Expr | int] | None = None) -> Expr:
    """Return the condition that one of a thread's totals, or of those at `places`, is NaN."""
    chosen = range(totals.shape[0].data) if places is None else places
    first, *others = (fetch(totals, place) for place in chosen)
    return is_nan(sum(others, first))
