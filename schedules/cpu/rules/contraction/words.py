"""A sum of products in the form that a matrix instruction takes.

Some steps of the sum go side by side in a word, and each term becomes the dot product of two words.
The result is a contraction like any other, whose operands are int32.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from opkiln.dsl.dtypes import INTEGERS, itemsize
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ONE, TRUE, ZERO, Expr, Tensor, constant_of, node, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import typical
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import reduce
from opkiln.dsl.ir.rewrite import substitute
from opkiln.dsl.ir.values import const, load, select
from opkiln.schedules.analysis.contractions import Contraction, uses_any
from opkiln.schedules.analysis.narrowing import as_integer, limits, narrowed, range_of
from opkiln.schedules.analysis.strides import principal_offset, stride
from opkiln.schedules.cpu.rules.context import Context
from opkiln.schedules.cpu.rules.contraction import pieces
from opkiln.schedules.interface.instructions import Instruction

_OTHER_SIGN = {"int8": "uint8", "uint8": "int8"}
_SIGN_BITS = 0x80808080
_UNKNOWN_PADDING = 1.1  # of an axis whose extent is known only at run time; a rough estimate


class _Operand(NamedTuple):
    """A factor less `offset`, in an instruction's type: `element`, its top bit perhaps flipped."""

    element: Expr
    offset: int = 0
    flips: bool = False


class InWords(NamedTuple):
    contraction: Contraction
    # If an offset was taken off one factor to make it fit, this stage sums the other.
    sums: Stage | None = None


def in_words(context: Context, contraction: Contraction, row: Instruction) -> InWords | None:
    """Return `contraction` as a sum of DOTs by `row`, or None if that would change its value."""
    reduction, factors = contraction.reduction, contraction.any_factors()
    is_free = reduction.reducer.reorderable and reduction.where is TRUE
    if not (factors and is_free and factors[0].dtype == row.total):
        return None
    if not (
        uses_any(factors[0], contraction.rows) and uses_any(factors[1], contraction.columns)
    ) or not all(factor.reads for factor in factors):
        return None
    # A stored config has no choice of instruction for factors that were too wide for any.
    if row.right_bound and not all(narrowed(factor, "int16") for factor in factors):
        return None
    # The lanes of a vector do not mind which operand is the broadcast one.
    orders = [factors, factors[::-1]] if row.is_on_vectors else [factors]
    can_add_stage = context.is_whole(contraction.store.values, contraction.axes)
    fitting = [
        ((a, b), (left, right))
        for a, b in orders
        if (left := _operand(a, row.left)) and (right := _right_operand(context, b, row))
        if not (left.offset or right.offset)
        or (can_add_stage and not (left.offset and right.offset))
    ]
    if not fitting:
        return None
    ordered, operands = min(fitting, key=lambda option: sum(bool(e.offset) for e in option[1]))
    axis = min(reduction.axes, key=lambda k: _unfitness(k, row.depth, factors))
    axes, words = _words(axis, operands, row)
    term = node(Op.DOT, row.total, (*words, const(0, row.total)), row)
    others = [k for k in reduction.axes if k is not axis]
    dotted = reduction.over([*others, *axes], [term])
    if not dotted.axes:
        return None
    total, sums = dotted.results()[0], None
    for operand, other in zip(operands, ordered[::-1], strict=True):
        if operand.offset:
            value = reduce(Op.ADD, other, reduction.axes)
            own = tuple(a for a in contraction.axes if index.depends_on(value, {a.data}))
            tensor = Tensor("sums", tuple(a.extent for a in own), value.dtype)
            sums, total = (
                Stage((tensor,), own, (value,)),
                total + load(tensor, own) * operand.offset,
            )
    store = contraction.finished([total])
    return InWords(replace(contraction, store=store, node=dotted.node), sums)


