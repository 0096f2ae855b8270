"""What a call on torch tensors copies, builds and says, and who sees it."""

import io
import sys
import threading

import pytest
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import opkiln
from opkiln import ops
from opkiln.tools import build
from opkiln.tools.jit import chooser
from opkiln.tools.runtime.torch_tensors import Torch

IMAGE = torch.arange(120.0).sin().reshape(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)


def scale(x, w):
    return x * x.sum(-1, keepdim=True) * w


def test_permuted_inputs_and_heads_are_not_copied(monkeypatch):
    monkeypatch.setattr(Torch, "assign", None)
    x, w = IMAGE.clone().requires_grad_(), torch.arange(5.0)
    op = opkiln.op(scale)
    for _ in range(2):
        y, expected = op(x, w), scale(x, w)
        assert y.is_contiguous()
        assert_close(y, expected)
        assert_close(*(torch.autograd.grad(z, x, IMAGE) for z in (y, expected)))
    assert_close(
        ops.matmul(IMAGE[0, 0].clone().contiguous().T, w[:4, None]), IMAGE[0, 0].T @ w[:4, None]
    )


def test_a_repeated_backward_pass_follows_what_has_changed():
    factor = [2.0]
    op = opkiln.op(lambda x: (x * x * factor[0], x.sin()))
    x = torch.arange(9.0).reshape(3, 3).requires_grad_()
    head = torch.arange(9.0).reshape(3, 3).cos()

    def gradient(head, **options):
        return torch.autograd.grad(op(x)[0], x, head, **options)[0]

    for other in [head, head, head.T, head._neg_view(), head[0].expand(3, 3), head.to_sparse()]:
        for given in (head, head, other):
            assert_close(gradient(given), 4 * x * given.to_dense())
    assert gradient(head, create_graph=True).requires_grad
    assert_close(torch.autograd.grad(op(x)[1], x, head)[0], x.cos() * head)
    y = op(x)[0]
    with torch.profiler.profile() as profile:
        torch.autograd.grad(y, x, head)
    assert "opkiln::call" in [event.name for event in profile.events()]

    y, factor[0] = op(x)[0], 3.0
    with pytest.raises(opkiln.Error, match="changed between its forward and backward"):
        y.backward(head)
    for _ in range(3):
        assert_close(gradient(head), 6 * x * head)
    y = op(x)[0]
    x.untyped_storage().resize_(0)
    with pytest.raises(opkiln.Error, match="storage was freed"):
        y.backward(head)


def test_a_depthwise_convolution_of_channels_last():
    w = torch.ones(3, 1, 3, 3)
    assert_close(ops.conv2d(IMAGE, w, groups=3), functional.conv2d(IMAGE, w, groups=3))


@pytest.mark.parametrize("compiled", [False, True])
def test_keep_format(compiled):
    op = opkiln.op(lambda x: (x * 2, x.sum((2, 3))), keep_format=True)
    op = torch.compile(op, fullgraph=True, backend="aot_eager") if compiled else op
    doubled, totals = op(IMAGE)
    assert_close((doubled, totals), (IMAGE * 2, IMAGE.sum((2, 3))), check_stride=True)
    assert op(IMAGE.contiguous())[0].is_contiguous()


def test_a_repeated_call_is_still_checked_and_seen():
    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    double, x, seen = opkiln.op(lambda x: x * 2), torch.ones(4), []
    for _ in range(3):
        double(x)
    assert double(torch._neg_view(x)).tolist() == [-2] * 4
    assert double(torch._efficientzerotensor(4)).tolist() == [0] * 4
    assert double(x.to("meta")).is_meta
    with Functions():
        double(x)
    assert torch.ops.opkiln.call.default in seen
    with torch.profiler.profile(acc_events=True) as profile:
        double(x)
    assert "opkiln::call" in [event.name for event in profile.events()]
    x.untyped_storage().resize_(8)
    with pytest.raises(opkiln.Error, match="values are not in memory"):
        double(x)


@pytest.mark.parametrize(
    ("shapes", "count"),
    [
        ([(8, 12), (6, 9), (7, 14), (1, 5), (4, 1)], 4),
        ([(8, 12), (8, 9), (8, 14), (1, 5), (3, 7)], 6),
    ],
)
def test_builds_over_a_training_run(shapes, count, monkeypatch):
    builds = []
    monkeypatch.setattr(chooser, "build", lambda *a, **k: builds.append(a) or build.build(*a, **k))
    op, w = opkiln.op(scale), torch.arange(3.0).requires_grad_()
    for shape in shapes:
        x = torch.ones(*shape, 3, requires_grad=True)
        assert_close(*(torch.autograd.grad(f(x, w).sum(), (x, w)) for f in (op, scale)))
    assert len(builds) == count


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.is_flushed = threading.Event()

    def isatty(self):
        return True

    def flush(self):
        self.is_flushed.set()


def test_a_slow_build_says_why_on_a_terminal(monkeypatch):
    def slow_build(*args, **options):
        assert terminal.is_flushed.wait(30)
        terminal.is_flushed.clear()
        return build.build(*args, **options)

    def shift(x, by=1):
        return x + by + offset

    terminal, op, offset = Terminal(), opkiln.op(shift), 0
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(build, "QUIET_SECONDS", 0)
    monkeypatch.setattr(chooser, "build", slow_build)
    for x in (torch.ones(2), torch.ones(3), torch.ones(3).double()):
        op(x)
    op(x, by=2)
    offset = 1
    op(x, by=2)
    assert terminal.getvalue().splitlines() == [
        "opkiln: building shift(float32[2])",
        "opkiln: building shift(float32[3]) again, as x.shape[0] went from 2 to 3",
        "opkiln: building shift(float64[3]) again, as x went from float32 to float64",
        "opkiln: building shift(float64[3]) again, as by went from 1 to 2",
        "opkiln: building shift(float64[3]) again, as the captured value offset changed",
    ]


def test_a_build_is_silent_elsewhere(monkeypatch, capsys):
    monkeypatch.setattr(build, "QUIET_SECONDS", 0)
    opkiln.op(lambda x: x + 17)(torch.ones(2))
    assert capsys.readouterr().err == ""


def test_check_takes_a_reference_of_either_library():
    x = IMAGE[0, 0]
    assert opkiln.check(ops.softmax, inputs=[x], wrt=(), reference=lambda x: x.softmax(-1)).ok
    assert not opkiln.check(ops.softmax, inputs=[x], wrt=(), reference=lambda x: x.softmax(0)).ok
    for reference in (lambda x: x.var(-1), lambda x: x.var(axis=-1, ddof=1)):
        assert opkiln.check(lambda x: x.var(-1), inputs=[x], wrt=(), reference=reference).ok
