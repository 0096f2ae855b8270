"""Stages share a loop where one takes several steps for each of another's, and nowhere else."""

import random
import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from tvm import te

import opkiln
from opkiln.schedules.interface.choices import dump, parse
from opkiln.tools.bench.declarations import group_norm
from opkiln.tools.runtime.kernel import program_of

NORM = [(3, 40, 17, 19), (40,), (40,)]


def norm_step(batch=3, **options):
    step, image = opkiln.value_and_grad(group_norm, (0, 1, 2)), (batch, *NORM[0][1:])
    return opkiln.build(step, [image, *NORM[1:], image], attrs={"groups": 8}, **options)


@pytest.mark.parametrize("batch", [3, "n"])
def test_a_group_norm_trains_in_one_pass(batch):
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in NORM]
    y = torch.nn.functional.group_norm(tensors[0], 8, *tensors[1:])
    head, kernel = torch.randn_like(y), norm_step(batch)
    results = kernel(*(t.detach().float().numpy() for t in (*tensors, head)))
    for actual, wanted in zip(results, [y, *torch.autograd.grad(y, tensors, head)], strict=True):
        assert_allclose(actual, wanted.detach(), rtol=0, atol=2e-4)
    # What follows the first step only adds up each channel's sums over the batch.
    interface = program_of(kernel).interface
    later = [interface.buffers[i] for step in interface.steps[1:] for i in step.buffers]
    assert all(len(buffer.shape) <= 2 for buffer in later)


def test_stages_with_the_same_loops_share_a_nest_unless_one_needs_the_other():
    def moments(x):
        mean, squares = x.mean(1), (x * x).sum(1)
        return mean, squares, (x - mean[:, None]).abs().sum(1)

    x = torch.randn(300, 1000)
    kernel = opkiln.build(moments, [x.shape])
    nests = [line for line in kernel.explain().splitlines() if line.lstrip().startswith("write")]
    assert [re.split(" for |, reducing", line)[0].count(",") for line in nests] == [1, 0]
    for actual, wanted in zip(kernel(x.numpy()), moments(x.double()), strict=True):
        assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6)


def test_a_config_with_no_word_of_scales_is_for_a_plan_with_none():
    kernel = norm_step(config=dump({"0.tiles.0": {}}))
    assert parse(kernel.config.to_json())["0.scales.0"] == {"shared": False}
    assert "group 3" in kernel.explain()


def regrouping(rng, before, after):
    """Return the rows of `before` that row `i` of `after` sums, as a function and their count."""
    ways = [(lambda i, k: i % before, 1), (lambda i, k: before - 1 - i % before, 1)]
    if before >= after:
        n = before // after
        ways += [(lambda i, k: i, 1), (lambda i, k: k * after + i, n), (lambda i, k: i * n, 1)]
        ways += [(lambda i, k: (i * n + k + 1) % before, n), *[(lambda i, k: i * n + k, n)] * 8]
    else:
        n = -(-after // before)
        ways += [(lambda i, k: (i + 1) // n % before, 1), *[(lambda i, k: i // n, 1)] * 6]
    return rng.choice(ways)


@pytest.mark.parametrize("seed", range(24))
def test_stages_that_split_and_join_rows_at_random(seed):
    rng = random.Random(seed)
    counts = [48, *(rng.choice([8, 12, 16, 24, 48]) for _ in range(4))]
    sources = [[number, rng.randrange(number + 1)] for number in range(4)]
    ways = [
        [regrouping(rng, counts[s], counts[n + 1]) for s in own] for n, own in enumerate(sources)
    ]

    def stages(x, summed, cos):
        made = [x]
        for own, (a, b), count in zip(sources, ways, counts[1:], strict=True):
            made.append(cos(summed(made[own[0]], count, *a) + summed(made[own[1]], count, *b)))
        return made[-1], made[2]

    def in_te(x, count, row, terms):
        k = te.reduce_axis((0, terms))
        return te.compute((2, count, 700), lambda n, i, j: te.sum(x[n, row(i, k), j], k))

    def in_numpy(x, count, row, terms):
        return sum(x[:, [row(i, k) for i in range(count)]] for k in range(terms))

    x = np.random.default_rng(seed).standard_normal((2, 48, 700)).astype("float32")
    kernel = opkiln.build(lambda x: stages(x, in_te, te.cos), [x.shape])
    for actual, wanted in zip(
        kernel(x), stages(x.astype("float64"), in_numpy, np.cos), strict=True
    ):
        assert_allclose(actual, wanted, rtol=0, atol=1e-4)
