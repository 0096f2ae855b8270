"""Arithmetic, comparisons, logic and math functions, element by element."""

import math
from collections.abc import Callable
from typing import Any

from tvm import te, tirx

from opkiln.dsl.dtypes import FLOATS, HALVES
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError
from opkiln.dsl.notation.operands import literal
from opkiln.dsl.notation.stages import (
    Formula,
    cast,
    choose,
    common_dtype,
    dtype_of,
    floating_dtype,
    lifted,
    pointwise,
)
from opkiln.dsl.notation.table import define, refuse


def is_nan(v: Any) -> Any:
    return tirx.isnan(v) if dtype_of(v) in FLOATS else tirx.const(False, "bool")


def expm1(v: Any) -> Any:
    half = tirx.tanh(v * 0.5)  # exp(v) - 1 would cancel near 0
    return choose(tirx.abs(v) < 0.5, 2 * half / (1 - half), tirx.exp(v) - 1)


def clamped(v: Any, low: Any, high: Any) -> Any:
    """Return `v` within its bounds, which may be None. The gradient passes at a bound."""
    v = v if low is None else choose(v < low, low, v)
    return v if high is None else choose(v > high, high, v)


def xlogy(a: Any, b: Any, log: Formula = tirx.log) -> Any:
    """Return `a * log(b)`, which is 0 where `a` is 0, even if the logarithm is not finite."""
    is_undefined = tirx.Not(tirx.abs(log(b)) < math.inf)
    return choose(tirx.all(_equals(a, 0), tirx.Not(is_nan(b)), is_undefined), 0, a * log(b))


def _equals(v: Any, number: float) -> Any:
    return tirx.EQ(v, literal(number, dtype_of(v)))


def _is_infinite(v: Any, sign: int = 0) -> Any:
    if dtype_of(v) not in FLOATS:
        return tirx.const(False, "bool")
    return _equals(v, sign * math.inf) if sign else _equals(tirx.abs(v), math.inf)


def _truth(v: Any) -> Any:
    return v if dtype_of(v) == "bool" else tirx.Not(_equals(v, 0))


def _sign(v: Any) -> Any:
    one = literal(1, dtype_of(v))
    return v if dtype_of(v) == "bool" else choose(v > 0, one, choose(v < 0, -one, 0))


def _negated(v: Any) -> Any:
    if dtype_of(v) == "bool":
        raise ArgumentTypeError("the input is boolean; invert a mask with ~")
    return tirx.Mul(v, literal(-1, dtype_of(v)))


def _whole(function: Formula) -> Formula:
    return lambda v: function(v) if dtype_of(v) in FLOATS else v


def _sinc(v: Any) -> Any:
    return choose(_equals(v, 0), 1, tirx.sin(v * math.pi) / (v * math.pi))


def _remainder(a: Any, b: Any) -> Any:
    if dtype_of(a) not in FLOATS:
        return tirx.FloorMod(a, b)
    rest = tirx.fmod(a, b)
    return choose(tirx.any(tirx.all(rest < 0, b > 0), tirx.all(rest > 0, b < 0)), rest + b, rest)


def _floor_divide(a: Any, b: Any) -> Any:
    if dtype_of(a) not in FLOATS:
        return tirx.FloorDiv(a, b)
    # The rounded quotient may be whole where the true one is just below, as for 1 // 0.1.
    exact = tirx.round(tirx.Div(tirx.Sub(a, _remainder(a, b)), b))
    return choose(tirx.any(_equals(b, 0), _is_infinite(b)), tirx.floor(tirx.Div(a, b)), exact)


def _bitwise(of_truths: Formula, of_bits: Formula) -> Formula:
    def formula(*values: Any) -> Any:
        if dtype_of(values[0]) in FLOATS:
            raise ArgumentTypeError("an operand is floating; it must be boolean or an integer")
        return (of_truths if dtype_of(values[0]) == "bool" else of_bits)(*values)

    return formula


def _unless_nan(pick: Callable[[Any, Any], Any]) -> Formula:
    return lambda a, b: choose(tirx.any(is_nan(b), pick(a, b)), a, b)


