"""The description of a GPU, from which the rules derive their launch sizes."""

from dataclasses import dataclass

WARP = 32
WARPGROUP = 4 * WARP
# The widest access of one thread. Every array that a kernel is given is aligned to it.
VECTOR_BYTES = 16
# A word from each bank of shared memory. Every array there starts at the first.
BANKS_BYTES = 128
# The limits of every architecture from sm_70 on.
MOST_THREADS = 1024
STATIC_SHARED_BYTES = 48 << 10
MOST_BLOCKS = 2**31 - 1
# What a block can ask for on every one from sm_80 on. Two such blocks fit side by side on sm_90.
MOST_SHARED_BYTES = 99 << 10


@dataclass(frozen=True)
class Gpu:
    multiprocessors: int
    level: int = 80  # the oldest architecture to run on, as 80 for sm_80

    @property
    def busy_threads(self) -> int:
        """The number of threads below which a kernel leaves memory idle."""
        return 1024 * self.multiprocessors

    @property
    def has_warpgroups(self) -> bool:
        """Whether it has `wgmma`, which no earlier or later architecture does."""
        return self.level == 90
