"""What a rule is given, and the plan that it adds to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir.expr import Expr, Tensor, find, integer, tokens
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cpu.statements import Statement, tensors_of
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.limits import Limits
from opkiln.schedules.interface.machine import Machine

# The loops that make a store at every point of some axes, or why the rule does not apply.
Rule = Callable[["Context", Sequence[Expr], Store], list[Statement] | str]


@dataclass
class Context:
    machine: Machine
    limits: Limits
    choices: Choices
    constants: set[Tensor]  # known at build time
    is_frugal: bool  # no rule may use scratch
    # Adds the steps for a whole stage, by whichever rule fits it.
    add_stage: Callable[["Context", Stage], None]
    # The loops for a store inside a task, by whichever rule fits it.
    loops_for: Callable[["Context", Sequence[Expr], Store], list[Statement]]
    steps: list[list[Statement]] = field(default_factory=list)
    setup: list[list[Statement]] = field(default_factory=list)
    scratch: set[Tensor] = field(default_factory=set)
    remarks: list[str] = field(default_factory=list)  # on the group being planned

    def lanes(self, dtype: str) -> int:
        return self.machine.lanes(max(itemsize(dtype), 4))

    def new_scratch(self, name: str, shape: Sequence[Expr | int], dtype: str) -> Tensor:
        """A tensor that each thread has its own copy of, and that lasts for one task."""
        tensor = Tensor(name, tuple(map(integer, shape)), dtype)
        self.scratch.add(tensor)
        return tensor

    def add_step(self, statements: list[Statement]) -> None:
        """A step that touches only constants is run once, at build time."""
        if self.constants.issuperset(t for t in tensors_of(statements) if t not in self.scratch):
            self.setup.append(statements)
        else:
            self.steps.append(statements)

    def is_whole(self, roots: Sequence[Expr], axes: Sequence[Expr]) -> bool:
        """Whether `roots` over `axes` could be a step of their own, needing no enclosing tile."""
        return all(
            e.free <= tokens(axes) and e.reads.isdisjoint(self.scratch) for e in (*roots, *axes)
        )

    def is_constant(self, *roots: Expr) -> bool:
        """Whether `roots` can be computed at build time, at every point of their variables."""
        extents = [v.extent for v in find(Op.VAR, *roots)]
        return all(e.reads <= self.constants for e in roots) and not find(Op.DIM, *roots, *extents)
