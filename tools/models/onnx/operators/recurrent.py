"""RNN, GRU and LSTM, each as a scan over time for each direction."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opkiln.dsl.notation import call
from opkiln.dsl.notation.table import refuse
from opkiln.dsl.operators.scans import scan
from opkiln.dsl.operators.sizes import shape_of
from opkiln.tools.models.onnx import values
from opkiln.tools.models.onnx.table import OPERATORS, Tensor, Value, define

_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")  # those with no parameters

# From the states, the input's share of the gates, a direction and its activations, to new states.
Cell = Callable[[Sequence[Any], Any, int, Sequence[Any]], Sequence[Any]]


def _row(value: Value, direction: int) -> Any:
    """Return one direction's part of a parameter, which may be None."""
    if isinstance(value, np.ndarray):
        return values.tensor(value[direction])
    return None if value is None else values.tensor(value).select(0, direction)


def _run(
    cell: Cell,
    x: Any,
    w: Value,
    biases: Callable[[int], Any],
    lengths: Any,
    starts: Sequence[Any],
    usual: Sequence[str],
    *,
    hidden_size: int,
    direction: str = "forward",
    layout: int = 0,
    activations: Any = None,
    clip: float | None = None,
) -> list[Any]:
    """Return every step's first state, and then each state's last value."""
    is_backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    names = activations or [*usual] * len(is_backward)
    if unknown := [name for name in names if name not in _ACTIVATIONS]:
        refuse(f"the activation {unknown[0]}", f"use {', '.join(_ACTIVATIONS)}")
    functions = [_clipped(OPERATORS[name], clip) for name in names]
    x = x.transpose(0, 1) if layout else x
    time, batch, _ = shape_of(x)

    def one_way(d: int) -> list[Any]:
        def step(states: Any, given: Any) -> Any:
            new = cell(states, given[0], d, functions[d * len(usual) : (d + 1) * len(usual)])
            if lengths is None:
                return tuple(new), new[0]
            kept = tuple(a.where(given[1], b) for a, b in zip(new, states, strict=True))
            return kept, new[0].where(given[1], 0)

        xs = [call("F.linear", x, _row(w, d), biases(d))]
        if lengths is not None:
            xs.append(call("torch.arange", time).reshape(-1, 1, 1).lt(lengths.unsqueeze(1)))
        zeros = x.new_zeros(batch, hidden_size)
        first = tuple(zeros if s is None else s.select(layout, d) for s in starts)
        last, ys = scan(step, first, tuple(xs), reverse=is_backward[d])
        return [ys, *last]

    ys, *lasts = zip(*map(one_way, range(len(is_backward))), strict=True)
    y = call("torch.stack", ys, 1)
    return [y.movedim(2, 0) if layout else y, *(call("torch.stack", s, layout) for s in lasts)]


def _clipped(function: Callable[[Any], Any], clip: float | None) -> Callable[[Any], Any]:
    return function if clip is None else lambda v: function(v.clamp(-clip, clip))


def _both_biases(b: Value) -> Callable[[int], Any]:
    return lambda d: None if b is None else call("add", *_row(b, d).chunk(2))


@define("RNN")
def rnn(
    x: Tensor,
    w: Value,
    r: Value,
    b: Value = None,
    lengths: Tensor = None,
    h: Tensor = None,
    **options: Any,
) -> Any:
    def cell(states: Sequence[Any], given: Any, d: int, functions: Sequence[Any]) -> Sequence[Any]:
        return [functions[0](call("F.linear", states[0], _row(r, d), given))]

    options = {"hidden_size": values.shape(r)[-1], **options}
    return _run(cell, x, w, _both_biases(b), lengths, [h], ["Tanh"], **options)


@define("GRU")
def gru(
    x: Tensor,
    w: Value,
    r: Value,
    b: Value = None,
    lengths: Tensor = None,
    h: Tensor = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> Any:
    def biases(d: int, half: int = 0) -> Any:
        return None if b is None else _row(b, d).chunk(2)[half]

    def cell(states: Sequence[Any], given: Any, d: int, functions: Sequence[Any]) -> Sequence[Any]:
        (old,), (gate, squash), inputs = states, functions, given.chunk(3, -1)
        weights, own = _row(r, d), biases(d, 1)
        shares = call("F.linear", old, weights, own).chunk(3, -1) if linear_before_reset else None

        def share(k: int, state: Any) -> Any:
            if shares:
                return shares[k]
            return call(
                "F.linear", state, weights.chunk(3)[k], None if b is None else own.chunk(3)[k]
            )

        update, reset = (gate(inputs[k].add(share(k, old))) for k in (0, 1))
        recalled = shares[2].mul(reset) if shares else share(2, old.mul(reset))
        new = squash(inputs[2].add(recalled))
        return [old.sub(new).mul(update).add(new)]

    options = {"hidden_size": values.shape(r)[-1], **options}
    return _run(cell, x, w, biases, lengths, [h], ["Sigmoid", "Tanh"], **options)


@define("LSTM")
def lstm(
    x: Tensor,
    w: Value,
    r: Value,
    b: Value = None,
    lengths: Tensor = None,
    h: Tensor = None,
    c: Tensor = None,
    peepholes: Value = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> Any:
    if input_forget or options.get("clip") is not None:
        refuse("input_forget or clip", "runtimes disagree on them, so export without")

    def cell(states: Sequence[Any], given: Any, d: int, functions: Sequence[Any]) -> Sequence[Any]:
        (hidden, memory), (gate, squash, emit) = states, functions
        sums = call("F.linear", hidden, _row(r, d), given).chunk(4, -1)

        def opening(k: int, seen: Any) -> Any:
            """Return the gate of input (0), output (1) or forgetting (2)."""
            if peepholes is None:
                return gate(sums[k])
            return gate(sums[k].add(_row(peepholes, d).chunk(3)[k].mul(seen)))

        memory = opening(2, memory).mul(memory).add(opening(0, memory).mul(squash(sums[3])))
        return [opening(1, memory).mul(emit(memory)), memory]

    options = {"hidden_size": values.shape(r)[-1], **options}
    usual = ["Sigmoid", "Tanh", "Tanh"]
    return _run(cell, x, w, _both_biases(b), lengths, [h, c], usual, **options)
