"""From a plan's steps to a program: functions, buffers and the formulas for their sizes."""

from collections.abc import Sequence
from typing import Any

import tvm

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ZERO, Expr, Tensor, integer, walk
from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.ir.numeric import typical
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.schedules.analysis.costs import outer_reductions, own_cost
from opkiln.schedules.cpu.emit.explain import explain
from opkiln.schedules.cpu.emit.function import StepEmitter
from opkiln.schedules.cpu.plan import Plan
from opkiln.schedules.cpu.statements import Loop, Nest, Statement, tensors_of
from opkiln.schedules.interface.program import Program, Step
from opkiln.schedules.lowering.placement import Placement
from opkiln.schedules.lowering.sizes import to_formula


def assemble(graph: Graph, plan: Plan) -> Program:
    context = plan.context
    functions: dict[str, Any] = {}

    def shared(step: Sequence[Statement]) -> list[Tensor]:
        return [tensor for tensor in tensors_of(step) if tensor not in context.scratch]

    prepared = [tensor for step in context.setup for tensor in shared(step)]
    placement = Placement(graph, list(map(shared, context.steps)), prepared, context.constants)

    def emit(name: str, body: Sequence[Statement]) -> Step:
        step = StepEmitter(name, body, context.machine, placement.slots, graph.dimensions)
        functions.update(step.emit())
        return Step(name, *map(to_formula, (step.tasks, _cycles(body), step.scratch_bytes)))

    interface = placement.interface(
        [emit(f"setup{i}", body) for i, body in enumerate(context.setup)],
        [emit(f"step{i}", body) for i, body in enumerate(context.steps)],
    )
    return Program(
        tvm.IRModule(functions),
        interface,
        context.choices.to_json(),
        f"{explain(graph, plan)}\n{placement.explain()}",
        context.choices.space,
        reproducible=True,  # tasks share no sums, so the order in which they run changes no bit
    )


def _trips(axes: Sequence[Expr]) -> Expr:
    return index.product(
        index.upper_bound(axis.extent) or max(typical(axis.extent), 1) for axis in axes
    )


def _operations(roots: Sequence[Expr]) -> Expr:
    total = integer(1 + sum(own_cost(e) for e in walk(*roots, skip=(Op.REDUCE,))))
    for reduction in map(Reduction.of, outer_reductions(roots)):
        total += _trips(reduction.axes) * _operations([reduction.where, *reduction.sources])
    return total


def _cycles(statements: Sequence[Statement]) -> Expr:
    """A rough count. Two operations take a cycle, but moving data makes it about one."""
    total = ZERO
    for statement in statements:
        if isinstance(statement, Nest):
            lanes = statement.lane.extent if statement.lane else 1
            total += _trips(statement.axes) * _operations(statement.writes) // lanes
        elif isinstance(statement, Loop):
            total += _trips([statement.axis]) * _cycles(statement.body)
    return total
