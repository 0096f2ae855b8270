"""Time calls."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

_TURN_SECONDS = 0.004
_LEAST_ROUNDS = 3


def take_turns(calls: Sequence[Callable[[], Any]], seconds: float) -> list[list[float]]:
    """Return each call's time in each round. They alternate, so noise meets them alike."""
    times: list[list[float]] = [[] for _ in calls]
    turns, end = list(zip(calls, times, strict=True)), time.perf_counter() + seconds
    while len(times[0]) < _LEAST_ROUNDS or time.perf_counter() < end:
        for call, own in turns:
            own.append(statistics.median(call_times(call, _TURN_SECONDS)))
        turns.reverse()
    return times


def call_times(call: Callable[[], Any], seconds: float) -> list[float]:
    times, now = [], time.perf_counter()
    deadline = now + seconds
    while now < deadline:
        call()
        before, now = now, time.perf_counter()
        times.append(now - before)
    return times


def wait_until_idle() -> None:
    """Wait until this process's threads stop spinning, or they would slow the next timing."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return
