"""An op whose arguments include modules, as a function of those modules' tensors too."""

import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm import te

from opkiln.dsl.errors import Error, UnsupportedError
from opkiln.dsl.te.nodes import operations_in_order
from opkiln.dsl.te.trace import as_outputs
from opkiln.tools.jit.function import Function
from opkiln.tools.jit.modules import Held, held, named_tensors, stand_ins
from opkiln.tools.jit.scalars import Slot
from opkiln.tools.jit.template import tensors_in

OWNER = ""  # the slot of the module that the op's function is, or is a method of
# The keyword that brings the tensors: a list of them, and by dotted name the place of each in it.
STATE = "module_tensor"


def lifted(op: Function, modules: Sequence[tuple[Slot, Any]]) -> Function:
    """Return `op` for these modules. It takes None in place of each, and the keyword `STATE`.

    Its kernels go when one of the modules does.
    """
    key, known = tuple([(slot, held(module)) for slot, module in modules]), op._lifted
    if key not in known:
        watchers = [weakref.ref(module, lambda _: known.pop(key, None)) for _, module in modules]
        known.setdefault(key, (Function(_with_state(op, key), op._dynamic), watchers))
    return known[key][0]


def _with_state(op: Function, modules: Sequence[tuple[Slot, Held]]) -> Callable[..., Any]:
    def declare(*args: Any, **kwargs: Any) -> Any:
        tensors, places = kwargs.pop(STATE)
        try:
            named = {name: tensors[place] for name, place in places.items()}
            result = _declare(op, twins := stand_ins(dict(modules), named), args, kwargs)
        except Error:
            if (result := _as_numbers(op, modules, args, kwargs)) is None:
                raise
            return result
        _refuse_updates(op, twins, named, tensors_in((args, kwargs)))
        if tensors and _placeholders(as_outputs(op._fn, result)).isdisjoint(_placeholders(tensors)):
            numbers = _as_numbers(op, modules, args, kwargs)
            return result if numbers is None else numbers
        return result

    signature = inspect.signature(op._fn)
    state = inspect.Parameter(STATE, inspect.Parameter.KEYWORD_ONLY)
    parameters = sorted([*signature.parameters.values(), state], key=lambda p: p.kind)
    declare.__name__ = op.__name__
    declare.__dict__["__signature__"] = signature.replace(parameters=parameters)
    return declare


def _refuse_updates(
    op: Function, twins: Mapping[Slot, Any], given: Mapping[str, Any], inputs: Sequence[te.Tensor]
) -> None:
    """Refuse a buffer that is made of the call's data or of its own past, as it would be lost.

    One that the next call can make again, such as a table of rotations, is only a cache.
    """
    for slot, twin in twins.items():
        for name, new in named_tensors(twin, str(slot)):
            old = given.get(name)
            if not isinstance(new, te.Tensor) or new is old:
                continue
            if _placeholders([new]) & _placeholders(inputs if old is None else [*inputs, old]):
                raise UnsupportedError(
                    f"{op.__name__} updates the buffer {name.partition('.')[2]}, but an op cannot "
                    "change its module; return the new value, and store it outside the op"
                )


def _as_numbers(
    op: Function,
    modules: Sequence[tuple[Slot, Held]],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """Return the declaration on the modules' real tensors, if it takes only numbers from them."""
    try:
        result = _declare(op, stand_ins(dict(modules), None), args, kwargs)
    except Error:
        return None
    if _placeholders(as_outputs(op._fn, result)) - _placeholders(tensors_in((args, kwargs))):
        return None  # a parameter would be a constant, and get no gradient
    for _, module in modules:
        module.is_read_as_numbers = True
    return result


def _declare(
    op: Function, twins: Mapping[Slot, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    positional = [twins.get(position, value) for position, value in enumerate(args)]
    named = {name: twins.get(name, value) for name, value in kwargs.items()}
    return op._declare(positional, named, twins.get(OWNER))


def _placeholders(tensors: Sequence[te.Tensor]) -> set[Any]:
    return {o for o in operations_in_order(tensors) if isinstance(o, te.PlaceholderOp)}
