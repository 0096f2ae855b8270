"""Moving a factor out of a sum before differentiating it, which gives a cheaper gradient.

The gradient of sum((e / t) * v) for t needs another pass over every e. That of sum(e * v) / t needs
only the sum.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir.expr import TRUE, Expr, Tensor, tokens
from opkiln.dsl.ir.factors import Product
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import replace as replace_nodes

_MOST_STAGES = 8  # that are looked through


def hoisted(
    stage: Stage, writers: Mapping[Tensor, Stage], is_plain: Callable[[Stage], bool]
) -> tuple[Expr, Product] | None:
    """Return a sum, and the factors that make it the value of `stage`, if any are worth moving.

    Those are numbers, and what normalises the terms by their own total. Only stages for which
    `is_plain` holds are looked into.
    """
    if len(stage.values) > 1 or stage.values[0].op is not Op.RESULT:
        return None
    reduction = Reduction.of(stage.values[0])
    (source, *_), axes = reduction.sources, tokens(reduction.axes)
    is_sum = reduction.reducer.kind is Op.ADD and source.dtype in FLOATS
    is_whole = reduction.where is TRUE and not any(
        k.extent.free or k.extent.reads for k in reduction.axes
    )
    if not (is_sum and is_whole and source.op in (Op.MUL, Op.DIV)):
        return None

    def normalised(e: Expr) -> Expr | None:
        """Return what the load `e` stands for, if that is something over its own total."""
        for _ in range(_MOST_STAGES):
            writer = writers.get(e.data) if e.op is Op.LOAD else None
            if writer is None or not is_plain(writer) or writer.values[0].op is Op.RESULT:
                break
            e = writer.value_at(e.data, e.args)
        fixed, varying = Product.of(e).partition(lambda part: part.free.isdisjoint(axes))
        summed = _summed_in(fixed.value, writers)
        return e if varying.where is TRUE and not summed.isdisjoint(varying.value.reads) else None

    opened = {f.value: e for f in Product.of(source).factors if (e := normalised(f.value))}
    (source,) = replace_nodes([source], opened)
    whole = Product.of(source, lambda e: not e.free.isdisjoint(axes))
    totals = {
        f.value
        for e in opened.values()
        for f in Product.of(e, lambda p: not p.free.isdisjoint(axes)).factors
    }
    outside, inside = whole.partition(
        lambda e: e.op is Op.CONST or (e in totals and e.free.isdisjoint(axes))
    )
    if not outside.factors or len(inside.factors) < 2:
        return None
    total = replace(reduction, sources=(inside.value,)).results()[0]
    return (total, outside) if total.op is Op.RESULT else None


def _summed_in(e: Expr, writers: Mapping[Tensor, Stage]) -> set[Tensor]:
    """Return the tensors that the nearest reductions behind `e` read."""
    found, layer = set[Tensor](), set(e.reads)
    for _ in range(_MOST_STAGES):
        stages = {writers[tensor] for tensor in layer if tensor in writers}
        sums = {stage for stage in stages if stage.values[0].op is Op.RESULT}
        found = found.union(*(stage.reads for stage in sums))
        layer = set[Tensor]().union(*(stage.reads for stage in stages - sums))
    return found
