"""Any reducer that finds the first maximum or minimum with its position becomes the known one."""

from dataclasses import replace

import numpy as np

from opkiln.dsl.ir.bounds import bounds, least
from opkiln.dsl.ir.expr import INDEX, TRUE, Expr
from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reducer, Reduction, first_extreme
from opkiln.dsl.ir.rewrite import transform
from opkiln.dsl.ir.values import cast
from opkiln.dsl.te.reader.reducers import combined, only_compares, probes


def with_known_extremes(graph: Graph) -> Graph:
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
            np.array_equal(combined(reducer, own, a, b), combined(known, due, a, b), equal_nan=True)
            for own, due in zip(reducer.results, known.results, strict=True)
        ):
            return kind
    return None
