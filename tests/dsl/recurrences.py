"""Recurrences, each with a loop in PyTorch that says what it must give."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from tvm import te

import opkiln
from opkiln import ops


class Case(NamedTuple):
    declaration: Callable
    reference: Callable
    shapes: list  # "t" is the number of steps
    least: int = 0  # of those


def loop(step, init, xs, *, axis=0, reverse=False):
    """`ops.scan` on torch tensors, for one `y`."""
    parts = xs if isinstance(xs, tuple) else (xs,)
    pack = tuple if isinstance(xs, tuple) else lambda rows: rows[0]
    carry, ys = init, []
    for t in range(parts[0].shape[axis])[:: -1 if reverse else 1]:
        carry, y = step(carry, pack([x.select(axis, t) for x in parts]))
        ys.append(y)
    if not ys:
        y = step(init, pack([x.sum(axis) for x in parts]))[1]
        return carry, y.unsqueeze(axis).narrow(axis, 0, 0)
    return carry, torch.stack(ys[:: -1 if reverse else 1], axis)


def both(function, shapes):
    return Case(lambda *xs: function(ops.scan, *xs), lambda *xs: function(loop, *xs), shapes)


def gated(scan, a, x, h0):
    def step(h, row):
        h = row[0].sigmoid() * h + row[1]
        return h, h

    return scan(step, h0, (a, x), axis=1)


def returns(scan, rewards, last, discount):
    return scan(lambda g, r: (r + discount * g, g * g), last, rewards, axis=-1, reverse=True)


def lstm(scan, x, h0, c0, w, u):
    scaled = u * 0.5

    def step(state, row):
        i, f, g, o = (row @ w + state[0] @ scaled).chunk(4, -1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h

    (_, c), ys = scan(step, (h0, c0), x)
    return c, ys


def selective(scan, x, delta, a, b, c):
    def step(h, row):
        x, delta, b, c = row
        h = (-delta[:, None].abs() * a.abs()).exp() * h + (delta * x)[:, None] * b
        return h, (h * c).sum(-1)

    return scan(step, torch.zeros_like(a), (x, delta, b, c))[1]


def forward_algorithm(scan, scores, start, moves):
    def step(alpha, row):
        return (alpha[:, None] + moves).logsumexp(0) + row, alpha.softmax(0)

    return scan(step, start, scores)


def viterbi(scan, scores, start, moves):
    """`amax` has a defvjp: here in the loop, and after it."""

    def step(best, row):
        best = (best[:, None] + moves).amax(0) + row
        return best, best.amax()

    return scan(step, start, scores)


def swapping(scan, x, a, b):
    """One carry ignores the state, one is passed on as it is, and a part has no gradient."""
    (p, q, r), ys = scan(
        lambda s, row: ((row, s[0] * s[1].detach() + s[1].sin(), s[2]), s[1] * s[2]), (a, b, a), x
    )
    return p + q + r, ys


def two_layers(scan, x, h0):
    first = scan(lambda h, row: ((h + row).tanh(), h), h0, x)[1]
    return scan(lambda h, row: (h * row.cumsum(0) + 1, h * first.sum(0)), h0, first, reverse=True)


@opkiln.op
def squashed(h, w):
    return (h @ w).tanh()


@squashed.defvjp
def _(inputs, y, head):
    inner = head * (1 - y * y)
    return inner @ inputs[1].T, inputs[0].T @ inner


def handwritten(scan, x, h0, w):
    """An op with a defvjp: before the loop, in it and after it."""
    f = squashed if scan is ops.scan else lambda h, w: (h @ w).tanh()
    return scan(lambda h, row: (f(h, w) + f(row, w), f(h * 2, w)), h0, x)


def running_sum(x):
    """The example in `te.scan`'s own documentation."""
    state = te.placeholder(x.shape, x.dtype)
    init = te.compute((1, x.shape[1]), lambda _, i: x[0, i])
    return te.scan(init, te.compute(x.shape, lambda t, i: state[t - 1, i] + x[t, i]), state, x)


def elman(x, h0, w, u):
    """A step of several stages, of which one needs no state and has no row 0."""
    shape = (x.shape[0] + 1, *h0.shape)
    state = te.placeholder(shape, x.dtype, "h")
    j, k = te.reduce_axis((0, w.shape[0])), te.reduce_axis((0, u.shape[0]))
    fed = te.compute(shape, lambda t, b, i: te.sum(x[t - 1, b, j] * w[j, i], j))
    kept = te.compute(shape, lambda t, b, i: te.sum(state[t - 1, b, k] * u[k, i], k))
    update = te.compute(shape, lambda t, b, i: te.tanh(fed[t, b, i] + kept[t, b, i]))
    return te.scan(te.compute((1, *h0.shape), lambda _, b, i: h0[b, i]), update, state)


