"""Closing the step of a `te.scan`, which reads placeholders for its states, into a recurrence.

The rows that `init` gives are left out, so row 0 of each stage is the first step that is computed.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opkiln.dsl.errors import ArgumentError, UnsupportedError
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.bounds import least
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, Tensor, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import flattened, in_units, redirected
from opkiln.dsl.ir.rewrite import substitute
from opkiln.dsl.ir.show import show, show_shape
from opkiln.dsl.ir.values import cast, load, select
from opkiln.dsl.te.reader.ranges import accesses_of


class State(NamedTuple):
    placeholder: Tensor
    init: Tensor
    update: Tensor


class Closed(NamedTuple):
    steps: tuple[Stage, ...]  # in an order in which they can run
    results: list[Stage]  # each state, with the rows of its `init`


@dataclass(frozen=True)
class Loop:
    name: str
    rows: Expr  # of each state
    first: Expr  # how many of those are given

    @property
    def length(self) -> Expr:
        return self.rows if self.first is ZERO else index.maximum(self.rows - self.first, 0)

    def has_step(self, step: Expr) -> Expr:
        return logic.below(step + self.first, self.rows)

    def shape_in_step(self, name: str, declared: tuple[Expr, ...]) -> tuple[Expr, ...]:
        if not declared or declared[0] is not self.rows:
            raise ArgumentError(
                f"stage {name} reads the state of {self.name}, and has shape "
                f"{show_shape(declared)}; its first axis must be time, of extent {show(self.rows)}"
            )
        return self.length, *declared[1:]

    def closed(
        self, stages: Sequence[Stage], states: Sequence[State], is_plain: Callable[[Stage], bool]
    ) -> Closed:
        """Return the step reading its own results. A copy that `is_plain` may be looked through."""
        return _Closing(self, stages, states, is_plain).closed()


class _Closing:
    def __init__(
        self,
        loop: Loop,
        stages: Sequence[Stage],
        states: Sequence[State],
        is_plain: Callable[[Stage], bool],
    ) -> None:
        self.loop, self.stages, self.is_plain = loop, stages, is_plain
        self.states = {state.placeholder: state for state in states}
        self.writers = {tensor: stage for stage in stages for tensor in stage.outputs}
        self.previous: dict[tuple[Tensor, Expr], Stage] = {}
        if len(self.states) < len(states) or any(s.update in self.states for s in states):
            raise ArgumentError(
                f"{loop.name} has a placeholder twice, or one as an update; give each state a "
                "placeholder and an update of its own"
            )

    def closed(self) -> Closed:
        steps = []
        for stage in self.stages:
            self._check(stage)
            steps.append(redirected(stage, functools.partial(self._read, stage)))
        results = []
        for tensor, state in self.states.items():
            axes = _axes(tensor.shape)
            row, *rest = _here(axes)
            value = self._element(state, row - self.loop.first, rest)
            results.append(
                Stage((Tensor(self.loop.name, tensor.shape, value.dtype),), axes, (value,))
            )
        return Closed(flattened(in_units([*self.previous.values(), *steps])), results)

    def _now(self, stage: Stage) -> Expr:
        """Return the row of the states that `stage` is computing."""
        return _here(stage.axes)[0] + self.loop.first

    def _check(self, stage: Stage) -> None:
        now, time = self._now(stage), stage.axes[0]
        for access in (each for each in accesses_of(stage) if each.axis == 0):
            if access.tensor in self.states:
                is_right = logic.implies(access.path, logic.below(access.position, now))
                rule = (
                    "is not known to be an earlier step; a step may read only the steps before it"
                )
            else:
                is_right = access.tensor not in self.writers or access.position is now
                rule = "is not its own step; to read a stage at another step, make that a state"
            if not is_right:
                row = substitute(access.position, {time: time - self.loop.first})
                rest = ", ..." * (len(access.tensor.shape) > 1)
                step = show(now if time.extent is ONE else time)
                raise UnsupportedError(
                    f"at step {step} of {self.loop.name}, stage {stage.label} reads "
                    f"{access.tensor.name}[{show(row)}{rest}], which {rule}"
                )

    def _read(self, stage: Stage, e: Expr) -> Expr | None:
        if e.data not in self.states and e.data not in self.writers:
            return None
        (row, *rest), now, first = e.args, self._now(stage), self.loop.first
        if e.data in self.writers:
            return load(e.data, [now - first, *rest])
        lag = now - row
        if least(lag) < 1:  # only its guard says that it is earlier, and schedules go by the index
            row = index.minimum(row, now - 1)
        elif stage.values[0].op is Op.RESULT and lag.op is Op.CONST and least(first - lag) >= 0:
            return load(self._previous(self.states[e.data], lag), [now - first, *rest])
        return self._element(self.states[e.data], row - first, rest)

    def _previous(self, state: State, lag: Expr) -> Tensor:
        """Return a tensor of the state `lag` steps ago, for a reduction to read unguarded."""
        own = state.placeholder
        if (own, lag) not in self.previous:
            axes = _axes((self.loop.length, *own.shape[1:]))
            step, *rest = _here(axes)
            tensor = Tensor(f"{own.name}_before", tuple(axis.extent for axis in axes), own.dtype)
            self.previous[own, lag] = Stage(
                (tensor,), axes, (self._element(state, step - lag, rest),)
            )
        return self.previous[own, lag].outputs[0]

    def _element(self, state: State, step: Expr, rest: Sequence[Expr]) -> Expr:
        """Return an element of a state after `step`. Before step 0 it comes from `init`."""
        first, dtype, source = self.loop.first, state.placeholder.dtype, self._source(state.update)
        computed = cast(
            load(source, [step if source in self.writers else step + first, *rest]), dtype
        )
        if first is ZERO:
            return computed
        given = cast(load(state.init, [step + first, *rest]), dtype)
        return select(logic.not_negative(step), computed, given)

    def _source(self, tensor: Tensor) -> Tensor:
        """Return the stage of the step that `tensor` is a mere copy of, or else `tensor`."""
        stage = self.writers.get(tensor)
        if stage is None or not self.is_plain(stage):
            return tensor
        e, (step, *rest) = stage.values[stage.outputs.index(tensor)], _here(stage.axes)
        is_copy = e.op is Op.LOAD and e.args == (step + self.loop.first, *rest)
        if is_copy and e.data in self.writers and e.data.shape == tensor.shape:
            return self._source(e.data)
        return tensor


def _axes(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    return tuple(variable(f"i{i}" if i else "t", extent) for i, extent in enumerate(shape))


def _here(axes: Sequence[Expr]) -> list[Expr]:
    return [ZERO if axis.extent is ONE else axis for axis in axes]
