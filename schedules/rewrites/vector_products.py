"""An integer vector's product with a large matrix becomes the product of two copies of it.

That is a contraction, and so runs on a matrix instruction. Two rows then take less time than one
does with every byte widened.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace

from opkiln.dsl.ir.expr import ONE, TRUE, Expr, Tensor, find, integer, variable
from opkiln.dsl.ir.graph import Graph, Stage, needed_stages
from opkiln.dsl.ir.numeric import Assume, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.rewrite import substitute, transform
from opkiln.dsl.ir.values import load
from opkiln.schedules.analysis.chains.sinks import Domain
from opkiln.schedules.analysis.contractions import uses_any
from opkiln.schedules.analysis.costs import outer_reductions
from opkiln.schedules.analysis.narrowing import range_of
from opkiln.schedules.analysis.strides import principal_offset, stride

_LARGE_CONSTANT, _LARGE = 1 << 18, 1 << 21  # elements of a matrix that gains, on a Zen 5


def doubling_vectors(
    constants: Set[Tensor], domains: Sequence[Domain], *, in_place: bool
) -> Callable[[Graph], Graph]:
    """Return a rewrite for constant matrices, and with `in_place`, for any along their sums."""

    def double_vectors(graph: Graph) -> Graph:
        whole = [s for s in graph.stages if s.values[0].dtype == "int32" and len(s.outputs) == 1]
        maps = {s.outputs[0]: s for s in whole if not outer_reductions(s.values)}
        stages = []
        for stage in graph.stages:
            parts = _doubled(stage, maps, constants, in_place)
            is_held = len(parts) > 1 and any(domain.holds(stage) for domain in domains)
            stages += [stage] if is_held else parts
        if len(stages) == len(graph.stages):
            return graph
        return replace(graph, stages=tuple(needed_stages(stages, graph.results)))

    return double_vectors


def _doubled(
    stage: Stage, maps: Mapping[Tensor, Stage], constants: Set[Tensor], in_place: bool
) -> list[Stage]:
    nodes = outer_reductions(stage.values)
    if len(nodes) != 1 or nodes[0].dtype != "int32" or not _is_dot_product(Reduction.of(nodes[0])):
        return [stage]
    whole, rows = Reduction.of(nodes[0]), [a for a in stage.axes if a.extent is not ONE]
    (k,), first = whole.axes, {axis: 0 for axis in stage.axes if axis not in rows}
    factors = [substitute(factor, first) for factor in whole.sources[0].args]
    vector, matrix = sorted(factors, key=lambda factor: uses_any(factor, rows))
    # So small a vector may have been stored widened.
    vector = _in_terms_of_sources(vector, maps)
    is_constant = matrix.reads <= constants
    is_along = in_place and stride(principal_offset(matrix), k) == 1
    reads = [e for e in find(Op.LOAD, vector) if e.uses(k)]
    if (
        uses_any(vector, rows)
        or len(reads) != 1
        or not all(map(matrix.uses, rows))
        or volume([*rows, k], Assume.SINGLE) < (_LARGE_CONSTANT if is_constant else _LARGE)
        or not (is_along or is_constant)
        or not (_spans_a_byte(vector) and _spans_a_byte(matrix))
    ):
        return [stage]
    copy, step = variable("copy", 2), variable("step", k.extent)
    twice = Tensor(f"{reads[0].data.name}_twice", (integer(2), k.extent), reads[0].dtype)
    (vector,) = replace_nodes([vector], {reads[0]: load(twice, [copy, k])})
    both = Tensor(f"{stage.label}_twice", (integer(2), *(a.extent for a in rows)), "int32")
    values = replace_nodes(stage.values, {whole.results()[0]: load(both, [integer(0), *rows])})
    return [
        Stage((twice,), (copy, step), (substitute(reads[0], {k: step}),)),
        Stage((both,), (copy, *rows), whole.over([k], [vector * matrix]).results()),
        replace(stage, values=tuple(values)),
    ]


def _is_dot_product(reduction: Reduction) -> bool:
    reducer, source, (k, *others) = reduction.reducer, reduction.sources[0], reduction.axes
    is_sum = reducer.kind is Op.ADD and reducer.reorderable and reduction.where is TRUE
    is_fixed = not others and k.extent.op is Op.CONST
    return is_sum and is_fixed and source.op is Op.MUL and not find(Op.REDUCE, source)


def _in_terms_of_sources(value: Expr, maps: Mapping[Tensor, Stage]) -> Expr:
    def inlined(e: Expr) -> Expr | None:
        is_map = e.op is Op.LOAD and e.data in maps
        return maps[e.data].value_at(e.data, e.args) if is_map else None

    return transform([value], inlined)[0]


def _spans_a_byte(value: Expr) -> bool:
    low, high = range_of(value)
    return high - low < 256
