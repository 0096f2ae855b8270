"""Run a CUDA kernel in the emulator, and count what it asks of a GPU."""

from collections.abc import Sequence
from typing import Any

from opkiln.dsl.errors import ArgumentTypeError, UnsupportedError
from opkiln.targets.cuda.emulator.counts import Counts, counting
from opkiln.targets.cuda.emulator.device import EMULATOR
from opkiln.targets.cuda.executable import Executable
from opkiln.targets.interface.target import Compiled
from opkiln.tools.runtime.caller import Caller, call_directly


def counts_of(kernel: Caller, compiled: Compiled, arrays: Sequence[Any]) -> dict[str, Counts]:
    """Return the counts of each function in a call of `kernel` on these host arrays."""
    if not isinstance(kernel._executable, Executable):
        raise UnsupportedError('only a kernel for "cuda" or "cuda-emu" has counts to explain')
    if len(arrays) != len(kernel._inputs):
        raise ArgumentTypeError(
            f"explain takes no arrays or the {len(kernel._inputs)} of a call, but got {len(arrays)}"
        )
    executable = Executable(compiled.image, compiled.constants, lambda _: EMULATOR, "cpu")
    emulated = Caller(compiled.image.interface, compiled.constants, compiled.single, executable)
    with counting() as counts:
        call_directly(emulated, arrays)
    return counts


def explain_counts(kernel: Caller, compiled: Compiled, arrays: Sequence[Any]) -> str:
    lines = [compiled.image.explanation]
    for name, counts in counts_of(kernel, compiled, arrays).items():
        lines += [f"{name} in the emulator:", *(f"  {line}" for line in counts.lines())]
    return "\n".join(lines)
