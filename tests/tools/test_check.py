"""`opkiln.check` passes what is right, and finds and locates what is wrong."""

import numpy as np
import pytest
import torch
from tvm import te, tirx, topi

import opkiln
from opkiln import ops
from opkiln.dsl import marks
from opkiln.tools.check import checker
from opkiln.tools.check.allowances import uses_winograd
from opkiln.tools.jit import backward
from opkiln.tools.measure.comparison import locate


def gem_pool(x, p=3.0):
    powered = te.compute(x.shape, lambda *i: te.power(te.max(x(*i), 1e-6), p))
    m = ops.mean(powered, axis=(2, 3))
    return te.compute(m.shape, lambda *i: te.power(m(*i), 1 / p))


def statuses(report):
    return {finding.subject: finding.status for finding in report.findings}


def spoil_kernels(monkeypatch, spoil):
    def build(*args, **kwargs):
        kernel = opkiln.build(*args, **kwargs)
        return lambda *arrays: spoil(kernel(*arrays))

    monkeypatch.setattr(checker, "build", build)


def spoil_gradient(monkeypatch, body):
    def differentiate(*args):
        (dx,) = opkiln.differentiate(*args)
        return [te.compute(dx.shape, lambda *i: body(dx(*i), *i))]

    monkeypatch.setattr(backward, "differentiate", differentiate)


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
def test_a_right_operator_passes(dtype):
    report = opkiln.check(gem_pool, [(2, 8, 7, 7)], dtype)
    assert statuses(report) == {"values": "ok", "d/dx formula": "ok", "d/dx kernel": "ok"}
    assert str(report).startswith(f"gem_pool(x: {dtype}[2, 8, 7, 7]) on llvm: passed")


def test_run_time_dimensions_get_sizes():
    assert opkiln.check(ops.max_pool2d, [("n", 2, "h", "w")], attrs={"kernel": 2}).ok


def test_inputs_stay_in_the_domain():
    assert set(statuses(opkiln.check(topi.log, [(4, 5)])).values()) == {"ok"}


@pytest.mark.parametrize("fill", [0.1, None])
def test_long_sums_pass(fill):
    x = np.random.default_rng(0).standard_normal(10**6) if fill is None else np.full(10**6, fill)
    assert opkiln.check(ops.sum, inputs=[x.astype("float32")], wrt=()).ok


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [(ops.mean, [(4000,)]), (ops.matmul, [(8, 4000), (4000, 8)]), (ops.softmax, [(3, 4000)])],
)
def test_a_result_scaled_by_4000_over_3999_fails(monkeypatch, fn, shapes):
    spoil_kernels(monkeypatch, lambda y: y * np.float32(4000 / 3999))
    assert not opkiln.check(fn, shapes, wrt=()).ok


def test_a_failure_gives_the_worst_element_and_a_line_that_reproduces_it(monkeypatch):
    spoil_kernels(monkeypatch, lambda y: y + (np.arange(16).reshape(2, 8) == 13).astype(y.dtype))
    text = str(opkiln.check(gem_pool, [(2, 8, 7, 7)], wrt=(), attrs={"p": 2.0}))
    assert "1 of 16 elements differ" in text
    assert "The worst is at [1, 5]" in text
    assert str(eval(text.partition("To reproduce: ")[2])) == text


def test_one_wrong_element_of_a_gradient_is_found(monkeypatch):
    spoil_gradient(monkeypatch, lambda d, i, j: te.if_then_else(i * 50 + j == 1234, d * 1.01, d))
    report = opkiln.check(topi.tanh, [(40, 50)])
    assert statuses(report)["d/dx formula"] == "WRONG"
    assert "at [24, 34]" in str(report)


def test_a_gradient_that_is_nan_is_wrong(monkeypatch):
    spoil_gradient(monkeypatch, lambda d, i: te.if_then_else(i == 2, te.sqrt(-1 - d * d), d))
    assert not opkiln.check(topi.tanh, [(5,)]).ok


def test_kinks_raise_no_alarm():
    x = np.maximum(np.rint(np.random.default_rng(0).standard_normal((1, 2, 8, 8))), 0)
    fn = lambda x: ops.max_pool2d(topi.abs(topi.floor(x) + x), 3, 1, 1)  # noqa: E731
    assert opkiln.check(fn, inputs=[x.astype("float32")]).ok


