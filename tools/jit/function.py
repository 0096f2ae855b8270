"""A declaration with its custom gradient and its kernels, and the reading of a call of it."""

import functools
import inspect
import itertools
import reprlib
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

import numpy as np
from tvm import te

from opkiln.dsl import marks
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError, Error
from opkiln.dsl.te.nodes import operations_in_order
from opkiln.dsl.te.trace import as_outputs, call_declaring, name_of, trace
from opkiln.tools.jit import scalars
from opkiln.tools.jit.chooser import Dynamic
from opkiln.tools.jit.modules import bound_to, owner_of, tensors_of
from opkiln.tools.jit.scalars import Slot
from opkiln.tools.jit.specializer import Specializer
from opkiln.tools.jit.template import (
    Scalar,
    Template,
    exact_key,
    freeze_call,
    part_at,
    paths_to_objects,
    tensors_in,
    thaw,
)
from opkiln.tools.runtime.arrays import dtype_name, is_number
from opkiln.tools.runtime.identity import HeldById

TEMPLATES_REMEMBERED = 64


class Function(HeldById):
    """The state of an `Op`, on which its calls on NumPy arrays and on torch tensors both work."""

    def __init__(
        self, fn: Callable[..., Any], dynamic: Dynamic | None, keeps_format: bool = False
    ) -> None:
        if not callable(fn):
            raise ArgumentTypeError(f"fn is {fn!r}; it must be a function of te.Tensors")
        functools.update_wrapper(self, fn, updated=())  # type: ignore[arg-type]
        self.__name__ = name_of(fn)
        self._fn = fn
        self._dynamic = _checked_dynamic(dynamic)
        self._keeps_format = keeps_format
        self._owner = owner_of(fn)
        code = fn.__code__ if isinstance(fn, FunctionType) else None
        self._is_method = code is not None and code.co_varnames[: code.co_argcount][:1] == ("self",)
        self._lifted: dict[Any, tuple[Function, Any]] = {}  # for calls with modules
        # The calls on torch tensors that have no module, run-time scalar or format to attend to.
        self._plain_calls: dict[Template, Specializer] = {}
        self._latest_attributes: dict[str, str] = {}
        self._vjp: Callable[..., Any] | None = None
        self._specializers = functools.lru_cache(TEMPLATES_REMEMBERED)(self._specialize)
        self._scalar_slots: dict[Any, tuple[Slot, ...]] = {}

    def _declare(self, args: Sequence[Any], kwargs: Mapping[str, Any], owner: Any = None) -> Any:
        """Return what a call declares. `owner` stands in for the function's own module."""
        inputs = tensors_in((args, kwargs))
        if not all(isinstance(tensor, te.Tensor) for tensor in inputs):
            raise ArgumentTypeError(
                f"{self.__name__} got both te.Tensors and arrays; make each array an input of "
                "the outer function, and fix it with `constants` if it never changes"
            )
        result = call_declaring(
            self._fn if owner is None else bound_to(self._fn, owner), args, kwargs
        )
        if (vjp := self._vjp) is None:
            return result
        if state := tensors_of([owner, *args, *kwargs.values()]):
            read = set(operations_in_order(as_outputs(self._fn, result)))
            inputs += [t for t in state if isinstance(t, te.Tensor) and t.op in read]
        single = isinstance(result, te.Tensor)
        attrs = _attributes(self._fn, vjp, args, kwargs)

        def pullback(heads: Sequence[te.Tensor]) -> Sequence[te.Tensor | None]:
            output, head = (outputs[0], heads[0]) if single else (tuple(outputs), tuple(heads))
            gradients = call_declaring(vjp, (tuple(inputs), output, head), attrs)
            return _checked_gradients(self.__name__, gradients, len(inputs))

        outputs = marks.with_gradient(inputs, as_outputs(self._fn, result), pullback)
        return outputs[0] if single else tuple(outputs)

    def _specialize(self, template: Template, *keys: Any) -> Specializer:
        """Return a new specializer. `keys` only tell apart templates that Python holds equal."""
        of_tensors = _of_tensors(self, template)
        objects = [(path, part_at(template, path)) for path in paths_to_objects(template)]
        before, self._latest_attributes = (
            self._latest_attributes,
            _shown_arguments(self._fn, template),
        )
        changes = [
            f"{name} went from {before[name]} to {text}"
            for name, text in self._latest_attributes.items()
            if before.get(name, text) != text
        ]
        return Specializer(of_tensors, self._dynamic, objects, ", ".join(changes[:3]))


def specializer(op: Function, template: Template) -> Specializer:
    """Return the kernels of `op` for calls that differ from this one only in their tensors."""
    try:
        found = op._specializers(template)
    except TypeError:  # an attribute such as a set; `build` still knows the declaration again
        return op._specialize(template)
    for path, first in found.objects:
        if part_at(template, path) is not first:
            # `==` may not tell it from the one that those kernels were declared with.
            return op._specializers(
                template, *[exact_key(part_at(template, p)) for p, _ in found.objects]
            )
    return found


def describe(arrays: Sequence[Any]) -> tuple[Any, Any]:
    """Return the shapes and the dtypes of `arrays`."""
    return tuple([array.shape for array in arrays]), tuple([dtype_name(a) for a in arrays])


