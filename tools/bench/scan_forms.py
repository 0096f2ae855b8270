"""The scan suite in PyTorch: by its own kernel where it has one, and else by an eager loop.

The loops take their steps from `unbind`, whose gradient is one `stack`, as indexing is quadratic.
"""

import torch
from torch import Tensor


def cumsum(x: Tensor, axis: int) -> Tensor:
    return x.cumsum(axis)


def logcumsumexp(x: Tensor) -> Tensor:
    return x.logcumsumexp(-1)


def gated_recurrence(a: Tensor, b: Tensor) -> Tensor:
    h, states = torch.zeros_like(b[0]), []
    for gate, term in zip(a.unbind(), b.unbind(), strict=True):
        states.append(h := torch.addcmul(term, gate, h))
    return torch.stack(states)


def selective_scan(x: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    h, ys = torch.zeros_like(a), []
    steps = ((delta * x)[..., None], delta[..., None], b, c)
    for u_t, delta_t, b_t, c_t in zip(*(t.unbind() for t in steps), strict=True):
        h = torch.addcmul(u_t * b_t, (delta_t * a).exp(), h)
        ys.append(h @ c_t)
    return torch.stack(ys)


def discounted_returns(rewards: Tensor, ends: Tensor, gamma: float) -> Tensor:
    total, returns = torch.zeros_like(rewards[0]), []
    discounts = torch.where(ends > 0.98, 0, gamma).to(rewards.dtype)
    for reward, discount in zip(rewards.unbind()[::-1], discounts.unbind()[::-1], strict=True):
        returns.append(total := torch.addcmul(reward, discount, total))
    return torch.stack(returns[::-1])


def recursive_filter(x: Tensor, a: Tensor) -> Tensor:
    (a1, a2), ys = a.unbind(), [torch.zeros_like(x[:, 0])] * 2
    for sample in x.T.contiguous().unbind():
        ys.append(torch.addcmul(torch.addcmul(sample, a1, ys[-1]), a2, ys[-2]))
    return torch.stack(ys[2:], 1)


def lstm(x: Tensor, *weights: Tensor) -> Tensor:
    zeros = x.new_zeros(1, x.shape[1], weights[1].shape[1])
    return torch.lstm(x, (zeros, zeros), weights, True, 1, 0.0, x.requires_grad, False, False)[0]


def gru(x: Tensor, *weights: Tensor) -> Tensor:
    zeros = x.new_zeros(1, x.shape[1], weights[1].shape[1])
    return torch.gru(x, zeros, weights, True, 1, 0.0, x.requires_grad, False, False)[0]


def linear_attention(q: Tensor, k: Tensor, v: Tensor, decay: Tensor) -> Tensor:
    state, ys = q.new_zeros(*k.shape[1:], v.shape[-1]), []
    steps = (q[:, :, None], k[..., None], v[:, :, None], decay[..., None, None])
    for q_t, k_t, v_t, decay_t in zip(*(t.unbind() for t in steps), strict=True):
        state = torch.baddbmm(decay_t * state, k_t, v_t)
        ys.append(torch.bmm(q_t, state))
    return torch.stack(ys).squeeze(2)
