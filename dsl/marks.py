"""What a declaration can say beyond its values. Each mark is an attribute of a `te.compute`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from opkiln.dsl.dtypes import HALVES
from opkiln.dsl.errors import UnsupportedError

STOP_GRADIENT = "opkiln.stop_gradient"
CUSTOM_GRADIENT = "opkiln.custom_gradient"
REQUIREMENT = "opkiln.requirement"
# The axis of the stage on which indices from data place its terms.
SCATTER = "opkiln.scatter"
DERIVED_FROM = "opkiln.derived_from"
NOTE = "opkiln.note"
HOLDS = "holds a reduction of "  # a note, which ends with the name of a model's node
# The stage only gives a tensor its declared type, and does not round it.
EXACT = "opkiln.exact"
# The half type that the stage stands for, as the gradient of a tensor declared as that.
DECLARED = "opkiln.declared"
# The stage is a sum that a gradient needs, and a factor may move out of it.
FACTORABLE = "opkiln.factorable"
# What Python's `bool` gives for the comparison of two tensors.
TRUTH = "opkiln.truth"
# Every read of the stage is inside its tensor by construction, and needs no check.
IN_RANGE = "opkiln.in_range"
# In PyTorch the stage would share the memory of the one tensor that it reads.
VIEW = "opkiln.view"
# The stage copies a placeholder that is no argument, and whose values are known.
CONSTANT = "opkiln.constant"
# The stage holds what one stage of a scan's step was at every step. It names the scan and that.
STEPS_OF = "opkiln.steps_of"

# From a head per output to a gradient, or None, per input.
Pullback = Callable[[Sequence[te.Tensor]], Sequence[te.Tensor | None]]


class CustomGradient:
    """A hand-written gradient that stands in for all that lies between `inputs` and `outputs`."""

    def __init__(
        self, inputs: Sequence[te.Tensor], outputs: Sequence[te.Tensor], pullback: Pullback
    ) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.pullback = pullback


class Constant:
    def __init__(self, placeholder: te.Tensor, values: np.ndarray) -> None:
        self.placeholder, self.values = placeholder, values


def mark_of(tensor: te.Tensor, key: str) -> Any:
    """Return the value of the mark `key` on `tensor`, or None."""
    attrs = tensor.op.attrs
    return attrs[key] if attrs and key in attrs else None


def _marked(tensor: te.Tensor, key: str, value: Any) -> te.Tensor:
    return te.compute(tensor.shape, lambda *i: tensor(*i), name=tensor.op.name, attrs={key: value})


def constant(values: np.ndarray) -> te.Tensor:
    """Return a tensor that holds `values`, which must never change."""
    shape = [tirx.const(size, "int64") for size in values.shape]
    placeholder = te.placeholder(shape, values.dtype.name, "constant")
    return _marked(placeholder, CONSTANT, [Constant(placeholder, values)])


def constant_of(tensor: te.Tensor) -> Constant | None:
    return mark[0] if (mark := mark_of(tensor, CONSTANT)) else None


def stop_gradient(x: te.Tensor) -> te.Tensor:
    """Return `x`, with no gradient flowing back through it."""
    return _marked(x, STOP_GRADIENT, True)


def with_gradient(
    inputs: Sequence[te.Tensor], outputs: Sequence[te.Tensor], pullback: Pullback
) -> list[te.Tensor]:
    """Return `outputs`, with `pullback` in place of their derived gradient."""
    # An in-place method gives a Python object another value, which `pullback` would then see.
    kept = [tensor.op.output(tensor.value_index) for tensor in inputs]

    def checked(heads: Sequence[te.Tensor]) -> Sequence[te.Tensor | None]:
        if [tensor.op for tensor in inputs] != [tensor.op for tensor in kept]:
            raise UnsupportedError(
                "a tensor that a defvjp needs is changed in place; use the form that returns a "
                "new tensor"
            )
        return pullback(heads)

    gradient = CustomGradient(kept, outputs, checked)
    return [_marked(output, CUSTOM_GRADIENT, [gradient, i]) for i, output in enumerate(outputs)]


def require(tensor: te.Tensor, condition: Any, message: str) -> te.Tensor:
    """Return `tensor`, and make its kernel refuse sizes for which `condition` is false."""
    return _marked(tensor, REQUIREMENT, [condition, message])


def steps_of(scan: Any, inner: te.Tensor) -> te.Tensor:
    """Return `inner`, a stage of the step of `scan`, for use outside: a row for each step."""
    first = scan.init[0].shape[0].astype("int64")
    length = inner.shape[0].astype("int64")
    is_whole = isinstance(first, tirx.IntImm) and first.value == 0
    return te.compute(
        [length if is_whole else te.max(length - first, 0), *inner.shape[1:]],
        lambda t, *i: inner(t + first, *i),
        name=inner.op.name,
        attrs={STEPS_OF: [scan.output(0), inner]},
    )


def with_truth(tensor: te.Tensor, answer: bool) -> te.Tensor:
    return _marked(tensor, TRUTH, answer)


def standing_for(tensor: te.Tensor, half: str | None) -> te.Tensor:
    """Return the float32 `tensor` as the values of one that was declared as `half`, if any."""
    return _marked(tensor, DECLARED, half) if half else tensor


def half_of(tensor: te.Tensor) -> str | None:
    """Return the half type that `tensor` is declared as, or stands for."""
    half = str(mark_of(tensor, DECLARED) or tensor.dtype)
    return half if half in HALVES else None


def declared_as(tensor: te.Tensor, dtype: str) -> te.Tensor:
    """Return `tensor` declared as a narrower dtype, but not rounded to it."""
    return te.compute(
        tensor.shape,
        lambda *i: tirx.Cast(dtype, tensor(*i)),
        name=tensor.op.name,
        attrs={EXACT: True},
    )
