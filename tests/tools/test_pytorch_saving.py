"""What a forward pass saves for the backward pass, and that PyTorch treats it as its own."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from tvm import te

import opkiln
from opkiln.tools import build
from opkiln.tools.jit import chooser


def layers(x, a, b):
    return torch.tanh(x @ a) @ b


def attention(q, k, v):
    scores = q @ k.transpose(-1, -2) / 4
    return torch.softmax(scores, -1) @ v


def pooled(x, w):
    return (x @ w).amax(-1)


def with_statistics(x, w):
    y = x @ w
    return torch.tanh(y), y.argmax(-1), y.logsumexp(-1)


LAYERS = (64, 512), (512, 96), (96, 512)
ATTENTION = [(2, 3, 200, 16)] * 3


def leaves(shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [(torch.randn(shape, dtype=dtype) / 4).requires_grad_() for shape in shapes]


def saved_shapes(op, inputs):
    """Return the shapes of what a call saves beside its inputs."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        op(*inputs)
    return [tuple(t.shape) for t in saved if not any(t is x for x in inputs)]


def gradients(fn, inputs, output=None, **options):
    y = fn(*inputs) if output is None else fn(*inputs)[output]
    head = torch.linspace(-1, 1, y.numel(), dtype=y.dtype).reshape(y.shape)
    return torch.autograd.grad(y, [x for x in inputs if x.requires_grad], head, **options)


