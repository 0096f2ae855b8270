"""Declaring a graph, node by node."""

from collections import ChainMap, Counter
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper
from tvm import te

from opkiln.dsl.dtypes import SUPPORTED, numpy_dtype
from opkiln.dsl.errors import ArgumentError, UnsupportedError
from opkiln.dsl.operators.sizes import wide
from opkiln.dsl.process import cached_property
from opkiln.dsl.te.tracing.state import current
from opkiln.tools.models.declaring import Nodes, shown
from opkiln.tools.models.onnx import operators, patterns, reading, table, values  # noqa: F401
from opkiln.tools.models.onnx.reading import Source
from opkiln.tools.models.onnx.values import Sizes

_DEEPEST = 32  # functions and branches inside each other
_MOST_NODES = 200_000  # with each call of a function written out
_FAILED = object()  # the output of a node that could not be declared


@dataclass(frozen=True)
class _Scope:
    values: MutableMapping[str, Any]
    opset: int
    attributes: Mapping[str, Any] = field(default_factory=dict)  # of the function's call
    caller: str = ""  # the node that the nodes of a function's body are reported as
    depth: int = 0
    steps: dict[str, patterns.Step] = field(default_factory=dict)  # by first output
    readers: Counter[str] = field(default_factory=Counter)


def declare(source: Source, inputs: Mapping[str, te.Tensor]) -> Any:
    """Return the model's outputs, given a tensor for each input."""
    reader = _Reader(source)
    coded = {
        x.name: values.Codes(inputs[x.name], dtype)
        for x in source.model.graph.input
        if x.name in inputs and (dtype := reading.coded_type(x.type)) is not None
    }
    outputs = reader.graph(source.model.graph, _Scope({**inputs, **coded}, source.opset))
    return reader.nodes.finished(source.name, lambda: list(map(values.tensor, outputs)))


