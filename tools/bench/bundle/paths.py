"""The ways by which GPU arrays reach a kernel, each tried on a softmax and checked by PyTorch."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from opkiln.tools.runtime.kernel import Kernel
from opkiln.tools.runtime.load import load

SHAPE = (64, 96)

Pair = tuple[torch.Tensor, torch.Tensor]  # a result, and what it should be


class _Given(NamedTuple):
    forward: Kernel
    backward: Kernel  # of the input and a head
    x: torch.Tensor
    head: torch.Tensor


def _strides(given: _Given) -> Pair:
    wide = torch.empty((SHAPE[1] + 1, SHAPE[0]), device=given.x.device)
    view = wide[1:].T.copy_(given.x)
    return given.forward(view), given.x.softmax(-1)


def _stream(given: _Given) -> Pair:
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        copy = torch.empty(SHAPE, device=given.x.device).copy_(given.head)
        result = given.forward(copy)
    torch.cuda.synchronize()
    return result, given.head.softmax(-1)


def _graph(given: _Given) -> Pair:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = given.forward(given.x)
    given.x.copy_(given.head)
    graph.replay()
    return result, given.head.softmax(-1)


def _gradients(given: _Given, ours: Callable[[torch.Tensor], torch.Tensor]) -> Pair:
    x = given.x.requires_grad_()
    first, second = (torch.autograd.grad(y, x, given.head)[0] for y in (ours(x), x.softmax(-1)))
    return first, second


def _autograd(given: _Given) -> Pair:
    """Autograd runs a GPU's backward pass on a thread of its own."""

    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
            ctx.save_for_backward(x)
            return given.forward(x)

        @staticmethod
        def backward(ctx: Any, head: torch.Tensor) -> torch.Tensor:
            return given.backward(*ctx.saved_tensors, head)

    return _gradients(given, Softmax.apply)


def _op(given: _Given) -> Pair:
    from opkiln import ops

    return _gradients(given, ops.softmax)


def _cupy(given: _Given) -> Pair:
    import cupy

    torch.cuda.synchronize()
    return torch.from_dlpack(given.forward(cupy.from_dlpack(given.x))), given.x.softmax(-1)


# Each with the packages that it needs.
PATHS: dict[str, tuple[Callable[[_Given], Pair], tuple[str, ...]]] = {
    "strides": (_strides, ()),
    "stream": (_stream, ()),
    "graph": (_graph, ()),
    "autograd": (_autograd, ()),
    "op": (_op, ("tvm", "pydantic", "platformdirs")),
    "cupy": (_cupy, ("cupy",)),
}


def follow(name: str, library: Path, device: torch.device) -> dict[str, str]:
    way, packages = PATHS[name]
    if missing := [package for package in packages if importlib.util.find_spec(package) is None]:
        return {"status": "skipped", "message": f"it needs {', '.join(missing)}"}
    x, head = (torch.empty(SHAPE, device=device).normal_() for _ in range(2))
    actual, expected = way(_Given(load(library), load(library, "backward"), x, head))
    if torch.allclose(actual, expected, rtol=1e-4, atol=1e-6):
        return {"status": "passed"}
    return {"status": "failed", "message": "its result is not PyTorch's"}
