"""A reduction over all earlier positions, or all later ones, as a recurrence."""

from dataclasses import dataclass, replace

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ONE, Expr, Tensor, variable
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.numeric import typical
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import recurrences_of
from opkiln.dsl.ir.reductions import Reduction, builtin
from opkiln.dsl.ir.values import cast, load, select
from opkiln.dsl.te.reader.reducers import is_log_sum_exp
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.interface.choices import Choices

_LEAST_LENGTH = 32  # a rough estimate


@dataclass(frozen=True)
class PrefixesConfig:
    scanned: bool


def scan_prefixes(graph: Graph, choices: Choices) -> Graph:
    """Make scans where a law allows. A whole config that omits them is for a plan with none."""
    steps = {stage for each in recurrences_of(graph.stages) for stage in each.stages}
    stages = [
        part for stage in graph.stages for part in ([stage] if stage in steps else _as_scan(stage))
    ]
    if len(stages) > len(graph.stages):
        usual = PrefixesConfig(not choices.omits("prefixes"))
        if not choices.pick("prefixes", usual, scanned=(False, True)).scanned:
            return graph
    return replace(graph, stages=tuple(stages))


def _as_scan(stage: Stage) -> list[Stage]:
    if (
        stage.values[0].op is not Op.RESULT
        or len((reduction := Reduction.of(stage.values[0])).axes) > 1
    ):
        return [stage]
    (k,) = reduction.axes
    for axis in stage.axes:
        if typical(axis.extent) >= _LEAST_LENGTH and (found := _limit(reduction, axis)) is not None:
            scanned = _scanned(stage, axis, *found)
            if not isinstance(scanned, Declined):
                return scanned
            note = (
                f"slow: {stage.label} folds a range of {k.data.name} that grows with "
                f"{axis.data.name}, which takes quadratic time, and is no scan, as {scanned.reason}"
            )
            return [replace(stage, notes=(*stage.notes, note))]
    return [stage]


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
