"""`from_torch` and the backend of `torch.compile`, against eager PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from tvm import te

import opkiln
from opkiln.tools.runtime.kernel import program_of
from tests.docs import run_python
from tests.tools.models import modules
from tests.tools.models.graphs import assert_same


@pytest.mark.parametrize("name", ["convolutional", "decoder", "recurrent"])
def test_a_module_with_run_time_dimensions(name):
    module, dynamic, calls = modules.case(name)
    if name == "recurrent":  # torch.export fixes the length
        dynamic, calls = {0: ("n", None, None)}, [calls[0], (calls[0][0][:1],)]
    kernel = opkiln.from_torch(module, calls[1], dynamic=dynamic)  # some of its sizes are 1
    wanted = [modules.outputs(module, inputs) for inputs in calls]
    for parameter in module.parameters():
        parameter.data.zero_()
    for inputs, values in zip(calls, wanted, strict=True):
        assert_same(kernel(*inputs), values)


@opkiln.op
def cubed(x):
    return te.compute(x.shape, lambda *i: x(*i) * x(*i) * x(*i))


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(16, 16)

    def forward(self, x):
        return self.function(self.layer(x))


def test_a_users_op_leaves_gradients_off_for_the_layers_after_it():
    model, x = nn.Sequential(Calling(cubed), nn.Linear(16, 4)), torch.randn(3, 16)
    torch.testing.assert_close(opkiln.from_torch(model, (x,))(x), model(x))


def test_a_users_op_fuses_with_its_neighbours():
    module, x = Calling(lambda y: cubed(y) + 1), torch.randn(8, 16)
    kernel = opkiln.from_torch(module, (x,))
    assert_same(kernel(x), [module.layer(x).detach() ** 3 + 1])
    assert "stored: nothing" in kernel.explain()
    assert len(program_of(kernel).interface.steps) == 1


def test_a_branch_on_a_size_holds_only_for_such_sizes():
    module, x = Calling(lambda y: y if y.size(0) > 4 else -y), torch.randn(8, 16)
    kernel = opkiln.from_torch(module, (x,), dynamic={0: ("n", None)})
    assert_same(kernel(x[:5]), modules.outputs(module, [x[:5]]))
    with pytest.raises(opkiln.Error, match="traced the model for sizes where"):
        kernel(x[:4])


def test_layers_of_image_models_import_and_train():
    def layers(y):
        image = F.instance_norm(y.view(2, 4, 8, 16))
        moved = F.grid_sample(image, image[..., :2].tanh(), "bilinear", "border", False)
        pooled = F.adaptive_max_pool2d(moved, (2, 4)) + F.adaptive_max_pool2d(moved, 1)
        runs = y.unfold(1, 3, 2).sum(-1).logcumsumexp(1).cummax(0)[0]
        return torch.cat([pooled.flatten(), runs.flatten(), torch.cdist(y[:3], y[3:9]).flatten()])

    torch.manual_seed(0)
    module, x = Calling(layers), torch.randn(64, 16, requires_grad=True)
    assert_same(opkiln.from_torch(module, (x.detach(),))(x.detach()), modules.outputs(module, [x]))
    results = [forward(x) for forward in (torch.compile(module, backend="opkiln"), module)]
    gradients = (torch.autograd.grad(y.square().sum(), x) for y in results)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


def test_what_cannot_be_imported_is_named():
    x = torch.randn(8, 16)
    with pytest.raises(opkiln.Error, match=r"(?s)2 nodes.*aten\.lgamma.*aten\.digamma"):
        opkiln.from_torch(Calling(lambda y: y.lgamma().exp().digamma()), (x,))
    with pytest.raises(opkiln.Error, match=r"running_mean.*use eval"):
        opkiln.from_torch(nn.BatchNorm1d(16), (x,))
    with pytest.raises(opkiln.Error, match="a tuple of tensors"):
        opkiln.from_torch(nn.ReLU(), x)


class Mixed(nn.Module):
    """It updates buffers, changes a tensor in place, and sorts, which is left to PyTorch."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(4, 16, 3, padding=1, bias=False), nn.BatchNorm1d(16)
        self.layer_norm = nn.LayerNorm(16)

    def forward(self, x):
        x = self.layer_norm(self.norm(self.conv(x)).relu_().transpose(1, 2))
        heads = x.unflatten(-1, (2, 8)).transpose(1, 2)
        y = F.scaled_dot_product_attention(heads, heads, heads.sin(), is_causal=True)
        return y.sort(-1)[0].cos().transpose(1, 3)


def test_the_backend_trains_with_changing_shapes_and_says_what_it_leaves(caplog):
    torch.manual_seed(0)
    eager = Mixed()
    module = copy.deepcopy(eager)
    compiled = torch.compile(module, backend="opkiln", dynamic=True)
    for shape in [(3, 4, 7), (2, 4, 5)]:
        x = torch.randn(shape)
        y, wanted = compiled(x), eager(x)
        assert y.stride() == wanted.stride()
        torch.testing.assert_close(y, wanted)
        head = torch.randn_like(y)
        gradients = torch.autograd.grad(y, list(module.parameters()), head)
        true = torch.autograd.grad(wanted, list(eager.parameters()), head)
        torch.testing.assert_close(gradients, true, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(module.state_dict(), eager.state_dict())
    assert [r.getMessage() for r in caplog.records if r.name == "opkiln"] == [
        "opkiln leaves 1 node to PyTorch: aten.sort.default: PyTorch's own is usually faster"
    ]


def test_a_parameter_may_be_a_transposed_view():
    module, x = Calling(torch.relu), torch.randn(3, 16)
    module.layer.weight = nn.Parameter(torch.randn(16, 16).T)
    assert_same(opkiln.from_torch(module, (x,))(x), [module(x).detach()])


def test_the_backend_trains_heads_that_share_their_keys(caplog):
    def attend(q, k, v):
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return torch.true_divide(y, 3)

    compiled = torch.compile(attend, backend="opkiln")
    for length in (40, 23):
        inputs = [torch.randn(2, heads, length, 16, requires_grad=True) for heads in (6, 2, 2)]
        head = torch.randn_like(inputs[0])
        ours, wanted = (
            (y.detach(), *torch.autograd.grad(y, inputs, head))
            for y in (compiled(*inputs), attend(*inputs))
        )
        assert_same(ours, wanted)
    assert "to PyTorch" not in caplog.text


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_python("models.md")
    assert (tmp_path / "libscores.so").exists()
