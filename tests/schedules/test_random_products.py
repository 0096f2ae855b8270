"""Random products of narrow operands, on random instructions and with random configs.

`OPKILN_TEST_PRODUCTS=500 pytest tests/schedules/test_random_products.py` runs more of them.
"""

import os
from random import Random

import numpy as np
import pytest
from tvm import te

import opkiln
from opkiln.dsl.dtypes import numpy_dtype
from opkiln.dsl.evaluator import Evaluator
from opkiln.dsl.te.trace import trace
from opkiln.schedules.interface import instructions
from tests.dsl.programs.trial import random_config

SEEDS = int(os.environ.get("OPKILN_TEST_PRODUCTS", 12))
SIDES = [1, 2, 7, 16, 17, 33, 48, 70]


class Product:
    """A batch of 1-D convolutions, which is a matrix product where the window has one tap."""

    def __init__(self, random):
        self.random, self.rng = random, np.random.default_rng(random.getrandbits(32))
        self.family = random.choice(["integer", "integer", "half", "quantised"])
        self.total = "int32" if self.family == "integer" else "float32"
        self.arrays, self.fixed = [], []
        self.taps, self.stride = random.choice([(1, 1), (1, 1), (3, 1), (3, 2), (2, 1)])
        self.batch, self.rows, self.columns = random.choice([1, 1, 3]), *random.choices(SIDES, k=2)
        self.depth = random.choice([8, 13, 32, 64, 96, 130, 256, 1100])
        self.left = self._side([self.batch, self.rows * self.stride, self.depth], is_weight=False)
        self.right = self._side([self.columns, self.taps, self.depth], is_weight=True)
        self.is_masked = random.random() < 0.5  # by the sum's condition, else by a select

    def _input(self, shape, dtype, is_fixed):
        if "int" in dtype:
            limits = np.iinfo(dtype)
            values = self.rng.integers(limits.min, limits.max, shape, endpoint=True)
            values >>= is_fixed and self.rng.random() < 0.5  # a reduced range
        else:
            values = self.rng.standard_normal(shape)
        self.fixed += [len(self.arrays)] * is_fixed
        self.arrays.append(values.astype(numpy_dtype(dtype)))
        return len(self.arrays) - 1

    def _side(self, shape, is_weight):
        """Return the function from the tensors and an index to an operand's element."""
        random, total = self.random, self.total
        is_fixed = is_weight and random.random() < 0.6
        order = random.choice([[0, 1, 2], [0, 1, 2], [2, 1, 0], [0, 2, 1]])
        is_integer = self.family == "integer" or (self.family == "quantised" and is_weight)
        kinds = ["int8", "uint8"] * 2 + ["int16", "int32"]
        dtype = random.choice(kinds if is_integer else ["bfloat16"])
        dtype = "float32" if self.family == "quantised" and not is_weight else dtype
        fields = {"int32": 8, "uint8": random.choice([1, 1, 2])}.get(dtype, 1)
        stored = [*shape[:2], -(-shape[2] // fields)]
        own = self._input([stored[axis] for axis in order], dtype, is_fixed)
        zero = random.choice([0, 0, 8, 131, None]) if is_integer else 0
        zeros = self._input([shape[0]], "uint8", is_fixed) if zero is None else None
        group = random.choice([32, 48, shape[2]])
        is_scaled = is_integer and total == "float32"
        groups = [shape[0], -(-shape[2] // group)]
        scales = self._input(groups, "float32", is_fixed) if is_scaled else None

        def element(tensors, *index):
            place = [*index[:2], index[2] // fields]
            value = tensors[own](*(place[axis] for axis in order))
            if not is_integer:
                return value.astype(total)
            value = value.astype("int32")
            if fields > 1:
                value = (value >> (index[2] % fields * 4).astype("int32")) & 15
            value -= zero if zeros is None else tensors[zeros][index[0]].astype("int32")
            value = value.astype(total)
            return value * tensors[scales][index[0], index[2] // group] if is_scaled else value

        return element

    def declare(self, *tensors):
        tap, k = te.reduce_axis((0, self.taps)), te.reduce_axis((0, self.depth))

        def total(n, i, j):
            cell = i * self.stride + tap.var - self.taps // 2
            inside = te.all(cell >= 0, cell < self.rows * self.stride)
            left, right = self.left(tensors, n, cell, k.var), self.right(tensors, j, tap.var, k.var)
            if self.is_masked:
                return te.sum(left * right, [tap, k], where=inside)
            return te.sum(te.if_then_else(inside, left, 0) * right, [tap, k])

        return te.compute((self.batch, self.rows, self.columns), total)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_product_matches_the_evaluator(seed, monkeypatch):
    random = Random(seed)
    product = Product(random)
    fitting = sorted({row.name for row in instructions.CPU if row.total == product.total})
    if random.random() < 0.7:
        monkeypatch.setenv("OPKILN_STAND_INS", ",".join(random.sample(fitting, 2)))
    arrays, policy = product.arrays, opkiln.Policy(winograd=False)
    shapes, dtypes = [a.shape for a in arrays], [a.dtype.name for a in arrays]
    constants = {position: arrays[position] for position in product.fixed}
    config = random_config(random, product.declare, shapes, dtypes, None, constants, "llvm", policy)
    options = {"constants": constants, "policy": policy, "config": config}
    kernel = opkiln.build(product.declare, shapes, dtypes, **options)
    result = kernel(*(array for i, array in enumerate(arrays) if i not in constants))

    declared = trace(product.declare, shapes, dtypes, None)
    (expected,) = Evaluator(declared.inputs, declared.outputs).estimates(arrays)
    assert (np.abs(result - expected.values) <= 2 * expected.error).all(), kernel.explain()
