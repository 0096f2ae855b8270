"""How each peer runs a row. A function here imports its peer, in that peer's own process."""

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


def torch_call(row: Row, forward: Callable[..., Any], arrays: Sequence[np.ndarray]) -> Call:
    """The row's step around `forward`, with dense results."""
    import torch

    tensors = [torch.from_numpy(array) for array in arrays]
    inputs, heads = tensors[: len(row.shapes)], tensors[len(row.shapes) :]
    wrt = [t.requires_grad_() for t in inputs if row.is_training and t.is_floating_point()]

    def call() -> Sequence[Any]:
        result = forward(*inputs)
        outputs = result if isinstance(result, tuple) else (result,)
        gradients = torch.autograd.grad(outputs, wrt, heads) if wrt else ()
        return [tensor.detach().contiguous() for tensor in (*outputs, *gradients)]

    return call


def _torch_form(row: Row, threads: int) -> Callable[..., Any]:
    import torch

    from opkiln.tools.bench import torch_forms

    torch.set_num_threads(threads)
    return functools.partial(getattr(torch_forms, row.op), **row.attrs)


def _eager(row: Row, arrays: Sequence[np.ndarray], threads: int) -> Call:
    return torch_call(row, _torch_form(row, threads), arrays)


def _compiled(row: Row, arrays: Sequence[np.ndarray], threads: int) -> Call:
    import torch

    torch.compiler.reset()  # or rows that share a function would use up its recompilations
    return torch_call(row, torch.compile(_torch_form(row, threads), dynamic=False), arrays)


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
    """PyTorch's form of the row, with its constants in the graph for ONNX Runtime to pack."""
    import torch

    forward, tensors = _torch_form(row, 1), [torch.from_numpy(array) for array in arrays]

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
    return lambda: [np.matmul(*arrays)]


PEERS = {
    "torch": Peer("PyTorch", ("torch",), lambda row: True, _eager),
    "compile": Peer("torch.compile", ("torch",), lambda row: True, _compiled),
    "onnx": Peer(
        "ONNX Runtime", ("onnxruntime", "onnx", "torch"), lambda r: not r.is_training, _onnx_runtime
    ),
    "numpy": Peer("NumPy", (), lambda row: row.op == "matmul" and not row.is_training, _numpy),
}
