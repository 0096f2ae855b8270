import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opkiln
from opkiln import Policy, Strategy, ops
from opkiln.targets import memory


def arrays_of(shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def allocated_by(kernel, arrays, monkeypatch):
    """The bytes that a gradient's first call asks for, less the room to align them."""
    out, sizes, empty = np.empty_like(arrays[0]), [], memory.empty
    with monkeypatch.context() as patch:
        patch.setattr(memory, "empty", lambda s, d: sizes.append(s[0] - 64) or empty(s, d))
        kernel(*arrays, out=out)
    return sum(sizes)


def test_a_limit_of_zero_recomputes_a_max_pools_gradient(monkeypatch):
    fn, shapes = opkiln.grad(ops.max_pool2d), [(2, 4, 17, 17), (2, 4, 8, 8)]
    options, arrays = {"attrs": {"kernel": 3, "stride": 2}}, arrays_of(shapes)
    usual = opkiln.build(fn, shapes, **options)
    assert allocated_by(usual, arrays, monkeypatch) == usual.workspace_bytes > 0
    exact = Policy(workspace_limit=usual.workspace_bytes)
    assert opkiln.build(fn, shapes, **options, policy=exact).config == usual.config

    options["policy"] = Policy(workspace_limit=0)
    frugal = opkiln.build(fn, shapes, **options)
    assert allocated_by(frugal, arrays, monkeypatch) == frugal.workspace_bytes == 0
    assert_allclose(frugal(*arrays), usual(*arrays), atol=1e-6)
    replayed = opkiln.build(fn, shapes, **options, config=frugal.config)
    assert replayed.source("asm") == frugal.source("asm")


def test_a_limit_that_no_plan_keeps_names_the_least_that_would_do():
    def thrice(x, w):
        return ops.matmul(ops.matmul(ops.matmul(x, w), w), w)

    shapes = [(512, 512)] * 2
    with pytest.raises(opkiln.Error, match="the least that would do") as refusal:
        opkiln.build(thrice, shapes, policy=Policy(workspace_limit=0))
    least = int(re.search(r"do is (\d+) bytes", str(refusal.value))[1])
    kernel = opkiln.build(thrice, shapes, policy=Policy(workspace_limit=least))
    assert kernel.workspace_bytes == least


def test_winograd_can_be_forbidden():
    shapes, attrs = [(1, 64, 28, 28), (64, 64, 3, 3)], {"padding": 1}
    options = {"attrs": attrs, "constants": {1: arrays_of(shapes)[1]}}
    assert "Winograd F(" in opkiln.build(ops.conv2d, shapes, **options).explain()
    direct = opkiln.build(ops.conv2d, shapes, **options, policy=Policy(winograd=False))
    assert "Winograd F(" not in direct.explain()


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (ops.conv2d, [(1, 64, 22, 22), (64, 64, 3, 3)]),
        (opkiln.grad(ops.conv2d, (0, 1)), [(4, 8, 18, 18), (16, 8, 3, 3), (4, 16, 16, 16)]),
        (ops.matmul, [(8, 6000), (6000, 16)]),
    ],
)
def test_a_reproducible_kernel_gives_the_same_bits_on_any_threads(fn, shapes):
    arrays, policy = arrays_of(shapes), Policy(Strategy.PROFILE | Strategy.REPRODUCIBLE)
    results = []
    for threads in (1, 7):
        target = {"kind": "llvm", "num-cores": threads}
        kernel = opkiln.build(fn, shapes, target=target, policy=policy)
        assert kernel.reproducible
        assert kernel.trials == []
        for _ in range(3):
            results.append(np.concatenate([part.ravel() for part in kernel(*arrays)]))
    for result in results:
        assert_array_equal(result, results[0])
