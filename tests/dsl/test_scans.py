"""Scans and their derivatives against loops in PyTorch: evaluated, and then compiled."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, topi

import opkiln
from opkiln import ops
from opkiln.dsl.autodiff import differentiate, push_forward
from opkiln.dsl.batching import map_over_batch
from opkiln.dsl.evaluator import Evaluator, evaluate
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import recurrences_of
from opkiln.dsl.serialization import dumps, loads
from opkiln.dsl.te.reader import read_graph
from opkiln.dsl.te.trace import trace
from opkiln.tools.jit.saving import labels_to_save
from tests.dsl.recurrences import CASES, Case
from tests.target import TARGET, assert_checks, build, run

each_case = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))


def listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def sized(case, length):
    return [tuple(length if size == "t" else size for size in shape) for shape in case.shapes]


def tensors_for(case, length):
    random = torch.Generator().manual_seed(length)
    shapes = sized(case, length)
    return [torch.randn(s, dtype=torch.float64, generator=random).requires_grad_() for s in shapes]


def assert_same(results, expected, tolerance=1e-9):
    for result, tensor in zip(listed(results), listed(expected), strict=True):
        assert result.shape == tensor.shape
        assert_allclose(result, tensor.detach().numpy(), rtol=tolerance, atol=tolerance)


def assert_evaluates(case, lengths, shapes=None):
    declaration = trace(case.declaration, shapes or case.shapes, "float64")
    read_graph(declaration)
    for length in (length for length in lengths if length >= case.least):
        tensors = tensors_for(case, length)
        arrays = [tensor.detach().numpy() for tensor in tensors]
        results = evaluate(declaration.inputs, declaration.outputs, arrays)
        assert_same(results, case.reference(*tensors))


def with_gradients(case):
    """The outputs, and the gradient of every input for heads that depend on the outputs."""

    def declaration(*xs):
        ys = listed(case.declaration(*xs))
        return *ys, *differentiate(ys, xs, [y.cos() for y in ys])

    def reference(*xs):
        ys = listed(case.reference(*xs))
        loss = sum(y.sin().sum() for y in ys) + sum(0 * x.sum() for x in xs)
        return *ys, *torch.autograd.grad(loss, xs, create_graph=True)

    return case._replace(declaration=declaration, reference=reference)


def stored(case):
    return case._replace(
        declaration=loads(dumps(trace(case.declaration, case.shapes, "float64"))[0], "f")
    )


@each_case
def test_values_and_gradients_at_fixed_and_run_time_lengths(case):
    assert_evaluates(with_gradients(case), [0, 1, 2, 6])
    for length in range(case.least, 3):
        assert_evaluates(with_gradients(case), [length], sized(case, length))


@pytest.mark.parametrize("name", ["returns", "viterbi", "elman", "all pole", "running"])
def test_second_order(name):
    assert_evaluates(with_gradients(with_gradients(CASES[name])), [4])


@each_case
def test_forward_mode(case):
    def declaration(*xs):
        return push_forward(listed(case.declaration(*xs)), xs, [x.cos() for x in xs])

    def reference(*xs):
        return torch.func.jvp(case.reference, xs, tuple(x.cos() for x in xs))[1]

    assert_evaluates(Case(declaration, reference, case.shapes), [4])


@each_case
def test_a_batch_axis_and_its_gradient(case):
    def declaration(x, *others):
        return map_over_batch(case.declaration, [x, *others], [True] + [False] * len(others))

    def reference(x, *others):
        results = [listed(case.reference(row, *others)) for row in x]
        return list(map(torch.stack, zip(*results, strict=True)))

    batched = with_gradients(Case(declaration, reference, [(2, *case.shapes[0]), *case.shapes[1:]]))
    assert_evaluates(batched, [4])
    assert_evaluates(batched, [1], sized(batched, 1))


@pytest.mark.parametrize("name", ["returns", "viterbi", "swapping", "coupled", "substitution"])
def test_a_stored_scan_and_a_stored_gradient(name):
    assert_evaluates(with_gradients(stored(CASES[name])), [4])
    assert_evaluates(stored(with_gradients(CASES[name])), [1], sized(CASES[name], 1))


@each_case
def test_one_kernel_serves_every_length(case):
    case = with_gradients(case)
    kernel = build(case.declaration, case.shapes, "float64")
    for length in (case.least, 1, 2, 19):
        tensors = tensors_for(case, length)
        assert_same(kernel(*(t.detach().numpy() for t in tensors)), case.reference(*tensors), 1e-7)


def test_a_gradient_shares_the_forward_loop_and_leaves_weights_outside():
    case = with_gradients(CASES["lstm"])
    graph = read_graph(trace(case.declaration, case.shapes))
    loops = recurrences_of(graph.stages)
    products = [[s for s in loop.stages if s.values[0].op is Op.RESULT] for loop in loops]
    assert list(map(len, products)) == [1, 1] and not graph.statuses


def test_states_are_saved_unless_they_are_huge():
    def saved(name, shapes):
        wrt = range(len(shapes))
        return labels_to_save(CASES[name].declaration, shapes, ["float32"] * len(shapes), wrt)

    assert saved("lstm", [(100, 32, 256), (32, 256), (32, 256), (256, 1024), (256, 1024)])
    labels = saved("selective", [(4096, 256), (4096, 256), (256, 16), (4096, 16), (4096, 16)])
    assert all(label.kind[1] < 3 for label in labels)


@pytest.mark.parametrize("steps", [1, 40])
def test_autograd_through_saved_states(steps):
    case = CASES["lstm"]._replace(shapes=[("t", 16, 24), (16, 32), (16, 32), (24, 128), (32, 128)])
    tensors = [(t / 4).detach().requires_grad_() for t in tensors_for(case, steps)]
    results = with_gradients(case._replace(reference=opkiln.op(case.declaration))).reference(
        *tensors
    )
    assert_same([r.detach().numpy() for r in results], with_gradients(case).reference(*tensors))


def test_ops_scan_and_vmap_on_torch_tensors():
    x = torch.randn(3, 5, 2)
    last, (ys, doubled) = ops.scan(lambda h, row: (h + row, (h + row, row * 2)), x[:, 0], x, axis=1)
    torch.testing.assert_close((last, ys, doubled), (ys[:, -1], x[:, :1] + x.cumsum(1), x * 2))
    torch.testing.assert_close(torch.vmap(ops.cumsum)(x), x.cumsum(-1))
    assert ops.scan(lambda h, row: (h + row, None), x[0], x)[1] is None


def test_a_long_float32_sum_keeps_its_digits():
    x = np.random.default_rng(0).random(20_000_000 if TARGET == "llvm" else 200_000, "float32")
    assert_allclose(run(ops.cumsum, x)[::1000], x.cumsum(dtype="float64")[::1000], rtol=1e-6)


def test_zeros_ties_and_values_that_are_not_finite():
    def declaration(x):
        return torch.cumprod(x[0], 0), x[1].logcumsumexp(0), *x[2].cummax(0), *x[2].cummin(0)

    rows = [[2, 0, 3, 0, 5], [-np.inf, -np.inf, 900, 900, 1], [1, 1, 0, np.nan, 2]]
    x = torch.tensor(rows, dtype=torch.float64)
    assert_same(run(declaration, x.numpy()), declaration(x))
    for function, row in [(ops.cumprod, 0), (ops.cummax, 2)]:
        own = x[row].clone().requires_grad_()
        (expected,) = torch.autograd.grad(listed(getattr(own, function.__name__)(0))[0].sum(), own)
        assert_same(run(opkiln.grad(function), x[row].numpy(), np.ones(5)), expected)


def test_a_carry_of_integers_may_index():
    def walk(table, start, steps):
        return ops.scan(lambda at, _: (table[at], at), start, steps)[1]

    table, start = np.array([2, 0, 1, 7]), np.array([0, 1])
    assert_array_equal(run(walk, table, start, np.zeros(3)), [[0, 1], [2, 0], [1, 2]])
    with pytest.raises(IndexError, match="index 7"):
        run(walk, table, start + 2, np.zeros(3))


def test_a_step_may_scatter():
    def counts(start, places):
        return ops.scan(lambda h, at: (h.index_add(0, at, h), None), start, places)[0]

    assert_array_equal(run(counts, np.ones(2), np.array([[0, 0], [1, 1]])), [3, 5])
    with pytest.raises(IndexError, match="index 2"):
        run(counts, np.ones(2), np.array([[0, 0], [1, 2]]))


def test_check_follows_a_long_loop_and_knows_what_a_step_overrides():
    case = CASES["elman"]
    shapes = [(60, 1, 3), (1, 16), (3, 16), (16, 16)]
    arrays = [np.random.default_rng(0).standard_normal(shape) / 5 for shape in shapes]
    declaration = trace(case.declaration, shapes)
    (estimate,) = Evaluator(declaration.inputs, declaration.outputs).estimates(arrays)
    assert 0 < estimate.error.max() < 1e-3
    assert_checks(case.declaration, sized(case, 5))
    report = opkiln.check(CASES["swapping"].declaration, sized(CASES["swapping"], 4), target=TARGET)
    assert report.ok and "by stop_gradient" in str(report)


def looping(element, rows=1):
    def declaration(x):
        state = te.placeholder(x.shape, x.dtype, "state")
        twice = te.compute(x.shape, lambda t: state[t - 1] * 2, name="twice")
        update = te.compute(x.shape, lambda t: element(state, twice, t), name="update")
        return te.scan(te.compute((rows,), lambda t: x[t]), update, state)

    return declaration


def leaking(x):
    state = te.placeholder(x.shape, x.dtype, "state")
    return te.scan(x[:1], state.roll(1) + x, state) + state


def shifted_defvjp(x):
    state = te.placeholder(x.shape, x.dtype, "state")
    before = te.compute((*x.shape, 2), lambda t, i: state[t - 1] * (i + 1))
    return te.scan(x[:1], before.amax(1), state)


def stepping(step, xs=lambda x: x, **options):
    return lambda x: ops.scan(step, x, xs(x), **options)[0]


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        (looping(lambda s, _, t: s[t + 1]), r"stage update reads state\[t \+ 1\].*earlier step"),
        (looping(lambda s, _, t: s[t]), r"stage update reads state\[t\].*earlier step"),
        (looping(lambda s, _, t: s[5 - t]), r"reads state\[.*earlier step"),
        (looping(lambda _, twice, t: twice[t - 1]), r"reads twice\[t - 1\].*make that a state"),
        (looping(lambda s, _, t: s[t - 2]), "reads outside"),
        (looping(lambda s, _, t: s[t - 1], rows=0), "reads outside"),
        (looping(lambda s, _, t: s.sum()()), "first axis must be time"),
        (looping(lambda s, _, t: s[t - 1].astype("float64")), "update .* has dtype float64"),
        (lambda x: te.scan(x[:1], x[1:], te.placeholder((6,))), r"shape \(6\); it must be \(5\)"),
        (lambda x: te.scan(x[:1], x, x * 2), "must be a te.placeholder"),
        (leaking, "state"),
        (lambda x: differentiate(shifted_defvjp(x), x, x), "defvjp, which cannot be used"),
        (stepping(lambda h, row: h + row), r"must return a pair \(carry, y\)"),
        (stepping(lambda h, row: (h[1:], None)), r"shape \(5,\); it must be \(6,\)"),
        (stepping(lambda h, row: (h.double(), None)), "dtype float64; it must be float32"),
        (stepping(lambda h, row: ((h, h), None)), "carry of 2 tensors"),
        (stepping(lambda h, row: (h.cumsum(0), None)), "which is a scan"),
        (stepping(lambda h, row: (topi.cumsum(h), None)), "te.extern"),
        (stepping(lambda h, row: (h, None), lambda x: (x, x[1:])), "lengths 6 and 5"),
        (stepping(lambda h, row: (h, None), lambda x: ()), "xs holds no tensor"),
        (stepping(lambda h, row: (h, None), axis=1), "axis is 1, out of range for xs"),
        (stepping(None), "step is None"),
    ],
)
def test_a_wrong_scan_is_refused_by_its_cause(declaration, message):
    with pytest.raises(opkiln.Error, match=message):
        build(declaration, [(6,)])
