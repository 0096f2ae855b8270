"""An op on torch tensors is a call of the `torch.library` operator `opkiln::call`.

Its arguments are the tensors and a key, which stands for the op and its attributes. The backward
pass is one more call of the same operator, so gradients of any order work.
"""

import functools
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from opkiln.dsl.errors import ArgumentTypeError, ExecutionError, UnsupportedError
from opkiln.dsl.te.trace import as_outputs, name_of
from opkiln.tools.jit.backward import backward_of
from opkiln.tools.jit.function import Function, describe, scalar_slots, specializer, split
from opkiln.tools.jit.pytorch.fake import fake_outputs
from opkiln.tools.jit.scalars import Slot, scalar_dtype
from opkiln.tools.jit.specializer import Specializer
from opkiln.tools.jit.template import Template, freeze
from opkiln.tools.runtime.arrays import dtype_name
from opkiln.tools.runtime.caller import call_directly
from opkiln.tools.runtime.dynamo import (
    Constant,
    as_constant,
    from_constant,
    outside_the_graph,
    untraced,
)
from opkiln.tools.runtime.torch_tensors import as_tensor, raise_if_wrapped

_Positions = tuple[int, ...]


@dataclass
class _Record:
    """The bridge's state for one `Specializer`."""

    key: str
    single: bool = False  # known once the function has run or been traced
    gradients: dict[tuple[_Positions, _Positions], Specializer] = field(default_factory=dict)


_functions: weakref.WeakValueDictionary[str, Specializer] = weakref.WeakValueDictionary()
# A compiled graph may run at any time, and tells nobody when it is dropped.
_compiled: set[Specializer] = set()


def call(
    op: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    template: Template,
    given: list[Any],
) -> Any:
    """Return `op(*args, **kwargs)`, where some of the tensors `given` is torch's.

    torch.compile traces this.
    """
    if torch.compiler.is_compiling():
        return _call_compiling(op, args, kwargs, given)
    if slots := scalar_slots(op, args, kwargs):
        template, given = split(args, kwargs, slots, _scalar)
    tensors = _operands(given)
    # PyTorch would take the operator's tangent for zero.
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise UnsupportedError(f"{op.__name__} has no forward-mode derivative; use backward")
    function = specializer(op, template)
    record = _record(function)
    try:
        outputs = _call_eagerly(tensors, record.key)
    except (TypeError, RuntimeError) as error:
        raise_if_wrapped(error, tensors)
        raise
    return outputs[0] if record.single else tuple(outputs)


def _call_compiling(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], given: list[Any]
) -> Any:
    arguments: list[tuple[Slot, Any]] = [*enumerate(args), *kwargs.items()]
    slots = _known_slots(as_constant(op), tuple([(slot, _zero_like(v)) for slot, v in arguments]))
    if torch.compiler.is_dynamo_compiling():
        # The value of a run-time scalar is no part of the graph.
        constant = as_constant([(s, _zero_like(v) if s in slots else v) for s, v in arguments])
        if constant is None:
            return outside_the_graph(op, args, kwargs)
        key = _key_of_call(as_constant(op), constant, slots)
    else:  # torch.export runs this code as it is
        key = _lasting_key(op, split(args, kwargs, slots, _scalar)[0])
    given = split(args, kwargs, slots, _scalar)[1] if slots else given
    outputs = torch.ops.opkiln.call.default(_operands(given), key)
    return outputs[0] if _is_single(key) else tuple(outputs)


def _operands(given: Sequence[Any]) -> list[torch.Tensor]:
    tensors = [t if isinstance(t, torch.Tensor) else _from_array(t) for t in given]
    device = "cuda" if any(t.is_cuda for t in tensors) else "cpu"
    return _promoted(tensors, device) if torch.is_autocast_enabled(device) else tensors


