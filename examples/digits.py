"""Trains a small network whose pooling is written in te and has a learned exponent.

    python examples/digits.py

The same network in plain PyTorch trains beside it, from the same start and on the same batches.
It needs `opkiln[examples]`.
"""

import statistics
import time
from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch.nn import functional
from tvm import te

import opkiln

EPOCHS, BATCH, FLOOR = 15, 64, 1e-3


@opkiln.op
def power_pool(x: te.Tensor, p: te.Tensor) -> te.Tensor:
    """The p-norm mean of each 2x2 window: its average at p = 1, and its maximum as p grows."""
    batch, channels, height, width = x.shape
    r, s = te.reduce_axis((0, 2)), te.reduce_axis((0, 2))
    powered = te.compute(x.shape, lambda n, c, i, j: te.power(te.max(x[n, c, i, j], FLOOR), p[c]))
    total = te.compute(
        (batch, channels, height // 2, width // 2),
        lambda n, c, i, j: te.sum(powered[n, c, 2 * i + r, 2 * j + s], axis=[r, s]),
    )
    return te.compute(total.shape, lambda n, c, i, j: te.power(total[n, c, i, j] / 4, 1 / p[c]))


def torch_power_pool(x: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
    p = p[:, None, None]
    return functional.avg_pool2d(x.clamp(min=FLOOR) ** p, 2) ** (1 / p)


class Network(torch.nn.Module):
    def __init__(self, pool: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.pool = pool
        self.conv = torch.nn.Conv2d(1, 32, 3, padding=1)
        self.exponent = torch.nn.Parameter(torch.full((32,), 3.0))
        self.classify = torch.nn.Linear(32 * 4 * 4, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.classify(self.pool(self.conv(images), self.exponent).flatten(1))


def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    split = train_test_split(
        pixels.reshape(-1, 1, 8, 8).astype("float32") / 16, labels, random_state=0
    )
    images, held_images, digits, held_digits = map(torch.from_numpy, split)
    torch.manual_seed(0)
    networks = {"opkiln": Network(power_pool), "PyTorch": Network(torch_power_pool)}
    networks["PyTorch"].load_state_dict(networks["opkiln"].state_dict())
    optimizers = {name: torch.optim.Adam(net.parameters(), 0.01) for name, net in networks.items()}
    losses: dict[str, list[float]] = {name: [] for name in networks}
    seconds: dict[str, list[float]] = {name: [] for name in networks}
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH):
            for name, network in networks.items():
                start = time.perf_counter()
                loss = functional.cross_entropy(network(images[batch]), digits[batch])
                optimizers[name].zero_grad()
                loss.backward()
                optimizers[name].step()
                seconds[name].append(time.perf_counter() - start)
                losses[name].append(loss.item())
    for name, network in networks.items():
        accuracy = (network(held_images).argmax(1) == held_digits).float().mean()
        print(
            f"{name:8} held-out accuracy {accuracy:.1%}, last loss {losses[name][-1]:.4f}, "
            f"exponents {network.exponent.min():.2f} to {network.exponent.max():.2f}, "
            f"{1e3 * statistics.median(seconds[name]):.2f} ms a step"
        )
    gap = max(abs(a - b) for a, b in zip(*losses.values(), strict=True))
    print(f"the two losses never differ by more than {gap:.1e}")


if __name__ == "__main__":
    main()