_MATH = "exp log log2 log10 log1p sqrt rsqrt sin cos tan sinh cosh"
_TO_FLOAT: dict[str, Formula] = {
    **{name: getattr(tirx, name) for name in _MATH.split()},
    **{f"a{f} arc{f}": getattr(tirx, f"a{f}") for f in ("sin", "cos", "tan")},
    **{f"a{f} arc{f}": getattr(tirx, f"a{f}") for f in ("sinh", "cosh", "tanh")},
    "tanh F.tanh": tirx.tanh,
    "sigmoid F.sigmoid special.expit": tirx.sigmoid,
    "erf special.erf": tirx.erf,
    "exp2 special.exp2": tirx.exp2,
    "expm1 special.expm1": expm1,
    "special.log1p": tirx.log1p,
    "special.ndtr": lambda v: (1 + tirx.erf(v * math.sqrt(0.5))) * 0.5,
    "special.entr": lambda v: choose(v < 0, -math.inf, choose(_equals(v, 0), 0, -v * tirx.log(v))),
    "sinc special.sinc": _sinc,
    "reciprocal": lambda v: tirx.Div(literal(1, dtype_of(v)), v),
    "deg2rad": lambda v: v * (math.pi / 180),
    "rad2deg": lambda v: v * (180 / math.pi),
}
_UNARY: dict[str, Formula] = {
    "abs absolute": lambda v: tirx.abs(v) if dtype_of(v) in FLOATS else choose(v < 0, 0 - v, v),
    "neg negative": _negated,
    "positive": lambda v: v,
    "square": lambda v: v * v,
    "sign sgn": _sign,
    "floor": _whole(tirx.floor),
    "ceil": _whole(tirx.ceil),
    "trunc fix": _whole(tirx.trunc),
    "frac": lambda v: v - tirx.trunc(v),
    "isnan": is_nan,
    "isinf": _is_infinite,
    "isposinf": lambda v: _is_infinite(v, 1),
    "isneginf": lambda v: _is_infinite(v, -1),
    "isfinite": lambda v: tirx.Not(tirx.any(is_nan(v), _is_infinite(v))),
    "signbit": lambda v: tirx.copysign(literal(1, "float64"), literal(v, "float64")) < 0,
    "logical_not": lambda v: tirx.Not(_truth(v)),
    "bitwise_not": _bitwise(tirx.Not, tirx.bitwise_not),
}
_BINARY_TO_FLOAT: dict[str, Formula] = {
    "true_divide": tirx.Div,
    "atan2 arctan2": tirx.atan2,
    "hypot": tirx.hypot,
    "copysign": tirx.copysign,
    "logaddexp": lambda a, b: tirx.logaddexp(a, b),
    "logaddexp2": lambda a, b: tirx.logaddexp(a * math.log(2), b * math.log(2)) / math.log(2),
    "xlogy special.xlogy": xlogy,
    "special.xlog1py": lambda a, b: xlogy(a, b, tirx.log1p),
}
# TVM's raw nodes, as its operators fold `x * 0` and refuse `x / 0`.
_BINARY: dict[str, Formula] = {
    "mul multiply": tirx.Mul,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": lambda a, b: tirx.fmod(a, b) if dtype_of(a) in FLOATS else tirx.Mod(a, b),
    "maximum": tirx.Max,
    "minimum": tirx.Min,
    "fmax": _unless_nan(tirx.GE),
    "fmin": _unless_nan(tirx.LE),
    "logical_and": lambda a, b: tirx.And(_truth(a), _truth(b)),
    "logical_or": lambda a, b: tirx.Or(_truth(a), _truth(b)),
    "logical_xor": lambda a, b: tirx.NE(_truth(a), _truth(b)),
    "bitwise_and": _bitwise(tirx.And, tirx.bitwise_and),
    "bitwise_or": _bitwise(tirx.Or, tirx.bitwise_or),
    "bitwise_xor": _bitwise(tirx.NE, tirx.bitwise_xor),
    "bitwise_left_shift": tirx.shift_left,
    "bitwise_right_shift": tirx.shift_right,
}
_COMPARISONS: dict[str, Formula] = {
    "eq": tirx.EQ,
    "ne not_equal": tirx.NE,
    "lt less": tirx.LT,
    "le less_equal": tirx.LE,
    "gt greater": tirx.GT,
    "ge greater_equal": tirx.GE,
}


