"""The spellings, the errors, and how notation mixes with `te` and with captured arrays."""

import concurrent.futures
import operator
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tvm import te, topi

import opkiln
from opkiln import ops
from opkiln.dsl.evaluator import evaluate
from opkiln.dsl.ir.expr import find, walk
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.te.reader import read_graph
from opkiln.dsl.te.trace import trace
from opkiln.dsl.te.tracing.guards import sizes_at_hand

X = np.random.default_rng(0).standard_normal((3, 4), dtype="float32")
W, ROWS = torch.tensor(X.T.copy()), torch.tensor([2, 0, -1])
PARAMETER = torch.nn.Parameter(torch.ones(4))


def evaluated(fn, shape=X.shape, x=X):
    declared = trace(fn, [shape], x.dtype)
    return evaluate(declared.inputs, declared.outputs, [x])[0], str(declared.outputs[0].dtype)


def changed_in_place(x):
    y = x * 2
    y.masked_fill_(x > 0, 1)
    y.sub_(y.amax(0))
    y[1:, ::2] = x[:-1, 1::2]
    y[y < -1] = 5
    return y


def accumulated(x):
    total = torch.zeros(4)
    total[1] = 3
    before = total + torch.arange(4)
    total += x[0]
    return total.exp() * before


def masked_in_place(x):
    mask = torch.full((4, 4), -1.0)
    row = mask[0]
    mask.triu_(1)
    return x @ mask + row


def augmented_in_parts(x):
    y = x.clone()
    y[:, 0] += y[:, 1]
    y[1] *= 2
    y[0] = x[-1:]
    return y


def assigned_at_indices(x):
    y = x.clone()
    y[torch.arange(x.size(0)), ROWS] = x[:, 1]
    y[:, [0, 2]] += 1
    return (y.T @ y).fill_diagonal_(-9)[range(3)]


LIKE_PYTORCH = {
    "matmul": lambda x: x @ x.T + (x @ W).mT,
    "array on the left": lambda x: W @ x + (W.T[:1] < x).sum() + (2**x).mean(),
    "slices": lambda x: x[1:, ::2] - x[:-1, None, -2:][:, 0],
    "rows": lambda x: x[-1] * x[0][1] + x[x.size(0) - 1, 1:].sum(),
    "an element": lambda x: x[0, 1] + x[1, -1],
    "indices": lambda x: x[ROWS][:, [0, 3]],
    "logic": lambda x: ~((x > 0) & (x < 1) | (x == x[0])),
    "integers": lambda x: (x * 9).long() // 2 % 3 / (x > -9).sum(),
    "sizes": lambda x: x.view(*x.shape[:1], 2, -1) * x.size(0) ** -0.5 / x.shape.numel(),
    "factories": lambda x: torch.zeros(x.shape) + torch.eye(x.size(0), 4, dtype=x.dtype),
    "a size as a tensor": lambda x: x / torch.tensor(x.size(0)).float().sqrt(),
    "a number": lambda x: x * torch.tensor(2.0).sqrt().item() * float(torch.ones(4).sum()),
    "no recipe": lambda x: x * torch.hann_window(4),
    "dtypes": lambda x: x.double() * torch.finfo(x.dtype).eps * (x.dtype == torch.float32),
    "half stays half": lambda x: F.silu(x.bfloat16()).mul(0.5).pow(2).mean(-1).float().gt(0.01),
    "in place": changed_in_place,
    "a torch accumulator": accumulated,
    "a torch tensor changed": masked_in_place,
    "augmented in parts": augmented_in_parts,
    "assigned at indices": assigned_at_indices,
    "a zero divisor": lambda x: (x / 0.0).clamp(-1, 1),
    "about dtypes": lambda x: x.to(torch.result_type(x, x.double())) * x.element_size(),
    "weight norm": lambda x: torch._weight_norm(x, x[:, :1], 0),
}


@pytest.mark.parametrize("shape", [X.shape, ("n", 4)])
@pytest.mark.parametrize("name", LIKE_PYTORCH)
def test_a_function_means_what_it_does_in_pytorch(name, shape):
    expected = LIKE_PYTORCH[name](torch.tensor(X))
    actual, dtype = evaluated(LIKE_PYTORCH[name], shape)
    assert (actual.shape, f"torch.{dtype}") == (expected.shape, str(expected.dtype))
    np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-5, atol=1e-6)


