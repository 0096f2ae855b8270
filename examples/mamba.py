"""Trains a small language model of Mamba-style blocks, whose selective scan is a few lines.

    python examples/mamba.py [STEPS]

One copy of the model takes the step through `ops.scan`, and the other through a Python loop. It
needs `opkiln[torch]`.
"""

import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from training import compare

import opkiln
from opkiln import ops

BATCH, LENGTH, WIDTH, CHANNELS, STATES, LAYERS = 4, 256, 64, 128, 16, 2


def step(h: Tensor, a: Tensor, x: Tensor, delta: Tensor, b: Tensor, c: Tensor) -> tuple:
    h = (delta[..., None] * a).exp() * h + (delta * x)[..., None] * b[:, None]
    return h, (h * c[:, None]).sum(-1)


@opkiln.op
def selective_scan(a: Tensor, x: Tensor, delta: Tensor, b: Tensor, c: Tensor) -> Tensor:
    start = x.new_zeros(x.shape[0], *a.shape)
    return ops.scan(lambda h, now: step(h, a, *now), start, (x, delta, b, c), axis=1)[1]


def python_loop(a: Tensor, *series: Tensor) -> Tensor:
    h, ys = a.new_zeros(()), []
    for now in zip(*(each.unbind(1) for each in series), strict=True):
        h, y = step(h, a, *now)
        ys.append(y)
    return torch.stack(ys, 1)


class Block(nn.Module):
    def __init__(self, scan: Callable[..., Tensor]) -> None:
        super().__init__()
        self.scan = scan
        self.expand = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 2 * CHANNELS))
        self.convolve = nn.Conv1d(CHANNELS, CHANNELS, 4, padding=3, groups=CHANNELS)
        self.select = nn.Linear(CHANNELS, CHANNELS + 2 * STATES)
        self.log_rates = nn.Parameter(torch.arange(1.0, STATES + 1).log().repeat(CHANNELS, 1))
        self.contract = nn.Linear(CHANNELS, WIDTH)

    def forward(self, stream: Tensor) -> Tensor:
        x, gate = self.expand(stream).chunk(2, -1)
        x = functional.silu(self.convolve(x.mT)[..., :-3].mT)
        delta, b, c = self.select(x).split([CHANNELS, STATES, STATES], -1)
        y = self.scan(-self.log_rates.exp(), x, functional.softplus(delta - 4), b, c)
        return stream + self.contract((y + x) * functional.silu(gate))


def model(scan: Callable[..., Tensor]) -> nn.Module:
    blocks = (Block(scan) for _ in range(LAYERS))
    return nn.Sequential(
        nn.Embedding(256, WIDTH), *blocks, nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256)
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    steps = int(sys.argv[1]) if sys.argv[1:] else 100
    compare(model(selective_scan), model(python_loop), steps, BATCH, LENGTH)
