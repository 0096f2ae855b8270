"""A large operand that meets only a few columns."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tvm import te

import opkiln
from opkiln.schedules.interface.choices import dump, parse

USED = dump({"0.dots.0": {"is_used": True}})
WIDE = {"kind": "llvm", "mcpu": "znver4"}


def gaussian(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


def layer(x, w):
    return (x @ w.T).relu()


def nearest(x, w):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute((x.shape[0], w.shape[0]), lambda i, j: te.max(te.abs(x[i, k] - w[j, k]), k))


# Each works on NumPy's arrays too, unless a reference follows its shapes.
PRODUCTS = {
    "tails": (lambda x, w: x @ w.T, (7, 301), (131, 301)),
    "the few last": (lambda w, x: w @ x.T, (3, 45, 256), (2, 256)),
    "two axes of columns": (lambda x, w: x @ w.T, (2, 3, 200), (70, 200)),
    "batched": (lambda w, x: w @ x, (3, 66, 150), (3, 150, 5)),
    "computed": (lambda x, w: (x * x - 1) @ (w * 0.5).T + 1, (13, 3000), (67, 3000)),
    "a maximum": (nearest, (5, 140), (99, 140), lambda x, w: abs(x[:, None] - w).max(2)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_fixed_number_of_columns(any_machine, name):
    fn, left, right, reference = (*PRODUCTS[name], PRODUCTS[name][0])[:4]
    a, b = gaussian(*left), gaussian(*right)
    kernel = opkiln.build(fn, [left, right], config=USED)
    assert "dot products" in kernel.explain()
    assert_allclose(kernel(a, b), reference(a.astype("float64"), b), rtol=0, atol=2e-4)


@pytest.mark.parametrize("depth", [700, 1100])
def test_a_run_time_batch_takes_the_way_that_suits_it(any_machine, depth):
    w = gaussian(3001, depth)
    kernel = opkiln.build(layer, [("b", "n", depth), w.shape])
    assert "dot products" in kernel.explain()
    assert kernel.workspace_bytes < w.nbytes / 2  # the large operand is not packed
    for sizes in ((1, 1), (1, 0), (0, 1), (2, 1), (1, 2), (3, 3), (4, 3), (1, 13), (3, 50)):
        x = gaussian(*sizes, depth)
        assert_allclose(kernel(x, w), np.maximum(x.astype("float64") @ w.T, 0), rtol=0, atol=5e-4)


def test_constant_weights_are_packed_and_many_columns_take_a_register_tile():
    w = gaussian(512, 512)
    plans = [
        opkiln.build(layer, [(tokens, 512), w.shape], constants=constants, target=WIDE).explain()
        for tokens, constants in ((8, None), (8, {1: w}), (16, None))
    ]
    assert ["dot products" in plan for plan in plans] == [True, False, False]


@pytest.mark.parametrize("decision", ["layout", "tiles"])
def test_a_config_with_no_word_of_dot_products_keeps_its_rule(decision):
    shapes, config = [(4, 512), (512, 512)], dump({f"0.{decision}.0": {}})
    kernel = opkiln.build(layer, shapes, target=WIDE, config=config)
    assert "dot products" not in kernel.explain()
    assert f"0.{decision}.0" in parse(kernel.config.to_json())
