"""The documented semantics, and the traps of plain TVM, on declarations that a user would write.

The rules of layouts and padding are tested with the operators.
"""

from math import inf, nan

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, tirx

import opkiln
from opkiln import ops
from opkiln.dsl.dtypes import FLOATS, HALVES, numpy_dtype
from opkiln.dsl.evaluator.functions import FUNCTIONS
from opkiln.tools.check.allowances import uses_winograd
from opkiln.tools.harness import references
from tests.target import TARGET, assert_checks, build, run


def floats(values, dtype="float32"):
    return np.array(values, numpy_dtype(dtype))


def mapping(body):
    return lambda *xs: te.compute(xs[0].shape, lambda *i: body(*(x(*i) for x in xs)))


def along_rows(reduce):
    def fn(x):
        k = te.reduce_axis((0, x.shape[1]), "k")
        return te.compute(x.shape[:1], lambda i: reduce(x[i, k], k, i))

    return fn


row_sum = along_rows(lambda value, k, i: te.sum(value, axis=k))
row_max = along_rows(lambda value, k, i: te.max(value, axis=k))
row_min = along_rows(lambda value, k, i: te.min(value, axis=k))


def slopes(body, *arrays):
    wrt = tuple(range(len(arrays)))
    return run(opkiln.grad(mapping(body), wrt), *arrays, np.ones_like(arrays[0]))


def test_arrays_of_any_strides_alignment_or_byte_order_are_read_and_left_alone():
    x = np.arange(60, dtype="float32").reshape(3, 20)
    misaligned = np.frombuffer(b"\0" + x.tobytes(), "float32", offset=1).reshape(3, 20)
    kernel = build(row_sum, [(3, 20)])
    for view in (np.asfortranarray(x), x[::-1, ::-1], x.astype(">f4"), misaligned):
        before = view.copy()
        assert_array_equal(kernel(view), before.sum(1))
        assert_array_equal(view, before)


def test_where_and_init_are_kept():
    fn = along_rows(lambda value, k, i: te.sum(value, axis=k, where=k <= i, init=100.0))
    x = np.arange(12, dtype="float32").reshape(3, 4)
    y, dx = run(opkiln.value_and_grad(fn), x, np.ones(3, "float32"))
    assert_array_equal(y, [100, 109, 127])
    assert_array_equal(dx, np.tri(3, 4))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("fn", "infinity"), [(row_max, -inf), (row_min, inf)], ids=["max", "min"])
def test_extremes_keep_nan_and_infinity(fn, infinity, dtype):
    x = np.vstack([np.where(np.eye(37), nan, np.arange(37)), np.full(37, infinity)])
    assert_array_equal(run(fn, floats(x, dtype)).astype("float32"), [nan] * 37 + [infinity])


def test_elementwise_extremes_keep_nan_from_either_side():
    a, b = floats([nan, 1, 3]), floats([1, nan, 2])
    assert_array_equal(run(mapping(te.max), a, b), [nan, nan, 3])
    assert_array_equal(run(mapping(te.min), a, b), [nan, nan, 2])


def test_a_max_of_chained_selects_builds():
    def window_max(x):
        def body(i, j):
            peak = x[i, j]
            for cell in range(1, 9):
                value = x[i + cell // 3, j + cell % 3]
                peak = tirx.Select(tirx.any(peak > value, te.isnan(peak)), peak, value)
            return peak

        return te.compute((4, 4), body)

    x = np.random.default_rng(0).standard_normal((6, 6)).astype("float32")
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3))
    assert_array_equal(run(window_max, x), windows.max((2, 3)))


def test_the_first_maximum_in_row_major_order_takes_the_gradient():
    def peak(x):
        r, c = te.reduce_axis((0, 2), "r"), te.reduce_axis((0, 3), "c")
        return te.compute((), lambda: te.max(x[r, c], axis=[r, c]))

    dx = run(opkiln.grad(peak), floats([[0, 0, 7], [7, 7, 0]]), floats(1))
    assert_array_equal(dx, [[0, 0, 1], [0, 0, 0]])


def test_the_maximum_whose_index_is_returned_takes_the_gradient():
    x, head = floats([[[5, 5, 5, 1]]]), floats([[[1]]])
    _, index, dx = run(
        opkiln.value_and_grad(ops.max_pool1d_with_index), x, head, kernel=4, tie="last"
    )
    assert index.item() == 2
    assert_array_equal(dx.ravel(), [0, 0, 1, 0])


def test_ties_of_an_elementwise_max():
    x = floats([-1, 0, 1])
    assert_array_equal(slopes(lambda x: te.max(x, 0.0), x), [[0, 0, 1]])
    assert_array_equal(slopes(te.max, x, floats([0, 0, 0])), [[0, 0.5, 1], [1, 0.5, 0]])


