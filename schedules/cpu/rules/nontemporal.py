"""Choosing the outputs that are stored past the caches.

A plain store first reads its cache line. Where a step moves more than the caches hold, that read
comes from memory, and the line is evicted before anything can use it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, Tensor, terms
from opkiln.dsl.ir.numeric import Assume, typical
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.cpu.rules.context import Context
from opkiln.schedules.cpu.rules.vectorise.nest import has_long_chain
from opkiln.schedules.cpu.statements import Nest, tensors_of
from opkiln.schedules.interface.program import ALIGNMENT

_LEAST_VECTOR = 16  # bytes; x86 has no such store from a narrower one
# These are rough estimates.
_LONG_ROW = 64  # lines, after which one that is written in parts costs little
_SMALL_PART = 4  # an output of under a quarter of the bytes may still be cached for its reader


def past_caches(context: Context, nests: Sequence[Nest], beyond: int) -> list[Nest]:
    """Return a tile's nests, bypassing the caches where their step touches over `beyond` bytes."""
    shared = [tensor for tensor in tensors_of(nests) if tensor not in context.scratch]
    read = {tensor for nest in nests for write in nest.writes for tensor in write.reads}
    outputs = [tensor for tensor in shared if tensor not in read]
    touched = _bytes(shared)
    total, written = (typical(size, Assume.LONG) for size in (touched, _bytes(outputs)))
    if total <= beyond or total > _SMALL_PART * written:
        return list(nests)
    is_narrow = context.machine.vector_bytes < ALIGNMENT
    if is_narrow and len(nests) > 1 and any(has_long_chain(nest.writes) for nest in nests):
        return list(nests)  # that much arithmetic hides the prefetches of its outputs
    suited = {place: _suits(nest, outputs) for place, nest in enumerate(nests)}
    suited = {place: test for place, test in suited.items() if test is not FALSE}
    bypassed = {nests[place].writes[0].data[0] for place in suited}
    condition = logic.all_of([logic.below(beyond, touched), *suited.values()])
    if condition is FALSE or (condition is not TRUE and any(nest.shortcut for nest in nests)):
        return list(nests)

    def changed(place: int, nest: Nest) -> Nest:
        hints = tuple(hint for hint in nest.prefetches if hint.tensor not in bypassed)
        if place not in suited and hints == nest.prefetches:
            return nest
        bypassing = replace(nest, is_nontemporal=place in suited, prefetches=hints)
        return bypassing if condition is TRUE else replace(nest, shortcut=(condition, bypassing))

    return [changed(place, nest) for place, nest in enumerate(nests)]


def _suits(nest: Nest, outputs: Sequence[Tensor]) -> Expr:
    """Return the condition that a nest writes one of `outputs`, in one stream of whole lines."""
    # With several streams, a load at the same place in its page as a store may wait for
    # memory. On a Zen 3 that made a kernel 17 times slower.
    tensor, *others = (tensor for write in nest.writes for tensor in write.data)
    if others or nest.unroll.keys() - {nest.vector} or tensor not in outputs:
        return FALSE
    return _fills_lines(nest, itemsize(tensor.dtype))


def _bytes(tensors: Sequence[Tensor]) -> Expr:
    return sum((index.product(t.shape) * itemsize(t.dtype) for t in tensors), ZERO)


def _fills_lines(nest: Nest, size: int) -> Expr:
    """Return the condition that a nest's rows are whole lines. One in parts is very slow."""
    (offset, guard, *_), vector, line = nest.writes[0].args, nest.vector, ALIGNMENT // size
    if not (vector and nest.lane) or nest.lane.extent.data * size < _LEAST_VECTOR:
        return FALSE
    if guard is not TRUE or index.coefficient(offset, vector) is not ONE:
        return FALSE
    is_long = typical(vector.extent, Assume.SINGLE) >= _LONG_ROW * line
    ends = TRUE if is_long else _is_multiple(vector.extent, math.lcm(line, nest.lane.extent.data))
    return logic.all_of([_is_multiple(offset - vector, line), ends])


def _is_multiple(e: Expr, divisor: int) -> Expr:
    """Return a condition on the sizes alone, under which `e` is a multiple at every point."""
    if not (e.free or e.reads):
        return logic.is_zero(e % divisor)
    if e.op in (Op.MIN, Op.MAX):
        return logic.all_of(_is_multiple(side, divisor) for side in e.args)
    if e.op is Op.PRODUCT:
        return logic.any_of(_is_multiple(factor, divisor) for factor in e.args)
    if e.op is not Op.SUM:
        return FALSE
    coefficients, constant = terms(e)
    parts = [(atom, divisor // math.gcd(c, divisor)) for atom, c in coefficients.items()]
    tests = [_is_multiple(atom, rest) for atom, rest in parts if rest > 1]
    return FALSE if constant % divisor else logic.all_of(tests)
