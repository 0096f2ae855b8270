"""A compiled program as plain data, which can be stored and loaded with no compiling."""

import dataclasses
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.errors import ExecutionError
from opkiln.schedules.interface.formula import evaluate
from opkiln.schedules.interface.program import Buffer, Group, Interface, Program, Requirement, Step

FORMAT = 2  # 1 lacks the steps' `buffers` and the interface's `groups`


@dataclass(frozen=True)
class Image:
    interface: Interface
    code: str  # what the target loads: assembly, for a CPU
    config: str
    explanation: str
    reproducible: bool

    @staticmethod
    def of(program: Program, code: str) -> "Image":
        return Image(
            program.interface, code, program.config, program.explanation, program.reproducible
        )

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **_fields(self)}, default=_fields)

    @staticmethod
    def from_json(text: str) -> "Image":
        try:
            fields = json.loads(text)
            if (version := fields.pop("format")) not in range(1, FORMAT + 1):
                raise ExecutionError(
                    f"the kernel is stored in format {version}; this opkiln reads 1 to {FORMAT}"
                )
            return Image(**{**fields, "interface": _interface(_tuples(fields["interface"]))})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ExecutionError(f"the stored kernel is damaged: {error!r}") from error


def passed_buffers(interface: Interface, constants: Collection[int]) -> list[int]:
    """Return the positions of the buffers that a caller brings: its inputs, then the outputs."""
    return [
        i
        for i, buffer in enumerate(interface.buffers)
        if buffer.role in ("input", "output") and i not in constants
    ]


def size_of(buffer: Buffer, dimensions: Mapping[str, int]) -> int:
    """Return the size of `buffer` in bytes."""
    extents = (max(evaluate(extent, dimensions), 0) for extent in buffer.shape)
    return math.prod(extents) * itemsize(buffer.dtype)


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _interface(fields: dict[str, Any]) -> Interface:
    records = {"buffers": Buffer, "requirements": Requirement, "setup": Step, "steps": Step}
    fields = {"groups": (), **fields}
    for name, record in (records | {"groups": Group}).items():
        fields[name] = tuple(record(**item) for item in fields[name])
    return Interface(**fields)


def _tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tuples(item) for key, item in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
