"""The low-precision suite in plain PyTorch, and by the peers' own quantised kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from opkiln.tools.bench.quantisation import GROUP, SCALE, ZERO_POINT


def linear(x: Tensor, w: Tensor) -> Tensor:
    return functional.linear(x, w)


def mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return functional.linear(functional.gelu(functional.linear(x, up)), down)


def integer_matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch._int_mm(a, b)


def integer_matmul_reference(a: Tensor, b: Tensor) -> Tensor:
    return (a.double() @ b.double()).int()


def requantised_conv(x: Tensor, w: Tensor, dtype: Any = torch.float32) -> Tensor:
    y = functional.conv2d(*(t.permute(0, 3, 1, 2).to(dtype) for t in (x, w)), padding=1)
    return ((y * SCALE).round() + ZERO_POINT).clamp(0, 255).byte().permute(0, 2, 3, 1)


def requantised_conv_reference(x: Tensor, w: Tensor) -> Tensor:
    return requantised_conv(x, w, torch.float64)


def int8_linear(x: Tensor, w: Tensor, scales: Tensor) -> Tensor:
    return functional.linear(x, w.to(x.dtype)) * scales


def int4_linear(x: Tensor, w: Tensor, scales: Tensor) -> Tensor:
    groups = (_fields(w).to(x.dtype) - 8).unflatten(1, (-1, GROUP))
    return functional.linear(x, (groups * scales[..., None]).flatten(1))


def _fields(w: Tensor) -> Tensor:
    return torch.stack([w & 15, w >> 4], -1).flatten(1)


def packed_form(op: str, w: Tensor, scales: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """Return PyTorch's own kernel for `op`, with its constants packed beforehand."""
    if op == "int8_linear":
        return lambda x: torch._weight_int8pack_mm(x, w, scales)
    if op == "int4_linear":
        assert scales is not None
        packed = torch._convert_weight_to_int4pack_for_cpu(_fields(w).int(), 1)
        pairs = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()
        return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, GROUP, pairs)
    filters = torch._make_per_tensor_quantized_tensor(w.permute(0, 3, 1, 2).contiguous(), 1.0, 0)
    packed = torch.ops.quantized.conv2d_prepack(filters, None, [1, 1], [1, 1], [1, 1], 1)

    def convolve(x: Tensor) -> Tensor:
        image = torch._make_per_tensor_quantized_tensor(x.permute(0, 3, 1, 2), 1.0, 0)
        y = torch.ops.quantized.conv2d(image, packed, 1 / SCALE, ZERO_POINT)
        return y.int_repr().permute(0, 2, 3, 1)

    return convolve


def onnx_model(op: str, arrays: Sequence[np.ndarray], fed: Sequence[str]) -> bytes:
    """Return `op` by ONNX Runtime's quantised operators. The inputs not `fed` are constant."""
    from onnx import TensorProto, helper, numpy_helper

    x, w, *scales = arrays
    known: dict[str, Any] = {"input0": x, "input1": w}
    if op == "integer_matmul":
        nodes, result = [helper.make_node("MatMulInteger", list(known), ["y"])], TensorProto.INT32
    elif op == "requantised_conv":
        known |= {"input1": w.transpose(0, 3, 1, 2), "one": np.float32(1)}
        known |= {"u0": np.uint8(0), "s0": np.int8(0)}
        known |= {"scale": np.float32(1 / SCALE), "zero": np.uint8(ZERO_POINT)}
        operands = ["nchw", "one", "u0", "input1", "one", "s0", "scale", "zero"]
        nodes = [
            helper.make_node("Transpose", ["input0"], ["nchw"], perm=[0, 3, 1, 2]),
            helper.make_node("QLinearConv", operands, ["z"], pads=[1] * 4),
            helper.make_node("Transpose", ["z"], ["y"], perm=[0, 2, 3, 1]),
        ]
        result = TensorProto.UINT8
    else:
        bits, (count, depth) = 8 * w.shape[1] // x.shape[1], (len(w), x.shape[1])
        offset = w.view(np.uint8) ^ np.uint8(128 * (bits == 8))
        known["input1"] = offset.reshape(count, depth // GROUP, -1)
        known["scales"] = np.broadcast_to(scales[0].reshape(count, -1), (count, depth // GROUP))
        sizes = {"K": depth, "N": count, "bits": bits, "block_size": GROUP}
        nodes = [
            helper.make_node("MatMulNBits", list(known), ["y"], domain="com.microsoft", **sizes)
        ]
        result = TensorProto.FLOAT
    tensors = {name: numpy_helper.from_array(np.array(a), name) for name, a in known.items()}
    inputs = [helper.make_tensor_value_info(n, tensors[n].data_type, tensors[n].dims) for n in fed]
    constants = [tensor for name, tensor in tensors.items() if name not in fed]
    output = helper.make_tensor_value_info("y", result, None)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, op, inputs, [output], constants)
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
