"""What each operation of `te` computes, and how much it may round."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_Table = dict[str, Callable[..., Any]]


class Function(NamedTuple):
    compute: Callable[..., Any]
    roundings: float  # the error allowed to a floating result, in units of one rounding
    swing: float = 0  # of a periodic result, whose values at two far bounds say nothing


def _is_float(a: Any) -> bool:
    return a.dtype.kind == "f"


def _divide(a: Any, b: Any) -> Any:
    return a / b if _is_float(a) else np.floor_divide(a - np.fmod(a, b), b)


def _floor_divide(a: Any, b: Any) -> Any:
    return np.floor(a / b) if _is_float(a) else np.floor_divide(a, b)


def _popcount(a: Any) -> Any:
    return np.bitwise_count(a.astype(f"uint{8 * a.itemsize}")).astype(a.dtype)


_EXACT: _Table = {
    "Min": np.minimum,
    "Max": np.maximum,
    "Mod": np.fmod,
    "FloorMod": np.mod,
    "FloorDiv": _floor_divide,
    "Not": np.logical_not,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "BitwiseNot": np.invert,
    "LShift": np.left_shift,
    "RShift": np.right_shift,
    "fmod": np.fmod,
    "fabs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
    "nearbyint": np.rint,
    "copysign": np.copysign,
    "isnan": np.isnan,
    "isinf": np.isinf,
    "isfinite": np.isfinite,
    "popcount": _popcount,
    "likely": np.asarray,
}
_ROUNDED_ONCE: _Table = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "sqrt": np.sqrt,
    "fma": lambda a, b, c: a * b + c,
    "ldexp": lambda a, b: a * np.exp2(b),
}
_APPROXIMATED: _Table = {
    "exp": np.exp,
    "exp2": np.exp2,
    "exp10": lambda a: np.power(10.0, a),
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "nextafter": np.nextafter,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "hypot": np.hypot,
}

# By the class name of a node, or the name of an intrinsic. NumPy's integer x // 0 and x % 0 are 0.
FUNCTIONS: dict[str, Function] = {
    **{name: Function(compute, 0) for name, compute in _EXACT.items()},
    **{name: Function(compute, 1) for name, compute in _ROUNDED_ONCE.items()},
    **{name: Function(compute, 8) for name, compute in _APPROXIMATED.items()},
    "sin": Function(np.sin, 8, swing=2),
    "cos": Function(np.cos, 8, swing=2),
    "tan": Function(np.tan, 8, swing=math.inf),
    "Div": Function(_divide, 2),  # it may be a product with the reciprocal
    "pow": Function(np.power, 32),  # exp(y * log(x)) magnifies the error of the logarithm
}

COMPARISONS: _Table = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
