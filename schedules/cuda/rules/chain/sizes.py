"""The sizes of a sweep's blocks and tiles. Each decision offers what fits beside those before."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.ir.numeric import typical, volume
from opkiln.schedules.analysis.chains.sweeps import Sweep, computes_single_products
from opkiln.schedules.cuda.rules.chain.operands import Operands
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.staging import warpgroups
from opkiln.schedules.cuda.rules.staging.fragments import SIDE
from opkiln.schedules.cuda.rules.staging.pipeline import PipelineConfig
from opkiln.schedules.cuda.rules.threads import power_of_two
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.gpu import MOST_SHARED_BYTES, STATIC_SHARED_BYTES

# These figures are rough estimates.
_HELD = 160  # registers for totals, products and weights
_LEAST_PART = 1024  # columns
_PARTS = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class ChainConfig:
    warps: int
    parts: int  # of the columns, each for other blocks. Their results are merged afterwards


@dataclass(frozen=True)
class ChainTileConfig:
    columns: int


class Sizes(NamedTuple):
    warps: int
    parts: int
    columns: int
    stages: int
    is_resident: bool  # the rows' operands stay in shared memory, with their whole depth


def go_by_warpgroups(context: Context, choices: Choices, graph: Graph) -> bool:
    """Decide once for all sweeps, so that an element of a product has the same bits in each."""
    sweeps = [stage for stage in graph.stages if isinstance(stage, Sweep)]
    found = [Operands.of(context, sweep).for_warpgroups(context) for sweep in sweeps]
    fitting = [each for each in found if each and (_fits(each, 4, True) or _fits(each, 4, False))]
    if not sweeps or len(fitting) < len(sweeps):
        return False
    if any(p.is_split for each in fitting for p in each.products) and computes_single_products(
        graph
    ):
        return False
    pays = warpgroups.IS_USUAL and any(typical(sweep.domain.rows.extent) > SIDE for sweep in sweeps)
    return choices.switch("sweeps", "by_warpgroups", pays and not choices.omits("sweeps"))


def _fits(
    operands: Operands, warps: int, is_resident: bool, columns: int = SIDE, stages: int = 1
) -> bool:
    if is_resident and not operands.has_fixed_depths:
        return False
    room = MOST_SHARED_BYTES if operands.is_by_warpgroups else STATIC_SHARED_BYTES
    return operands.shared_bytes(warps * SIDE, columns, stages, is_resident) <= room


def choose_sizes(context: Context, choices: Choices, sweep: Sweep, operands: Operands) -> Sizes:
    fits, domain = functools.partial(_fits, operands), sweep.domain
    is_grouped = operands.is_by_warpgroups
    rows, length = typical(domain.rows.extent), typical(domain.columns.extent)
    legal = [n for n in ((4, 8) if is_grouped else (1, 2, 4)) if fits(n, True) or fits(n, False)]
    warps = 4 if is_grouped else power_of_two(-(-rows // SIDE), 1, legal[-1])
    blocks = max(volume(domain.batch) * -(-rows // (warps * SIDE)), 1)
    wanted = min(2 * context.gpu.multiprocessors // blocks, length // _LEAST_PART)
    parts = max(n for n in _PARTS if n <= max(wanted, 1))
    config = choices.pick("chain", ChainConfig(warps, parts), warps=legal, parts=_PARTS)

    warps, is_resident = config.warps, fits(config.warps, True)
    legal = [n for n in (16, 32, 64, 128)[: 3 + is_grouped] if fits(warps, is_resident, n)]
    room = 2 * _HELD - sum(each.features for each in operands.weighings)
    tiles = len(operands.products) + len(operands.weighings)
    good = [n for n in legal if n * tiles <= room and n < 2 * length and n <= 64]
    # Operands in pieces wait in registers, which serve as a second stage.
    depth = 1 if all(product.right.is_split for product in operands.products) else 2
    columns = max((n for n in good if fits(warps, is_resident, n, depth)), default=SIDE)
    columns = choices.pick("chain_tile", ChainTileConfig(columns), columns=legal).columns

    legal = [n for n in (1, 2, 3) if fits(warps, is_resident, columns, n)]
    stages = choices.pick("pipeline", PipelineConfig(min(legal[-1], depth)), stages=legal).stages
    return Sizes(warps, config.parts, columns, stages, is_resident)