def elman_loop(x, h0, w, u):
    rows = [h0]
    for row in x:
        rows.append((row @ w + rows[-1] @ u).tanh())
    return torch.stack(rows)


def coupled(x, first, second):
    """Two states, read one and two steps back."""
    shape = (x.shape[0] + 2, x.shape[1])
    p, q = te.placeholder(shape, x.dtype, "p"), te.placeholder(shape, x.dtype, "q")
    new_p = te.compute(shape, lambda t, i: te.sin(p[t - 2, i]) * q[t - 1, 2 - i] + x[t - 2, i])
    new_q = te.compute(shape, lambda t, i: te.tanh(new_p[t, i] - q[t - 2, i] * p[t - 1, 0]))
    return te.scan([first, second], [new_p, new_q], [p, q])


def coupled_loop(x, first, second):
    p, q = list(first), list(second)
    for row in x:
        p.append(p[-2].sin() * q[-1].flip(0) + row)
        q.append((p[-1] - q[-2] * p[-2][0]).tanh())
    return torch.stack(p), torch.stack(q)


def shared_input(x):
    """The step reads a stage that looks back behind a guard, and that is an output too."""
    state = te.placeholder(x.shape, x.dtype)
    before = te.compute(x.shape, lambda t: te.if_then_else(t >= 1, te.sin(x[t - 1]), 0))
    update = te.compute(x.shape, lambda t: te.cos(state[t - 1]) * before[t])
    return te.scan(x[:1], update, state), before * 2


def shared_input_loop(x):
    before, rows = torch.cat([x[:1] * 0, x[:-1].sin()]), [x[0]]
    for value in before[1:]:
        rows.append(rows[-1].cos() * value)
    return torch.stack(rows), before * 2


def all_pole(x, taps, start):
    """A filter whose sum runs over the steps before."""
    shape, k = (x.shape[0] + 3,), te.reduce_axis((0, 3))
    y = te.placeholder(shape, x.dtype, "y")
    echo = te.compute(shape, lambda t: te.sum(taps[k] * y[t - 1 - k], k))
    return te.scan(start, te.compute(shape, lambda t: x[t - 3] - echo[t] / 4), y)


def all_pole_loop(x, taps, start):
    y = start
    for value in x:
        y = torch.cat([y, (value - taps @ y[-3:].flip(0) / 4)[None]])
    return y


def substitution(matrix, b):
    """A triangular system: only its condition says that the step reads no later one."""
    y, k = te.placeholder(b.shape, b.dtype, "y"), te.reduce_axis((0, b.shape[0]))
    known = te.compute(b.shape, lambda t: te.sum(matrix[t, k] * y[k], k, where=k < t))
    return te.scan(
        te.compute((0,), lambda t: b[t]), te.compute(b.shape, lambda t: b[t] - known[t]), y
    )


def substitution_solved(matrix, b):
    lower = matrix.tril(-1)
    return torch.linalg.solve_triangular(lower, b[:, None], upper=False, unitriangular=True)[:, 0]


def running(x):
    return x.cumsum(1), torch.cumprod(x, -2), x.logcumsumexp(1), x.cummax(1)[0], x.cummin(1).values


CASES = {
    "gated": both(gated, [(2, "t", 5), (2, "t", 5), (2, 5)]),
    "returns": both(returns, [(3, "t"), (3,), ()]),
    "lstm": both(lstm, [("t", 2, 3), (2, 4), (2, 4), (3, 16), (4, 16)]),
    "selective": both(selective, [("t", 5), ("t", 5), (5, 4), ("t", 4), ("t", 4)]),
    "forward algorithm": both(forward_algorithm, [("t", 4), (4,), (4, 4)]),
    "viterbi": both(viterbi, [("t", 4), (4,), (4, 4)]),
    "swapping": both(swapping, [("t", 3), (3,), (3,)]),
    "two layers": both(two_layers, [("t", 3), (3,)]),
    "handwritten": both(handwritten, [("t", 2, 3), (2, 3), (3, 3)]),
    "running sum": Case(running_sum, lambda x: x.cumsum(0), [("t", 3)], least=1),
    "elman": Case(elman, elman_loop, [("t", 2, 3), (2, 4), (3, 4), (4, 4)]),
    "coupled": Case(coupled, coupled_loop, [("t", 3), (2, 3), (2, 3)]),
    "shared input": Case(shared_input, shared_input_loop, [("t",)], least=1),
    "all pole": Case(all_pole, all_pole_loop, [("t",), (3,), (3,)]),
    "substitution": Case(substitution, substitution_solved, [("t", "t"), ("t",)]),
    "running": Case(running, running, [(2, "t", 3)]),
}
