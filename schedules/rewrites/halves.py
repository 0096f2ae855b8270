"""Operands that were declared as a half type, on their way into a matrix instruction.

Intermediates are kept in float32. One that was declared as the instruction's type may be rounded
to it where a contraction multiplies it, and one that was declared as float32 may not.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from opkiln.dsl.ir.expr import Expr, Tensor, node, walk
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import transform
from opkiln.dsl.ir.values import cast, load, select
from opkiln.schedules.analysis.chains.sinks import Domain
from opkiln.schedules.analysis.contractions import is_contraction
from opkiln.schedules.analysis.narrowing import narrowed


def round_operands(graph: Graph, half: str, domains: Sequence[Domain] = ()) -> Graph:
    """Round the factors of each contraction, if both then fit `half`. Sinks keep their form."""
    exact = set[Tensor]()  # those that only move values of `half`

    def rounded(e: Expr) -> Expr:
        if e.op is Op.SELECT:
            return select(e.args[0], rounded(e.args[1]), rounded(e.args[2]))
        return _rounded(e, half) if e.op is Op.LOAD and e.data.declared == half else e

    def is_exact(e: Expr) -> bool:
        if e.op is Op.SELECT:
            return all(map(is_exact, e.args[1:]))
        return (e.op is Op.LOAD and e.data in exact) or narrowed(e, half) is not None

    stages = []
    for stage in graph.stages:
        exact.update(t for t, e in zip(stage.outputs, stage.values, strict=True) if is_exact(e))
        if (reduction := _sum_of_products(stage)) and not any(d.holds(stage) for d in domains):
            factors = reduction.sources[0].args
            left, right = (e if is_exact(e) else rounded(e) for e in factors)
            is_changed = is_exact(left) and is_exact(right) and (left, right) != factors
            if is_changed and is_contraction(stage):
                stage = replace(stage, values=replace(reduction, sources=(left * right,)).results())
        stages.append(stage)
    return graph if stages == list(graph.stages) else replace(graph, stages=tuple(stages))


def _sum_of_products(stage: Stage) -> Reduction | None:
    if len(stage.values) > 1 or stage.values[0].op is not Op.RESULT:
        return None
    reduction = Reduction.of(stage.values[0])
    is_sum = reduction.reducer.kind is Op.ADD and reduction.reducer.reorderable
    return reduction if is_sum and reduction.sources[0].op is Op.MUL else None


def store_rounded(graph: Graph, half: str, domains: Sequence[Domain] = ()) -> Graph:
    """Store as `half` each intermediate that is rounded to it wherever it is read."""

    def sunk(e: Expr) -> Expr | None:
        return _rounded(e.args[0], half) if e.op is Op.ROUNDED and e.data == half else None

    sinks = [stage for stage in graph.stages if any(d.holds(stage) for d in domains)]
    stages = [
        stage if stage in sinks else replace(stage, values=tuple(transform(stage.values, sunk)))
        for stage in graph.stages
    ]
    uses = Counter(
        (arg.data, e.op is Op.ROUNDED and e.data == half)
        for stage in stages
        for e in walk(*stage.values)
        for arg in e.args
        if arg.op is Op.LOAD
    )
    kept = {e.data for stage in stages for e in stage.values if e.op is Op.LOAD}
    kept.update(graph.results, *(stage.reads | {*stage.outputs} for stage in sinks))
    narrow = {
        tensor: Tensor(tensor.name, tensor.shape, half)
        for stage in stages
        for tensor in stage.outputs
        if uses[tensor, True] and not uses[tensor, False] and tensor not in kept
    }

    def read(e: Expr) -> Expr | None:
        source = e.args[0] if e.op is Op.ROUNDED else e
        is_moved = source is not e and source.op is Op.LOAD and source.data in narrow
        return load(narrow[source.data], source.args) if is_moved else None

    def rewritten(stage: Stage) -> Stage:
        if narrow.keys().isdisjoint({*stage.reads, *stage.outputs}):
            return stage
        outputs = tuple(narrow.get(tensor, tensor) for tensor in stage.outputs)
        values = zip(transform(stage.values, read), outputs, strict=True)
        return replace(stage, outputs=outputs, values=tuple(cast(e, t.dtype) for e, t in values))

    return replace(graph, stages=tuple(map(rewritten, stages)))


def _rounded(e: Expr, half: str) -> Expr:
    """Round `e`, inside its selects, and only where that could change it."""
    if narrowed(e, half) is not None:
        return e
    if e.op is Op.SELECT:
        return select(e.args[0], _rounded(e.args[1], half), _rounded(e.args[2], half))
    return node(Op.ROUNDED, e.dtype, (e,), half)
