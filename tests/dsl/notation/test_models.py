"""A module's `forward` is a declaration as it stands."""

import copy
import inspect

import numpy as np
import pytest
import torch

import opkiln
from opkiln.dsl.evaluator import evaluate
from opkiln.dsl.ir import numeric
from opkiln.dsl.te.trace import trace
from opkiln.dsl.te.tracing.guards import sizes_at_hand
from tests.dsl.notation.models import CLASSES, MODULES, WIDTH, PaddedEncoder

DECLARED = [*MODULES, PaddedEncoder]  # the last would take long to build


class Trial:
    """A module as a function of its data and then its parameters."""

    def __init__(self, kind):
        torch.manual_seed(0)
        self.module = kind().eval()
        self.count = len(inspect.signature(self.module.forward).parameters)
        self.names = [name for name, _ in self.module.named_parameters()]
        self.wrt = (0, *range(self.count, self.count + len(self.names)))
        self.hollow = copy.deepcopy(self.module)

    def forward(self, *tensors):
        for path, tensor in zip(self.names, tensors[self.count :], strict=True):
            owner, _, name = path.rpartition(".")
            self.hollow.get_submodule(owner)._parameters[name] = tensor
        return self.hollow(*tensors[: self.count])

    def step(self, *tensors):
        y = opkiln.op(self.forward)(*tensors)
        loss = y.sin().sum()
        return y, *opkiln.differentiate(loss, [tensors[i] for i in self.wrt], loss.new_ones(()))

    def sample(self, batch, length):
        """Returns the arrays, and what PyTorch gives for them."""
        data = [torch.randn(batch, length, WIDTH), torch.randint(CLASSES, (batch, length))]
        tensors = [*data[: self.count], *self.module.parameters()]
        wrt = [tensors[i].requires_grad_() for i in self.wrt]
        y = self.module(*data[: self.count])
        expected = (y, *torch.autograd.grad(y.sin().sum(), wrt))
        return [t.detach().numpy() for t in tensors], [t.detach().numpy() for t in expected]

    def named(self, arrays):
        return [
            ("b", "t", *a.shape[2:]) if i < self.count else a.shape for i, a in enumerate(arrays)
        ]


def assert_agree(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5 * max(abs(wanted).max(), 1))


@pytest.mark.parametrize("kind", DECLARED)
def test_with_fixed_sizes(kind):
    trial = Trial(kind)
    arrays, expected = trial.sample(3, 7)
    declared = trace(trial.step, [a.shape for a in arrays], [a.dtype for a in arrays])
    assert_agree(evaluate(declared.inputs, declared.outputs, arrays), expected)


@pytest.mark.parametrize("kind", MODULES)
def test_one_kernel_serves_run_time_sizes(kind):
    trial = Trial(kind)
    samples = [trial.sample(3, 7), trial.sample(2, 12)]
    arrays = samples[0][0]
    kernel = opkiln.build(trial.step, trial.named(arrays), [a.dtype for a in arrays])
    for arrays, expected in samples:
        assert_agree(kernel(*arrays), expected)


@pytest.mark.parametrize("kind", DECLARED)
def test_the_sizes_of_a_call_leave_its_dimensions_open(kind):
    """No size is needed as a number, and the guards let other sizes pass."""
    trial = Trial(kind)
    arrays, _ = trial.sample(3, 7)
    with sizes_at_hand(trial.named(arrays), [a.shape for a in arrays]):
        general = trace(trial.forward, trial.named(arrays), [a.dtype for a in arrays])
    assert all(numeric.evaluate(guard, {"b": 2, "t": 12}) for guard in general.guards)
