"""What OpInfo's samples of the reducing scatters, and of affine_grid, leave out."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import opkiln


def assert_trains_as_pytorch(fn, *tensors):
    results = []
    for function in (opkiln.op(fn), fn):
        inputs = [t.clone().requires_grad_(t.is_floating_point()) for t in tensors]
        y = function(*inputs)
        head = torch.arange(y.numel(), dtype=y.dtype).view_as(y).cos()
        results.append([y, *torch.autograd.grad(y, [t for t in inputs if t.requires_grad], head)])
    assert_close(*results)


@pytest.mark.parametrize("reduce", ["mean", "amax", "amin"])
@pytest.mark.parametrize("include_self", [False, True])
def test_messages_of_a_graph_with_ties_and_lone_nodes(reduce, include_self):
    def gathered(nodes, targets, messages):
        places = targets[:, None].expand_as(messages)
        return nodes.scatter_reduce(0, places, messages, reduce, include_self=include_self)

    torch.manual_seed(0)
    # PyTorch counts a tie with a node's own value even where that is left out.
    nodes = torch.randint(-3, 4, (300, 20)).double() + (not include_self) / 2
    messages = torch.randint(-3, 4, (900, 20)).double()
    assert_trains_as_pytorch(gathered, nodes, torch.randint(0, 300, (900,)), messages)


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
def test_integers_keep_their_type(reduce):
    def scattered(x, places, values):
        return x.scatter_reduce(0, places, values, reduce)

    torch.manual_seed(0)
    x, values = (torch.randint(-5, 6, (n,), dtype=torch.int32) for n in (20, 50))
    places = torch.randint(0, 20, (50,))
    assert_close(opkiln.op(scattered)(x, places, values), scattered(x, places, values))


def test_an_unknown_reduction_is_named():
    with pytest.raises(opkiln.Error, match="reduce is 'max'; use one of"):
        opkiln.build(
            lambda x, at: x.scatter_reduce(0, at, x, "max"), [(4,)] * 2, ["float32", "int64"]
        )


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("plane", [(5, 8), (1, 4), (3, 4, 6)])
def test_an_affine_grid(plane, aligned):
    theta = torch.randn(2, len(plane), len(plane) + 1, dtype=torch.float64)
    assert_trains_as_pytorch(lambda t: functional.affine_grid(t, (2, 3, *plane), aligned), theta)
