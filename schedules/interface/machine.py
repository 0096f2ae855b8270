"""The description of a CPU, from which the rules derive every tile size."""

from dataclasses import dataclass

from opkiln.schedules.interface.instructions import Instruction


@dataclass(frozen=True)
class Machine:
    architecture: str  # "x86_64" or "aarch64"
    vector_bytes: int
    vector_registers: int
    l1_bytes: int  # data cache of one core
    l2_bytes: int  # of one core
    threads: int
    instructions: tuple[Instruction, ...] = ()  # its matrix instructions
    has_avx512: bool = False  # so its intrinsics may be called
    nontemporal_megabytes: int = 0  # in one step, beyond which such stores gain; 0 if not known to

    def lanes(self, element_bytes: int) -> int:
        """Return how many elements of this size fill a vector register."""
        return self.vector_bytes // element_bytes
