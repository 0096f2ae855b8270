"""The importer of ONNX models. `operators/` fills the table of what a node may be."""

import importlib.util
from typing import Any

from opkiln.dsl.errors import UnsupportedError
from opkiln.tools.compile.request import Request
from opkiln.tools.models.declaring import request_for


def request_of(model: Any, shapes: Any, target: Any, policy: Any) -> Request:
    if importlib.util.find_spec("onnx") is None:
        raise UnsupportedError("reading an ONNX model needs onnx: pip install 'opkiln[onnx]'")
    from opkiln.tools.models.onnx import graph, reading

    source = reading.read(model)
    inputs = reading.inputs_of(source, shapes)

    def declare(*tensors: Any) -> Any:
        return graph.declare(source, {x.name: t for x, t in zip(inputs, tensors, strict=True)})

    return request_for(source.name, inputs, declare, target, policy)
