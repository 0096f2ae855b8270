"""Turn the call of an op on torch tensors into a function and its operands.

torch.compile traces this module. What it cannot follow is in the functions marked `untraced`.
"""

import contextlib
import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from opkiln.dsl.dtypes import SUPPORTED
from opkiln.dsl.errors import ArgumentTypeError
from opkiln.tools.jit.derived import in_format
from opkiln.tools.jit.function import (
    TEMPLATES_REMEMBERED,
    Function,
    describe,
    scalar_slots,
    specializer,
    split,
)
from opkiln.tools.jit.layouts import Order, Orders, inverse
from opkiln.tools.jit.lifting import OWNER, STATE, lifted
from opkiln.tools.jit.modules import named_tensors
from opkiln.tools.jit.pytorch.autograd import apply, apply_unobserved
from opkiln.tools.jit.pytorch.fake import fake_outputs
from opkiln.tools.jit.pytorch.keys import derived, lasting_key, lookup, record, stored_key
from opkiln.tools.jit.pytorch.operator import CALL
from opkiln.tools.jit.scalars import Slot, scalar_dtype
from opkiln.tools.jit.specializer import Specializer
from opkiln.tools.jit.template import Template, freeze_call
from opkiln.tools.runtime.arrays import dtype_name
from opkiln.tools.runtime.dynamo import (
    Constant,
    as_constant,
    from_constant,
    outside_the_graph,
    untraced,
)
from opkiln.tools.runtime.torch_tensors import as_tensor, is_observed, raise_if_wrapped

Modules = Sequence[tuple[Slot, Any]]
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled
_DTYPES = {getattr(torch, name) for name in SUPPORTED}


def call(
    op: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    template: Template,
    given: list[Any],
) -> Any:
    """Return `op(*args, **kwargs)`, where some of the tensors `given` is torch's.

    With none given, return None unless the op reads the tensors of a module.
    """
    if torch.compiler.is_compiling():
        return _call_compiling(op, args, kwargs, given, _modules(op, args, kwargs))
    try:
        function = op._plain_calls.get(template)
    except TypeError:  # an attribute such as a set
        function = None
    if function is None or _is_any_autocast_enabled() or is_observed(given):
        return _call_eagerly(op, args, kwargs, template, given)
    try:
        outputs = apply_unobserved(function, given)
    except (TypeError, RuntimeError) as error:
        raise_if_wrapped(error, given)
        raise
    return outputs[0] if function.bridge.single else tuple(outputs)


def _call_eagerly(
    op: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    template: Template,
    given: list[Any],
) -> Any:
    modules = _modules(op, args, kwargs)
    keeps_format, state = op._keeps_format, 0
    if modules:
        op, (args, kwargs) = lifted(op, modules), _with_state(args, kwargs, modules, given)
        state, given = len(kwargs[STATE][0]), []
        template = freeze_call(args, kwargs, given)
        if not given:
            return None
    if slots := scalar_slots(op, args, kwargs):
        template, given = split(args, kwargs, slots, _scalar)
    tensors, function = _operands(given), specializer(op, template)
    if state and not _detach_unread(function, tensors, state):
        return None
    if orders := _formats(tensors) if keeps_format else ():
        function, tensors = derived(function, in_format, orders), _to_storage(tensors, orders)
    try:
        outputs = apply(function, tensors)
    except (TypeError, RuntimeError) as error:
        raise_if_wrapped(error, tensors)
        raise
    if not (modules or slots or keeps_format or function.objects):
        _remember(op._plain_calls, template, function)
    outputs = _from_storage(outputs, orders) if orders else outputs
    return outputs[0] if function.bridge.single else tuple(outputs)


def _call_compiling(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], given: list[Any], modules: Modules
) -> Any:
    is_traced = torch.compiler.is_dynamo_compiling()
    # A compiled graph does not tell the operator that its tensors may be dual.
    is_dual = forward_ad._current_level >= 0 and not torch._C._are_functorch_transforms_active()
    if is_traced and (is_dual or not given):
        return outside_the_graph(op, args, kwargs)
    callee, (positional, named) = as_constant(op), _with_state(args, kwargs, modules, given)
    if modules:
        callee = _lifted(callee, tuple([(slot, id(module)) for slot, module in modules]))
    arguments: list[tuple[Slot, Any]] = [*enumerate(positional), *named.items()]
    slots = _known_slots(callee, tuple([(slot, _zero_like(v)) for slot, v in arguments]))
    template, given = split(positional, named, slots, _scalar)
    if is_traced:
        # The value of a run-time scalar is no part of the graph.
        constant = as_constant([(s, _zero_like(v) if s in slots else v) for s, v in arguments])
        if constant is None:
            return outside_the_graph(op, args, kwargs)
        key = _key_of_call(callee, constant, slots)
    elif given:  # torch.export runs this code as it is
        key = lasting_key(specializer(from_constant(callee), template))
    else:
        return None
    tensors = _operands(given)
    orders = _formats(tensors) if op._keeps_format else ()
    if orders:
        key, tensors = _key_in_format(key, orders), _to_storage(tensors, orders)
    is_exported = _is_exporting() if is_traced else _is_exporting_eagerly()
    outputs = _call_stored(tensors, key) if is_exported else CALL(tensors, key)
    outputs = _from_storage(outputs, orders) if orders else outputs
    return outputs[0] if _is_single(key) else tuple(outputs)


def _remember(
    calls: dict[Template, Specializer], template: Template, function: Specializer
) -> None:
    if len(calls) >= TEMPLATES_REMEMBERED:
        calls.clear()
    with contextlib.suppress(TypeError):
        calls[template] = function


