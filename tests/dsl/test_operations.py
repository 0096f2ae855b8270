"""The table of operations against independent meanings, and the verifier against planted faults."""

import dataclasses
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tvm import te

from opkiln.dsl.evaluator.functions import FUNCTIONS
from opkiln.dsl.ir.expr import Tensor, integer, node, symbol, variable
from opkiln.dsl.ir.ops import MATH, Dtypes, Law, Op
from opkiln.dsl.ir.values import load
from opkiln.dsl.ir.verify import MalformedError, verified, verify
from opkiln.dsl.te.reader import read_graph
from opkiln.dsl.te.trace import trace


@pytest.mark.parametrize("name", MATH)
def test_a_math_function_means_what_the_evaluator_says(name):
    row = MATH[name].row
    operands = np.random.default_rng(0).uniform(-2, 2, (row.arity, 50))
    with np.errstate(invalid="ignore"):
        assert_allclose(row.numpy(*operands), FUNCTIONS[name].compute(*operands), rtol=1e-12)


@pytest.mark.parametrize("op", [op for op in Op if op.row.laws and op.row.numpy], ids=str)
def test_the_laws_hold(op):
    f, laws = op.row.numpy, op.row.laws
    levels = [False, True] if op.row.dtypes is Dtypes.LOGIC else [-3, 0, 1, 6]
    a, b, c = map(np.array, zip(*itertools.product(levels, repeat=3), strict=True))
    assert Law.COMMUTATIVE not in laws or np.array_equal(f(a, b), f(b, a))
    assert Law.ASSOCIATIVE not in laws or np.array_equal(f(f(a, b), c), f(a, f(b, c)))
    if Law.ORDER_ONLY in laws and op.row.dtypes in (Dtypes.NUMBER, Dtypes.COMPARE):
        assert np.array_equal(
            f(a**3 + 1, b**3 + 1), f(a, b) if f(a, b).dtype == bool else f(a, b) ** 3 + 1
        )


X, N = symbol("x", "float32"), symbol("n", "int32")
MATRIX = Tensor("m", (integer(2), integer(2)), "float32")


@pytest.mark.parametrize(
    ("e", "message"),
    [
        (node(Op.ADD, "float32", (X,)), "add has 1 operands"),
        (node(Op.ADD, "float32", (X, N)), r"add of \(float32, int32\)"),
        (node(Op.EXP, "int32", (N,)), "exp of"),
        (node(Op.LT, "float32", (X, X)), "lt of"),
        (node(Op.SELECT, "float32", (X, X, X)), "select of"),
        (load(MATRIX, [0]), "load of"),
        (Op.MULADD(X, X, X), "only in a schedule"),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_a_malformed_expression(e, message):
    with pytest.raises(MalformedError, match=f"after a pass: .*{message}"):
        verify([e], "a pass")


def test_a_malformed_graph():
    graph = read_graph(trace(lambda x: te.compute(x.shape, lambda i: x[i] + 1), [(3,)]))
    first, last = graph.stages
    stray = load(graph.inputs[0], [variable("j", 3)])
    faults = {
        "read before": (last, first),
        "no stage writes": (first,),
        "rewritten": (first, first, last),
        "no axis": (dataclasses.replace(first, values=(stray,)), last),
        "gets int32": (dataclasses.replace(first, values=(N,)), last),
    }
    for message, stages in faults.items():
        with pytest.raises(MalformedError, match=message):
            verified(dataclasses.replace(graph, stages=stages), "a pass")
