"""Giving each group of stages to the first rule that matches it, or else to `fusion`.

A sweep or a scan has been matched by the analysis that made it, and goes to `chain` or `scan`.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace

from opkiln.dsl.ir.expr import Expr, Tensor
from opkiln.dsl.ir.graph import Stage
from opkiln.schedules.analysis.chains.sweeps import Sweep
from opkiln.schedules.analysis.costs import size_in_bytes
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.analysis.scans.units import Scan
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cpu.rules import chain, fusion, prefetching, scan
from opkiln.schedules.cpu.rules.context import Builder, Rule
from opkiln.schedules.cpu.rules.grouping import Group, single
from opkiln.schedules.cpu.rules.repeats import Repeats
from opkiln.schedules.cpu.rules.vectorise import nest
from opkiln.schedules.cpu.statements import GroupPlan, Statement, tensors_of

_FILTER_GROWTH = 3  # F(4x4, 3x3) keeps 36 values for each 9
_FREE_BYTES = 1 << 20  # of growth that any model may have


@dataclass
class Dispatcher(Builder):
    rules: Mapping[str, Rule]

    def add_groups(self, groups: Sequence[Group], results: Sequence[Tensor]) -> None:
        last_read = {t: i for i, g in enumerate(groups) for stage in g.stages for t in stage.reads}
        last_read |= dict.fromkeys(results, len(groups))
        usual, spare = self.context, self._spare_bytes(groups)
        repeats = Repeats(self, len(groups))
        readers = Counter(t for g in groups for t in {t for s in g.stages for t in s.reads})
        # Packed for each of its readers, as a tied embedding would be, it would take too much.
        unpacked = {t for t, n in readers.items() if n > 1 and self._constant_bytes({t}) > spare}
        for number, group in enumerate(groups):
            self.choices.group = number
            # The earliest layers come first, and they gain the most for the fewest bytes.
            weights = self._constant_bytes(group.stages[0].reads)
            self.context = usual
            if _FILTER_GROWTH * weights > spare:
                is_allowed = usual.limits.winograd and not self.choices.group_omits("algorithm")
                limits = replace(usual.limits, winograd=is_allowed, weight_growth=0)
                self.context = replace(usual, limits=limits)
            if not unpacked.isdisjoint(group.stages[0].reads):
                self.context = replace(self.context, constants=self.plan.constants - unpacked)
            outputs = [tensor for stage in group.stages for tensor in stage.outputs]
            read_later = {tensor for tensor in outputs if last_read.get(tensor, -1) > number}
            if not repeats.add(group, read_later):
                self._add_group(group, read_later)
            if (made := self.plan.groups[-1]).rule == "winograd":
                used = {tensor for step in made.steps for tensor in tensors_of(step)}
                spare -= self._constant_bytes(used) - weights

    def _add_group(self, group: Group, read_later: Set[Tensor]) -> None:
        self.plan.groups.append(GroupPlan(group.stages))
        if isinstance(first := group.stages[0], Sweep):
            self._adopt("chain", first.label)
            chain.apply(self, first, read_later)
        elif isinstance(first, Scan):
            self._adopt("scan", first.label)
            scan.apply(self, first, read_later)
        elif len(group.stages) == 1:
            self.add_stage(first)
        else:
            self._remark_on_declines(group.stages)
            self._add_tiled(group, read_later)

    def _spare_bytes(self, groups: Sequence[Group]) -> float:
        """Return how much larger the constants may become."""
        if (share := self.context.limits.weight_growth) is None:
            return math.inf
        stages = [stage for group in groups for stage in group.stages]
        given = {t for s in stages for t in s.reads} - {t for s in stages for t in s.outputs}
        return max(share * self._constant_bytes(given), _FREE_BYTES)

    def _constant_bytes(self, tensors: Set[Tensor]) -> int:
        return sum(size_in_bytes(tensor) for tensor in tensors if tensor in self.plan.constants)

    def add_stage(self, stage: Stage) -> None:
        if (statements := self._by_rule(stage.axes, Store.of(stage), stage.label)) is not None:
            self.add_step(statements)
        else:
            may_split = not self.context.is_frugal and stage.outputs[0] not in self.plan.constants
            self._add_tiled(single(stage, may_split_reduction=may_split), set(stage.outputs))

    def loops_for(self, axes: Sequence[Expr], store: Store) -> list[Statement]:
        return self._by_rule(axes, store) or [
            prefetching.along_streams(self.context, nest.plan(self.context, axes, store))
        ]

    def _by_rule(
        self, axes: Sequence[Expr], store: Store, label: str | None = None
    ) -> list[Statement] | None:
        """Apply the first rule that matches. Verdicts are remarked on only under a `label`."""
        for name, rule in self.rules.items():
            found = rule.match(self.context, axes, store)
            if isinstance(found, Declined):
                statements, verdict = None, f"declined, as {found.reason}"
                if found.decision:
                    found.decision.take(self.choices)
            else:
                statements, verdict = rule.apply(self, axes, store, found), "chosen"
            if label is not None:
                self.remark(f"rule {name} for {label}: {verdict}")
            if statements is not None:
                self.choices.adopt(name)
                if label is not None:
                    self.plan.groups[-1].rule = name
                return statements
        return None

    def _remark_on_declines(self, stages: Sequence[Stage]) -> None:
        for name, rule in self.rules.items():
            outcomes = (rule.match(self.context, stage.axes, Store.of(stage)) for stage in stages)
            reasons = dict.fromkeys(o.reason for o in outcomes if isinstance(o, Declined))
            self.remark(f"rule {name}: declined, as {', or '.join(reasons) or 'it is in a group'}")

    def _adopt(self, rule: str, label: str) -> None:
        self.choices.adopt(rule)
        self.plan.groups[-1].rule = rule
        self.remark(f"rule {rule} for {label}: chosen")

    def _add_tiled(self, group: Group, read_later: Set[Tensor]) -> None:
        self._adopt("tiles", ", ".join(stage.label for stage in group.stages))
        for stage in fusion.apply(self, group, read_later):
            self.remark(f"{stage.label} is folded from a partial result per tile")
            fusion.apply(self, single(stage, may_split_reduction=False), set(stage.outputs))