@pytest.mark.parametrize(
    "body",
    [
        te.floor,
        te.round,
        lambda x: (x > 1).astype("float32"),
        lambda x: x.astype("int32").astype("float32"),
    ],
    ids=["floor", "round", "comparison", "cast"],
)
def test_steps_have_no_gradient(body):
    assert_array_equal(slopes(body, floats([0.3, 1, 2.5])), [[0, 0, 0]])


def test_a_branch_that_is_not_taken_contributes_zero():
    gradient = slopes(lambda x: te.if_then_else(x > 0, te.sqrt(x), 0.0), floats([-1, 0, 4]))
    assert_array_equal(gradient, [[0, 0, 0.25]])


def test_a_read_that_leaves_its_tensor_is_refused_at_build_time():
    with pytest.raises(IndexError, match="shifted") as caught:
        build(lambda x: te.compute(x.shape, lambda i: x[i + 1], name="shifted"), [(8,)])
    assert isinstance(caught.value, opkiln.Error)


def test_guarded_reads_are_accepted():
    def guarded(x):
        def body(i):
            outside = tirx.any(i < 2, i >= 18, i % 2 != 0)
            return te.if_then_else(outside, 0.0, x[(i - 2) // 2])

        return te.compute((20,), body)

    assert_checks(guarded, [(8,)])


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_from_data_raises_at_run_time(index):
    def lookup(table, rows):
        return te.compute(rows.shape, lambda i: table[rows[i]])

    with pytest.raises(IndexError, match=f"table.*{index}|{index}.*table"):
        run(lookup, floats([1, 2, 3, 4]), np.array([0, index], "int32"))


@pytest.mark.parametrize("dtype", HALVES)
def test_halves_compute_in_float32_and_round_once(dtype):
    def three_stages(x):
        shifted = te.compute(x.shape, lambda i: x[i] + tirx.const(4096, dtype))
        return te.compute(x.shape, lambda i: shifted[i] - tirx.const(4096, dtype))

    y = run(three_stages, floats([0.5, 1, 3], dtype))
    assert y.dtype.name == dtype
    assert_array_equal(y.astype("float32"), [0.5, 1, 3])
    assert run(row_sum, floats(np.ones((1, 5120)), dtype)).astype("float32") == 5120


def test_an_output_has_its_declared_dtype():
    x = floats([1.5], "float16")
    assert run(mapping(lambda x: x * 2.0), x).dtype == "float32"  # te widens it
    assert run(mapping(lambda x: x.astype("int8")), x).dtype == "int8"


def test_a_cast_to_bfloat16_keeps_every_nan():
    x = np.tile(np.array([0x7FFFFFFF, 0x7F800001, 0xFFFFFFFF], "uint32"), 11).view("float32")
    assert np.isnan(run(mapping(lambda x: x.astype("bfloat16")), x).astype("float32")).all()


def test_a_cast_to_bfloat16_rounds_to_even():
    x = floats([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, 3.4e38])
    y = run(mapping(lambda x: x.astype("bfloat16")), x)
    assert_array_equal(y.view("uint16"), x.astype(ml_dtypes.bfloat16).view("uint16"))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda x, y: x * (y - y), [nan, nan, 0]),
        (lambda x, y: x - x, [nan, nan, 0]),
        (lambda x, y: (x + y) - y, [nan, inf, 0]),
        (lambda x, y: (x != y).astype("float32"), [1, 1, 1]),
        (lambda x, y: (x != x).astype("float32"), [1, 0, 0]),
        (lambda x, y: tirx.Not(x < y).astype("float32"), [1, 1, 0]),
    ],
    ids=["x*0", "x-x", "x+y-y", "x!=y", "x!=x", "not x<y"],
)
def test_float_arithmetic_is_not_simplified_unsafely(body, expected):
    assert_array_equal(run(mapping(body), floats([nan, inf, 1]), floats([1, 1, 1e10])), expected)


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sigmoid", "erf", "sqrt", "sin", "log1p"])
def test_math_holds_at_the_edges(name):
    edges = [0, 1e-30, 1e-8, 1e-3, 0.5, 1, 9, 80, 200, 1e30, inf]
    x = floats([*edges, *(-edge for edge in edges), nan])
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name].compute(x.astype("float64")).astype("float32")
    assert_allclose(run(mapping(getattr(tirx, name)), x), expected, rtol=1e-6, atol=2e-38)


def test_math_on_halves_compiles():
    assert_checks(mapping(te.erf), [(19,)], "float16")
    assert_checks(mapping(te.tanh), [(19,)], "bfloat16")