def _operands(given: Sequence[Any]) -> list[torch.Tensor]:
    tensors, device = [], "cpu"
    for value in given:
        tensors.append(value if isinstance(value, torch.Tensor) else _from_array(value))
        device = "cuda" if tensors[-1].is_cuda else device
    return _promoted(tensors, device) if torch.is_autocast_enabled(device) else tensors


def _modules(op: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Modules:
    found: list[tuple[Slot, Any]] = [] if op._owner is None else [(OWNER, op._owner)]
    arguments: list[tuple[Slot, Any]] = [*enumerate(args), *kwargs.items()]
    for slot, value in arguments:
        if isinstance(value, torch.nn.Module):
            found.append((slot, value))
    return found


def _with_state(
    args: Sequence[Any], kwargs: Mapping[str, Any], modules: Modules, given: Sequence[Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Return the arguments of the op that `lifted` gives."""
    if not modules:
        return args, kwargs
    devices = [tensor.device.type for tensor in given if isinstance(tensor, torch.Tensor)]
    positions: dict[torch.Tensor, int] = {}
    places = {}
    for slot, module in modules:
        for name, tensor in named_tensors(module, str(slot)):
            # No kernel could read the others, but the declaration may ask for their shapes.
            is_near = not devices or tensor.device.type in devices
            if is_near and tensor.dtype in _DTYPES and tensor.layout == torch.strided:
                places[name] = positions.setdefault(tensor, len(positions))
    slots = [slot for slot, _ in modules]
    named = {name: None if name in slots else value for name, value in kwargs.items()}
    named[STATE] = list(positions), places
    return [None if i in slots else value for i, value in enumerate(args)], named


def _detach_unread(function: Specializer, tensors: list[torch.Tensor], count: int) -> bool:
    """Let no gradient reach those of the last `count` tensors that are not read.

    Return whether the call has any other tensor.
    """
    if type(tensors[0]) is not torch.Tensor and not all(
        type(size) is int for tensor in tensors for size in tensor.shape
    ):
        return True  # a symbolic size must not be fixed
    first = len(tensors) - count
    unread = [i for i in function.unread_inputs(*describe(tensors)) if i >= first]
    for position in unread:
        tensors[position] = tensors[position].detach()
    return len(unread) < len(tensors)


def _formats(tensors: Sequence[torch.Tensor]) -> Orders:
    """Return the order of the axes of each tensor, if some tensor is `channels_last`."""
    orders: list[Order] = []
    for t in tensors:
        is_last = t.dim() in (4, 5) and t.stride(1) == 1 and not t.is_contiguous()
        orders.append((0, *range(2, t.dim()), 1) if is_last else ())
    return tuple(orders) if max([len(order) for order in orders]) else ()


def _to_storage(tensors: Sequence[torch.Tensor], orders: Orders) -> list[torch.Tensor]:
    return [t.permute(orders[i]) if orders[i] else t for i, t in enumerate(tensors)]


def _from_storage(outputs: Sequence[torch.Tensor], orders: Orders) -> list[torch.Tensor]:
    back = inverse([order for order in orders if order][0])  # noqa: RUF015
    return [y.permute(back) if y.dim() == len(back) else y for y in outputs]


def _call_stored(tensors: Sequence[torch.Tensor], key: str) -> Sequence[torch.Tensor]:
    """Call the operator by a key that holds the declaration, for the sizes that are exported."""
    function = lookup(key)
    function.refresh()
    declaration = fake_outputs(function.fn, tensors)[1]
    record(function).single = declaration.single
    return CALL(tensors, stored_key(function, declaration))


def _is_exporting_eagerly() -> bool:
    # PyTorch 2.6 has no such question, and runs this code as it is for nothing but export.
    return getattr(torch.compiler, "is_exporting", lambda: True)()


@untraced
def _is_exporting() -> bool:
    """Return whether Dynamo traces for export, which will then trace into `_call_stored`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    torch.compiler.allow_in_graph(_call_stored)
    is_exporting = getattr(torch.compiler, "is_exporting", bool)
    return bool(is_exporting() or InstructionTranslator.current_tx().export)


def _zero_like(value: Any) -> Any:
    """Return a constant of the same type for a number, whose value may be symbolic, else None."""
    if isinstance(value, bool):
        return False
    return 0 if isinstance(value, int) else 0.0 if isinstance(value, float) else None


def _unslotted(arguments: Sequence[tuple[Slot, Any]]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = tuple(value for slot, value in arguments if isinstance(slot, int))
    return args, {slot: value for slot, value in arguments if isinstance(slot, str)}


@untraced
def _lifted(op: Constant | None, addresses: Sequence[tuple[Slot, int]]) -> Constant | None:
    modules = [(slot, ctypes.cast(address, ctypes.py_object).value) for slot, address in addresses]
    return as_constant(lifted(from_constant(op), modules))


@untraced
def _known_slots(op: Constant | None, zeros: Sequence[tuple[Slot, Any]]) -> tuple[Slot, ...]:
    return scalar_slots(from_constant(op), *_unslotted(zeros), may_trace=False)


@untraced
def _key_of_call(op: Constant | None, arguments: Constant, slots: Sequence[Slot]) -> str:
    template, _ = split(*_unslotted(from_constant(arguments)), slots, _scalar)
    return lasting_key(specializer(from_constant(op), template))


@untraced
def _key_in_format(key: str, orders: Orders) -> str:
    return lasting_key(derived(lookup(key), in_format, orders))


@untraced
def _is_single(key: str) -> bool:
    return record(lookup(key)).single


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
