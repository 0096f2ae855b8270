"""From a function to a kernel: trace, read, schedule, compile, load."""

import functools
import json
import numbers
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from opkiln.dsl.dtypes import numpy_dtype
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from opkiln.dsl.reader import read_graph
from opkiln.dsl.trace import Declaration, check_shapes, trace
from opkiln.schedules.limits import Limits
from opkiln.schedules.program import Program
from opkiln.targets import memory
from opkiln.targets.image import Image
from opkiln.targets.registry import resolve
from opkiln.targets.target import Compiled, Target
from opkiln.tools.arrays import library_of
from opkiln.tools.kernel import Config, Kernel, kernel_of
from opkiln.tools.policy import Policy, Strategy
from opkiln.tools.shapes import match

if TYPE_CHECKING:
    from opkiln.dsl.graph import Graph

IMAGES_REMEMBERED = 128

# Builds take turns: they are mostly Python, and threads that want one kernel then share its build.
# A fork waits for its turn too, or the child would inherit a lock that nobody releases.
BUILDING = threading.RLock()
os.register_at_fork(
    before=BUILDING.acquire, after_in_parent=BUILDING.release, after_in_child=BUILDING.release
)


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
) -> Kernel:
    """The kernel of `fn(*tensors, **attrs)` for inputs of these shapes and dtypes.

    A string in a shape is a run-time dimension. `constants` fixes inputs by position; they keep
    their place in `shapes` and are left out of the call. `config` replays an earlier kernel's.
    """
    resolved, limits, config_json = resolve(target), _limits(policy), _config_json(config)
    declaration = trace(fn, shapes, dtypes, attrs)
    fixed = _snapshot(constants, declaration, check_shapes(shapes))
    with BUILDING:
        graph = read_graph(declaration)
        names = (*(tensor.op.name for tensor in declaration.inputs), *declaration.dimensions)
        program, image = _compile(
            _Request(
                graph.fingerprint(), names, frozenset(fixed), resolved, limits, config_json, graph
            )
        )
        compiled = Compiled(image, fixed, declaration.single, lambda: program)
        return kernel_of(resolved, compiled)


@dataclass(frozen=True)
class _Request:
    """All that decides an image."""

    fingerprint: str
    names: tuple[str, ...]  # of the inputs and dimensions, which the image's messages quote
    constants: frozenset[int]
    target: Target
    limits: Limits
    config: str | None
    graph: "Graph" = field(compare=False)


@functools.lru_cache(IMAGES_REMEMBERED)
def _compile(request: _Request) -> tuple[Program, Image]:
    target = request.target
    program = target.schedule(request.graph, request.constants, request.limits, request.config)
    return program, target.compile(program)


def _limits(policy: Any) -> Limits:
    policy = Policy() if policy is None else policy
    if not isinstance(policy, Policy):
        raise ArgumentTypeError(f"policy is {policy!r}; it must be an opkiln.Policy or None")
    if Strategy.PROFILE in policy.strategy and Strategy.HEURISTIC not in policy.strategy:
        raise UnsupportedError(
            f"the strategy is {policy.strategy}, but this version measures no plans; "
            "add Strategy.HEURISTIC"
        )
    limit = policy.workspace_limit
    return Limits(limit and int(limit), policy.winograd, Strategy.REPRODUCIBLE in policy.strategy)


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


def _snapshot(
    constants: Any, declaration: Declaration, shapes: Sequence[Sequence[int | str]]
) -> dict[int, np.ndarray]:
    """Dense copies of the constants, so that a later change to an array changes no kernel."""
    if not isinstance(constants, Mapping | None):
        raise ArgumentTypeError(
            f"constants is a {type(constants).__name__}; it must be a dict from positions to arrays"
        )
    copies = {}
    for position, value in (constants or {}).items():
        if not isinstance(position, numbers.Integral) or not 0 <= int(position) < len(shapes):
            raise ArgumentError(
                f"constants has the key {position!r}; allowed are 0 to {len(shapes) - 1}"
            )
        index = int(position)
        name, shape = f"constants[{index}]", shapes[index]
        if any(isinstance(extent, str) for extent in shape):
            raise ArgumentError(f"{name} has the shape {shape}; a constant's extents are numbers")
        dtype = str(declaration.inputs[index].dtype)
        library = library_of([value])
        dense = library.dense(value, name, dtype, "cpu")
        match([(name, shape)], [dense.shape])
        copies[index] = memory.copy(library.address(dense), tuple(dense.shape), numpy_dtype(dtype))
    return copies
