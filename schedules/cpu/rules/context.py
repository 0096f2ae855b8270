"""What a rule may read (`Context`), and what its `apply` adds to (`Builder`)."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Protocol

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir.expr import Expr, Tensor, find, integer, tokens
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import Assume
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.analysis.costs import size_in_bytes
from opkiln.schedules.analysis.matching import Decision
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cpu.statements import Plan, Statement, loops
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.instructions import Instruction
from opkiln.schedules.interface.limits import Limits
from opkiln.schedules.interface.machine import Machine
from opkiln.schedules.interface.program import ALIGNMENT

LINE = ALIGNMENT // 4  # float32 elements in a cache line
_SHARED_CACHE = 12  # times L2, beside what the other cores keep there; a rough estimate


@dataclass(frozen=True)
class Context:
    machine: Machine
    limits: Limits
    is_frugal: bool  # no rule may use scratch
    constants: Set[Tensor]  # known at build time
    scratch: Set[Tensor]
    preview: Callable[[Decision[Any]], Any]  # gives the config that a decision would get
    is_given: Callable[[str], bool]  # see `Choices.is_given`
    repeats: int = 1  # how often the loops being planned run, on operands that are packed once
    sweeps_instruction: Instruction | None = None  # for each product of a sweep that fits it
    ranges: Mapping[Tensor, tuple[int, int]] = field(default_factory=dict)  # of some constants

    def lanes(self, dtype: str) -> int:
        return self.machine.lanes(max(itemsize(dtype), 4))

    def is_cached(self, tensors: Iterable[Tensor], sizes: Assume = Assume.LONG) -> bool:
        """Return whether `tensors` are likely to stay in the cache that cores share."""
        size = sum(size_in_bytes(t, sizes) for t in tensors if t not in self.scratch)
        return size <= _SHARED_CACHE * self.machine.l2_bytes

    def is_whole(self, roots: Sequence[Expr], axes: Sequence[Expr]) -> bool:
        """Return whether `roots` over `axes` could be a step of their own, outside any tile."""
        return all(
            e.free <= tokens(axes) and e.reads.isdisjoint(self.scratch) for e in (*roots, *axes)
        )

    def is_constant(self, *roots: Expr) -> bool:
        """Return whether `roots` can be computed at build time, at all their variables' values."""
        extents = [v.extent for v in find(Op.VAR, *roots)]
        return all(e.reads <= self.constants for e in roots) and not find(Op.DIM, *roots, *extents)


@dataclass
class Builder(ABC):
    context: Context
    choices: Choices
    plan: Plan

    @abstractmethod
    def add_stage(self, stage: Stage) -> None:
        """Add the steps for a whole stage, by whichever rule matches it."""

    @abstractmethod
    def loops_for(self, axes: Sequence[Expr], store: Store) -> list[Statement]:
        """Return the loops for a store inside a task, by whichever rule matches it."""

    def add_step(self, statements: list[Statement]) -> None:
        """Add a step to the current group. One that touches only constants runs at build time."""
        group, tensors = self.plan.groups[-1], self.plan.shared_tensors(statements)
        (group.setup if self.plan.constants.issuperset(tensors) else group.steps).append(statements)

    @contextlib.contextmanager
    def repeating_steps(self, axis: Expr) -> Iterator[None]:
        """Make `axis` one more loop over the tasks of the steps that are added in the block."""
        steps = self.plan.groups[-1].steps
        first = len(steps)
        yield
        steps[first:] = [loops([axis], step, parallel=True) for step in steps[first:]]

    def remark(self, text: str) -> None:
        self.plan.groups[-1].remarks.append(text)

    def new_scratch(self, name: str, shape: Sequence[Expr | int], dtype: str) -> Tensor:
        """Return a tensor that each thread has its own copy of, and that lasts for one task."""
        tensor = Tensor(name, tuple(map(integer, shape)), dtype)
        self.plan.scratch.add(tensor)
        return tensor

    def new_shared(self, name: str, shape: Sequence[Expr], source: Expr) -> Tensor:
        """Return a tensor that a step will fill from `source`: at build time, if it is constant."""
        tensor = Tensor(name, tuple(shape), source.dtype)
        if self.context.is_constant(source, *shape):
            self.plan.constants.add(tensor)
        return tensor


class Rule(Protocol):
    """A module with a pure `match`, and an `apply` that turns any match into loops."""

    def match(self, context: Context, axes: Sequence[Expr], store: Store) -> object: ...
    def apply(
        self, builder: Builder, axes: Sequence[Expr], store: Store, found: Any
    ) -> list[Statement]: ...
