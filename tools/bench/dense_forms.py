"""The dense suite in plain PyTorch."""

from torch import Tensor, cat
from torch.nn import functional

from opkiln.tools.bench.dense_declarations import permuted, product

__all__ = ["column_norm", "joined", "permuted", "product", "upsampled_conv"]


def joined(a: Tensor, b: Tensor) -> Tensor:
    return cat([a, b], -1)


def column_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.batch_norm(x, None, None, weight, bias, training=True)


def upsampled_conv(x: Tensor, w: Tensor) -> Tensor:
    return functional.conv2d(functional.interpolate(x, scale_factor=2), w, padding=1)
