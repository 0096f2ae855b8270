"""A function's call as autograd and `torch.func` see it.

Each derivative, and each batch, is one more such call, so they nest to any depth.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from opkiln.dsl.autodiff.joint import Label
from opkiln.dsl.errors import ExecutionError
from opkiln.dsl.te.trace import name_of
from opkiln.tools.jit import derived as derive
from opkiln.tools.jit.function import describe
from opkiln.tools.jit.pytorch.keys import derived, record
from opkiln.tools.jit.pytorch.launch import repeat
from opkiln.tools.jit.specializer import Specializer
from opkiln.tools.runtime.torch_tensors import is_observed

Tensors = Sequence[torch.Tensor]


def apply(function: Specializer, tensors: Tensors) -> Tensors:
    """Return the outputs of `function`. The dispatcher is left out where nothing could tell."""
    if is_observed(tensors):
        return torch.ops.opkiln.call.default(tensors, record(function).key)
    return apply_unobserved(function, tensors)


def apply_unobserved(function: Specializer, tensors: Tensors) -> Tensors:
    return _recorded(function, tensors) or repeat(function, tensors) or _dispatch(function, tensors)


def with_autograd(function: Specializer, tensors: Tensors) -> Tensors:
    """Return the outputs of `function`, as the operator's kernel for autograd."""
    return _recorded(function, tensors) or _dispatch(function, tensors)


def _recorded(function: Specializer, tensors: Tensors) -> Tensors | None:
    """Return the outputs with their history, or None if no input needs a derivative."""
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        return Transformable.apply(function, *tensors)
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return _Differentiable.apply(function, *tensors)
    return None


def _dispatch(function: Specializer, tensors: Tensors) -> Tensors:
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.opkiln.call.default(tensors, record(function).key)


def _forward(function: Specializer, tensors: Tensors) -> tuple[torch.Tensor, ...]:
    outputs = None if is_observed(tensors) else repeat(function, tensors)
    return tuple(outputs or _dispatch(function, tensors))


def _save(ctx: Any, function: Specializer, tensors: Tensors, outputs: Tensors) -> None:
    ctx.save_for_backward(*tensors)
    ctx.function, ctx.declarations, ctx.labels = function, function.declarations, ()
    # A head of zeros for an unused output would turn an infinite slope of it into NaN.
    ctx.set_materialize_grads(False)
    ctx.floating = [tensor.is_floating_point() for tensor in outputs]


def _backward(ctx: Any, *heads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    function, needed = ctx.function, ctx.needs_input_grad[1:]
    used = {i: head for i, head in enumerate(heads) if head is not None and ctx.floating[i]}
    results: list[torch.Tensor | None] = [None] * len(needed)
    if not used:
        return None, *results
    kept = ctx.saved_tensors  # once only: activation checkpointing refuses a second look
    inputs, saved = kept[: len(needed)], kept[len(needed) :]
    function.refresh()
    if ctx.declarations is not function.declarations and not function.declares_as_before(
        ctx.declarations, *describe(inputs)
    ):
        raise ExecutionError(
            f"a value that {name_of(function.fn)} reads was changed between its forward and "
            "backward passes; change it after backward, or pass it as an attribute"
        )
    wrt = _wanted(ctx)
    given = [*inputs, *map(_dense, used.values())]
    # What was saved has no history, so a gradient that needs one starts from the inputs.
    if saved and not torch.is_grad_enabled():
        saver = derived(function, derive.saving, *(how := (wrt, ctx.labels)))
        outputs = (*used, *range(len(heads), len(heads) + len(saved)))
        gradients = apply(
            derived(saver, derive.gradient_from_saved, *how, outputs), [*given, *saved]
        )
    else:
        gradients = apply(derived(function, derive.gradient, wrt, tuple(used)), given)
    for position, gradient in zip(wrt, gradients, strict=True):
        # A scalar on the host may meet tensors on a GPU.
        results[position] = gradient if gradient.is_cpu else gradient.to(inputs[position].device)
    return None, *results


def _wanted(ctx: Any) -> tuple[int, ...]:
    """Return the positions of the inputs that need a gradient."""
    return tuple([i for i, is_needed in enumerate(ctx.needs_input_grad, -1) if is_needed])


def _worth_saving(function: Specializer, tensors: Tensors, wrt: Sequence[int]) -> tuple[Label, ...]:
    """Return what to save. Sizes that are symbols may stand for shapes with other stages."""
    if is_observed(tensors) and any(
        tensor.is_nested or not all(isinstance(size, int) for size in tensor.shape)
        for tensor in tensors
    ):
        return ()
    return function.worth_saving(*describe(tensors), wrt)


def _dense(head: torch.Tensor) -> torch.Tensor:
    """Return a head that holds each element. An embedding's is sparse, and a sum's broadcast."""
    if head.layout is not torch.strided:
        return head.to_dense()
    return head.contiguous() if type(head) is torch.Tensor and 0 in head.stride() else head


class _Differentiable(torch.autograd.Function):
    """The call under plain backward. PyTorch applies this form of a function most quickly."""

    backward = staticmethod(_backward)

    @staticmethod
    def forward(ctx: Any, function: Specializer, *tensors: torch.Tensor) -> Tensors:
        wrt = _wanted(ctx)
        if not (labels := _worth_saving(function, tensors, wrt)):
            outputs = _forward(function, tensors)
            _save(ctx, function, tensors, outputs)
            return outputs
        results = _forward(derived(function, derive.saving, wrt, labels), tensors)
        outputs, saved = results[: -len(labels)], results[-len(labels) :]
        record(function).single = function.declaration(*describe(tensors)).single
        _save(ctx, function, [*tensors, *saved], outputs)
        ctx.labels = labels
        return outputs


class Transformable(torch.autograd.Function):
    """The call under forward-mode differentiation and the transforms of `torch.func`."""

    backward = staticmethod(_backward)

    @staticmethod
    def forward(function: Specializer, *tensors: torch.Tensor) -> Tensors:
        return _forward(function, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        _save(ctx, inputs[0], inputs[1:], output)
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        given = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
        if not any(ctx.floating):
            return (None,) * len(ctx.floating)
        # PyTorch turns forward mode off here, so an outer jvp would take this one for a constant.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [forward_ad.unpack_dual(t, level=0).primal for t in ctx.saved_tensors]
            pushed = derived(ctx.function, derive.tangent, tuple(given))
            results = iter(apply(pushed, [*primals, *given.values()]))
        return tuple(next(results) if is_floating else None for is_floating in ctx.floating)

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[int | None], function: Specializer, *tensors: torch.Tensor
    ) -> tuple[Tensors, int]:
        pairs = list(zip(tensors, in_dims[1:], strict=True))
        batched = derived(function, derive.batched, *[dim is not None for _, dim in pairs])
        outputs = apply(batched, [t.movedim(dim, 0) if dim else t for t, dim in pairs])
        record(function).single = record(batched).single
        return tuple(outputs), 0
