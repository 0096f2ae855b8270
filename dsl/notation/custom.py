"""A `torch.autograd.Function` in a declaration. Its `backward` serves as a defvjp does."""

from collections.abc import Sequence
from typing import Any

import torch
from tvm import te

from opkiln.dsl import marks
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import ArgumentError, UnsupportedError
from opkiln.dsl.notation import table
from opkiln.dsl.notation.operands import is_torch, plain
from opkiln.dsl.operators.sizes import shape_of
from opkiln.dsl.te.trace import call_declaring
from opkiln.dsl.te.tracing.state import DECLARING, users_line

# Every `Function.apply` goes through this class, even one that was bound to a name long before.
BASE: Any = torch.autograd.function._SingleLevelFunction


class _Context(torch.autograd.function.FunctionCtx):
    to_save: tuple[Any, ...] = ()
    non_differentiable: tuple[Any, ...] = ()
    dirty_tensors: tuple[Any, ...] = ()
    saved_tensors: tuple[Any, ...] = ()

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(map(_is_floating, args))


def apply(kind: Any, *args: Any, **options: Any) -> Any:
    """Serve as `Function.apply`, which would run `forward` on `te` tensors and drop `backward`."""
    if DECLARING.get() is None or not any(isinstance(a, te.Tensor) for a in args):
        return super(BASE, kind).apply(*args, **options)
    args = tuple(plain(a) if is_torch(a) and a.requires_grad else a for a in args)  # it refuses
    context, inputs = _Context(args), [_fixed(a) for a in args if _is_floating(a)]
    with torch.no_grad():
        if torch.autograd.function._is_setup_context_defined(kind.setup_context):
            kind.setup_context(context, args, result := kind.forward(*args, **options))
        else:
            result = kind.forward(context, *args, **options)
    if context.dirty_tensors:
        raise UnsupportedError(
            f"{kind.__name__} calls mark_dirty; make it return a new tensor ({users_line()})"
        )
    returned = result if isinstance(result, tuple) else (result,)
    values = [plain(y) if is_torch(y) or isinstance(y, te.TensorSlice) else y for y in returned]
    places = [
        i
        for i, y in enumerate(values)
        if _is_floating(y) and not any(returned[i] is other for other in context.non_differentiable)
    ]

    def backward(*heads: te.Tensor) -> list[Any]:
        given = [y.new_zeros(y.shape) if isinstance(y, te.Tensor) else None for y in values]
        for place, head in zip(places, heads, strict=True):
            given[place] = table.call("clone", head)
        is_vjp = kind.backward is torch.autograd.Function.backward
        found = (kind.vjp if is_vjp else kind.backward)(context, *given)
        found = found if isinstance(found, tuple) else (found,)
        if len(found) < len(args):
            raise ArgumentError(
                f"{kind.__name__}.backward returned {len(found)} gradients for {len(args)} inputs"
            )
        wanted = [g for g, needs in zip(found, context.needs_input_grad, strict=False) if needs]
        return [None if g is None else _fitted(g, x) for g, x in zip(wanted, inputs, strict=True)]

    marked = marks.with_gradient(
        inputs, [_fixed(values[i]) for i in places], lambda h: call_declaring(backward, h, {})
    )
    outputs = [marks.stop_gradient(y) if _is_floating(y) else y for y in values]
    for place, y in zip(places, marked, strict=True):
        outputs[place] = table.as_autograd_has_it(y)
    # A saved output takes part in a second derivative, as a saved input does.
    known = {id(y): output for y, output in zip(returned, outputs, strict=True)}
    known |= {id(a): a for a in args}
    context.saved_tensors = tuple(_fixed(known.get(id(t), t)) for t in context.to_save)
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def _is_floating(value: Any) -> bool:
    return isinstance(value, te.Tensor) and str(value.dtype) in FLOATS


def _fixed(value: Any) -> Any:
    """Return another object for a tensor, which no in-place method will change."""
    return value.op.output(value.value_index) if isinstance(value, te.Tensor) else value


def _fitted(gradient: Any, x: te.Tensor) -> te.Tensor:
    """Return a gradient in the shape and the dtype of `x`, as autograd makes it."""
    summed = table.call("Tensor.sum_to_size", gradient, shape_of(x))
    return table.call("Tensor.type_as", summed, x)
