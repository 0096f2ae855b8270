"""From a traced declaration to its checked stage graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opkiln.dsl import marks
from opkiln.dsl.errors import ArgumentError, UnsupportedError
from opkiln.dsl.ir import logic
from opkiln.dsl.ir.copying import original_of
from opkiln.dsl.ir.expr import FALSE, TRUE, Expr, Tensor, dimension, integer
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.show import show, show_shape
from opkiln.dsl.ir.verify import verified
from opkiln.dsl.process import room_to_recurse
from opkiln.dsl.te.declaration import Declaration
from opkiln.dsl.te.reader.externs import Extern, cut, needed
from opkiln.dsl.te.reader.ranges import checks_of
from opkiln.dsl.te.reader.stages import StageReader, copy_of


def read_graph(declaration: Declaration) -> Graph:
    """Read the stages that `declaration` needs. Each output is written by a copy of its own."""
    graph, pieces = read_pieces(declaration)
    for piece in pieces:
        if isinstance(piece, Extern):
            raise UnsupportedError(f"stage {piece.name} is a te.extern, which no graph can hold")
    return graph


@room_to_recurse()
def read_pieces(
    declaration: Declaration, sizes: Mapping[str, int] | None = None
) -> tuple[Graph, list[Graph | Extern]]:
    """Return the whole graph, with gaps for `te.extern` stages, and the pieces to run in turn.

    `sizes` fixes all of the run-time dimensions. The constants are the last of the inputs.
    """
    names = {var: name for name, var in declaration.dimensions.items()}

    def dimension_of(var: Any) -> Expr:
        if var not in names:
            raise UnsupportedError(
                f"the declaration uses the variable {var.name}, which is no axis of the stage that "
                "uses it and no dimension of an input; list a reduction axis in axis=, name a "
                "run-time dimension by a string in shapes, or pass a scalar as an input of shape ()"
            )
        return dimension(names[var]) if sizes is None else integer(sizes[names[var]])

    has_float64 = any(str(tensor.dtype) == "float64" for tensor in declaration.inputs)
    reader = StageReader(dimension_of, has_float64=has_float64, aliases=declaration.aliases)
    inputs = tuple(reader.read([*declaration.inputs, *declaration.constants]))
    copies = [
        copy_of(source, str(declared.dtype))
        for source, declared in zip(
            reader.read(declaration.outputs), declaration.outputs, strict=True
        )
    ]
    externs, feeds = [], []
    for extern in reader.externs.values():
        dtypes = [str(tensor.dtype) for tensor in extern.operation.inputs]
        stores = list(map(copy_of, extern.inputs, dtypes))
        stored = tuple(store.outputs[0] for store in stores)
        externs.append(replace(extern, inputs=stored, variables=declaration.dimensions))
        feeds += stores
    checks = _checks(reader)
    graph = Graph(
        inputs,
        tuple(copy.outputs[0] for copy in copies),
        tuple(declaration.dimensions if sizes is None else ()),
        (
            *map(reader.noted, reader.stages),
            *(stage for stage, _ in checks),
            *feeds,
            *copies,
        ),
        _requirements(reader, declaration.guards if sizes is None else ()),
        {stage.outputs[0]: message for stage, message in checks},
    )
    stages, used = needed(graph, externs)
    for tensor in sorted(set(reader.placeholders).difference(inputs), key=lambda t: t.serial):
        if any(tensor in stage.reads for stage in stages):
            raise ArgumentError(
                f"the declaration reads the placeholder {tensor.name}, which is not one of its "
                "inputs; take it as an argument"
            )
    graph = replace(graph, stages=stages)
    pieces = cut(graph, used) if used else [graph]
    return graph, [verified(p, "reading") if isinstance(p, Graph) else p for p in pieces]


def _checks(reader: StageReader) -> list[tuple[Stage, str]]:
    """Return the stages that check indices at run time, each with its message."""
    checks, proven = dict[Any, tuple[Stage, str]](), set[Stage]()
    for stage in reader.stages:
        is_derived = reader.mark(stage, marks.DERIVED_FROM) is not None  # right by construction
        if is_derived or reader.mark(stage, marks.IN_RANGE) or original_of(stage) in proven:
            continue
        scattered = reader.mark(stage, marks.SCATTER)
        own = list(checks_of(stage, scattered=scattered, given=reader.fact(stage)))
        checks |= {check.values: (check, message) for check, message in own}
        if not own:
            proven.add(original_of(stage))
    return list(checks.values())


def _requirements(reader: StageReader, guards: Sequence[Expr]) -> tuple[tuple[Expr, str], ...]:
    stated = [reader.mark(stage, marks.REQUIREMENT) for stage in reader.stages]
    messages = {
        guard: f"this kernel is for sizes where {show(guard)}, as its declaration asks about that "
        "in Python; for other sizes, build it with those as numbers, or use opkiln.op"
        for guard in guards
    }
    for condition, message in filter(None, stated):
        messages.setdefault(
            reader.expression_reader("a requirement").value(condition), str(message)
        )
    firsts: dict[Expr, Tensor] = {}
    for tensor in (tensor for stage in reader.stages for tensor in stage.outputs):
        for size in tensor.shape:
            firsts.setdefault(size, tensor)
    for size, tensor in firsts.items():
        message = f"{tensor.name} has shape {show_shape(tensor.shape)}; no size may be negative"
        messages.setdefault(logic.not_negative(size), message)
    if FALSE in messages:
        raise ArgumentError(messages[FALSE])
    return tuple((condition, text) for condition, text in messages.items() if condition is not TRUE)
