"""`torch.func` and forward mode on ops, against the same transforms of plain PyTorch."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.nn import functional
from torch.testing import assert_close
from tvm import te, tirx, topi

import opkiln
from opkiln import ops

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def randn(*shapes):
    generator = torch.Generator().manual_seed(len(shapes))
    return tuple(torch.randn(s, dtype=torch.float64, generator=generator) for s in shapes)


@opkiln.op
def layer(x, w):
    k = te.reduce_axis((0, x.shape[0]))
    total = te.compute(w.shape[1:], lambda j: te.sum(x[k] * w[k, j], k))
    return te.compute(total.shape, lambda j: te.sin(total[j]))


def layer_in_torch(x, w):
    return (x @ w).sin()


def loss(f):
    return lambda *inputs: f(*inputs).square().sum()


def dual(f, x, w):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, x + 1), w)))


X, W, XS, WS = randn((3,), (3, 2), (4, 3), (3, 4, 2))
TRANSFORMS = {
    "vmap": lambda f: torch.vmap(f, (0, 1), 1)(XS, WS),
    "nested": lambda f: torch.vmap(torch.vmap(f, (0, None)), (None, 1))(XS, WS),
    "per sample": lambda f: torch.vmap(func.grad(loss(f), (0, 1)), (0, None))(XS, W),
    "grad of vmap": lambda f: func.grad(loss(torch.vmap(f, (0, None))), 1)(XS, W),
    "vjp": lambda f: func.vjp(f, X, W)[1](W[0]),
    "jvp": lambda f: func.jvp(f, (X, W), (X + 1, W + 1)),
    "jacrev": lambda f: func.jacrev(f)(X, W),
    "jacfwd": lambda f: func.jacfwd(f)(X, W),
    "hessian": lambda f: func.hessian(loss(f))(X, W),
    "forward twice": lambda f: func.jacfwd(func.jacfwd(f))(X, W),
    "reverse of forward": lambda f: func.jacrev(func.jacfwd(f))(X, W),
    "dual": lambda f: dual(f, X, W),
    "functional": lambda f: torch.vmap(func.functionalize(f), (0, None))(XS, W),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform(name):
    assert_close(TRANSFORMS[name](layer), TRANSFORMS[name](layer_in_torch))


@pytest.mark.parametrize("name", ["per sample", "jvp"])
def test_a_compiled_transform(name):
    transform = TRANSFORMS[name]
    compiled = torch.compile(lambda: transform(layer), fullgraph=True, backend="aot_eager")
    assert_close(compiled(), transform(layer_in_torch))


def row_products(x):
    times = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype))
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute(x.shape[:1], lambda i: times(x[i, k], k))


def horner(x):
    fold = te.comm_reducer(lambda a, b: a * 0.5 + b * b, lambda dtype: tirx.const(0, dtype))
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute(x.shape[:1], lambda i: fold(x[i, k], k))


def safe_root(x):
    root = topi.sqrt(x)
    return te.compute(x.shape, lambda *i: te.if_then_else(x(*i) > 0, root(*i), x(*i)))


PAIRS = {
    "softmax": (ops.softmax, lambda x: x.softmax(-1)),
    "pool": (
        lambda x: ops.max_pool1d_with_index(x[None], 2)[0],
        lambda x: functional.max_pool1d(x[None], 2, return_indices=True)[0],
    ),
    "product": (opkiln.op(row_products), lambda x: x.prod(1)),
    "fold": (opkiln.op(horner), lambda x: x.square() @ x.new_tensor([0.125, 0.25, 0.5, 1])),
    "branch": (opkiln.op(safe_root), lambda x: torch.where(x > 0, x.abs().sqrt(), x)),
    "stop": (opkiln.op(lambda x: x * ops.stop_gradient(x)), lambda x: x * x.detach()),
}


@pytest.mark.parametrize("name", PAIRS)
def test_the_tangent_of_a_batch(name):
    x, tangent = randn((3, 2, 4), (3, 2, 4))
    assert_close(*(func.jvp(torch.vmap(f), (x,), (tangent,)) for f in PAIRS[name]))


def test_a_batch_of_indices_is_checked():
    take = opkiln.op(lambda table, at: te.compute(at.shape, lambda i: table[at[i]]))
    at = torch.tensor([[2, 0], [1, 1], [0, 2], [2, 2]])
    gradients = torch.vmap(func.grad(loss(take)), (None, 0))
    assert_close(
        gradients(X, at), torch.vmap(func.grad(loss(lambda table, at: table[at])), (None, 0))(X, at)
    )
    with pytest.raises(IndexError, match="index 3 is out of range"):
        gradients(X, at + 1)


def test_a_batched_scatter_checks_its_own_axis():
    scatter = torch.vmap(lambda values, at: ops.scatter(values, at, (6,)))
    at = torch.tensor([[5, 0, 5]] * 4)
    assert_close(scatter(XS, at), XS.new_zeros(4, 6).scatter_add(1, at, XS))
    with pytest.raises(IndexError, match="index 6 is out of range"):
        scatter(XS, at + 1)


def test_requirements_hold_for_a_batch():
    dynamic = {0: ("m", "k"), 1: ("l", "n")}
    product = torch.vmap(opkiln.op(ops.matmul, dynamic=dynamic), (0, None))
    assert_close(product(XS[:, None], W), XS[:, None] @ W)
    with pytest.raises(opkiln.Error, match="2"):
        product(XS[:, None], W.T)


def test_defvjp_holds_under_every_transform():
    @opkiln.op
    def snap(x, w):
        return te.compute(x.shape, lambda i: te.round(x[i] * w[i]))

    snap.defvjp(lambda inputs, output, head: (head * inputs[1], head * inputs[0]))

    def in_torch(x, w):
        return x * w + ((x * w).round() - x * w).detach()

    for transform in (
        lambda f: func.grad(loss(torch.vmap(f, (0, None))), (0, 1))(XS, X),
        lambda f: func.jacfwd(f, (0, 1))(XS[0], X),
    ):
        assert_close(transform(snap), transform(in_torch))
    snap.defvjp(lambda inputs, output, head: (head * head, None))
    with pytest.raises(opkiln.Error, match="not linear in the head"):
        func.jvp(snap, (X, X), (X, X))


def test_the_older_batching_is_refused():
    with pytest.raises(opkiln.Error, match=r"use torch\.func\.jacrev"):
        torch.autograd.functional.jacobian(layer, (X, W), vectorize=True)


def test_an_extern_is_refused():
    running = opkiln.op(lambda x: topi.cumsum(x, 0))
    with pytest.raises(opkiln.Error, match=r"te\.extern, which cannot be given a batch axis"):
        torch.vmap(running)(XS)
    with pytest.raises(opkiln.Error, match=r"passes through .* a te\.extern"):
        func.jvp(running, (X,), (X,))
