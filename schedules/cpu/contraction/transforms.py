"""The three linear maps of Winograd's F(4, 3), on expressions."""

from collections.abc import Callable, Sequence

from opkiln.dsl.ir.expr import Expr
from opkiln.dsl.ir.values import apply

OUT, TAPS, PATCH = 4, 3, 6
# The interpolation points are 0, +-A, +-B and infinity. They err less than 1 and 2 do.
A, B = 0.625, 1.5


def _fma(x: Expr, scale: float, y: Expr) -> Expr:
    return apply("fma", x, scale, y)


def of_input(d: Sequence[Expr]) -> list[Expr]:
    ends = [_fma(d[i], (A * B) ** 2, _fma(d[i + 2], -(A * A + B * B), d[i + 4])) for i in (0, 1)]
    middle = [
        _fma(_fma(d[1], -(other**2), d[3]), sign * point, _fma(d[2], -(other**2), d[4]))
        for point, other in ((A, B), (B, A))
        for sign in (1, -1)
    ]
    return [ends[0], *middle, ends[1]]


def of_filter(g: Sequence[Expr]) -> list[Expr]:
    middle = [
        _fma(g[1], sign * point, _fma(g[2], point**2, g[0]))
        * (0.5 / point**2 / (point**2 - other**2))
        for point, other in ((A, B), (B, A))
        for sign in (1, -1)
    ]
    return [g[0] * (A * B) ** -2, *middle, g[2]]


def of_output(m: Sequence[Expr]) -> list[Expr]:
    even, odd = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        m[0] + even[0] + even[1],
        _fma(odd[0], A, odd[1] * B),
        _fma(even[0], A**2, even[1] * B**2),
        _fma(odd[0], A**3, _fma(odd[1], B**3, m[5])),
    ]


def in_both_directions(
    transform: Callable[[Sequence[Expr]], list[Expr]],
    side: int,
    element: Callable[[int, int], Expr],
) -> list[tuple[int, int, Expr]]:
    columns = [transform([element(i, j) for i in range(side)]) for j in range(side)]
    rows = [transform(row) for row in zip(*columns, strict=True)]
    return [(i, j, value) for i, row in enumerate(rows) for j, value in enumerate(row)]
