"""`opkiln.tune`."""

import contextlib
import math
import numbers
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opkiln.dsl.errors import ArgumentError, ArgumentTypeError
from opkiln.tools.compile.request import Request
from opkiln.tools.compile.snapshots import snapshot
from opkiln.tools.measure.samples import concrete
from opkiln.tools.policy import Policy
from opkiln.tools.runtime.kernel import Config, Kernel
from opkiln.tools.tuning.runners import Runners
from opkiln.tools.tuning.session import Budget, Outcome, search
from opkiln.tools.tuning.stopwatch import Experiment, stopwatch_worker

LONGEST_SECONDS = 86_400


def tune(
    fn: Callable[..., Any],
    shapes: Sequence[Sequence[int | str]],
    dtypes: Any = "float32",
    *,
    attrs: Mapping[str, Any] | None = None,
    constants: Mapping[int, Any] | None = None,
    target: Any = "llvm",
    seconds: float = 30,
    policy: Policy | None = None,
    inputs: Sequence[Any] | None = None,
    rpc: str | None = None,
) -> Kernel:
    """Return the fastest kernel found in `seconds`. Later builds take it from its record.

    Candidates keep to the limits of `policy`. They run on random arrays, or on `inputs`, those of
    a call, where values must be valid or run-time dimensions typical. `rpc` is "HOST:PORT/KEY":
    a tracker, and the servers on it to measure on and to build for.
    """
    budget = budget_of(seconds)
    request = Request.of(fn, shapes, dtypes, attrs, constants, target, policy)
    return tune_request(request, budget, inputs, rpc)[0]


def tune_on_arrays(
    fn: Callable[..., Any],
    shapes: Sequence[Sequence[int | str]],
    arrays: Sequence[np.ndarray],
    attrs: Mapping[str, Any],
    fixed: Sequence[int],
    seconds: float,
    target: Any = "llvm",
    rpc: str | None = None,
) -> tuple[Kernel, Outcome]:
    """Tune `fn` on `arrays`, of which those at the positions `fixed` are constants."""
    budget, constants = budget_of(seconds), {position: arrays[position] for position in fixed}
    request = Request.of(fn, shapes, [a.dtype for a in arrays], attrs, constants, target, None)
    return tune_request(request, budget, [a for i, a in enumerate(arrays) if i not in fixed], rpc)


def budget_of(seconds: Any) -> Budget:
    allowed = f"it must be a number above 0, and at most {LONGEST_SECONDS}"
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise ArgumentTypeError(f"seconds is {seconds!r}; {allowed}")
    if math.isnan(seconds) or not 0 < float(seconds) <= LONGEST_SECONDS:
        raise ArgumentError(f"seconds is {seconds!r}; {allowed}")
    return Budget(time.monotonic(), float(seconds))


def tune_request(
    request: Request, budget: Budget, inputs: Any = None, rpc: str | None = None
) -> tuple[Kernel, Outcome]:
    request.refuse_externs("be tuned")
    given = _given_inputs(request, inputs)
    shapes = [given[i].shape if i in given else s for i, s in enumerate(concrete(request.shapes))]
    servers = None
    if rpc is not None:
        from opkiln.tools.tuning.rpc.client import Servers

        servers = Servers(rpc, request.target)
        request = replace(request, target=servers.target)
    heuristic = request.compile(None).image
    arrays = {**given, **request.constants}
    experiment = Experiment(request.target, heuristic, shapes, frozenset(request.constants), arrays)
    runners = servers.open(experiment) if servers else Runners([stopwatch_worker(experiment)])
    outcome = search(request, experiment, budget, runners)
    kernel = None
    with contextlib.suppress(ArgumentError):  # an old record that there was no time to try
        kernel = request.kernel(outcome.config or heuristic.config, is_measured=True)
    kernel = kernel or request.kernel(None)
    kernel.trials = [(Config(trial.config), trial.seconds) for trial in outcome.trials]
    return kernel, outcome


def _given_inputs(request: Request, inputs: Any) -> dict[int, np.ndarray]:
    if inputs is None:
        return {}
    passed = [i for i in range(len(request.shapes)) if i not in request.constants]
    if not isinstance(inputs, list | tuple) or len(inputs) != len(passed):
        raise ArgumentTypeError(
            f"inputs must be a list of the {len(passed)} arrays of a call, constants left out"
        )
    return {
        i: snapshot(array, f"inputs[{rank}]", request.shapes[i], request.graph.inputs[i].dtype)
        for rank, (i, array) in enumerate(zip(passed, inputs, strict=True))
    }
