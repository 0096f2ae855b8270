"""Integers from data wrap as NumPy's do, as values, in comparisons and in indices."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tvm import te, tirx

import opkiln
from tests.target import run

LARGE = {
    "int32": [40000, 50000, -70000, 2**31 - 1, -(2**31), 5, 123456789, -1, 97],
    "int64": [1700000000123456789, 2**48 + 30, -(2**48) - 1, 2**63 - 1, -(2**63), 5, 2**32, -1, 97],
}
# Each is written once, for `te` and for NumPy alike.
CONDITIONS = {
    "hash": lambda v, w: (v * 1664525 + 12345) % 100 < 50,
    "shift": lambda v, w: (v << 24) < 0,
    "parity": lambda v, w: v % 2 < 1,
    "difference": lambda v, w: v - w < 1000,
    "successor": lambda v, w: v + 1 > v,
    "sign of a successor": lambda v, w: v + 1 > 0,
}
INDICES = {
    "remainder": lambda v, w: v % 97,
    "mask": lambda v, w: v & 63,
    "hash": lambda v, w: (v * 65599 + 7) % 97,
    "difference": lambda v, w: (v - w) // 3 % 97,
}


@pytest.mark.parametrize("dtype", LARGE)
def test_in_conditions_and_indices(dtype):
    def everything(table, v, w):
        tests = [lambda i, f=f: f(v(i), w(i)) for f in CONDITIONS.values()]
        reads = [lambda i, f=f: table(f(v(i), w(i))) for f in INDICES.values()]
        return [te.compute(v.shape, lambda i: body(i)) for body in tests + reads]  # noqa: B023

    v = np.array(LARGE[dtype], dtype)
    w = np.roll(v, 1)
    results = run(everything, np.arange(97, dtype="float32"), v, w)
    for actual, (name, f) in zip(results, [*CONDITIONS.items(), *INDICES.items()], strict=True):
        assert_array_equal(actual, f(v, w), name)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32"])
def test_division_is_exact_beside_whole_quotients(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rng = np.random.default_rng(0)
    b = rng.integers(low, high, 3000, endpoint=True) >> rng.integers(0, high.bit_length(), 3000)
    b[b == 0] = 1
    ends = np.where(rng.random(3000) < 0.5, low, high)
    a = np.clip(ends // b * b + rng.integers(-1, 2, 3000), low, high)
    results = opkiln.op(lambda a, b: (a // b, a % b))(a.astype(dtype), b.astype(dtype))
    np.testing.assert_array_equal(results, np.array([a // b, a % b]).astype(dtype))


def test_splitmix64():
    def mixed(v, number):
        z = v + number(0x9E3779B97F4A7C15)
        return (z ^ (z >> number(30))) * number(0xBF58476D1CE4E5B9) - v

    def declare(v):
        return te.compute(v.shape, lambda i: mixed(v(i), lambda n: tirx.const(n, "uint64")))

    v = np.array(LARGE["int64"]).view("uint64")
    assert_array_equal(run(declare, v), mixed(v, np.uint64))


def test_an_index_may_be_a_select_cast_there_and_back():
    def from_the_end(table, at):
        def wrapped(i):
            return te.if_then_else(at[i] < 0, at[i] + 3, at[i]).astype("int64").astype("int32")

        return te.compute(at.shape, lambda i: table[wrapped(i)])

    assert_array_equal(run(from_the_end, np.array([5.0, 6, 7]), np.array([-1, 0], "int32")), [7, 5])


def test_a_cast_to_a_half_type_rounds():
    def there_and_back(v):
        return te.compute(v.shape, lambda i: v[i].astype("float16").astype("int32"))

    assert_array_equal(run(there_and_back, np.array([2049], "int32")), [2048])


def test_ldexp_reaches_as_far_as_its_result():
    x, n = np.array([1e-10, 0, 1e30, 3], "float32"), np.array([130, 200, -160, 2], "int32")
    actual = run(lambda x, n: te.compute(x.shape, lambda i: tirx.ldexp(x[i], n[i])), x, n)
    assert_array_equal(actual, np.ldexp(x, n))


@pytest.mark.parametrize("far", [2**48, 2**63 - 2, -(2**63)])
def test_a_far_row_beside_a_long_quotient_is_out_of_range(far):
    width = 2**16

    def two_rows(table, first, guarded=False):
        def cell(j):
            row = first[0] + j // width
            value = table[row, j % width]
            return te.if_then_else(te.all(row >= 0, row < 3), value, 0.0) if guarded else value

        return te.compute((2 * width,), cell)

    table, first = np.ones((3, width), "float32"), np.array([far])
    with pytest.raises(IndexError, match="axis 0 of table"):
        run(two_rows, table, first)
    assert not run(lambda table, first: two_rows(table, first, True), table, first).any()