def _call_eagerly(tensors: Sequence[torch.Tensor], key: str) -> Sequence[torch.Tensor]:
    """Call the operator as its autograd kernel would, less the costly handling of lists."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        if torch._C._are_functorch_transforms_active():
            raise UnsupportedError(
                "an opkiln op cannot be differentiated by torch.func; use backward"
            )
        if torch.jit.is_tracing():  # a trace must hold the operator, and no Python function
            return torch.ops.opkiln.call.default(tensors, key)
        return _Differentiable.apply(key, *tensors)
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.opkiln.call.default(tensors, key)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, key: str, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = _call_eagerly(tensors, key)
        _save(ctx, (tensors, key), outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *heads: torch.Tensor | None) -> tuple[Any, ...]:
        return None, *_gradients(ctx, heads, ctx.needs_input_grad[1:])


def _record(function: Specializer) -> _Record:
    if function.bridge is None:
        # PyTorch stores compiled graphs on disk, keys and all, so no key may ever be used twice.
        record = _Record(f"{name_of(function.fn)}#{uuid.uuid4().hex}")
        _functions[record.key] = function
        function.bridge = record
    return function.bridge


def _gradient(function: Specializer, wrt: _Positions, used: _Positions, count: int) -> Specializer:
    """Return the backward pass for `wrt`, of `count` tensors: inputs, then heads of `used`."""
    gradients = _record(function).gradients
    if (wrt, used) not in gradients:
        template = freeze((tuple(np.empty(0) for _ in range(count)), {}), [])
        backward = backward_of(_selected(function.fn, used), wrt, with_outputs=False)
        gradient = Function(backward, function.dynamic)
        gradients.setdefault((wrt, used), specializer(gradient, template))
    return gradients[wrt, used]


def _selected(fn: Callable[..., Any], positions: _Positions) -> Callable[..., Any]:
    @functools.wraps(fn)
    def selection(*tensors: Any) -> Any:
        outputs = as_outputs(fn, fn(*tensors))
        return tuple(outputs[position] for position in positions)

    return selection


def _zero_like(value: Any) -> Any:
    """Return a constant of the same type for a number, whose value may be symbolic, else None."""
    if isinstance(value, bool):
        return False
    return 0 if isinstance(value, int) else 0.0 if isinstance(value, float) else None


def _unslotted(arguments: Sequence[tuple[Slot, Any]]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = tuple(value for slot, value in arguments if isinstance(slot, int))
    return args, {slot: value for slot, value in arguments if isinstance(slot, str)}


@untraced
def _known_slots(op: Constant | None, zeros: Sequence[tuple[Slot, Any]]) -> tuple[Slot, ...]:
    return scalar_slots(from_constant(op), *_unslotted(zeros), may_trace=False)


@untraced
def _key_of_call(op: Constant | None, arguments: Constant, slots: Sequence[Slot]) -> str:
    template, _ = split(*_unslotted(from_constant(arguments)), slots, _scalar)
    return _lasting_key(from_constant(op), template)


def _lasting_key(op: Function, template: Template) -> str:
    function = specializer(op, template)
    _compiled.add(function)
    return _record(function).key


@untraced
def _is_single(key: str) -> bool:
    return _record(_functions[key]).single


def _scalar(number: Any, tensors: Sequence[Any]) -> torch.Tensor:
    return torch.scalar_tensor(number, dtype=getattr(torch, scalar_dtype(number, tensors)))


def _from_array(array: Any) -> torch.Tensor:
    if not isinstance(array, np.ndarray):
        raise ArgumentTypeError(
            f"a {type(array).__name__} cannot be mixed with torch tensors in one call"
        )
    return as_tensor(array, "an input", dtype_name(array))


def _promoted(tensors: Sequence[torch.Tensor], device: str) -> list[torch.Tensor]:
    """Return `tensors` in the widest type that autocast has mixed, as PyTorch's ops do."""
    lowered = torch.get_autocast_dtype(device)
    if not any(t.dtype == torch.float32 and t.dim() > 0 for t in tensors):
        return list(tensors)
    return [t.float() if t.dtype == lowered else t for t in tensors]


def _lookup(key: str) -> Specializer:
    if key not in _functions:
        raise ExecutionError(
            f"the operator {key} is not known to this process; a graph that calls an opkiln op "
            "runs only in the process that traced it"
        )
    return _functions[key]


def _run(inputs: Sequence[torch.Tensor], key: str) -> list[torch.Tensor]:
    function = _lookup(key)
    torch.get_num_threads()  # makes a new thread's OpenMP team take PyTorch's size
    choose = function.gpu_kernel if any(t.is_cuda for t in inputs) else function.kernel
    result = call_directly(choose(*describe(inputs)), inputs)
    single = _record(function).single = not isinstance(result, tuple)
    return [result] if single else list(result)


def _run_fake(inputs: Sequence[torch.Tensor], key: str) -> list[torch.Tensor]:
    function = _lookup(key)
    function.refresh()
    outputs, _record(function).single = fake_outputs(function.fn, inputs)
    return outputs


def _save(ctx: Any, inputs: tuple[Sequence[torch.Tensor], str], output: Any) -> None:
    tensors, key = inputs
    ctx.save_for_backward(*tensors)
    ctx.function = _lookup(key)
    ctx.declarations = ctx.function.declarations
    # A head of zeros for an unused output would turn an infinite slope of it into NaN.
    ctx.set_materialize_grads(False)
    ctx.floating = [tensor.is_floating_point() for tensor in output]


def _backward(ctx: Any, heads: Sequence[torch.Tensor | None]) -> tuple[list[Any], None]:
    return _gradients(ctx, heads, ctx.needs_input_grad[0]), None


def _gradients(ctx: Any, heads: Sequence[torch.Tensor | None], needed: Sequence[bool]) -> list[Any]:
    used = {i: head for i, head in enumerate(heads) if head is not None and ctx.floating[i]}
    if not used:
        return [None] * len(needed)
    inputs = ctx.saved_tensors  # once only: activation checkpointing refuses a second look
    if not ctx.function.declares_as_before(ctx.declarations, *describe(inputs)):
        raise ExecutionError(
            f"a value that {name_of(ctx.function.fn)} reads was changed between its forward and "
            "backward passes; change it after backward, or pass it as an attribute"
        )
    wrt = tuple(position for position, is_needed in enumerate(needed) if is_needed)
    # An embedding may hand back a sparse head.
    tensors = [*inputs, *(h if h.layout is torch.strided else h.to_dense() for h in used.values())]
    gradient = _gradient(ctx.function, wrt, tuple(used), len(tensors))
    gradients = iter(_call_eagerly(tensors, _record(gradient).key))
    pairs = zip(inputs, needed, strict=True)
    # A scalar on the host may meet tensors on a GPU.
    return [next(gradients).to(t.device) if is_needed else None for t, is_needed in pairs]


torch.library.define(
    "opkiln::call", "(Tensor[] inputs, str key) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag
)
torch.library.impl("opkiln::call", "default", _run)
torch.library.register_fake("opkiln::call", _run_fake)
torch.library.register_autograd("opkiln::call", _backward, setup_context=_save)
