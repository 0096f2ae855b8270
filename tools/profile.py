"""Where a kernel's time goes: `Kernel.profile`."""

import functools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opkiln.dsl.errors import UnsupportedError
from opkiln.schedules.interface.formula import evaluate
from opkiln.targets.cpu.executable import Executable
from opkiln.tools.bench import roofline
from opkiln.tools.runtime import shapes
from opkiln.tools.runtime.kernel import Kernel
from opkiln.tools.runtime.libraries import library_of

_SECONDS, _LEAST_CALLS = 0.5, 5
_measured_roofline = functools.cache(roofline.measure)


@dataclass(frozen=True)
class GroupTime:
    number: int  # as in `explain`
    label: str
    rule: str
    seconds: float
    roofline: float  # the least time that its arithmetic and its bytes need, over `seconds`


@dataclass(frozen=True)
class Profile:
    """The median time of each group of a kernel, in the order in which they run."""

    groups: tuple[GroupTime, ...]

    @property
    def seconds(self) -> float:
        return sum(group.seconds for group in self.groups)

    def __str__(self) -> str:
        total = self.seconds
        lines = [
            f"{total * 1e3:.3f} ms in {len(self.groups)} groups, the slowest first",
            "group        ms   time  roofline  rule         computes",
        ]
        lines += [
            f"{g.number:5} {g.seconds * 1e3:9.3f} {g.seconds / total:6.1%} {g.roofline:9.0%}  "
            f"{g.rule:12} {g.label}"
            for g in sorted(self.groups, key=lambda group: -group.seconds)
        ]
        return "\n".join(lines)


def profile(kernel: Kernel, arrays: Sequence[Any]) -> Profile:
    executable, groups = kernel._executable, kernel._image.interface.groups
    if not isinstance(executable, Executable):
        raise UnsupportedError("only a kernel that the rules made for a CPU can be profiled")
    result = kernel(*arrays)  # which checks the arrays, and the indices in them
    outputs = result if isinstance(result, tuple) else (result,)
    library, inputs = library_of(arrays), kernel._inputs
    dense = [library.dense(a, b.name, b.dtype, "cpu") for a, b in zip(arrays, inputs, strict=True)]
    sizes = shapes.match([(b.name, b.shape) for b in inputs], [array.shape for array in dense])
    limits, stopwatch = _measured_roofline(), executable.stopwatch(sizes)
    addresses = [library.address(array) for array in (*dense, *outputs)]
    calls: list[list[float]] = []
    end = time.perf_counter() + _SECONDS
    while len(calls) < _LEAST_CALLS or time.perf_counter() < end:
        calls.append(stopwatch(addresses))
    found = []
    for number, group in enumerate(groups):
        least = limits.floor(
            max(evaluate(group.bytes, sizes), 1), evaluate(group.operations, sizes)
        )
        if group.steps:
            seconds = statistics.median(call[number] for call in calls)
            found.append(GroupTime(number, group.label, group.rule, seconds, least / seconds))
    return Profile(tuple(found))
