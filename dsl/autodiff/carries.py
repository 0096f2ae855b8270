"""The gradient that each step of a recurrence hands to the steps before it."""

import functools
from collections.abc import Sequence, Set
from dataclasses import replace

from opkiln.dsl.autodiff.adjoints import AddStage, Adjoint
from opkiln.dsl.autodiff.backlog import Backlog
from opkiln.dsl.autodiff.inversion import Contribution
from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.bounds import greatest
from opkiln.dsl.ir.expr import ZERO, Expr, Tensor, constant_of, find
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import Recurrence, cycles_of, lag_of, redirected
from opkiln.dsl.ir.rewrite import substitute
from opkiln.dsl.ir.values import const, load, select, working_dtype


class Carries:
    """What a step owes for a state is kept at the step that read it, and fetched from there.

    So each stage of the gradient reads just the rows that its forward stage did.
    """

    def __init__(self, recurrence: Recurrence, backlog: Backlog, add_stage: AddStage) -> None:
        self._recurrence, self._backlog, self._add_stage = recurrence, backlog, add_stage
        self._promised: dict[Tensor, Tensor] = {}
        # By state and lag. What is read at a varying lag is gathered in place, under lag 0.
        self._owed: dict[Tensor, dict[int, Adjoint]] = {}

    def incoming(self, state: Tensor) -> Tensor:
        """Return a tensor that stands for the gradient of `state` from later steps."""
        self._owed[state] = {}
        self._promised[state] = self._backlog.promise(state.name, state, working_dtype(state.dtype))
        return self._promised[state]

    def is_carried(self, stage: Stage, read: Expr) -> bool:
        return read.data in self._owed and lag_of(stage, read) is not ZERO

    def add(self, stage: Stage, read: Expr, contribution: Contribution) -> None:
        """Add the gradient of `read`, which is of an earlier step."""
        if lag := constant_of(lag_of(stage, read)) or 0:
            contribution = replace(contribution, indices=(stage.axes[0], *read.args[1:]))
        blank = replace(Adjoint.of(read.data), keeps_first_axis=True)
        self._owed[read.data].setdefault(lag, blank).add(contribution, self._add_stage)

    def close(self, handwritten: Set[Tensor]) -> None:
        """Declare the reverse recurrence. The `handwritten` tensors come from a defvjp."""
        formulas = [self._formula(state, tensor) for state, tensor in self._promised.items()]
        self._backlog.settle(formulas, functools.partial(self._ordered, handwritten))

    def _formula(self, state: Tensor, promised: Tensor) -> Stage:
        axes, terms = Adjoint.of(state).axes, []
        for lag, owed in self._owed[state].items():
            if not (parts := owed.dense + owed.sparse):
                continue
            later, value = [axes[0] + lag, *axes[1:]], owed.total(parts)
            if value.reads <= self._backlog.tensors:  # it only passes a gradient on
                value = substitute(value, dict(zip(owed.axes, later, strict=True)))
            else:
                value = load(self._add_stage(owed.name, owed.axes, [value], ())[0], later)
            terms.append(select(logic.below(later[0], axes[0].extent), value, 0))
        total = functools.reduce(Expr.__add__, terms) if terms else const(0, promised.dtype)
        return Stage((promised,), axes, (total,))

    def _ordered(self, handwritten: Set[Tensor], stages: list[Stage]) -> Sequence[Stage]:
        """Return `stages`, with indices that show a read of another step to be of a later one."""
        check_steps(stages, self._recurrence.length, handwritten)
        own = {s: {t for each in c for t in each.outputs} for c in cycles_of(stages) for s in c}

        def later(stage: Stage, e: Expr) -> Expr | None:
            if e.data not in own[stage] or (lag := lag_of(stage, e)) is ZERO or greatest(lag) < 0:
                return None
            return load(e.data, [index.maximum(e.args[0], stage.axes[0] + 1), *e.args[1:]])

        return [redirected(s, functools.partial(later, s)) if s in own else s for s in stages]


def check_steps(stages: Sequence[Stage], length: Expr, handwritten: Set[Tensor]) -> None:
    """Refuse a defvjp that is inside a recurrence of `stages`, and does not go step by step."""
    for cycle in cycles_of(stages):
        own = {tensor for stage in cycle for tensor in stage.outputs}
        for stage in (stage for stage in cycle if stage.outputs[0] in handwritten):
            reads = [e for e in find(Op.LOAD, *stage.values) if e.data in own]
            is_timed = stage.outputs[0].shape[:1] == (length,)
            if not is_timed or any(e.args[:1] != stage.axes[:1] for e in reads):
                raise UnsupportedError(
                    f"a defvjp in the step of a scan has a stage, {stage.label}, that does not "
                    "keep to one step on its first axis; write the loop with ops.scan, or give "
                    "the whole scan a defvjp"
                )
