"""Compare a gradient with finite differences, all in float64 on the evaluator.

A probe moves a set of elements at once, so one probe clears a whole input. A set that fails, or
that lies across a kink, is halved until the elements to blame are found.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opkiln.dsl.errors import OutOfRangeError
from opkiln.dsl.evaluator import Estimate, Evaluator
from opkiln.dsl.process import cached_property

_STEP = 1e-6  # relative to an element's size
_AGREEMENT = 1e-6  # relative to the sum's size
_NOISE = 1e-13  # of float64 outputs, relative
_PROBES = 96


class _Verdict(enum.Enum):
    AGREES = enum.auto()
    KINK = enum.auto()
    DIFFERS = enum.auto()


@dataclass(frozen=True)
class Differences:
    cleared: int  # how many elements were found right
    mismatch: str = ""


@dataclass(frozen=True)
class Loss:
    """The sum of each output times its head, as a function of the inputs."""

    forward: Evaluator
    arrays: Sequence[np.ndarray]
    heads: Sequence[np.ndarray]

    @cached_property
    def outputs(self) -> list[Estimate]:
        return self.forward.estimates(self.arrays, rounding=False)

    @cached_property
    def noise(self) -> float:
        """The rounding error of the loss. Where terms cancel, it follows their size."""
        total = 0.0
        for (y, error, _), head in zip(self.outputs, self.heads, strict=True):
            total += float(np.linalg.norm(_bounded(head * (_NOISE * np.abs(y) + error))))
        return total


def compare_with_differences(
    loss: Loss, position: int, gradient: Estimate, rng: np.random.Generator
) -> Differences:
    """Compare `gradient` with the finite differences of `loss` in its input at `position`."""
    prober = _Prober(loss, position, gradient, rng)
    pending, cleared, suspect = [prober.elements], 0, ""
    for _ in range(_PROBES):
        if not pending or not pending[-1].size:
            break
        elements = pending.pop()
        verdict, measured = prober.probe(elements)
        if verdict is _Verdict.AGREES:
            cleared += elements.size
        elif elements.size > 1:
            if verdict is _Verdict.DIFFERS:
                suspect = "it differs from finite differences along a random direction"
            pending += np.array_split(elements, 2)[::-1]
        elif verdict is _Verdict.DIFFERS:
            index = np.unravel_index(elements[0], gradient.values.shape)
            return Differences(
                cleared,
                f"at {[int(i) for i in index]} it is {gradient.values[index]:.9g}, "
                f"where finite differences give {measured / prober.steps[elements[0]]:.9g}",
            )
    # Kinks can cancel within a set, so a suspect set stands only if its elements were not tried.
    return Differences(cleared, suspect if pending else "")


class _Prober:
    def __init__(
        self, loss: Loss, position: int, gradient: Estimate, rng: np.random.Generator
    ) -> None:
        self._loss, self._position, self._gradient = loss, position, gradient.values.ravel()
        self._gradient_error = _bounded(gradient.error).ravel()
        self._x = np.asarray(loss.arrays[position], np.float64)
        self._base = [output.values for output in loss.outputs]
        flat = self._x.ravel()
        usable = np.isfinite(flat)
        size = np.where(usable, np.abs(flat), 0.0)
        typical = float(np.median(size[size > 0])) if size.any() else 1.0
        spread = rng.uniform(0.5, 1.5, flat.size) * rng.choice([-1, 1], flat.size)
        self.steps = _STEP * (size + typical / 10) * spread
        if not all(np.isfinite(y).all() for y in self._base):
            # A NaN among the outputs rightly spreads to the gradient.
            usable &= np.isfinite(self._gradient)
        self.elements = np.flatnonzero(usable)

    def probe(self, elements: np.ndarray) -> tuple[_Verdict, float]:
        """Move `elements`, and return the verdict and the change in the loss."""
        with np.errstate(all="ignore"):
            up, down = (self._change(elements, s) for s in (1, -1))
            parts = self._gradient[elements] * self.steps[elements]
            measured, bend = (up - down) / 2, abs(up + down)
            gap = abs(measured - parts.sum())
            if not np.isfinite(measured):
                return _Verdict.KINK, measured
            if not np.isfinite(gap):
                return (_Verdict.KINK if bend > abs(measured) / 100 else _Verdict.DIFFERS), measured
            doubt = self._gradient_error[elements] @ np.abs(self.steps[elements])
            if gap <= _AGREEMENT * np.linalg.norm(parts) + 2 * (self._loss.noise + doubt):
                return _Verdict.AGREES, measured
            if gap <= bend:
                return _Verdict.KINK, measured
            # A smooth slope is the same over a shorter step; a jump or a steep curve is not.
            shorter = (self._change(elements, 0.25) - self._change(elements, -0.25)) * 2
            is_smooth = abs(shorter - measured) <= gap / 4
            return (_Verdict.DIFFERS if is_smooth else _Verdict.KINK), measured

    def _change(self, elements: np.ndarray, scale: float) -> float:
        """Return how the loss changes with a move."""
        moved = self._x.flatten()
        moved[elements] += scale * self.steps[elements]
        arrays = list(self._loss.arrays)
        arrays[self._position] = moved.reshape(self._x.shape)
        try:
            outputs = self._loss.forward.values(arrays, rounding=False)
        except OutOfRangeError:
            return float("nan")
        change = 0.0
        for y, base, head in zip(outputs, self._base, self._loss.heads, strict=True):
            change += float(np.sum(head * (y - base), where=np.isfinite(base)))
        return change


def _bounded(error: np.ndarray) -> np.ndarray:
    """Return `error` with 0 where it has no bound, as that would excuse any gradient."""
    return np.where(np.isfinite(error), error, 0.0)
