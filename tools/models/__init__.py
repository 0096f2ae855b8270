"""Whole models as kernels. Each importer needs its framework, so it is imported when called."""

from collections.abc import Mapping, Sequence
from typing import Any

from opkiln.tools.build import kernel_for
from opkiln.tools.policy import Policy
from opkiln.tools.runtime.kernel import Kernel


def from_onnx(
    model: Any,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    *,
    target: Any = "llvm",
    policy: Policy | None = None,
) -> Kernel:
    """Return the kernel of an ONNX model, given as a path or as a `ModelProto`.

    Inputs and outputs are in the graph's order, and initialisers are fixed. `shapes` overrides the
    file's, by the name of an input; a string in a shape is a run-time dimension.
    """
    from opkiln.tools.models.onnx import request_of

    return kernel_for(request_of(model, shapes, target, policy))


def from_torch(
    module: Any,
    example_inputs: Sequence[Any],
    *,
    dynamic: Mapping[int, Sequence[str | None]] | None = None,
    target: Any = "llvm",
    policy: Policy | None = None,
) -> Kernel:
    """Return the kernel of a `torch.nn.Module`, with its parameters and buffers fixed.

    It takes tensors like `example_inputs`. `dynamic={0: ("n", None)}` names run-time dimensions.
    """
    from opkiln.tools.models.pytorch.exporting import request_of

    return kernel_for(request_of(module, example_inputs, dynamic, target, policy))