class _Reader:
    def __init__(self, source: Source) -> None:
        self.source, self.nodes, self.count = source, Nodes(), 0
        self.functions = {(f.domain, f.name, f.overload): f for f in source.model.functions}

    def graph(self, graph: Any, scope: _Scope) -> list[Any]:
        scope.values.update({t.name: self.source.array(t) for t in graph.initializer})
        return self._body(graph.node, [output.name for output in graph.output], scope)

    def _body(self, nodes: Sequence[Any], outputs: Sequence[str], scope: _Scope) -> list[Any]:
        self.count += len(nodes)
        if scope.depth > _DEEPEST or self.count > _MOST_NODES:
            raise UnsupportedError(
                f"a model may have {_MOST_NODES:,} nodes, in functions {_DEEPEST} deep"
            )
        scope.readers.update([*outputs, *(name for node in nodes for name in node.input)])
        for node in nodes:
            name = scope.caller or node.name or f"{node.op_type}:{''.join(node.output[:1])}"
            given = [self._value(x, scope) if x else None for x in node.input]
            while given and given[-1] is None:
                given.pop()
            results = None
            if not self._is_known(node):
                kind = ".".join(filter(None, map(shown, (node.domain, node.op_type))))
                self.nodes.refuse(name, kind, "this operator is not supported")
            elif not any(x is _FAILED for x in given):
                results = self._node(node, name, given, scope)
            results = results or [self._stand_in(output, scope) for output in node.output]
            scope.values.update(zip(node.output, results, strict=False))
        return [self._value(output, scope) for output in outputs]

    def _value(self, name: str, scope: _Scope) -> Any:
        if name not in scope.values:
            raise ArgumentError(
                f"{self.source.name} is damaged: {shown(name)!r} is read before any node writes it"
            )
        return scope.values[name]

    def _is_known(self, node: Any) -> bool:
        names = (*table.BY_DEFINITION, *table.STRUCTURAL)
        is_listed = node.op_type in table.OPERATORS or node.op_type in names
        is_standard = is_listed and node.domain in ("", "ai.onnx")
        return is_standard or (node.domain, node.op_type, node.overload) in self.functions

    def _node(self, node: Any, name: str, given: list[Any], scope: _Scope) -> list[Any] | None:
        """Return a node's outputs, or None if it fails."""
        with self.nodes.declaring(name, node.op_type):
            results = self._outputs(node, name, given, scope)
            results = results if isinstance(results, list) else [results]
            if any(node.output[len(results) :]):
                raise UnsupportedError(f"only its first {len(results)} outputs are supported")
            return results
        return None

    def _outputs(self, node: Any, name: str, given: list[Any], scope: _Scope) -> Any:
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            return self._call(function, function.attribute_proto, node, name, given, scope)
        if node.op_type in table.BY_DEFINITION:
            return self._call(*_definition(node, given, scope), node, name, given, scope)
        attributes = {key: self._attribute(a) for key, a in _attributes(node, scope).items()}
        if node.op_type == "If":
            branch = attributes["then_branch" if np.all(values.fixed(given[0])) else "else_branch"]
            inner = ChainMap[str, Any]({}, scope.values)
            own = scope.opset, scope.attributes, scope.caller, scope.depth + 1
            return self.graph(branch, _Scope(inner, *own))
        context = {"opset": scope.opset, "outputs": len(node.output)}
        producers, readers = list(map(scope.steps.get, node.input)), scope.readers[node.output[0]]
        step = patterns.Step(node.op_type, name, given, producers, attributes, context, readers)
        result = patterns.joined(step)
        is_known = all(isinstance(x, np.ndarray | Sizes | None) for x in given)
        if result is None and is_known and node.op_type in table.FOLDS:
            result = _folded(table.FOLDS[node.op_type], given, attributes, context)
        if result is None or result is NotImplemented:
            result = table.apply(node.op_type, given, attributes, context)
        scope.steps[node.output[0]] = step
        return result

    def _call(
        self, function: Any, defaults: Any, node: Any, name: str, given: list[Any], scope: _Scope
    ) -> list[Any]:
        inputs = dict.fromkeys(function.input) | dict(zip(function.input, given, strict=False))
        attributes = {a.name: a for a in defaults} | _attributes(node, scope)
        opset = reading.opset_of(function) or scope.opset
        wanted = [own for own, outer in zip(function.output, node.output, strict=False) if outer]
        inner = _Scope(inputs, opset, attributes, name, scope.depth + 1)
        found = dict(zip(wanted, self._body(function.node, wanted, inner), strict=True))
        return [found.get(output) for output in function.output]

    def _attribute(self, attribute: Any) -> Any:
        value = helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.TENSOR:
            return self.source.array(value)
        if attribute.type == AttributeProto.STRINGS:
            return tuple(map(shown, value))
        return shown(value) if isinstance(value, bytes) else values.fixed(value)

    def _stand_in(self, name: str, scope: _Scope) -> Any:
        """Return a tensor like an output that failed, so that the nodes after it are tried too."""
        kind = None if scope.depth else self._types.get(name)
        guards = current().guards
        variables = guards.variables if guards else {}
        if kind is None or not kind.HasField("shape") or not kind.elem_type:
            return _FAILED
        shape = [
            d.dim_value if d.HasField("dim_value") else variables.get(d.dim_param)
            for d in kind.shape.dim
        ]
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(kind.elem_type)).name
        # Integers may be sizes, and what follows would be blamed for reading them from data.
        if dtype not in SUPPORTED or dtype == "int64" or any(size is None for size in shape):
            return _FAILED
        return te.placeholder(list(map(wide, shape)), dtype)

    @cached_property
    def _types(self) -> dict[str, Any]:
        try:
            graph = onnx.shape_inference.infer_shapes(self.source.model).graph
        except (ValueError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return {}
        return {x.name: x.type.tensor_type for x in graph.value_info}


def _attributes(node: Any, scope: _Scope) -> dict[str, Any]:
    """Return a node's attributes by name. In a function, one may refer to the call's."""
    return {
        a.name: scope.attributes[a.ref_attr_name] if a.ref_attr_name else a
        for a in node.attribute
        if not a.ref_attr_name or a.ref_attr_name in scope.attributes
    }


def _definition(node: Any, given: Sequence[Any], scope: _Scope) -> tuple[Any, list[Any]]:
    """Return the function that ONNX defines a node by, and the defaults of its attributes."""
    schema = onnx.defs.get_schema(node.op_type, scope.opset)
    defaults = [a.default_value for a in schema.attributes.values() if a.default_value.name]
    if schema.has_function:
        return schema.function_body, defaults
    types = [onnx.TypeProto() if x is None else _type_of(x) for x in given]
    call = helper.make_node(node.op_type, node.input[: len(given)], node.output)
    call.attribute.extend(_attributes(node, scope).values())
    text = schema.get_context_dependent_function(
        call.SerializeToString(), [kind.SerializeToString() for kind in types]
    )
    if not (function := onnx.FunctionProto.FromString(text)).node:
        raise UnsupportedError("ONNX does not define it for these inputs and attributes")
    return function, defaults


def _type_of(value: Any) -> Any:
    element = helper.np_dtype_to_tensor_dtype(numpy_dtype(values.dtype(value)))
    shape = [size if isinstance(size, int) else None for size in values.shape(value)]
    return helper.make_tensor_type_proto(element, shape)


def _folded(function: Any, given: list[Any], attributes: Any, context: Any) -> Any:
    """Compute a node with NumPy. Sizes are arrays of objects meanwhile."""
    arrays = [x.values if isinstance(x, Sizes) else x for x in given]
    inputs, options = table.arguments(function, arrays, attributes, context)
    with np.errstate(all="ignore"):
        result = function(*inputs, **options)
    if result is NotImplemented or isinstance(result, Sizes):
        return result
    dtype = next((x.dtype for x in given if isinstance(x, Sizes)), None)
    if dtype and (not isinstance(result, np.ndarray | np.generic) or result.dtype == object):
        return values.known(result, dtype)
    return np.asarray(result)
