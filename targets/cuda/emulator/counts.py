"""What the emulator counts of a kernel, for a view of its speed where there is no GPU."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

_SECTOR_BYTES = 32


class Counts(NamedTuple):
    """The first nine count instructions of a warp. The order is that of `counters.h`."""

    global_loads: int
    global_stores: int
    async_copies: int
    shared_loads: int
    shared_stores: int
    matrix_loads: int
    mmas: int
    shuffles: int
    barriers: int
    bytes_used: int  # of the sectors that each request of a warp asks for
    sectors: int
    block_bytes_used: int  # the same with each sector once for a block, as L1 would have it
    block_sectors: int
    bank_conflicts: int  # passes beyond the first
    tensor_multiply_adds: int
    scalar_multiply_adds: int  # of floating-point numbers

    @property
    def sector_use(self) -> float:
        return self.bytes_used / (_SECTOR_BYTES * self.sectors) if self.sectors else 1.0

    @property
    def block_sector_use(self) -> float:
        size = _SECTOR_BYTES * self.block_sectors
        return self.block_bytes_used / size if size else 1.0

    @property
    def tensor_share(self) -> float:
        total = self.tensor_multiply_adds + self.scalar_multiply_adds
        return self.tensor_multiply_adds / total if total else 0.0

    def lines(self) -> list[str]:
        kinds = zip(self._fields[: self._fields.index("bytes_used")], self, strict=False)
        return [
            "instructions of warps: "
            + ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in kinds if count),
            f"global memory: {self.sectors:,} sectors, {self.sector_use:.0%} used; counting each "
            f"once for a block, {self.block_sectors:,} and {self.block_sector_use:.0%}",
            f"shared memory: {self.bank_conflicts:,} bank conflicts",
            f"multiply-adds: {self.tensor_multiply_adds + self.scalar_multiply_adds:,}, "
            f"{self.tensor_share:.0%} on tensor cores",
        ]


COUNTED: ContextVar[dict[str, Counts] | None] = ContextVar("counted", default=None)


@contextlib.contextmanager
def counting() -> Iterator[dict[str, Counts]]:
    """Yield the counts, by name, of each kernel that the emulator runs in this block."""
    token = COUNTED.set(counts := dict[str, Counts]())
    try:
        yield counts
    finally:
        COUNTED.reset(token)