def _operand(factor: Expr, dtype: str) -> _Operand | None:
    if (exact := narrowed(factor, dtype)) is not None:
        return _Operand(exact)
    if dtype not in _OTHER_SIGN or factor.dtype not in INTEGERS:
        return None
    if (other := narrowed(factor, _OTHER_SIGN[dtype])) is not None:
        return _Operand(other, limits(other.dtype)[0] - limits(dtype)[0], flips=True)
    offset = range_of(factor)[0] - limits(dtype)[0]
    shifted = narrowed(_minus(factor, offset), dtype)
    return None if shifted is None else _Operand(shifted, offset)


def _right_operand(context: Context, factor: Expr, row: Instruction) -> _Operand | None:
    """Return the operand, which for some instructions must be shown to keep within a bound."""
    if (bound := row.right_bound) is None:
        return _operand(factor, row.right)
    low, high = range_of(factor, context.ranges)
    if high - low > 2 * bound:
        return None
    offset = 0 if -bound <= low and high <= bound else low + bound
    return _Operand(as_integer(_minus(factor, offset), row.right), offset)


def _minus(e: Expr, offset: int) -> Expr:
    """Return `e - offset`, in which a constant zero point cancels."""
    if e.op is Op.SELECT:
        return select(e.args[0], _minus(e.args[1], offset), _minus(e.args[2], offset))
    if e.op in (Op.ADD, Op.SUB) and (constant := constant_of(e.args[1])) is not None:
        return _minus(e.args[0], offset + (constant if e.op is Op.SUB else -constant))
    return e - offset if offset else e


def _unfitness(axis: Expr, depth: int, factors: Sequence[Expr]) -> tuple[float, float]:
    """Rank an axis to take words along: by the padding that it needs, and then by its stride."""
    extent = max(typical(axis.extent), 1)
    padding = math.ceil(extent / depth) * depth / extent
    if axis.extent.op is not Op.CONST:
        padding = max(padding, _UNKNOWN_PADDING)
    steps = (stride(principal_offset(factor), axis) or math.inf for factor in factors)
    return round(padding, 1), min(steps)


def _words(
    axis: Expr, operands: Sequence[_Operand], row: Instruction
) -> tuple[list[Expr], list[Expr]]:
    """Return the axes that replace `axis`, and each operand's word. Steps past the end are 0."""
    width = 4 // itemsize(row.left)
    step = variable(axis.data.name, index.ceildiv(axis.extent, row.depth))
    word = variable("word", row.depth // width)
    axes = [k for k in (step, word) if k.extent is not ONE]
    first = sum((k * n for k, n in ((step, row.depth), (word, width)) if k in axes), ZERO)
    words = []
    for element, _, flips in operands:
        parts = [
            select(logic.below(first + i, axis.extent), substitute(element, {axis: first + i}), 0)
            for i in range(width)
        ]
        words.append(Op.BITXOR(_word(parts), _SIGN_BITS) if flips else _word(parts))
    return axes, words


def _word(parts: Sequence[Expr]) -> Expr:
    """Return the word of `parts`: one read, if they lie side by side in memory."""
    first = parts[0]
    if all(e.op is Op.SELECT and e.args[0] is first.args[0] for e in parts):
        return select(first.args[0], *(_word([e.args[side] for e in parts]) for side in (1, 2)))
    if all(e is const(0, e.dtype) for e in parts):
        return const(0, "int32")
    if first.op is Op.LOAD and first.args:
        (*rest, last), tensor, width = first.args, first.data, len(parts)
        run = [node(Op.LOAD, first.dtype, (*rest, last + i), tensor) for i in range(width)]
        if run == list(parts) and last % width is ZERO and tensor.shape[-1] % width is ZERO:
            return load(_as_words(tensor), (*rest, last // width))
    return pieces.word_of(parts) or node(Op.PACK, "int32", tuple(parts), "word")


@functools.lru_cache(64)
def _as_words(tensor: Tensor) -> Tensor:
    shape = (*tensor.shape[:-1], tensor.shape[-1] // (4 // itemsize(tensor.dtype)))
    return Tensor(tensor.name, shape, "int32", base=tensor)
