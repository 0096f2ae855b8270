"""From TVM's expression nodes to ours."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import te

from opkiln.dsl.dtypes import FLOATS, HALVES, SUPPORTED
from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.bounds import greatest, least
from opkiln.dsl.ir.expr import INDEX, Expr, Tensor, constant_of, integer, node
from opkiln.dsl.ir.ops import INTRINSICS, MATH, Op
from opkiln.dsl.ir.values import (
    apply,
    cast,
    const,
    is_nan,
    load,
    reinterpret,
    select,
    working_dtype,
)
from opkiln.dsl.te.nodes import dtype_of, operands

BINARY = {
    "Add": Op.ADD,
    "Sub": Op.SUB,
    "Mul": Op.MUL,
    "Div": Op.DIV,
    "Mod": Op.TRUNCMOD,
    "FloorDiv": Op.FLOORDIV,
    "FloorMod": Op.FLOORMOD,
    "Min": Op.MIN,
    "Max": Op.MAX,
    "LShift": Op.SHL,
    "RShift": Op.SHR,
    "BitwiseAnd": Op.BITAND,
    "BitwiseOr": Op.BITOR,
    "BitwiseXor": Op.BITXOR,
}
_COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "LT": lambda a, b: Op.LT(a, b),
    "LE": lambda a, b: Op.LE(a, b),
    "GT": lambda a, b: Op.LT(b, a),
    "GE": lambda a, b: Op.LE(b, a),
    "EQ": lambda a, b: Op.EQ(a, b),
    "NE": lambda a, b: logic.negate(Op.EQ(a, b)),
}
_ON_TRUTHS: dict[Op, Callable[[Expr, Expr], Expr]] = {
    **dict.fromkeys((Op.BITAND, Op.MIN, Op.MUL), lambda a, b: logic.all_of([a, b])),
    **dict.fromkeys((Op.BITOR, Op.MAX, Op.ADD), lambda a, b: logic.any_of([a, b])),
    Op.BITXOR: lambda a, b: logic.negate(Op.EQ(a, b)),
}
_POSITION_DTYPES = ("int32", "int64")
_LARGEST_PRODUCT_POWER = 8
# Beyond this a number is taken for a hash's or a sentinel's, where wrapping around matters.
_LARGEST_POSITION = 2**40


class ExpressionReader:
    """Reads the expressions of one stage.

    te makes float32 of whatever comes from Python's floats and integers alone. If the declaration
    `has_float64` inputs, such a value is read as float64, and rounded where it meets a float32.
    """

    def __init__(
        self,
        stage: str,
        tensor_of: Callable[[te.Tensor], Tensor],
        free_variable: Callable[[Any], Expr],
        *,
        rounds: bool = True,
        has_float64: bool = False,
    ) -> None:
        self.stage, self.tensor_of, self.free_variable = stage, tensor_of, free_variable
        self.rounds = rounds  # whether a cast down to a narrower type does
        self.has_float64 = has_float64
        self.variables: dict[Any, Expr] = {}
        self._read_before: dict[int, tuple[Any, Expr]] = {}
        self._placed_before: dict[int, tuple[Any, Expr]] = {}

    def value(self, e: Any) -> Expr:
        """Read `e` in its working dtype."""
        return cast(self.exact(e), working_dtype(self._dtype(e)))

    def exact(self, e: Any) -> Expr:
        """Read `e` in the widest form that it has: perhaps an index, or float64 for a float32."""
        if e.__chandle__() not in self._read_before:
            self._read_before[e.__chandle__()] = (e, self._convert(e))
        return self._read_before[e.__chandle__()][1]

    def stored(self, e: Any) -> Expr:
        """Read `e` as the value of a stage, which keeps a float's digits for later stages."""
        return self.exact(e) if dtype_of(e) in FLOATS else self.value(e)

    def position(self, e: Any) -> Expr:
        """Read `e` as an index. Arithmetic on data becomes index arithmetic if that is the same."""
        if e.__chandle__() not in self._placed_before:
            self._placed_before[e.__chandle__()] = (e, self._position(e))
        return self._placed_before[e.__chandle__()][1]

    def _position(self, e: Any) -> Expr:
        plain, kind = self.exact(e), type(e).__name__
        if plain.dtype in FLOATS:
            raise self._refusal("uses a floating-point number as an index; cast it to an integer")
        if plain.dtype in _POSITION_DTYPES:
            if kind == "Cast" and dtype_of(e.value) in ("int32", plain.dtype):
                return self.position(e.value)
            if kind == "Select" or (kind == "Call" and e.op.name.endswith("if_then_else")):
                condition, a, b = operands(e)
                return select(self.value(condition), self.position(a), self.position(b))
            if kind in BINARY:
                a, b = self.position(e.a), self.position(e.b)
                result = _on_indices(BINARY[kind], a, b)
                if result is not None and _never_wraps(BINARY[kind], a, b, result, plain.dtype):
                    return result
        return cast(plain, INDEX)

    def _alike(self, *parts: Any) -> list[Expr]:
        """Read operands in one dtype: the first's, or float64 if they all have it."""
        if all(self.exact(part).dtype == "float64" for part in parts):
            return [self.exact(part) for part in parts]
        return [cast(self.exact(part), working_dtype(self._dtype(parts[0]))) for part in parts]

    def _number_dtype(self, dtype: str) -> str:
        """Return the dtype to compute in, for a constant or an integer that te has made `dtype`."""
        return "float64" if dtype == "float32" and self.has_float64 else working_dtype(dtype)

    def _convert(self, e: Any) -> Expr:
        kind = type(e).__name__
        if kind == "Var":
            return self.variables[e] if e in self.variables else self.free_variable(e)
        if kind == "Call":
            return self._call(e)
        if kind in _COMPARISONS:
            return self._compare(e, _COMPARISONS[kind])
        if kind in BINARY:
            return self._binary(e, BINARY[kind])
        if kind in ("IntImm", "FloatImm"):
            dtype = self._dtype(e)
            return const(e.value, INDEX if dtype in _POSITION_DTYPES else self._number_dtype(dtype))
        if kind in ("And", "Or"):
            return (logic.all_of if kind == "And" else logic.any_of)(
                [self.value(e.a), self.value(e.b)]
            )
        if kind in ("Not", "BitwiseNot"):
            a = self.value(e.a)
            return logic.negate(a) if a.dtype == "bool" else Op.BITXOR(a, -1)
        if kind == "Select":
            return self._select(e)
        if kind == "Cast":
            return self._cast(e.value, self._dtype(e))
        if kind == "Let":
            self.variables[e.var] = self.exact(e.value)
            return self.exact(e.body)
        if kind == "Reduce":
            raise self._refusal("has a reduction inside an expression; give it a stage of its own")
        raise self._refusal(f"uses a {kind} node; write it with scalar te arithmetic")

    def _binary(self, e: Any, op: Op) -> Expr:
        dtype = self._dtype(e)
        op = (
            {Op.DIV: Op.TRUNCDIV}.get(op, op)
            if dtype not in FLOATS
            else {Op.TRUNCMOD: Op.FMOD}.get(op, op)
        )
        if dtype in FLOATS and op in (Op.FLOORDIV, Op.FLOORMOD):
            raise self._refusal(f"applies {type(e).__name__} to floats; use te.floor(a / b)")
        a, b = self.exact(e.a), self.exact(e.b)
        if a.dtype == b.dtype == INDEX and (result := _on_indices(op, a, b)) is not None:
            return result
        a, b = self._alike(e.a, e.b)
        if dtype != "bool":
            return apply(op, a, b)
        if op not in _ON_TRUTHS:
            raise self._refusal(f"applies {type(e).__name__} to booleans; cast them to integers")
        return _ON_TRUTHS[op](a, b)

    def _compare(self, e: Any, compare: Callable[[Expr, Expr], Expr]) -> Expr:
        sides = self.exact(e.a), self.exact(e.b)
        if all(abs(constant_of(side) or 0) <= _LARGEST_POSITION for side in sides) and any(
            side.dtype == INDEX for side in sides
        ):
            return compare(self.position(e.a), self.position(e.b))
        a, b = self._alike(e.a, e.b)
        return compare(cast(a, "int32"), cast(b, "int32")) if a.dtype == "bool" else compare(a, b)

    def _select(self, e: Any) -> Expr:
        condition, a, b = operands(e)
        read = self.exact if self.exact(a).dtype == self.exact(b).dtype else self.value
        return select(self.value(condition), read(a), read(b))

    def _cast(self, operand: Any, dtype: str) -> Expr:
        source = self.exact(operand)
        if source.dtype == INDEX and dtype in _POSITION_DTYPES:
            return source
        if source.op is Op.CONST and dtype_of(operand) == dtype:
            return source
        is_size = not (source.reads or source.free)  # or a constant, or a formula of them
        if dtype == "float64" and is_size and not self.has_float64:
            source = self._in_float64(operand)  # such as 1.0 / n, beside a value that was widened
        is_wide_number = source.dtype == "float64" and (is_size or not self.rounds)
        is_number = dtype_of(operand) not in FLOATS or is_wide_number
        result = cast(source, self._number_dtype(dtype) if is_number else working_dtype(dtype))
        # A count stays exact, so that a mean of many halves can divide by it.
        is_data = source.reads or (source.dtype in FLOATS and source.op is not Op.CONST)
        if dtype in HALVES and is_data and self.rounds and not _is_rounded(result, dtype):
            return node(Op.ROUNDED, result.dtype, (result,), dtype)
        return result

    def _in_float64(self, e: Any) -> Expr:
        reader = ExpressionReader(self.stage, self.tensor_of, self.free_variable, has_float64=True)
        reader.variables = self.variables
        return reader.exact(e)

    def _call(self, e: Any) -> Expr:
        name = getattr(e.op, "name", "a function").rpartition(".")[2]
        if name == "tensor_load":
            return load(self.tensor_of(e.args[0]), [self.position(i) for i in operands(e)])
        if name == "if_then_else":
            return self._select(e)
        if name == "likely":
            return self.exact(e.args[0])
        if name == "reinterpret":
            return self._reinterpret(e.args[0], self._dtype(e))
        if name not in (*INTRINSICS, *_COMPOSED):
            raise self._refusal(
                f"calls {name}, which is not supported; write it with te's arithmetic and "
                f"{', '.join(MATH)}"
            )
        if name in _COMPOSED:
            return _COMPOSED[name](*map(self.stored, e.args))
        op, args = INTRINSICS[name], self._alike(*e.args)
        if name not in MATH:
            return cast(op(*args), dtype_of(e))
        if args[0].dtype not in FLOATS:
            raise self._refusal(f"applies {name} to {args[0].dtype}; cast it to a floating type")
        result = (_as_products(*args) if op is Op.POW else None) or op(*args)
        return (
            result
            if dtype_of(e) == dtype_of(e.args[0])
            else cast(result, working_dtype(dtype_of(e)))
        )

    def _reinterpret(self, operand: Any, dtype: str) -> Expr:
        stored = cast(self.value(operand), dtype_of(operand))
        return cast(reinterpret(stored, dtype), working_dtype(dtype))

    def _dtype(self, e: Any) -> str:
        if dtype_of(e) not in SUPPORTED:
            raise self._refusal(f"computes in {dtype_of(e)}; allowed are {', '.join(SUPPORTED)}")
        return dtype_of(e)

    def _refusal(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"stage {self.stage} {what}")


