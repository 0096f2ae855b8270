"""Ordinary Python in a declaration means what it says, or is refused."""

import functools
import math
import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, tirx, topi

import opkiln
from opkiln import ops
from tests.target import assert_checks, build, run


def ramp(*shape, dtype="float32"):
    return np.arange(math.prod(shape), dtype=dtype).reshape(shape)


def scaled_by(factor):
    return lambda x: te.compute(x.shape, lambda *i: x(*i) * factor(x.shape[-1]))


def median(x):
    n = x.shape[0]
    return te.compute((), lambda: (x[n // 2 - 1] + x[n // 2]) / 2 if n % 2 == 0 else x[n // 2])


def test_a_result_does_not_depend_on_earlier_shapes():
    op = opkiln.op(median)
    lengths = [4, 6, 8, 7, 5, 10, 1, 2, 9]
    assert [op(ramp(n)) for n in lengths] == [np.median(ramp(n)) for n in lengths]


# Each is asked of a size, and of a Python int for the reference.
QUESTIONS = {
    "==": lambda n: 2 if n == 6 else 3,
    "!=": lambda n: 2 if n != 6 else 3,
    "<": lambda n: 2 if 5 < n <= 7 else 3,
    "truth": lambda n: 2 if n % 3 else 3,
    "not and or": lambda n: 2 if not n % 2 and (n > 7 or n == 4) else 3,
    "in a tuple": lambda n: 2 if n in (None, 6, 8) else 3,
    "in a set": lambda n: 2 if n in {6, 8} else 3,
    "in a range": lambda n: 2 if n in range(6, 8) else 3,
    "dict.get": lambda n: {6: 2, 7: 5}.get(n, 3),
    "a tuple as key": lambda n: {(6, 1): 2}.get((n, 1), 3),
    "list.index": lambda n: [9, 8, 7, 6, 5, 4].index(n),
    "max": lambda n: max(n, 6) - min(7, n),
    "a power of two": lambda n: 2 if n & (n - 1) == 0 else 3,
    "a float": lambda n: 2 if n / 2 == 3 else 3,
    "math": lambda n: math.sqrt(n) + math.ceil(n / 4),
    "numpy": lambda n: 1 / np.sqrt(n),
    "1 / n": lambda n: 1 / n,
    "powers": lambda n: n**-0.5 + n**2 + 2**n,
    "range": lambda n: sum(range(n)),
    "list": lambda n: len([0] * n) + [1, 2, 3][n % 3],
    "rounding": lambda n: int(n * 0.7) + round(n / 4) + abs(6 - n) + divmod(n, 4)[1],
    "its type": lambda n: 2 if isinstance(n, int | tirx.IntImm) and n % 2 == 0 else 3,
    "its value": lambda n: getattr(n, "value", n if isinstance(n, int) else 1),
    "a loop": lambda n: next(k for k in range(99) if 2**k >= n),
}


@pytest.mark.parametrize("question", QUESTIONS.values(), ids=QUESTIONS)
def test_a_size_acts_as_a_number(question):
    op = opkiln.op(scaled_by(question))
    for n in (4, 5, 6, 8, 7):
        assert_allclose(op(ramp(n)), ramp(n) * question(n), rtol=1e-6)


def test_a_refusal_that_is_caught_does_not_choose_the_branch():
    def weight(n):
        try:
            return {6: 2}[n]
        except Exception:
            return 3

    op = opkiln.op(scaled_by(weight))
    assert [op(ramp(n))[1] for n in (4, 5, 6)] == [3, 3, 2]


def test_a_fixed_size_computes_as_python_does():
    for n, factor in [(100, 0.29), (10, 0.7), (30, 0.1), (2**24 + 1, 1.0)]:
        whole = opkiln.op(lambda x, f=factor: te.compute((), lambda: int(x.shape[0] * f)))
        assert whole(np.empty((n, 0), "float32")) == int(n * factor)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_made_of_sizes_are_pythons_whether_the_size_is_fixed_or_not(dtype):
    formulas = [lambda n: n * 0.3, lambda n: -(1.0 / n), lambda n: n**-0.5, lambda n: 1.1**n / 7]

    general = build(lambda x: [scaled_by(f)(x) for f in formulas], [("n",)], dtype)
    for n in (7, 50):
        x = ramp(n, dtype=dtype)
        fixed = run(lambda x: [scaled_by(f)(x) for f in formulas], x)
        for results in (fixed, general(x)):
            assert_allclose(results, [x * f(n) for f in formulas], rtol=1e-15)
    asked = scaled_by(lambda n: math.ceil(n * 0.3) + (100 if n * 0.3 == 15 else 0))
    assert run(asked, ramp(50, dtype=dtype))[1] == 115
    assert_checks(scaled_by(formulas[1]), [("n",)], dtype)


def test_symbols_are_keys_and_are_found_as_themselves():
    def transposed_sums(x):
        ranges = {n: te.reduce_axis((0, n)) for n in x.shape}
        axes = list(ranges.values())
        assert (axes.index(axes[1]), axes[0] in axes[1:]) == (1, False)

        @functools.cache
        def at(i, j):
            return x[i, j] * 2

        def element(*index):
            swap, memo = dict(zip(index, index[::-1], strict=True)), {}
            if index[0] not in memo:
                memo[index[0]] = at(swap[index[0]], swap[index[1]])
            return memo[index[0]] + index.index(index[1])

        return te.compute(x.shape[::-1], element)

    for shape in [(2, 3), ("n", "m")]:
        assert_array_equal(build(transposed_sums, [shape])(ramp(2, 3)), ramp(2, 3).T * 2 + 1)


def test_two_sizes_are_compared():
    @opkiln.op
    def visible(q, k):
        causal = q.shape[0] == k.shape[0]
        shape = (q.shape[0], k.shape[0])
        return te.compute(shape, lambda i, j: te.if_then_else(j <= i if causal else True, 1, 0))

    for n, m in [(2, 3), (4, 5), (3, 3), (5, 2), (6, 6)]:
        assert_array_equal(visible(ramp(n), ramp(m)), np.tri(n) if n == m else np.ones((n, m)))


def test_tvms_helpers_take_a_size_as_a_number():
    def helped(x):
        n = x.shape[0]
        return x * te.const(1 / n, "float32") + tirx.const(
            n, "float32"
        ) * topi.utils.equal_const_int(n, 3)

    op = opkiln.op(helped)
    for n in (2, 4, 3):
        assert_allclose(op(ramp(n)), ramp(n) / n + n * (n == 3))


def test_a_derived_size_of_one_still_broadcasts():
    op = opkiln.op(lambda x, y: x + te.compute((y.shape[0] // 2,), lambda i: y[i] + 1))
    for n, m in [(2, 4), (3, 6), (4, 9), (4, 2), (5, 3)]:
        assert_array_equal(op(ramp(n), ramp(m)), ramp(n) + ramp(m // 2) + 1)


def test_a_gradient_and_a_check_follow_the_guards():
    fn = scaled_by(lambda n: 2.0 if n > 6 else 3.0)
    gradient = opkiln.grad(fn)
    assert [gradient(ramp(n), ramp(n))[1] for n in (4, 5, 8, 3)] == [3, 3, 2, 3]
    assert_checks(scaled_by(lambda n: 2.0 if n > 100 else 3.0), [("n",)])
    assert_checks(median, [("n",)], inputs=[ramp(6)])


SHAPE_QUESTIONS = [
    lambda s: s == (2, 3),
    lambda s: s != (2, 3),
    lambda s: s[1:] == (3,),
    lambda s: (2,) == s[:1],  # noqa: SIM300
    lambda s: 3 in s,
    lambda s: s in {(2, 3), (7, 7)},
    lambda s: s[::-1] == s,
    lambda s: len(set(s)) == 1,
    lambda s: s.count(4) == 1,
]


@pytest.mark.parametrize("question", SHAPE_QUESTIONS)
def test_a_shape_acts_as_a_tuple(question):
    op = opkiln.op(lambda x: te.compute((), lambda: int(question(x.shape))))
    for shape in [(4, 5), (5, 6), (2, 3), (3, 3)]:
        assert op(ramp(*shape)) == question(shape)


def test_slices_of_a_shape_join_with_tuples_and_lists():
    def shapes(x):
        grown = x.shape[:-1]
        grown.append(1)
        joined = [x.shape[:-1] + (1,), x.shape[:1] + [1], (1,) + x.shape[1:], [1] + x.shape[1:]]  # noqa: RUF005
        return [te.compute(shape, lambda *i: x(*i)) for shape in [grown, *joined]]

    results = build(shapes, [("n", 3)])(ramp(2, 3))
    assert [y.shape for y in results] == [(2, 1)] * 3 + [(1, 3)] * 2


def test_with_no_sizes_at_hand_the_general_case_is_checked_at_each_call(tmp_path):
    kernel = opkiln.build(median, [("n",)])
    kernel.export(tmp_path / "libmedian.so")
    for callee in (kernel, opkiln.load(tmp_path / "libmedian.so")):
        assert callee(ramp(5)) == 2
        with pytest.raises(opkiln.Error, match=r"for sizes where n % 2 != 0"):
            callee(ramp(6))


def test_an_assertion_on_sizes_is_checked_at_each_call():
    def halves(x, y):
        assert x.shape[0] % 8 == 0
        assert x.shape[0] <= 64
        if x.shape != y.shape:
            raise ValueError("they must match")
        return x + y

    kernel = build(halves, [("n",), ("m",)])
    assert_array_equal(kernel(ramp(16), ramp(16)), 2 * ramp(16))
    for n, m in [(12, 12), (72, 72), (16, 8)]:
        with pytest.raises(opkiln.Error, match="for sizes where"):
            kernel(ramp(n), ramp(m))


@pytest.mark.parametrize("name", ["math", "range", "dict.get", "a float"])
def test_a_named_dimension_is_no_number(name):
    with pytest.raises(
        opkiln.Error, match="as a number, but it is known only when the kernel runs"
    ):
        build(scaled_by(QUESTIONS[name]), [("n",)])


def test_counting_up_to_a_named_dimension_is_refused():
    with pytest.raises(opkiln.Error, match="as a number"):
        build(scaled_by(lambda n: next(k for k in range(10**9) if k == n)), [("n",)])


BRANCHES = [
    lambda x, y, i: x[i] if i % 2 == 0 else -x[i],
    lambda x, y, i: x[i] if i != 0 else -x[i],
    lambda x, y, i: x[i] if y[i] != -100 else 0.0,
    lambda x, y, i: x[i] if y(i) == 0 else 0.0,
    lambda x, y, i: x[i] if x[i] > 0 else 0.0,
    lambda x, y, i: x[i] if y[i] else 0.0,
    lambda x, y, i: 0.0 if (v := x(i)) != v else v,
    lambda x, y, i: x[i] if i in (0, 2) else 0.0,
    lambda x, y, i: x[i] if i in {0, 2} else 0.0,
    lambda x, y, i: x[i] * {0: 1.0}.get(i % 2, 2.0),
    lambda x, y, i: x[i] if i == x.shape[0] - 1 else 0.0,
    lambda x, y, i: x[i] if x.shape[0] - 1 == i else 0.0,
    lambda x, y, i: x[i] * {0: 1.0, 1: 2.0}[i % 2],
    lambda x, y, i: x[i] * [1.0, 2.0][i % 2],
    lambda x, y, i: te.if_then_else(i == 0 or i == 2, x[i], 0.0),
    lambda x, y, i: te.if_then_else(not i == 0, x[i], 0.0),  # noqa: SIM201
    lambda x, y, i: max(x[i], 0.0),
    lambda x, y, i: math.exp(x[i]),
    lambda x, y, i: te.sum(x[k] if (k := te.reduce_axis((0, 4))) == i else 0.0, k),
    lambda x, y, i: x[i] if x == 0 else 0.0,
]


@pytest.mark.parametrize("body", BRANCHES)
def test_a_branch_on_an_index_or_a_value_is_refused(body):
    with pytest.raises(opkiln.Error, match=r"te\.if_then_else"):
        build(
            lambda x, y: te.compute(x.shape, lambda i: body(x, y, i)),
            [(4,)] * 2,
            ["float32", "int32"],
        )


def test_a_branch_in_a_reducer_is_refused():
    reducer = te.comm_reducer(lambda a, b: b if a == 0 else a, lambda t: tirx.const(0, t))
    k = te.reduce_axis((0, 4))
    with pytest.raises(opkiln.Error, match=r"te\.if_then_else"):
        build(lambda x: te.compute((), lambda: reducer(x[k], k)), [(4,)])


def test_tensors_compare_element_by_element():
    def compared(x, y):
        masks = [x == 0, x != 0, 5 == x, x == y, x != y, x < 5, x >= y]  # noqa: SIM300
        return [x * 0 + mask for mask in masks]

    x, y = np.array([0, 5], "float32"), np.array([[0, 7], [1, 5]], "float32")
    expected = [x == 0, x != 0, x == 5, x == y, x != y, x < 5, x >= y]
    for actual, wanted in zip(run(compared, x, y), expected, strict=True):
        assert_array_equal(actual, wanted.astype("float32"), strict=True)
    assert run(lambda h: h == 0.1, np.array([0.1, 0.2], "float16")).tolist() == [True, False]


@pytest.mark.parametrize("other", [[0, 5], te.placeholder((3,))])
def test_a_comparison_with_no_elements_is_no_value(other):
    with pytest.raises(opkiln.Error, match="could not be declared"):
        build(lambda x: x + (x == other), [(2,)])


def test_a_list_of_tensors_is_still_searched_by_identity():
    def found(x, y, z):
        answers = [y in [x, z, y], y in [x, z], [z, x, y].index(y), {x: 1, y: 2}[y], bool(x != y)]
        return [topi.full((), "int32", int(a)) for a in answers]

    assert list(run(found, ramp(2), ramp(2), ramp(3))) == [1, 0, 2, 2, 1]
    assert run(lambda x, y: x + 1 if y not in [x] else x, ramp(1), ramp(1)) == 1


def test_tvm_is_unchanged_outside_a_declaration():
    def observed():
        n, x = te.var("n"), te.placeholder((2, 3))
        with pytest.raises(TypeError):
            range(x.shape[0])
        return bool(n % 2 == 0), x == 0, x.shape == (2, 3), type(x.shape[:1])

    before, seen = dict(vars(te.Tensor)), []

    def declare(x):
        other = threading.Thread(target=lambda: seen.append(observed()))
        other.start()
        other.join()
        return x + 1

    build(declare, [(2,)])
    assert [*seen, observed()] == [(False, False, False, list)] * 2
    assert dict(vars(te.Tensor)) == before


def test_an_op_composes_on_tensors_that_opkiln_did_not_make():
    n = te.var("n")
    assert opkiln.op(scaled_by(lambda d: 1 / math.sqrt(d)))(te.placeholder((n, 4))).ndim == 2
    assert ops.softmax(te.placeholder((n, n))).ndim == 2


def test_a_value_that_is_used_twice_at_each_of_many_steps():
    def root(v):
        e = v
        for _ in range(40):
            e = 0.5 * (e + v / e)
        return e

    def roots(x):
        k = te.reduce_axis((0, x.shape[0]))
        return te.compute(x.shape, lambda i: root(x[i])), te.compute(
            (), lambda: te.sum(root(x[k]), k)
        )

    x = ramp(5) + 1
    adding = te.comm_reducer(lambda a, b: a + root(b), lambda t: tirx.const(0, t))
    k = te.reduce_axis((0, 5))
    assert_allclose(
        run(lambda x: te.compute((), lambda: adding(x[k], k)), x), np.sqrt(x).sum(), 1e-6
    )
    each, total = run(roots, x)
    assert_allclose([*each, total], [*np.sqrt(x), np.sqrt(x).sum()], rtol=1e-6)
    assert_allclose(
        run(opkiln.grad(roots), x, x, np.float32(1)), (x + 1) / 2 / np.sqrt(x), rtol=1e-5
    )


RUNAWAYS = """
import gc, numpy as np, opkiln
from tvm import te, topi

def repeated(step, x):
    for _ in range(100_000):
        x = step(x)
    return x

for fn in [
    lambda x: repeated(lambda t: te.compute(t.shape, lambda i: t[i] + 1), x),
    lambda x: repeated(topi.exp, x),
    lambda x: te.compute(x.shape, lambda i: repeated(te.abs, x[i])),
]:
    try:
        opkiln.op(fn)(np.ones(2, "float32"))
    except opkiln.Error as error:
        print(error)
    gc.collect()
"""


def test_a_runaway_declaration_is_refused_and_the_process_lives():
    done = subprocess.run(
        [sys.executable, "-c", RUNAWAYS], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("over 10000 stages"), done.stdout.count("too large")) == (2, 1)
