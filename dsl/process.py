"""Every change to process-wide state: the interpreter, the environment, forks and signals."""

import contextlib
import ctypes
import functools
import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_IMPORTING_PROCESS = os.getpid()  # `import opkiln` loads this module at once
_PR_SET_PDEATHSIG = 1
_FRAMES = 30_000  # some thirty for each level of the deepest expression that is allowed
_prctl = ctypes.CDLL(None).prctl
_locks: list[threading.RLock] = []
_held_for_fork = contextlib.ExitStack()
_T = TypeVar("_T")


def is_forked() -> bool:
    """Return whether this process is a fork, and so lacks the threads that its parent started."""
    try:  # Linux also knows of a fork before opkiln's import, but a sandbox may not tell
        with open("/proc/self/stat", "rb") as file:
            flags = int(file.read().rpartition(b")")[2].split()[6])
    except OSError:
        flags = 0
    return bool(flags & _FORKED_WITHOUT_EXEC) or os.getpid() != _IMPORTING_PROCESS


def fork_safe_lock() -> threading.RLock:
    """Return a lock that a fork waits for, so that no child inherits it locked.

    Hold one while in a library that has locks of its own and runs without the GIL.
    """
    _locks.append(lock := threading.RLock())
    return lock


def _take_all_locks() -> None:
    """Hold no lock while waiting for another, as threads may nest them in any order."""
    awaited = _locks[0]
    while True:
        with contextlib.ExitStack() as taken:
            taken.enter_context(awaited)
            for awaited in _locks:
                if not awaited.acquire(blocking=False):
                    break
                taken.callback(awaited.release)
            else:
                _held_for_fork.push(taken.pop_all())
                return


def _release_all_locks() -> None:
    _held_for_fork.pop_all().close()


os.register_at_fork(
    before=_take_all_locks, after_in_parent=_release_all_locks, after_in_child=_release_all_locks
)


class cached_property(functools.cached_property[_T]):
    """As on Python 3.12. That of 3.11 has one lock for all instances, which a fork may inherit."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self.attrname, self.func(instance))


def after_each_fork(function: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=function)


# Builds take turns: they are mostly Python, and threads that want one kernel then share its build.
BUILDING = fork_safe_lock()
_recursion_lock = fork_safe_lock()


@contextlib.contextmanager
def room_to_recurse() -> Iterator[None]:
    """Raise Python's recursion limit for a while. It is global, so threads take turns.

    Garbage is collected less often meanwhile, and old objects hardly at all: with PyTorch
    imported, one pass over those takes as long as a small build.
    """
    with _recursion_lock:
        limit, thresholds = sys.getrecursionlimit(), gc.get_threshold()
        gc.set_threshold(thresholds[0] and 50_000, 100, 100)
        sys.setrecursionlimit(max(limit, _FRAMES))
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)
            gc.set_threshold(*thresholds)


@contextlib.contextmanager
def reporting_calls(hook: Callable[..., None]) -> Iterator[None]:
    """Tell `hook` of each Python call on this thread, for the length of a block."""
    # A debugger or a coverage tool has one of the two hooks, and a profiler the other.
    is_tracing, outer = sys.gettrace() is None or sys.getprofile() is not None, sys.gettrace()
    install: Any = sys.settrace if is_tracing else sys.setprofile
    install(hook)
    try:
        yield
    finally:
        install(outer if is_tracing else None)


@contextlib.contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables for the length of a block. None unsets one."""

    def assign(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(before)


def import_from(folders: Iterable[str]) -> None:
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]


def die_with(parent: int) -> None:
    """Have Linux kill this process when the thread of `parent` that started it ends.

    That needs no handler on either side, so it holds for SIGKILL and in the middle of a kernel.
    """
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:  # it has ended already
        os._exit(1)


def die_on_ctrl_c() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def become_worker(parent: int, cores: set[int]) -> None:
    """Make this process a worker, which runs on `cores` and ends with `parent` or an alarm."""
    die_with(parent)
    os.sched_setaffinity(0, cores)  # OpenMP may have bound the parent to one core
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    signal.signal(signal.SIGALRM, signal.SIG_DFL)


def silence() -> None:
    """Discard this process's warnings and standard output."""
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
