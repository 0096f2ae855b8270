"""A normalisation passes over a few rows at a time."""

import json

import pytest
import torch
from torch.nn import functional

import opkiln

ZEN_5 = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "znver5", "num-cores": 2}


def normalised(x, weight, bias):
    return functional.layer_norm(x, x.shape[-1:], weight, bias)


STEP = opkiln.value_and_grad(normalised, (0, 1, 2))


def shapes(rows, width):
    return [(rows, width), (width,), (width,), (rows, width)]


@pytest.mark.parametrize(
    ("pattern", "sizes"),
    [((2100, 768), [(2100, 768)]), (("n", 200), [(1, 200), (17, 200), (4099, 200)])],
)
def test_values(pattern, sizes):
    kernel = opkiln.build(STEP, shapes(*pattern))
    assert "by_rows=True" in kernel.explain()
    for size in sizes:
        *inputs, head = (torch.randn(shape) for shape in shapes(*size))
        wide = [x.double().requires_grad_() for x in inputs]
        y = normalised(*wide)
        wanted = y, *torch.autograd.grad(y, wide, head.double())
        for result, value in zip(kernel(*inputs, head), wanted, strict=True):
            error = 2e-6 * value.abs().max().item()
            torch.testing.assert_close(result.double(), value, rtol=0, atol=error)


def test_a_config_with_no_word_of_it_keeps_its_tiles():
    kernel = opkiln.build(STEP, shapes(4096, 768), target=ZEN_5)
    assert "write d_tensors0 for i1 < 768" in kernel.explain()
    config = json.loads(kernel.config.to_json())
    for fields in config["choices"].values():
        fields.pop("by_rows", None)
    earlier = opkiln.build(STEP, shapes(4096, 768), target=ZEN_5, config=json.dumps(config))
    assert "write d_tensors0 for i0 < 4" in earlier.explain()
