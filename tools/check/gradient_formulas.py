"""Judge a derived gradient's formula, telling an overridden gradient from a wrong one."""

from collections.abc import Sequence

import numpy as np

from opkiln.dsl import marks
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import OutOfRangeError
from opkiln.dsl.evaluator import Evaluator
from opkiln.dsl.te.trace import Declaration
from opkiln.tools.check.differences import Differences, Loss, compare_with_differences
from opkiln.tools.check.report import Finding
from opkiln.tools.measure.comparison import typical_size

_JITTER = 1e-3


def check_formulas(
    forward: Declaration,
    backward: Evaluator,
    wrt: Sequence[int],
    arrays: Sequence[np.ndarray],
    heads: Sequence[np.ndarray],
    rng: np.random.Generator,
) -> list[Finding]:
    """Return a finding on the gradient that `backward` gives for each input of `wrt`."""
    outputs = [output for output in forward.outputs if str(output.dtype) in FLOATS]
    evaluator = Evaluator(forward.inputs, outputs)
    point = _off_ties(evaluator, arrays, wrt, rng)
    # An output that is not finite has no slope to measure.
    heads = [
        np.where(np.isfinite(y), head.astype(np.float64), 0.0)
        for y, head in zip(evaluator.values(point, rounding=False), heads, strict=True)
    ]
    gradients = backward.estimates([*point, *heads], rounding=False)
    loss = Loss(evaluator, point, heads)

    stopped = evaluator.marked(marks.STOP_GRADIENT)
    findings = []
    for position, gradient in zip(wrt, gradients, strict=True):
        label = f"d/d{forward.inputs[position].op.name} formula"
        found = compare_with_differences(loss, position, gradient, rng)
        if not found.mismatch:
            findings.append(_agreement(label, found, gradient.values.size))
        elif np.isnan(gradient.values).any() and (name := _infinite_stage(evaluator, point)):
            detail = f"stage {name} holds an infinity, so the chain rule meets 0 * inf"
            findings.append(Finding(label, "unchecked", detail))
        elif evaluator.marked(marks.CUSTOM_GRADIENT):
            findings.append(Finding(label, "overridden", f"by defvjp: {found.mismatch}"))
        elif stopped:
            held = evaluator.values_of(stopped, point)
            frozen = Loss(Evaluator([*forward.inputs, *stopped], outputs), [*point, *held], heads)
            if mismatch := compare_with_differences(frozen, position, gradient, rng).mismatch:
                findings.append(Finding(label, "WRONG", mismatch))
            else:
                detail = "by stop_gradient; the rest agrees with finite differences"
                findings.append(Finding(label, "overridden", detail))
        else:
            findings.append(Finding(label, "WRONG", found.mismatch))
    return findings


def _infinite_stage(evaluator: Evaluator, point: Sequence[np.ndarray]) -> str:
    stages = evaluator.values_of(evaluator.tensors, point)
    pairs = zip(evaluator.tensors, stages, strict=True)
    return next((tensor.op.name for tensor, values in pairs if np.isinf(values).any()), "")


def _off_ties(
    evaluator: Evaluator, arrays: Sequence[np.ndarray], wrt: Sequence[int], rng: np.random.Generator
) -> list[np.ndarray]:
    """Return a point near `arrays`, off the ties and whole numbers that rounded data holds."""
    moved = list(arrays)
    for position in wrt:
        x = arrays[position].astype(np.float64)
        # Towards zero, and from zero upwards, so as to stay within [-1, 1] or [0, 1].
        direction = np.where(
            x == 0, min(typical_size(x), 1) or 1, -np.nan_to_num(x, posinf=0, neginf=0)
        )
        moved[position] = np.asarray(x + _JITTER * rng.uniform(0.1, 1, x.shape) * direction)
    try:
        evaluator.values(moved)
    except OutOfRangeError:  # the inputs are valid only as they stand
        return list(arrays)
    return moved


def _agreement(label: str, found: Differences, size: int) -> Finding:
    if found.cleared == size:
        return Finding(label, "ok", "agrees with finite differences")
    if found.cleared == 0:
        return Finding(label, "unchecked", "every element lies on a kink or is not finite")
    detail = f"agrees with finite differences on the {found.cleared:,} of {size:,} clear of kinks"
    return Finding(label, "ok", detail)
