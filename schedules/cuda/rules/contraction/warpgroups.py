"""Sums of products by `wgmma`. Each warpgroup has 64 of a block's rows, and all of its columns."""

from dataclasses import replace

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir.expr import Tensor, variable
from opkiln.dsl.ir.values import const
from opkiln.schedules.analysis.contractions import Contraction
from opkiln.schedules.cuda.kernels import Do, Kernel, Loop, Statement, When
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.contraction import group_tiles
from opkiln.schedules.cuda.rules.contraction.group_tiles import GroupConfig, Product
from opkiln.schedules.cuda.rules.contraction.tiles import TENSOR_RUN, Tiling
from opkiln.schedules.cuda.rules.staging import fragments, warpgroups
from opkiln.schedules.cuda.rules.staging.fragments import QUAD, SIDE
from opkiln.schedules.cuda.rules.staging.pipeline import Work
from opkiln.schedules.cuda.rules.staging.tiles import Tile
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.gpu import VECTOR_BYTES, WARP, WARPGROUP
from opkiln.schedules.lowering.memory import write

_LAG_FROM = 4  # stages


def plan(
    context: Context, choices: Choices, contraction: Contraction, usual: GroupConfig
) -> Kernel:
    config = choices.pick(
        "group_tile",
        usual,
        swapped=(False, True),
        groups=group_tiles.GROUPS,
        columns=group_tiles.COLUMNS,
        depth=group_tiles.DEPTHS,
        stages=group_tiles.STAGES,
    )
    contraction = contraction.transposed() if config.swapped else contraction
    product = Product.of(context, contraction)
    assert product is not None
    config = product.fitted(config)
    shapes = product.shapes(config)
    tiling = Tiling(
        contraction, shapes[0].places, config.columns, config.depth, config.groups * WARPGROUP
    )
    kernel, dtype = tiling.kernel, product.instruction.total
    warpgroups.prepare(kernel)
    kernel.residents = product.residents(config)
    if shapes[1].is_deep and not config.swapped:  # its lines may come in any order
        widest = max(itemsize(tensor.dtype) for tensor in contraction.store.tensors)
        run = min(VECTOR_BYTES // widest, config.columns // QUAD)
        tiling.columns = replace(tiling.columns, run=run)
    a, b = (Tile.swizzled(kernel, shape, config.stages) for shape in shapes)
    tiling.stage(product.left.value, tiling.rows, a, loads_early=True)
    tiling.stage(product.right.value, tiling.columns, b, loads_early=True)

    top, own = kernel.thread // WARP * SIDE, variable("element", config.columns // 2)
    totals = part = kernel.new_private("total", own.extent.data, dtype)

    def clear(tensor: Tensor) -> Statement:
        return Loop(own, [Do([write(tensor, own, const(0, dtype))])], unrolled=True)

    is_in_runs = product.sets_of_totals > 1
    lag = int(not is_in_runs and config.stages >= _LAG_FROM)
    if is_in_runs:
        part = kernel.new_private("part", own.extent.data, dtype)
    body, end = list[Statement](), [warpgroups.end_products(part)]
    if product.is_split:
        body.append(warpgroups.add_to(totals, part))
    elif product.is_long:
        end.append(warpgroups.add_to(totals, part))
        body.append(When(tiling.ends_run(TENSOR_RUN), [end[-1], clear(part)]))
    multiplier = warpgroups.Multiplier(product.instruction, a, b, top)
    start = multiplier.start(part, tiling.step, adds=not product.is_split)
    steps = tiling.steps(
        config.stages, Work(body, True, [start], [warpgroups.end_products(part, lag)], lag)
    )
    run = tiling.columns.run
    i, j = variable("row", 2), variable("run", config.columns // (QUAD * run))
    corner = top + fragments.own_row(kernel.thread, i), (j * QUAD + kernel.thread % QUAD) * run
    places = [fragments.held_at(i, j * run + n) for n in range(run)]
    finish = tiling.write_fragments(totals, places, (i, j), corner, is_split=product.is_split)
    return tiling.finish([*map(clear, dict.fromkeys([totals, part])), steps, *end, *finish])
