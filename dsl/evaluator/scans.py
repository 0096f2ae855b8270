"""`te.scan`, evaluated a step at a time."""

import functools
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from tvm import te

from opkiln.dsl import marks
from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.evaluator import values
from opkiln.dsl.evaluator.computes import Compute
from opkiln.dsl.evaluator.tape import Context, Key, Tape, key_of
from opkiln.dsl.evaluator.values import Value

Stage: TypeAlias = "Compute | Scan | Steps"
# From some tensors, and others that are held, to the stages that compute the first.
InOrder: TypeAlias = Callable[[Sequence[te.Tensor], Set[Key]], list[Stage]]
# From a state's new rows to what is kept of them.
_Keep: TypeAlias = Callable[[Value], Value]

# A bound that is carried through steps adds up errors that cancel, and can grow exponentially
# where the true error does not. Beyond this many times the errors of all steps, it is measured.
_MOST_GROWTH = 16
_MARGIN = 4  # times what is measured


class _Step:
    """The stages that give some tensors of a scan's step, and what those read from outside."""

    def __init__(self, scan: Any, results: Sequence[te.Tensor], in_order: InOrder) -> None:
        self.states = [key_of(state) for state in scan.state_placeholder]
        self.results = [key_of(result) for result in results]
        self._extents = Tape([], [scan.init[0].shape[0], scan.update[0].shape[0]])
        behind, inner = in_order(results, set(self.states)), {op for op, _ in self.states}
        for stage in behind:
            if any(op in inner for op, _ in stage.reads):
                inner.add(stage.op)
        # Any stage that is read row by row is needed only from the first step on.
        is_timely = {op: True for op, _ in self.results}
        has_start = getattr(scan.init[0].shape[0], "value", None) != 0
        self.stages: list[Compute] = []
        for stage in reversed(behind):
            if isinstance(stage, Compute) and not stage.is_constant:
                if stage.op in inner or (has_start and is_timely.get(stage.op)):
                    self.stages.insert(0, stage)
                    for key in stage.reads:
                        is_timely[key[0]] = key not in stage.across and is_timely.get(key[0], True)
            elif stage.op in inner:
                raise UnsupportedError(f"the step of {scan.name} holds another scan")
        own = {stage.op for stage in self.stages} | {op for op, _ in self.states}
        keys = [*self.results, *(key for stage in self.stages for key in stage.reads)]
        self.reads: dict[Key, None] = dict.fromkeys(key for key in keys if key[0] not in own)

    def steps(self, context: Context) -> range:
        return range(*(max(int(extent.data), 0) for extent in self._extents.run(context, [])))

    def tensors(self, context: Context) -> dict[Key, Value]:
        """Return what the step reads, and room for what it writes."""
        tensors = {key: context.tensors[key] for key in self.reads}
        for stage in self.stages:
            for i, dtype in enumerate(stage.dtypes):
                tensors[stage.op, i] = _zeros(stage.shape(context), dtype, context)
        return tensors

    def run(self, context: Context, rows: range) -> list[Value]:
        """Compute `rows` of each stage in place, and return those of the results."""
        for stage in self.stages:
            own = range(rows.start, min(rows.stop, *stage.shape(context)[:1]))
            for i, value in enumerate(stage.compute(context, own)):
                _put(context.tensors[stage.op, i], own, value)
        return [_rows(context.tensors[key], rows) for key in self.results]