def _is_rounded(e: Expr, half: str) -> bool:
    return (e.op is Op.ROUNDED and e.data == half) or (e.op is Op.CAST and e.args[0].dtype == half)


def _never_wraps(op: Op, a: Expr, b: Expr, result: Expr, dtype: str) -> bool:
    """Return whether an operation on data gives as an index what it gives in `dtype`."""
    limit = min(np.iinfo(dtype).max, _LARGEST_POSITION)
    if all(-limit - 1 <= least(e) and greatest(e) <= limit for e in (a, b, result)):
        return True
    data, other = (a, b) if a.reads else (b, a)
    if other.reads or abs(constant_of(other) or 0) > limit:
        return False
    # With an axis or a size in it, a sum is arithmetic on positions, which is 64-bit.
    return op in (Op.MIN, Op.MAX) or (
        op in (Op.ADD, Op.SUB) and (other.op is not Op.CONST or data.op is not Op.CAST)
    )


def _on_indices(op: Op, a: Expr, b: Expr) -> Expr | None:
    """Return an integer operation as index arithmetic, if it can be written so."""
    if op in (Op.ADD, Op.SUB, Op.MUL, Op.FLOORDIV, Op.FLOORMOD, Op.MIN, Op.MAX):
        return apply(op, a, b)
    if op in (Op.DIV, Op.TRUNCDIV, Op.TRUNCMOD) and least(b) >= 0:
        quotient = select(logic.not_negative(a), a // b, -(-a // b))
        if op is not Op.TRUNCMOD:
            return quotient
        return a % b if least(a) >= 0 else a - quotient * b if least(b) > 0 else None
    amount = constant_of(b)
    if op in (Op.SHL, Op.SHR) and amount in range(31):
        return a * 2**amount if op is Op.SHL else a // 2**amount
    if op is Op.BITAND and amount is not None and amount >= 0 and amount & (amount + 1) == 0:
        return index.floormod(a, integer(amount + 1))
    return None


def _as_products(base: Expr, exponent: Expr) -> Expr | None:
    """Return a small whole power as products, which are faster and at least as exact."""
    count = constant_of(exponent)
    if count not in range(-2, _LARGEST_PRODUCT_POWER + 1):
        return None
    factor = base if count >= 0 else 1 / base
    return functools.reduce(Expr.__mul__, [factor] * abs(int(count)), const(1, base.dtype))


def _ldexp(x: Expr, exponent: Expr) -> Expr:
    """Scale in three steps, as the power of two may be out of range where the result is not."""
    reach = 3 * (np.finfo(x.dtype).maxexp - 3)
    n = Op.MAX(Op.MIN(cast(exponent, x.dtype), reach), -reach)
    third = Op.TRUNC(n / 3)
    return x * Op.EXP2(third) * Op.EXP2(third) * Op.EXP2(n - third * 2)


def _is_finite(x: Expr) -> Expr:
    return Op.LT(Op.FABS(x), float("inf")) if x.dtype in FLOATS else const(1, "bool")


_COMPOSED: dict[str, Callable[..., Expr]] = {
    "isnan": is_nan,
    "isfinite": _is_finite,
    "isinf": lambda x: logic.all_of([logic.negate(_is_finite(x)), logic.negate(is_nan(x))]),
    "nearbyint": lambda x: Op.ROUND(x),
    "ldexp": _ldexp,
}
