"""Operators at random sizes, large enough for tiles, blocks and tasks, against PyTorch.

`OPKILN_TEST_GEOMETRIES=500 pytest tests/schedules/test_random_geometries.py` runs many more.
"""

import os
import random

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional

import opkiln
from opkiln import ops
from opkiln.dsl.te.reader import read_graph
from opkiln.dsl.te.trace import trace
from opkiln.schedules.cpu.plan import schedule
from opkiln.schedules.interface import choices
from opkiln.targets.cpu.processor import this_processor


def channels_last(fn):
    return lambda *tensors: fn(*(t.movedim(-1, 1) for t in tensors)).movedim(1, -1)


def convolution(pick):
    rank, groups = pick([2, 2, 2, 1, 3]), pick([1, 1, 1, 2, 3])
    kernel = pick([[3] * rank, [3] * rank, [1] * rank, [pick([1, 2, 3, 5]) for _ in range(rank)]])
    options = {
        "stride": pick([1, 1, 1, 2, 3]),
        "dilation": pick([1, 1, 1, 2]),
        "padding": pick([0, 1, 1, 2]),
        "groups": groups,
    }
    plane = [pick([9, 10, 13, 16, 29][: 6 - rank]) * (5 if rank == 1 else 1) for _ in range(rank)]
    depth, count = (pick([1, 3, 8, 17, 32, 70][: 7 - rank]) for _ in range(2))
    shapes = [(pick([1, 2, 5]), depth * groups, *plane), (count * groups, depth, *kernel)]
    ours, theirs = (getattr(module, f"conv{rank}d") for module in (ops, functional))
    if pick([True, False]):
        return lambda x, w: ours(x, w, **options), lambda x, w: theirs(x, w, **options), shapes
    peer = channels_last(lambda x, w: theirs(x, w, **options))
    return (
        lambda x, w: ours(x, w, layout="NHWC", **options),
        peer,
        [(s[0], *s[2:], s[1]) for s in shapes],
    )


def transposed_convolution(pick):
    rank, depth, stride = pick([1, 2, 2]), pick([2, 8, 17, 64]), pick([1, 2, 2, 3, 4])
    groups, count = pick([(1, 1), (1, 3), (1, 20), (depth, 1)])
    options = {"stride": stride, "padding": pick([0, 1]), "output_padding": pick(range(stride))}
    plane = [pick([5, 16, 29, 78]) for _ in range(rank)]
    shapes = [(pick([1, 3]), depth, *plane), (depth, count, *[pick([2, 4, 5])] * rank)]

    def function(x, w):
        return getattr(functional, f"conv_transpose{rank}d")(x, w, groups=groups, **options)

    return function, function, shapes


def pool(pick):
    name, size = pick(["max_pool2d", "avg_pool2d"]), pick([2, 3, 3, 5, 8])
    options = (size, pick([1, 2, 3]), pick([0, size // 2]))
    shape = (pick([1, 3]), pick([1, 3, 20, 70]), pick([9, 30, 57]), pick([8, 31, 130]))
    ours, theirs = getattr(ops, name), getattr(functional, name)
    if pick([True, False]):
        return lambda x: ours(x, *options), lambda x: theirs(x, *options), [shape]
    return (
        lambda x: ours(x, *options, layout="NHWC"),
        channels_last(lambda x: theirs(x, *options)),
        [(shape[0], *shape[2:], shape[1])],
    )


def product(pick):
    m, k, n = (pick([2, 7, 33, 100, 257, 700]) for _ in range(3))
    return ops.matmul, torch.matmul, [(*pick([(), (), (3,)]), m, k), (k, n)]


def normalisation(pick):
    shape, axis = (pick([1, 5, 64]), pick([3, 37, 200]), pick([5, 64, 131])), pick([0, 1, 2])
    return pick(
        [
            (lambda x: ops.softmax(x, axis), lambda x: x.softmax(axis), [shape]),
            (lambda x: ops.mean(x, (0, axis or 2)), lambda x: x.mean((0, axis or 2)), [shape]),
            (lambda x: ops.max(x, axis), lambda x: x.amax(axis), [shape]),
            (
                ops.layer_norm,
                lambda x, g, b: functional.layer_norm(x, g.shape, g, b),
                [shape, *[shape[axis or 2 :]] * 2],
            ),
        ]
    )


KINDS = [*[convolution] * 3, transposed_convolution, pool, product, normalisation]


def random_config(fn, shapes, generator):
    """Some settings changed at random, one after another, as a tuner changes them."""
    graph, machine, settings = read_graph(trace(fn, shapes)), this_processor().machine, {}
    for _ in range(2):
        program = schedule(graph, machine, config=choices.dump(settings), strict=False)
        for key, fields in program.space.items():
            field = generator.choice(list(fields))
            settings.setdefault(key, {})[field] = generator.choice(fields[field])
    return schedule(graph, machine, config=choices.dump(settings), strict=False).config


@pytest.mark.parametrize("seed", range(int(os.environ.get("OPKILN_TEST_GEOMETRIES", "10"))))
def test_values_and_gradients(seed):
    generator = random.Random(seed)
    pick = generator.choice
    fn, peer, shapes = pick(KINDS)(pick)
    rng = np.random.default_rng(seed)
    arrays = [rng.standard_normal(shape).astype("float32") for shape in shapes]
    tensors = [torch.tensor(array).double().requires_grad_() for array in arrays]
    output = peer(*tensors)
    arrays.append(rng.standard_normal(output.shape).astype("float32"))
    expected = [
        output.detach(),
        *torch.autograd.grad(output, tensors, torch.tensor(arrays[-1]).double()),
    ]

    step = opkiln.value_and_grad(fn, tuple(range(len(shapes))))
    declared = [list(array.shape) for array in arrays]
    if pick([False, False, True]):
        for position in (0, -1):
            declared[position] = [
                pick([n, f"size{position}_{axis}".replace("-", "")])
                for axis, n in enumerate(declared[position])
            ]
    config = random_config(step, declared, generator) if pick([True, False]) else None
    kernel = opkiln.build(step, declared, config=config)
    for actual, wanted in zip(kernel(*arrays), expected, strict=True):
        assert_allclose(actual, wanted, rtol=0, atol=2e-5 * float(wanted.abs().max()) + 1e-6)
