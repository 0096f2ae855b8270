"""The three linear maps of Winograd's F(7 - taps, taps), on expressions."""

import functools
import itertools
from collections.abc import Callable, Sequence

from opkiln.dsl.ir.expr import Expr
from opkiln.dsl.ir.ops import Op

Place = tuple[int, ...]
Transform = Callable[[Sequence[Expr]], list[Expr]]

PATCH = 6
# The interpolation points are 0, +-A, +-B and infinity. They err less than 1 and 2 do.
A, B = 0.625, 1.5


def outputs_of(taps: int) -> int:
    return PATCH - taps + 1


def _fma(x: Expr, scale: float, y: Expr) -> Expr:
    return Op.MULADD(x, scale, y)


def _scaled(x: Expr, scale: float) -> Expr:
    """Return a product that LLVM may fuse, as a transform's rounding is not the declaration's."""
    return Op.MULADD(x, scale, -0.0)


def of_input(d: Sequence[Expr]) -> list[Expr]:
    ends = [_fma(d[i], (A * B) ** 2, _fma(d[i + 2], -(A * A + B * B), d[i + 4])) for i in (0, 1)]
    middle = [
        _fma(_fma(d[1], -(other**2), d[3]), sign * point, _fma(d[2], -(other**2), d[4]))
        for point, other in ((A, B), (B, A))
        for sign in (1, -1)
    ]
    return [ends[0], *middle, ends[1]]


def of_filter(g: Sequence[Expr]) -> list[Expr]:
    def in_squares(coefficients: Sequence[Expr], point: float) -> Expr:
        return functools.reduce(lambda total, c: _fma(total, point**2, c), coefficients[::-1])

    middle = [
        _scaled(
            _fma(in_squares(g[1::2], point), sign * point, in_squares(g[::2], point)),
            0.5 / point**2 / (point**2 - other**2),
        )
        for point, other in ((A, B), (B, A))
        for sign in (1, -1)
    ]
    return [_scaled(g[0], (A * B) ** -2), *middle, g[-1]]


def of_output(count: int, m: Sequence[Expr]) -> list[Expr]:
    even, odd = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    outputs = [m[0] + even[0] + even[1]]
    for power in range(1, count):
        a, b = odd if power % 2 else even
        rest = _fma(b, B**power, m[5]) if power == count - 1 else _scaled(b, B**power)
        outputs.append(_fma(a, A**power, rest))
    return outputs


def in_each_direction(
    transforms: Sequence[Transform], sides: Sequence[int], element: Callable[[Place], Expr]
) -> dict[Place, Expr]:
    """Apply one of `transforms` along each side of a box of elements."""
    first, *others = transforms
    lines = {
        place: first([element((i, *place)) for i in range(sides[0])])
        for place in itertools.product(*map(range, sides[1:]))
    }
    results: dict[Place, Expr] = {}
    for i, values in enumerate(zip(*lines.values(), strict=True)):
        rest = dict(zip(lines, values, strict=True))
        rest = in_each_direction(others, sides[1:], rest.__getitem__) if others else rest
        results |= {(i, *place): value for place, value in rest.items()}
    return results
