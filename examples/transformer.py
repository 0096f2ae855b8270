"""Trains a small language model whose attention has a sliding window and a soft cap.

    python examples/transformer.py [STEPS]

No library has a kernel for that on a CPU. It is written once, in plain PyTorch, and one copy of the
model passes it through `opkiln.op`. It needs `opkiln[torch]`.
"""

import math
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn
from training import compare

import opkiln

BATCH, LENGTH, WIDTH, HEADS, LAYERS = 4, 512, 128, 4, 2
WINDOW, CAP = 64, 20.0


def local_attention(qkv: Tensor) -> Tensor:
    batch, length, _ = qkv.shape
    q, k, v = qkv.view(batch, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
    scores = CAP * torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / CAP)
    back = torch.arange(length)[:, None] - torch.arange(length)
    weights = scores.masked_fill((back < 0) | (back >= WINDOW), -math.inf).softmax(-1)
    return (weights @ v).transpose(1, 2).reshape(batch, length, -1)


class Block(nn.Module):
    def __init__(self, attend: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.attend = attend
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mix(self.attend(self.project(x)))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, attend: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.places = nn.Parameter(0.1 * torch.randn(LENGTH, WIDTH))
        self.blocks = nn.Sequential(*(Block(attend) for _ in range(LAYERS)))
        self.predict = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: Tensor) -> Tensor:
        return self.predict(self.blocks(self.embed(text) + self.places))


if __name__ == "__main__":
    torch.manual_seed(0)
    steps = int(sys.argv[1]) if sys.argv[1:] else 100
    compare(Model(opkiln.op(local_attention)), Model(local_attention), steps, BATCH, LENGTH)
