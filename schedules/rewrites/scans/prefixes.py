"""A reduction over all earlier positions, or all later ones, as a recurrence."""

from collections.abc import Mapping
from dataclasses import replace

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ONE, TRUE, Expr, Tensor, find, variable, walk
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.numeric import typical
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import recurrences_of
from opkiln.dsl.ir.reductions import Reduction, builtin
from opkiln.dsl.ir.rewrite import transform
from opkiln.dsl.ir.values import cast, load, select
from opkiln.dsl.te.reader.reducers import is_log_sum_exp
from opkiln.schedules.analysis.costs import is_ragged, outer_reductions, reduced_axes
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.rewrites.chains.conditions import on_indices

_LEAST_LENGTH = 32  # a rough estimate
_MOST_STAGES = 16  # that are looked through for a mask
_LARGEST_TERM = 200  # nodes


def scan_prefixes(graph: Graph, choices: Choices) -> Graph:
    """Make scans where a law allows. A whole config that omits them is for a plan with none."""
    steps = {stage for each in recurrences_of(graph.stages) for stage in each.stages}
    plain = (s for s in graph.stages if s not in steps and not outer_reductions(s.values))
    maps = {tensor: stage for stage in plain for tensor in stage.outputs}
    tested = set[Tensor]()  # the maps in or behind which there is a condition
    stages = []
    for stage in graph.stages:
        has_test = not tested.isdisjoint(stage.reads) or any(map(_is_test, walk(*stage.values)))
        tested.update(t for t in stage.outputs if has_test and t in maps)
        is_fixed = not has_test and not is_ragged(reduced_axes(stage.values))
        stages += [stage] if is_fixed or stage in steps else _as_scan(stage, maps)
    if len(stages) > len(graph.stages) and not choices.switch("prefixes", "scanned"):
        return graph
    return replace(graph, stages=tuple(stages))


def _is_test(e: Expr) -> bool:
    return e.dtype == "bool" and e is not TRUE


def _as_scan(stage: Stage, maps: Mapping[Tensor, Stage]) -> list[Stage]:
    if (
        stage.values[0].op is not Op.RESULT
        or len((declared := Reduction.of(stage.values[0])).axes) > 1
    ):
        return [stage]
    (k,) = declared.axes
    for axis in (axis for axis in stage.axes if typical(axis.extent) >= _LEAST_LENGTH):
        reduction = _opened(declared, axis, maps)
        if (found := _limit(reduction, axis)) is not None:
            scanned = _scanned(stage, axis, *found)
        elif reduction is not declared and _has_triangle(reduction, axis):
            scanned = Declined("its mask leaves no term out")
        else:
            continue
        if not isinstance(scanned, Declined):
            return scanned
        note = (
            f"slow: {stage.label} folds a range of {k.data.name} that grows with "
            f"{axis.data.name}, which takes quadratic time, and is no scan, as {scanned.reason}"
        )
        return [replace(stage, notes=(*stage.notes, note))]
    return [stage]


def _opened(reduction: Reduction, axis: Expr, maps: Mapping[Tensor, Stage]) -> Reduction:
    """Look into the maps behind the terms, and make a mask that gives the identity a condition.

    With a table of data over both axes, the work is no more than its size, and nothing changes.
    """
    (k,), reducer = reduction.axes, reduction.reducer

    def is_table(e: Expr) -> bool:
        return e.uses(k) and e.uses(axis)

    def inlined(e: Expr) -> Expr | None:
        if e.op is not Op.LOAD or e.data not in maps:
            return None
        is_wanted = is_table(e) or e.dtype not in FLOATS or not maps[e.data].reads
        return maps[e.data].value_at(e.data, e.args) if is_wanted else None

    parts, depth = [reduction.where, *reduction.sources], 0
    if typical(k.extent) < _LEAST_LENGTH or not any(map(is_table, parts)):
        return reduction
    while not any(is_table(e) and e.data not in maps for e in find(Op.LOAD, *parts)):
        if (deeper := transform(parts, inlined)) == parts:
            break
        parts, depth = deeper, depth + 1
        if depth > _MOST_STAGES or sum(1 for _ in walk(*parts)) > _LARGEST_TERM:
            return reduction
    if any(map(is_table, find(Op.LOAD, *parts))):
        return reduction
    where, term, *others = on_indices(parts)
    while term.op is Op.SELECT and reducer.kind and reducer.identity[0] in term.args[1:]:
        test, kept, left = term.args
        if kept is reducer.identity[0]:
            test, kept = logic.negate(test), left
        where, term = logic.all_of([where, test]), kept
    return replace(reduction, where=where, sources=(term, *others))


