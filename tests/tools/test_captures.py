import numpy as np
from tvm import te

import opkiln
from opkiln.tools.captures import Captures

X = np.ones(3, "float32")
SCALE = 2.0


def scale(value):
    return value * SCALE


@opkiln.op
def scaled(x):
    return te.compute(x.shape, lambda i: scale(x[i]))


def test_an_op_follows_a_variable_that_it_closes_over():
    @opkiln.op
    def shifted(x):
        return te.compute(x.shape, lambda i: x[i] + shift)

    for shift in (1.0, 2.0, 1.0):
        assert np.array_equal(shifted(X), X + shift)


def test_ops_made_of_an_op_follow_the_globals_of_its_helpers(monkeypatch):
    gradient = opkiln.grad(scaled)
    derived = [scaled, opkiln.op(lambda x: scaled(x)), lambda x: gradient(x, x)]
    for value in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", value)
        assert [op(X)[0] for op in derived] == [value] * 3
    monkeypatch.setitem(globals(), "scale", lambda value: -value)
    assert [op(X)[0] for op in derived] == [-1] * 3


def test_equal_values_and_a_functions_own_assignments_are_no_change():
    calls, sizes = 0, (float("2.5"), 3)

    def count():
        nonlocal calls
        calls += 1
        return sizes

    captures = Captures(count)
    count()
    sizes = (float("2.5"), 3)
    assert not captures.have_changed()
    sizes = (2.5, 3.0)
    assert captures.have_changed()


def test_a_gradient_follows_a_later_defvjp():
    double = opkiln.op(lambda x: te.compute(x.shape, lambda i: 2 * x[i]))
    gradient = opkiln.grad(double)
    assert gradient(X, X)[0] == 2
    double.defvjp(lambda inputs, output, head: head)
    assert gradient(X, X)[0] == 1
