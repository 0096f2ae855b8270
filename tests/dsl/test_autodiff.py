"""Derived gradients are right, by finite differences, and cheap, by counting their iterations."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tvm import sym, te, tirx

import opkiln
from opkiln import ops
from opkiln.dsl.ir.ops import MATH
from opkiln.dsl.te.trace import trace
from tests.target import assert_checks, run

STEPS = ("floor", "ceil", "trunc", "round")
CALLS = {"pow": te.power, "atan2": tirx.atan2, "hypot": tirx.hypot, "fmod": te.fmod}
CALLS |= {"copysign": tirx.copysign, "nextafter": tirx.nextafter}
CALLS |= {"fma": lambda a, b: tirx.op.fma(a, b, a)}


def axes(*extents):
    return [te.reduce_axis((0, extent)) for extent in extents]


def test_every_intrinsic_has_a_rule():
    assert all(op.row.gradient for op in MATH.values())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_derivative_of_every_intrinsic(dtype):
    def everything(x, y):
        def of(name):
            if name in CALLS:
                return lambda i: CALLS[name](x[i], y[i])
            function = te.abs if name == "fabs" else getattr(tirx, name)
            return lambda i: function(x[i] + 1 if name == "acosh" else x[i])

        return [te.compute(x.shape, of(name), name=name) for name in MATH if name not in STEPS]

    rng = np.random.default_rng(0)
    assert_checks(everything, inputs=list(rng.uniform(0.1, 0.9, (2, 11)).astype(dtype)))


def window(position, size, taps):
    """A weighted sum of `taps` cells at `position(i, k)`, for `size` outputs."""

    def declare(x, w):
        (k,) = axes(taps)
        return te.compute((size,), lambda i: te.sum(x[position(i, k)] * w[k], k))

    return declare


def triangle(x, w):
    def row(i):
        k = te.reduce_axis((0, i + 1))
        return te.sum(x[k] * w[i], k)

    return te.compute(x.shape, row)


def concatenation(a, b):
    return te.compute((70,), lambda i: te.if_then_else(i < 30, a[i], b[i - 30]))


def pixel_shuffle(x):
    return te.compute((3, 12, 10), lambda c, i, j: x[c * 4 + i % 2 * 2 + j % 2, i // 2, j // 2])


INDEXINGS = {
    "shift": (window(lambda i, k: i + k, 60, 5), [(64,), (5,)]),
    "stride": (window(lambda i, k: 4 * i + k, 15, 8), [(64,), (8,)]),
    "dilation": (window(lambda i, k: i + 3 * k, 52, 5), [(64,), (5,)]),
    "stride and dilation": (window(lambda i, k: 4 * i + 3 * k, 20, 8), [(98,), (8,)]),
    "a common factor": (window(lambda i, k: 4 * i + 4 * k, 20, 5), [(93,), (5,)]),
    "flip": (window(lambda i, k: 63 - i - k, 60, 5), [(64,), (5,)]),
    "clamp": (window(lambda i, k: te.min(te.max(i + k - 2, 0), 63), 64, 5), [(64,), (5,)]),
    "mirror": (window(lambda i, k: te.abs(i + k - 2), 62, 5), [(64,), (5,)]),
    "wrap": (window(lambda i, k: (i + k) % 64, 64, 5), [(64,), (5,)]),
    "upsampling": (window(lambda i, k: i // 4 + k, 120, 3), [(32,), (3,)]),
    "tiling": (lambda x: te.compute((90,), lambda i: x[i % 9]), [(9,)]),
    "broadcast": (lambda x: te.compute((7, 9, 5), lambda i, j, k: x[j]), [(9,)]),
    "flatten": (lambda x: te.compute((210,), lambda i: x[i // 35, i // 5 % 7, i % 5]), [(6, 7, 5)]),
    "unflatten": (lambda x: te.compute((6, 7, 5), lambda i, j, k: x[i * 35 + j * 5 + k]), [(210,)]),
    "reshape": (
        lambda x: te.compute((14, 15), lambda i, j: x[(i * 15 + j) // 21, (i * 15 + j) % 21]),
        [(10, 21)],
    ),
    "pixel shuffle": (pixel_shuffle, [(12, 6, 5)]),
    "concatenation": (concatenation, [(30,), (40,)]),
    "triangle": (triangle, [(40,), (40,)]),
    "adaptive": (lambda x: ops.adaptive_avg_pool2d(x, 6), [(1, 2, 29, 13)]),
    "strided convolution": (
        lambda x, w: ops.conv2d(x, w, stride=3),
        [(1, 4, 21, 21), (5, 4, 6, 6)],
    ),
    "strided 1x1": (lambda x, w: ops.conv2d(x, w, stride=2), [(1, 8, 16, 16), (16, 8, 1, 1)]),
    "groups": (lambda x, w: ops.conv2d(x, w, groups=4), [(1, 12, 9, 9), (8, 3, 3, 3)]),
}


def iterations(outputs):
    """The points of the largest loop nest and of all reductions, counted on the raw `te`."""
    seen, pending, counts = set(), [output.op for output in outputs], []
    while pending:
        stage = pending.pop()
        if stage not in seen and isinstance(stage, te.ComputeOp):
            seen.add(stage)
            pending += [tensor.op for tensor in stage.input_tensors]
            analyzer, extents = sym.Analyzer(), []
            for axis in (*stage.axis, *stage.reduce_axis):
                extents.append(analyzer.const_int_bound(axis.dom.extent).max_value)
                analyzer.bind(axis.var, axis.dom)
            counts.append((bool(stage.reduce_axis), math.prod(extents)))
    return max(sum(n for is_reduction, n in counts if is_reduction), *(n for _, n in counts))


@pytest.mark.parametrize("name", INDEXINGS)
def test_a_gradient_gathers_at_about_the_forward_cost(name):
    fn, shapes = INDEXINGS[name]
    forward = trace(fn, shapes)
    (output,) = forward.outputs
    for x in forward.inputs:
        gradient = opkiln.differentiate(output, [x], te.placeholder(output.shape))
        assert iterations(gradient) <= 3 * iterations([output])
    assert_checks(fn, shapes)


def test_an_index_with_no_inverse_is_right_and_called_slow():
    def squares(x):
        return te.compute((9,), lambda i: x[i * i % 11])

    assert_checks(squares, [(11,)])
    assert "slow: no inverse" in opkiln.build(opkiln.grad(squares), [(11,), (9,)]).explain()


def test_run_time_reshape():
    def flatten(x):
        rows, columns = x.shape
        return te.compute((rows * columns,), lambda i: x[i // columns, i % columns] * i)

    kernel = opkiln.build(opkiln.grad(flatten), [("r", "c"), ("n",)])
    assert "slow" not in kernel.explain()
    assert_array_equal(
        kernel(np.ones((3, 5), "f4"), np.ones(15, "f4")), np.arange(15).reshape(3, 5)
    )


def folded(combine, identity, sources):
    def declare(x):
        reducer = te.comm_reducer(combine, identity)
        (k,) = axes(x.shape[1])
        return te.compute((x.shape[0],), lambda i: reducer(sources(x(i, k)), k))

    return declare


def online_softmax(a, b):
    peak = te.max(a[0], b[0])
    return peak, a[1] * te.exp(a[0] - peak) + b[1] * te.exp(b[0] - peak)


PRODUCT = folded(lambda a, b: a * b, lambda t: tirx.const(1, t), lambda v: v)
REDUCERS = {
    "product": PRODUCT,
    "log-sum-exp": folded(
        lambda a, b: te.logaddexp(a, b), lambda t: tirx.const(-math.inf, t), lambda v: v
    ),
    "moments": folded(
        lambda a, b: (a[0] + b[0], a[1] + b[1]),
        lambda s, t: (tirx.const(0, s), tirx.const(0, t)),
        lambda v: (v, v * v),
    ),
    "online softmax": folded(
        online_softmax,
        lambda s, t: (tirx.const(-1e30, s), tirx.const(0, t)),
        lambda v: (v, tirx.const(1, v.ty.dtype)),
    ),
}


@pytest.mark.parametrize("name", REDUCERS)
def test_reducers_of_ones_own(name):
    assert_checks(REDUCERS[name], [(3, 7)], "float64")


def test_a_product_with_zeros():
    x = np.array([[2, 3, 4], [2, 0, 4], [0, 0, 4]], "float32")
    expected = [[12, 8, 6], [0, 8, 0], [0, 0, 0]]
    assert_array_equal(run(opkiln.grad(PRODUCT), x, np.ones(3, "float32")), expected)


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (ops.softmax, [(3, 9), (3, 9)]),
        (PRODUCT, [(3, 5), (3,)]),
        (
            lambda x, w: ops.conv2d(x, w, stride=2, padding=1),
            [(1, 2, 5, 5), (3, 2, 3, 3), (1, 3, 3, 3)],
        ),
        (lambda x: ops.max_pool2d(x, 3, 2, 1), [(1, 2, 5, 5), (1, 2, 3, 3)]),
    ],
    ids=["softmax", "product", "conv", "max-pool"],
)
def test_the_gradient_of_a_gradient(fn, shapes):
    assert_checks(opkiln.grad(fn), shapes, "float64")


def test_an_input_that_does_not_reach_the_output_gets_zeros():
    x = np.ones(4, "float32")
    _, unused = run(opkiln.grad(lambda a, b: ops.sum(a), (0, 1)), x, x, np.float32(1))
    assert_array_equal(unused, np.zeros(4))


def test_a_branch_that_is_a_stage_of_its_own_contributes_zero():
    def safe_root(x):
        root = te.compute(x.shape, lambda i: te.sqrt(x[i]))
        return te.compute(x.shape, lambda i: te.if_then_else(x[i] > 0, root[i], 0.0))

    x = np.array([-1, 0, 4], "float32")
    assert_array_equal(run(opkiln.grad(safe_root), x, np.ones(3, "float32")), [0, 0, 0.25])


def test_a_defvjp_holds_inside_another_operator():
    @opkiln.op
    def rounded(x):
        return te.compute(x.shape, lambda i: te.round(x[i]))

    rounded.defvjp(lambda inputs, output, head: (head,))

    def outer(x):
        y = rounded(te.compute(x.shape, lambda i: x[i] * 3))
        return te.compute(x.shape, lambda i: y[i] * y[i])

    x = np.array([0.4, 1.1], "float32")
    assert_allclose(run(opkiln.grad(outer), x, np.ones(2, "float32")), [6, 18])


def test_a_head_of_the_wrong_shape_is_refused():
    x = te.placeholder((4, 3), name="x")
    with pytest.raises(opkiln.Error, match=r"head has shape \(3,\).*\(4,\)"):
        opkiln.differentiate(ops.sum(x, 1), [x], te.placeholder((3,)))


def test_a_tie_inside_a_reducer_goes_to_the_first():
    largest_size = folded(
        lambda a, b: te.max(te.abs(a), te.abs(b)), lambda t: tirx.const(0, t), lambda v: v
    )
    x = np.array([[1, -3, 3, 2]], "float32")
    assert_array_equal(run(opkiln.grad(largest_size), x, np.ones(1, "float32")), [[0, -1, 0, 0]])


def test_a_reducer_that_is_not_associative_runs_in_order():
    decaying = folded(lambda a, b: a * 0.5 + b, lambda t: tirx.const(0, t), lambda v: v)
    assert_array_equal(run(decaying, np.array([[1, 2, 3, 4]], "float32")), [6.125])
    ones = np.ones((1, 4), "float32")
    assert_array_equal(run(opkiln.grad(decaying), ones, ones[:, 0]), [[0.125, 0.25, 0.5, 1]])


def test_a_branch_that_is_not_taken_stops_at_a_sum_and_at_a_defvjp():
    @opkiln.op
    def same(x):
        return te.compute(x.shape, lambda *i: x(*i))

    same.defvjp(lambda inputs, output, head: (head,))

    def guarded(x, w):
        (k,) = axes(2)
        total = same(te.compute((2,), lambda i: te.sum(te.sqrt(x[i, k]) * w[k], k)))
        return te.compute((2,), lambda i: te.if_then_else(x[i, 0] > 0, total[i], 0.0))

    x, ones = np.array([[1, 4], [-1, 0]], "float32"), np.ones(2, "float32")
    dx, dw = run(opkiln.grad(guarded, (0, 1)), x, ones, ones)
    assert_array_equal(dx, [[0.5, 0.25], [0, 0]])
    assert_array_equal(dw, [1, 2])