def test_a_custom_gradient_is_overridden_not_wrong():
    @opkiln.op
    def quantise(x):
        return topi.round(x)

    quantise.defvjp(lambda inputs, output, head: (head,))
    report = opkiln.check(lambda x: topi.tanh(quantise(x)), [(9,)])
    assert report.ok
    assert statuses(report)["d/dx formula"] == "overridden"


def test_a_stopped_gradient_is_overridden_and_the_rest_is_still_checked(monkeypatch):
    def scaled(x):
        return topi.multiply(x, marks.stop_gradient(x))

    assert statuses(opkiln.check(scaled, [(9,)]))["d/dx formula"] == "overridden"
    spoil_gradient(monkeypatch, lambda d, i: d * 1.5)
    assert not opkiln.check(scaled, [(9,)]).ok


def test_a_reference_replaces_the_evaluator():
    def check(reference):
        return opkiln.check(ops.mean, [(5, 7)], attrs={"axis": 1}, wrt=(), reference=reference)

    assert check(lambda x, axis: x.mean(axis)).ok
    assert not check(lambda x, axis: x.sum(axis) / 7.01).ok
    assert "the shape is (5,)" in str(check(lambda x, axis: x.mean(axis, keepdims=True)))


def test_inputs_may_be_torch_tensors_of_mixed_dtypes():
    table = torch.arange(12.0, dtype=torch.bfloat16).reshape(4, 3).requires_grad_()
    report = opkiln.check(lambda t, i: topi.take(t, i, 0), inputs=[table, torch.tensor([3, 3, 0])])
    assert statuses(report) == {"values": "ok", "d/dt formula": "ok", "d/dt kernel": "ok"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs shapes"),
        ({"shapes": [(3,)], "wrt": 1}, r"wrt is 1; the floating inputs are at \[0\]"),
        ({"inputs": np.zeros(3)}, "list of one array per input"),
        ({"shapes": [(3,)], "reference": 3}, "reference is 3"),
        ({"shapes": [(3,)], "reference": lambda x: (x, x)}, "returned 2 arrays"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(opkiln.Error, match=message):
        opkiln.check(topi.tanh, **arguments)


@pytest.mark.parametrize(
    ("region", "description"),
    [
        (np.s_[:], "everywhere"),
        (np.s_[..., 8:], "all in the tail (indices 8 to 9) of axis 2"),
        (np.s_[1], "all at index 1 of axis 0"),
        (np.s_[:, ::8], "all at the two ends of axis 1"),
        (np.s_[..., 1::3], "all at indices 1, 4, 7, ... of axis 2"),
    ],
)
def test_errors_are_located(region, description):
    wrong = np.zeros((3, 9, 10), bool)
    wrong[region] = True
    assert locate(wrong) == description


def test_errors_on_a_border_are_located():
    wrong = np.ones((3, 9, 10), bool)
    wrong[:, 1:-1, 1:-1] = False
    assert locate(wrong) == "all on the border of axes 1 and 2"


def test_a_slope_through_an_infinite_stage_is_unchecked_and_not_wrong():
    def saturated(x):
        k = te.reduce_axis((0, 2))
        peak = te.compute(x.shape, lambda i: te.max(x[k], k, where=k < i), name="peak")
        return te.compute(x.shape, lambda i: te.tanh(x[i] * peak[i]))

    report = opkiln.check(saturated, [(3,)])
    assert report.ok
    assert "stage peak holds an infinity" in str(report)


def masked_softmax(x):
    return ops.softmax(te.compute(x.shape, lambda *i: x(*i) * tirx.const(0.3, x.dtype)))


def leg(a, b):
    return te.compute(a.shape, lambda i: te.sqrt(a[i] * a[i] - b[i] * b[i]))


SIDES = np.linspace(1, 2, 7)
ILL_CONDITIONED = {
    "one masked row": (masked_softmax, [np.array([[1, 2, 3], [-1e30] * 3], "float32")]),
    "only masked rows": (masked_softmax, [np.full((2, 3), np.finfo("float32").min)]),
    **{dtype: (leg, [SIDES.astype(dtype)] * 2) for dtype in ("float16", "float32", "float64")},
}


def plant(monkeypatch, results):
    monkeypatch.setattr(checker, "build", lambda *args, **kwargs: lambda *arrays: results)


@pytest.mark.parametrize("case", ILL_CONDITIONED)
@pytest.mark.parametrize("planted", [np.nan, np.inf, None])
def test_what_is_finite_step_by_step_must_be_finite(monkeypatch, case, planted):
    fn, inputs = ILL_CONDITIONED[case]
    x = inputs[0]
    right = np.zeros_like(x) if fn is leg else torch.tensor(x).mul(0.3).softmax(1).numpy()
    if planted is not None:
        right.flat[-1] = planted
    plant(monkeypatch, right)
    report = opkiln.check(fn, inputs=inputs, wrt=())
    assert report.verdict == ("passed" if planted is None else "FAILED"), report


def test_a_reference_does_not_excuse_a_nan(monkeypatch):
    plant(monkeypatch, np.full(7, np.nan, "float32"))
    inputs = [SIDES.astype("float32")] * 2
    report = opkiln.check(leg, inputs=inputs, wrt=(), reference=lambda a, b: a - b)
    assert "nan, where the declaration is finite in its own dtype" in str(report)


@pytest.mark.parametrize(("dtype", "size"), [("float16", 300), ("float32", 1e30)])
def test_an_overflow_of_the_declaration_itself_is_no_failure(dtype, size):
    report = opkiln.check(lambda x: x * x, inputs=[np.array([2, size], dtype)], wrt=())
    assert report.ok
    assert "1 of 2 elements are too ill-conditioned" in str(report)


def test_a_report_that_checked_no_output_is_not_ok():
    report = opkiln.check(lambda x: x * x, inputs=[np.full(3, 1e30, "float32")])
    assert statuses(report)["values"] == "unchecked"
    assert not report.ok and not report
    assert "passed" not in str(report) and "INCONCLUSIVE" in str(report)


def centred_sum(x):
    return ops.sum(x - ops.mean(x, axis=1, keepdims=True), axis=1)


def less_itself(x):
    return ops.sum(x * x, axis=0) - ops.sum(topi.flip(x * x, 0), axis=0)


def scaled_to_one(x):
    return topi.log(ops.sum(ops.softmax(x), axis=1))


@pytest.mark.parametrize("fn", [centred_sum, less_itself, scaled_to_one])
@pytest.mark.parametrize("shape", [(3, 1), (2, 3), (2, 7)])
def test_outputs_that_cancel_raise_no_alarm(fn, shape):
    assert statuses(opkiln.check(fn, [shape]))["d/dx formula"] == "ok"


def test_a_wrong_gradient_is_found_where_outputs_cancel(monkeypatch):
    spoil_gradient(monkeypatch, lambda d, i, j: d + 1e-5)
    assert statuses(opkiln.check(centred_sum, [(2, 7)]))["d/dx formula"] == "WRONG"


def test_winograd_is_known_from_the_plan_and_not_from_its_text():
    def disguised(x):
        return te.compute(x.shape, lambda i: x[i] + 1, name="Winograd F(4x4, 3x3)")

    assert not uses_winograd(opkiln.build(disguised, [(4,)]))
    shapes = [(1, 64, 24, 24), (64, 64, 3, 3)]
    assert uses_winograd(opkiln.build(ops.conv2d, shapes))
    assert uses_winograd(opkiln.build(lambda x, w: topi.cumsum(ops.conv2d(x, w)), shapes))
    assert not uses_winograd(opkiln.build(ops.conv2d, shapes, policy=opkiln.Policy(winograd=False)))


def test_winograds_error_is_carried_through_later_stages(monkeypatch):
    def squashed(x, w):
        return topi.tanh(ops.conv2d(x, w, padding=1))

    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, "float32") for shape in [(1, 32, 16, 16), (32, 32, 3, 3)])
    x[0, 0, 5, 5] = 1e4
    assert uses_winograd(opkiln.build(squashed, [x.shape, w.shape]))
    assert opkiln.check(squashed, inputs=[x, w], wrt=()).ok

    def off(x, w):
        return np.tanh(torch.conv2d(torch.tensor(x), torch.tensor(w), padding=1).numpy() + 1)

    assert not opkiln.check(squashed, inputs=[x, w], wrt=(), reference=off).ok
