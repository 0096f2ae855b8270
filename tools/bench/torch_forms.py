"""Each operator of the benchmark as a PyTorch user would write it, in opkiln's layouts."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from opkiln.tools.bench import attention_forms, dense_forms, precision_forms, scan_forms

if TYPE_CHECKING:  # a bundle imports this module where there is only NumPy and PyTorch
    from opkiln.tools.bench.rows import Row


def form_of(row: "Row", *, for_reference: bool = False) -> Callable[..., Any]:
    """Return the row's operator as a function of its inputs."""
    forms = vars(dense_forms) | vars(precision_forms) | globals()
    forms = vars(attention_forms) | vars(scan_forms) if row.in_pytorch else forms
    form = (for_reference and forms.get(f"{row.op}_reference")) or forms[row.op]
    return functools.partial(form, **row.attrs)


def step(forward: Callable[..., Any], tensors: Sequence[Tensor], count: int) -> Callable[[], Any]:
    """Return a call of `forward` on `count` tensors, and of its backward pass if heads follow."""
    inputs, heads = [tensor.detach() for tensor in tensors[:count]], tensors[count:]
    wrt = [t.requires_grad_() for t in inputs if heads and t.is_floating_point()]

    def call() -> Sequence[Tensor]:
        result = forward(*inputs)
        outputs = result if isinstance(result, tuple) else (result,)
        gradients = torch.autograd.grad(outputs, wrt, heads) if wrt else ()
        return [tensor.detach().contiguous() for tensor in (*outputs, *gradients)]

    return call


def _in_layout(layout: str, x: Tensor, nchw: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `nchw` to a view of `x`. PyTorch keeps channels-last data so, and nothing moves."""
    if layout == "NC1HWC0":
        return _in_layout("NHWC", x.flatten(0, 1), nchw).unflatten(0, x.shape[:2])
    return nchw(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) if layout == "NHWC" else nchw(x)


def max_pool2d(x: Tensor, kernel: int, stride: int, padding: int, layout: str = "NCHW") -> Tensor:
    return _in_layout(layout, x, lambda v: functional.max_pool2d(v, kernel, stride, padding))


def max_pool2d_with_index(x: Tensor, kernel: int, stride: int, padding: int) -> Any:
    return functional.max_pool2d(x, kernel, stride, padding, return_indices=True)


def avg_pool2d(x: Tensor, kernel: int, layout: str = "NCHW", **options: Any) -> Tensor:
    return _in_layout(layout, x, lambda v: functional.avg_pool2d(v, kernel, **options))


def adaptive_avg_pool2d(x: Tensor, output_size: int) -> Tensor:
    return functional.adaptive_avg_pool2d(x, output_size)


def mean(x: Tensor, axis: list[int], keepdims: bool = False) -> Tensor:
    return x.mean(axis, keepdims)


def conv2d(x: Tensor, w: Tensor, layout: str = "NCHW", **options: Any) -> Tensor:
    weights = w.permute(0, 3, 1, 2) if layout == "NHWC" else w
    return _in_layout(layout, x, lambda v: functional.conv2d(v, weights, **options))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def softmax(x: Tensor, axis: int) -> Tensor:
    return x.softmax(axis)


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return functional.layer_norm(x, gamma.shape, gamma, beta)


def conv_relu_pool(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return functional.max_pool2d(functional.conv2d(x, w, bias, padding=1).relu(), 2)


def gem_pool(x: Tensor, p: float = 3.0) -> Tensor:
    return x.clamp(min=1e-6).pow(p).mean((2, 3)).pow(1 / p)


def blur_pool(x: Tensor) -> Tensor:
    taps = x.new_tensor([0.25, 0.5, 0.25])
    weights = taps.outer(taps).expand(x.shape[1], 1, 3, 3)
    peaks = functional.max_pool2d(x, 2, 1)
    return functional.conv2d(peaks, weights, stride=2, padding=1, groups=x.shape[1])


def plain_conv(image: Tensor, filters: Tensor) -> Tensor:
    return grouped_conv(image, filters, 1)


def causal_conv(x: Tensor, w: Tensor, dilation: int) -> Tensor:
    padded = functional.pad(x, (int(w.shape[2] - 1) * dilation, 0))
    return functional.conv1d(padded, w, dilation=dilation)


def volume_conv(x: Tensor, w: Tensor) -> Tensor:
    return functional.conv3d(x, w, padding=1)


def grouped_conv(x: Tensor, w: Tensor, groups: int) -> Tensor:
    return functional.conv2d(x, w, padding=int(w.shape[2]) // 2, groups=groups)


def transposed_conv(x: Tensor, w: Tensor) -> Tensor:
    return functional.conv_transpose2d(x, w, stride=2, padding=1)


def batch_norm(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return functional.batch_norm(x, None, None, gamma, beta, training=True)


def group_norm(x: Tensor, gamma: Tensor, beta: Tensor, groups: int) -> Tensor:
    return functional.group_norm(x, groups, gamma, beta)


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    return x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt() * gain


def channel_log_softmax(x: Tensor) -> Tensor:
    return x.log_softmax(1)


def heat_step(u: Tensor) -> Tensor:
    p = functional.pad(u, (1, 1, 1, 1))
    return 0.6 * u + 0.1 * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:])


def laplacian(u: Tensor) -> Tensor:
    around = u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1] + u[1:-1, :-2, 1:-1] + u[1:-1, 2:, 1:-1]
    return around + u[1:-1, 1:-1, :-2] + u[1:-1, 1:-1, 2:] - 6 * u[1:-1, 1:-1, 1:-1]


def volume_max_pool(x: Tensor) -> Tensor:
    return functional.max_pool3d(x, 2)


def l2_pool(x: Tensor) -> Tensor:
    return (functional.avg_pool1d(x.square(), 5, 3) * 5).sqrt()


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(x + bias)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q[None], k[None], v[None])[0]


def embedding(indices: Tensor, table: Tensor) -> Tensor:
    return functional.embedding(indices, table)


def grid_sample(image: Tensor, grid: Tensor) -> Tensor:
    return functional.grid_sample(image, grid, align_corners=True)


def chamfer(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    apart = torch.cdist(a, b)
    return apart.min(1).values.square(), apart.min(0).values.square()


def chamfer_reference(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return `chamfer`, computed in little memory."""

    def one_way(points: Tensor, cloud: Tensor) -> Tensor:
        with torch.no_grad():
            nearest = torch.cat([torch.cdist(part, cloud).argmin(1) for part in points.split(64)])
        return (points - cloud[nearest]).square().sum(1)

    return one_way(a, b), one_way(b, a)


def adder_conv(x: Tensor, w: Tensor) -> Tensor:
    columns = functional.unfold(x, w.shape[2:], padding=1).transpose(1, 2)
    distances = torch.cdist(columns, w.flatten(1)[None], p=1)
    return -distances.transpose(1, 2).unflatten(2, x.shape[2:])


def quantize(x: Tensor) -> Tensor:
    clamped = x.clamp(-2, 2)
    return clamped + ((clamped * 16).round() / 16 - clamped).detach()
