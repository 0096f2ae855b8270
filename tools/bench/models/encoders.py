"""A transformer encoder of any depth, written as ONNX with no exporter, to time builds."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def encoder(layers: int, width: int = 256, heads: int = 4, length: int = 128) -> Any:
    nodes, weights, rng = list[Any](), list[Any](), np.random.default_rng(0)

    def fixed(values: Any) -> str:
        weights.append(numpy_helper.from_array(np.array(values), f"w{len(weights)}"))
        return weights[-1].name

    def random(*shape: int) -> str:
        return fixed(rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5))

    def node(kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}_{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def dense(x: str, rows: int, columns: int) -> str:
        return node("Add", node("MatMul", x, random(rows, columns)), random(columns))

    def by_head(x: str, order: list[int]) -> str:
        parts = node("Reshape", dense(x, width, width), fixed([0, 0, heads, -1]))
        return node("Transpose", parts, perm=order)

    def added(x: str, y: str) -> str:
        return node("LayerNormalization", node("Add", x, y), random(width), random(width))

    x = "x"
    for _ in range(layers):
        scores = node("MatMul", by_head(x, [0, 2, 1, 3]), by_head(x, [0, 2, 3, 1]))
        shares = node("Softmax", node("Mul", scores, fixed(np.float32((heads / width) ** 0.5))))
        mixed = node(
            "Transpose", node("MatMul", shares, by_head(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3]
        )
        x = added(x, dense(node("Reshape", mixed, fixed([0, 0, -1])), width, width))
        x = added(x, dense(node("Gelu", dense(x, width, 4 * width)), 4 * width, width))
    ends = [
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, length, width])] for n in ("x", x)
    ]
    graph = helper.make_graph(nodes, "encoder", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
