"""Call a kernel of an exported CUDA library through its public C function."""

import ctypes
from collections.abc import Mapping
from typing import Any

from opkiln.schedules.interface.formula import evaluate
from opkiln.targets.cuda import driver
from opkiln.targets.cuda.transfers import on_gpu
from opkiln.targets.export.loaded import LoadedFunction
from opkiln.targets.interface.image import size_of
from opkiln.targets.interface.target import PreparedCall


class LoadedCudaExecutable(LoadedFunction):
    device = "cuda"
    last_arguments = (ctypes.c_void_p,)  # the stream

    def workspace_bytes(self, dimensions: Mapping[str, int]) -> int:
        return evaluate(self.interface.workspace_bytes, dimensions)

    def prepare(self, dimensions: Mapping[str, int]) -> PreparedCall:
        sizes = [dimensions[name] for name in self.interface.dimensions]
        arrays = [(buffer, size_of(buffer, dimensions)) for buffer in self.passed]

        def run(addresses: list[int], queue: Any) -> None:
            with on_gpu(driver.gpu, queue, addresses, arrays) as (_, stream, passed):
                self.call(*passed, *sizes, stream.handle)

        return PreparedCall(run, self.workspace_bytes(dimensions))
