"""PyTorch's account of each operator, extended to the padding that PyTorch cannot spell."""

import math

import torch
import torch.nn.functional as F


def _each(value, rank):
    return list(value) if isinstance(value, list | tuple) else [value] * rank


def _pairs(x, kernel, stride, padding, dilation):
    rank = x.ndim - 2
    if not isinstance(padding, str):
        return [tuple(_each(side, 2)) for side in _each(padding, rank)]
    pairs = []
    geometry = (_each(value, rank) for value in (kernel, stride, dilation))
    for size, k, s, d in zip(x.shape[2:], *geometry, strict=True):
        total = max(0, (math.ceil(size / s) - 1) * s + d * (k - 1) + 1 - size)
        pairs.append((total // 2, total - total // 2) if padding.lower() == "same" else (0, 0))
    return pairs


def _pad(x, pairs, value=0.0):
    return F.pad(x, [side for pair in reversed(pairs) for side in pair], value=value)


def max_pool(x, kernel, stride=None, padding=0, dilation=1, ceil_mode=False):
    pool, stride = getattr(F, f"max_pool{x.ndim - 2}d"), stride or kernel
    if ceil_mode:
        return pool(x, kernel, stride, padding, dilation, ceil_mode=True)
    padded = _pad(x, _pairs(x, kernel, stride, padding, dilation), -math.inf)
    return pool(padded, kernel, stride, 0, dilation)


def max_pool_with_index(
    x, kernel, stride=None, padding=0, index="plane", tie="first", global_pooling=False, **options
):
    rank = x.ndim - 2
    if global_pooling:
        kernel, stride, padding = list(x.shape[2:]), 1, 0
    if (index, tie) == ("plane", "first"):
        pool = getattr(F, f"max_pool{rank}d")
        return pool(x, kernel, stride, padding, return_indices=True, **options)
    assert index == "window"
    windows = _pad(x, _pairs(x, kernel, stride, padding, 1), -math.inf)
    for axis, (k, s) in enumerate(zip(_each(kernel, rank), _each(stride, rank), strict=True)):
        windows = windows.unfold(2 + axis, k, s)
    windows = windows.flatten(-rank)
    if tie == "first":
        return tuple(windows.max(-1))
    values, from_end = windows.flip(-1).max(-1)
    return values, windows.shape[-1] - 1 - from_end


def avg_pool(
    x, kernel, stride=None, padding=0, dilation=1, ceil_mode=False, count_include_pad=True
):
    rank, stride = x.ndim - 2, stride or kernel
    if ceil_mode:
        return getattr(F, f"avg_pool{rank}d")(x, kernel, stride, padding, True, count_include_pad)
    pairs = _pairs(x, kernel, stride, padding, dilation)
    box = x.new_ones(x.shape[1], 1, *_each(kernel, rank))

    def total(image):
        return conv(image, box, stride=stride, dilation=dilation, groups=x.shape[1])

    return total(_pad(x, pairs)) / total(_pad(torch.ones_like(x), pairs, float(count_include_pad)))


def adaptive(kind):
    return lambda x, output_size: getattr(F, f"adaptive_{kind}_pool{x.ndim - 2}d")(x, output_size)


def conv(x, w, bias=None, stride=1, padding=0, dilation=1, groups=1):
    padded = _pad(x, _pairs(x, w.shape[2:], stride, padding, dilation))
    return getattr(F, f"conv{x.ndim - 2}d")(padded, w, bias, stride, 0, dilation, groups)


def reduction(function):
    """`function` over the last axis, once the reduced axes are flattened into it."""

    def reduce(x, axis=None, keepdims=False):
        named = range(x.ndim) if axis is None else _each(axis, 1)
        axes = sorted(a % x.ndim for a in named)
        kept = [a for a in range(x.ndim) if a not in axes]
        y = function(x.permute([*kept, *axes]).reshape(*(x.shape[a] for a in kept), -1))
        return y.reshape([1 if a in axes else n for a, n in enumerate(x.shape)]) if keepdims else y

    return reduce


def mean_ad(head, input_shape, axis, keepdims):
    x = head.new_zeros(input_shape, requires_grad=True)
    y = reduction(lambda rows: rows.mean(-1))(x, axis, keepdims)
    return torch.autograd.grad(y, x, head.reshape(y.shape), create_graph=True)[0]


def to_blocks(image, block):
    return image.unflatten(1, (-1, block)).movedim(2, -1)


def from_blocks(image):
    return image.movedim(-1, 2).flatten(1, 2)


def pool_blocks(x, kernel, stride, pad, behaviour=0):
    padding = pad if isinstance(pad, str) else (pad[:2], pad[2:])
    return to_blocks(max_pool(from_blocks(x), kernel, stride, padding), x.shape[-1])


def maxpool_grad(x, y, dy, kernel, stride, pad, behaviour=0):
    x = x.detach().requires_grad_()
    if behaviour == 0:
        return torch.autograd.grad(pool_blocks(x, kernel, stride, pad), x, dy)[0]
    planes, padding = from_blocks(x), pad if isinstance(pad, str) else (pad[:2], pad[2:])
    padded = _pad(planes, _pairs(planes, kernel, stride, padding, 1), -math.inf)
    windows = padded.unfold(2, kernel[0], stride[0]).unfold(3, kernel[1], stride[1])
    peak, head = (from_blocks(image)[..., None, None] for image in (y, dy))
    return torch.autograd.grad(windows, x, (windows == peak) * head)[0]


def scatter(values, indices, shape, reduce="sum"):
    rows = values.reshape(-1, *shape[1:])
    index = indices.reshape(-1, *[1] * (len(shape) - 1)).expand_as(rows)
    start = values.new_full(shape, {"sum": 0, "max": -math.inf, "min": math.inf}[reduce])
    return start.scatter_reduce(
        0, index, rows, {"sum": "sum", "max": "amax", "min": "amin"}[reduce]
    )


def layer_norm(x, gamma, beta, eps=1e-5):
    return F.layer_norm(x, gamma.shape, gamma, beta, eps)


def attention(q, k, v, scale=None, causal=False):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)
