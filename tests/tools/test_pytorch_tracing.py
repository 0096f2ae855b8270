"""Tracers, and tensors with no values in memory: each works or is refused."""

import collections
import gc
import types

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from tvm import te

import opkiln

X, Y = torch.arange(6.0).reshape(2, 3), torch.arange(6.0, 12).reshape(2, 3)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def triple(x):
    return te.compute(x.shape, lambda *i: 3 * x(*i))


class Opaque(torch.Tensor):
    """Holds a tensor, and knows no operator."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return NotImplemented


class Wrapper(Opaque):
    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        result = operator(*tree_map_only(cls, lambda t: t.inner, args), **(kwargs or {}))
        return tree_map_only(torch.Tensor, cls, result)


@pytest.fixture(scope="module")
def kernel():
    return opkiln.build(triple, [("n", 3)])


@pytest.fixture(params=["kernel", "op"])
def callee(request, kernel):
    return kernel if request.param == "kernel" else opkiln.op(triple)


TRACERS = {
    "make_fx": lambda f: make_fx(f)(X),
    "fake": lambda f: make_fx(f, tracing_mode="fake")(X),
    "symbolic": lambda f: make_fx(f, tracing_mode="symbolic")(X),
    "pre_dispatch": lambda f: make_fx(f, pre_dispatch=True)(X),
    "jit": lambda f: torch.jit.trace(f, X),
    "functionalize": torch.func.functionalize,
    "compile": lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_holds_the_call(callee, tracer):
    assert_close(TRACERS[tracer](lambda x: callee(x + 1) + 1)(Y), 3 * Y + 4)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_holds_a_write_into_out(kernel, tracer):
    def function(x):
        out = torch.zeros_like(x)
        kernel(x, out=out)
        return out

    assert_close(TRACERS[tracer](function)(Y), 3 * Y)


def test_a_fake_mode_gives_fake_outputs(callee):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        results = [callee(mode.from_tensor(X)), callee(X)]
    results.append(callee(mode.from_tensor(X)))
    assert [(r.fake_mode, r.shape) for r in results] == [(mode, X.shape)] * 3


def test_subclasses(callee):
    assert_close(callee(Wrapper(X)).inner, 3 * X)
    assert_close(callee(torch.nn.Parameter(X)).detach(), 3 * X)
    with pytest.raises(opkiln.Error, match="Opaque holds no values of its own"):
        callee(Opaque(X))


def test_a_kernel_refuses_transforms(kernel):
    with pytest.raises(opkiln.Error, match=r"torch\.func"):
        torch.vmap(kernel)(torch.stack([X, Y]))
    with pytest.raises(opkiln.Error, match=r"torch\.func"):
        torch.func.grad(lambda x: kernel(x).sum())(X)


def shrunk(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


STORAGELESS = {
    "freed": lambda: shrunk(X.clone(), 0),
    "short": lambda: shrunk(X.clone(), 20),
    "strided": lambda: shrunk(torch.ones(3, 4).T[2:], 44),
    "functional": lambda: torch._to_functional_tensor(X),
    "fake": lambda: FakeTensorMode().from_tensor(X),
    "wrapper": lambda: Wrapper(X),
}


@pytest.mark.parametrize("kind", STORAGELESS)
def test_no_pointer_is_taken_on_trust(kernel, kind):
    tensor = STORAGELESS[kind]()
    calls = [lambda: opkiln.build(triple, [X.shape], constants={0: tensor})]
    if type(tensor) is torch.Tensor:
        calls += [lambda: kernel(tensor), lambda: kernel(X, out=tensor)]
    for call in calls:
        with pytest.raises(opkiln.Error, match="values are not in memory"):
            call()


def test_a_lazy_tensor_of_zeros(callee):
    assert_close(callee(torch._efficientzerotensor((2, 3))), 0 * X)


def test_a_trace_outlives_its_kernel_with_an_error():
    graph = make_fx(lambda x: opkiln.build(triple, [X.shape])(x))(X)
    gc.collect()
    with pytest.raises(opkiln.Error, match="only while the Kernel is kept"):
        graph(X)


Gain = collections.namedtuple("Gain", "value")


@pytest.mark.parametrize(
    ("wrap", "read", "fullgraph"),
    [
        (Gain, lambda gain: gain.value, True),
        (lambda value: {"gains": [value]}, lambda gain: gain["gains"][0], True),
        (lambda value: lambda: value, lambda gain: gain(), False),
        (lambda value: types.SimpleNamespace(value=value), lambda gain: gain.value, False),
    ],
    ids=["namedtuple", "dict", "closure", "object"],
)
def test_a_compiled_call_follows_any_attribute(wrap, read, fullgraph):
    torch.compiler.reset()
    scale = opkiln.op(lambda x, gain: te.compute(x.shape, lambda *i: x(*i) * read(gain)))
    compiled = torch.compile(lambda *a: scale(*a), fullgraph=fullgraph, backend="eager")
    for value in (2, 3):
        assert_close(compiled(X, wrap(value)), X * value)


def test_a_compiled_call_keeps_a_scalar_wide_beside_float16():
    scale = opkiln.op(lambda x, by: te.compute(x.shape, lambda i: x[i] * by()), dynamic={1: ()})
    compiled = torch.compile(lambda *a: scale(*a), fullgraph=True, backend="eager")
    x = torch.tensor([2.0**-10], dtype=torch.float16)
    for by in (2.0**17, 2.0**18):
        assert_close(compiled(x, by), torch.full_like(x, by / 1024))