def reduced_anywhere(x):
    k, r = te.reduce_axis((0, 4)), te.reduce_axis((0, 4))
    return ops.compute(
        x.shape[:1], lambda i: te.sqrt(te.sum((x[i, k] - te.sum(x[i, r], r) / 4) ** 2, k) / 4)
    )


def beside_a_0d_tensor(x):
    peak = x.max()
    return te.compute(x.shape, lambda i, j: x[i, j] ** 2 / peak + x[i, -1].abs())


def with_a_row(x):
    row = x[1]
    return te.compute(x.shape, lambda i, j: x[i][j] * row[j])


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (reduced_anywhere, X.std(1)),
        (beside_a_0d_tensor, X**2 / X.max() + abs(X[:, -1:])),
        (with_a_row, X * X[1]),
        (lambda x: te.exp(te.max(x, 0)) + te.abs(x), np.exp(X.clip(0)) + abs(X)),
        (lambda x: te.if_then_else(x > 0, x, x[0]), np.where(X > 0, X, X[0])),
        (
            lambda x: topi.nn.relu(x[:, 1:]).sum(axis=0, keepdims=True),
            X[:, 1:].clip(0).sum(0)[None],
        ),
        (lambda x: X * np.exp(x) - np.float32(2) * x, X * np.exp(X) - 2 * X),
    ],
)
def test_notation_mixes_with_te_and_numpy(fn, expected):
    np.testing.assert_allclose(opkiln.op(fn)(X), expected, rtol=1e-5, atol=1e-6)


def test_a_row_that_is_only_indexed_makes_no_stage():
    def plain(x):
        return te.compute(x.shape, lambda i, j: x[i, j] * x[1, j])

    graphs = [read_graph(trace(fn, [X.shape])) for fn in (with_a_row, plain)]
    assert graphs[0].fingerprint() == graphs[1].fingerprint()


