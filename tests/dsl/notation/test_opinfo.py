"""A seeded part of PyTorch's OpInfo samples. `opinfo.py` runs them all."""

import random

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.dsl.notation import opinfo

pytestmark = pytest.mark.filterwarnings("ignore")


def elements(sample):
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    return sum(leaf.numel() for leaf in leaves if torch.is_tensor(leaf))


def chosen(op, count):
    """Small samples only, as the evaluator is slow."""
    samples = [s for s in opinfo.samples_of(op) if elements(s) <= 600]
    return [opinfo.Case(op, s) for s in random.Random(0).sample(samples, min(count, len(samples)))]


def test_every_operator_agrees_when_evaluated():
    found = [
        (op.name, *outcome)
        for op in opinfo.operators().values()
        for outcome in opinfo.outcomes(chosen(op, 2), compiled=False)
    ]
    assert not [(name, case.text, why) for name, case, kind, why in found if kind == "wrong"]
    assert len({name for name, _, kind, _ in found if kind == "agrees"}) >= 280


def test_some_agree_when_compiled():
    operators = random.Random(0).sample(list(opinfo.operators().values()), 36)
    found = list(opinfo.outcomes([case for op in operators for case in chosen(op, 1)]))
    assert not [(case.op.name, case.text, why) for case, kind, why in found if kind == "wrong"]
    assert sum(kind == "agrees" for _, kind, _ in found) >= 30
