"""A CUDA kernel's launch parameters. Its count of blocks is its step's count of tasks."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from opkiln.schedules.interface.gpu import STATIC_SHARED_BYTES
from opkiln.schedules.interface.instructions import Instruction

_ATTRIBUTE = "opkiln.launch"


@dataclass(frozen=True)
class Launch:
    """A kernel's block size and arguments: pointers to `buffers`, then int64 dimensions."""

    threads: int
    shared_bytes: int
    buffers: list[int]  # positions in the interface
    checks: list[int]  # the status buffers that are final once it has run

    @property
    def dynamic_bytes(self) -> int:
        """The shared memory that the launch asks for, as it is too much for the code to declare."""
        return self.shared_bytes * (self.shared_bytes > STATIC_SHARED_BYTES)

    def attach(self, function: Any) -> Any:
        return function.with_attr(_ATTRIBUTE, json.dumps(dataclasses.asdict(self)))

    @staticmethod
    def of(function: Any) -> "Launch":
        return Launch(**json.loads(str(function.attrs[_ATTRIBUTE])))


def mma_struct(instruction: Instruction) -> str:
    """Return the name by which a kernel calls a matrix instruction."""
    return f"opkiln_mma_{instruction.left}_{instruction.right}"


def wgmma_struct(instruction: Instruction, columns: int) -> str:
    """Return the name of the same product by a warpgroup, for 64 rows and so many columns."""
    return f"opkiln_wgmma_{instruction.left}_{instruction.right}_{columns}"


def first_level(instruction: Instruction) -> int:
    """Return the oldest architecture for an instruction. sm_75 does float16's in two steps."""
    return 75 if instruction.left == "float16" else int(instruction.features[0].removeprefix("sm_"))