def assert_same_gradients(op, reference, inputs, output=None):
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    for ours, expected in zip(
        gradients(op, inputs, output), gradients(reference, wide, output), strict=True
    ):
        torch.testing.assert_close(ours.double(), expected, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def op():
    return opkiln.op(layers)


def test_a_costly_tensor_is_saved_once(op):
    inputs = leaves(LAYERS)
    assert saved_shapes(op, inputs) == [(64, 96)]
    assert_same_gradients(op, layers, inputs)


def test_a_cheap_one_is_computed_again():
    op = opkiln.op(lambda x, y: torch.relu(x + y) * y)
    assert saved_shapes(op, leaves([(512, 512)] * 2)) == []


def test_attention_saves_its_rows_and_never_its_scores():
    op, inputs = opkiln.op(attention), leaves(ATTENTION)
    sizes = sorted(torch.Size(shape).numel() for shape in saved_shapes(op, inputs))
    assert sizes == [1200, 1200, 1200 * 16]
    assert_same_gradients(op, attention, inputs)


def test_nothing_is_saved_or_computed_for_it_under_no_grad(op):
    inputs = leaves(LAYERS)
    with torch.no_grad():
        assert saved_shapes(op, inputs) == []
        assert op(*inputs).grad_fn is None


def test_only_what_the_wanted_gradients_need_is_saved():
    op, (x, a, b) = opkiln.op(lambda x, a, b: x @ a + b), leaves([*LAYERS[:2], (96,)])
    assert saved_shapes(op, [x, a, b]) == []
    op, (x, a, b) = opkiln.op(layers), leaves(LAYERS)
    assert_same_gradients(op, layers, [x.detach(), a.detach(), b])


@pytest.mark.parametrize("output", [0, 2])
def test_an_output_may_go_unused(output):
    op, inputs = opkiln.op(with_statistics), leaves(LAYERS[:2])
    assert saved_shapes(op, inputs)
    assert_same_gradients(op, with_statistics, inputs, output)


def test_the_maximum_of_a_sum_still_finds_its_element():
    assert_same_gradients(opkiln.op(pooled), pooled, leaves(LAYERS[:2]))


def test_sizes_may_change():
    op = opkiln.op(attention)
    for length in (200, 150, 77, 1, 131):
        assert_same_gradients(op, attention, leaves([(2, 3, length, 16)] * 3))


def test_changing_sizes_keep_a_choice_that_has_kernels(monkeypatch):
    op, builds = opkiln.op(attention), []
    monkeypatch.setattr(chooser, "build", lambda *a, **k: builds.append(a) or build.build(*a, **k))
    for batch, length in ((2, 32), (4, 48), (3, 17), (8, 64), (5, 100), (2, 700)):
        op(*leaves([(batch, 4, length, 64)] * 3)).sum().backward()
    assert len(builds) == 4
    saved = saved_shapes(op, leaves([(2, 4, 700, 64)] * 3))
    assert sorted(saved) == [(2, 4, 700), (2, 4, 700), (2, 4, 700, 64)]


def test_a_changed_input_is_noticed_and_a_changed_output_is_harmless(op):
    x, a, b = leaves(LAYERS)
    expected = gradients(op, [x, a, b])
    torch.testing.assert_close(gradients(lambda *t: op(*t).add_(1), [x, a, b]), expected)
    y = op(inner := x + 0, a, b)
    inner.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_a_second_backward_pass_needs_retain_graph(op):
    y = op(*leaves(LAYERS)).sum()
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(op, use_reentrant):
    ours, plain = leaves(LAYERS), leaves(LAYERS)
    checkpoint(op, *ours, use_reentrant=use_reentrant).square().sum().backward()
    op(*plain).square().sum().backward()
    torch.testing.assert_close([x.grad for x in ours], [x.grad for x in plain])


def test_second_derivatives(op):
    def penalty(fn):
        return lambda *t: sum(g.square().sum() for g in gradients(fn, t, create_graph=True)) / 1e4

    assert_same_gradients(penalty(op), penalty(layers), leaves(LAYERS))


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile(op, dynamic):
    compiled = torch.compile(op, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert_same_gradients(compiled, layers, leaves(LAYERS))
    assert dynamic or (64, 96) in saved_shapes(compiled, leaves(LAYERS))


def test_a_value_that_changes_before_backward_is_refused():
    scale = [2.0]
    op = opkiln.op(lambda x, a, b: layers(x, a, b) * scale[0])
    y = op(*leaves(LAYERS))
    scale[0] = 3.0
    with pytest.raises(opkiln.Error, match="between its forward and backward"):
        y.sum().backward()


def test_the_forward_pass_still_checks_its_indices():
    def lookup(table, at, a):
        rows = te.compute((at.shape[0], table.shape[1]), lambda i, j: table[at[i], j])
        return torch.tanh(rows @ a)

    op, (table, a) = opkiln.op(lookup), leaves(LAYERS[:2])
    assert saved_shapes(op, [table, torch.arange(64), a])
    with pytest.raises(opkiln.Error, match="64"):
        op(table, torch.arange(64) + 1, a)


def test_a_half_type_is_saved_with_the_precision_that_it_has_inside():
    op, inputs = opkiln.op(layers), leaves(LAYERS, torch.bfloat16)
    assert saved_shapes(op, inputs)
    recomputed = gradients(op, inputs, create_graph=True)
    torch.testing.assert_close(gradients(op, inputs), recomputed, rtol=1.6e-2, atol=1e-3)


def test_a_loss_over_many_classes_saves_no_logits():
    def loss(x, w, labels):
        return F.cross_entropy(x @ w.T, labels)

    op, (x, w) = opkiln.op(loss), leaves([(256, 32), (3000, 32)])
    labels = torch.arange(256) * 11
    assert all(torch.Size(shape).numel() <= 256 for shape in saved_shapes(op, [x, w, labels]))
    assert_same_gradients(lambda *t: op(*t, labels), lambda *t: loss(*t, labels), [x, w])


def test_a_defvjp_reads_the_saved_output():
    @opkiln.op
    def squashed(x, a):
        return torch.tanh(x @ a)

    @squashed.defvjp
    def _(inputs, y, head):
        (x, a), inner = inputs, head * (1 - y * y)
        return inner @ a.T, x.T @ inner

    inputs = leaves(LAYERS[:2])
    assert saved_shapes(squashed, inputs) == [(64, 96)]
    assert_same_gradients(squashed, lambda x, a: torch.tanh(x @ a), inputs)
