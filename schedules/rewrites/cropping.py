"""Computing only the part of a tensor that is read.

A classifier reads one token of its last layer, and a decoder the last of its logits. The stages
before such a slice shrink with it, as far back as one that mixes the whole axis.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from opkiln.dsl.ir.bounds import bounds
from opkiln.dsl.ir.copying import original_of
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, Tensor, constant_of, find, integer, node, variable
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import redirected
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.schedules.analysis.costs import outer_reductions, reduced_axes

_MOST_KEPT = 0.75  # of an axis; a smaller saving may not repay rows of an odd length


class _Span(NamedTuple):
    origin: Expr
    length: Expr


_Box = tuple[_Span, ...]


def crop_unread(graph: Graph) -> Graph:
    """Return the graph with smaller stages, if that saves some of a reduction."""
    whole, parts = set(graph.results), dict[Tensor, list[_Box]]()
    cropped: dict[Stage, tuple[Stage, _Box]] = {}
    for stage in reversed(graph.stages):
        own = stage
        if whole.isdisjoint(stage.outputs):
            boxes = [box for tensor in stage.outputs for box in parts.get(tensor, ())]
            box = _covering(boxes, stage.outputs[0].shape)
            if box != _whole(stage.outputs[0].shape):
                own = _within(stage, box)
                cropped[stage] = own, box
        if _reads_all(original_of(own)):
            whole |= own.reads
        else:
            for tensor, box in _boxes_read(own):
                parts.setdefault(tensor, []).append(box)
    if not any(outer_reductions(stage.values) for stage in cropped):
        return graph
    moved = {
        old: (new, box)
        for stage, (own, box) in cropped.items()
        for old, new in zip(stage.outputs, own.outputs, strict=True)
    }
    stages = (cropped[stage][0] if stage in cropped else stage for stage in graph.stages)
    return replace(graph, stages=tuple(_reading(stage, moved) for stage in stages))


def _whole(shape: Sequence[Expr]) -> _Box:
    return tuple([_Span(ZERO, size) for size in shape])


def _reads_all(stage: Stage) -> bool:
    if _reads_all not in stage.memo:
        stage.memo[_reads_all] = all(box == _whole(t.shape) for t, box in _boxes_read(stage))
    return stage.memo[_reads_all]


def _boxes_read(stage: Stage) -> list[tuple[Tensor, _Box]]:
    loads = find(Op.LOAD, *stage.values)
    found = [(e.data, tuple(map(_span, e.args, e.data.shape))) for e in loads if not e.data.base]
    # What is read in another way: as the length of a reduction, or as another dtype.
    others = {t for axis in reduced_axes(stage.values) for t in axis.extent.reads}
    others |= {e.data.base for e in loads if e.data.base}
    return found + [(tensor, _whole(tensor.shape)) for tensor in others]


def _span(position: Expr, size: Expr) -> _Span:
    """Return the part of an axis that `position` may lie in."""
    if size.op is not Op.CONST:
        return _Span(ZERO, size) if position.free or position.reads else _Span(position, ONE)
    low, high = bounds(position)
    low, high = int(max(low, 0)), int(min(high, size.data - 1))
    return _Span(integer(low), integer(high + 1 - low)) if low <= high else _Span(ZERO, size)


def _covering(boxes: Sequence[_Box], shape: Sequence[Expr]) -> _Box:
    covering = list(_whole(shape))
    for axis, spans in enumerate(map(set, zip(*boxes, strict=True))):
        if (size := constant_of(shape[axis])) is None:
            covering[axis] = spans.pop() if len(spans) == 1 else covering[axis]
            continue
        start = min(span.origin.data for span in spans)
        length = max(span.origin.data + span.length.data for span in spans) - start
        if length <= _MOST_KEPT * size:
            covering[axis] = _Span(integer(start), integer(length))
    return tuple(covering)


def _within(stage: Stage, box: _Box) -> Stage:
    """Return the stage of the points in `box`, with new outputs of that shape."""
    axes = [variable(a.data.name, span.length) for a, span in zip(stage.axes, box, strict=True)]
    points = {
        old: span.origin + (ZERO if span.length is ONE else new)
        for old, new, span in zip(stage.axes, axes, box, strict=True)
    }
    shape = tuple(span.length for span in box)
    outputs = (Tensor(t.name, shape, t.dtype, declared=t.declared) for t in stage.outputs)
    values = substitute_all(stage.values, points)
    return Stage(tuple(outputs), tuple(axes), tuple(values), stage.notes)


def _reading(stage: Stage, moved: Mapping[Tensor, tuple[Tensor, _Box]]) -> Stage:
    """Return `stage`, reading the cropped tensors in place of the whole ones."""

    def from_cropped(e: Expr) -> Expr | None:
        if e.data not in moved:
            return None
        tensor, box = moved[e.data]
        place = (position - span.origin for position, span in zip(e.args, box, strict=True))
        return node(Op.LOAD, e.dtype, tuple(place), tensor)

    return stage if stage.reads.isdisjoint(moved) else redirected(stage, from_cropped)
