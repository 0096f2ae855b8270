"""Reordering the dimensions of tensors that the caller never sees."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from typing import TypeVar

from opkiln.dsl.ir.copying import original_of
from opkiln.dsl.ir.expr import ONE, Expr, Tensor, find, node, variable
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import transform
from opkiln.schedules.analysis import contractions
from opkiln.schedules.analysis.contractions import is_contraction
from opkiln.schedules.analysis.costs import elements, occurrences
from opkiln.schedules.analysis.layers import streams_weights
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.analysis.strides import flat_offset, stride

# These thresholds are rough estimates.
_LEAST_REUSE = 16  # reads of each element that pay for a transposed copy
_LEAST_ROW = 4
_LEAST_CHANNELS = 16
_LEAST_SUM = 128  # terms

Item = TypeVar("Item")
# For a tensor, the one that replaces it and the dimension that has moved to the end.
Moves = Mapping[Tensor, tuple[Tensor, int]]


def _moved_last(items: Sequence[Item], place: int) -> tuple[Item, ...]:
    return (*items[:place], *items[place + 1 :], items[place])


def _reordered(tensor: Tensor, dim: int, suffix: str = "") -> tuple[Tensor, int]:
    return Tensor(tensor.name + suffix, _moved_last(tensor.shape, dim), tensor.dtype), dim


def _reading(stage: Stage, moves: Moves) -> Stage:
    def moved(e: Expr) -> Expr | None:
        if e.op is not Op.LOAD or e.data not in moves:
            return None
        return node(Op.LOAD, e.dtype, _moved_last(e.args, moves[e.data][1]), moves[e.data][0])

    if stage.reads.isdisjoint(moves):
        return stage
    return replace(stage, values=tuple(transform(stage.values, moved)))


def _innermost(stage: Stage) -> Expr | None:
    return next((axis for axis in reversed(stage.axes) if axis.extent is not ONE), None)


def transpose_small_operands(graph: Graph) -> Graph:
    """Give a transposed copy to a small operand that is read again and again across its rows.

    So it is with a depthwise filter, whose channels lie outermost while the image's lie innermost.
    """
    crosswise = functools.cache(_crosswise)
    return _with_transposes(graph, lambda stage: crosswise(original_of(stage)) and crosswise(stage))


def weights_along_sums(constants: Set[Tensor]) -> Callable[[Graph], Graph]:
    """Return a rewrite for a vector's product with a constant matrix, each element read once.

    With the summed axis innermost, the matrix is one stream through memory and no sum is stored.
    """

    def transpose_weights(graph: Graph) -> Graph:
        readers = Counter(tensor for stage in graph.stages for tensor in stage.reads)

        def weights(stage: Stage) -> list[tuple[Expr, int]]:
            if not streams_weights(stage, constants):
                return []
            loads = find(Op.LOAD, *stage.values)
            return [
                (e, 0)
                for e, within in occurrences(stage.values)
                if e.op is Op.LOAD and e.data in constants and len(e.args) == 2
                if within == e.args[:1] and volume(within) >= _LEAST_SUM and readers[e.data] == 1
                if sum(other.data is e.data for other in loads) == 1
            ]

        return _with_transposes(graph, weights)

    return transpose_weights


def _with_transposes(graph: Graph, chosen: Callable[[Stage], list[tuple[Expr, int]]]) -> Graph:
    """Have each stage but a contraction read copies, with one dimension of each moved last."""
    stages: list[Stage] = []
    for stage in graph.stages:
        loads = [] if is_contraction(stage) else chosen(stage)
        if moves := {e.data: _reordered(e.data, dim, "_transposed") for e, dim in loads}:
            for source, (copy, dim) in moves.items():
                axes = tuple(variable(f"i{i}", size) for i, size in enumerate(source.shape))
                element = node(Op.LOAD, source.dtype, axes, source)
                stages.append(Stage((copy,), _moved_last(axes, dim), (element,)))
            stage = _reading(stage, moves)
        stages.append(stage)
    return replace(graph, stages=tuple(stages))


def _crosswise(stage: Stage) -> list[tuple[Expr, int]]:
    """Return the small operands' strided loads, each with the dimension that is to go last."""
    inner, loads = _innermost(stage), find(Op.LOAD, *stage.values)
    if inner is None or volume([inner]) < _LEAST_ROW or len(find(Op.REDUCE, *stage.values)) != 1:
        return []
    return [
        (e, e.args.index(inner))
        for e, within in occurrences(stage.values)
        if e.op is Op.LOAD and within and inner in e.args and stride(flat_offset(e), inner) > 1
        if _LEAST_REUSE * elements(e.data) <= volume([*stage.axes, *within])
        if sum(other.data is e.data for other in loads) == 1
    ]


def keep_channels_innermost(graph: Graph) -> Graph:
    """Store a tensor between two contractions with its channels innermost, as they compute it."""
    readers: dict[Tensor, list[Stage]] = defaultdict(list)
    for stage in graph.stages:
        for tensor in stage.reads:
            readers[tensor].append(stage)

    @functools.cache
    def followers(stage: Stage, place: int) -> dict[Stage, int] | None:
        """Return the stages that must reorder their outputs with this one; None if one cannot."""
        if stage.axes[place] is _innermost(stage):
            return {}
        if not set(stage.outputs).isdisjoint(graph.results):
            return None
        found = {stage: place}
        for reader in (r for t in stage.outputs for r in readers[t] if not is_contraction(r)):
            for e in find(Op.LOAD, *reader.values):
                if e.data in stage.outputs:
                    axis = e.args[place]
                    more = (
                        followers(reader, reader.axes.index(axis)) if axis in reader.axes else None
                    )
                    if more is None:
                        return None
                    found |= more
        return found

    places: dict[Stage, int] = {}
    for stage in graph.stages:
        if (place := _channel_place(original_of(stage))) is not None:
            places = (followers(stage, place) or {}) | places
    moves = {t: _reordered(t, place) for stage, place in places.items() for t in stage.outputs}

    def rewritten(stage: Stage) -> Stage:
        if stage in places:
            outputs = tuple(moves[tensor][0] for tensor in stage.outputs)
            stage = replace(stage, outputs=outputs, axes=_moved_last(stage.axes, places[stage]))
        return _reading(stage, moves)

    return replace(graph, stages=tuple(map(rewritten, graph.stages)))


def _channel_place(stage: Stage) -> int | None:
    """Return where the single axis on one side of a contraction is, if its other has several."""
    found = contractions.match_stage(stage)
    if isinstance(found, Declined):
        return None
    fewer, more = sorted((found.rows, found.columns), key=len)
    is_clear = len(fewer) == 1 < len(more) and volume(fewer) >= _LEAST_CHANNELS
    return stage.axes.index(fewer[0]) if is_clear and fewer[0] in stage.axes else None
