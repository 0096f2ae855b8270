"""A map that reads across its output's rows has each tile turned in shared memory."""

from collections.abc import Sequence

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ZERO, Expr, find, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import replace, substitute_all
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import flat_offset, stride
from opkiln.schedules.cuda.kernels import Barrier, Kernel
from opkiln.schedules.cuda.rules.threads import (
    distributed,
    positions,
    real_axes,
    serial,
    size_of,
    writes_of,
)
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.gpu import WARP
from opkiln.schedules.lowering.memory import fetch, with_fetches, write

# These figures are rough estimates.
_THREADS = 256
_LEAST_SIDE = 16
_LEAST_STRIDE = 4
_MOST_TILES = 4
_PITCH = WARP + 1  # spreads a column of the tile over the banks


def tiled(choices: Choices, stage: Stage) -> list[Kernel]:
    """Return the map's kernel, or none if it reads nothing across its rows."""
    axes, values = real_axes(stage), Store.of(stage).values
    if not axes or volume(axes[-1:]) < _LEAST_SIDE or find(Op.REDUCE, *values):
        return []
    plain = [e for e in find(Op.LOAD, *values) if not any(i.reads for i in e.args)]
    apart = [e for e in plain if stride(flat_offset(e), axes[-1]) >= _LEAST_STRIDE]
    for axis in (axis for axis in axes[:-1] if volume([axis]) >= _LEAST_SIDE):
        if loads := [e for e in apart if stride(flat_offset(e), axis) == 1]:
            is_tiled = choices.switch("transposes", "tiled")
            return [_kernel(stage, axis, loads[:_MOST_TILES])] if is_tiled else []
    return []


def _kernel(stage: Stage, across: Expr, loads: Sequence[Expr]) -> Kernel:
    """Return the kernel that stages `loads`, which lie along the axis `across`."""
    axes, cell = real_axes(stage), variable("cell", WARP * WARP)
    sides = {across: WARP, axes[-1]: WARP}
    tiles = [variable("tile", index.ceildiv(axis.extent, sides.get(axis, 1))) for axis in axes]
    kernel = Kernel.of(size_of(tiles), _THREADS)
    origins = zip(axes, positions(kernel.block, tiles).values(), strict=True)
    corner = {axis: origin * sides.get(axis, 1) for axis, origin in origins}

    def point(down: Expr, along: Expr) -> dict[Expr, Expr]:
        steps = {across: down, axes[-1]: along}
        return {axis: start + steps.get(axis, ZERO) for axis, start in corner.items()}

    slow, fast = cell // WARP, cell % WARP
    copies = {e: kernel.new_shared("tile", WARP * _PITCH, e.dtype) for e in loads}
    fills = [write(copy, slow * _PITCH + fast, e) for e, copy in copies.items()]
    fills = with_fetches(substitute_all(fills, point(fast, slow)))
    store, here = Store.of(stage), point(slow, fast)
    turned = {e: fetch(copy, fast * _PITCH + slow) for e, copy in copies.items()}
    store = store.with_values(replace(store.values, turned)).at(here)
    effects = writes_of(
        store.only_where(logic.all_of(logic.below(here[a], a.extent) for a in sides))
    )
    filling, writing = (distributed(cell, kernel.thread, [serial(e)]) for e in (fills, effects))
    kernel.body = [filling, Barrier(), writing]
    return kernel
