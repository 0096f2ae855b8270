"""A reducer of the user's is folded and differentiated as written, whatever laws it lacks."""

import dataclasses
import itertools
import math
import types

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, tirx

import opkiln
from opkiln import ops
from opkiln.dsl.ir.ops import Op
from opkiln.tools.runtime.kernel import program_of
from tests.target import assert_checks, build, run

TE = types.SimpleNamespace(
    max=te.max, min=te.min, sigmoid=te.sigmoid, exp=te.exp, log=te.log, abs=te.abs,
    log1p=tirx.log1p, logaddexp=te.logaddexp, where=te.if_then_else,
)  # fmt: skip
TORCH = types.SimpleNamespace(
    max=lambda a, b: torch.maximum(a, a * 0 + b), min=lambda a, b: torch.minimum(a, a * 0 + b),
    sigmoid=torch.sigmoid, exp=torch.exp, log=torch.log, abs=torch.abs, log1p=torch.log1p,
    logaddexp=torch.logaddexp, where=torch.where,
)  # fmt: skip

# Each is a combiner over `m`, which is te or PyTorch, and an identity.
REDUCERS = {
    "clamped sum": (lambda m, a, b: m.max(a + b, 0), 0),
    "saturating sum": (lambda m, a, b: m.min(a + b, 100), 0),
    "sigmoid": (lambda m, a, b: m.sigmoid(a + b), 0),
    "sum of sizes": (lambda m, a, b: a + m.abs(b), 0),
    "decay": (lambda m, a, b: a * 0.5 + b, 3),
    "reset": (lambda m, a, b: m.where(b < 0, b, a + b), 0),
    "capped log-sum-exp": (lambda m, a, b: m.min(m.logaddexp(a, b), 70), -200),
    "associative, with no identity": (lambda m, a, b: a + b + 1, 0),
    "log-sum-exp": (lambda m, a, b: m.logaddexp(a, b), -1e300),
}
ROWS = np.array([[1, 1, -5, 2, 0.5], [60, 75, -31, 3, 64], [-1, -2, 3, -0.25, 4]])


def folded(combine, identity, init=None, where=None):
    reducer = te.comm_reducer(lambda a, b: combine(TE, a, b), lambda t: tirx.const(identity, t))

    def declare(x):
        k = te.reduce_axis((0, x.shape[1]))

        def row(i):
            options = {"init": init and init(x, i), "where": where and where(k)}
            return reducer(x[i, k], k, **options)

        return te.compute(x.shape[:1], row)

    return declare


def assert_folds(declaration, in_torch, order=1):
    x, head = torch.tensor(ROWS, requires_grad=True), np.array([1.0, -2.0, 0.5])
    y = in_torch(x)
    (gradient,) = torch.autograd.grad(y, x, torch.tensor(head), create_graph=order > 1)
    actual = run(opkiln.value_and_grad(declaration), ROWS, head)
    for own, expected in zip(actual, (y, gradient), strict=True):
        assert_allclose(own, expected.detach(), rtol=1e-12, atol=1e-14)
    if order > 1:
        (second,) = torch.autograd.grad(gradient, x, torch.tensor(ROWS))
        own = run(opkiln.grad(opkiln.grad(declaration)), ROWS, head, ROWS)
        assert_allclose(own, second, rtol=1e-10, atol=1e-14)


def loop(combine, start, columns):
    for column in columns:
        start = combine(TORCH, start, column)
    return start


@pytest.mark.parametrize("name", REDUCERS)
def test_a_gradient_follows_the_fold(name):
    combine, identity = REDUCERS[name]
    start = torch.full((3,), identity, dtype=torch.float64)
    order = 2 if name == "sigmoid" else 1
    assert_folds(folded(combine, identity), lambda x: loop(combine, start, x.T), order)


@pytest.mark.parametrize("name", ["clamped sum", "sigmoid", "log-sum-exp"])
def test_init_and_where(name):
    combine, identity = REDUCERS[name]
    declaration = folded(combine, identity, lambda x, i: x[i, 2], lambda k: k % 2 < 1)
    assert_folds(declaration, lambda x: loop(combine, x[:, 2], x.T[::2]))
    constant = folded(combine, identity, lambda x, i: tirx.const(-7, "float64"))
    assert_folds(constant, lambda x: loop(combine, x[:, 0] * 0 - 7, x.T))
    empty = folded(combine, identity, lambda x, i: x[i, 2], lambda k: k > 9)
    assert_folds(empty, lambda x: x[:, 2])


