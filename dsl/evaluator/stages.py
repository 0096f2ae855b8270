"""Evaluate stages in order, freeing each tensor after its last use."""

from collections.abc import Sequence, Set
from typing import Any

import numpy as np
from tvm import te, tirx

from opkiln.dsl import marks
from opkiln.dsl.errors import ArgumentError, OutOfRangeError
from opkiln.dsl.evaluator import values
from opkiln.dsl.evaluator.computes import Compute
from opkiln.dsl.evaluator.scans import Scan, Stage, Steps
from opkiln.dsl.evaluator.tape import Context, Key, key_of
from opkiln.dsl.evaluator.values import Estimate, Mode, Value


def evaluate(
    inputs: Sequence[te.Tensor], outputs: Sequence[te.Tensor], arrays: Sequence[Any]
) -> list[np.ndarray]:
    """Return the values of `outputs` when `inputs` hold `arrays`. Floating results are float64."""
    return Evaluator(inputs, outputs).values(arrays)


class Evaluator:
    """`outputs` as a function of `inputs`, which may be any tensors that they are made from."""

    def __init__(self, inputs: Sequence[te.Tensor], outputs: Sequence[te.Tensor]) -> None:
        self._inputs, self._outputs = list(inputs), [key_of(output) for output in outputs]
        self._dtypes = [str(output.dtype) for output in outputs]
        self._stages = _Stages({key_of(tensor) for tensor in inputs}).in_order(outputs)

    @property
    def tensors(self) -> list[te.Tensor]:
        """Return every tensor that is computed, producers first."""
        return [stage.op.output(i) for stage in self._stages for i in range(len(stage.dtypes))]

    def marked(self, mark: str) -> list[te.Tensor]:
        """Return the computed tensors that have `mark`, with those in the step of a scan."""
        return [
            t
            for t in (*self.tensors, *self._inner().values())
            if marks.mark_of(t, mark) is not None
        ]

    def values_of(self, tensors: Sequence[te.Tensor], arrays: Sequence[Any]) -> list[np.ndarray]:
        """Return computed tensors, unrounded. One in a step has zeros for the rows of `init`."""
        scans = {key_of(inner): scan for (scan, _), inner in self._inner().items()}
        parts = [
            (scan.init[0], marks.steps_of(scan, t))
            if (scan := scans.get(key_of(t))) is not None
            else (t,)
            for t in tensors
        ]
        found = iter(
            Evaluator(self._inputs, [t for p in parts for t in p]).values(arrays, rounding=False)
        )
        results = []
        for part in parts:
            *first, rows = (next(found) for _ in part)
            results.append(np.insert(rows, [0] * len(first[0]), 0, axis=0) if first else rows)
        return results

    def _inner(self) -> dict[tuple[Any, Key], te.Tensor]:
        """Return, by scan and key, each tensor that is computed only in a step."""
        whole = {stage.op for stage in self._stages}
        scans = [stage for stage in self._stages if isinstance(stage, Scan)]
        return {(s.op, key_of(t)): t for s in scans for t in s.inner if t.op not in whole}

    @property
    def keeps_whole_numbers(self) -> bool:
        """Return whether small whole inputs give whole results, with no rounding on the way."""
        return all(stage.keeps_whole_numbers for stage in self._stages)

    def values(self, arrays: Sequence[Any], *, rounding: bool = True) -> list[np.ndarray]:
        """Return the outputs. Without `rounding`, casts between floating types change nothing."""
        return [value.data for value in self._run(arrays, Mode(declared=rounding))]

    def stepwise(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        """Return the outputs with each step rounded to its dtype, or to float32 for a half type."""
        results = self._run(arrays, Mode(stepwise=True))
        with np.errstate(all="ignore"):
            return list(map(values.converted, (value.data for value in results), self._dtypes))

    def estimates(
        self,
        arrays: Sequence[Any],
        *,
        rounding: bool = True,
        spread: float = 0.0,
        rounds_factors: bool = False,
    ) -> list[Estimate]:
        """Return the outputs, with the error that arithmetic in their declared dtypes may have.

        Without `rounding`, the error is that of this evaluation itself, away from any jump.
        For the other two, see `Mode`.
        """
        mode = Mode(bounded=True, declared=rounding, spread=spread, rounds_factors=rounds_factors)
        found = [
            Estimate(value.data, np.broadcast_to(value.slack, value.data.shape))
            for value in self._run(arrays, mode)
        ]
        if not rounding or not any(map(values.may_not_be_finite, found, self._dtypes)):
            return found
        try:
            return list(map(values.with_stepwise, found, self.stepwise(arrays)))
        except OutOfRangeError:  # rounding moved an index, and the error says so already
            return found

    def _run(self, arrays: Sequence[Any], mode: Mode) -> list[Value]:
        tensors: dict[Key, Value] = {}
        dimensions: dict[Any, int] = {}
        for tensor, array in zip(self._inputs, arrays, strict=True):
            data = np.asarray(array, values.held_as(str(tensor.dtype)), order="C")
            _bind(tensor, data.shape, dimensions)
            tensors[key_of(tensor)] = Value(data)
        context = Context(tensors, dimensions, mode)
        last_use = {key: stage for stage in self._stages for key in stage.reads}
        with np.errstate(all="ignore"):
            for stage in self._stages:
                for position, value in enumerate(stage.compute(context)):
                    tensors.setdefault((stage.op, position), value)
                for key in stage.reads:
                    if last_use[key] is stage and key not in self._outputs:
                        del tensors[key]
        return [tensors[key] for key in self._outputs]


class _Stages:
    """Makes the stage of each operation once. The tensors that are `given` have none."""

    def __init__(self, given: set[Key]) -> None:
        self._given = given
        self._made: dict[Any, Stage] = {}

    def in_order(self, outputs: Sequence[te.Tensor], held: Set[Key] = frozenset()) -> list[Stage]:
        """Return the stages that `outputs` need, producers first, given `held` too."""
        given, seen, ordered = self._given | held, set(), dict[Any, Stage]()
        pending = [output.op for output in outputs if key_of(output) not in given]
        while pending:
            op = pending[-1]
            if op in seen:
                ordered.setdefault(pending.pop(), self._made[op])
            else:
                seen.add(op)
                pending += [key[0] for key in self._stage(op).reads if key not in given]
        return list(ordered.values())

    def _stage(self, op: Any) -> Stage:
        if op not in self._made:
            if isinstance(op, te.ScanOp):
                self._made[op] = Scan(op, self.in_order)
            elif marks.mark_of(op.output(0), marks.STEPS_OF):
                self._made[op] = Steps(op, self.in_order)
            else:
                self._made[op] = Compute(op)
        return self._made[op]


def _bind(tensor: te.Tensor, shape: tuple[int, ...], dimensions: dict[Any, int]) -> None:
    expected = tuple(
        dimensions.setdefault(extent, size)
        if isinstance(extent, tirx.Var)
        else getattr(extent, "value", size)
        for extent, size in zip(tensor.shape, shape, strict=False)
    )
    if len(shape) != tensor.ndim or shape != expected:
        raise ArgumentError(
            f"{tensor.op.name} has shape {shape}; it is declared as {tuple(tensor.shape)}"
        )
