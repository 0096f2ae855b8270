"""Run an image on a device: evaluate its formulas, check its limits and start its kernels."""

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opkiln.dsl.errors import ExecutionError, OutOfRangeError
from opkiln.schedules.interface.formula import Formula, evaluate
from opkiln.schedules.interface.gpu import MOST_BLOCKS, MOST_SHARED_BYTES, MOST_THREADS
from opkiln.schedules.interface.program import ALIGNMENT, NO_FAULT, Buffer, Interface
from opkiln.targets import memory
from opkiln.targets.cuda.code import Code
from opkiln.targets.cuda.device import HOST_DEVICE, Device, Module, Span, Stream
from opkiln.targets.interface.image import Image, passed_buffers, size_of
from opkiln.targets.interface.target import PreparedCall


class Executable:
    def __init__(
        self,
        image: Image,
        constants: Mapping[int, np.ndarray],
        device_at: Callable[[int], Device],
        arrays_on: str,
    ) -> None:
        self.device, self.device_at = arrays_on, device_at
        self.interface, self.code = image.interface, Code.from_json(image.code)
        self.passed = passed_buffers(self.interface, constants)
        self._constants = constants
        self._residents: dict[Device, tuple[Module, dict[int, Span]]] = {}
        self._lock = threading.Lock()

    def workspace_bytes(self, dimensions: Mapping[str, int]) -> int:
        return evaluate(self.interface.workspace_bytes, dimensions)

    def prepare(self, dimensions: Mapping[str, int]) -> PreparedCall:
        return PreparedCall(_BoundSteps(self, dimensions).run, self.workspace_bytes(dimensions))

    def resident(self, device: Device, stream: int) -> tuple[Module, dict[int, Span]]:
        """Return the code and the constants on `device`, where they stay between calls."""
        with self._lock:
            if device not in self._residents:
                module, spans = device.load(self.code), dict[int, Span]()
                weakref.finalize(self, _release, device, spans).atexit = False
                for i, array in self._constants.items():
                    if array.nbytes:
                        spans[i] = device.allocate(array.nbytes, stream), array.nbytes
                        device.upload(spans[i], memory.address(array), stream)
                self._residents[device] = module, spans
            return self._residents[device]


def _release(device: Device, constants: Mapping[int, Span]) -> None:
    with contextlib.suppress(ExecutionError), device.current():
        for address, _ in constants.values():
            device.synchronize()
            device.free(address, 0)


class _BoundSteps:
    def __init__(self, executable: Executable, dimensions: Mapping[str, int]) -> None:
        interface, self._executable = executable.interface, executable
        self._sizes = [dimensions[name] for name in interface.dimensions]
        self._bytes = [size_of(buffer, dimensions) for buffer in interface.buffers]
        offsets, arena_bytes = lay_out_arena(interface)
        self._offsets = {i: evaluate(offset, dimensions) for i, offset in offsets.items()}
        self._arena_bytes = evaluate(arena_bytes, dimensions)
        self._steps = []
        for step in interface.steps:
            blocks = evaluate(step.tasks, dimensions)
            launch = executable.code.launches[step.function]
            for what, amount, most in (
                ("blocks", blocks, MOST_BLOCKS),
                ("threads in a block", launch.threads, MOST_THREADS),
                ("bytes of shared memory", launch.shared_bytes, MOST_SHARED_BYTES),
            ):
                if amount > most:
                    raise ExecutionError(f"{step.function} needs {amount} {what}; a GPU has {most}")
            self._steps += [(step.function, blocks, launch)] if blocks > 0 else []

    def run(self, addresses: list[int], queue: Any) -> None:
        executable, buffers = self._executable, self._executable.interface.buffers
        arrays = [(buffers[i], self._bytes[i]) for i in executable.passed]
        with (
            on_gpu(executable.device_at, queue, addresses, arrays) as (device, stream, passed),
            _allocated(device, stream, self._arena_bytes) as arena,
        ):
            module, constants = executable.resident(device, stream)
            starts = dict(zip(executable.passed, passed, strict=True))
            starts |= {i: arena + offset for i, offset in self._offsets.items()}
            starts |= {i: address for i, (address, _) in constants.items()}
            for name, blocks, launch in self._steps:
                spans = [(starts.get(i, 0), self._bytes[i]) for i in launch.buffers]
                module(name, blocks, launch.threads, spans, self._sizes, stream)
                for i in launch.checks:
                    status = ctypes.c_int64()
                    device.download(ctypes.addressof(status), (starts[i], self._bytes[i]), stream)
                    if status.value != NO_FAULT:
                        raise OutOfRangeError(
                            buffers[i].message.replace("{index}", str(status.value))
                        )


def lay_out_arena(interface: Interface) -> tuple[dict[int, Formula], Formula]:
    """Return the offsets of the workspace's buffers and then the statuses, and the total size."""
    offsets, size = {}, interface.workspace_bytes
    for i, buffer in enumerate(interface.buffers):
        if buffer.role == "workspace":
            offsets[i] = buffer.offset
        elif buffer.role == "status":
            offsets[i], size = size, ("+", size, ALIGNMENT)
    return offsets, size


@contextlib.contextmanager
def on_gpu(
    device_at: Callable[[int], Device],
    queue: Any,
    addresses: Sequence[int],
    arrays: Sequence[tuple[Buffer, int]],
) -> Iterator[tuple[Device, int, Sequence[int]]]:
    """Make a call's GPU current, and yield it, the stream, and the arrays' addresses on it.

    `arrays` has each one's buffer and size. Unless `queue` is a `Stream`, they are on the host:
    inputs are copied in first, and outputs back at the end.
    """
    where = queue if isinstance(queue, Stream) else Stream(HOST_DEVICE.get(), 0)
    device, stream = device_at(where.device), where.handle
    with device.current(), contextlib.ExitStack() as stack:
        if where is queue:
            yield device, stream, addresses
            return
        copies = [stack.enter_context(_allocated(device, stream, size)) for _, size in arrays]
        moves = list(zip(arrays, addresses, copies, strict=True))
        for (buffer, size), host, copy in moves:
            if size and buffer.role == "input":
                device.upload((copy, size), host, stream)
        yield device, stream, copies
        for (buffer, size), host, copy in moves:
            if size and buffer.role == "output":
                device.download(host, (copy, size), stream)


@contextlib.contextmanager
def _allocated(device: Device, stream: int, size: int) -> Iterator[int]:
    address = device.allocate(size, stream) if size else 0
    try:
        yield address
    finally:
        if address:
            device.free(address, stream)
