"""Schedules for CPUs. `planner` lists the rules, each in a file of its own."""

from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.ir.limits import room_to_recurse
from opkiln.schedules.cpu.emit.program import assemble
from opkiln.schedules.cpu.plan import plan
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.limits import Limits, within_limits
from opkiln.schedules.interface.machine import Machine
from opkiln.schedules.interface.program import Program

__all__ = ["schedule"]


@room_to_recurse()
def schedule(
    graph: Graph,
    machine: Machine,
    *,
    constants: frozenset[int] = frozenset(),
    limits: Limits | None = None,
    config: str | None = None,
    strict: bool = True,
) -> Program:
    """`constants` are positions of inputs. For `config` and `strict`, see `Choices`."""
    fixed, allowed = {graph.inputs[i] for i in constants}, limits or Limits()

    def attempt(frugal: bool) -> Program:
        return assemble(
            graph,
            plan(graph, machine, fixed, allowed, Choices(config, strict=strict), frugal=frugal),
        )

    return within_limits(attempt, allowed, machine.threads)
