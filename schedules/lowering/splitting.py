"""Splitting a reduction in two: partial results for its parts, and a reduction that folds those.

Each rule cuts the reduction's axes to suit its target, and comes here for the rest.
"""

from collections.abc import Sequence
from dataclasses import replace

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, Tensor, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.reductions import Reduction, Values
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.values import load


def split_reduction(
    name: str, part: Reduction, parts: Sequence[Expr], axes: Sequence[Expr]
) -> tuple[Stage, Values]:
    """Return the stage that stores `part` at every point of `axes`, and the totals over `parts`.

    `parts` are those of `axes` that number the parts. The others are the outputs' own.
    """
    shape = tuple(index.upper_bound(axis.extent) or axis.extent for axis in axes)
    partials = tuple(Tensor(name, shape, source.dtype) for source in part.sources)
    again = {axis: variable("part", axis.extent) for axis in parts}
    here = [again.get(axis, ZERO if axis.extent is ONE else axis) for axis in axes]
    whole = part.over(list(again.values()), [load(tensor, here) for tensor in partials])
    return Stage(partials, tuple(axes), part.results()), whole.results()


def split_stage(
    stage: Stage, reduction: Reduction, part: Reduction, parts: Sequence[Expr]
) -> tuple[Stage, Stage]:
    """Return the stage of partial results, and `stage` with `reduction` folded from those."""
    name = f"{stage.outputs[0].name}_partial"
    first, totals = split_reduction(name, part, parts, (*parts, *stage.axes))
    values = replace_nodes(stage.values, dict(zip(reduction.results(), totals, strict=True)))
    return first, replace(stage, values=tuple(values))
