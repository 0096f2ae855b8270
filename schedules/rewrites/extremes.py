"""Rewrites of reductions that find a maximum or a minimum, perhaps with its position."""

from dataclasses import replace

import numpy as np

from opkiln.dsl.ir.bounds import bounds, least
from opkiln.dsl.ir.expr import INDEX, TRUE, Expr, Tensor, Token, node
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reducer, Reduction, first_extreme
from opkiln.dsl.ir.rewrite import substitute, substitute_all, transform
from opkiln.dsl.ir.values import cast, load
from opkiln.dsl.te.reader.reducers import combined, only_compares, probes
from opkiln.dsl.te.trace import MAX_RANK
from opkiln.schedules.analysis.extremes import extreme_kind
from opkiln.schedules.analysis.stores import Store

_NUMBERED = [Token(f"axis{i}") for i in range(4 * MAX_RANK)]


def recognise_extremes(graph: Graph) -> Graph:
    """Replace any reducer that finds the first extreme and its position with the built-in one."""
    stages = (replace(s, values=tuple(transform(s.values, _known))) for s in graph.stages)
    return replace(graph, stages=tuple(stages))


def _known(e: Expr) -> Expr | None:
    if e.op is not Op.RESULT or (kind := _kind(Reduction.of(e).reducer)) is None:
        return None
    reduction = Reduction.of(e)
    value, position = reduction.sources
    # If it never gives its identity, a position may be as narrow as a float32, and share its masks.
    is_occupied = reduction.where is TRUE and all(least(k.extent) > 0 for k in reduction.axes)
    if is_occupied and max(map(abs, bounds(cast(position, INDEX)))) < 2**31 - 1:
        position = cast(position, "int32")
    reducer = first_extreme(kind, value.dtype, position.dtype)
    known = replace(reduction, reducer=reducer, sources=(value, position))
    return cast(known.results()[e.data], e.dtype)


def _kind(reducer: Reducer) -> Op | None:
    dtypes = [operand.dtype for operand in reducer.left]
    if dtypes[1:] not in (["int32"], ["int64"]) or "bool" in dtypes or not only_compares(reducer):
        return None
    a, b = probes(reducer, 2)
    for kind in (Op.MAX, Op.MIN):
        known = first_extreme(kind, *dtypes)
        if reducer.identity == known.identity and all(
            np.array_equal(combined(reducer, x, a, b), combined(known, y, a, b), equal_nan=True)
            for x, y in zip(reducer.results, known.results, strict=True)
        ):
            return kind
    return None


def share_extremes(graph: Graph) -> Graph:
    """Take an extreme from the stage that also locates it, as in a max-pool and its gradient."""
    keys = {stage: key for stage in graph.stages if (key := _key(stage)) is not None}
    locators = {key: s for s, key in keys.items() if Reduction.of(s.values[0]).reducer.arity > 1}
    stages: dict[Stage, Stage] = {}  # by the stages that they replace
    for stage in graph.stages:
        locator = locators.get(keys.get(stage))
        is_plain = stage in keys and Reduction.of(stage.values[0]).reducer.arity == 1
        if locator is None or not is_plain or locator.reads != stage.reads:
            stages.setdefault(stage, stage)
            continue
        both, extreme = stages.get(locator, locator), Reduction.of(locator.values[0]).results()[0]
        if extreme not in both.values:
            added = Tensor(stage.label, stage.outputs[0].shape, extreme.dtype)
            both = replace(both, outputs=(*both.outputs, added), values=(*both.values, extreme))
        stages[locator], found = both, both.outputs[both.values.index(extreme)]
        stages[stage] = replace(stage, values=(load(found, Store.of(stage).indices),))
    return replace(graph, stages=tuple(stages.values()))


def _key(stage: Stage) -> object:
    """Return a key that stages share if they reduce to the same extreme, or None for no extreme."""
    if stage.values[0].op is not Op.RESULT:
        return None
    reduction = Reduction.of(stage.values[0])
    if (kind := extreme_kind(reduction.reducer)) is None:
        return None
    renamed: dict[Expr, Expr] = {}
    for axis, token in zip((*stage.axes, *reduction.axes), _NUMBERED, strict=False):
        renamed[axis] = node(Op.VAR, INDEX, (substitute(axis.extent, renamed),), token)
    parts = substitute_all([reduction.where, reduction.sources[0]], renamed)
    return kind, len(stage.axes), *renamed.values(), *parts
