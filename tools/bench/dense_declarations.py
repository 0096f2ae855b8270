"""The dense suite's operators, written as a user would write them."""

from collections.abc import Sequence

from tvm import te
from tvm.te import Tensor

from opkiln import ops


def product(a: Tensor, b: Tensor, way: str = "nn") -> Tensor:
    """Return `a @ b`. A "t" in `way` transposes the operand in that place."""
    return (a.T if way[0] == "t" else a) @ (b.T if way[1] == "t" else b)


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    return x.permute(order)


def joined(a: Tensor, b: Tensor) -> Tensor:
    return ops.concat([a, b], -1)


def column_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return (x - x.mean(0)) * (x.var(0, correction=0) + 1e-5).rsqrt() * weight + bias


def upsampled_conv(x: Tensor, w: Tensor) -> Tensor:
    shape = (*x.shape[:2], 2 * x.shape[2], 2 * x.shape[3])
    return ops.conv2d(te.compute(shape, lambda n, c, i, j: x[n, c, i // 2, j // 2]), w, padding=1)
