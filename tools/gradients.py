"""`grad` and `value_and_grad`: the gradient of an operator, as an operator."""

from collections.abc import Callable, Sequence
from typing import Any

from opkiln.tools.jit.backward import backward_of
from opkiln.tools.op import Op


def grad(fn: Callable[..., Any], wrt: int | Sequence[int] = 0) -> Op:
    """Return an op of `(*tensors, *heads, **attrs)`: the gradient of `fn` for input `wrt`.

    There is a head, the gradient of the loss, for each floating output of `fn`. A tuple `wrt`
    gives a tuple of gradients.
    """
    return _as_op(backward_of(fn, wrt, with_outputs=False), grad, fn, wrt)


def value_and_grad(fn: Callable[..., Any], wrt: int | Sequence[int] = 0) -> Op:
    """Return an op like `grad`'s, which gives `(*outputs, *gradients)` from one kernel."""
    return _as_op(backward_of(fn, wrt, with_outputs=True), value_and_grad, fn, wrt)


def _as_op(declaration: Callable[..., Any], maker: Any, fn: Callable[..., Any], wrt: Any) -> Op:
    derived = Op(declaration, fn._dynamic if isinstance(fn, Op) else None)
    derived._recipe = maker, (fn, wrt)
    return derived
