"""The sums of a gradient: factored and shared, unlike those that a user wrote."""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional
from tvm import te

import opkiln


def normalised(x, weight, bias, axes, groups=None):
    parts = x.reshape(x.shape[0], groups, -1, *x.shape[2:]) if groups else x
    centred = parts - parts.mean(axes, keepdim=True)
    y = centred / ((centred * centred).mean(axes, keepdim=True) + 1e-5).sqrt()
    return y.reshape(x.shape) * weight[:, None, None] + bias[:, None, None]


def batch_norm(x, weight, bias):
    return normalised(x, weight, bias, (0, 2, 3))


def instance_norm(x, weight, bias):
    return normalised(x, weight, bias, (2, 3))


def group_norm(x, weight, bias):
    return normalised(x, weight, bias, (2, 3, 4), groups=4)


def shapes_for(batch):
    return [(batch, 12, 12, 12), (12,), (12,), (batch, 12, 12, 12)]


def gradient_of(fn, batch, **options):
    return opkiln.build(opkiln.grad(fn, (0, 1, 2)), shapes_for(batch), **options)


def arrays_for(batch):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, "float32") + 1 for shape in shapes_for(batch)]


def assert_right(kernel, fn, batch):
    *inputs, head = (torch.tensor(a, dtype=torch.float64) for a in arrays_for(batch))
    wanted = torch.autograd.grad(fn(*(t.requires_grad_() for t in inputs)), inputs, head)
    for result, value in zip(kernel(*arrays_for(batch)), wanted, strict=True):
        np.testing.assert_allclose(result, value, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fn", [batch_norm, instance_norm, group_norm])
def test_a_normalisation_has_the_right_gradient_with_shared_sums(fn):
    kernel = gradient_of(fn, 3)
    assert json.loads(kernel.config.to_json())["choices"]["0.gradient_sums.0"]["factored"]
    assert_right(kernel, fn, 3)


def test_an_empty_sum_is_zero_though_its_factor_is_nan():
    kernel = gradient_of(batch_norm, "n")
    assert "gradient_sums" in kernel.config.to_json()
    assert_right(kernel, batch_norm, 2)
    _, weight, bias = kernel(*arrays_for(0))
    assert weight.tolist() == bias.tolist() == [0] * 12


def test_a_sum_that_a_user_wrote_keeps_its_factors():
    def scaled(x, scale):
        k = te.reduce_axis((0, 64))
        return te.compute((2,), lambda i: te.sum(x[i, k] * scale[i], k))

    x, scale = np.full((2, 64), 2.0**126, "float32"), np.full(2, 2.0**-126, "float32")
    assert opkiln.build(scaled, [x.shape, scale.shape])(x, scale).tolist() == [64, 64]


def test_a_lone_sum_keeps_its_range():
    tiny, scale = np.full((2, 64), 2.0**-80, "float32"), np.full((2, 1), 2.0**-80, "float32")
    kernel = opkiln.build(opkiln.grad(lambda x, s: x / s, 1), [(2, 64), (2, 1), (2, 64)])
    assert kernel(tiny, scale, tiny).tolist() == [[-64], [-64]]


def test_a_short_sum_over_the_batch_leaves_the_rest_in_parallel():
    def norm(x, weight, bias):
        return functional.group_norm(x, 32, weight, bias)

    shape = (4, 96, 32, 32)
    kernel = opkiln.build(opkiln.grad(norm, (0, 1, 2)), [shape, (96,), (96,), shape])
    assert "in parallel" in kernel.explain().partition("group 1")[0]
