"""The table of ONNX's operators.

An entry takes a node's inputs by position and its attributes by keyword, so an attribute that it
does not name is refused. A parameter's annotation says in which form it wants an input.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeVar, get_args

from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.te.tracing.templates import traced_once
from opkiln.tools.models.onnx import values

Function = TypeVar("Function", bound=Callable[..., Any])

Tensor = Annotated[Any, values.tensor]
Fixed = Annotated[Any, values.fixed]  # numbers and sizes
Operand = Annotated[Any, values.operand]  # a tensor, unless it is quantised
Value = Any  # as it comes
_CONVERSIONS = (values.tensor, values.fixed, values.operand)

OPERATORS: dict[str, Callable[..., Any]] = {}
# For a node whose inputs are all known at import. An entry may return NotImplemented.
FOLDS: dict[str, Callable[..., Any]] = {}
# These are declared by the function that ONNX defines them with.
BY_DEFINITION = (
    *("Attention", "CenterCropPad", "DynamicQuantizeLinear", "GeGLU", "GroupNormalization"),
    *("MeanVarianceNormalization", "RMSNormalization", "RotaryEmbedding", "Shrink", "SwiGLU"),
    "Swish",
)
# The graph's reader handles these itself.
STRUCTURAL = ("If",)


def _enter(table: dict[str, Any], names: str) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        assert table.keys().isdisjoint(names.split()), names
        table.update(dict.fromkeys(names.split(), function))
        return function

    return enter


def define(names: str) -> Callable[[Function], Function]:
    return _enter(OPERATORS, names)


def fold(names: str) -> Callable[[Function], Function]:
    return _enter(FOLDS, names)


_signature = functools.cache(inspect.signature)


@functools.cache
def forms(function: Callable[..., Any], count: int) -> list[Callable[[Any], Any] | None]:
    """Return the conversion, if any, that each of `count` inputs gets."""
    found: list[Any] = []
    for parameter in _signature(function).parameters.values():
        conversion = (get_args(parameter.annotation) or [None])[-1]
        repeats = count if parameter.kind is parameter.VAR_POSITIONAL else 1
        found += [conversion if conversion in _CONVERSIONS else None] * repeats
    return [*found, *[None] * count][:count]


def apply(
    kind: str, inputs: Sequence[Any], attributes: Mapping[str, Any], context: Mapping[str, Any]
) -> Any:
    """Declare a node of the operator `kind`."""
    return traced_once(OPERATORS[kind], *arguments(OPERATORS[kind], inputs, attributes, context))


def arguments(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    attributes: Mapping[str, Any],
    context: Mapping[str, Any],
) -> tuple[list[Any], dict[str, Any]]:
    """Return the inputs and options for a call of an entry.

    It gets those of `context` that it names: `opset` and `outputs`, a count.
    """
    parameters = _signature(function).parameters
    options = {name: value for name, value in context.items() if name in parameters}
    _check_fit(function, len(inputs), tuple(attributes), tuple(options))
    converted = [
        x if x is None or form is None else form(x)
        for x, form in zip(inputs, forms(function, len(inputs)), strict=True)
    ]
    return converted, {**attributes, **options}


@functools.lru_cache(1024)
def _check_fit(
    function: Callable[..., Any], inputs: int, attributes: Sequence[str], options: Sequence[str]
) -> None:
    try:
        _signature(function).bind(
            *range(inputs), **dict.fromkeys(attributes), **dict.fromkeys(options)
        )
    except TypeError as error:
        raise UnsupportedError(f"its inputs and attributes do not fit: {error}") from None
