"""The buffers of a program, on any target: each tensor's role, number and place."""

from collections.abc import Iterable, Sequence, Set

from opkiln.dsl.ir.expr import ZERO, Tensor
from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.ir.show import show_shape
from opkiln.schedules.interface.program import Buffer, Interface, Requirement, Role, Step
from opkiln.schedules.lowering.sizes import to_formula
from opkiln.schedules.lowering.workspace import lay_out, warn_if_enormous


class Placement:
    def __init__(
        self,
        graph: Graph,
        used_by_step: Sequence[Sequence[Tensor]],
        used_by_setup: Iterable[Tensor] = (),
        constants: Set[Tensor] = frozenset(),
    ) -> None:
        self._graph, self._used = graph, [tensor for step in used_by_step for tensor in step]
        self._roles: dict[Tensor, Role] = {
            **dict.fromkeys(graph.inputs, "input"),
            **dict.fromkeys(graph.outputs, "output"),
            **dict.fromkeys(graph.statuses, "status"),
        }
        for tensor in (*used_by_setup, *self._used):
            self._roles.setdefault(tensor, "packed" if tensor in constants else "workspace")
        self._stored = [tensor for tensor, role in self._roles.items() if role == "workspace"]
        warn_if_enormous(graph, self._stored)
        self._offsets, self._bytes = lay_out(self._stored, [set(step) for step in used_by_step])
        self.slots = {tensor: i for i, tensor in enumerate(self._roles)}

    def interface(self, setup: Iterable[Step], steps: Iterable[Step]) -> Interface:
        buffers = [
            Buffer(
                tensor.name,
                role,
                tensor.dtype,
                tuple(map(to_formula, tensor.shape)),
                to_formula(self._offsets.get(tensor, ZERO)),
                self._graph.statuses.get(tensor, ""),
            )
            for tensor, role in self._roles.items()
        ]
        return Interface(
            self._graph.dimensions,
            tuple(buffers),
            tuple(Requirement(to_formula(holds), text) for holds, text in self._graph.requirements),
            tuple(setup),
            tuple(steps),
            to_formula(self._bytes),
            tuple(sorted({self.slots[tensor] for tensor in self._used})),
        )

    def explain(self) -> str:
        names = (tensor.name + show_shape(tensor.shape) for tensor in self._stored)
        return f"stored: {', '.join(names) or 'nothing'}"