def test_ops_need_no_pytorch():
    code = """
import sys
class Absent:
    def find_spec(self, name, *rest):
        if name == "torch":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent())
import numpy as np, opkiln
from opkiln import ops
x = np.arange(6, dtype="float32").reshape(2, 3)
fn = opkiln.op(lambda x: ops.concat([x.T @ x, ops.eye(3) * ops.arange(3)], axis=0).amax(axis=1))
assert fn(x).tolist() == [15, 22, 29, 0, 1, 2]
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_ops_run_on_arrays():
    x, weight = torch.tensor(X), W[:, 0]
    for actual, expected in [
        (ops.einsum("ij,kj->ik", X, X), x @ x.T),
        (ops.where(X > 0, X, 0.5), torch.where(x > 0, x, 0.5)),
        (ops.stack([X, -X], axis=1), torch.stack([x, -x], 1)),
        (ops.logsumexp(X, axis=1, keepdims=True), x.logsumexp(1, True)),
        (ops.log_softmax(X), x.log_softmax(-1)),
        (ops.rms_norm(X, weight.numpy()), F.rms_norm(x, (4,), weight, 1e-6)),
        (ops.arange(5, dtype="int32"), torch.arange(5, dtype=torch.int32)),
    ]:
        torch.testing.assert_close(torch.from_numpy(actual), expected)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.amax(-1).sum() + x.min(),
        lambda x: x.clamp(-1, 1).sum() + x.relu().sum() + F.hardtanh(x).sum(),
        lambda x: torch.maximum(x, torch.zeros_like(x)).sum() + x.max(0).values.sum(),
        lambda x: (x * 0.5 - x * 0.5).norm() + x[0, :2].std(),
    ],
)
def test_gradients_at_ties_and_kinks_are_pytorchs(fn):
    x = torch.tensor([[1.0, 1, 0, -1], [1, -1, 0, 0.5]], requires_grad=True)
    (expected,) = torch.autograd.grad(fn(x), x)
    actual = opkiln.grad(fn)(x.detach().numpy(), np.ones((), "float32"))
    np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-6)


class Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias, scale):
        y = x.round() + bias
        ctx.save_for_backward(x, y)
        ctx.scale = scale
        return y

    @staticmethod
    def backward(ctx, head):
        x, y = ctx.saved_tensors
        gradient = head.clone()
        gradient[x < 0] = 0
        return gradient * y * ctx.scale, head if ctx.needs_input_grad[1] else None, None


class Several(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * 2, x.argmax(-1), x + 1, x * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[3])

    @staticmethod
    def backward(ctx, first, index, second, constant):
        return first * 7 - second


masked = Masked.apply  # bound before any declaration runs


def changed_unseen(x):
    y, z = x * 2, x * 3
    with torch.no_grad():
        y.clamp_(-1, 1)
        z += y
        corner = x[0, 0]
    return y * z * corner


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: masked(x, x[0], 3.0),
        lambda x: Masked.apply(x, x, 0.5),
        lambda x: sum(y * x for y in Several.apply(x) if y.ndim == 2),
        changed_unseen,
    ],
)
def test_what_autograd_is_told_holds_in_a_declaration(fn):
    def step(x):
        y = fn(x)
        return torch.stack([y, *opkiln.differentiate(y, [x], x.cos())])

    y = fn(x := torch.tensor(X, requires_grad=True))
    expected = torch.stack([y, *torch.autograd.grad(y, x, x.cos())]).detach()
    np.testing.assert_allclose(evaluated(step)[0], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, n: x + torch.full((n, n), -1.0).triu(1) + torch.eye(n),
        lambda x, n: torch.triu(torch.reshape(x, (n, n)), n - 2),
        lambda x, n: torch.roll(torch.tile(x, (n, 1)), n - 1, 0),
    ],
)
def test_a_size_that_pytorchs_parser_probes_stays_open(fn):
    x = X[:, :3].copy()
    with sizes_at_hand([("n", "n")], [x.shape]):
        actual, _ = evaluated(lambda x: fn(x, x.size(0)), ("n", "n"), x)
        with pytest.raises(opkiln.Error, match="needs n as a number"):
            trace(lambda x: fn(x, x.size(0)) * is_index(x.size(0)) + torch.eye(1), [("n", "n")])
    np.testing.assert_allclose(actual, fn(torch.tensor(x), 3))


def is_index(size):
    try:
        return operator.index(size) >= 0
    except TypeError:
        return False


def test_the_callers_autocast_does_not_round_a_constant():
    with torch.autocast("cpu"):
        actual, _ = evaluated(lambda x: x @ (W @ W.T))
    np.testing.assert_allclose(actual, X @ (X.T @ X), rtol=1e-5, atol=1e-5)


def stored_elsewhere(x):
    y = x * 2
    column = y[:, 0]
    column += 1
    y[:, 1] = column
    return y


def through_a_view(x):
    y = x * 2
    column = y[:, 0]
    column += 1
    return y


def under_a_view(x):
    y = x * 2
    flipped = y.T
    y.add_(1)
    return flipped


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: torch.median(x), "median is not supported.*kthvalue"),
        (lambda x: x.sofmax(-1), "sofmax is not supported.*nearest are softmax"),
        (lambda x: x[x > 0], "mask as an index.*torch.where"),
        (lambda x: x.sum().item(), "item is not supported"),
        (lambda x: x.sum(dims=1), "sum: .*'dims'; it takes .x, dim"),
        (lambda x: x.sum(2), "sum: dim is 2; it must be from -2 to 1"),
        (lambda x: x + x.T, r"add: the shapes \(3, 4\) and \(4, 3\) must broadcast"),
        (lambda x: x @ x, "matmul: .*inner sizes, 4 and 3"),
        (lambda x: x.view(5, -1), "view: the shape .* as many elements"),
        (lambda x: torch.exp(x, out=x), "out= is not supported"),
        (lambda x: F.dropout(x, 0.5), "F.dropout: .*eval"),
        (lambda x: x + torch.randn(4) * 2, "drawn at random"),
        (lambda x: x * (PARAMETER + 1), "requires a gradient.*argument.*module.*detach"),
        (lambda x: x.add_(1), "add_ changes a tensor"),
        (lambda x: setattr(x, "data", x.sign()), "assigning to data"),
        (stored_elsewhere, "augmented assignment changes a tensor"),
        (through_a_view, "augmented assignment changes a tensor"),
        (under_a_view, "add_ changes a tensor"),
    ],
)
def test_a_refusal_names_the_function_and_the_line(fn, message):
    with torch.no_grad(), pytest.raises(opkiln.Error, match=message) as raised:
        trace(fn, [X.shape])
    place, line = str(raised.value).removesuffix(")").rsplit(", line ", 1)
    assert place.endswith(__file__) and 0 <= int(line) - fn.__code__.co_firstlineno <= 3


def test_a_kernel_refuses_sizes_that_its_declaration_did_not_assume():
    kernel = opkiln.build(lambda x, y: torch.add(x[:3], y), [("n",), ("m",)])
    assert kernel(X[0], X[1, :3]).tolist() == (X[0, :3] + X[1, :3]).tolist()
    for sizes, message in [((2, 3), "slice must lie"), ((4, 4), "must broadcast")]:
        with pytest.raises(opkiln.Error, match=message):
            kernel(*(np.ones(n, "float32") for n in sizes))


def test_an_op_follows_each_calls_sizes():
    def fn(x, y):
        return torch.mul(x[:3], y).squeeze()

    compiled = opkiln.op(fn)
    for n, m in [(4, 3), (5, 3), (2, 2), (6, 1), (1, 4), (1, 1)]:
        x, y = torch.arange(1.0, n + 1), torch.arange(2.0, m + 2)
        torch.testing.assert_close(torch.from_numpy(compiled(x.numpy(), y.numpy())), fn(x, y))


@pytest.mark.parametrize(
    "fn", [lambda x, i: x.gather(1, i), lambda x, i: x[i], lambda x, i: F.one_hot(i, 4)]
)
def test_an_index_from_data_is_checked(fn):
    with pytest.raises(IndexError, match="index 4 is out of range"):
        opkiln.op(fn)(X, np.array([[1, 4]]))


def test_whole_division_of_unsigned_integers_warns():
    with pytest.warns(UserWarning, match="gives whole numbers") as caught:
        result, _ = evaluated(lambda x: x / 2, (1,), np.array([5], "uint8"))
    assert result.tolist() == [2] and caught[0].filename == __file__


@pytest.mark.parametrize("length", [8, "n"])
def test_a_mask_from_factories_is_arithmetic_on_indices(length):
    def masked(x):
        positions = torch.arange(x.size(0), device=x.device)
        is_near = (positions[:, None] - positions).abs() < 3
        return x.masked_fill(~(torch.ones(x.shape[0], x.shape[1]).tril().bool() & is_near), 0)

    declared = trace(masked, [(length, length)])
    distance = np.subtract.outer(*[np.arange(8)] * 2)
    (actual,) = evaluate(declared.inputs, declared.outputs, [np.ones((8, 8), "float32")])
    assert not declared.constants and (actual == ((distance >= 0) & (distance < 3))).all()


def test_a_captured_array_is_fixed_when_the_kernel_is_built(tmp_path):
    table = X.T.copy()

    def project(x):
        return (x @ ops.constant(table) + table[0]).tanh()

    def expected():
        return np.tanh(X @ table + table[0])

    kernel, compiled, first = opkiln.build(project, [("n", 4)]), opkiln.op(project), expected()
    assert len(trace(project, [X.shape]).inputs) == 1 and opkiln.check(project, [X.shape]).ok
    np.testing.assert_allclose(compiled(X), first, atol=1e-6)
    table *= -2
    kernel.export(tmp_path / "libproject.so")
    for earlier in (kernel, opkiln.load(tmp_path / "libproject.so")):
        np.testing.assert_allclose(earlier(X), first, atol=1e-6)
    for later in (opkiln.build(project, [("n", 4)]), compiled):
        np.testing.assert_allclose(later(X), expected(), atol=1e-6)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: topi.reshape(x, (12, *x.shape[2:])),
        lambda x: topi.reshape(x, (3, 4, *x.shape[2:], 1)),
        lambda x: x.reshape(3, -1, x.shape[2], x.shape[3]),
    ],
)
def test_a_reshape_divides_by_no_run_time_size(fn):
    graph = read_graph(trace(fn, [(1, 12, "s", "s")]))
    parts = walk(*(value for stage in graph.stages for value in stage.values))
    divisors = [e.args[1] for e in parts if e.op in (Op.FLOORDIV, Op.FLOORMOD)]
    assert not find(Op.DIM, *divisors) and not graph.statuses
    x = np.arange(300, dtype="float32").reshape(1, 12, 5, 5)
    assert (opkiln.build(fn, [(1, 12, "s", "s")])(x).ravel() == x.ravel()).all()


def test_tvm_is_unchanged_outside_a_declaration():
    def looks():
        x = te.placeholder((2, 2))
        with pytest.raises(TypeError):
            x @ x
        names = ("sum", "T", "__torch_function__", "__array_ufunc__")
        return [hasattr(x, name) for name in names], type(x[0]), x.dtype == "float32"

    def declaration(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(looks).result())
        return x.sum()

    seen, finfo = [], torch.finfo
    trace(declaration, [X.shape])
    assert [*seen, looks()] == [([False] * 4, te.TensorSlice, True)] * 2 and torch.finfo is finfo
