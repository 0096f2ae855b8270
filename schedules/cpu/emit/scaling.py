"""An exponential that ends in AVX-512's `vscalefps`, in place of five instructions.

It has the same bits as the one in `vector_math`, which narrower vectors and other machines get.
"""

from opkiln.dsl.ir.expr import Expr
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.cpu.emit import tir
from opkiln.schedules.cpu.emit.scope import Scope
from opkiln.schedules.cpu.emit.vector_math.exponential import unscaled_exp
from opkiln.schedules.lowering.tir import Value, pure_intrinsic

_LANES = 16
_AS_THE_THREAD_ROUNDS = 4


def is_scaled(scope: Scope, e: Expr) -> bool:
    """Return whether `e` is such an exponential."""
    has_it = scope.shared.machine.has_avx512 and not scope.shared.is_portable
    return e.op is Op.EXP and e.dtype == "float32" and has_it and scope.lanes(e) % _LANES == 0


def exp(scope: Scope, e: Expr) -> Value:
    lanes, dtype = scope.lanes(e), tir.type_name("float32", _LANES)
    operands = [scope.bind(scope.value(part, lanes)) for part in unscaled_exp(e.args[0])]
    flags = tir.number(2**_LANES - 1, "uint16"), tir.number(_AS_THE_THREAD_ROUNDS, "int32")
    results = []
    for first in range(0, lanes, _LANES):
        value, power = (tir.shuffle([each], range(first, first + _LANES)) for each in operands)
        scaled = pure_intrinsic(
            dtype, "llvm.x86.avx512.mask.scalef.ps.512", value, power, value, *flags
        )
        results.append(scope.bind(scaled))
    return tir.shuffle(results, range(lanes))