def _label(names: str) -> str:
    return names.split()[0].rpartition(".")[2]


def _unary(names: str, formula: Formula, rule: Callable[..., str]) -> None:
    define(names)(lambda x: pointwise(_label(names), formula, x, dtype=rule(x)))


def _binary(names: str, formula: Formula, rule: Callable[..., str]) -> None:
    define(names)(
        lambda x, other: pointwise(_label(names), formula, x, other, dtype=rule(x, other))
    )


def _comparison(names: str, formula: Formula) -> None:
    @define(names)
    def compare(x: Any, other: Any) -> Any:
        dtype = common_dtype(x, other)
        sides = [cast(side, dtype) if dtype in HALVES else side for side in (x, other)]
        # A number beyond a narrow integer type must not wrap around.
        is_wide = dtype not in (*FLOATS, "uint64") and int in (type(x), type(other))
        return pointwise(_label(names), formula, *sides, dtype="int64" if is_wide else dtype)


for _enter, _formulas, _rule in (
    (_unary, _TO_FLOAT, floating_dtype),
    (_unary, _UNARY, common_dtype),
    (_binary, _BINARY_TO_FLOAT, floating_dtype),
    (_binary, _BINARY, common_dtype),
):
    for _names, _formula in _formulas.items():
        _enter(_names, _formula, _rule)
for _names, _formula in _COMPARISONS.items():
    _comparison(_names, _formula)


def scaled(x: Any, factor: Any) -> Any:
    if isinstance(factor, int | float) and factor == 1:
        return x
    return pointwise("scaled", tirx.Mul, x, factor)


@define("add")
def add(x: Any, other: Any, *, alpha: Any = 1) -> Any:
    return pointwise("add", tirx.Add, x, scaled(other, alpha), dtype=common_dtype(x, other))


@define("sub subtract")
def sub(x: Any, other: Any, *, alpha: Any = 1) -> Any:
    if (dtype := common_dtype(x, other)) == "bool":
        raise ArgumentTypeError("both operands are boolean; use ^, or ~ to invert a mask")
    return pointwise("sub", tirx.Sub, x, scaled(other, alpha), dtype=dtype)


@define("torch.rsub")
def rsub(x: Any, other: Any, *, alpha: Any = 1) -> Any:
    return sub(other, x, alpha=alpha)


