"""Trains two copies of a language model side by side, for `transformer.py` and `mamba.py`.

Both start alike and see the same batches: the bytes of Python's own reference manual.
"""

import statistics
import time
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional


def compare(ours: nn.Module, plain: nn.Module, steps: int, batch: int, length: int) -> None:
    corpus = torch.tensor(list("".join(topics.values()).encode()))
    models = {"opkiln": ours, "PyTorch": plain}
    plain.load_state_dict(ours.state_dict())
    optimizers = {name: torch.optim.AdamW(m.parameters(), 3e-3) for name, m in models.items()}
    losses: dict[str, list[float]] = {name: [] for name in models}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(steps):
        text = corpus[torch.randint(len(corpus) - length, (batch, 1)) + torch.arange(length + 1)]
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