def test_a_whole_power_is_quiet_and_takes_negative_numbers(capfd):
    assert_array_equal(run(mapping(lambda x: te.power(x, 3.0)), floats([-2, 0, 3])), [-8, 0, 27])
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("divide", [te.floordiv, te.floormod, te.truncdiv, te.truncmod])
def test_integer_division_never_traps(divide):
    a, b = np.array([7, -7, -(2**31)], "int32"), np.array([0, 0, -1], "int32")
    overflow = -(2**31) if divide in (te.floordiv, te.truncdiv) else 0
    assert_array_equal(run(mapping(divide), a, b), [0, 0, overflow])


def test_integers_keep_every_bit_and_wrap():
    assert run(row_sum, np.array([[2**62, 1, 2]])) == 2**62 + 3
    assert run(row_sum, np.array([[200, 100]], "uint8")) == 44


def test_long_sums_are_blocked():
    assert_allclose(run(row_sum, np.full((2, 2**22), 0.1, "float32")), 0.1 * 2**22, rtol=1e-5)


@pytest.mark.parametrize(("fn", "identity"), [(row_sum, 0), (row_max, -inf)], ids=["sum", "max"])
def test_an_empty_reduction_writes_its_identity(fn, identity):
    out = floats([nan] * 3)
    build(fn, [(3, "n")])(np.zeros((3, 0), "float32"), out=out)
    assert_array_equal(out, [identity] * 3)


def test_empty_segments_are_written():
    def segment_sum(x, offsets):
        def body(s):
            k = te.reduce_axis((offsets[s], offsets[s + 1]), "k")
            return te.sum(x[k], axis=k)

        return te.compute((3,), body)

    out = floats([nan] * 3)
    kernel = build(segment_sum, [(3,), (4,)], ["float32", "int32"])
    kernel(floats([1, 2, 4]), np.array([0, 2, 2, 3], "int32"), out=out)
    assert_array_equal(out, [3, 0, 4])


def test_scalar_and_empty_tensors():
    doubled = mapping(lambda x: x + x)
    assert_array_equal(run(doubled, floats(3)), floats(6), strict=True)
    assert run(doubled, np.zeros((0, 4), "float32")).shape == (0, 4)


def test_arithmetic_on_axes_is_64_bit():
    def offsets(x):
        return te.compute((5,), lambda i: (i * 2**30 // 2**29).astype("float32") + x[0])

    assert_array_equal(run(offsets, floats([0])), [0, 2, 4, 6, 8])


def test_offsets_reach_past_two_to_the_31():
    x = np.zeros((3, 2**30 + 1), "uint8")  # untouched pages take no memory
    x[:, -1] = [1, 2, 3]
    for shape in (x.shape, ("n", "m")):
        last = build(
            lambda x: te.compute(x.shape[:1], lambda i: x[i, x.shape[1] - 1]), [shape], "uint8"
        )
        assert_array_equal(last(x), [1, 2, 3])


def test_equal_names_are_one_dimension():
    add = build(mapping(lambda a, b: a + b), [("n",), ("n",)])
    assert_array_equal(add(floats([1, 2]), floats([3, 4])), [4, 6])
    with pytest.raises(opkiln.Error, match="'n'"):
        add(floats([1, 2]), floats([3]))


def test_winograd_is_named_bounded_and_can_be_turned_off():
    rng = np.random.default_rng(0)
    x, w = (floats(rng.integers(-3, 4, shape)) for shape in [(1, 64, 28, 28), (64, 64, 3, 3)])
    expected = references.conv2d(x.astype("float64"), w.astype("float64"), padding=1)
    options = {"attrs": {"padding": 1}, "constants": {1: w}, "target": TARGET}
    for winograd in (True, False):
        policy = opkiln.Policy(winograd=winograd)
        kernel = opkiln.build(ops.conv2d, [x.shape, w.shape], **options, policy=policy)
        assert winograd or not uses_winograd(kernel)
        assert_allclose(
            kernel(x), expected, rtol=0, atol=1e-5 * abs(expected).max() * uses_winograd(kernel)
        )


def test_a_guard_covers_the_bounds_of_a_ragged_gradient():
    def segments(x, offsets):
        def body(i):
            k = te.reduce_axis((offsets[i], offsets[i + 1]), "k")
            return te.sum(x[i + 3, (k - 1) % 4], axis=k, where=i + 3 < 8)

        return te.compute((16,), body)

    assert_checks(segments, inputs=[floats(np.ones((8, 4))), np.arange(17, dtype="int32")])


def test_a_scalar_may_be_read_twice():
    assert_checks(lambda x, s: te.compute(x.shape, lambda i: x[i] * s() + s()), [(6,), ()])
