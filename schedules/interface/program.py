"""The result of scheduling: functions to compile, and plain data on how to call them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from opkiln.dsl.process import cached_property
from opkiln.schedules.interface.choices import Settings, Space
from opkiln.schedules.interface.formula import Formula

# Workspace offsets and scratch sizes are multiples of this.
ALIGNMENT = 64
# How many bytes ahead a packed buffer is prefetched. Past its end, an address with no page costs a
# page walk each time, so the distance is short.
PACKED_READ_AHEAD = 4096
# What a status buffer holds when its check has passed.
NO_FAULT = -(2**63)
# The attribute of a function that says how many values it computes.
CODE_SIZE = "opkiln.code_size"

Role = Literal["input", "output", "status", "packed", "workspace"]
# Writes a program's TVM functions, and passes each with its name to a callback at once, so that
# compiling can begin. They are already low-level: flat buffers and explicit vectors.
Emit = Callable[[Callable[[str, Any], None]], None]


@dataclass(frozen=True)
class Buffer:
    """A dense row-major array that steps read or write."""

    name: str
    # "packed" is written once by the set-up steps; "status" is one int64 that a check writes.
    role: Role
    dtype: str
    shape: tuple[Formula, ...]
    offset: Formula = 0  # of a workspace buffer, in bytes
    # Of a status buffer: what went wrong, with "{index}" standing for the value that it holds.
    message: str = ""


@dataclass(frozen=True)
class Step:
    """One C function, to be called on disjoint ranges that together cover `range(tasks)`:

        void function(void **buffers, int64_t *dimensions, void *scratch,
                      int64_t begin, int64_t end)

    The calls may run at once, each thread with a scratch of its own. A step ends before the
    next begins.
    """

    function: str
    tasks: Formula
    cycles: Formula  # a rough cost of all the tasks on one core, to keep small steps off the pool
    scratch_bytes: Formula
    # The positions of the buffers that `function` gets, so that equal steps can be one function.
    # None stands for all of them.
    buffers: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Group:
    """Consecutive steps that compute some stages, and the least work that those take."""

    label: str
    rule: str
    steps: int
    operations: Formula  # two for each term of a reduction
    bytes: Formula


@dataclass(frozen=True)
class Requirement:
    """A condition on the run-time dimensions, to be tested before anything is allocated."""

    holds: Formula
    message: str


@dataclass(frozen=True)
class Interface:
    """All that is needed to call a compiled program."""

    dimensions: tuple[str, ...]
    # Every input in order (constants too), then every output in order, then the rest. A pointer
    # that no step of a phase uses may be null in that phase.
    buffers: tuple[Buffer, ...]
    requirements: tuple[Requirement, ...]
    setup: tuple[Step, ...]  # run once, on the constant inputs alone, to fill the packed buffers
    steps: tuple[Step, ...]
    workspace_bytes: Formula  # shared by all threads; scratch comes on top
    used_buffers: tuple[int, ...]  # those that `steps` touch
    groups: tuple[Group, ...] = ()  # together they have all of `steps`, if the target tells


def emitting(functions: Mapping[str, Any]) -> Emit:
    """Return the `Emit` of functions that are written already."""

    def emit(take: Callable[[str, Any], None]) -> None:
        for name, function in functions.items():
            take(name, function)

    return emit


@dataclass(frozen=True)
class Program:
    emit: Emit  # takes longer than all the rest, and a tuner rejects many plans
    interface: Interface
    config: str  # JSON
    explanation: str
    space: Settings  # the legal values of each setting in `config`, while the others stay
    reproducible: bool  # the same bits on every run, with any number of threads

    @cached_property
    def functions(self) -> dict[str, Any]:
        """All the functions. They are kept, as their LLVM IR holds their objects' addresses."""
        found: dict[str, Any] = {}
        self.emit(found.__setitem__)
        return found

    @property
    def rules(self) -> frozenset[str]:
        """The rules that took a stage, out of the planner's `RULE_NAMES`."""
        return self.space.rules if isinstance(self.space, Space) else frozenset()