def scalar_slots(
    op: Function, args: Sequence[Any], kwargs: Mapping[str, Any], may_trace: bool = True
) -> tuple[Slot, ...]:
    """Return the arguments of this call that are numbers standing for inputs of shape ()."""
    if not kwargs and not any(map(is_number, args)):
        return ()
    numbers = [(slot, type(v).__name__) for slot, v in enumerate(args) if is_number(v)]
    named = (
        [(slot, type(v).__name__) for slot, v in kwargs.items() if is_number(v)] if kwargs else []
    )
    if not numbers and not named:
        return ()
    if op._dynamic and (declared := tuple([s for s, _ in numbers if op._dynamic.get(s) == ()])):
        return declared
    key = (len(args), *numbers, *named)
    if key not in op._scalar_slots and may_trace:
        for slots in scalars.candidates(op._fn, dict([*enumerate(args), *kwargs.items()])):
            template, tensors = split(args, kwargs, slots, scalars.as_array)
            try:
                trace(_of_tensors(op, template), *describe(tensors))
            except Error:
                continue
            op._scalar_slots[key] = slots
            break
    return op._scalar_slots.get(key, ())


def split(
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    slots: Sequence[Slot],
    as_tensor: Callable[[Any, Sequence[Any]], Any],
) -> tuple[Template, list[Any]]:
    """Return a call's template and tensors. `as_tensor` converts the numbers in `slots`."""
    others = tensors_in((args, kwargs)) if slots else []

    def scalar(number: Any) -> Any:
        tensor, declared = as_tensor(number, others), scalars.declared_dtype(number, others)
        return tensor if dtype_name(tensor) == declared else Scalar(tensor, declared)

    positional = [scalar(v) if i in slots else v for i, v in enumerate(args)]
    named = {name: scalar(v) if name in slots else v for name, v in kwargs.items()}
    tensors: list[Any] = []
    return freeze_call(positional, named, tensors), tensors


def _of_tensors(op: Function, template: Template) -> Callable[..., Any]:
    """Return the declaration of calls with this template, as a function of their tensors."""

    def of_tensors(*tensors: te.Tensor) -> Any:
        return op._declare(*thaw(template, iter(tensors)))

    names = _tensor_names(op._fn, template)
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    of_tensors.__name__ = op.__name__
    of_tensors.__dict__["__signature__"] = inspect.Signature(parameters)
    return of_tensors


def _checked_dynamic(dynamic: Any) -> dict[Any, tuple[str | None, ...]]:
    if dynamic is None:
        return {}
    if not isinstance(dynamic, Mapping) or not all(
        isinstance(position, int)
        and position >= 0
        and isinstance(pattern, list | tuple)
        and all(name is None or (isinstance(name, str) and name) for name in pattern)
        for position, pattern in dynamic.items()
    ):
        raise ArgumentTypeError(
            f"dynamic is {dynamic!r}; it must map an input's position to a name or None for each "
            "of its axes, as in {0: ('n', None)}"
        )
    return {position: tuple(pattern) for position, pattern in dynamic.items()}


def _bind(fn: Callable[..., Any], args: Any, kwargs: Any) -> inspect.BoundArguments:
    signature = inspect.signature(fn)
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ArgumentTypeError(
            f"{name_of(fn)}({', '.join(signature.parameters)}) cannot take these arguments: {error}"
        ) from None


def _tensor_names(fn: Callable[..., Any], template: Template) -> list[str]:
    """Return the parameter that holds each tensor of a call, numbered if it holds several."""
    places = (np.array(position) for position in itertools.count())
    names: dict[int, str] = {}
    for parameter, value in _bind(fn, *thaw(template, places)).arguments.items():
        held = tensors_in(value)
        for rank, place in enumerate(held):
            name = parameter if place is value else f"{parameter}{rank}"
            while name in names.values():
                name += "_"
            names[int(place)] = name
    return [names[position] for position in range(len(names))]


def _shown_arguments(fn: Callable[..., Any], template: Template) -> dict[str, str]:
    """Return the arguments of a call as short texts, in which all tensors look alike."""
    bound = _bind(fn, *thaw(template, itertools.repeat(...)))
    bound.apply_defaults()
    return {
        name: reprlib.repr(value).replace("Ellipsis", "a tensor")
        for name, value in bound.arguments.items()
    }


def _attributes(
    fn: Callable[..., Any], vjp: Callable[..., Any], args: Any, kwargs: Any
) -> dict[str, Any]:
    """Return the attributes that a call gave, and the defaults of those that `vjp` can take."""
    bound = _bind(fn, args, kwargs)
    given = set(bound.arguments) - {"self"}
    taken = inspect.signature(vjp).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    bound.apply_defaults()
    attrs: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            attrs |= value
        elif kind is not inspect.Parameter.VAR_POSITIONAL and (
            name in given or name in taken or takes_any
        ):
            attrs[name] = value
    return {name: value for name, value in attrs.items() if not tensors_in(value)}


def _checked_gradients(name: str, gradients: Any, count: int) -> Sequence[te.Tensor | None]:
    if isinstance(gradients, te.Tensor):
        gradients = (gradients,)
    allowed = f"it must return a te.Tensor or None for each of {count} inputs"
    if not isinstance(gradients, list | tuple) or not all(
        gradient is None or isinstance(gradient, te.Tensor) for gradient in gradients
    ):
        raise ArgumentTypeError(f"the defvjp of {name} returned {gradients!r}; {allowed}")
    if len(gradients) != count:
        raise ArgumentError(f"the defvjp of {name} returned {len(gradients)} gradients; {allowed}")
    return gradients
