"""Call a kernel of an exported CUDA library through its public C function."""

import contextlib
import ctypes
from collections.abc import Mapping
from typing import Any

from opkiln.schedules.interface.formula import evaluate
from opkiln.targets.cuda import driver
from opkiln.targets.cuda.device import Stream, stream_for_host_arrays
from opkiln.targets.cuda.executable import Array, size_of, staged
from opkiln.targets.export.loaded import LoadedFunction
from opkiln.targets.export.metadata import Metadata
from opkiln.targets.interface.image import passed_buffers
from opkiln.targets.interface.target import PreparedCall


class LoadedCudaExecutable:
    device = "cuda"

    def __init__(self, contents: bytes, metadata: Metadata, name: str, label: str) -> None:
        entry = metadata.kernels[name]
        self.interface = interface = entry.image.interface
        self.passed = [interface.buffers[i] for i in passed_buffers(interface, entry.constants)]
        self.function = LoadedFunction(contents, entry, name, label, [ctypes.c_void_p])

    def workspace_bytes(self, dimensions: Mapping[str, int]) -> int:
        return evaluate(self.interface.workspace_bytes, dimensions)

    def prepare(self, dimensions: Mapping[str, int]) -> PreparedCall:
        sizes = [dimensions[name] for name in self.interface.dimensions]

        def run(addresses: list[int], queue: Any) -> None:
            where = queue if isinstance(queue, Stream) else stream_for_host_arrays()
            device = driver.gpu(where.device)
            with device.current(), contextlib.ExitStack() as stack:
                if where is not queue:
                    arrays = [
                        Array(address, size_of(buffer, dimensions), buffer.role == "output")
                        for address, buffer in zip(addresses, self.passed, strict=True)
                    ]
                    addresses = stack.enter_context(staged(device, where.handle, arrays))
                self.function(*addresses, *sizes, where.handle)

        return PreparedCall(run, self.workspace_bytes(dimensions))
