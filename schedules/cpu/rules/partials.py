"""A reduction that crosses a group's tiles: partial results, which a later step folds.

Sums down columns have a row of results. Those pass slowly from one core's cache to another's, and a
tile of many rows is read against the grain of memory. So such a tile is a few rows, and a task adds
a run of tiles to one partial result.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ZERO, Expr
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import Assume, typical, volume
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.values import load, select
from opkiln.schedules.analysis.costs import outer_reductions
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cpu.rules import tiling
from opkiln.schedules.cpu.rules.grouping import Group
from opkiln.schedules.cpu.rules.shared_axes import SharedAxis
from opkiln.schedules.cpu.rules.tiling import Cut
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.lowering.splitting import split_stage

# These thresholds are rough estimates.
_LEAST_PARTIAL = 16  # elements folded into each partial result
_SHORTEST_RUN, _LONGEST_RUN = 4, 64  # tiles; a longer sum would lose digits
_ENOUGH_RUNS = 32
_LEAST_ROW = 64  # results


def axes_for_runs(group: Group, choices: Choices) -> list[SharedAxis]:
    """Decide on runs. A whole config with no word of them is for a plan that has none."""
    if not (axes := _axes_down_columns(group)):
        return []
    return axes if choices.switch("runs", "is_used", not choices.group_omits("runs")) else []


def _axes_down_columns(group: Group) -> list[SharedAxis]:
    """Return the axes that all partial results fold, if some of those are a row of sums."""
    partial = list(filter(group.is_partial, group.stages))
    folded = [a for a in group.axes if all(a.of_stage[s] not in s.axes for s in partial)]
    has_row = any(volume(stage.axes[-1:]) >= _LEAST_ROW for stage in partial)
    return folded if has_row and not any(axis.is_innermost for axis in folded) else []


def fold_enough(
    group: Group, sizes: Sequence[int | None], along: Sequence[SharedAxis], *, by_rows: bool
) -> bool:
    """Return whether partial results stay much smaller than what they are folded from."""
    counts = {
        axis: math.ceil(typical(axis.extent, Assume.TILED) / size)
        for axis, size in zip(group.axes, sizes, strict=True)
        if size is not None
    }
    tiles = max((counts.get(axis, 1) for axis in along), default=1)
    run = min(tiles, _LEAST_PARTIAL if by_rows else _SHORTEST_RUN)
    least = _LEAST_PARTIAL / run if run >= _SHORTEST_RUN else _LEAST_PARTIAL
    for stage in filter(group.is_partial, group.stages):
        total = volume(Reduction.of(outer_reductions(stage.values)[0]).axes, Assume.TILED)
        parts = math.prod(n for a, n in counts.items() if a.of_stage[stage] not in stage.axes)
        if parts > 1 and total < least * parts:
            return False
    return True


def run_of_tiles(cuts: Mapping[SharedAxis, Cut], along: Sequence[SharedAxis]) -> Cut | None:
    """Return the cut of the tiles into runs, on one of the axes `along` that has enough."""
    tiles = tiling.outer_axes([cuts[axis] for axis in along])
    long = [axis for axis in tiles if typical(axis.extent, Assume.LONG) >= _SHORTEST_RUN]
    if not long:
        return None
    count = index.product(axis.extent for axis in tiling.outer_axes(list(cuts.values())))
    rows = volume(tiling.inner_axes([cuts[axis] for axis in along]), Assume.TILED)
    shortest = max(_LEAST_PARTIAL // max(rows, 1), _SHORTEST_RUN)
    size = index.minimum(index.maximum(count // _ENOUGH_RUNS, shortest), _LONGEST_RUN)
    return Cut.of(long[-1], size)


def by_runs(tiles: Sequence[Expr], run: Cut) -> list[Expr]:
    axes = (run.outer if axis is run.axis else axis for axis in tiles)
    return [axis for axis in axes if axis is not ZERO]


def of_tile(stage: Stage, cuts: Mapping[Expr, Cut], run: Cut | None) -> tuple[Store, Stage]:
    """Return the store of a tile's part of the stage's reduction, and the stage that folds them."""
    reduction = Reduction.of(outer_reductions(stage.values)[0])
    inner = [cuts[k].inner if k in cuts else k for k in reduction.axes]
    moved = {k: cut.position for k, cut in cuts.items()}
    part = reduction.at(moved, [k for k in inner if k is not ZERO])
    tiles = tiling.outer_axes(list(cuts.values()))
    first, second = split_stage(stage, reduction, part, by_runs(tiles, run) if run else tiles)
    store = Store.of(first)
    if run:
        earlier = [
            select(logic.is_zero(run.inner), identity, load(tensor, store.indices))
            for tensor, identity in zip(store.tensors, reduction.reducer.identity, strict=True)
        ]
        store = store.with_values(reduction.reducer.combine(earlier, store.values))
    return store, replace(second, notes=())
