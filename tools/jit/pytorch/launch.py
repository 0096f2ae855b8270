"""Run a function's kernel on tensors that hold values, in whatever order their axes lie."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from opkiln.tools.jit.function import describe
from opkiln.tools.jit.layouts import Order
from opkiln.tools.jit.pytorch.keys import record
from opkiln.tools.jit.specializer import Specializer, remember
from opkiln.tools.runtime.caller import call_directly, prepared_for
from opkiln.tools.runtime.torch_tensors import TORCH, allocator, is_observed

_THREADS = TORCH.queue


class Launch(NamedTuple):
    """A call on a CPU that has passed every check that its tensors' shapes and dtypes decide."""

    run: Callable[[list[int], Any], None]
    extents: list[tuple[int, int]]  # the bytes of each input's element, and of all of them
    allocators: list[Callable[[], torch.Tensor]]

    def addresses(self, inputs: Sequence[torch.Tensor]) -> list[int] | None:
        """Return the inputs' addresses, or None unless all their values lie there."""
        for tensor in inputs:
            if tensor.is_neg() or not tensor.is_cpu:
                return None
        return self.addresses_of_plain(inputs)

    def addresses_of_plain(self, inputs: Sequence[torch.Tensor]) -> list[int] | None:
        found = []
        try:
            for tensor, (element, span) in zip(inputs, self.extents):  # noqa: B905
                address, offset = tensor.data_ptr(), tensor.storage_offset() * element
                # Its storage may be absent, or have been freed or shrunk.
                if address <= offset or offset + span > tensor.untyped_storage().nbytes():
                    return None
                if address % element:
                    return None
                found.append(address)
        except RuntimeError:  # it is sparse, or wraps another
            return None
        return found

    def __call__(self, addresses: list[int]) -> list[torch.Tensor]:
        torch.get_num_threads()
        outputs = []
        for allocate in self.allocators:
            outputs.append(output := allocate())
            addresses.append(output.data_ptr())
        self.run(addresses, _THREADS)
        return outputs


class Replay(NamedTuple):
    """A call with no history to record, to be made again with no search for its launch."""

    function: Specializer
    launches: dict[Any, Launch]  # the function's, for as long as what it reads stays
    launch: Launch
    fits: Callable[..., bool]  # tensors of the same kinds and forms, in the same modes

    @staticmethod
    def of(function: Specializer, inputs: Sequence[torch.Tensor]) -> "Replay | None":
        """Return the call that was just made, if it was one that can be repeated."""
        launch = None if is_observed(inputs) else function.launches.get(form_of(inputs))
        if not (launch and launch.addresses(inputs)):
            return None
        guards = torch._C._dynamo.guards.TensorGuards(
            *inputs,
            dynamic_dims_sizes=[list(tensor.shape) for tensor in inputs],
            dynamic_dims_strides=[list(tensor.stride()) for tensor in inputs],
        )
        return Replay(function, function.launches, launch, guards.check)

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        self.function.refresh()
        if self.function.launches is not self.launches or not self.fits(*inputs) or is_observed(()):
            return None
        addresses = self.launch.addresses_of_plain(inputs)
        return self.launch(addresses) if addresses else None


def run(function: Specializer, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return the outputs of `function`, or raise an error that says what is wrong with an input."""
    if outputs := repeat(function, inputs):
        return outputs
    torch.get_num_threads()  # makes a new thread's OpenMP team take PyTorch's size
    if any(tensor.is_cuda for tensor in inputs):
        kernel, stored = function.gpu_kernel(*describe(inputs)), inputs
    else:
        orders = tuple(map(_order_of, inputs))
        orders = function.worth_keeping(*describe(inputs), orders) if any(orders) else orders
        kernel = function.kernel(*describe(inputs), "llvm", orders if any(orders) else ())
        stored = [t.permute(order) if order else t for t, order in zip(inputs, orders, strict=True)]
    launches = function.launches
    result = call_directly(kernel, stored)
    single = record(function).single = not isinstance(result, tuple)
    if all(tensor.is_cpu and tensor.is_contiguous() for tensor in stored):
        prepared, results = prepared_for(kernel, tuple([tensor.shape for tensor in stored]))
        extents = [(tensor.element_size(), tensor.nbytes) for tensor in inputs]
        allocators = [allocator(*result) for result in results]
        remember(launches, form_of(inputs), Launch(prepared.run, extents, allocators))
    return [result] if single else list(result)


def repeat(function: Specializer, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    """Return the outputs if the inputs are plain tensors just like those of an earlier `run`."""
    function.refresh()
    launch = function.launches.get(form_of(inputs))
    return launch(addresses) if launch and (addresses := launch.addresses(inputs)) else None


def form_of(tensors: Sequence[torch.Tensor]) -> tuple[Any, ...] | None:
    try:
        return tuple([(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors])
    except RuntimeError:  # one is sparse or nested
        return None


def _order_of(tensor: torch.Tensor) -> Order:
    """Return the order of the axes in memory, if that is all that keeps them from row-major."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_contiguous():
        return ()
    order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))
    step = 1
    for axis in reversed(order):
        if tensor.shape[axis] != 1 and tensor.stride(axis) != step:
            return ()
        step *= tensor.shape[axis]
    return tuple(order)
