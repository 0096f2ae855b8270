"""Leaving out the terms of a sum that fall in a stride's gaps, as in a transposed convolution.

Where such a term is declared as 0 times a weight, it still makes NaN of a weight that is not
finite. That depends only on the phase, so a small stage works it out.
"""

from dataclasses import replace

from opkiln.dsl.ir import logic
from opkiln.dsl.ir.copying import each_stage
from opkiln.dsl.ir.expr import TRUE, Tensor, tokens, variable
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.rewrite import substitute
from opkiln.dsl.ir.values import load, select
from opkiln.schedules.analysis.contractions import is_contraction
from opkiln.schedules.analysis.costs import outer_reductions
from opkiln.schedules.analysis.gaps import gaps_of, is_masked
from opkiln.schedules.analysis.strides import period


def skip_gaps(graph: Graph) -> Graph:
    """Skip them in each stage but a contraction, whose rule has a way of its own."""
    return each_stage(graph, lambda s: [s] if is_contraction(s) else with_no_gaps(s))


def with_no_gaps(stage: Stage) -> list[Stage]:
    """Return the stages that stand for `stage`. The last has its outputs."""
    if len(nodes := outer_reductions(stage.values)) != 1:
        return [stage]
    declared = Reduction.of(nodes[0])
    dense, tests = gaps_of(declared)
    is_declared = all(test.free <= tokens([*stage.axes, *declared.axes]) for test in tests)
    if not (tests and is_declared and declared.reducer.reorderable):
        return [stage]
    (total,), made = dense.results(), list[Stage]()
    if not set(tests) <= set(logic.conjuncts(declared.where)):
        sides, is_real = declared.sources[0].args, logic.all_of(tests)
        zeros = [e for e in sides if is_masked(e)]
        if declared.where is not TRUE or len(zeros) != 1:
            return [stage]
        weight = sides[1] if sides[0] is zeros[0] else sides[0]
        steps = {axis: period([is_real], axis) for axis in stage.axes if is_real.uses(axis)}
        repeats = all(substitute(is_real, {a: a + step}) is is_real for a, step in steps.items())
        is_box = not any(k.extent.free for k in declared.axes)
        if any(map(weight.uses, steps)) or not (repeats and is_box):
            return [stage]
        phases = {axis: variable(f"{axis.data.name}_phase", step) for axis, step in steps.items()}
        kept = [axis for axis in stage.axes if weight.uses(axis)]
        term = select(substitute(is_real, phases), 0, weight * 0)
        if 2 * volume(axes := (*kept, *phases.values())) > volume(stage.axes):
            return [stage]  # as for a filter's gradient, that stage would not be small
        gaps = Tensor(f"{stage.label}_gaps", tuple(axis.extent for axis in axes), term.dtype)
        made = [Stage((gaps,), axes, declared.over(declared.axes, [term]).results())]
        total += load(gaps, [*kept, *(axis % step for axis, step in steps.items())])
    values = replace_nodes(stage.values, {declared.results()[0]: total})
    return [*made, replace(stage, values=tuple(values))]
