"""The way in: from a stage graph to a program."""

from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.ir.limits import room_to_recurse
from opkiln.schedules.cuda.emit.program import assemble
from opkiln.schedules.cuda.plan import plan
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.gpu import Gpu
from opkiln.schedules.interface.limits import Limits, within_limits
from opkiln.schedules.interface.program import Program


@room_to_recurse()
def schedule(graph: Graph, gpu: Gpu, limits: Limits, config: str | None, strict: bool) -> Program:
    """For `config` and `strict`, see `Choices`."""

    def attempt(frugal: bool) -> Program:
        context = Context(gpu, limits, Choices(config, strict=strict), frugal)
        return assemble(graph, plan(graph, context), context.choices)

    return within_limits(attempt, limits, threads=0)
