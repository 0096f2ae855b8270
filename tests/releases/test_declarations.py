"""Each format in which an exported graph has held a declaration still opens.

The files in `declarations/` are keys of `opkiln::call`, and are never edited.
"""

from pathlib import Path

import torch
from torch.testing import assert_close

import opkiln.pytorch  # noqa: F401


def test_format_1():
    """Rounding with a defvjp of slope 3, a captured array, a softmax and a lookup; any rows."""
    key = (Path(__file__).parent / "declarations" / "format1.txt").read_text().strip()
    x = torch.linspace(-3, 3, 20).reshape(4, 5).requires_grad_()
    at = torch.tensor([4, 0, 2, 2])
    scores = (3 * x + (x.round() - 3 * x).detach()) * torch.linspace(0.5, 1, 5)
    steps = [
        (y, torch.autograd.grad(y.sum(), x))
        for y in (torch.ops.opkiln.call([x, at], key)[0], scores.softmax(-1)[range(4), at])
    ]
    assert_close(*steps)


def test_format_2():
    """A reverse `ops.scan`, a `te.scan` that starts from its last carry, and a cumsum; any rows."""
    key = (Path(__file__).parent / "declarations" / "format2.txt").read_text().strip()
    assert '{"format":2,' in key
    x = torch.linspace(-3, 3, 30).reshape(6, 5).requires_grad_()
    decay = torch.linspace(0.5, 1, 5).requires_grad_()
    rows = [decay]
    for row in x.flip(0):
        rows.insert(0, (decay * rows[0] + row).tanh())
    for t in range(1, len(x)):
        rows[t] = rows[t] - rows[t - 1] / 2
    steps = [
        (y, torch.autograd.grad(y.sum(), (x, decay)))
        for y in (torch.ops.opkiln.call([x, decay], key)[0], torch.stack(rows[:-1]).cumsum(1))
    ]
    assert_close(*steps)
