"""Tracing a function once for all its calls on tensors of the same types, as in a model's layers.

The first call runs on placeholders. Every call then gets copies of those operations, which the
reader makes into the very stages that tracing each call would give.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import ir, te, tirx

from opkiln.dsl import marks
from opkiln.dsl.te.copies import Copy, Output
from opkiln.dsl.te.nodes import each_tensor, operations_in_order, predecessors
from opkiln.dsl.te.tracing.guards import NotASize
from opkiln.dsl.te.tracing.state import current

_Place = tuple[Any, int]  # an operation, and one of its outputs


class _Unkeyed(Exception):
    """An argument that the function could tell from another with the same key."""


@dataclass(frozen=True)
class _Template:
    node: str
    parameters: list[_Place]
    operations: list[tuple[Any, list[_Place]]]  # in order, each with what it reads
    result: Any
    outputs: dict[int, tuple[_Place, Any, str, Hashable]]  # shape, dtype and type, by identity


def traced_once(
    function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """Return `function(*args, **options)`, which must depend on nothing else and change nothing.

    Only a declaration that goes straight to `read_pieces` may use this.
    """
    trace, tensors = current(), dict[_Place, tuple[int, te.Tensor]]()
    if trace.is_in_template:
        return function(*args, **options)
    try:
        key = function, bool(trace.node), _key([args, list(options.items())], tensors)
    except (_Unkeyed, NotASize):
        return function(*args, **options)
    if key not in trace.templates:
        trace.templates[key] = _template(function, args, options, tensors)
    if (template := trace.templates[key]) is None:
        return function(*args, **options)
    return _applied(template, [tensor for _, tensor in tensors.values()])


def _place(tensor: te.Tensor) -> _Place:
    return tensor.op, tensor.value_index


def _key(value: Any, tensors: dict[_Place, tuple[int, te.Tensor]]) -> Hashable:
    """Return what a function can know of `value`, and number the tensors in it."""
    if isinstance(value, te.Tensor):
        place = _place(value)
        number, _ = tensors.setdefault(place, (len(tensors), value))
        return number, current().types.get(place[0]) or _type_of(value)
    if type(value) is tuple or isinstance(value, list):
        return type(value), *(_key(part, tensors) for part in value)
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if isinstance(value, np.ndarray) and value.size <= 1 and value.dtype != object:
        return value.dtype, value.shape, value.tobytes()
    if type(value).__module__ == "torch" and not hasattr(value, "shape"):  # a dtype or a device
        return value
    if ir.is_prim_expr(value):
        return str(value.ty.dtype), _size(value)
    raise _Unkeyed


def _type_of(tensor: te.Tensor) -> Hashable:
    return str(tensor.dtype), *map(_size, tensor.shape)


def _size(size: Any) -> Hashable:
    guards = current().guards
    assert guards is not None
    return size.value if isinstance(size, tirx.IntImm) else guards.read(size)


def _template(
    function: Callable[..., Any],
    args: Sequence[Any],
    options: Mapping[str, Any],
    tensors: Mapping[_Place, tuple[int, te.Tensor]],
) -> _Template | None:
    """Trace the call. Return None unless it gives plain stages that read only its arguments."""
    trace = current()
    blanks = {
        place: te.placeholder(tensor.shape, tensor.dtype, place[0].name)
        for place, (_, tensor) in tensors.items()
    }
    blank_args, values = each_tensor([args, list(options.values())], lambda t: blanks[_place(t)])
    trace.is_in_template = True
    try:
        result = function(*blank_args, **dict(zip(options, values, strict=True)))
    finally:
        trace.is_in_template = False
    results = result if isinstance(result, list | tuple) else [result]
    if not all(isinstance(y, te.Tensor | None) for y in results):
        return None
    outputs = [y for y in results if y is not None]
    operations = list(operations_in_order(outputs, {blank.op for blank in blanks.values()}))
    if not all(isinstance(operation, te.ComputeOp) for operation in operations):
        return None
    return _Template(
        trace.node,
        list(map(_place, blanks.values())),
        [(operation, list(map(_place, predecessors(operation)))) for operation in operations],
        result,
        {id(y): (_place(y), y.shape, str(y.dtype), _type_of(y)) for y in outputs},
    )


def _applied(template: _Template, tensors: Sequence[te.Tensor]) -> Any:
    trace = current()
    given = dict(zip(template.parameters, tensors, strict=True))
    sources = {place: trace.aliases.get(tensor.op, tensor) for place, tensor in given.items()}
    texts = {template.node: trace.node, marks.HOLDS + template.node: marks.HOLDS + trace.node}
    copies: dict[Any, Copy] = {}
    for operation, reads in template.operations:
        inputs = {p: sources[p] if p in sources else Output(copies[p[0]], p[1]) for p in reads}
        copies[operation] = Copy(operation, inputs, texts)

    def alias(output: te.Tensor) -> te.Tensor:
        place, shape, dtype, kind = template.outputs[id(output)]
        if place not in given:
            given[place] = te.placeholder(shape, dtype, texts.get(place[0].name, place[0].name))
            operation = given[place].op
            trace.aliases[operation] = Output(copies[place[0]], place[1])
            trace.types[operation] = kind
        return given[place]

    return each_tensor(template.result, alias)
