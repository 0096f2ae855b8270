"""The backward pass of a declaration, as a declaration of its inputs and heads.

A head is the gradient of the loss with respect to one floating output.
"""

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm import te, tirx

from opkiln.dsl.autodiff import differentiate
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError, Error
from opkiln.dsl.operators.sizes import Requirements, is_static, shape_of, wide
from opkiln.dsl.te.trace import Declaration, Shape, as_outputs, call_declaring, name_of
from opkiln.tools.jit.template import freeze, thaw


def backward_of(
    fn: Callable[..., Any], wrt: Any, *, with_outputs: bool, heads: int | None = None
) -> Callable[..., Any]:
    """Return the declaration of `value_and_grad(fn, wrt)`, or else that of `grad(fn, wrt)`.

    `heads` is their number, if it is known.
    """
    positions = _positions(wrt)
    if not callable(fn):
        raise ArgumentTypeError(f"fn is {fn!r}; it must be a function of te.Tensors")

    def backward(*tensors: Any, **attrs: Any) -> Any:
        outputs, gradients = _differentiate(fn, positions, tensors, attrs, heads)
        if with_outputs:
            return (*outputs, *gradients)
        return gradients[0] if isinstance(wrt, numbers.Integral) else gradients

    backward.__name__ = f"{'value_and_grad' if with_outputs else 'grad'}({name_of(fn)})"
    return backward


def floating_positions(dtypes: Sequence[str]) -> tuple[int, ...]:
    """Return the positions of the inputs that a training step differentiates."""
    return tuple(position for position, dtype in enumerate(dtypes) if dtype in FLOATS)


def with_heads(forward: Declaration, shapes: Sequence[Any]) -> tuple[list[Any], list[str]]:
    """Return the shapes and dtypes that a training step takes: the inputs', then the heads'.

    `forward` was traced on `shapes`. An extent that is a formula becomes a dimension of its own.
    """
    names = {variable: name for name, variable in forward.dimensions.items()}
    heads = _floating(forward.outputs)
    head_shapes: list[Shape] = [
        tuple(
            int(e) if isinstance(e, tirx.IntImm) else names.get(e, f"head{position}_{axis}")
            for axis, e in enumerate(head.shape)
        )
        for position, head in enumerate(heads)
    ]
    return [*shapes, *head_shapes], [str(tensor.dtype) for tensor in (*forward.inputs, *heads)]


def _positions(wrt: Any) -> tuple[int, ...]:
    positions = tuple(wrt) if isinstance(wrt, list | tuple | range) else (wrt,)
    if not positions or not all(
        isinstance(p, numbers.Integral) and not isinstance(p, bool) for p in positions
    ):
        raise ArgumentTypeError(
            f"wrt is {wrt!r}; it must be an input's position, or a tuple of them"
        )
    return tuple(map(int, positions))


def _differentiate(
    fn: Callable[..., Any],
    wrt: Sequence[int],
    args: Sequence[Any],
    attrs: Mapping[str, Any],
    count: int | None,
) -> tuple[tuple[te.Tensor, ...], tuple[te.Tensor, ...]]:
    inputs, outputs, heads = _declare(fn, args, attrs, count)
    for position in wrt:
        if not 0 <= position < len(inputs):
            raise ArgumentError(
                f"wrt holds {position}; the inputs of {name_of(fn)} are 0 to {len(inputs) - 1}"
            )
        if str(inputs[position].dtype) not in FLOATS:
            raise ArgumentTypeError(
                f"wrt holds {position}, an input of dtype {inputs[position].dtype}; "
                "only floating inputs have a gradient"
            )
    floating = _floating(outputs)
    heads = [fitted(head, output) for head, output in zip(heads, floating, strict=True)]
    return outputs, tuple(differentiate(floating, [inputs[position] for position in wrt], heads))


def _declare(
    fn: Callable[..., Any], args: Sequence[Any], attrs: Mapping[str, Any], count: int | None
) -> tuple[list[te.Tensor], tuple[te.Tensor, ...], Sequence[te.Tensor]]:
    """Return the inputs, outputs and heads of a call. Only `fn` can tell where its inputs end."""
    failure: Error | None = None
    for end in [len(args) - count] if count else reversed(range(len(args))):
        if not isinstance(args[end], te.Tensor):
            break
        if not _takes(fn, args[:end], attrs):
            continue
        given: list[te.Tensor] = []
        template = freeze((tuple(args[:end]), dict(attrs)), given)
        inputs = _independent(given)
        try:
            outputs = as_outputs(fn, call_declaring(fn, *thaw(template, iter(inputs))))
        except Error as error:
            failure = failure or error
            continue
        if not (floating := _floating(outputs)):
            raise ArgumentTypeError(f"{name_of(fn)} has no floating output, so it has no gradient")
        if len(floating) == len(args) - end:
            return inputs, outputs, args[end:]
    raise failure or ArgumentTypeError(
        f"the gradient of {name_of(fn)}{inspect.signature(fn)} takes its inputs, then a head for "
        f"each floating output, but got {len(args)} arguments and the attributes {list(attrs)}"
    )


def _takes(fn: Callable[..., Any], args: Sequence[Any], attrs: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(fn).bind(*args, **attrs)
    except TypeError:
        return False
    return True


def _floating(tensors: Sequence[te.Tensor]) -> list[te.Tensor]:
    return [tensor for tensor in tensors if str(tensor.dtype) in FLOATS]


def _independent(tensors: list[te.Tensor]) -> list[te.Tensor]:
    """Return `tensors`, copied if one may depend on another, to keep derivatives partial."""
    operations = {tensor.op for tensor in tensors}
    if len(operations) == len(tensors) and all(isinstance(o, te.PlaceholderOp) for o in operations):
        return tensors
    return [_copy(tensor, tensor.shape) for tensor in tensors]


def fitted(head: te.Tensor, output: te.Tensor) -> te.Tensor:
    """Return `head` with the extents of `output`, checked at run time if they may differ."""
    requirements = Requirements()
    requirements.add_shape("the head", head, shape_of(output), "as the output is")
    if all(map(_is_same, shape_of(head), shape_of(output))):
        return head
    return requirements.guard(_copy(head, output.shape))


def _copy(tensor: te.Tensor, shape: Any) -> te.Tensor:
    return te.compute(shape, lambda *i: tensor(*i), name=tensor.op.name)


def _is_same(a: Any, b: Any) -> bool:
    return a == b if is_static(a, b) else wide(a).same_as(wide(b))
