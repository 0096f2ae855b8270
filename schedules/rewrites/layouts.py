"""A small operand that is read again and again across its rows gets a transposed copy."""

from dataclasses import replace

from opkiln.dsl.graph import Graph, Stage
from opkiln.dsl.ir.expr import ONE, Expr, Tensor, find, node, variable
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.schedules.analysis.costs import elements, occurrences
from opkiln.schedules.analysis.strides import flat_offset, stride
from opkiln.schedules.rewrites.inlining import is_contraction

_LEAST_REUSE = 16
_LEAST_ROW = 4


def transpose_small_operands(graph: Graph) -> Graph:
    """As for a depthwise filter, whose channels lie outermost while the image's lie innermost."""
    stages: list[Stage] = []
    for stage in graph.stages:
        copies = {e: _transposed(e, dim) for e, dim in _crosswise_loads(stage).items()}
        if copies and not is_contraction(stage):
            stages += [copy for copy, _ in copies.values()]
            values = replace_nodes(stage.values, {e: new for e, (_, new) in copies.items()})
            stage = replace(stage, values=tuple(values))
        stages.append(stage)
    return replace(graph, stages=tuple(stages))


def _crosswise_loads(stage: Stage) -> dict[Expr, int]:
    """Each with the dimension that the stage's innermost axis moves along."""
    inner = next((axis for axis in reversed(stage.axes) if axis.extent is not ONE), None)
    if inner is None or volume([inner]) < _LEAST_ROW or len(find("reduce", *stage.values)) != 1:
        return {}
    found, loads = {}, find("load", *stage.values)
    for e, within in occurrences(stage.values):
        if (
            e.op != "load"
            or not within
            or inner not in e.args
            or stride(flat_offset(e), inner) <= 1
        ):
            continue
        is_reused = _LEAST_REUSE * elements(e.data) <= volume([*stage.axes, *within])
        if is_reused and sum(other.data is e.data for other in loads) == 1:
            found[e] = e.args.index(inner)
    return found


def _transposed(read: Expr, dim: int) -> tuple[Stage, Expr]:
    source = read.data
    order = [*(i for i in range(len(source.shape)) if i != dim), dim]
    axes = [variable(f"i{i}", size) for i, size in enumerate(source.shape)]
    copy = Tensor(f"{source.name}_transposed", tuple(source.shape[i] for i in order), source.dtype)
    element = node("load", source.dtype, tuple(axes), source)
    stage = Stage((copy,), tuple(axes[i] for i in order), (element,))
    return stage, node("load", source.dtype, tuple(read.args[i] for i in order), copy)
