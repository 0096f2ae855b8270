"""Trains a small language model whose attention has a sliding window and a soft cap.

    python examples/transformer.py [STEPS]

No library has a kernel for that on a CPU. It is written once, in plain PyTorch, and one copy of the
model passes it through `opkiln.op`. Both copies start alike and see the same batches: the bytes of
Python's own reference manual. It needs `opkiln[torch]`.
"""

import math
import statistics
import sys
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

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


def main(steps: int) -> None:
    corpus = torch.tensor(list("".join(topics.values()).encode()))
    torch.manual_seed(0)
    models = {"opkiln": Model(opkiln.op(local_attention)), "PyTorch": Model(local_attention)}
    models["PyTorch"].load_state_dict(models["opkiln"].state_dict())
    optimizers = {name: torch.optim.AdamW(m.parameters(), 3e-3) for name, m in models.items()}
    losses: dict[str, list[float]] = {name: [] for name in models}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(steps):
        text = corpus[torch.randint(len(corpus) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
        for name, model in models.items():
            start = time.perf_counter()
            loss = functional.cross_entropy(model(text[:, :-1]).mT, text[:, 1:])
            optimizers[name].zero_grad()
            loss.backward()
            optimizers[name].step()
            seconds[name].append(time.perf_counter() - start)
            losses[name].append(loss.item())
    for name in models:
        print(
            f"{name:8} loss {losses[name][0]:.3f} -> {losses[name][-1]:.3f}, "
            f"{1e3 * statistics.median(seconds[name]):.0f} ms a step, "
            f"{sum(seconds[name]):.1f} s in all"
        )
    gap = max(abs(a - b) for a, b in zip(*losses.values(), strict=True))
    print(f"the two losses never differ by more than {gap:.1e}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
