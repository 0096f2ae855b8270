"""Build a kernel from a function, by the plan that a policy or the user chooses."""

import contextlib
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from opkiln.dsl.errors import ArgumentError, ArgumentTypeError
from opkiln.tools.compile.cache.folder import cache_folder, warn_once
from opkiln.tools.compile.cache.records import Records
from opkiln.tools.compile.request import Request
from opkiln.tools.policy import Policy, Strategy
from opkiln.tools.runtime.kernel import Config, Kernel

PROFILE_SECONDS = 10
OPTIMIZED_CANDIDATES = 8
QUIET_SECONDS = 2.0

_IS_ANNOUNCED = ContextVar("is announced", default=False)


def build(
    fn: Callable[..., Any],
    shapes: Sequence[Sequence[int | str]],
    dtypes: Any = "float32",
    *,
    attrs: Mapping[str, Any] | None = None,
    constants: Mapping[int, Any] | None = None,
    target: Any = "llvm",
    policy: Policy | None = None,
    config: Config | str | None = None,
    schedule: Callable[[Any], Any] | None = None,
) -> Kernel:
    """Return the kernel of `fn(*tensors, **attrs)` for inputs of these shapes and dtypes.

    A string in a shape is a run-time dimension. `constants` fixes inputs by position; they keep
    their place in `shapes` and are left out of the call. `config` replays an earlier kernel's.
    `schedule` is a function on an `s_tir.Schedule`, in place of the rules.
    """
    given = _config_json(config)
    request = Request.of(fn, shapes, dtypes, attrs, constants, target, policy)
    with announced(request.label):
        return _kernel(request, given, schedule)


def kernel_for(request: Request) -> Kernel:
    """Return the kernel of a request, by the plan that its policy chooses."""
    with announced(request.name):
        return _kernel(request, None, None)


@contextlib.contextmanager
def announced(label: str, why_again: str = "") -> Iterator[None]:
    """Say on a terminal what is being built, once that has taken a while. The outermost does."""
    stream = sys.stderr
    try:
        is_wanted = stream.isatty() and not _IS_ANNOUNCED.get()
    except (AttributeError, ValueError):  # it is missing or closed
        is_wanted = False
    if not is_wanted:
        yield
        return
    line = f"opkiln: building {label}{f' again, as {why_again}' if why_again else ''}"
    timer = threading.Timer(QUIET_SECONDS, print, [line], {"file": stream, "flush": True})
    timer.start()
    outer = _IS_ANNOUNCED.set(True)
    try:
        yield
    finally:
        _IS_ANNOUNCED.reset(outer)
        timer.cancel()
        timer.join()


def _kernel(request: Request, given: str | None, schedule: Callable[[Any], Any] | None) -> Kernel:
    # What only some builds need is imported when they do, so that a stored kernel comes quickly.
    if schedule is not None:
        from opkiln.tools.via_tvm.scheduled import scheduled_kernel

        return scheduled_kernel(request, schedule, given)
    if request.externs:
        from opkiln.tools.via_tvm.externs import kernel_with_externs

        return kernel_with_externs(request, given)
    strategy = request.strategy
    if given is not None or Strategy.PROFILE not in strategy or Strategy.REPRODUCIBLE in strategy:
        return request.kernel(given)
    if kernel := _recorded(request):
        return kernel
    if Strategy.HEURISTIC in strategy:
        return request.kernel(None)
    from opkiln.tools.tuning.tune import Budget, tune_request

    candidates = OPTIMIZED_CANDIDATES if Strategy.OPTIMIZED in strategy else float("inf")
    return tune_request(request, Budget(time.monotonic(), PROFILE_SECONDS, candidates))[0]


def _recorded(request: Request) -> Kernel | None:
    if (record := Records(cache_folder()).find(request.key)) is None:
        return None
    try:
        return request.kernel(record.config, is_measured=True)
    except ArgumentError as error:
        warn_once(cache_folder(), f"the record of {record.operator} is skipped ({error})")
        return None


def _config_json(config: Any) -> str | None:
    if config is None or isinstance(config, Config):
        return config.to_json() if config else None
    allowed = "it must be a kernel's config, or the string from its to_json()"
    if not isinstance(config, str):
        raise ArgumentTypeError(f"config is {config!r}; {allowed}")
    try:
        json.loads(config)
    except ValueError as error:
        raise ArgumentError(f"config is not JSON ({error}); {allowed}") from None
    return config
