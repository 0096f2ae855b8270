"""The top few and sorts, against PyTorch's stable sort."""

import math

import numpy as np
import pytest
import torch

import opkiln


def with_ties(dtype):
    """Return rows with many equal values, and the extremes of `dtype`."""
    x = torch.randint(0, 9, (3, 37), generator=torch.Generator().manual_seed(0)).to(dtype)
    if dtype.is_floating_point:
        special = [math.nan, -math.inf, -0.0, 0.0, math.inf, -math.nan, -2.5, -0.0]
        x[0, 3:11] = torch.tensor(special)
    elif dtype is not torch.bool:
        x[0, 3:7] = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max] * 2, dtype=dtype)
    return x


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
)
def test_equal_elements_keep_their_order_and_nan_is_largest(dtype):
    def both_ways(x):
        return *x.sort(stable=True), *x.sort(descending=True, stable=True)

    x = with_ties(dtype)
    torch.testing.assert_close(
        opkiln.op(both_ways)(x), both_ways(x), rtol=0, atol=0, equal_nan=True
    )


def test_a_router_trains_at_any_size():
    def route(scores):
        weights, experts = scores.softmax(0).topk(3, dim=0)
        return weights / weights.sum(0), experts

    op = opkiln.op(route, dynamic={0: ("experts", "tokens")})
    for shape in [(40, 5), (3, 11)]:
        scores = torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
        got, wanted, head = op(scores), route(scores), torch.randn(3, shape[1])
        torch.testing.assert_close(got, wanted)
        torch.testing.assert_close(
            *(torch.autograd.grad(y[0], scores, head) for y in (got, wanted))
        )


def test_a_kernel_refuses_too_few_elements_and_too_many():
    kernel = opkiln.build(lambda x: (x.topk(3).values, x.argsort()), [("n",)])
    assert kernel(np.float32([2, 5, 1, 4]))[0].tolist() == [5, 4, 2]
    with pytest.raises(opkiln.Error, match="k is 3"):
        kernel(np.ones(2, np.float32))
    with pytest.raises(opkiln.Error, match="the limit is 4096"):
        kernel(np.ones(4097, np.float32))


def test_check_follows_an_order_through_the_bits_of_its_keys():
    report = opkiln.check(lambda x: x.topk(3, 0, largest=False), [(9, 5)])
    assert report.ok and "unchecked" not in str(report)
