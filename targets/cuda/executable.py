"""Run an image on a device: evaluate its formulas, check its limits and start its kernels."""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opkiln.dsl.errors import ExecutionError, OutOfRangeError
from opkiln.dsl.process import fork_safe_lock
from opkiln.schedules.interface.formula import Formula, evaluate
from opkiln.schedules.interface.gpu import MOST_BLOCKS, MOST_SHARED_BYTES, MOST_THREADS
from opkiln.schedules.interface.program import ALIGNMENT, NO_FAULT, Interface
from opkiln.targets.cuda.code import Code
from opkiln.targets.cuda.device import Device, Loaded
from opkiln.targets.cuda.transfers import allocated, on_gpu
from opkiln.targets.interface.image import Image, passed_buffers, size_of
from opkiln.targets.interface.target import PreparedCall

_LOADING = fork_safe_lock()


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
        self._loaded: dict[Device, Loaded] = {}

    def workspace_bytes(self, dimensions: Mapping[str, int]) -> int:
        return evaluate(self.interface.workspace_bytes, dimensions)

    def prepare(self, dimensions: Mapping[str, int]) -> PreparedCall:
        return PreparedCall(_BoundSteps(self, dimensions).run, self.workspace_bytes(dimensions))

    def loaded_on(self, device: Device) -> Loaded:
        if device not in self._loaded:
            with _LOADING:
                if device not in self._loaded:
                    self._loaded[device] = device.load(self.code, self._constants)
        return self._loaded[device]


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
            allocated(device, stream, self._arena_bytes) as arena,
        ):
            loaded = executable.loaded_on(device)
            if fault := loaded.take_fault():
                raise self._fault(*fault, "in an earlier replay of a CUDA graph, ")
            starts = dict(zip(executable.passed, passed, strict=True)) | loaded.constants
            starts |= {i: arena + offset for i, offset in self._offsets.items()}
            self._queue(device, loaded, starts, stream.handle)

    def _queue(self, device: Device, loaded: Loaded, starts: dict[int, int], stream: int) -> None:
        is_captured = device.is_capturing(stream)
        try:
            for name, blocks, launch in self._steps:
                spans = [(starts.get(i, 0), self._bytes[i]) for i in launch.buffers]
                loaded.launch(name, blocks, launch.threads, spans, self._sizes, stream)
                for i in launch.checks:
                    span, status = (starts[i], self._bytes[i]), ctypes.c_int64(NO_FAULT)
                    if is_captured:
                        loaded.latch(i, span, stream)
                    else:
                        device.download(ctypes.addressof(status), span, stream)
                    if status.value != NO_FAULT:
                        raise self._fault(i, status.value)
        finally:
            loaded.mark(stream, is_captured)

    def _fault(self, check: int, status: int, when: str = "") -> OutOfRangeError:
        message = self._executable.interface.buffers[check].message
        return OutOfRangeError(when + message.replace("{index}", str(status)))


def lay_out_arena(interface: Interface) -> tuple[dict[int, Formula], Formula]:
    """Return the offsets of the workspace's buffers and then the statuses, and the total size."""
    offsets, size = {}, interface.workspace_bytes
    for i, buffer in enumerate(interface.buffers):
        if buffer.role == "workspace":
            offsets[i] = buffer.offset
        elif buffer.role == "status":
            offsets[i], size = size, ("+", size, ALIGNMENT)
    return offsets, size
