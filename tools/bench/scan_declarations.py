"""The scan suite as opkiln's users would write it."""

from typing import Any

from opkiln import ops


def cumsum(x: Any, axis: int) -> Any:
    return x.cumsum(axis)


def logcumsumexp(x: Any) -> Any:
    return x.logcumsumexp(-1)


def gated_recurrence(a: Any, b: Any) -> Any:
    def step(h: Any, now: Any) -> Any:
        return (h := now[0] * h + now[1]), h

    return ops.scan(step, b.new_zeros(b.shape[1:]), (a, b))[1]


def selective_scan(x: Any, delta: Any, a: Any, b: Any, c: Any) -> Any:
    def step(h: Any, now: Any) -> Any:
        x_t, delta_t, b_t, c_t = now
        h = (delta_t[:, None] * a).exp() * h + (delta_t * x_t)[:, None] * b_t
        return h, h @ c_t

    return ops.scan(step, a.new_zeros(a.shape), (x, delta, b, c))[1]


def discounted_returns(rewards: Any, ends: Any, gamma: float) -> Any:
    def step(total: Any, now: Any) -> Any:
        return (total := now[0] + ops.where(now[1] > 0.98, 0, gamma * total)), total

    return ops.scan(step, rewards.new_zeros(rewards.shape[1:]), (rewards, ends), reverse=True)[1]


def recursive_filter(x: Any, a: Any) -> Any:
    def step(last: Any, sample: Any) -> Any:
        y = sample + a[0] * last[0] + a[1] * last[1]
        return (y, last[0]), y

    return ops.scan(step, (x.new_zeros(x.shape[0]),) * 2, x, axis=1)[1]


def lstm(x: Any, w_x: Any, w_h: Any, b_x: Any, b_h: Any) -> Any:
    def step(carry: Any, x_t: Any) -> Any:
        h, c = carry
        i, f, g, o = (ops.linear(x_t, w_x, b_x + b_h) + h @ w_h.T).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h

    return ops.scan(step, (x.new_zeros(x.shape[1], w_h.shape[1]),) * 2, x)[1]


def gru(x: Any, w_x: Any, w_h: Any, b_x: Any, b_h: Any) -> Any:
    def step(h: Any, x_t: Any) -> Any:
        new, old = ops.linear(x_t, w_x, b_x).chunk(3, -1), ops.linear(h, w_h, b_h).chunk(3, -1)
        reset, update = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
        candidate = (new[2] + reset * old[2]).tanh()
        return (h := candidate + update * (h - candidate)), h

    return ops.scan(step, x.new_zeros(x.shape[1], w_h.shape[1]), x)[1]


def linear_attention(q: Any, k: Any, v: Any, decay: Any) -> Any:
    def step(state: Any, now: Any) -> Any:
        q_t, k_t, v_t, decay_t = now
        state = decay_t[:, None, None] * state + k_t[:, :, None] * v_t[:, None]
        return state, ops.einsum("hi,hij->hj", q_t, state)

    return ops.scan(step, q.new_zeros(*k.shape[1:], v.shape[-1]), (q, k, v, decay))[1]
