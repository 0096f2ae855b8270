"""What each group of a plan stands for and what it must do, for `explain` and `profile`."""

from collections.abc import Iterator, Sequence

from opkiln.dsl import marks
from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ZERO, Expr, find
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import typical
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.schedules.cpu.statements import GroupPlan, Plan
from opkiln.schedules.interface.formula import Formula
from opkiln.schedules.interface.program import Group
from opkiln.schedules.lowering.sizes import to_formula


def trips(axes: Sequence[Expr]) -> Expr:
    return index.product(
        index.upper_bound(axis.extent) or max(typical(axis.extent), 1) for axis in axes
    )


def summaries(plan: Plan) -> Iterator[Group]:
    # By identity, as a repeated group has the very same steps.
    work: dict[int, tuple[Formula, Formula]] = {}
    for group in plan.groups:
        stages = [part for stage in group.stages for part in stage.parts]
        notes = [note for stage in stages for note in stage.notes if note.startswith(marks.HOLDS)]
        names = [*(note.removeprefix(marks.HOLDS) for note in notes), *(s.label for s in stages)]
        if id(group.steps) not in work:
            work[id(group.steps)] = _work(stages, group, plan)
        label = ", ".join(dict.fromkeys(names))
        yield Group(label, group.rule, len(group.steps), *work[id(group.steps)])


def _work(stages: Sequence[Stage], group: GroupPlan, plan: Plan) -> tuple[Formula, Formula]:
    """Return a group's operations, and the bytes that it touches."""
    terms = sum(map(_terms, find(Op.REDUCE, *(v for s in stages for v in s.values))), ZERO)
    points = sum((trips(stage.axes) for stage in stages), terms)
    touched = dict.fromkeys(t for step in group.steps for t in plan.shared_tensors(step))
    # A gather reads no more of its table than it has points.
    sizes = (index.minimum(index.product(t.shape), points) * itemsize(t.dtype) for t in touched)
    return to_formula(terms * 2), to_formula(sum(sizes, ZERO))


def _terms(e: Expr) -> Expr:
    """Return the terms that a reduction folds, at all the points that it depends on."""
    own = Reduction.of(e).axes
    return trips([*own, *(v for v in find(Op.VAR, e) if e.uses(v))])
