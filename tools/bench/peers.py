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


def _torch(row: Row, arrays: Sequence[np.ndarray], threads: int, compiled: bool = False) -> Call:
    import torch

    from opkiln.tools.bench import torch_forms

    torch.set_num_threads(threads)
    forward = functools.partial(getattr(torch_forms, row.op), **row.attrs)
    if compiled:
        torch.compiler.reset()  # or rows that share a function would use up its recompilations
        forward = torch.compile(forward, dynamic=False)
    return torch_forms.step(forward, list(map(torch.from_numpy, arrays)), len(row.shapes))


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

    from opkiln.tools.bench import torch_forms

    torch.set_num_threads(1)
    forward = functools.partial(getattr(torch_forms, row.op), **row.attrs)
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
    return lambda: [np.matmul(*arrays)]


PEERS = {
    "torch": Peer("PyTorch", ("torch",), lambda row: True, _torch),
    "compile": Peer(
        "torch.compile", ("torch",), lambda row: True, functools.partial(_torch, compiled=True)
    ),
    "onnx": Peer(
        "ONNX Runtime", ("onnxruntime", "onnx", "torch"), lambda r: not r.is_training, _onnx_runtime
    ),
    "numpy": Peer("NumPy", (), lambda row: row.op == "matmul" and not row.is_training, _numpy),
}
