"""The stages of a derivative that cannot be declared yet, as they are part of a recurrence."""

import functools
from collections.abc import Callable, Collection, Sequence

from opkiln.dsl.ir.expr import Expr, Tensor
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.recurrences import in_units, redirected
from opkiln.dsl.te.writer import Writer


class Backlog:
    """Declares each stage at once, unless it needs a tensor that has only been promised."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.stages: list[Stage] = []
        self.tensors: set[Tensor] = set()  # the promised ones, and the outputs of `stages`

    def promise(self, name: str, model: Tensor, dtype: str) -> Tensor:
        """Return a tensor of the shape of `model`, which stages may read before `settle`."""
        self.tensors.add(tensor := Tensor(name, model.shape, dtype))
        return tensor

    def add(self, *stages: Stage) -> None:
        if any(not self.tensors.isdisjoint(stage.reads) for stage in stages):
            self.stages += stages
            self.tensors.update(tensor for stage in stages for tensor in stage.outputs)
        else:
            for unit in in_units(stages):
                self.writer.write(unit)

    def settle(
        self,
        formulas: Collection[Stage],
        prepare: Callable[[list[Stage]], Sequence[Stage]] = lambda stages: stages,
    ) -> None:
        """Put a formula in place of each promised tensor, and declare the prepared stages."""
        writers = {formula.outputs[0]: formula for formula in formulas}
        stages = [redirected(stage, functools.partial(_opened, writers)) for stage in self.stages]
        self.stages, self.tensors = [], set()
        for unit in in_units(prepare(stages)):
            self.writer.write(unit)


def _opened(writers: dict[Tensor, Stage], e: Expr) -> Expr | None:
    return writers[e.data].value_at(e.data, e.args) if e.data in writers else None
