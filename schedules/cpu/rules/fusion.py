"""The rule for a group of stages: tiles in parallel, and in each tile one stage after another."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ZERO, Expr, Tensor, find, node, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import Assume, typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import transform
from opkiln.schedules.analysis.costs import (
    cost,
    elements,
    outer_reductions,
    reduced_axes,
    size_in_bytes,
)
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import flat_offset, period, stride
from opkiln.schedules.cpu.rules import grouping, nontemporal, partials, prefetching, tiling
from opkiln.schedules.cpu.rules.context import Builder
from opkiln.schedules.cpu.rules.grouping import ENOUGH_TILES, Group, footprint
from opkiln.schedules.cpu.rules.shared_axes import SharedAxis
from opkiln.schedules.cpu.rules.tiling import Cut
from opkiln.schedules.cpu.rules.vectorise import nest, siblings
from opkiln.schedules.cpu.statements import Let, Loop, Nest, Statement, loops
from opkiln.schedules.interface.choices import Sizes
from opkiln.schedules.lowering import reductions

# These thresholds are rough estimates.
_TILE_OPERATIONS = 1 << 19  # in one tile, at most
_STRETCH = 2.5  # how much a tile may grow to hold whole planes
_JAMMED = 4  # rows that share their loads
_WHOLE_ROW = 512  # elements; strips of a shorter row would waste what memory delivers
_GROUP_TILE_BYTES = 64 << 10  # at most, for several stages: much of it then stays in L1
_ROW_TILE_ELEMENTS = 1024  # of each tensor, in a tile whose rows are read again
_ELEMENTS_PER_WAIT = 24  # there, for each operation on a whole row
_FAR_BYTES = 4 << 20  # more than stays near a core


@dataclass(frozen=True)
class TileConfig:
    kilobytes: int  # that one tile touches
    prefetches: bool
    # A tile may be a single row, even if rows could share loads or fold into a partial result.
    # The next tile is prefetched into L1, if both fit.
    by_rows: bool
    nontemporal_megabytes: int  # that the step touches, beyond which stores bypass caches; 0 never


def apply(builder: Builder, group: Group, read_later: Set[Tensor]) -> list[Stage]:
    """Add the group's step, and return the stages that then finish its partial reductions."""
    context = builder.context
    along = partials.axes_for_runs(group, builder.choices)
    config = _config(builder, group, has_runs=bool(along))
    cuts = dict(zip(group.axes, _cut(group, config, along), strict=True))
    local = {
        tensor: _tile_of(builder, tensor, cuts)
        for stage in group.stages
        for tensor in stage.outputs
        if tensor not in read_later and not group.is_partial(stage)
    }
    body: list[Nest] = []
    finishing, outer = [], tiling.outer_axes(list(cuts.values()))
    run = partials.run_of_tiles(cuts, along)
    for stage in group.stages:
        own = {
            (axis := shared.of_stage[stage]): cut.scaled(axis, shared.scale(axis.extent))
            for shared, cut in cuts.items()
        }
        store = Store.of(stage)
        if any(axis not in stage.axes and cut.outer is not ZERO for axis, cut in own.items()):
            reduced = {k: cut for k, cut in own.items() if k not in stage.axes}
            store, finish = partials.of_tile(stage, reduced, run)
            finishing.append(finish)
        spatial = {axis: cut for axis, cut in own.items() if axis in stage.axes}
        stores = _in_tiles(
            store.at({axis: cut.position for axis, cut in spatial.items()}), local, cuts
        )
        axes = [spatial[axis].inner if axis in spatial else axis for axis in stage.axes]
        axes = [axis for axis in axes if axis is not ZERO]
        body.append(nest.plan(context, axes, *stores, tiles=outer, choices=builder.choices))
    body = siblings.merged(context.machine, body)
    if config.prefetches and len(body) == 1:
        body = [prefetching.along_streams(context, body[0])]
    elif config.prefetches:
        room = volume(outer, Assume.TILED) * context.machine.l1_bytes
        into_l1 = config.by_rows and 2 * footprint(group.stages) <= room
        body = prefetching.across_tiles(context, body, cuts, into_l1=into_l1)
    if config.nontemporal_megabytes:
        body = nontemporal.past_caches(context, body, config.nontemporal_megabytes << 20)
    if local:
        builder.remark(f"kept in each tile, never stored: {', '.join(t.name for t in local)}")
    task: list[Statement] = [*body]
    if run:
        task = [Loop(run.inner, (Let(run.axis, run.position, tuple(body)),))]
        outer = partials.by_runs(outer, run)
    builder.add_step(loops(outer, task, parallel=True))
    return finishing


