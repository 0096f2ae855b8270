"""`te.extern` stages, which are opaque, and the graphs that run between them."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from opkiln.dsl.ir.expr import Tensor
from opkiln.dsl.ir.graph import Graph, Stage, needed_stages


@dataclass(frozen=True, eq=False)
class Extern:
    """A `te.extern` stage. Its inputs and outputs have their declared dtypes, and are stored."""

    operation: Any
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    variables: dict[str, Any]  # te's variable for each run-time dimension

    @property
    def name(self) -> str:
        return self.operation.name


def needed(graph: Graph, externs: Sequence[Extern]) -> tuple[tuple[Stage, ...], Sequence[Extern]]:
    """Return the stages and externs that the results depend on, keeping their order."""
    results, kept = set(graph.results), []
    stages = needed_stages(graph.stages, results)
    for extern in reversed(externs):
        if any(not stage.reads.isdisjoint(extern.outputs) for stage in stages):
            kept.append(extern)
            results.update(extern.inputs)
            stages = needed_stages(graph.stages, results)
    return stages, kept[::-1]


def cut(graph: Graph, externs: Sequence[Extern]) -> list[Graph | Extern]:
    """Cut `graph` into each extern, a graph before it for its inputs, and one for the outputs.

    A graph takes the declaration's inputs and then the outputs of externs that it reads. A stage
    that two graphs need is computed in both. An index is checked in the first graph that can.
    """
    pieces: list[Graph | Extern] = []
    statuses = dict(graph.statuses)
    for position, extern in enumerate(externs):
        later = {tensor for other in externs[position:] for tensor in other.outputs}
        checks = {t: statuses.pop(t) for t in list(statuses) if _is_known(graph, t, later)}
        if extern.inputs:
            pieces.append(_part(graph, externs, extern.inputs, checks))
        else:
            statuses |= checks
        pieces.append(extern)
    return [*pieces, _part(graph, externs, graph.outputs, statuses)]


def _is_known(graph: Graph, tensor: Tensor, unknown: Set[Tensor]) -> bool:
    return all(stage.reads.isdisjoint(unknown) for stage in needed_stages(graph.stages, [tensor]))


def _part(
    graph: Graph, externs: Sequence[Extern], outputs: Sequence[Tensor], statuses: dict[Tensor, str]
) -> Graph:
    stages = needed_stages(graph.stages, [*outputs, *statuses])
    read = {tensor for stage in stages for tensor in stage.reads}
    inputs = (*graph.inputs, *(t for extern in externs for t in extern.outputs if t in read))
    return replace(graph, inputs=inputs, outputs=tuple(outputs), stages=stages, statuses=statuses)
