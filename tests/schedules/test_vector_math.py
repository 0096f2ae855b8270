"""The vector math functions, in units of the last place against NumPy in float64."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tvm import te, tirx

import opkiln
from opkiln.schedules.interface.choices import dump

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
    "tan": (np.tan, 3),
    "asin": (np.arcsin, 2.5),
    "acos": (np.arccos, 1.5),
    "atan": (np.arctan, 2),
    "sinh": (np.sinh, 2),
    "cosh": (np.cosh, 2),
    "tanh": (np.tanh, 2),
    "asinh": (np.arcsinh, 2.5),
    "acosh": (np.arccosh, 2),
    "atanh": (np.arctanh, 2.5),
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
    assert name == "tan" or f"{name}f" not in kernel.source("asm")  # it has a call for huge angles


def test_an_exponential_has_the_same_bits_with_and_without_vscalefps(cache, monkeypatch):
    def powers(x):
        return te.compute(x.shape, lambda i: te.exp(x[i]))

    x = np.concatenate([np.linspace(-110, 95, 100_000, dtype="f"), EDGES])
    wide = opkiln.build(powers, [x.shape], target={"kind": "llvm", "mcpu": "skylake-avx512"})
    assert "vscalefps" in wide.source("asm")
    usual = opkiln.build(powers, [x.shape])(x)
    monkeypatch.setattr("opkiln.schedules.cpu.emit.scaling.is_scaled", lambda scope, e: False)
    plain = opkiln.build(powers, [("n",)])
    assert "vscalefps" not in plain.source("asm")
    assert_array_equal(plain(x), usual)


@pytest.mark.parametrize("stored", [{"vectors": 0, "width": 1}, {"vectors": 1, "width": 4}])
def test_a_sum_of_exponentials_takes_the_config_of_any_release(stored):
    x = np.random.default_rng(0).standard_normal((64, 1001)).astype("float32")
    kernel = opkiln.build(lambda x: x.exp().sum(1), [x.shape], config=dump({"0.nest.0": stored}))
    np.testing.assert_allclose(kernel(x), np.exp(x.astype("float64")).sum(1), rtol=1e-6)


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


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "erf"])
def test_in_float64(name):
    rng = np.random.default_rng(0)
    spread = [rng.uniform(-limit, limit, 100_000) for limit in (1, 3, 40, 750)]
    x = np.concatenate([rng.integers(-(2**63), 2**63, 200_000).view("float64"), *spread, EDGES])
    kernel = opkiln.build(
        lambda x: te.compute(x.shape, lambda i: getattr(tirx, name)(x[i])), [x.shape], "float64"
    )
    with np.errstate(all="ignore"):
        assert worst_ulp(kernel(x), FUNCTIONS[name][0](x.astype(np.longdouble))) <= 3
    assert name in ("sin", "cos", "tan") or "call" not in kernel.source("asm")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("name", "reference", "allowed"),
    [("atan2", np.arctan2, 2), ("hypot", np.hypot, 1.5), ("fmod", np.fmod, 0)],
)
def test_functions_of_two(name, reference, allowed, dtype):
    rng = np.random.default_rng(0)
    anything = rng.integers(0, 2**64, 40_000, "uint64").view(dtype)[:40_000].reshape(2, -1)
    near = rng.standard_normal((2, 20_000)).astype(dtype)
    multiples = near[1] * rng.integers(0, 2 ** rng.integers(1, 60, 20_000)).astype(dtype), near[1]
    edges = np.reshape(np.meshgrid(EDGES, EDGES), (2, -1))
    x, y = np.concatenate([anything, near, multiples, edges], 1)
    result = opkiln.op(lambda x, y: getattr(x, name)(y))(x, y)
    with np.errstate(all="ignore"):
        exact = reference(x.astype(np.longdouble), y.astype(np.longdouble))
        assert worst_ulp(result, exact) <= allowed
    assert_array_equal(np.signbit(result[exact == 0]), np.signbit(exact[exact == 0]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_angles_that_programs_take_for_constants_are_rounded_well(dtype):
    def angles(x):
        return x.asin(), x.acos(), x.atan(), x.atan2(x.abs())

    x = np.array([0, 1, -1], dtype)
    turns = [[0, 1 / 2, -1 / 2], [1 / 2, 0, 1], *[[0, 1 / 4, -1 / 4]] * 2]
    assert_array_equal(opkiln.op(angles)(x), (np.array(turns) * np.pi).astype(dtype))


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
