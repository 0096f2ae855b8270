"""A float32 that takes one of sixteen values, as one AVX-512 permutation of a register of them.

So it is with a weight of four bits, whether it is a number or a place in a codebook.
"""

from collections.abc import Sequence

from opkiln.dsl.dtypes import INTEGERS
from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import TRUE, Expr, constant_of, integer
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.analysis.narrowing import range_of
from opkiln.schedules.cpu.emit import tir
from opkiln.schedules.cpu.emit.scope import Scope
from opkiln.schedules.lowering.memory import fetch
from opkiln.schedules.lowering.tir import Value, pure_intrinsic

_ENTRIES = 16


def looked_up(scope: Scope, e: Expr) -> Value | None:
    """Return `e` from a table, if it is such a value."""
    if e.op not in (Op.CAST, Op.FETCH) or e.dtype != "float32":
        return None
    if (
        not scope.shared.machine.has_avx512
        or scope.shared.is_portable
        or scope.lanes(e) != _ENTRIES
    ):
        return None
    return _converted(scope, e.args[0]) if e.op is Op.CAST else _gathered(scope, e)


def _converted(scope: Scope, number: Expr) -> Value | None:
    if number.dtype not in INTEGERS:
        return None
    (low, high), shift = range_of(number), 0
    if not 1 < high - low < _ENTRIES or max(-low, high) > 1 << 24:
        return None
    # The permutation looks at the last four bits, so it takes the place of these steps too.
    while number.op in (Op.ADD, Op.SUB) and (term := constant_of(number.args[1])) is not None:
        number, shift = number.args[0], shift + (term if number.op is Op.ADD else -term)
    if number.op is Op.BITAND and constant_of(number.args[1]) == _ENTRIES - 1:
        number = number.args[0]
    values = [float(low + (place + shift - low) % _ENTRIES) for place in range(_ENTRIES)]
    return _permuted(scope, [tir.number(value, "float32") for value in values], number)


def _gathered(scope: Scope, read: Expr) -> Value | None:
    (position, guard), size = read.args, constant_of(index.product(read.data.shape))
    is_small = size is not None and 0 < size <= _ENTRIES and read.data not in scope.shared.written
    if not (is_small and position.reads and guard is TRUE):
        return None
    places = (integer(place % size) for place in range(_ENTRIES))
    return _permuted(scope, [scope.value(fetch(read.data, place)) for place in places], position)


def _permuted(scope: Scope, entries: Sequence[Value], position: Expr) -> Value:
    table = scope.bind(tir.shuffle(entries, range(_ENTRIES)))
    places = tir.convert(scope.value(position, _ENTRIES), "int32")
    dtype = tir.type_name("float32", _ENTRIES)
    return pure_intrinsic(dtype, "llvm.x86.avx512.permvar.sf.512", table, places)
