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
from opkiln.tools.check.samples import concrete
from opkiln.tools.kernel import Config, Kernel
from opkiln.tools.operands import snapshot
from opkiln.tools.order import Order
from opkiln.tools.policy import Policy
from opkiln.tools.tuning.session import Budget, Outcome, search
from opkiln.tools.tuning.stations import Stations, ThisMachine
from opkiln.tools.tuning.stopwatch import Experiment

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
    """The fastest kernel that a search of `seconds` finds. Later builds take it from its record.

    Candidates keep to the limits of `policy`. They run on random arrays, or on `inputs`, those of
    a call, where values must be valid or run-time dimensions typical. `rpc` is "HOST:PORT/KEY":
    a tracker, and the servers on it to measure on and to build for.
    """
    budget = budget_of(seconds)
    order = Order.of(fn, shapes, dtypes, attrs, constants, target, policy)
    return tune_order(order, budget, inputs, rpc)[0]


def budget_of(seconds: Any) -> Budget:
    allowed = f"it must be a number above 0, and at most {LONGEST_SECONDS}"
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise ArgumentTypeError(f"seconds is {seconds!r}; {allowed}")
    if math.isnan(seconds) or not 0 < float(seconds) <= LONGEST_SECONDS:
        raise ArgumentError(f"seconds is {seconds!r}; {allowed}")
    return Budget(time.monotonic(), float(seconds))


def tune_order(
    order: Order, budget: Budget, inputs: Any = None, rpc: str | None = None
) -> tuple[Kernel, Outcome]:
    given = _given_inputs(order, inputs)
    shapes = [given[i].shape if i in given else s for i, s in enumerate(concrete(order.shapes))]
    connect: Callable[[Experiment], Stations] = ThisMachine
    if rpc is not None:
        from opkiln.tools.tuning.rpc.client import Servers

        servers = Servers(rpc, order.target)
        order, connect = replace(order, target=servers.target), servers.open
    request = order.request()
    heuristic, _ = request.compile(None)
    arrays = {**given, **order.constants}
    experiment = Experiment(order.target, heuristic, shapes, request.constants, arrays)
    outcome = search(request, experiment, order.label, budget, connect)
    kernel = None
    with contextlib.suppress(ArgumentError):  # an old record that there was no time to try
        kernel = order.kernel(request, outcome.config or heuristic.config, is_measured=True)
    kernel = kernel or order.kernel(request, None)
    kernel.trials = [(Config(trial.config), trial.seconds) for trial in outcome.trials]
    return kernel, outcome


def _given_inputs(order: Order, inputs: Any) -> dict[int, np.ndarray]:
    if inputs is None:
        return {}
    passed = [i for i in range(len(order.shapes)) if i not in order.constants]
    if not isinstance(inputs, list | tuple) or len(inputs) != len(passed):
        raise ArgumentTypeError(
            f"inputs must be a list of the {len(passed)} arrays of a call, constants left out"
        )
    return {
        i: snapshot(array, f"inputs[{rank}]", order.shapes[i], order.graph.inputs[i].dtype)
        for rank, (i, array) in enumerate(zip(passed, inputs, strict=True))
    }
