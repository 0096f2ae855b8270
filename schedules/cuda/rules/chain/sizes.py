"""The sizes of a sweep's blocks and tiles. Each decision offers what fits beside those before."""

from dataclasses import dataclass
from typing import NamedTuple

from opkiln.dsl.ir.numeric import typical, volume
from opkiln.schedules.analysis.chains.sweeps import Sweep
from opkiln.schedules.cuda.rules.chain.operands import Operands
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.staging.fragments import SIDE
from opkiln.schedules.cuda.rules.staging.pipeline import PipelineConfig
from opkiln.schedules.cuda.rules.threads import power_of_two
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.gpu import MOST_SHARED_BYTES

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


def choose_sizes(context: Context, choices: Choices, sweep: Sweep, operands: Operands) -> Sizes:
    def fits(warps: int, is_resident: bool, columns: int = SIDE, stages: int = 1) -> bool:
        return (operands.has_fixed_depths or not is_resident) and (
            operands.shared_bytes(warps * SIDE, columns, stages, is_resident) <= MOST_SHARED_BYTES
        )

    domain = sweep.domain
    rows, length = typical(domain.rows.extent), typical(domain.columns.extent)
    legal = [n for n in (1, 2, 4) if fits(n, True) or fits(n, False)]
    warps = power_of_two(-(-rows // SIDE), 1, legal[-1])
    blocks = max(volume(domain.batch) * -(-rows // (warps * SIDE)), 1)
    wanted = min(2 * context.gpu.multiprocessors // blocks, length // _LEAST_PART)
    parts = max(n for n in _PARTS if n <= max(wanted, 1))
    config = choices.pick("chain", ChainConfig(warps, parts), warps=legal, parts=_PARTS)

    warps, is_resident = config.warps, fits(config.warps, True)
    legal = [n for n in (16, 32, 64) if fits(warps, is_resident, n)]
    room = 2 * _HELD - sum(each.features for each in operands.weighings)
    tiles = len(operands.products) + len(operands.weighings)
    good = [n for n in legal if n * tiles <= room and n < 2 * length]
    columns = max((n for n in good if fits(warps, is_resident, n, 2)), default=SIDE)
    columns = choices.pick("chain_tile", ChainTileConfig(columns), columns=legal).columns

    legal = [n for n in (1, 2, 3) if fits(warps, is_resident, columns, n)]
    stages = choices.pick("pipeline", PipelineConfig(min(legal[-1], 2)), stages=legal).stages
    return Sizes(warps, config.parts, columns, stages, is_resident)