class Scan:
    def __init__(self, op: Any, in_order: InOrder) -> None:
        self.op, self.dtypes = op, [str(state.dtype) for state in op.state_placeholder]
        self._step, self._inits = _Step(op, list(op.update), in_order), list(map(key_of, op.init))
        self.reads: dict[Key, None] = dict.fromkeys(self._inits) | self._step.reads
        self.keeps_whole_numbers = False  # they may soon outgrow any dtype

    @property
    def inner(self) -> list[te.Tensor]:
        return [s.op.output(i) for s in self._step.stages for i in range(len(s.dtypes))]

    def compute(self, context: Context) -> list[Value]:
        states = self._run(context, lambda rows: rows)
        working = map(context.mode.working_type, self.dtypes)
        if not context.mode.bounded or not any(map(_has_grown, states, working)):
            return states
        measured = self._measured(context, states)
        return [
            Value(state.data, np.fmin(state.slack, error))
            if state.data.dtype.kind == "f"
            else state
            for state, error in zip(states, measured, strict=True)
        ]

    def _run(self, context: Context, keep: _Keep) -> list[Value]:
        steps, tensors = self._step.steps(context), self._step.tensors(context)
        inner, states = replace(context, tensors=tensors), []
        for key, dtype in zip(self._inits, self.dtypes, strict=True):
            init, given = context.tensors[key], range(min(steps.start, steps.stop))
            states.append(_zeros((steps.stop, *init.data.shape[1:]), dtype, context))
            _put(states[-1], given, keep(_rows(init, given)))
        for t in steps:
            # A read of this step or a later one is then out of range.
            tensors.update(
                zip(self._step.states, (_rows(s, range(t)) for s in states), strict=True)
            )
            for state, row in zip(states, self._step.run(inner, range(t, t + 1)), strict=True):
                _put(state, range(t, t + 1), keep(row))
        return states

    def _measured(self, context: Context, states: Sequence[Value]) -> list[np.ndarray]:
        """Estimate the states' errors from runs in which each step errs by its own whole bound."""
        random, errors = np.random.default_rng(0), [np.zeros(s.data.shape) for s in states]

        def scattered(data: np.ndarray) -> np.ndarray:
            return random.choice([-1, 1], data.shape)

        # Roundings may all lean one way, as those of equal terms do.
        for signs in (np.ones_like, np.sign, scattered, scattered):
            others = self._run(context, functools.partial(_disturbed, signs))
            for error, own, other in zip(errors, states, others, strict=True):
                np.maximum(error, values.distance(own.data, other.data), out=error)
        # Any one element may escape by chance, so each gets the largest of its step.
        return [_MARGIN * e.max(tuple(range(1, e.ndim)), keepdims=True, initial=0) for e in errors]


class Steps:
    """A stage of a scan's step, at all steps. It is computed again from the states."""

    def __init__(self, op: Any, in_order: InOrder) -> None:
        first, inner = marks.mark_of(op.output(0), marks.STEPS_OF)
        self.op, self.dtypes, self._step = (
            op,
            [str(inner.dtype)],
            _Step(first.op, [inner], in_order),
        )
        self._states = {key: (first.op, i) for i, key in enumerate(self._step.states)}
        updates = [key_of(update) for update in first.op.update]
        self._own = (first.op, updates.index(key_of(inner))) if key_of(inner) in updates else None
        self.reads: dict[Key, None] = dict.fromkeys(self._states.values()) | self._step.reads
        self.keeps_whole_numbers = False

    def compute(self, context: Context) -> list[Value]:
        if self._own:
            return [_rows(context.tensors[self._own], self._step.steps(context))]
        tensors = self._step.tensors(context)
        tensors |= {key: context.tensors[result] for key, result in self._states.items()}
        return self._step.run(replace(context, tensors=tensors), self._step.steps(context))


def _disturbed(signs: Callable[[np.ndarray], np.ndarray], rows: Value) -> Value:
    """Return `rows` moved by their error, and so taken to have none."""
    if rows.data.dtype.kind != "f":
        return rows
    return Value(
        np.where(np.isfinite(rows.data), rows.data + rows.slack * signs(rows.data), rows.data)
    )


def _has_grown(state: Value, dtype: str) -> bool:
    """Return whether a state's bound is far more than its steps' roundings add up to."""
    if state.data.dtype.kind != "f" or not state.data.size:
        return False
    is_finite = np.isfinite(state.data)
    roundings = values.rounding_error(state.data[is_finite], dtype).max(initial=0)
    return bool(np.any(state.error[is_finite] > _MOST_GROWTH * len(state.data) * roundings))


def _zeros(shape: Sequence[int], dtype: str, context: Context) -> Value:
    error = np.zeros(shape) if context.mode.bounded else None
    return Value(np.zeros(shape, values.held_as(dtype)), error)


def _rows(tensor: Value, rows: range) -> Value:
    part = slice(rows.start, rows.stop)
    return Value(tensor.data[part], None if tensor.error is None else tensor.error[part])


def _put(tensor: Value, rows: range, value: Value) -> None:
    tensor.data[rows.start : rows.stop] = value.data
    if tensor.error is not None:
        tensor.error[rows.start : rows.stop] = value.slack
