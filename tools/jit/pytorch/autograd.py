"""A function's call as autograd and `torch.func` see it.

Each derivative, and each batch, is one more such call, so they nest to any depth.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd import forward_ad

from opkiln.dsl.autodiff.joint import Label
from opkiln.dsl.errors import ExecutionError
from opkiln.dsl.te.trace import name_of
from opkiln.tools.jit import derived as derive
from opkiln.tools.jit.function import describe
from opkiln.tools.jit.pytorch.keys import derived, record
from opkiln.tools.jit.pytorch.launch import Launch, Replay, form_of, repeat
from opkiln.tools.jit.specializer import Declarations, Specializer, remember
from opkiln.tools.runtime.torch_tensors import is_observed

Tensors = Sequence[torch.Tensor]


@dataclass(slots=True)
class _Forward:
    """What a forward pass decided. Its backward pass follows that, and so do passes like it."""

    declarations: Declarations
    wrt: tuple[int, ...]
    labels: tuple[Label, ...]  # of what it saves
    floating: list[bool]  # for each output
    launch: Launch | None = None
    # The latest backward pass, for each set of outputs that had heads.
    backwards: dict[tuple[int, ...], Replay | None] = field(default_factory=dict)


def apply(function: Specializer, tensors: Tensors) -> Tensors:
    """Return the outputs of `function`. The dispatcher is left out where nothing could tell."""
    if is_observed(tensors):
        return torch.ops.opkiln.call.default(tensors, record(function).key)
    return apply_unobserved(function, tensors)


def apply_unobserved(function: Specializer, tensors: Tensors) -> Tensors:
    return (
        _recorded(function, tensors, may_repeat=True)
        or repeat(function, tensors)
        or _dispatch(function, tensors)
    )


def with_autograd(function: Specializer, tensors: Tensors) -> Tensors:
    """Return the outputs of `function`, as the operator's kernel for autograd."""
    return _recorded(function, tensors, may_repeat=False) or _dispatch(function, tensors)


def _recorded(function: Specializer, tensors: Tensors, *, may_repeat: bool) -> Tensors | None:
    """Return the outputs with their history, or None if no input needs a derivative."""
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        return Transformable.apply(function, *tensors)
    if not torch.is_grad_enabled():
        return None
    if not (wrt := tuple([i for i, tensor in enumerate(tensors) if tensor.requires_grad])):
        return None
    function.refresh()
    known = function.passes.get((form_of(tensors), wrt)) if may_repeat else None
    if known and (addresses := known.launch.addresses(tensors)):
        return _apply_to_plain((function, known, addresses), *tensors)
    return _Differentiable.apply((function, None, None), *tensors)


def _dispatch(function: Specializer, tensors: Tensors) -> Tensors:
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.opkiln.call.default(tensors, record(function).key)


def _forward(function: Specializer, tensors: Tensors) -> tuple[torch.Tensor, ...]:
    outputs = None if is_observed(tensors) else repeat(function, tensors)
    return tuple(outputs or _dispatch(function, tensors))


def _first_forward(
    function: Specializer, tensors: Tensors, wrt: tuple[int, ...]
) -> tuple[Tensors, _Forward]:
    """Return the outputs and then what is saved, and the decisions, kept for the next pass."""
    labels = _worth_saving(function, tensors, wrt)
    runner = derived(function, derive.saving, wrt, labels) if labels else function
    results = _forward(runner, tensors)
    if labels:
        record(function).single = function.declaration(*describe(tensors)).single
    form = None if is_observed(tensors) else form_of(tensors)
    floating = _floating(results[: len(results) - len(labels)])
    made = _Forward(function.declarations, wrt, labels, floating, runner.launches.get(form))
    if made.launch:
        remember(function.passes, (form, wrt), made)
    return results, made


def _floating(outputs: Tensors) -> list[bool]:
    return [tensor.is_floating_point() for tensor in outputs]


