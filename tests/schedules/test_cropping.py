"""Only the part of a tensor that is read is computed."""

import pytest
import torch
from torch.nn import functional

import opkiln


def layer(x, w):
    hidden = functional.layer_norm(x @ w, w.shape[1:]).tanh()
    return functional.scaled_dot_product_attention(hidden, x, x) @ w + hidden


def two_ends(x, w):
    y = layer(x, w)
    return y[:, 2:4] + y[:, 6:8]


def padded(x, w):
    return functional.pad(layer(x, w), (0, 0, 3, 0), value=1.0)[:, :5]


def and_its_sum(x, w):
    y = layer(x, w)
    return y[:, 0] + y.sum(1)


def normal(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) / 4 for shape in shapes]


@pytest.mark.parametrize(
    ("function", "pattern", "is_cropped"),
    [
        (lambda x, w: layer(x, w)[:, 0], (2, 11, 24), True),
        (lambda x, w: layer(x, w)[:, -1], ("n", "t", 24), True),
        (lambda x, w: layer(x, w)[1, 3:9:2, 5:], (2, 11, 24), True),
        (lambda x, w: layer(x.cumsum(1), w)[:, 2], (2, 11, 24), True),
        (lambda x, w: layer(x, w).cumsum(1)[:, 2], (2, 11, 24), False),
        (two_ends, ("n", 11, 24), True),
        (padded, (2, 11, 24), True),
        (lambda x, w: (y := layer(x, w))[:, 0] - y[:, -1], (2, "t", 24), False),
        (and_its_sum, (2, 11, 24), False),
    ],
)
def test_values(function, pattern, is_cropped):
    x, w = normal((2, 11, 24), (24, 24))
    kernel = opkiln.build(function, [pattern, w.shape])
    assert ("cropped=True" in kernel.explain()) == is_cropped
    wanted = function(x.double(), w.double()).float()
    torch.testing.assert_close(kernel(x, w), wanted, rtol=1e-5, atol=1e-5)


def test_the_rest_is_never_stored():
    kernel = opkiln.build(lambda x, w: ((x @ w).relu() @ w)[-1], [(4096, 256), (256, 256)])
    assert kernel.workspace_bytes < 4096 * 256


def test_an_index_is_checked_where_nothing_reads_its_row():
    def first(indices, table):
        return (table[indices] @ table.T).tanh().sum(-1)[0]

    kernel = opkiln.build(first, [(8,), (16, 32)], ["int64", "float32"])
    with pytest.raises(opkiln.Error, match="99"):
        kernel(torch.tensor([0, 1, 2, 3, 4, 5, 6, 99]), *normal((16, 32)))
