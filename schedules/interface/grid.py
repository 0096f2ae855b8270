"""A CUDA kernel's launch parameters. Its count of blocks is its step's count of tasks."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from opkiln.schedules.interface.instructions import Instruction

_ATTRIBUTE = "opkiln.launch"


@dataclass(frozen=True)
class Launch:
    """A kernel's block size and arguments: pointers to `buffers`, then int64 dimensions."""

    threads: int
    shared_bytes: int
    buffers: list[int]  # positions in the interface
    checks: list[int]  # the status buffers that are final once it has run

    def attach(self, function: Any) -> Any:
        return function.with_attr(_ATTRIBUTE, json.dumps(dataclasses.asdict(self)))

    @staticmethod
    def of(function: Any) -> "Launch":
        return Launch(**json.loads(str(function.attrs[_ATTRIBUTE])))


def mma_struct(instruction: Instruction) -> str:
    """Return the name by which a kernel calls a matrix instruction."""
    return f"opkiln_mma_{instruction.left}_{instruction.right}"


def first_level(instruction: Instruction) -> int:
    """Return the oldest architecture for an instruction. sm_75 does float16's in two steps."""
    return 75 if instruction.left == "float16" else int(instruction.features[0].removeprefix("sm_"))
