"""The canonical form, the bounds and the conditions agree with Python's own integers."""

import itertools
import operator
import random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.bounds import bounds
from opkiln.dsl.ir.expr import TRUE, dimension, integer, variable
from opkiln.dsl.ir.numeric import evaluate

N = dimension("n")
I = variable("i", N)  # noqa: E741
J = variable("j", 5)
K = variable("k", J + 1)
POINTS = [
    {"n": n, I.data: i, J.data: j, K.data: k}
    for n in (1, 2, 7)
    for i, j in itertools.product(range(n), range(5))
    for k in range(j + 1)
]
OPERATIONS = [
    (operator.add, index.add),
    (operator.sub, index.subtract),
    (operator.mul, index.multiply),
    (lambda a, b: a // b if b else 0, index.floordiv),
    (lambda a, b: a % b if b else 0, index.floormod),
    (min, index.minimum),
    (max, index.maximum),
]


def leaf(value):
    if isinstance(value, int):
        return integer(value), [value] * len(POINTS)
    return value, [point[value.data] for point in POINTS]


def combine(operation, a, b):
    return operation[1](a[0], b[0]), list(map(operation[0], a[1], b[1]))


expressions = st.recursive(
    st.one_of(st.sampled_from([N, I, J, K]), st.integers(-4, 6)).map(leaf),
    lambda inner: st.builds(combine, st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=8,
)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(expressions)
def test_simplifying_keeps_every_value(pair):
    e, values = pair
    low, high = bounds(e)
    for point, value in zip(POINTS, values, strict=True):
        assert evaluate(e, point) == value
        assert low <= value <= high
        assert evaluate(logic.not_negative(e), point) == (value >= 0)
        assert evaluate(logic.is_zero(e), point) == (value == 0)


def test_a_quotient_and_its_remainder_recombine():
    assert I // 7 * 7 + I % 7 is I


def test_a_ragged_tile_is_proved_to_stay_inside():
    tile = variable("tile", index.ceildiv(N, 16))
    inner = variable("inner", index.minimum(16, N - tile * 16))
    assert logic.within(tile * 16 + inner, N) is TRUE


def test_a_window_is_proved_to_stay_inside_a_run_time_size():
    out, tap = variable("out", (N - 3) // 2 + 1), variable("tap", 3)
    assert logic.within(out * 2 + tap, N) is TRUE
    assert logic.within(out * 2 + tap + 1, N) is not TRUE


def test_dividing_by_run_time_sizes_keeps_every_value():
    n, m = dimension("n"), dimension("m")
    axes = [variable("i", n), variable("j", m), variable("k", n * m), variable("c", 3)]
    factors = [*map(index.product, [(), (n,), (m,), (n, m), (n, n), (m, 2)]), n + 1, n - m]
    rng = random.Random(0)
    for _ in range(300):
        terms = [rng.choice([*axes, n, m]) * rng.choice(factors) for _ in range(rng.randint(1, 3))]
        a, b, c = sum(terms, rng.choice([0, 0, -1])), rng.choice(factors), rng.choice(factors)
        results = a // b, a % b, a // b // c, a // b % c
        for sizes in itertools.product(range(3), repeat=2):
            point = dict(zip("nm", sizes, strict=True))
            used = [axis for axis in axes if a.uses(axis)]
            grid = np.indices([evaluate(axis.extent, point) for axis in used])
            point |= {axis.data: line for axis, line in zip(used, grid, strict=True)}
            x, y, z = (np.asarray(evaluate(e, point)) for e in (a, b, c))
            with np.errstate(divide="ignore"):  # NumPy too gives 0 for a divisor of 0
                expected = x // y, x % y, x // y // z, x // y % z
            for result, value in zip(results, expected, strict=True):
                assert np.all(evaluate(result, point) == value), (a, b, c, sizes)
