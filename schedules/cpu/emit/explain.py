"""A plan as text."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from opkiln.dsl.ir.expr import Expr
from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.show import show
from opkiln.schedules.analysis.costs import outer_reductions
from opkiln.schedules.cpu.statements import LONG_PLAN, Let, Loop, Nest, Plan, Statement, tasks_of
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.machine import Machine
from opkiln.schedules.interface.program import Interface


def explain(
    graph: Graph, plan: Plan, machine: Machine, choices: Choices, interface: Interface
) -> str:
    lines = [
        f"{machine.architecture}, {machine.vector_registers} vectors of "
        f"{machine.vector_bytes} bytes, {machine.threads} threads"
    ]
    is_long = len(plan.groups) >= LONG_PLAN
    firsts = _first_alike(interface) if is_long else {}
    lines += _summary(interface, firsts) if is_long else []
    for number, group in enumerate(plan.groups):
        lines.append(f"group {number}: {'; '.join(stage.label for stage in group.stages)}")
        notes = dict.fromkeys(note for stage in group.stages for note in stage.notes)
        details = [*notes, *group.remarks, *choices.explain(number)]
        if firsts.get(number, number) != number:
            lines += [f"  {line}" for line in (*details, f"the loops of group {firsts[number]}")]
            continue
        for step in () if group.renamed else group.setup:
            details += ["at build time:", *(f"  {line}" for line in _step(step))]
        for step in group.steps:
            details += _step(step)
        lines += [f"  {line}" for line in details]
    lines += plan.remarks
    kept = {
        tensor.name for group in plan.groups for stage in group.stages for tensor in stage.outputs
    }
    inlined = dict.fromkeys(s.label for s in graph.stages if s.outputs[0].name not in kept)
    lines.append(f"computed where they are read: {', '.join(inlined) or 'nothing'}")
    return "\n".join(lines)


def _first_alike(interface: Interface) -> dict[int, int]:
    """Return, for each group that has steps, the first group that runs the same functions."""
    functions = (step.function for step in interface.steps)
    known: dict[tuple[str, ...], int] = {}
    return {
        number: known.setdefault(tuple(itertools.islice(functions, group.steps)), number)
        for number, group in enumerate(interface.groups)
        if group.steps
    }


def _summary(interface: Interface, firsts: Mapping[int, int]) -> list[str]:
    """Return a line for each set of groups that run the same code."""
    lines = [f"summary: a call runs {len(firsts)} groups, of {len(set(firsts.values()))} kinds"]
    for first, count in Counter(firsts.values()).items():
        group = interface.groups[first]
        lines.append(f"  {first:>4} {f'x{count}' * (count > 1):<4} {group.rule:<11} {group.label}")
    return lines


def _range(axis: Expr) -> str:
    return f"{axis.data.name} < {show(axis.extent, 3)}"


def _step(statements: Sequence[Statement]) -> list[str]:
    axes, body = tasks_of(statements)
    if not axes:
        return list(_statements(body))
    return [f"in parallel for {', '.join(map(_range, axes))}", *_statements(body, "  ")]


def _statements(statements: Sequence[Statement], indent: str = "") -> Iterator[str]:
    for statement in statements:
        if isinstance(statement, Nest):
            yield indent + _nest(statement)
        elif isinstance(statement, Loop):
            yield f"{indent}for {_range(statement.axis)}"
            yield from _statements(statement.body, indent + "  ")
        elif isinstance(statement, Let):
            yield from _statements(statement.body, indent)
        else:
            yield f"{indent}{statement.description}"
            yield from _statements(statement.body, indent + "  ")


def _nest(nest: Nest) -> str:
    lanes = nest.lane.extent.data if nest.lane else 1
    axes = []
    for axis in nest.axes:
        steps = [f"{nest.unroll[axis]} at a time"] if axis in nest.unroll else []
        steps += [f"in vectors of {lanes}"] if axis is nest.vector else []
        axes.append(_range(axis) + (f" ({', '.join(steps)})" if steps else ""))
    text = f"write {', '.join(dict.fromkeys(t.name for write in nest.writes for t in write.data))}"
    text += f" for {', '.join(axes)}" if axes else ""
    if nest.is_nontemporal or (nest.shortcut and nest.shortcut[1].is_nontemporal):
        text += ", past the caches" if nest.is_nontemporal else ", past the caches if it is large"
    roots: Sequence[Expr] = nest.writes
    while found := outer_reductions(roots):
        reduction = Reduction.of(found[0])
        text += f", reducing {', '.join(map(_range, reduction.axes))}"
        roots = reduction.sources
    return text
