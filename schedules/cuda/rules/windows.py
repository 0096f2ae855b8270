"""The rule for windows that overlap: a block copies what its tile reads to shared memory, once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ZERO, Expr, find, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import replace, substitute_all
from opkiln.schedules.analysis.costs import outer_reductions
from opkiln.schedules.analysis.matching import Decision, Declined
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.windows import Region, region_of
from opkiln.schedules.cuda.kernels import Barrier, Kernel
from opkiln.schedules.cuda.rules import maps
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.threads import (
    distributed,
    positions,
    power_of_two,
    real_axes,
    serial,
    size_of,
    writes_of,
)
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.gpu import STATIC_SHARED_BYTES, WARP
from opkiln.schedules.lowering.memory import fetch, with_fetches, write

# These figures are rough estimates.
# Below this many reads of each element, the cache does as well.
_LEAST_REUSE = 4
_SMALL = 16  # taps
_THREADS = 256


@dataclass(frozen=True)
class WindowConfig:
    side: int  # of the tile, along the axes other than the last that the window slides on
    staged: bool = True


@dataclass(frozen=True)
class Match:
    store: Store  # over `tiles` and `points`
    tiles: Sequence[Expr]
    points: Sequence[Expr]  # in a tile
    regions: Mapping[Expr, Region]  # what to copy, by the load that it serves
    decision: Decision[WindowConfig]


def match(context: Context, stage: Stage) -> Match | Declined:
    nodes, axes = outer_reductions(stage.values), real_axes(stage)
    taps = Reduction.of(nodes[0]).axes if len(nodes) == 1 else ()
    if not taps or any(k.extent.op is not Op.CONST for k in taps):
        return Declined("it has not just one reduction of a fixed length")
    loads = find(Op.LOAD, *Reduction.of(nodes[0]).sources, skip=(Op.REDUCE,))
    slides = [i for e in loads for i in e.args if any(map(i.uses, taps)) and not i.reads]
    sliding = [axis for axis in axes if any(i.uses(axis) for i in slides)][-2:]
    if not sliding or volume(taps) < 2 * _LEAST_REUSE:
        return Declined("no large window slides along its axes")
    # A map's threads keep a small window's elements in registers, and read them in vectors.
    is_small = (
        volume(taps) <= _SMALL and maps.vector_widths(axes, writes_of(Store.of(stage)))[-1] > 1
    )
    usual = WindowConfig(8, not is_small)
    decision = Decision("windows", usual, {"side": (4, 16), "staged": (False, True)})
    if not context.preview(decision).staged:
        return Declined("the config says so", decision)
    side = context.preview(decision).side
    tile = {axis: power_of_two(typical(axis.extent), 2, side) for axis in sliding}
    tile[axes[-1]] = power_of_two(typical(axes[-1].extent), 2, WARP)
    inner = {axis: variable(axis.data.name, tile[axis]) for axis in axes if axis in tile}
    outer = [variable(a.data.name, index.ceildiv(a.extent, tile.get(a, 1))) for a in axes]
    moved = {a: o * tile.get(a, 1) + inner.get(a, ZERO) for a, o in zip(axes, outer, strict=True)}
    is_inside = logic.all_of(logic.below(moved[axis], axis.extent) for axis in inner)
    store, points = Store.of(stage).at(moved).only_where(is_inside), list(inner.values())

    regions, room = dict[Expr, Region](), STATIC_SHARED_BYTES // 2
    for e in substitute_all(loads, moved):
        region = region_of(e, [*points, *taps])
        size = size_of(region.axes)
        if (
            size.op is Op.CONST
            and any(map(e.uses, points))
            and not any(i.reads for i in e.args)
            and volume(filter(e.uses, [*points, *taps])) >= _LEAST_REUSE * size.data > 0
            and size.data * itemsize(e.dtype) <= room
        ):
            regions[e], room = region, room - size.data * itemsize(e.dtype)
    if not regions:
        return Declined(f"a tile would read no element {_LEAST_REUSE} times", decision)
    return Match(store, outer, points, regions, decision)


def apply(context: Context, choices: Choices, stage: Stage, found: Match) -> list[Kernel]:
    found.decision.take(choices)
    store, points = found.store, found.points
    kernel = Kernel.of(size_of(found.tiles), power_of_two(volume(points), WARP, _THREADS))
    origin, staged = positions(kernel.block, found.tiles), dict[Expr, Expr]()
    for e, region in found.regions.items():
        cell = variable("cell", size_of(region.axes))
        copy = kernel.new_shared("tile", cell.extent.data, e.dtype)
        fill = with_fetches([write(copy, cell, region.value)])
        fill = substitute_all(fill, origin | positions(cell, region.axes))
        kernel.body.append(distributed(cell, kernel.thread, [serial(fill)]))
        staged[e] = fetch(copy, index.row_major(region.positions, [a.extent for a in region.axes]))
    point = variable("point", size_of(points))
    effects = writes_of(store.with_values(replace(store.values, staged)))
    effects = substitute_all(effects, origin | positions(point, points))
    kernel.body += [Barrier(), distributed(point, kernel.thread, [serial(effects)])]
    return [kernel]
