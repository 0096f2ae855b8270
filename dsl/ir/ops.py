"""The table of operations: all that the compiler knows about each, apart from how to emit it.

Every operation is total. A load outside its tensor gives some value and touches no memory, and an
integer division by zero gives 0. So both sides of a select may be computed.
"""

import enum
import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from opkiln.dsl.ir.expr import Expr

# What an operand receives: nothing, a value, or a value where a condition holds and 0 elsewhere.
Share: TypeAlias = "Expr | tuple[Expr, Expr] | None"
# From the cotangent g of the result y, and the operands, to each operand's share.
Gradient: TypeAlias = Callable[..., tuple[Share, ...]]


class Dtypes(enum.Enum):
    """How the dtypes of an operation's operands and result relate."""

    NUMBER = enum.auto()  # all the same, and not bool
    FLOAT = enum.auto()  # all the same floating type
    INTEGER = enum.auto()  # all the same integer type
    INDEX = enum.auto()  # all indices
    LOGIC = enum.auto()  # all bool
    COMPARE = enum.auto()  # operands of one type, and a bool result
    INDEX_TEST = enum.auto()  # an index, and a bool result
    SELECT = enum.auto()  # a bool, then two operands of the result's type
    CONVERT = enum.auto()  # one operand, and a result of another type
    LOAD = enum.auto()  # an index for each axis of the tensor in `data`, and its element type
    ACCESS = enum.auto()  # an offset, a guard, then a value for each tensor in `data` if it writes
    OWN = enum.auto()  # as the comment on its row says


class Law(enum.Flag):
    """What a rewrite may assume. Laws of arithmetic hold for real numbers, not for rounded ones."""

    NONE = 0
    COMMUTATIVE = enum.auto()
    ASSOCIATIVE = enum.auto()
    ORDER_ONLY = enum.auto()  # the result depends only on how the operands are ordered
    ANALYTIC = enum.auto()  # no branch hides in it
    ANY_ORDER = COMMUTATIVE | ASSOCIATIVE


@dataclass(frozen=True, eq=False)
class Row:
    arity: int | None  # None if it varies
    dtypes: Dtypes
    numpy: Callable[..., Any] | None = None  # None if it needs more than its operands' values
    gradient: Gradient | None = None  # None refuses a gradient that passes through it
    laws: Law = Law.NONE
    cost: int = 1  # in additions of vectors; see `_math`
    is_intrinsic: bool = False  # `te` calls it by its name
    is_lowered: bool = False  # only schedules make it, so no stage graph holds it


def _math(arity: int, numpy: Any, gradient: Gradient, laws: Law = Law.NONE, cost: int = 24) -> Row:
    """Return the row of a math function. Costs are rough counts of instructions with AVX2."""
    return Row(arity, Dtypes.FLOAT, numpy, gradient, laws, cost, is_intrinsic=True)


def _lowered(arity: int | None, dtypes: Dtypes, cost: int = 1) -> Row:
    return Row(arity, dtypes, cost=cost, is_lowered=True)


def _step(g: "Expr", y: "Expr", *operands: "Expr") -> tuple[Share, ...]:
    """Give no gradient, for a function that is constant almost everywhere."""
    return (None,) * len(operands)


def _sign(x: "Expr") -> "Expr":
    return Op.SELECT(Op.LT(0, x), 1, Op.SELECT(Op.LT(x, 0), -1, x))


def _maximum(g: "Expr", y: "Expr", a: "Expr", b: "Expr") -> tuple[Share, Share]:
    """Share a tie: half to each tensor, nothing beside a constant, or all to a running value."""
    if a.reads and b.reads:
        share = Op.SELECT(Op.EQ(a, b), g * 0.5, g)
        return (Op.NOT(Op.LT(a, b)), share), (Op.NOT(Op.LT(b, a)), share)
    is_combiner = a.free and b.free and not (a.reads or b.reads)
    a_loses = Op.LT(a, b) if is_combiner else Op.LE(a, b)
    return (Op.NOT(a_loses), g), (Op.NOT(Op.LE(b, a)), g)


def _minimum(g: "Expr", y: "Expr", a: "Expr", b: "Expr") -> tuple[Share, Share]:
    return _maximum(g, y, -a, -b)


def _select(g: "Expr", y: "Expr", condition: "Expr", a: "Expr", b: "Expr") -> tuple[Share, ...]:
    return None, (condition, g), (Op.NOT(condition), g)


