"""Run a row on each peer. A function here imports its peer, in that peer's own process."""

import functools
import importlib.util
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln.tools.bench.rows import Row

# Allocates and returns all the outputs of a row.
Call = Callable[[], Sequence[Any]]


@dataclass(frozen=True)
class Peer:
    title: str
    packages: tuple[str, ...]
    takes: Callable[[Row], bool]
    prepare: Callable[[Row, Sequence[np.ndarray], int], Call]  # inputs then heads; threads

    @property
    def missing(self) -> list[str]:
        return [name for name in self.packages if importlib.util.find_spec(name) is None]


def _torch(row: Row, arrays: Sequence[np.ndarray], threads: int, way: str = "eager") -> Call:
    import torch

    from opkiln.tools.bench import attention_forms, precision_forms, torch_forms
    from opkiln.tools.runtime.torch_tensors import from_numpy

    torch.set_num_threads(threads)
    forward, tensors = torch_forms.form_of(row), list(map(from_numpy, arrays))
    if way == "packed":
        return torch_forms.step(precision_forms.packed_form(row.op, *tensors[1:]), tensors[:1], 1)
    if way in ("compile", "flex"):
        torch.compiler.reset()  # or rows that share a function would use up its recompilations
    if way == "compile":
        forward = torch.compile(forward, dynamic=False)
    elif way == "widened" and row.is_quantised:
        weights = forward(torch.eye(row.shapes[0][1]), *tensors[1:])
        return torch_forms.step(lambda x: x @ weights, tensors[:1], 1)
    elif way == "widened":
        if _is_plain_attention(row):
            forward = attention_forms.fused_attention(row.shapes, **row.attrs)
        forward = functools.partial(_in_float32, forward)
    elif way != "eager":
        fused = attention_forms.fused_attention if way == "sdpa" else attention_forms.flex_attention
        forward = fused(row.shapes, **row.attrs)
    return torch_forms.step(forward, tensors, len(row.shapes))


def _in_float32(forward: Callable[..., Any], *tensors: Any) -> Any:
    return forward(*(tensor.float() for tensor in tensors)).to(tensors[0].dtype)


def _onnx_runtime(row: Row, arrays: Sequence[np.ndarray], threads: int) -> Call:
    import onnxruntime

    feeds = {f"input{i}": array for i, array in enumerate(arrays) if i not in row.constants}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    model = _onnx_model(row, arrays, list(feeds))
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return functools.partial(session.run, None, feeds)


def _onnx_model(row: Row, arrays: Sequence[np.ndarray], names: list[str]) -> bytes:
    """Return the row as an ONNX model, with its constants in the graph so that they get packed."""
    import torch

    from opkiln.tools.bench import precision_forms, torch_forms

    if row.is_quantised:
        return precision_forms.onnx_model(row.op, arrays, names)
    torch.set_num_threads(1)
    forward = torch_forms.form_of(row)
    tensors = [torch.from_numpy(array) for array in arrays]

    class Model(torch.nn.Module):
        def forward(self, *given: Any) -> Any:
            rest = iter(given)
            return forward(
                *(t if i in row.constants else next(rest) for i, t in enumerate(tensors))
            )

    file = io.BytesIO()
    examples = tuple(t for i, t in enumerate(tensors) if i not in row.constants)
    torch.onnx.export(Model(), examples, file, input_names=names, dynamo=False)
    return file.getvalue()


def _numpy(row: Row, arrays: Sequence[np.ndarray], threads: int) -> Call:
    a, b = (
        x.T if way == "t" else x for x, way in zip(arrays, row.attrs.get("way", "nn"), strict=True)
    )
    return lambda: [np.matmul(a, b)]


def _is_plain_attention(row: Row) -> bool:
    return row.in_pytorch and row.op == "attention" and "cap" not in row.attrs


PEERS = {
    "torch": Peer("PyTorch", ("torch",), lambda row: True, _torch),
    "compile": Peer(
        "torch.compile",
        ("torch",),
        lambda row: not row.is_loop,
        functools.partial(_torch, way="compile"),
    ),
    # With no bfloat16 instructions, converting first is many times faster. So it can be to keep
    # quantised weights in float32.
    "widened": Peer(
        "PyTorch in float32",
        ("torch",),
        lambda row: row.dtypes == ["bfloat16"] or row.op in ("int8_linear", "int4_linear"),
        functools.partial(_torch, way="widened"),
    ),
    "packed": Peer(
        "PyTorch, packed",
        ("torch",),
        lambda row: row.op in ("int8_linear", "int4_linear", "requantised_conv"),
        functools.partial(_torch, way="packed"),
    ),
    "sdpa": Peer("SDPA", ("torch",), _is_plain_attention, functools.partial(_torch, way="sdpa")),
    # On a CPU it has no backward pass.
    "flex": Peer(
        "FlexAttention",
        ("torch",),
        lambda row: _is_plain_attention(row) and not row.is_training,
        functools.partial(_torch, way="flex"),
    ),
    "onnx": Peer(
        "ONNX Runtime",
        ("onnxruntime", "onnx", "torch"),
        lambda row: not (row.is_training or row.in_pytorch or "bfloat16" in row.dtypes),
        _onnx_runtime,
    ),
    "numpy": Peer(
        "NumPy", (), lambda row: row.op in ("matmul", "product") and not row.is_training, _numpy
    ),
}