def _save(ctx: Any, function: Specializer, forward: _Forward, *tensors: torch.Tensor) -> None:
    ctx.save_for_backward(*tensors)
    ctx.function, ctx.forward = function, forward
    # A head of zeros for an unused output would turn an infinite slope of it into NaN.
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *heads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    forward, results = ctx.forward, [None] * len(ctx.needs_input_grad)
    used = {i: _dense(h) for i, h in enumerate(heads) if h is not None and forward.floating[i]}
    if not used:
        return tuple(results)
    kept = ctx.saved_tensors  # once only: activation checkpointing refuses a second look
    inputs, saved = kept[: len(results) - 1], kept[len(results) - 1 :]
    is_plain = not torch.is_grad_enabled() and forward_ad._current_level < 0
    replay = forward.backwards.get(tuple(used)) if is_plain else None
    if not (gradients := replay and replay([*inputs, *used.values(), *saved])):
        gradients = _gradients(ctx.function, forward, inputs, used, saved)
    for position, gradient in zip(forward.wrt, gradients):  # noqa: B905
        results[position + 1] = gradient
    return tuple(results)


def _gradients(
    function: Specializer,
    forward: _Forward,
    inputs: Tensors,
    heads: dict[int, torch.Tensor],
    saved: Tensors,
) -> Tensors:
    _check_unchanged(function, forward, inputs)
    # What was saved has no history, so a gradient that needs one starts from the inputs.
    saved = () if torch.is_grad_enabled() else saved
    gradient = _gradient(function, forward, tuple(heads), bool(saved))
    tensors = [*inputs, *heads.values(), *saved]
    results = zip(forward.wrt, apply(gradient, tensors), strict=True)
    if forward.launch and not torch.is_grad_enabled():
        forward.backwards[tuple(heads)] = Replay.of(gradient, tensors)
    # A scalar on the host may meet tensors on a GPU.
    return [result if result.is_cpu else result.to(inputs[i].device) for i, result in results]


def _check_unchanged(function: Specializer, forward: _Forward, inputs: Tensors) -> None:
    function.refresh()
    if forward.declarations is not function.declarations and not function.declares_as_before(
        forward.declarations, *describe(inputs)
    ):
        raise ExecutionError(
            f"a value that {name_of(function.fn)} reads was changed between its forward and "
            "backward passes; change it after backward, or pass it as an attribute"
        )


def _gradient(
    function: Specializer, forward: _Forward, used: tuple[int, ...], takes_saved: bool
) -> Specializer:
    """Return the function of the inputs, the heads of the outputs `used`, and what was saved."""
    if not takes_saved:
        return derived(function, derive.gradient, forward.wrt, used)
    how, count = (forward.wrt, forward.labels), len(forward.floating)
    outputs = (*used, *range(count, count + len(forward.labels)))
    saver = derived(function, derive.saving, *how)
    return derived(saver, derive.gradient_from_saved, *how, outputs)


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
    def forward(ctx: Any, call: tuple[Specializer, Any, Any], *tensors: torch.Tensor) -> Tensors:
        """Run a function. If an earlier pass is to be repeated, `call` has it and the addresses."""
        function, forward, addresses = call
        if forward:
            results = forward.launch(addresses)
        else:
            results, forward = _first_forward(function, tensors, _wanted(ctx))
        count = len(forward.floating)
        _save(ctx, function, forward, *tensors, *results[count:])
        return tuple(results[:count])


# This leaves out `apply`'s Python, which only unwraps the tensors of `torch.func`.
_apply_to_plain = super(torch.autograd.Function, _Differentiable).apply


class Transformable(torch.autograd.Function):
    """The call under forward-mode differentiation and the transforms of `torch.func`."""

    backward = staticmethod(_backward)

    @staticmethod
    def forward(function: Specializer, *tensors: torch.Tensor) -> Tensors:
        return _forward(function, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        forward = _Forward(inputs[0].declarations, _wanted(ctx), (), _floating(output))
        _save(ctx, inputs[0], forward, *inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        given = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
        if not any(floating := ctx.forward.floating):
            return (None,) * len(floating)
        # PyTorch turns forward mode off here, so an outer jvp would take this one for a constant.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [forward_ad.unpack_dual(t, level=0).primal for t in ctx.saved_tensors]
            pushed = derived(ctx.function, derive.tangent, tuple(given))
            results = iter(apply(pushed, [*primals, *given.values()]))
        return tuple(next(results) if is_floating else None for is_floating in floating)

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[int | None], function: Specializer, *tensors: torch.Tensor
    ) -> tuple[Tensors, int]:
        pairs = list(zip(tensors, in_dims[1:], strict=True))
        batched = derived(function, derive.batched, *[dim is not None for _, dim in pairs])
        outputs = apply(batched, [t.movedim(dim, 0) if dim else t for t, dim in pairs])
        record(function).single = record(batched).single
        return tuple(outputs), 0
