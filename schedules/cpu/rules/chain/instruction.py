"""A sweep's products by a matrix instruction, as contractions inside its tasks."""

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.ir.expr import Expr, find
from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, reduce
from opkiln.dsl.ir.rewrite import substitute
from opkiln.schedules.analysis.chains.sinks import Domain
from opkiln.schedules.analysis.chains.sweeps import Sweep
from opkiln.schedules.analysis.contractions import Contraction
from opkiln.schedules.analysis.narrowing import narrowed
from opkiln.schedules.cpu.rules.chain.frame import Frame, assigning
from opkiln.schedules.cpu.rules.contraction import task
from opkiln.schedules.cpu.rules.contraction.estimates import PLAIN
from opkiln.schedules.cpu.rules.contraction.sides import Sides
from opkiln.schedules.cpu.rules.contraction.words import in_words
from opkiln.schedules.cpu.statements import Statement
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.instructions import Instruction


@dataclass(frozen=True)
class SweepsConfig:
    instruction: str


def choose(graph: Graph, rows: Sequence[Instruction], choices: Choices) -> Instruction | None:
    """Pick one instruction for all sweeps, so that an element has the same bits in each.

    There is none if another stage computes some elements for itself, as a loss does at its labels.
    """
    sweeps = [stage for stage in graph.stages if isinstance(stage, Sweep)]
    sinks = [(sweep.domain, sink) for sweep in sweeps for sink in sweep.sinks]
    elements = [(domain, e) for domain, sink in sinks for e in domain.products(sink.parts)]
    fitting = {row.name: row for row in rows if any(fits(row, *each) for each in elements)}
    if not fitting:
        return None
    own = {e.args[0] for _, e in elements}
    for stage in graph.stages:
        for other in (e for e in find(Op.REDUCE, *stage.values) if e not in own):
            is_in_order = not Reduction.of(other).reducer.reorderable
            if is_in_order and other.args[1].op is Op.MUL:
                return None
    usual = SweepsConfig(PLAIN if choices.omits("sweeps") else next(iter(fitting)))
    return fitting.get(choices.pick("sweeps", usual, instruction=(PLAIN, *fitting)).instruction)


def fits(row: Instruction, domain: Domain, element: Expr) -> bool:
    (depth,), factors = Reduction.of(element).axes, domain.factors(element) or ()
    is_long = depth.extent.op is Op.CONST and depth.extent.data > row.packed
    is_exact = all(e.reads and narrowed(e, row.left) is not None for e in factors)
    return is_long and is_exact and element.dtype == row.total


def product(
    frame: Frame, row: Instruction, element: Expr, tile: Expr
) -> tuple[list[Statement], list[Statement]]:
    """Return the nests that pack a block's rows, and those that then fill `tile`."""
    context, declared = frame.builder.context, Reduction.of(element)
    point = frame.at(frame.padded_row)
    total = reduce(Op.ADD, substitute(declared.sources[0], point), declared.axes)
    store = assigning([substitute(tile, point)], [total])
    whole = Contraction(store, total.args[0], (), (frame.column,), (frame.padded_row,))
    found = in_words(context, whole, row)
    assert found is not None
    sides = Sides(context, *found)
    sizes = frame.most_columns, frame.most_rows, volume(sides.depth)
    return task.as_one_block(frame.builder, sides, sizes)
