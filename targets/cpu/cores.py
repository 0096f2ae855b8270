"""Find the cores that this process may use. export/cores.h does the same for a C library."""

import contextlib
import ctypes
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from opkiln.dsl.errors import ArgumentError

MAX_THREADS = 1024
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_OPENMP_RUNTIME = re.compile(rb"/.*/lib[gi]?omp[^/\n]*\.so[.\d]*$", re.MULTILINE)


def thread_count() -> int:
    """Return `OPKILN_NUM_THREADS`, or else the number of cores that the process can keep busy."""
    text = os.environ.get("OPKILN_NUM_THREADS", "").strip()
    if not text:
        return min(core_count(), MAX_THREADS)
    if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
        raise ArgumentError(
            f"OPKILN_NUM_THREADS is {text!r}; it must be a whole number from 1 to {MAX_THREADS}"
        )
    return int(text)


def core_count() -> int:
    """Return how many threads can run at once, given the usable cores and the CPU quota."""
    return min([len(usable_cores()), *quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def usable_cores() -> set[int]:
    """Return this thread's affinity mask, or all of OpenMP's places if it is bound to one."""
    mask = os.sched_getaffinity(0)
    if openmp_may_bind():
        for path in set(_OPENMP_RUNTIME.findall(Path("/proc/self/maps").read_bytes())):
            if mask in (places := _places(os.fsdecode(path))):
                mask = mask.union(*places)
    return mask


def openmp_may_bind() -> bool:
    return any(name in os.environ for name in _BINDING_VARIABLES)


def quotas(membership: Path, mount: Path) -> Iterator[int]:
    """Yield the CPU quota, in whole cores, of each control group that holds this process."""
    try:
        lines = os.fsdecode(membership.read_bytes()).splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        files: tuple[str, ...]
        if not controllers:  # version 2
            root, files = mount, ("cpu.max",)
        elif "cpu" in controllers.split(","):
            root, files = mount / "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        else:
            continue
        # In a container the root is often the group itself, and the longer paths do not exist.
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # no quota reads "max" or -1
                text = " ".join((root / folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)


def _places(path: str) -> list[set[int]]:
    """Return the cores of each place of the loaded OpenMP runtime at `path`."""
    places = []
    with contextlib.suppress(OSError, AttributeError):
        runtime = ctypes.CDLL(path, os.RTLD_NOLOAD)
        for place in range(runtime.omp_get_num_places()):
            cores = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
            runtime.omp_get_place_proc_ids(place, cores)
            places.append(set(cores))
    return places