def _erf(g: "Expr", y: "Expr", x: "Expr") -> tuple[Share]:
    return (g * (Op.EXP(-(x * x)) * (2 / math.sqrt(math.pi))),)


def _power(g: "Expr", y: "Expr", a: "Expr", b: "Expr") -> tuple[Share, Share]:
    is_flat = Op.AND(Op.EQ(a, 0), Op.LE(0, b))
    by_base = Op.NOT(Op.EQ(b, 0)), g * (b * Op.POW(a, b - 1))
    return by_base, (Op.NOT(is_flat), g * y * Op.LOG(a))


def _atan2(g: "Expr", y: "Expr", a: "Expr", b: "Expr") -> tuple[Share, Share]:
    """Scale the operands, so that their squares neither underflow nor overflow."""
    scale = Op.MAX(Op.FABS(a), Op.FABS(b))
    p, q = a / scale, b / scale
    has_slope = Op.NOT(Op.OR(Op.EQ(scale, 0), Op.EQ(scale, math.inf)))
    slopes = q / (p * p + q * q) / scale, -p / (p * p + q * q) / scale
    return (has_slope, g * slopes[0]), (has_slope, g * slopes[1])


def _hypot(g: "Expr", y: "Expr", a: "Expr", b: "Expr") -> tuple[Share, Share]:
    has_slope = Op.NOT(Op.EQ(y, 0))
    return (has_slope, g * (a / y)), (has_slope, g * (b / y))


def _copysign(g: "Expr", y: "Expr", a: "Expr", b: "Expr") -> tuple[Share, Share]:
    return g * _sign(a) * Op.COPYSIGN(1, b), None


def _inverse_root(x: "Expr", square: "Expr") -> "Expr":
    """Return 1 / sqrt(square), where `square` is x * x give or take 1, and so may overflow."""
    return Op.SELECT(Op.LT(2.0**40, Op.FABS(x)), 1 / Op.FABS(x), Op.RSQRT(square))


def _cast(g: "Expr", y: "Expr", x: "Expr") -> tuple[Share]:
    return (_values().cast(g, x.dtype) if x.dtype in ("float32", "float64") else g,)