def test_a_reducer_of_several_values_over_several_axes():
    def step(m, a, b):
        return m.max(a[0] + b[0], 0) - a[1] * 0.25, m.sigmoid(a[0] * 0.1 + a[1] * b[1]), a[2] + b[2]

    def declare(x):
        reducer = te.comm_reducer(
            lambda a, b: step(TE, a, b), lambda *dtypes: [tirx.const(0, t) for t in dtypes]
        )
        j, k = te.reduce_axis((0, 2)), te.reduce_axis((0, 2))
        first, second, count = te.compute(
            x.shape[:1], lambda i: reducer((x[i, 2 * j + k], x[i, 4], 1), [j, k])
        )
        return first * second / count

    def in_torch(x):
        zero = x[:, 0] * 0
        first, second, count = loop(step, (zero, zero, 0), [(c, x[:, 4], 1) for c in x.T[:4]])
        return first * second / count

    assert_folds(declare, in_torch)


@pytest.mark.parametrize("name", ["clamped sum", "sigmoid", "decay"])
def test_check_folds_in_order_too(name):
    assert_checks(folded(*REDUCERS[name]), [(3, 9)])


def test_a_long_fold_is_not_split():
    combine, identity = REDUCERS["clamped sum"]
    x = np.random.default_rng(0).integers(-9, 10, (2, 5000)).astype("float32")
    expected = [
        list(itertools.accumulate(row, lambda a, b: max(a + b, 0), initial=0))[-1] for row in x
    ]
    assert_array_equal(run(folded(combine, identity), x), expected)


@pytest.mark.parametrize("depth", [2000, "k"])
def test_a_deep_contraction_is_not_folded_in_blocks(depth):
    clamped = te.comm_reducer(lambda a, b: te.max(a + b, 0), lambda t: tirx.const(0, t))

    def contraction(a, b):
        k = te.reduce_axis((0, a.shape[1]))
        return te.compute((96, 64), lambda i, j: clamped(a[i, k] * b[j, k], k))

    rng, expected = np.random.default_rng(0), np.zeros((96, 64))
    a, b = (rng.integers(-3, 4, shape).astype("float32") for shape in [(96, 2000), (64, 2000)])
    for column, row in zip(a.T, b.T, strict=True):
        expected = np.maximum(expected + np.outer(column, row), 0)
    kernel = build(contraction, [(96, depth), (64, depth)])
    assert "contraction" in program_of(kernel).rules
    assert_array_equal(kernel(a, b), expected)


@pytest.mark.parametrize(
    "combine",
    [
        lambda m, a, b: m.logaddexp(a, b),
        lambda m, a, b: m.log(m.exp(a) + m.exp(b)),
        lambda m, a, b: m.max(a, b) + m.log1p(m.exp(-m.abs(a - b))),
        lambda m, a, b: (top := m.max(a, b)) + m.log(m.exp(a - top) + m.exp(b - top)),
    ],
)
def test_log_sum_exp_is_known_in_its_usual_forms(combine):
    gradient = build(opkiln.grad(folded(combine, -math.inf)), [ROWS.shape, (3,)], "float64")
    assert "slow" not in gradient.explain()
    assert_allclose(gradient(ROWS, np.ones(3)), torch.tensor(ROWS).softmax(1), rtol=1e-12)


def bits(value):
    return tirx.reinterpret("int32", value)


def through_a_stage(x):
    masked = te.compute(x.shape, lambda i: bits(x[i]) & 0x7FFFFFFF)
    return te.compute(x.shape, lambda i: tirx.reinterpret("float32", masked[i]) + 1)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: te.compute(x.shape, lambda i: tirx.reinterpret("float32", bits(x[i]) ^ 1)),
        lambda x: te.compute(x.shape, lambda i: bits(x[i]).astype("float32") * x[i]),
        through_a_stage,
    ],
)
def test_no_gradient_passes_through_bits_silently(fn):
    with pytest.raises(opkiln.Error, match=r"reinterpret.*stop_gradient"):
        build(opkiln.grad(fn), [(3,), (3,)])


def test_bits_that_carry_no_gradient_are_allowed():
    def scaled(x):
        steps = through_a_stage(ops.stop_gradient(x))
        power = te.compute(
            x.shape, lambda i: tirx.reinterpret("float32", (x[i].astype("int32") + 127) << 23)
        )
        sign = te.compute(x.shape, lambda i: te.if_then_else(bits(x[i]) < 0, -x[i], x[i]))
        return x * steps * power + sign

    x = np.float32([-1.5, 2.5])
    assert_array_equal(run(opkiln.grad(scaled), x, np.ones_like(x)), [2.5 / 2 - 1, 3.5 * 4 + 1])


def test_an_operation_with_no_rule_is_refused(monkeypatch):
    monkeypatch.setattr(Op.ERF, "row", dataclasses.replace(Op.ERF.row, gradient=None))
    with pytest.raises(opkiln.Error, match="through erf, which has no derivative"):
        build(opkiln.grad(lambda x: te.compute(x.shape, lambda i: te.erf(x[i]))), [(3,), (3,)])
