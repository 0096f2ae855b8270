"""A convolution with few filters sums over its channels first, and over its window after.

So few columns fill no register tile, and each element of the image would be copied once for each
tap. With every tap as a column of its own, the first sum is a plain matrix product.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from opkiln.dsl.ir import logic
from opkiln.dsl.ir.copying import each_stage
from opkiln.dsl.ir.expr import TRUE, Expr, Tensor, find, variable
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.values import const, load, select
from opkiln.schedules.analysis.contractions import uses_any
from opkiln.schedules.analysis.costs import outer_reductions
from opkiln.schedules.analysis.gaps import is_masked
from opkiln.schedules.analysis.strides import period
from opkiln.schedules.rewrites.gaps import with_no_gaps

# These limits were measured on a Zen 3.
_MOST_FILTERS, _MOST_UNDER_A_STRIDE = 8, 16
_LEAST_COLUMNS = 8  # filters times taps
_MOST_GROWTH = 4  # columns for each channel, which bounds what is stored
_MOST_WASTE = 1.3  # of the products, as a strided window reads only some of them


class _Factor(NamedTuple):
    """`value` over new variables, each of which stands for an index that moves with the taps."""

    value: Expr
    positions: dict[Expr, Expr]  # by variable
    condition: Expr  # the factor is 0 unless this holds


def sum_channels_first(graph: Graph) -> Graph:
    return each_stage(graph, _summed)


def _summed(stage: Stage) -> list[Stage]:
    *gaps, dense = with_no_gaps(stage)
    return [*gaps, *parts] if len(parts := _parts(dense)) > 1 else [stage]


def _parts(stage: Stage) -> list[Stage]:
    nodes = outer_reductions(stage.values)
    whole = Reduction.of(nodes[0]) if len(nodes) == 1 else None
    if whole is None or len(whole.axes) < 2 or not _is_sum_of_products(whole):
        return [stage]
    indices = [e for read in find(Op.LOAD, *whole.sources) for e in read.args]
    taps = [k for k in whole.axes if any(e.uses(k) and uses_any(e, stage.axes) for e in indices)]
    channels = [k for k in whole.axes if k not in taps]
    factors = [f for side in whole.sources[0].args if (f := _factor(side, taps, channels))]
    if not (taps and channels and len(factors) == 2) or uses_any(whole.where, channels):
        return [stage]
    weight, image = sorted(
        factors, key=lambda f: (f.condition is not TRUE, volume(list(f.positions)))
    )
    filters = [a for a in stage.axes if weight.value.uses(a) and not image.value.uses(a)]
    batch = [axis for axis in stage.axes if image.value.uses(axis)]
    columns = [*filters, *weight.positions]
    axes = [*batch, *columns, *image.positions]
    is_strided = any(period([whole.node], axis) > 1 for axis in stage.axes)
    least, most = (1, _MOST_UNDER_A_STRIDE) if is_strided else (2, _MOST_FILTERS)
    if (
        weight.condition is not TRUE
        or not least <= volume(filters) <= most
        or not _LEAST_COLUMNS <= volume(columns) <= _MOST_GROWTH * volume(channels)
        or volume(axes) > _MOST_WASTE * volume([*stage.axes, *taps])
    ):
        return [stage]

    def summed(own: Sequence[Expr], factor: Expr) -> tuple[Stage, Expr]:
        tensor = Tensor(f"{stage.label}_taps", tuple(axis.extent for axis in own), factor.dtype)
        total = whole.over(channels, [factor * weight.value]).results()
        place = [(weight.positions | image.positions).get(axis, axis) for axis in own]
        return Stage((tensor,), tuple(own), total), load(tensor, place)

    first, term = summed(axes, image.value)
    made = [first]
    if image.condition is not TRUE:  # 0 times a weight that is not finite is NaN
        own = [axis for axis in axes if weight.value.uses(axis)]
        padding, nothing = summed(own, const(0, term.dtype))
        made, term = [padding, first], select(image.condition, term, nothing)
    total = Reduction(whole.reducer, tuple(taps), (term,), whole.where).results()
    values = replace_nodes(stage.values, {whole.results()[0]: total[0]})
    return [*made, replace(stage, values=tuple(values))]


def _is_sum_of_products(reduction: Reduction) -> bool:
    reducer, source = reduction.reducer, reduction.sources[0]
    is_free = reducer.kind is Op.ADD and reducer.reorderable and source.dtype == "float32"
    is_box = not any(k.extent.free or k.extent.reads for k in reduction.axes)
    return is_free and is_box and source.op is Op.MUL and not find(Op.REDUCE, source)


def _factor(e: Expr, taps: Sequence[Expr], channels: Sequence[Expr]) -> _Factor | None:
    """Return `e` as a function of its loads' positions, if it has no other use for the taps."""
    condition = TRUE
    while is_masked(e) and uses_any(e.args[0], taps):
        condition, e = logic.all_of([condition, e.args[0]]), e.args[1]
    reads = find(Op.LOAD, e)
    moving = {
        (position, extent): None
        for read in reads
        for position, extent in zip(read.args, read.data.shape, strict=True)
        if uses_any(position, taps)
    }
    variables = {position: variable("cell", extent) for position, extent in moving}
    # Only in loads: a test for padding would fold away, as a cell is always inside.
    moved = {read: load(read.data, [variables.get(p, p) for p in read.args]) for read in reads}
    (value,) = replace_nodes([e], moved)
    is_apart = not any(uses_any(part, channels) for part in (condition, *variables))
    is_plain = len(variables) == len(moving) and not any(position.reads for position in variables)
    if uses_any(value, taps) or not (is_apart and is_plain):
        return None
    return _Factor(value, {cell: position for position, cell in variables.items()}, condition)
