"""Asking for memory that a later step of the loops will need, while this one computes."""

from collections.abc import Iterable

from tvm import tirx

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import Expr, terms
from opkiln.schedules.cpu.emit import tir
from opkiln.schedules.cpu.emit.scope import Scope
from opkiln.schedules.interface.program import ALIGNMENT

_READ, _DATA = 0, 1
_NEAREST_CACHE, _SECOND_CACHE = 3, 2


def prefetch(scope: Scope, fetches: Iterable[Expr]) -> None:
    """Once for each cache line that `fetches` start in. An address beyond a tensor cannot fault."""
    asked: dict[tuple[object, Expr], int] = {}
    for e in sorted(fetches, key=lambda e: (terms(e.args[0])[1], e.serial)):
        for hint in scope.shared.prefetches:
            _, offset = index.separate(e.args[0], scope.shared.vectors)
            if hint.beside is not e.data or scope.lanes(e) == 1:
                continue
            constant = terms(offset)[1]
            row, line = (hint, offset - constant), ALIGNMENT // itemsize(hint.tensor.dtype)
            if row not in asked or constant - asked[row] >= line:
                asked[row] = constant
                element = tirx.BufferLoad(
                    scope.shared.buffers[hint.tensor], [scope.value(offset + hint.ahead)]
                )
                cache = _NEAREST_CACHE if hint.is_due_soon else _SECOND_CACHE
                options = (tir.number(option, "int32") for option in (_READ, cache, _DATA))
                call = tirx.call_llvm_intrin(
                    "void", "llvm.prefetch", tirx.address_of(element), *options
                )
                scope.statements.append(tirx.Evaluate(call))
