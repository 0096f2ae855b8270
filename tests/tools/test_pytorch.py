import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from tvm import te

import opkiln
from opkiln import ops


@opkiln.op
def gate(x, weight, power=2):
    return te.compute(x.shape, lambda i, j: te.sin(x[i, j]) * te.power(weight[j], power))


def gate_in_torch(x, weight, power=2):
    return x.sin() * weight**power


def tensors(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, dtype=dtype, generator=generator).requires_grad_() for s in shapes]


class Calls(TorchDispatchMode):
    """Notes the operators that reach PyTorch's dispatcher."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.namespace == "opkiln":
            self.seen.append((operator, args, result))
        return result


def assert_same_step(ours, theirs, inputs):
    result, expected = ours(*inputs), theirs(*inputs)
    assert_close(result, expected)
    head = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(y, inputs, head) for y in (result, expected)))


def test_values_and_gradients():
    assert_same_step(gate, gate_in_torch, tensors((5, 7), (7,)))


def test_opcheck():
    with Calls() as calls:
        gate(*tensors((5, 7), (7,)))
    ((operator, (_, key), _),) = calls.seen
    results = torch.library.opcheck(operator, (tensors((5, 7), (7,)), key))
    assert set(results.values()) == {"SUCCESS"}


def test_gradcheck_and_gradgradcheck():
    inputs = tensors((2, 3), (3,), dtype=torch.float64)
    assert torch.autograd.gradcheck(gate, inputs)
    assert torch.autograd.gradgradcheck(gate, inputs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    ours, theirs = tensors((5, 7), (7,)), tensors((5, 7), (7,))
    checkpoint(gate, *ours, use_reentrant=reentrant).sum().backward()
    gate_in_torch(*theirs).sum().backward()
    assert_close([t.grad for t in ours], [t.grad for t in theirs])


def test_only_the_gradients_that_are_needed_are_computed():
    x, weight = tensors((5, 7), (7,))
    y = gate(x.detach(), weight)
    with Calls() as calls:
        y.sum().backward()
    assert [[g.shape for g in result] for _, _, result in calls.seen] == [[weight.shape]]


@pytest.mark.parametrize("compiled", [False, True])
def test_an_unused_output_has_no_part_in_the_gradient(compiled):
    @opkiln.op
    def pair(x):
        return te.compute(x.shape, lambda i: te.sqrt(x[i])), te.compute(x.shape, lambda i: 2 * x[i])

    x = torch.tensor([0.0, 4.0], requires_grad=True)
    for position, expected in [(1, [2.0, 2.0]), (0, [torch.inf, 0.25])]:

        def loss(x, position=position):
            return pair(x)[position].sum()

        run = torch.compile(loss, fullgraph=True, backend="aot_eager") if compiled else loss
        assert torch.autograd.grad(run(x), x)[0].tolist() == expected


def test_a_sparse_head():
    def rows(table):
        return functional.embedding(torch.tensor([1, 1, 3]), table, sparse=True)

    ours, theirs = tensors((5, 7), (7,)), tensors((5, 7), (7,))
    rows(gate(*ours)).sum().backward()
    gate_in_torch(*theirs)[[1, 1, 3]].sum().backward()
    assert_close([t.grad for t in ours], [t.grad for t in theirs])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_trace_of_inputs_that_need_gradients():
    inputs = tensors((5, 7), (7,))
    assert_same_step(torch.jit.trace(lambda x, w: gate(x, w), inputs), gate_in_torch, inputs)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_has_no_graph_break(dynamic):
    def model(x, weight, gate, pool):
        return pool(gate(x + 1, weight, power=3)[None], 2) * 2

    compiled = torch.compile(
        lambda x, weight: model(x, weight, gate, ops.avg_pool1d),
        fullgraph=True,
        dynamic=dynamic,
        backend="aot_eager",
    )
    for shapes in [((5, 7), (7,)), ((4, 10), (10,))]:
        assert_same_step(
            compiled,
            lambda x, weight: model(x, weight, gate_in_torch, functional.avg_pool1d),
            tensors(*shapes),
        )


def test_a_compiled_function_follows_its_op_and_attributes():
    shift = opkiln.op(lambda x, by, times: te.compute(x.shape, lambda i: x[i] * times + by))
    other = opkiln.op(lambda x, by, times: te.compute(x.shape, lambda i: x[i] * times - by))
    compiled = torch.compile(lambda op, *args: op(*args), fullgraph=True, backend="eager")
    x = torch.ones(2)
    calls = [(shift, 0.5, 2), (shift, 1.5, 3), (shift, 2.5, 4), (other, 2.5, 4)]
    assert [compiled(op, x, by, times)[0] for op, by, times in calls] == [2.5, 4.5, 6.5, 1.5]


def test_inductor_runs_an_op_with_an_integer_output():
    compiled = torch.compile(lambda x: ops.max_pool2d_with_index(x, 2), fullgraph=True)
    (x,) = tensors((1, 2, 4, 6))
    values, indices = compiled(x)
    expected, expected_indices = functional.max_pool2d(x, 2, return_indices=True)
    assert_close((values, indices.long()), (expected, expected_indices))
    assert_close(*(torch.autograd.grad(y, x, expected) for y in (values, expected)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(mode):
    inputs = tensors((5, 7), (7,))
    with mode():
        result = gate(*inputs)
        assert_close(result, gate_in_torch(*inputs))
    assert not result.requires_grad


def test_autocast_widens_mixed_inputs_and_bfloat16_stays():
    a, b = tensors((4, 4), (4, 4))
    with torch.autocast("cpu", dtype=torch.bfloat16):
        low = a @ b
        mixed, same = ops.matmul(low, b), ops.matmul(low, low)
    assert_close(mixed, low.float() @ b)
    assert_close(same, (low.double() @ low.double()).bfloat16())
    assert torch.autograd.grad(mixed.sum(), a)[0].dtype == torch.float32


def test_strided_negated_and_large_tensors():
    (x,) = tensors((2, 8, 96, 96))
    expected = functional.max_pool2d(x, 2)
    for view in (x, x.contiguous(memory_format=torch.channels_last), torch._neg_view(-x)):
        assert_close(ops.max_pool2d(view, 2), expected)
    assert_close(ops.max_pool2d(x.bfloat16().repeat(2, 1, 1, 1), 2)[2:], expected.bfloat16())


def test_a_custom_gradient_and_a_scalar():
    @opkiln.op
    def snap(x, step):
        return te.compute(x.shape, lambda i: te.floor(x[i] / step()) * step())

    snap.defvjp(lambda inputs, output, head: (head, None))
    (x,) = tensors((6,))
    y = snap(x, 0.5)
    assert_close(y, (2 * x).floor() / 2)
    assert_close(torch.autograd.grad(y, x, x)[0], x)


def test_numpy_arrays_may_stand_beside_tensors():
    x, weight = tensors((5, 7), (7,))
    assert_close(gate(x, weight.detach().numpy()), gate_in_torch(x, weight))


def test_a_kernel_takes_tensors_and_leaves_them_resizable():
    kernel = opkiln.build(gate, [(5, 7), (7,)])
    x, weight = (tensor.detach() for tensor in tensors((5, 7), (7,)))
    out = torch.empty(7, 5).T
    assert kernel(x, weight, out=out) is out
    assert_close(out, gate_in_torch(x, weight))
    assert x.untyped_storage().resizable()
    for bad, message in [
        (x, "out overlaps x"),
        (torch.empty(7).expand(5, 7), "overlap each other"),
        (torch.empty(5, 7, requires_grad=True), "requires a gradient"),
        (np.empty((5, 7), np.float32), "must be a torch tensor"),
    ]:
        with pytest.raises(opkiln.Error, match=message):
            kernel(x, weight, out=bad)
    for bad, message in [(x.to("meta"), "x is on meta"), (x.to_sparse(), "x is sparse")]:
        with pytest.raises(opkiln.Error, match=message):
            kernel(bad, weight)


def test_data_loader_workers():
    images = [tensor.detach() for tensor in tensors(*[(1, 8, 128, 128)] * 4)]
    ops.max_pool2d(images[0], 2)  # the workers are forked from a process that has used threads
    loader = torch.utils.data.DataLoader(
        images, None, num_workers=2, timeout=60, collate_fn=lambda x: ops.max_pool2d(x, 2)
    )
    assert_close(list(loader), [functional.max_pool2d(image, 2) for image in images])


def test_a_compiled_graph_takes_on_the_guards_of_a_declaration():
    @opkiln.op
    def half_if_even(x):
        n = x.shape[0]
        return te.compute((n // 2 if n % 2 == 0 else n,), lambda i: x[i] + 1)

    graphs = []
    compiled = torch.compile(
        lambda x: (y := half_if_even(x)) * y.shape[0],
        backend=lambda graph, inputs: graphs.append(graph) or graph,
        dynamic=True,
        fullgraph=True,
    )
    for n, kept in [(4, 2), (6, 3), (7, 7), (9, 9), (8, 4)]:
        assert compiled(torch.zeros(n)).tolist() == [kept] * kept
    assert len(graphs) == 2
