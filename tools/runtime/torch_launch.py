"""Call a `Kernel` through PyTorch's dispatcher, as the operator `opkiln::launch`.

A tracer then records the call, and a tensor that only stands for others gets to unwrap itself.
"""

import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from opkiln.dsl.errors import ArgumentError, ExecutionError, UnsupportedError
from opkiln.tools.runtime.arrays import check_dtype, dtype_name
from opkiln.tools.runtime.caller import Caller, call_directly, results_of
from opkiln.tools.runtime.dynamo import (
    Constant,
    as_constant,
    from_constant,
    outside_the_graph,
    untraced,
)
from opkiln.tools.runtime.torch_tensors import as_tensor, check_destination, raise_if_wrapped

_keys: weakref.WeakKeyDictionary[Caller, str] = weakref.WeakKeyDictionary()
_kernels: weakref.WeakValueDictionary[str, Caller] = weakref.WeakValueDictionary()


def launch(kernel: Any, arrays: Sequence[Any], given: Sequence[Any] | None) -> Any:
    """Return `kernel(*arrays, out=given)`. torch.compile traces this."""
    is_traced = torch.compiler.is_dynamo_compiling()
    if is_traced and not all([isinstance(array, torch.Tensor) for array in arrays]):  # noqa: C419
        return outside_the_graph(kernel, arrays, {"out": given})
    key, buffers, single = _describe(as_constant(kernel))
    tensors = [as_tensor(arrays[i], name, dtype) for i, (name, dtype) in enumerate(buffers)]
    if not is_traced and any(map(torch._C._functorch.is_gradtrackingtensor, tensors)):
        raise UnsupportedError("a Kernel has no derivative, which torch.func would take for zero")
    try:
        outputs = torch.ops.opkiln.launch.default([tensor.detach() for tensor in tensors], key)
        outputs = outputs if given is None else _copy(outputs, given)
    except (TypeError, RuntimeError, AssertionError) as error:
        raise_if_wrapped(error, [*tensors, *(given or ())])
        raise
    return outputs[0] if single else tuple(outputs)


def _copy(outputs: Sequence[torch.Tensor], given: Sequence[Any]) -> list[Any]:
    if len(given) != len(outputs):
        raise ArgumentError(f"out has {len(given)} arrays; the kernel returns {len(outputs)}")
    for position, output in enumerate(outputs):
        name, destination = f"out[{position}]" if given[1:] else "out", given[position]
        check_destination(destination, name, dtype_name(output))
        if destination.shape != output.shape:
            raise ArgumentError(
                f"{name} has shape {tuple(destination.shape)}; it must be {tuple(output.shape)}"
            )
    return [given[position].copy_(output) for position, output in enumerate(outputs)]


@untraced
def _describe(constant: Constant | None) -> tuple[str, tuple[tuple[str, str], ...], bool]:
    """Return a kernel's key, the name and dtype of each input, and whether it returns one array."""
    kernel = from_constant(constant)
    key = _keys.setdefault(kernel, uuid.uuid4().hex)
    _kernels[key] = kernel
    return key, tuple((buffer.name, buffer.dtype) for buffer in kernel._inputs), kernel._single


def _lookup(key: str) -> Caller:
    if key not in _kernels:
        raise ExecutionError(
            "the graph calls a kernel that is gone; it runs only in the process that traced it, "
            "and only while the Kernel is kept"
        )
    return _kernels[key]


def _run(inputs: Sequence[torch.Tensor], key: str) -> list[torch.Tensor]:
    result = call_directly(_lookup(key), inputs)
    outputs = result if isinstance(result, tuple) else (result,)
    return [as_tensor(output, "an output", dtype_name(output)) for output in outputs]


def _run_fake(inputs: Sequence[torch.Tensor], key: str) -> list[torch.Tensor]:
    kernel = _lookup(key)
    for tensor, buffer in zip(inputs, kernel._inputs, strict=True):
        check_dtype(buffer.name, dtype_name(tensor), buffer.dtype)
    # Asking for the sizes as numbers makes PyTorch compile for each shape.
    results = results_of(kernel, tuple(tuple(map(int, tensor.shape)) for tensor in inputs))
    device = next((tensor.device for tensor in inputs if not tensor.is_cpu), "cpu")
    return [torch.empty(shape, dtype=getattr(torch, d), device=device) for shape, d in results]


torch.library.define(
    "opkiln::launch", "(Tensor[] inputs, str key) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag
)
torch.library.impl("opkiln::launch", "default", _run)
torch.library.register_fake("opkiln::launch", _run_fake)
