"""The dense suite in plain PyTorch."""

from collections.abc import Sequence

from torch import Tensor, cat
from torch.nn import functional


def product(a: Tensor, b: Tensor, way: str = "nn") -> Tensor:
    return (a.T if way[0] == "t" else a) @ (b.T if way[1] == "t" else b)


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    return x.permute(order)


def joined(a: Tensor, b: Tensor) -> Tensor:
    return cat([a, b], -1)


def column_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.batch_norm(x, None, None, weight, bias, training=True)


def upsampled_conv(x: Tensor, w: Tensor) -> Tensor:
    return functional.conv2d(functional.interpolate(x, scale_factor=2), w, padding=1)