def _config(builder: Builder, group: Group, *, has_runs: bool) -> TileConfig:
    machine = builder.context.machine
    is_far = footprint(group.stages, Assume.LONG) > _FAR_BYTES
    # A whole config with no word of `by_rows` is for a plan without it.
    by_rows = _reads_rows_again(group) and not builder.choices.is_given("tiles")
    size = machine.l2_bytes // 8
    if by_rows:
        largest = max(elements(t, Assume.TILED) for t in grouping.touched(group.stages))
        # What is computed once for a row fills few lanes, and the next pass waits for it.
        once = [s.values for s in group.stages if volume(s.axes, Assume.TILED) < largest]
        waiting = sum(cost(values) for values in once if not outer_reductions(values))
        size = (
            max(_ROW_TILE_ELEMENTS, _ELEMENTS_PER_WAIT * waiting)
            * footprint(group.stages)
            // max(largest, 1)
        )
        size = min(size, _GROUP_TILE_BYTES)
    elif has_runs:
        size = machine.l1_bytes // 2
    elif len(group.stages) > 1 and not _is_in_strips(group):
        size = min(size, _GROUP_TILE_BYTES)
    return builder.choices.pick(
        "tiles",
        TileConfig(max(size >> 10, 1), is_far, by_rows, machine.nontemporal_megabytes * is_far),
        kilobytes=Sizes((8, 16, 32, 64, 128, 256, 512)),
        prefetches=(False, True),
        by_rows=(False, True) if group.stages[1:] else (),
        nontemporal_megabytes=Sizes((0, _FAR_BYTES >> 20) if is_far else ()),
    )


def _is_in_strips(group: Group) -> bool:
    return any(axis.is_innermost for axis in group.axes)


def _reads_rows_again(group: Group) -> bool:
    """Return whether light stages pass over the same rows, as those of a normalisation do.

    The shorter each pass, the more of the wait for the next row it can overlap.
    """
    points = {stage: volume([*stage.axes, *reduced_axes(stage.values)]) for stage in group.stages}
    most = max(points.values())
    passes = [stage for stage in group.stages if 4 * points[stage] > most]
    has_windows = most > max(map(elements, grouping.touched(group.stages)))
    if len(passes) < 2 or has_windows or _is_in_strips(group):
        return False
    values = [value for stage in passes for value in stage.values]
    return bool(outer_reductions(values)) and not nest.has_long_chain(values)


def _cut(group: Group, config: TileConfig, along: Sequence[SharedAxis]) -> list[Cut]:
    axes = [
        variable(next(iter(shared.of_stage.values())).data.name, shared.extent)
        for shared in group.axes
    ]
    work = sum(volume(s.axes, Assume.TILED) * cost(s.values, Assume.TILED) for s in group.stages)
    by_size = footprint(group.stages, Assume.TILED) / (config.kilobytes << 10)
    count = max(by_size, work / _TILE_OPERATIONS, 1e-3)
    share = volume(axes, Assume.TILED) / count
    points = max(share, 1)
    multiples = [_multiple(shared, jams=not config.by_rows) for shared in group.axes]
    has_short_rows = axes and typical(axes[-1].extent) <= _WHOLE_ROW and group.axes[-1].is_innermost
    if has_short_rows and volume(axes[:-1]) >= ENOUGH_TILES:
        points = max(points, typical(axes[-1].extent, Assume.TILED))
    points = _rounded_up(axes, points)
    while not partials.fold_enough(
        group,
        sizes := tiling.box_sizes(axes, int(points), multiples, Assume.TILED),
        along,
        by_rows=config.by_rows,
    ):
        points *= 2
    fitting = _at_run_time(share, group)
    least_points = int(points) if points > max(share, 1) else 1
    fitted = tiling.fitted_sizes(axes, sizes, index.maximum(fitting, least_points), multiples)
    return [Cut.of(axis, size) for axis, size in zip(axes, fitted, strict=True)]


