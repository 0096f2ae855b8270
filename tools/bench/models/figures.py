"""The figures of one model. They are measured in a process of its own, with an empty cache."""

import copy
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from opkiln.dsl.errors import ExecutionError
from opkiln.targets.cpu.cores import thread_count
from opkiln.tools.bench.models import zoo
from opkiln.tools.bench.models.encoders import encoder
from opkiln.tools.measure.timing import call_times, wait_until_idle
from opkiln.tools.models import from_onnx
from opkiln.tools.models.pytorch.backend import backend
from opkiln.tools.policy import Policy

_TURN_SECONDS = 0.4
_TOLERANCE = 1e-3  # of the largest output
_BEYOND_EAGER = 3  # times its error in float32, for gradients that are checked in float64
_LOADING = """import sys, time
start = time.perf_counter()
import opkiln
opkiln.load(sys.argv[1])
print(time.perf_counter() - start)"""

Figures = dict[str, float]


def inference(name: str, folder: Path, rounds: int, compiles: bool) -> Figures:
    torch.set_num_threads(thread_count())
    torch.set_grad_enabled(False)
    model, path = zoo.make(name), folder / f"{name}.onnx"
    model.write_onnx(path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count(), 4
    for position, axes in model.dynamic.items():
        for axis, size in zip(axes, model.inputs[position].shape, strict=True):
            if axis:
                options.add_free_dimension_override_by_name(axis, size)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feeds = {x.name: t.numpy() for x, t in zip(session.get_inputs(), model.inputs, strict=True)}
    shapes = {key: array.shape for key, array in feeds.items()}

    fixed, build = _timed(from_onnx, path, shapes)
    general, general_build = _timed(from_onnx, path)
    fixed.export(library := folder / "libmodel.so")
    load = float(subprocess.check_output([sys.executable, "-c", _LOADING, library]))
    kernels = {"opkiln": fixed, "run-time": general}
    if "winograd" in fixed.explain().partition("\ngroup 0")[0]:
        kernels["winograd"] = from_onnx(path, shapes, policy=Policy(winograd=True))
    sides: dict[str, Any] = {k: functools.partial(f, *feeds.values()) for k, f in kernels.items()}
    sides["onnxruntime"] = functools.partial(session.run, None, feeds)
    sides["eager"] = functools.partial(model.module, *model.inputs)
    if compiles:
        sides["compiled"] = functools.partial(torch.compile(model.module), *model.inputs)
    size = library.stat().st_size / sum(f.stat().st_size for f in folder.glob(f"{name}.onnx*"))
    others = {"build": build, "run-time build": general_build, "load": load, "size": size}
    return _raced(sides, rounds, _arrays(sides["eager"]()), _TOLERANCE) | others


def training(name: str, rounds: int) -> Figures:
    """Time the gradients of every parameter for a batch of 8, with no dropout."""
    torch.set_num_threads(thread_count())
    model = zoo.make(name)
    inputs = [torch.cat([x.roll(k, -1) for k in range(8)]) for x in model.inputs]
    head, parameters = torch.randn_like(model.module(*inputs)[0]), list(model.module.parameters())

    def step(forward: Any) -> Any:
        return torch.autograd.grad(forward(*inputs)[0], parameters, head)

    # Rounding puts some ReLUs on their other side, so eager PyTorch too is off by up to 1%.
    wide = copy.deepcopy(model.module).double()
    result = wide(*(x.double() if x.is_floating_point() else x for x in inputs))[0]
    exact = _arrays(torch.autograd.grad(result, list(wide.parameters()), head.double()))
    del result
    tolerance = max(_TOLERANCE, _BEYOND_EAGER * _error(step(model.module), exact))

    forms = {"opkiln": torch.compile(model.module, backend=backend, dynamic=False)}
    forms |= {"eager": model.module, "compiled": torch.compile(model.module, dynamic=False)}
    build = _timed(step, forms["opkiln"])[1]
    sides = {side: functools.partial(step, forward) for side, forward in forms.items()}
    return _raced(sides, rounds, exact, tolerance) | {"build": build}


def depth(layers: int) -> Figures:
    return {"build": _timed(from_onnx, encoder(layers))[1]}


def _timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def _raced(
    sides: Mapping[str, Callable[[], Any]],
    rounds: int,
    expected: Sequence[np.ndarray],
    tolerance: float,
) -> Figures:
    """Check each side's results, and return each one's median time over the rounds."""
    for side, call in sides.items():
        if not (error := _error(call(), expected)) <= tolerance:
            raise ExecutionError(f"{side} differs from eager PyTorch by {error:.2g} of the largest")
    times: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(rounds):
        for side, call in sides.items():
            wait_until_idle()
            call()
            times[side].append(statistics.median(call_times(call, _TURN_SECONDS)))
    return {side: statistics.median(own) for side, own in times.items()}


def _arrays(result: Any) -> Sequence[np.ndarray]:
    return list(map(np.asarray, result if isinstance(result, tuple | list) else [result]))


def _error(result: Any, expected: Sequence[np.ndarray]) -> float:
    pairs = zip(_arrays(result), expected, strict=True)
    worst = np.max([np.abs(y - wanted).max() for y, wanted in pairs])
    return worst / max(np.abs(y).max() for y in expected)