def _has_triangle(reduction: Reduction, axis: Expr) -> bool:
    """Return whether the terms hold a test that would make a range grow with `axis`."""
    tests = find(Op.GE0, *reduction.sources)
    return any(_limit(replace(reduction, where=test), axis) for test in tests)


def _limit(reduction: Reduction, axis: Expr) -> tuple[Reduction, Expr, bool] | None:
    """Return the reduction over a fixed range, its last position, and whether it is reverse."""
    (k,) = reduction.axes
    tests = [
        c
        for c in logic.conjuncts(reduction.where)
        if c.uses(axis) and index.depends_on(c, {k.data})
    ]
    if index.depends_on(k.extent, {axis.data}):
        slope, longest = index.coefficient(k.extent, axis), index.upper_bound(k.extent)
        if (
            tests
            or longest is None
            or slope is None
            or slope.op is not Op.CONST
            or abs(slope.data) != 1
        ):
            return None
        whole = variable(k.data.name, longest)
        if slope is ONE:
            return reduction.at({k: whole}, [whole]), k.extent - 1, False
        return reduction.at({k: whole - (longest - k.extent)}, [whole]), longest - k.extent, True
    if (
        len(tests) != 1
        or tests[0].op is not Op.GE0
        or tests[0].reads
        or k.extent.free
        or k.extent.reads
    ):
        return None
    margin = tests[0].args[0]
    slope = index.coefficient(margin, k)
    if slope is None or slope.op is not Op.CONST or abs(slope.data) != 1:
        return None
    if index.coefficient(margin, axis) is not -slope:
        return None
    where = logic.all_of(c for c in logic.conjuncts(reduction.where) if c is not tests[0])
    return replace(reduction, where=where), k - margin * slope, slope is ONE


def _scanned(
    stage: Stage, axis: Expr, reduction: Reduction, limit: Expr, is_reverse: bool
) -> list[Stage] | Declined:
    (k,), reducer = reduction.axes, reduction.reducer
    if any(e.uses(axis) for e in (reduction.where, *reduction.sources)):
        return Declined(f"its terms depend on {axis.data.name} too")
    if is_reverse and not (reducer.reorderable or is_log_sum_exp(reducer)):
        return Declined("its reducer has no law that lets it start from the end")
    sources = reduction.sources
    if reducer.kind is Op.ADD and sources[0].dtype == "float32":  # the error must not grow
        reducer, sources = builtin(Op.ADD, "float64"), (cast(sources[0], "float64"),)
    others = [own for own in stage.axes if own is not axis]
    shape, earlier = tuple(own.extent for own in (k, *others)), k + 1 if is_reverse else k - 1
    states = tuple(Tensor(stage.label, shape, source.dtype) for source in sources)

    def at(position: Expr) -> list[Expr]:
        exists = logic.within(position, k.extent)
        pairs = zip(states, reducer.identity, strict=True)
        return [select(exists, load(state, [position, *others]), start) for state, start in pairs]

    step = Stage(states, (k, *others), reducer.fold(at(earlier), sources, reduction.where))
    totals = at(index.maximum(limit, 0) if is_reverse else index.minimum(limit, k.extent - 1))
    return [step, replace(stage, values=tuple(cast(totals[e.data], e.dtype) for e in stage.values))]
