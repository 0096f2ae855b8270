"""Tune a case of the harness."""

from typing import Any

from opkiln.tools.harness.cases import Case
from opkiln.tools.harness.subject import Subject
from opkiln.tools.order import Order
from opkiln.tools.tuning.session import Outcome
from opkiln.tools.tuning.tune import budget_of, tune_order


def tune_case(case: Case, target: Any, seconds: float, rpc: str | None) -> Outcome:
    budget, subject = budget_of(seconds), Subject(case)
    arrays = subject.inputs(subject.passes[0], seed=0)
    constants = {position: arrays[position] for position in case.constants}
    inputs = [array for position, array in enumerate(arrays) if position not in constants]
    shapes = subject.build_shapes
    order = Order.of(subject.fn, shapes, subject.dtypes, case.attrs, constants, target, None)
    return tune_order(order, budget, inputs, rpc)[1]
