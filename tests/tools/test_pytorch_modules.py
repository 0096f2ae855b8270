"""Modules as an op's arguments, against the same modules run by PyTorch."""

import copy
import gc
import weakref

import pytest
import torch
from torch import func, nn
from torch.nn import functional
from torch.testing import assert_close
from tvm import te

import opkiln
from opkiln.tools.jit import specializer

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
X = torch.linspace(-1, 2, 12).reshape(3, 4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.down.weight = self.up.weight
        self.unused = nn.Parameter(torch.ones(2))
        self.register_buffer("gain", torch.arange(4.0))
        self.scale = 0.5

    def forward(self, x):
        y = self.down(functional.silu(self.up(self.norm(x)))) * self.gain
        return x + y * (self.scale if self.training else 2)


class FusedBlock(Block):
    forward = opkiln.op(Block.forward)


run = opkiln.op(lambda block, x: block(x))
FORMS = {
    "argument": lambda block: lambda x: run(block, x),
    "module": opkiln.op,
    "method": lambda block: opkiln.op(block.forward),
    "decorated": lambda block: block,
}


def assert_same_step(fused, block):
    parameters = list(block.parameters())
    steps = [
        (y, torch.autograd.grad(y.sin().sum(), parameters, allow_unused=True))
        for y in (fused(X), Block.forward(block, X))
    ]
    assert_close(*steps)


@pytest.mark.parametrize("form", FORMS)
def test_parameters_are_inputs_and_attributes_are_watched(form, monkeypatch):
    torch.manual_seed(0)
    block = FusedBlock() if form == "decorated" else Block()
    fused = FORMS[form](block)
    assert_same_step(fused, block)
    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(specializer, "trace", None)
        for tensor in (*block.parameters(), block.gain):
            tensor += 0.25
        with torch.enable_grad():
            assert_same_step(fused, block)
    for change in (lambda: setattr(block.norm, "eps", 0.5), block.eval):
        change()
        assert_close(fused(X), Block.forward(block, X))


def test_a_module_of_pytorchs_own_is_watched():
    norm = nn.LayerNorm(4)
    fused = opkiln.op(norm)
    for change in (
        norm.train,
        lambda: setattr(norm, "eps", 0.5),
        lambda: norm.register_forward_hook(lambda module, inputs, y: 2 * y),
    ):
        change()
        assert_close(fused(X), norm(X))


def test_functional_call_compile_and_export():
    block = FusedBlock()
    del block.unused  # a compiled graph gives it zeros for a gradient, and not None
    plain = copy.deepcopy(block)
    plain.__class__ = Block
    doubled = {name: 2 * tensor.detach() for name, tensor in block.named_parameters()}
    step = func.grad(lambda state, module: func.functional_call(module, state, X).sum())
    assert_close(step(doubled, block), step(doubled, plain))
    for whole in (block, nn.Sequential(block), opkiln.op(plain)):
        compiled = torch.compile(whole, fullgraph=True, backend="aot_eager")
        assert_same_step(compiled, block if isinstance(whole, nn.Module) else plain)
    assert_close(torch.export.export(block, (X,), strict=True).module()(X), plain(X))
    program = torch.export.export(block, (X,))
    block.eval()
    assert_close(program.module()(X), plain(X))


def test_the_module_is_untouched():
    def forward(module, x):
        kinds.append(type(original().weight))
        module.latest = x
        return module(x)

    op, linear, kinds = opkiln.op(forward), nn.Linear(4, 2), []
    original = weakref.ref(linear)
    expected = torch.autograd.grad(linear(X).sum(), weight := linear.weight)
    y = op(linear, X)
    assert set(kinds) == {nn.Parameter}
    assert not hasattr(linear, "latest")
    assert_close(torch.autograd.grad(y.sum(), weight), expected)


def test_a_module_is_not_kept_and_its_backward_outlives_it():
    linear = nn.Linear(4, 2)
    bias, original, y = linear.bias, weakref.ref(linear), run(linear, X)
    del linear
    gc.collect()
    assert original() is None
    assert torch.autograd.grad(y.sum(), bias)[0].tolist() == [3, 3]


def test_a_module_that_gives_only_numbers():
    def scaled(x, module):
        by = module.bias[0].item() * module.weight.shape[0]
        return te.compute(x.shape, lambda *i: x(*i) * by)

    op, linear = opkiln.op(scaled), nn.Linear(4, 2)
    op.defvjp(lambda inputs, output, head, module: (head,))
    for bias in (1.0, 3.0):
        nn.init.constant_(linear.bias, bias)
        assert_close(op(X, linear).numpy(), X.numpy() * 2 * bias)
        assert_close(op(X.numpy(), linear), X.numpy() * 2 * bias)
    assert_close(func.grad(lambda x: op(x, linear).sum())(X), torch.ones_like(X))


def test_a_parameter_never_becomes_a_constant():
    module = nn.ParameterDict({"a": torch.tensor(2.0), "b": torch.tensor(3.0)})
    with pytest.raises(opkiln.Error, match="item"):
        opkiln.op(lambda m, x: x * m["a"] * m["b"].item())(module, X)


def test_a_penalty_of_a_module_alone():
    linear = nn.Linear(4, 2)
    penalty = opkiln.op(lambda module: module.weight.square().sum())(linear)
    assert_close(torch.autograd.grad(penalty, linear.weight)[0], 2 * linear.weight)


def test_an_op_that_is_no_method_does_not_bind():
    class Holder:
        double = opkiln.op(lambda x: x * 2)

    assert_close(Holder().double(X), 2 * X)


class Centring(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update = update
        self.register_buffer("rates", torch.arange(4.0))
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x):
        self.centre = self.update(self, x)
        return x - self.centre


@pytest.mark.parametrize("update", [lambda m, x: x.mean(0), lambda m, x: m.centre + 1])
def test_an_update_of_a_buffer_is_refused_and_not_lost(update):
    with pytest.raises(opkiln.Error, match="updates the buffer centre"):
        opkiln.op(Centring(update))(X)


def test_a_buffer_may_cache_what_each_call_can_make_again():
    module = Centring(lambda m, x: m.rates.cos() * x.size(0))
    assert_close(opkiln.op(module)(X), module(X))


@pytest.mark.parametrize("form", [lambda m: m, opkiln.op, lambda m: opkiln.op(m.forward)])
def test_check_takes_a_module(form):
    module = nn.Linear(4, 2)
    assert opkiln.check(form(module), inputs=[X], reference=module).ok
