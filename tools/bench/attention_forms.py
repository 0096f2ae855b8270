"""The attention suite in plain PyTorch, which opkiln compiles as it stands, and as fused calls."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

_TEMPERATURE = 0.07


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    alibi: bool = False,
    cap: float | None = None,
) -> Tensor:
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if cap is not None:
        scores = cap * torch.tanh(scores / cap)
    if bias is not None:
        scores = scores + bias
    return _masked(scores, causal, window, alibi).softmax(-1) @ v


def sigmoid_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.sigmoid(q @ k.mT * q.shape[-1] ** -0.5 - math.log(k.shape[2])) @ v


def linear_cross_entropy(x: Tensor, w: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(x, w), labels)


def contrastive_loss(a: Tensor, b: Tensor) -> Tensor:
    logits = functional.normalize(a) @ functional.normalize(b).T / _TEMPERATURE
    pairs = torch.arange(a.shape[0])
    return (functional.cross_entropy(logits, pairs) + functional.cross_entropy(logits.T, pairs)) / 2


def fused_attention(
    shapes: list[tuple[int, ...]],
    causal: bool = False,
    window: int | None = None,
    alibi: bool = False,
) -> Callable[..., Tensor]:
    """Return `attention` by `scaled_dot_product_attention`, with any fixed mask made beforehand."""
    (_, heads, length, _), (_, shared, keys, _) = shapes[:2]
    call = functools.partial(functional.scaled_dot_product_attention, enable_gqa=heads > shared)
    if window is not None or alibi:
        mask = _masked(torch.zeros(1, heads, length, keys), causal, window, alibi)
        return functools.partial(call, attn_mask=mask)
    return lambda q, k, v, bias=None: call(q, k, v, attn_mask=bias, is_causal=causal)


def flex_attention(
    shapes: list[tuple[int, ...]],
    causal: bool = False,
    window: int | None = None,
    alibi: bool = False,
) -> Callable[..., Tensor]:
    """Return `attention` by FlexAttention, compiled, with its block mask made beforehand."""
    from torch.nn.attention import flex_attention as flex

    (_, heads, length, _), (_, shared, keys, _) = shapes[:2]
    slopes, blocks = _slopes(heads), None
    if causal:
        blocks = flex.create_block_mask(
            lambda b, h, i, j: (j <= i) & (i - j < (window or length)),
            None,
            None,
            length,
            keys,
            "cpu",
        )
    score = (lambda s, b, h, i, j: s - slopes[h] * (i - j)) if alibi else None
    call = torch.compile(flex.flex_attention, dynamic=False)
    return functools.partial(call, score_mod=score, block_mask=blocks, enable_gqa=heads > shared)


def _slopes(heads: int) -> Tensor:
    return 2.0 ** (-8.0 * torch.arange(1, heads + 1) / heads)


def _masked(scores: Tensor, causal: bool, window: int | None, alibi: bool) -> Tensor:
    if not (causal or alibi):
        return scores
    back = torch.arange(scores.shape[2])[:, None] - torch.arange(scores.shape[3])
    if alibi:
        scores = scores - _slopes(scores.shape[1])[:, None, None] * back
    hidden = back < 0 if window is None else (back < 0) | (back >= window)
    return scores.masked_fill(hidden, -math.inf) if causal else scores
