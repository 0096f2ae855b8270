"""Turning a plan's steps into a program: functions, buffers and the formulas for their sizes."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from opkiln.dsl.ir.expr import ZERO, Expr, integer, walk
from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.process import room_to_recurse
from opkiln.schedules.analysis.costs import outer_reductions, own_cost
from opkiln.schedules.analysis.forms import Form
from opkiln.schedules.cpu.emit.explain import explain
from opkiln.schedules.cpu.emit.function import StepEmitter
from opkiln.schedules.cpu.emit.summary import summaries, trips
from opkiln.schedules.cpu.statements import GroupPlan, Let, Loop, Nest, Plan, Statement
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.machine import Machine
from opkiln.schedules.interface.program import Program, Step
from opkiln.schedules.lowering.placement import Placement
from opkiln.schedules.lowering.sizes import to_formula

_IN_REGISTER_TILES = 4  # operations a cycle; a rough estimate


def emit_program(graph: Graph, plan: Plan, machine: Machine, choices: Choices) -> Program:
    emitters = list[StepEmitter]()
    setup = [(group, step) for group in plan.groups for step in group.setup]
    steps = [(group, step) for group in plan.groups for step in group.steps]
    prepared = [tensor for group, step in setup for tensor in group.own(plan.shared_tensors(step))]
    used = [group.own(plan.shared_tensors(step)) for group, step in steps]
    placement = Placement(graph, used, prepared, plan.constants)
    forms: dict[int, Form] = {}  # by identity, as a repeated group has the very same steps

    def emit(phase: str, bodies: Sequence[tuple[GroupPlan, list[Statement]]]) -> Iterator[Step]:
        known: dict[Hashable, Step] = {}
        for number, (group, body) in enumerate(bodies):
            if (form := forms.get(id(body))) is None:
                form = forms[id(body)] = Form(body, placement.slots.__contains__)
            shared = [tensor for tensor in form.tensors if tensor in placement.slots]
            if (step := known.get(form.key)) is None:
                name, slots = f"{phase}{number}", {tensor: i for i, tensor in enumerate(shared)}
                # A CPU that exports for another runs the set-up itself.
                own = StepEmitter(name, body, machine, slots, graph.dimensions, phase == "setup")
                emitters.append(own)
                tasks, cost, room = map(to_formula, (own.tasks, _cycles(body), own.scratch_bytes))
                step = known[form.key] = Step(name, tasks, cost, room)
            yield replace(step, buffers=tuple(placement.slots[t] for t in group.own(shared)))

    interface = placement.interface(emit("setup", setup), emit("step", steps))
    interface = replace(interface, groups=tuple(summaries(plan)))
    return Program(
        functools.partial(_emit, emitters),
        interface,
        choices.to_json(),
        f"{explain(graph, plan, machine, choices, interface)}\n{placement.explain()}",
        choices.space,
        reproducible=True,  # tasks share no sums, so the order in which they run changes no bit
    )


@room_to_recurse()
def _emit(steps: Sequence[StepEmitter], take: Callable[[str, Any], None]) -> None:
    for step in steps:
        step.emit(take)


def _operations(roots: Sequence[Expr]) -> Expr:
    total = integer(1 + sum(own_cost(e) for e in walk(*roots, skip=(Op.REDUCE,))))
    for reduction in map(Reduction.of, outer_reductions(roots)):
        total += trips(reduction.axes) * _operations([reduction.where, *reduction.sources])
    return total


def _cycles(statements: Sequence[Statement]) -> Expr:
    """Estimate the cycles, at one an operation: a core could do two, but it also moves data."""
    total = ZERO
    for statement in statements:
        if isinstance(statement, Nest):
            lanes = statement.lane.extent if statement.lane else 1
            # A register tile shares its loads, and does two multiply-adds a cycle.
            rate = lanes * (_IN_REGISTER_TILES if statement.is_register_tile else 1)
            total += trips(statement.axes) * _operations(statement.writes) // rate
        elif isinstance(statement, Loop):
            total += trips([statement.axis]) * _cycles(statement.body)
        elif isinstance(statement, Let) or not statement.is_rare:
            total += _cycles(statement.body)
    return total
