"""The code of a CUDA image, as it is stored."""

import base64
import dataclasses
import json
from dataclasses import dataclass, field

from opkiln.dsl.errors import ExecutionError
from opkiln.schedules.interface.grid import Launch

FORMAT = 1
LATCH = "opkiln_latch"  # the kernel in `prelude.h` that keeps a failed index check


@dataclass(frozen=True)
class Code:
    """CUDA text, how to launch each of its kernels, and its machine code."""

    source: str
    launches: dict[str, Launch]  # by function
    binaries: dict[str, bytes] = field(default_factory=dict)  # cubins, by architecture

    @property
    def functions(self) -> tuple[str, ...]:
        has_checks = any(launch.checks for launch in self.launches.values())
        return (*self.launches, *[LATCH] * has_checks)

    def to_json(self) -> str:
        binaries = {name: base64.b64encode(data).decode() for name, data in self.binaries.items()}
        return json.dumps({**dataclasses.asdict(self), "format": FORMAT, "binaries": binaries})

    @staticmethod
    def from_json(text: str) -> "Code":
        fields = json.loads(text)
        if fields["format"] != FORMAT:
            raise ExecutionError(
                f"the CUDA code is stored in format {fields['format']}; this opkiln reads {FORMAT}"
            )
        return Code(
            fields["source"],
            {name: Launch(**launch) for name, launch in fields["launches"].items()},
            {name: base64.b64decode(data) for name, data in fields["binaries"].items()},
        )