def _rounded_up(axes: Sequence[Expr], points: float) -> float:
    """Round `points` up to whole planes if they are near: a cut moves their borders to run time."""
    for place in range(1, len(axes)):
        is_fixed = all(axis.extent.op is Op.CONST for axis in axes[place:])
        if is_fixed and points < volume(axes[place:]) <= _STRETCH * points:
            return volume(axes[place:]) if volume(axes[:place]) >= ENOUGH_TILES else points
    return points


def _at_run_time(points: float, group: Group) -> Expr:
    """Return a formula for the points that hold as much of the largest tensor at run-time sizes."""
    tensors = sorted(grouping.touched(group.stages), key=lambda tensor: tensor.serial)
    largest = max(tensors, key=lambda tensor: size_in_bytes(tensor, Assume.TILED))
    extents, sizes = Counter(axis.extent for axis in group.axes), Counter(largest.shape)
    above, below = (
        index.product((a - b).elements()) for a, b in ((extents, sizes), (sizes, extents))
    )
    elements = points * typical(below, Assume.TILED) / max(typical(above, Assume.TILED), 1)
    return above * math.ceil(elements) // below


def _multiple(shared: SharedAxis, *, jams: bool) -> int:
    """Return the unit of a tile's length that keeps vectors, phases and shared loads whole."""
    periods = ((period(s.values, a), shared.scale(a.extent)) for s, a in shared.of_stage.items())
    step = math.lcm(*(own // math.gcd(own, scale) for own, scale in periods))
    is_jammed = jams and any(
        _shares_a_long_read(stage, axis) for stage, axis in shared.of_stage.items()
    )
    run = grouping.CONTIGUOUS_RUN if shared.is_innermost else _JAMMED if is_jammed else 1
    return math.lcm(step if step <= 16 else 1, run)


def _shares_a_long_read(stage: Stage, axis: Expr) -> bool:
    """Return whether steps along `axis` loop over much the same elements, as filters do."""
    return axis in stage.axes and any(
        (step := stride(flat_offset(read), axis)) == 0
        or any(step == stride(flat_offset(read), k) for k in reduction.axes)
        for reduction in map(Reduction.of, outer_reductions(stage.values))
        if not reductions.is_short(reduction)
        for read in find(Op.LOAD, *reduction.sources)
        if all(map(read.uses, reduction.axes))
    )


def _tile_of(builder: Builder, tensor: Tensor, cuts: Mapping[SharedAxis, Cut]) -> Tensor:
    sizes = {axis.dims[tensor]: cut.size * axis.scale_in(tensor) for axis, cut in cuts.items()}
    return builder.new_scratch(
        tensor.name, [sizes.get(i, size) for i, size in enumerate(tensor.shape)], tensor.dtype
    )


def _in_tiles(
    store: Store, local: Mapping[Tensor, Tensor], cuts: Mapping[SharedAxis, Cut]
) -> list[Store]:
    """Redirect the accesses of `store` to `local` tensors into their tiles."""

    def moved(tensor: Tensor, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        origins = {
            axis.dims[tensor]: cut.origin * axis.scale_in(tensor) for axis, cut in cuts.items()
        }
        return tuple(position - origins.get(i, ZERO) for i, position in enumerate(indices))

    def from_tile(e: Expr) -> Expr | None:
        is_local = e.op is Op.LOAD and e.data in local
        return node(Op.LOAD, e.dtype, moved(e.data, e.args), local[e.data]) if is_local else None

    values = transform(store.values, from_tile)
    if local.keys().isdisjoint(store.tensors):  # as one, since a partial result reads itself
        return [store.with_values(values)]
    return [
        Store((local[tensor],), moved(tensor, store.indices), (value,), store.where)
        if tensor in local
        else Store((tensor,), store.indices, (value,), store.where)
        for tensor, value in zip(store.tensors, values, strict=True)
    ]
