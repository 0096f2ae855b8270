"""Large tensors that a declaration makes in plain PyTorch."""

import numpy as np
import pytest
import torch
from torch.utils import dlpack

from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.evaluator import evaluate
from opkiln.dsl.notation import deferring
from opkiln.dsl.te.trace import trace


def distances(n=6):
    return torch.arange(n)[:, None] - torch.arange(n)


def test_a_mask_over_half_a_million_tokens_is_never_computed():
    n = 1 << 19

    def biased(scores):
        back, slopes = distances(n), 2.0 ** -torch.arange(1, 5)
        bias = (slopes[:, None, None] * back.abs().float()).unsqueeze(0).to(scores.dtype)
        hidden = ~torch.ones(n, n, dtype=torch.bool).tril() | (back.T[None, None] < -8)
        return torch.where(hidden, -torch.inf, scores - bias)

    declared = trace(biased, [(1, 4, n, n)])
    assert not declared.constants and list(declared.outputs[0].shape) == [1, 4, n, n]


def with_its_source_changed():
    steps = torch.arange(6)
    table = steps[:, None] * steps
    steps += 1
    return table


def changed_after_a_use():
    table = distances()
    doubled, row = table * 2, table[2]
    table.clamp_(min=0)
    return doubled + 10 * row + 100 * table


def changed_through_a_view():
    table = distances()
    other, same = table.T, table.long()
    table[1:][0] = 7
    return other + 1 + same.to(torch.int64, copy=True)


def changed_by_numpy():
    table, offsets = distances(), np.arange(6)
    table.numpy()[0] = 9
    moved = table + 1 + torch.from_numpy(offsets)
    offsets[:] = 0
    return moved


def in_a_long_loop():
    table = distances().float()
    for _ in range(500):
        table = table.abs() * 0.5 + table * 0.25 + 1
    return table


def by_a_script():
    script = torch.jit.CompilationUnit("def flipped(t):\n    return t.add_(1).flip(0)\n").flipped
    table = distances()
    return script(table).tolist() + (table * 2).tolist()


def as_the_data_of_another():
    other = torch.empty(6, 6)
    other.data = torch.ones(6, 6).tril()
    return other


def viewed_before_its_layout_changes():
    table = distances()
    row = table[None][0, 2]
    table.t_()
    return table + 10 * row


def read_in_inference_mode():
    table = distances().float()
    with torch.inference_mode():
        largest = float(table.max())
    return table.div_(largest)


def under_another_default_dtype():
    torch.set_default_dtype(torch.float64)
    thirds = distances() / 3
    torch.set_default_dtype(torch.float32)
    return torch.full((6, 6), float(thirds[1, 0]) * 3e9 - 1e9 + 1)


def through_its_pointer():
    return dlpack.from_dlpack(dlpack.to_dlpack(distances())).flip(0)


MADE = {
    "a number": lambda: torch.full((6, 6), float((distances() ** 2).sum())),
    "no recipe": lambda: torch.linalg.inv(distances().abs() + torch.eye(6)),
    "promoted": lambda: (distances() / 4 + torch.tensor(1.0, dtype=torch.float64)).half(),
    "picked": lambda: distances()[[5, 4, 3, 2, 1, 0]],
    "squeezed": lambda: distances()[:, :, None].expand(6, 6, 2).add(1)[..., 1:].squeeze(2),
    "positions": lambda: torch.stack(torch.where(distances() >= -9)).sum(0).view(6, 6),
    "a script": lambda: torch.tensor(by_a_script()).view(2, 6, 6).sum(0),
    **{f.__name__: f for f in (with_its_source_changed, changed_after_a_use, in_a_long_loop)},
    **{f.__name__: f for f in (changed_through_a_view, changed_by_numpy, through_its_pointer)},
    **{f.__name__: f for f in (as_the_data_of_another, viewed_before_its_layout_changes)},
    **{f.__name__: f for f in (read_in_inference_mode, under_another_default_dtype)},
}


@pytest.fixture
def _all_is_large(monkeypatch):
    monkeypatch.setattr(deferring, "LARGE", 36)


@pytest.mark.usefixtures("_all_is_large")
@pytest.mark.parametrize("name", MADE)
def test_a_deferred_tensor_has_the_values_of_plain_pytorch(name):
    expected, kept = MADE[name](), []

    def declare(x):
        kept.append(MADE[name]())
        return x + MADE[name]().float()

    declared = trace(declare, [(6, 6)])
    (actual,) = evaluate(declared.inputs, declared.outputs, [np.zeros((6, 6), "float32")])
    np.testing.assert_allclose(actual, expected.float(), rtol=1e-6)
    assert kept[-1].dtype == expected.dtype and torch.equal(kept[-1], expected)


@pytest.mark.usefixtures("_all_is_large")
def test_a_tensor_that_outlives_the_declaration_is_a_plain_one():
    kept = []

    def declare(x):
        kept.append(distances().float()[1:])
        assert type(kept[0]) is deferring.Deferred
        return x + kept[0]

    trace(declare, [(5, 6)])
    assert type(kept[0]) is torch.Tensor and kept[0].tolist() == distances()[1:].tolist()


def test_a_value_that_overflows_is_refused():
    with pytest.raises(ArgumentError, match="overflow"):
        trace(lambda x: x + torch.full((1024, 1024), 300, dtype=torch.uint8)[0], [(1024,)])
