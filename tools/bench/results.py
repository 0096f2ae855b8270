"""The measurements of a run. The JSON that `opkiln bench` writes is a `Results`."""

import statistics
from typing import Literal

import numpy as np
from pydantic import BaseModel, computed_field

from opkiln.tools.bench.rows import Goal


class Roofline(BaseModel):
    peak_flops: float
    bandwidths: dict[int, float]  # bytes a second, by the number of bytes touched

    def at_least(self, other: "Roofline") -> "Roofline":
        rates = {size: max(rate, other.bandwidths[size]) for size, rate in self.bandwidths.items()}
        return Roofline(peak_flops=max(self.peak_flops, other.peak_flops), bandwidths=rates)

    def floor(self, size: int, operations: int) -> float:
        """Return the least time in which `size` bytes can be moved and the operations done."""
        sizes, rates = zip(*self.bandwidths.items(), strict=True)
        bandwidth = float(np.interp(np.log(size), np.log(sizes), rates))
        return max(size / bandwidth, operations / self.peak_flops)


class Side(BaseModel):
    """One way of running a row."""

    rounds: list[float] = []  # the median time of a call in each, in seconds
    error: str | None = None
    build_seconds: float | None = None
    workspace_bytes: int | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def seconds(self) -> float | None:
        return statistics.median(self.rounds) if self.rounds and not self.error else None


class RowResult(BaseModel):
    name: str
    group: str
    goal: float | None
    array_bytes: int  # of the inputs and outputs
    operations: int
    floor_seconds: float
    # By variant: "fixed", and perhaps "fused", "batch", "image", "length" and "larger".
    opkiln: dict[str, Side]
    peers: dict[str, Side]

    @property
    def kernel(self) -> Side:
        """The row as one kernel, which the other variants are compared with."""
        return self.opkiln.get("fused", self.opkiln["fixed"])

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fastest_peer(self) -> str | None:
        times = {name: side.seconds for name, side in self.peers.items() if side.seconds}
        return min(times, key=times.__getitem__, default=None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def speedup(self) -> float | None:
        """The fastest peer's time over opkiln's."""
        peer = self.peers[self.fastest_peer].seconds if self.fastest_peer else None
        return ratio(peer, self.opkiln["fixed"].seconds)


class GroupResult(BaseModel):
    mean: float  # geometric, of the speed-ups
    worst: float
    rows: int
    goal: Goal | None


class Results(BaseModel):
    format: Literal[1] = 1
    machine: str
    threads: int
    versions: dict[str, str]
    missing_peers: dict[str, list[str]]  # the packages that each lacks
    roofline: Roofline
    call_seconds: float  # of a tiny kernel on NumPy arrays
    rows: list[RowResult]
    groups: dict[str, GroupResult]

    @property
    def failures(self) -> int:
        return sum(side.error is not None for row in self.rows for side in row.opkiln.values())


def summarize(rows: list[RowResult], goals: dict[str, Goal]) -> dict[str, GroupResult]:
    speedups: dict[str, list[float]] = {}
    for row in rows:
        if row.speedup:
            speedups.setdefault(row.group, []).append(row.speedup)
    return {
        group: GroupResult(
            mean=statistics.geometric_mean(values),
            worst=min(values),
            rows=len(values),
            goal=goals.get(group),
        )
        for group, values in speedups.items()
    }


def ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a is not None and b else None
