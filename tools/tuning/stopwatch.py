"""Check candidates against the heuristic's kernel, and time them in turns with it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from opkiln.dsl.errors import ExecutionError, UnsupportedError
from opkiln.schedules.interface.program import Program
from opkiln.targets.interface.image import Image
from opkiln.targets.interface.target import Compiled, Target
from opkiln.tools.measure.comparison import disagreement
from opkiln.tools.measure.gpu_timing import take_turns_on_gpu
from opkiln.tools.measure.guard_zones import launch
from opkiln.tools.measure.samples import sample_inputs
from opkiln.tools.measure.timing import take_turns
from opkiln.tools.measure.worker import Worker
from opkiln.tools.runtime.kernel import Kernel, kernel_of


@dataclass(frozen=True)
class Experiment:
    """The kernel and the data that a runner needs in order to measure candidates."""

    target: Target
    heuristic: Image
    shapes: Sequence[tuple[int, ...]]  # of every input, with a size for each run-time dimension
    constants: frozenset[int]
    arrays: Mapping[int, np.ndarray]  # by position: the constants, and any inputs that were given

    def kernel(self, image: Image) -> Kernel:
        constants = {position: self.arrays[position] for position in self.constants}
        return kernel_of(self.target, Compiled(image, constants, False, _no_program))


class Race(NamedTuple):
    """Candidates to time. The outcome is each round's time: the heuristic's, then each image's."""

    images: Sequence[Image]
    seconds: float  # to spend on timing


def stopwatch_worker(experiment: Experiment) -> Worker:
    """Return a worker whose jobs are races."""
    is_on_host = experiment.kernel(experiment.heuristic)._device == "cpu"
    return Worker(functools.partial(Stopwatch, experiment), fresh=not is_on_host)


class Stopwatch:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._heuristic = experiment.kernel(experiment.heuristic)
        buffers = experiment.heuristic.interface.buffers[: len(experiment.shapes)]
        evaluator: Any = SimpleNamespace(values=lambda made: self._heuristic(*self._passed(made)))
        dtypes, rng = [buffer.dtype for buffer in buffers], np.random.default_rng(0)
        self._inputs = self._passed(sample_inputs(evaluator, experiment.shapes, dtypes, rng))
        self._expected = self._heuristic(*self._inputs)

    def __call__(self, race: Race) -> list[list[float]]:
        kernels = [self._heuristic, *(self._checked(image) for image in race.images)]
        if self._heuristic._device == "cuda":
            return take_turns_on_gpu(kernels, self._inputs, race.seconds)
        calls = [functools.partial(kernel, *self._inputs) for kernel in kernels]
        return take_turns(calls, race.seconds)

    def _passed(self, samples: Sequence[np.ndarray]) -> list[np.ndarray]:
        given, constants = self._experiment.arrays, self._experiment.constants
        return [given.get(i, sample) for i, sample in enumerate(samples) if i not in constants]

    def _checked(self, image: Image) -> Kernel:
        kernel = self._experiment.kernel(image)
        launched = launch(kernel, self._inputs, [(y.shape, y.dtype) for y in self._expected])
        faults = [*launched.faults, *launched.unwritten]
        if fault := "; ".join(faults) or disagreement(launched.outputs, self._expected):
            raise ExecutionError(f"its result is wrong: {fault}")
        return kernel


def _no_program() -> Program:
    raise UnsupportedError("a candidate is only run")