@define("div divide")
def div(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return pointwise("div", tirx.Div, x, other, dtype=floating_dtype(x, other))
    if rounding_mode == "floor":
        return pointwise("div", _floor_divide, x, other)
    if rounding_mode != "trunc":
        raise ArgumentError(f"rounding_mode is {rounding_mode!r}; use None, 'floor' or 'trunc'")
    return pointwise("div", lambda a, b: _whole(tirx.trunc)(tirx.Div(a, b)), x, other)


@define("pow")
def power(x: Any, exponent: Any) -> Any:
    if common_dtype(x, exponent) in FLOATS:
        roots = {0.5: tirx.sqrt, -0.5: tirx.rsqrt}
        if isinstance(exponent, float) and exponent in roots:
            return pointwise("pow", roots[exponent], x, dtype=floating_dtype(x))
        return pointwise("pow", tirx.power, x, exponent)
    if isinstance(exponent, int) and exponent < 0:
        raise ArgumentError("an integer has no negative power; convert it first, with .float()")
    if isinstance(exponent, int):
        return pointwise("pow", lambda a, _: _product(a, exponent), x, exponent)
    return pointwise("pow", _whole_power, x, exponent)


def _product(base: Any, count: int) -> Any:
    if count < 2:
        return base if count else literal(1, dtype_of(base))
    half = _product(base, count // 2)
    return half * half * base if count % 2 else half * half


def _whole_power(base: Any, exponent: Any) -> Any:
    """Return an integer power by squaring. Past 2**6 only the powers of 0, 1 and -1 fit."""
    one = literal(1, dtype_of(base))
    result, square = choose(tirx.all(exponent >= 64, _equals(base, 0)), 0, one), base
    for bit in range(6):
        result = result * choose(_equals((exponent >> bit) & 1, 1), square, one)
        square = square * square
    return choose(tirx.all(exponent < 0, tirx.Not(_equals(base * base, 1))), 0, result)


@define("round special.round")
def rounded(x: Any, *, decimals: int = 0) -> Any:
    scale = 10.0 ** abs(decimals)

    def formula(v: Any) -> Any:
        return tirx.round(v / scale) * scale if decimals < 0 else tirx.round(v * scale) / scale

    return pointwise("round", _whole(formula), x)


@define("clamp clip")
def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    bounds = [bound for bound in (min, max) if bound is not None]
    if not bounds:
        raise ArgumentError("min and max are both None; give one")

    def formula(v: Any, *given: Any) -> Any:
        result = clamped(v, None if min is None else given[0], None if max is None else given[-1])
        for bound, value in zip(bounds, given, strict=True):
            if not isinstance(bound, int | float) or math.isnan(bound):
                result = choose(is_nan(value), value, result)
        return result

    return pointwise("clamp", formula, x, *bounds)


define("clamp_min")(lambda x, min: clamp(x, min))
define("clamp_max")(lambda x, max: clamp(x, None, max))


@define("torch.where")
def where(condition: Any, x: Any = None, other: Any = None) -> Any:
    if x is None or other is None:
        refuse("a condition alone, whose result has a shape from data,", "give both values")
    return _selected(condition, x, other, common_dtype(x, other))


define("Tensor.where")(lambda x, condition, other: where(condition, x, other))


@define("masked_fill")
def masked_fill(x: te.Tensor, mask: Any, value: Any) -> Any:
    return _selected(mask, value, x, dtype_of(x))


def _selected(condition: Any, a: Any, b: Any, dtype: str) -> Any:
    if dtype_of(condition) != "bool":
        raise ArgumentTypeError(f"the mask has dtype {dtype_of(condition)}; use mask != 0")

    def formula(c: Any, p: Any, q: Any) -> Any:
        return tirx.Select(literal(c, "bool"), literal(p, dtype), literal(q, dtype))

    return lifted("where", formula, [condition, a, b])


@define("lerp")
def lerp(x: Any, end: Any, weight: Any) -> Any:
    def formula(a: Any, b: Any, w: Any) -> Any:
        return choose(tirx.abs(w) < 0.5, a + w * (b - a), b - (b - a) * (1 - w))

    return pointwise("lerp", formula, x, end, weight)


@define("addcmul")
def addcmul(x: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    return x + scaled(tensor1, value) * tensor2


@define("addcdiv")
def addcdiv(x: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    return x + scaled(tensor1, value) / tensor2


@define("logit special.logit")
def logit(x: Any, eps: float | None = None) -> Any:
    def formula(v: Any) -> Any:
        v = v if eps is None else choose(v < eps, eps, choose(v > 1 - eps, 1 - eps, v))
        return tirx.log(v / (1 - v))

    return pointwise("logit", formula, x, dtype=floating_dtype(x))


@define("nan_to_num")
def nan_to_num(x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    largest = te.max_value(dtype_of(x)).value if dtype_of(x) in FLOATS else 0

    def formula(v: Any) -> Any:
        v = choose(is_nan(v), nan or 0.0, v)
        finite = choose(_is_infinite(v, -1), -largest if neginf is None else neginf, v)
        return choose(_is_infinite(v, 1), largest if posinf is None else posinf, finite)

    return pointwise("nan_to_num", _whole(formula), x)


@define("isclose")
def isclose(
    x: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    def formula(a: Any, b: Any) -> Any:
        gap = tirx.abs(a - b)
        is_near = tirx.all(gap < math.inf, gap <= atol + tirx.abs(b * rtol))
        return tirx.any(tirx.EQ(a, b), is_near, tirx.all(equal_nan, is_nan(a), is_nan(b)))

    return pointwise("isclose", formula, x, other, dtype=floating_dtype(x, other))
