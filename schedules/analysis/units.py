"""Several stages that one rule computes together, standing in a graph as one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from opkiln.dsl.ir.expr import Tensor
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.process import cached_property


@dataclass(frozen=True, eq=False, kw_only=True)
class Unit(Stage):
    members: tuple[Stage, ...]

    @classmethod
    def of(cls, members: Sequence[Stage], **fields: Any) -> Self:
        outputs = tuple(tensor for stage in members for tensor in stage.outputs)
        values = tuple(value for stage in members for value in stage.values)
        notes = tuple(note for stage in members for note in stage.notes)
        return cls(outputs, (), values, notes, members=tuple(members), **fields)

    @cached_property
    def reads(self) -> frozenset[Tensor]:
        return frozenset[Tensor]().union(*(e.reads for e in self.values)) - set(self.outputs)

    @property
    def parts(self) -> tuple[Stage, ...]:
        return self.members
