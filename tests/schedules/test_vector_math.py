"""The vector math functions, in units of the last place against NumPy in float64."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tvm import te, tirx

import opkiln

# Each with its reference, and the most ulp that it may be off by.
FUNCTIONS = {
    "exp": (np.exp, 1.5),
    "exp2": (np.exp2, 1.5),
    "log": (np.log, 1.5),
    "log2": (np.log2, 2),
    "log10": (np.log10, 2.5),
    "log1p": (np.log1p, 2),
    "sin": (np.sin, 2.5),
    "cos": (np.cos, 2.5),
    "tanh": (np.tanh, 2),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "erf": (np.vectorize(math.erf), 2),
}
EDGES = np.array(
    [0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, np.inf, -np.inf, np.nan, 1e-45, 3e38], "f4"
)


def worst_ulp(actual, exact):
    rounded = exact.astype(actual.dtype)
    is_finite = np.isfinite(rounded)
    assert_array_equal(actual[~is_finite], rounded[~is_finite])
    return (abs(actual - exact)[is_finite] / np.spacing(abs(rounded[is_finite]))).max()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_across_all_magnitudes(name):
    reference, allowed = FUNCTIONS[name]
    x = np.concatenate([np.arange(0, 2**32, 4099).astype("uint32").view("float32"), EDGES])
    kernel = opkiln.build(
        lambda x: te.compute(x.shape, lambda i: getattr(tirx, name)(x[i])), [x.shape]
    )
    with np.errstate(all="ignore"):
        assert worst_ulp(kernel(x), reference(x.astype("float64"))) <= allowed
    assert f"{name}f" not in kernel.source("asm")


def test_sines_reach_one_and_never_pass_it():
    sin, cos = opkiln.op(lambda x: x.sin()), opkiln.op(lambda x: x.cos())
    assert_array_equal(cos(np.float32([0, -0.0, np.pi, 2 * np.pi])), [1, 1, -1, 1])
    assert_array_equal(sin(np.float32([np.pi / 2, -np.pi / 2])), [1, -1])
    assert sin(np.arange(1.565, 1.577, 2**-23).astype("float32")).max() == 1


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_a_sine_does_not_depend_on_a_huge_neighbour(name):
    function = opkiln.op(lambda x: getattr(x, name)())
    x = np.random.default_rng(0).uniform(-70_000, 70_000, 10_001).astype("float32")
    mixed = np.where(np.arange(x.size) % 5, x, np.float32(1e30))
    assert_array_equal(function(mixed)[x == mixed], function(x)[x == mixed])
    assert worst_ulp(function(mixed), getattr(np, name)(mixed.astype("float64"))) <= 2


@pytest.mark.parametrize("name", ["exp", "log", "log2", "log10", "log1p", "tanh", "sigmoid"])
def test_in_float64(name):
    rng = np.random.default_rng(0)
    spread = [rng.uniform(-limit, limit, 100_000) for limit in (1, 3, 40, 750)]
    x = np.concatenate([rng.integers(-(2**63), 2**63, 200_000).view("float64"), *spread, EDGES])
    kernel = opkiln.build(
        lambda x: te.compute(x.shape, lambda i: getattr(tirx, name)(x[i])), [x.shape], "float64"
    )
    with np.errstate(all="ignore"):
        assert worst_ulp(kernel(x), FUNCTIONS[name][0](x.astype(np.longdouble))) <= 3
    assert "call" not in kernel.source("asm")


@pytest.mark.parametrize(("dtype", "reach"), [("float32", 37), ("float64", 307)])
def test_log10_of_a_power_of_ten_is_whole(dtype, reach):
    exponents = np.arange(-reach, reach + 2)
    x = np.array([float(f"1e{n}") for n in exponents], dtype)
    kernel = opkiln.build(lambda x: te.compute(x.shape, lambda i: te.log10(x[i])), [x.shape], dtype)
    assert_array_equal(kernel(x), exponents)


def test_power():
    rng = np.random.default_rng(0)
    x = np.exp(rng.uniform(-100, 88, 500_000) * rng.choice([1, 1e-2, 1e-5], 500_000)).astype("f4")
    y = (rng.uniform(-104, 90, x.shape) / (np.log(x.astype("f8")) + 1e-9)).astype("f4")
    x, y = (
        np.concatenate([v, edge.ravel()])
        for v, edge in zip((x, y), np.meshgrid(EDGES, EDGES), strict=True)
    )
    kernel = opkiln.build(
        lambda x, y: te.compute(x.shape, lambda i: te.power(x[i], y[i])), [x.shape] * 2
    )
    with np.errstate(all="ignore"):
        exact = np.power(x.astype("float64"), y.astype("float64"))
        assert worst_ulp(kernel(x, y), exact) <= 2
    is_number = ~np.isnan(exact)
    assert_array_equal(np.signbit(kernel(x, y))[is_number], np.signbit(exact)[is_number])
