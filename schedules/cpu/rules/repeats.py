"""Planning equal groups once. A model's layers differ only in their tensors."""

from collections.abc import Hashable, Set
from dataclasses import replace

from opkiln.dsl.ir.expr import Tensor
from opkiln.schedules.analysis.forms import Form
from opkiln.schedules.cpu.rules.context import Builder
from opkiln.schedules.cpu.rules.grouping import Group
from opkiln.schedules.cpu.statements import LONG_PLAN


class Repeats:
    def __init__(self, builder: Builder, groups: int) -> None:
        self._builder, self._is_wanted = builder, groups >= LONG_PLAN
        self._firsts: dict[Hashable, tuple[int, Form]] = {}

    def add(self, group: Group, read_later: Set[Tensor]) -> bool:
        """Add the next group with the steps of an earlier one, and return whether there was one."""
        plan, choices = self._builder.plan, self._builder.choices
        number = len(plan.groups)
        if not self._is_wanted or number == 0:  # the first also has the whole graph's decisions
            return False
        context = self._builder.context
        form = Form(group, lambda t: (t in plan.constants, t in read_later, context.ranges.get(t)))
        key = form.key, context.limits, choices.given_for(number)
        first, original = self._firsts.setdefault(key, (number, form))
        if first == number:
            return False
        model, renamed = plan.groups[first], dict(zip(original.tensors, form.tensors, strict=True))
        for step in (*model.setup, *model.steps):
            for tensor in (t for t in plan.shared_tensors(step) if t not in renamed):
                renamed[tensor] = Tensor(tensor.name, tensor.shape, tensor.dtype)
                if tensor in plan.constants:
                    plan.constants.add(renamed[tensor])
        label = "; ".join(stage.label for stage in group.stages)
        remarks = [f"rule {model.rule} for {label}: chosen, as for group {first}"]
        plan.groups.append(replace(model, stages=group.stages, remarks=remarks, renamed=renamed))
        choices.repeat(first, number)
        return True
