"""Run a kernel on buffers between guard zones, which show any write outside its outputs."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln.dsl.dtypes import FLOATS
from opkiln.targets.cuda.device import mirroring
from opkiln.targets.memory import address
from opkiln.tools.measure.comparison import locate

_GUARD_BYTES = 4096


@dataclass(frozen=True)
class GuardedRun:
    outputs: list[np.ndarray]
    seconds: float
    faults: list[str]  # writes outside the outputs
    unwritten: list[str]


class _Guarded:
    """An array and its guard zones, all filled with bits that are a NaN in any floating type."""

    def __init__(self, name: str, shape: Sequence[int], dtype: np.dtype, payload: int) -> None:
        self.name, self._guard = name, _GUARD_BYTES // dtype.itemsize
        bits = np.dtype(f"uint{8 * dtype.itemsize}")
        self.fill = bits.type(np.iinfo(bits).max - payload)
        self._all = np.full(math.prod(shape) + 2 * self._guard, self.fill)
        self.bits = self._all[self._guard : -self._guard].reshape(shape)
        self.array = self.bits.view(dtype)

    def overruns(self) -> list[str]:
        zones = {
            "before the start": self._all[: self._guard],
            "past the end": self._all[-self._guard :],
        }
        return [
            f"the kernel wrote {count:,} elements {side} of {self.name}"
            for side, zone in zones.items()
            if (count := np.count_nonzero(zone != self.fill))
        ]


def launch(
    kernel: Callable[..., Any],
    inputs: Sequence[np.ndarray],
    outputs: Sequence[tuple[Sequence[int], np.dtype]],
    repeats: int = 1,
) -> GuardedRun:
    """Call `kernel` on copies of `inputs`, into fresh `outputs` of these shapes and dtypes."""
    # Payloads differ, so that a NaN read from an input's guard zone is not taken for no write.
    ins = [_Guarded(f"input {i}", a.shape, a.dtype, 0) for i, a in enumerate(inputs)]
    outs = [_Guarded(f"output {i}", shape, dtype, 1) for i, (shape, dtype) in enumerate(outputs)]
    for buffer, array in zip(ins, inputs, strict=True):
        buffer.array[...] = array
    arguments = [buffer.array for buffer in ins]
    results = [buffer.array for buffer in outs]
    times = []
    # The address of an empty view may not lie between its zones.
    with mirroring({address(a): _GUARD_BYTES for a in (*arguments, *results) if a.size}):
        for _ in range(repeats):
            start = time.perf_counter()
            kernel(*arguments, out=results[0] if len(results) == 1 else tuple(results))
            times.append(time.perf_counter() - start)

    faults = [fault for buffer in (*ins, *outs) for fault in buffer.overruns()]
    for buffer, array in zip(ins, inputs, strict=True):
        if (changed := buffer.bits != array.view(buffer.bits.dtype)).any():
            faults.append(f"the kernel changed {_marked(changed)} of {buffer.name}")
    unwritten = [
        f"the kernel did not write {_marked(untouched)} of {buffer.name}"
        for buffer in outs
        # An integer may rightly equal the fill; where it should not, the comparison tells.
        if buffer.array.dtype.name in FLOATS and (untouched := buffer.bits == buffer.fill).any()
    ]
    return GuardedRun(results, float(np.median(times)), faults, unwritten)


def _marked(mask: np.ndarray) -> str:
    return f"{np.count_nonzero(mask):,} elements ({locate(np.asarray(mask))})"
