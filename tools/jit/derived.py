"""The functions that follow from an op's: its derivatives, and its form for a batch.

Each takes only tensors, and has kernels of its own.
"""

from collections.abc import Callable
from typing import Any

from tvm import te

from opkiln.dsl.autodiff import push_forward
from opkiln.dsl.autodiff.joint import Label
from opkiln.dsl.autodiff.saving import backward_from_saved, forward_saving
from opkiln.dsl.batching import map_over_batch
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.te.trace import as_outputs, name_of
from opkiln.tools.jit.backward import backward_of, fitted
from opkiln.tools.jit.layouts import Orders, permuted, relaid
from opkiln.tools.jit.specializer import Specializer

Positions = tuple[int, ...]


def gradient(function: Specializer, wrt: Positions, used: Positions) -> Specializer:
    """Return the backward pass for the inputs `wrt`. It takes the inputs, then heads of `used`."""
    fn = function.fn

    def selection(*tensors: te.Tensor) -> Any:
        outputs = as_outputs(fn, fn(*tensors))
        return tuple(outputs[position] for position in used)

    selection.__name__ = name_of(fn)
    backward = backward_of(selection, wrt, with_outputs=False, heads=len(used))
    return function.follower(_named(backward, "grad", fn), used)


def saving(function: Specializer, wrt: Positions, labels: tuple[Label, ...]) -> Specializer:
    """Return `function` with more outputs: the tensors of `labels`, for the gradients of `wrt`."""
    fn = function.fn

    def forward(*tensors: te.Tensor) -> Any:
        outputs = as_outputs(fn, fn(*tensors))
        return tuple(forward_saving(outputs, [tensors[position] for position in wrt], labels))

    forward.__name__, forward.__wrapped__ = name_of(fn), fn  # type: ignore[attr-defined]
    return function.variant(forward)


def gradient_from_saved(
    saver: Specializer, wrt: Positions, labels: tuple[Label, ...], used: Positions
) -> Specializer:
    """Return the backward pass of `saver`. It takes the inputs, and then a tensor for each output
    in `used`: the head of one of the function's own, or else the saved output itself.
    """
    fn = saver.fn.__wrapped__  # type: ignore[attr-defined]

    def backward(*tensors: te.Tensor) -> Any:
        inputs, given = tensors[: -len(used)], dict(zip(used, tensors[-len(used) :], strict=True))
        outputs = as_outputs(fn, fn(*inputs))
        heads = [fitted(given[i], y) if i in given else None for i, y in enumerate(outputs)]
        saved = {label: given[i] for i, label in enumerate(labels, len(outputs))}
        moved = [inputs[position] for position in wrt]
        return tuple(backward_from_saved(outputs, moved, heads, saved, fitted))

    return saver.follower(_named(backward, "grad", fn), used)


def tangent(function: Specializer, wrt: Positions) -> Specializer:
    """Return the tangents of the floating outputs, from the inputs and then tangents of `wrt`."""
    fn = function.fn

    def jvp(*tensors: te.Tensor) -> Any:
        inputs, given = tensors[: -len(wrt)], tensors[-len(wrt) :]
        outputs = [y for y in as_outputs(fn, fn(*inputs)) if str(y.dtype) in FLOATS]
        moved = [inputs[position] for position in wrt]
        return tuple(push_forward(outputs, moved, list(map(fitted, given, moved))))

    return Specializer(_named(jvp, "jvp", fn), function.dynamic)


def batched(function: Specializer, *is_batched: bool) -> Specializer:
    """Return `function` for a batch along the first axis of some inputs, and of all outputs."""
    fn = function.fn

    def vmap(*tensors: te.Tensor) -> Any:
        return map_over_batch(fn, tensors, is_batched)

    dynamic = {
        position: (None, *pattern) if is_batched[position] else pattern
        for position, pattern in function.dynamic.items()
    }
    return Specializer(_named(vmap, "vmap", fn), dynamic)


def in_format(function: Specializer, orders: Orders) -> Specializer:
    """Return `function` on permuted inputs, with outputs in the order of the first of those."""
    dynamic = {i: permuted(pattern, orders[i]) for i, pattern in function.dynamic.items()}
    return Specializer(relaid(function.fn, orders, next(filter(None, orders))), dynamic)


def _named(derived: Callable[..., Any], kind: str, fn: Callable[..., Any]) -> Callable[..., Any]:
    derived.__name__ = f"{kind}({name_of(fn)})"
    return derived