def _fold(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


def _leading_zeros(a: Any) -> Any:
    width = 8 * np.asarray(a).itemsize
    return np.vectorize(lambda n: width - (int(n) % 2**width).bit_length())(a)


def _count_ones(a: Any) -> Any:
    return np.bitwise_count(np.asarray(a).astype(f"uint{8 * np.asarray(a).itemsize}"))


_D, _ANALYTIC, _ORDER = Dtypes, Law.ANALYTIC, Law.ORDER_ONLY
_ANY_ORDER = Law.ANY_ORDER


class Op(enum.Enum):
    """An operation. Call one to apply it: `Op.EXP(x)`.

    The keys of tuning records hash these names, so none may change.
    """

    # fmt: off
    # Leaves and structure
    CONST = Row(0, _D.OWN, laws=_ANALYTIC, cost=0)  # data: the value
    DIM = Row(0, _D.INDEX, cost=0)  # data: the name of a run-time dimension
    VAR = Row(1, _D.INDEX, cost=0)  # (extent); data: a Token. It ranges over [0, extent)
    SYMBOL = Row(0, _D.OWN, laws=_ORDER, cost=0)  # data: a Token. Any value of its dtype
    LOAD = Row(None, _D.LOAD)  # (indices); data: the Tensor
    REDUCE = Row(None, _D.OWN, cost=0)  # (where, sources, axes); data: the Reducer
    RESULT = Row(1, _D.OWN, cost=0)  # (a REDUCE); data: which of its values

    # Index arithmetic in canonical form; see `index` and `logic`
    SUM = Row(None, _D.INDEX)  # (atoms); data: their coefficients, and a constant
    PRODUCT = Row(None, _D.INDEX, lambda *a: math.prod(a), laws=_ANY_ORDER)
    GE0 = Row(1, _D.INDEX_TEST, lambda a: np.greater_equal(a, 0))
    EQ0 = Row(1, _D.INDEX_TEST, lambda a: np.equal(a, 0))

    # Conditions
    LT = Row(2, _D.COMPARE, np.less, laws=_ORDER)
    LE = Row(2, _D.COMPARE, np.less_equal, laws=_ORDER)
    EQ = Row(2, _D.COMPARE, np.equal, laws=_ORDER | Law.COMMUTATIVE)
    NOT = Row(1, _D.LOGIC, np.logical_not, laws=_ORDER)
    AND = Row(None, _D.LOGIC, _fold(np.logical_and), laws=_ORDER | _ANY_ORDER)
    OR = Row(None, _D.LOGIC, _fold(np.logical_or), laws=_ORDER | _ANY_ORDER)
    SELECT = Row(3, _D.SELECT, np.where, _select, _ORDER)

    # Conversions
    CAST = Row(1, _D.CONVERT, gradient=_cast)
    REINTERPRET = Row(1, _D.CONVERT, gradient=_step)  # autodiff refuses an active value's bits
    ROUNDED = Row(1, _D.FLOAT, gradient=lambda g, y, x: (g,))  # data: the half type to round to

    # Arithmetic. A NaN wins MIN and MAX, and integers wrap around
    ADD = Row(2, _D.NUMBER, np.add, lambda g, y, a, b: (g, g), _ANALYTIC | _ANY_ORDER)
    SUB = Row(2, _D.NUMBER, np.subtract, lambda g, y, a, b: (g, -g), _ANALYTIC)
    MUL = Row(2, _D.NUMBER, np.multiply, lambda g, y, a, b: (g * b, g * a), _ANALYTIC | _ANY_ORDER)
    DIV = Row(2, _D.FLOAT, np.divide, lambda g, y, a, b: (g / b, -(g / b * y)), _ANALYTIC, 6)
    MAX = Row(2, _D.NUMBER, np.maximum, _maximum, _ORDER | _ANY_ORDER, 2)
    MIN = Row(2, _D.NUMBER, np.minimum, _minimum, _ORDER | _ANY_ORDER, 2)
    FLOORDIV = Row(2, _D.INTEGER, np.floor_divide, cost=6)
    FLOORMOD = Row(2, _D.INTEGER, np.mod, cost=6)
    TRUNCDIV = Row(2, _D.INTEGER, lambda a, b: np.floor_divide(a - np.fmod(a, b), b), cost=6)
    TRUNCMOD = Row(2, _D.INTEGER, np.fmod, cost=6)
    BITAND = Row(2, _D.INTEGER, np.bitwise_and, laws=_ANY_ORDER)
    BITOR = Row(2, _D.INTEGER, np.bitwise_or, laws=_ANY_ORDER)
    BITXOR = Row(2, _D.INTEGER, np.bitwise_xor, laws=_ANY_ORDER)
    SHL = Row(2, _D.INTEGER, np.left_shift)
    SHR = Row(2, _D.INTEGER, np.right_shift)
    POPCOUNT = Row(1, _D.INTEGER, _count_ones, is_intrinsic=True)
    CLZ = Row(1, _D.INTEGER, _leading_zeros, is_intrinsic=True)

    # Math functions
    FABS = _math(1, np.abs, lambda g, y, x: (g * _sign(x),), cost=1)
    FLOOR = _math(1, np.floor, _step, cost=1)
    CEIL = _math(1, np.ceil, _step, cost=1)
    TRUNC = _math(1, np.trunc, _step, cost=1)
    ROUND = _math(1, np.rint, _step, cost=1)
    COPYSIGN = _math(2, np.copysign, _copysign, cost=1)
    NEXTAFTER = _math(2, np.nextafter, lambda g, y, a, b: (g, None))
    FMOD = _math(2, np.fmod, lambda g, y, a, b: (g, -g * Op.TRUNC(a / b)))
    FMA = _math(3, lambda a, b, c: a * b + c, lambda g, y, a, b, c: (g * b, g * a, g), cost=2)
    SQRT = _math(1, np.sqrt, lambda g, y, x: (g / (y * 2),), cost=6)
    RSQRT = _math(1, lambda x: 1 / np.sqrt(x), lambda g, y, x: (g * (y * y * y * -0.5),), cost=12)
    POW = _math(2, np.power, _power, cost=50)
    HYPOT = _math(2, np.hypot, _hypot)
    EXP = _math(1, np.exp, lambda g, y, x: (g * y,), _ANALYTIC, cost=14)
    EXP2 = _math(1, np.exp2, lambda g, y, x: (g * y * math.log(2),), _ANALYTIC)
    EXP10 = _math(1, lambda x: 10.0**x, lambda g, y, x: (g * y * math.log(10),), _ANALYTIC)
    LOG = _math(1, np.log, lambda g, y, x: (g / x,), _ANALYTIC)
    LOG2 = _math(1, np.log2, lambda g, y, x: (g / (x * math.log(2)),), _ANALYTIC)
    LOG10 = _math(1, np.log10, lambda g, y, x: (g / (x * math.log(10)),), _ANALYTIC)
    LOG1P = _math(1, np.log1p, lambda g, y, x: (g / (x + 1),), _ANALYTIC)
    SIN = _math(1, np.sin, lambda g, y, x: (g * Op.COS(x),))
    COS = _math(1, np.cos, lambda g, y, x: (-g * Op.SIN(x),))
    TAN = _math(1, np.tan, lambda g, y, x: (g * (1 + y * y),))
    ASIN = _math(1, np.arcsin, lambda g, y, x: (g * Op.RSQRT((1 - x) * (1 + x)),))
    ACOS = _math(1, np.arccos, lambda g, y, x: (-g * Op.RSQRT((1 - x) * (1 + x)),))
    ATAN = _math(1, np.arctan, lambda g, y, x: (g / (1 + x * x),))
    ATAN2 = _math(2, np.arctan2, _atan2)
    SINH = _math(1, np.sinh, lambda g, y, x: (g * Op.COSH(x),))
    COSH = _math(1, np.cosh, lambda g, y, x: (g * Op.SINH(x),))
    TANH = _math(1, np.tanh, lambda g, y, x: (g * (1 - y * y),))
    ASINH = _math(1, np.arcsinh, lambda g, y, x: (g * _inverse_root(x, x * x + 1),))
    ACOSH = _math(1, np.arccosh, lambda g, y, x: (g * _inverse_root(x, (x - 1) * (x + 1)),))
    ATANH = _math(1, np.arctanh, lambda g, y, x: (g / ((1 - x) * (1 + x)),))
    SIGMOID = _math(1, lambda x: 1 / (1 + np.exp(-x)), lambda g, y, x: (g * (y * (1 - y)),))
    ERF = _math(1, np.vectorize(math.erf), _erf)

    # Arithmetic as hardware does it
    ACCUMULATE = _lowered(2, _D.FLOAT)  # the addition of a sum, which may fuse a product
    MULADD = _lowered(3, _D.FLOAT)  # a * b + c, rounded once if the machine can, else twice
    GREATER = _lowered(2, _D.NUMBER)  # a if a > b else b, so b if either is NaN
    LESSER = _lowered(2, _D.NUMBER)  # a if a < b else b
    DIVIDE = _lowered(2, _D.INTEGER)  # towards zero, by a divisor that cannot trap
    REMAINDER = _lowered(2, _D.INTEGER)  # of that division
    SHIFT_LEFT = _lowered(2, _D.INTEGER)  # by less than the width
    SHIFT_RIGHT = _lowered(2, _D.INTEGER)
    CONVERT = _lowered(1, _D.CONVERT)  # a float that is known to be in range, to an integer

    # Matrix instructions. A word is an int32 that holds narrow operands, the first lowest
    PACK = _lowered(None, _D.OWN, cost=2)  # (elements): their word
    DOT = _lowered(3, _D.OWN)  # (word, word, total): total plus their products; data: the row
    TILES = _lowered(2, _D.OWN, cost=64)  # (address, address): a matrix; data: the tiles held

    # Memory and effects. A false guard makes a write do nothing, and a fetch give any value
    FETCH = _lowered(2, _D.ACCESS)  # (offset, guard); data: the Tensor
    WRITE = _lowered(None, _D.ACCESS, cost=0)  # (offset, guard, values); data: the Tensors
    ATOMIC = _lowered(3, _D.OWN)  # (offset, guard, value); data: the Tensor, and the Op that folds
    ASSIGN = _lowered(None, _D.OWN)  # (values); data: the symbols of the accumulators
    ADDRESS = _lowered(1, _D.OWN)  # (offset); data: the Tensor
    CALL = _lowered(None, _D.OWN)  # (arguments); data: the name of a device function
    SHUFFLE = _lowered(2, _D.OWN)  # (value, distance): the value in lane `own ^ distance` of a warp
    # fmt: on

    def __init__(self, row: Row) -> None:
        self.row = row
        self.label = self._name_.lower()

    __hash__ = object.__hash__  # an enum's own is a Python function, and nodes are hashed often

    def __call__(self, *operands: "Expr | float") -> "Expr":
        return _values().apply(self, *operands)

    def __str__(self) -> str:
        return self.label


INTRINSICS = {op.label: op for op in Op if op.row.is_intrinsic}
MATH = {name: op for name, op in INTRINSICS.items() if op.row.dtypes is Dtypes.FLOAT}


@functools.cache
def _values() -> ModuleType:
    return importlib.import_module("opkiln.dsl.ir.values")  # which is built on this module
