"""How many of a kernel's warps a multiprocessor can hold, given what ptxas says that it uses."""

from typing import NamedTuple

from opkiln.schedules.interface.gpu import WARP
from opkiln.schedules.interface.grid import Launch
from opkiln.targets.cuda.compilers import Usage


class _Room(NamedTuple):
    warps: int
    blocks: int
    shared_kib: int


_ROOMS = {
    "sm_75": _Room(32, 16, 64),
    "sm_80": _Room(64, 32, 164),
    "sm_86": _Room(48, 16, 100),
    "sm_87": _Room(48, 16, 164),
    "sm_89": _Room(48, 24, 100),
    "sm_90": _Room(64, 32, 228),
    "sm_100": _Room(64, 32, 228),
    "sm_120": _Room(48, 24, 100),
}
# Each quarter of a multiprocessor has its own registers, which a warp gets 256 at a time.
_QUARTERS, _QUARTER_REGISTERS, _REGISTER_UNIT = 4, 16384, 256
_RESERVED_BYTES = 1024  # of shared memory, for each block, from sm_80 on


def describe(usage: Usage, launch: Launch, architecture: str) -> str:
    text = f"{usage.registers} registers, {usage.spilled_bytes} bytes spilled"
    if (room := _ROOMS.get(name := architecture.rstrip("af"))) is None:
        return text
    warps, units = -(-launch.threads // WARP), max(-(-usage.registers * WARP // _REGISTER_UNIT), 1)
    shared = launch.shared_bytes + _RESERVED_BYTES * (name != "sm_75")
    blocks = min(
        room.blocks,
        room.warps // warps,
        _QUARTER_REGISTERS // (units * _REGISTER_UNIT) * _QUARTERS // warps,
        room.shared_kib * 1024 // max(shared, 1),
    )
    return f"{text}, occupancy {blocks * warps / room.warps:.0%} ({blocks} blocks)"
