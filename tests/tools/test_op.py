import pickle

import numpy as np
import pytest
from tvm import te, tirx, topi

import opkiln
from opkiln import ops
from opkiln.tools.jit import chooser


@pytest.fixture
def builds(monkeypatch):
    """The shapes of each build made for an op that is declared after this."""
    seen, build = [], chooser.build

    def counted(fn, shapes, dtypes, **options):
        seen.append(shapes)
        return build(fn, shapes, dtypes, **options)

    monkeypatch.setattr(chooser, "build", counted)
    return seen


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def product(a, b):
    return te.compute(a.shape, lambda *i: a(*i) * b(*i))


def pair_sums(x):
    return te.compute((x.shape[0] // 2,), lambda i: x[2 * i] + x[2 * i + 1])


@opkiln.op
def shift(x, by=1.0):
    """Add a number."""
    return te.compute(x.shape, lambda *i: x(*i) + by)


def test_an_op_runs_and_composes_and_looks_like_its_function():
    twice = opkiln.op(lambda x: shift(shift(x), 10.0))
    assert np.array_equal(twice(ramp(4)), ramp(4) + 11)
    assert (shift.__name__, shift.__doc__) == ("shift", "Add a number.")
    assert pickle.loads(pickle.dumps(ops.max_pool2d)) is ops.max_pool2d


def test_gradients_pickle():
    x = ramp(2, 3)
    for op, count in [(opkiln.grad(ops.softmax), 2), (opkiln.value_and_grad(product, (0, 1)), 3)]:
        for derived, arrays in [(op, [x] * count), (opkiln.grad(opkiln.grad(shift)), [x] * 3)]:
            assert np.array_equal(pickle.loads(pickle.dumps(derived))(*arrays), derived(*arrays))


def test_sizes_that_answer_alike_share_a_kernel(builds):
    negate_if_even = opkiln.op(lambda x: x * (-1 if x.shape[0] % 2 == 0 else 1))
    for length in range(2, 20):
        assert np.array_equal(negate_if_even(ramp(length)), ramp(length) * -((-1) ** length))
    assert len(builds) == 3


def test_tensors_may_be_named_or_nested():
    combine = opkiln.op(lambda pair, *, last: product(product(*pair), last))
    assert np.array_equal(combine([ramp(3), ramp(3)], last=ramp(3) + 1), [0, 2, 12])


def test_attributes_that_python_holds_equal_are_told_apart():
    fill = opkiln.op(lambda value: te.compute((2,), lambda i: tirx.const(value)))
    assert [fill(value).dtype for value in (1, 1.0, True)] == [np.int32, np.float32, np.bool_]
    assert [np.signbit(fill(value)[0]) for value in (0.0, -0.0)] == [False, True]
    assert np.array_equal(opkiln.build(lambda: shift(fill(1.0)), [])(), [2, 2])


def test_an_attribute_that_cannot_be_hashed():
    count = opkiln.op(lambda x, items: shift(x, float(len(items))))
    assert [count(ramp(1), items)[0] for items in ({1}, {1, 2})] == [1, 2]


def test_200_lengths_cost_at_most_three_builds(builds):
    multiply = opkiln.op(product)
    for length in np.random.default_rng(0).permutation(200):
        assert np.array_equal(multiply(ramp(length, 3), ramp(length, 3)), ramp(length, 3) ** 2)
    assert len(builds) <= 3
    assert (("a.shape[0]", 3), ("a.shape[0]", 3)) in builds


def test_axes_that_were_equal_by_chance_come_apart(builds):
    negate = opkiln.op(lambda x: te.compute(x.shape, lambda *i: -x(*i)))
    for shape in [(4, 4), (5, 5), (6, 7), (8, 8), (3, 9)]:
        assert np.array_equal(negate(ramp(*shape)), -ramp(*shape))
    assert len(builds) == 3


def test_an_axis_of_size_one_still_broadcasts(builds):
    @opkiln.op
    def add(a, b):
        is_single = isinstance(b.shape[0], tirx.IntImm) and int(b.shape[0]) == 1
        return te.compute(a.shape, lambda i: a[i] + b[0 if is_single else i])

    for n, m in [(3, 3), (4, 4), (5, 1), (6, 6)]:
        assert np.array_equal(add(ramp(n), ramp(m) + 1), ramp(n) + ramp(m) + 1)
    assert len(builds) == 4
    add(ramp(7), ramp(7))
    assert len(builds) == 4


def test_dynamic_says_it_up_front(builds):
    multiply = opkiln.op(dynamic={0: ("n", None), 1: ("n", None)})(product)
    for length in (1, 4, 0, 9):
        assert np.array_equal(multiply(ramp(length, 2), ramp(length, 2)), ramp(length, 2) ** 2)
    assert builds == [(("n", 2), ("n", 2))]
    with pytest.raises(opkiln.Error, match="'n' is 3 as in a"):
        multiply(ramp(3, 2), ramp(4, 2))
    with pytest.raises(opkiln.Error, match=r"dynamic\[0\] is \('n', None\)"):
        multiply(ramp(3), ramp(3))
    with pytest.raises(opkiln.Error, match="dynamic is"):
        opkiln.op(product, dynamic={0: "n"})


def test_a_size_needed_as_a_number_is_built_per_shape_with_one_warning(builds):
    last = opkiln.op(lambda x: te.compute(x.shape[:1], lambda i: x[i, int(x.shape[1]) - 1]))
    with pytest.warns(RuntimeWarning, match="built anew for each shape") as caught:
        for width in range(2, 13):
            for rows in (width, width + 5):
                assert np.array_equal(last(ramp(rows, width)), ramp(rows, width)[:, -1])
    assert len(caught) == 1
    assert len(builds) == 12  # the rows are still a run-time dimension


def test_a_bad_shape_is_refused_after_an_axis_has_become_dynamic():
    for inner in (3, 4):
        ops.matmul(ramp(2, inner), ramp(inner, 2))
    with pytest.raises(ValueError, match="5"):
        ops.matmul(ramp(2, 5), ramp(6, 2))


@pytest.mark.parametrize("kind", [float, np.float32, np.float64, lambda v: np.array(v, "f4")])
def test_changing_a_scalar_builds_nothing(builds, kind):
    scale = opkiln.op(lambda x, by, plus: te.compute(x.shape, lambda i: x[i] * by() + int(plus)))
    for by in (2.0, 3.0, -1.0):
        result = scale(ramp(3), kind(by), 7)
        assert result.dtype == np.float32
        assert np.array_equal(result, ramp(3) * by + 7)
    assert builds == [((3,), ())]


def test_dynamic_can_name_a_scalar(builds):
    scale = opkiln.op(lambda x, by: topi.multiply(x, by), dynamic={1: ()})
    assert [scale(ramp(2), by)[1] for by in (2.0, 3.0)] == [2, 3]
    assert len(builds) == 1


def test_mixed_dtypes():
    take = opkiln.op(lambda table, at: te.compute(at.shape, lambda i: table[at[i]]))
    at = np.array([2, 0, 2], np.int32)
    assert np.array_equal(take(ramp(4) + 1, at), [3, 1, 3])
    assert np.array_equal(opkiln.grad(take)(ramp(4), at, ramp(3) + 1), [2, 0, 4, 0])
    with pytest.raises(IndexError, match="table"):
        take(ramp(4), at + 2)
    with pytest.raises(TypeError, match="only floating inputs"):
        opkiln.grad(take, 1)(ramp(4), at, ramp(3))


def test_grad_and_value_and_grad():
    a, b, head = ramp(3) + 1, ramp(3) + 5, ramp(3)
    assert np.array_equal(opkiln.grad(product, 1)(a, b, head), a * head)
    assert np.array_equal(opkiln.grad(product, (1, 0))(a, b, head), [a * head, b * head])
    assert np.array_equal(opkiln.value_and_grad(product)(a, b, head), [a * b, b * head])
    assert np.array_equal(opkiln.grad(ops.sum)(a, 2.0), [2, 2, 2])


def test_a_head_for_each_floating_output():
    def three(x, y=None):
        return product(x, x), ops.argmax(x), shift(x)

    x = ramp(4)
    assert np.array_equal(opkiln.grad(three)(x, x + 1, x + 2), 2 * x * (x + 1) + x + 2)
    with pytest.raises(TypeError, match="a head for each floating output"):
        opkiln.grad(three)(x, x)


def test_a_gradient_is_partial_when_inputs_are_one_tensor():
    composed = opkiln.op(lambda x, head: opkiln.grad(product)(x, x, head))
    assert np.array_equal(composed(ramp(3), ramp(3)), ramp(3) ** 2)


def test_a_gradient_with_run_time_sizes(builds):
    gradient = opkiln.grad(pair_sums)
    for length in range(4, 12):
        head = ramp(length // 2) + 1
        assert np.array_equal(gradient(ramp(length), head), [*head.repeat(2), 0][:length])
    assert len(builds) <= 3
    with pytest.raises(opkiln.Error, match=r"the head has shape \(3,\); it must be \(5,\)"):
        gradient(ramp(10), ramp(3))


@pytest.mark.parametrize(("wrt", "message"), [(2, "0 to 1"), (-1, "0 to 1"), ("a", "wrt is 'a'")])
def test_bad_wrt(wrt, message):
    with pytest.raises(opkiln.Error, match=message):
        opkiln.grad(product, wrt)(ramp(2), ramp(2), ramp(2))


def test_defvjp_replaces_the_gradient_inside_other_ops_too():
    @opkiln.op
    def snap(x, unused, step=1.0):
        return te.compute(x.shape, lambda i: te.floor(x[i] / step) * step)

    @snap.defvjp
    def _(inputs, output, head, step):
        return te.compute(head.shape, lambda i: head[i] * step + output[i] + inputs[0][i]), None

    x = ramp(3) + 0.5
    gradient, none = opkiln.grad(snap, (0, 1))(x, x, ramp(3), step=2.0)
    assert np.array_equal(gradient, ramp(3) * 2 + [0, 0, 2] + x)
    assert not none.any()
    outer = opkiln.grad(lambda v: shift(snap(v, v)))
    assert np.array_equal(outer(x, ramp(3)), 2 * ramp(3) + x)
    snap.defvjp(lambda inputs, output, head: (head,))
    with pytest.raises(opkiln.Error, match="returned 1 gradients"):
        opkiln.grad(snap)(x, x, x)


def test_bad_calls():
    with pytest.raises(TypeError, match=r"shift\(x, by\) cannot take these arguments"):
        shift(ramp(2), bye=1)
    with pytest.raises(TypeError, match="complex64"):
        shift(ramp(2).astype(np.complex64))
    with pytest.raises(TypeError, match=r"both te\.Tensors and arrays"):
        opkiln.build(lambda a: ops.matmul(a, ramp(2, 2)), [(2, 2)])
    with pytest.raises(opkiln.Error, match="list"):
        shift([1.0, 2.0])
