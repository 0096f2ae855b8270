"""A sweep's products by a matrix instruction, as contractions inside its tasks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opkiln.dsl.ir.expr import Expr, variable
from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.ir.numeric import typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, reduce
from opkiln.dsl.ir.rewrite import substitute
from opkiln.schedules.analysis.chains.sinks import Domain, Sink
from opkiln.schedules.analysis.chains.sweeps import Sweep, computes_single_products
from opkiln.schedules.analysis.contractions import Contraction
from opkiln.schedules.analysis.narrowing import narrowed
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cpu.rules.chain.frame import Frame, assigning
from opkiln.schedules.cpu.rules.contraction import task
from opkiln.schedules.cpu.rules.contraction.estimates import PLAIN
from opkiln.schedules.cpu.rules.contraction.pieces import PIECES, piece_of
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
    if not fitting or computes_single_products(graph):
        return None
    usual = SweepsConfig(PLAIN if choices.omits("sweeps") else next(iter(fitting)))
    return fitting.get(choices.pick("sweeps", usual, instruction=(PLAIN, *fitting)).instruction)


def fits(row: Instruction, domain: Domain, element: Expr) -> bool:
    (depth,), factors = Reduction.of(element).axes, domain.factors(element) or ()
    is_long = depth.extent.op is Op.CONST and depth.extent.data > row.packed
    return is_long and all(_is_exact(row, e) for e in factors) and element.dtype == row.total


def _is_exact(row: Instruction, factor: Expr) -> bool:
    return bool(factor.reads) and narrowed(factor, row.left) is not None


def product(
    frame: Frame, row: Instruction, element: Expr, tile: Expr
) -> tuple[list[Statement], list[Statement]]:
    """Return the nests that pack a block's rows, and those that then fill `tile`."""
    declared, point = Reduction.of(element), frame.at(frame.padded_row)
    total = reduce(Op.ADD, substitute(declared.sources[0], point), declared.axes)
    store = assigning([substitute(tile, point)], [total])
    whole = Contraction(store, total.args[0], (), (frame.column,), (frame.padded_row,))
    return _as_one_block(frame, row, whole, (frame.most_columns, frame.most_rows))


def for_sink(frame: Frame, sink: Sink) -> Instruction | None:
    """Return the instruction for a sink that contracts a side, if it is to have one.

    Its weights go in as three pieces each, so only an instruction on tiles is the quicker for it.
    """
    assert sink.operand is not None and sink.feature is not None
    row, choices = frame.builder.context.sweeps_instruction, frame.builder.choices
    if row is None or row.is_on_vectors or typical(sink.feature.extent) < row.columns:
        return None
    if sink.operand.dtype != row.total or not _is_exact(row, sink.operand):
        return None
    if not (sink.operand.uses(sink.feature) and frame.domain.spans(sink.terms[0])):
        return None
    return row if choices.switch("pieces", "used", not choices.group_omits("pieces")) else None


def contraction(
    frame: Frame, row: Instruction, sink: Sink, weight: Expr, update: Callable[[Expr], Store]
) -> tuple[list[Statement], list[Statement]]:
    """Return the nests for a block, and those that add one tile's terms to the sink's result.

    The operand must be finite, as it may meet a piece that is 0.
    """
    assert sink.operand is not None and sink.feature is not None
    is_by_row, piece = sink.kept is frame.domain.rows, variable("piece", PIECES)
    point = frame.at(frame.padded_row if is_by_row else frame.row)
    source = substitute(piece_of(weight, piece) * sink.operand, point)
    total = reduce(Op.ADD, source, [frame.column if is_by_row else frame.row, piece])
    sides = (sink.feature, frame.padded_row) if is_by_row else (frame.column, sink.feature)
    whole = Contraction(update(total).at(point), total.args[0], (), sides[:1], sides[1:])
    features = typical(sink.feature.extent)
    sizes = (features, frame.most_rows) if is_by_row else (frame.most_columns, features)
    packing, nests = _as_one_block(frame, row, whole, sizes)
    return ([], [*packing, *nests]) if is_by_row else (packing, nests)


def _as_one_block(
    frame: Frame, row: Instruction, whole: Contraction, sizes: tuple[int, int]
) -> tuple[list[Statement], list[Statement]]:
    found = in_words(frame.builder.context, whole, row)
    assert found is not None
    sides = Sides(frame.builder.context, *found)
    return task.as_one_block(frame.builder, sides, (*sizes, volume(sides.depth)), [frame.origin])
