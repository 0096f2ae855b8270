"""One `te.compute`, evaluated in blocks of points so that memory stays bounded."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import te, tirx

from opkiln.dsl import marks
from opkiln.dsl.errors import ArgumentError, OutOfRangeError, UnsupportedError
from opkiln.dsl.evaluator import values
from opkiln.dsl.evaluator.reducers import Reducer
from opkiln.dsl.evaluator.tape import Context, Tape, key_of
from opkiln.dsl.evaluator.values import Value

_HALF_ULP = {"bfloat16": 2.0**-8, "float16": 2.0**-11}
_BLOCK_POINTS = 2**16
_BLOCK_VALUES = 2**22  # over all the steps of a tape


class Compute:
    def __init__(self, op: Any) -> None:
        if isinstance(op, te.PlaceholderOp):
            raise ArgumentError(f"the placeholder {op.name} is read, but is not one of the inputs")
        if not isinstance(op, te.ComputeOp):
            raise UnsupportedError(
                f"the evaluator cannot compute {op.name}, which is not a te.compute; "
                "give check a reference"
            )
        self.op, body = op, op.body[0]
        self.dtypes = [str(expression.ty.dtype) for expression in op.body]
        axes = [axis.var for axis in op.axis]
        self._shape = Tape([], [axis.dom.extent for axis in op.axis])
        rounds = not marks.mark_of(op.output(0), marks.EXACT)
        self._reducer = Reducer(body, rounds) if isinstance(body, tirx.Reduce) else None
        if self._reducer is None:
            self._body = Tape(axes, list(op.body), rounds)
            self.tapes = [self._body]
        else:
            taps = [axis.var for axis in body.axis]
            # The range of a reduction axis may depend on the output's axes and on earlier ones.
            self._ranges = [
                Tape([*axes, *taps[:depth]], [axis.dom.min, axis.dom.extent])
                for depth, axis in enumerate(body.axis)
            ]
            self._start = Tape(axes, list(body.init or self._reducer.identity), rounds)
            self._body = Tape([*axes, *taps], [body.condition, *body.source], rounds)
            self.tapes = [*self._ranges, self._start, self._body, self._reducer.combine]
        self._constant = marks.constant_of(op.output(0))
        loads = [] if self._constant else [tensor for tape in self.tapes for tensor in tape.loads]
        # The tensors of which it reads some row other than the one that it writes.
        self.across = {
            key_of(tensor)
            for tape in self.tapes
            for tensor, row in zip(tape.loads, tape.rows, strict=True)
            if not (axes and axes[0].same_as(row))
        }
        is_product = self._reducer and self._reducer.is_float32_sum and self._body.multiplies
        factors = self._body.loads if is_product else []
        halves = [marks.half_of(t) for t in factors if not isinstance(t.op, te.PlaceholderOp)]
        # The share of a term that it may lose, if those factors are rounded as they are declared.
        self._factor_error = sum(_HALF_ULP[half] for half in halves if half)
        self.is_constant = self._constant is not None
        self.reads = dict.fromkeys(map(key_of, loads))
        self._points = max(64, min(_BLOCK_POINTS, _BLOCK_VALUES // (len(self._body) + 1)))

    @property
    def keeps_whole_numbers(self) -> bool:
        return not self._constant and all(tape.keeps_whole_numbers for tape in self.tapes)

    def shape(self, context: Context) -> tuple[int, ...]:
        return tuple(max(int(extent.data), 0) for extent in self._shape.run(context, []))

    def compute(self, context: Context, only: range | None = None) -> list[Value]:
        """Return the outputs, or `only` some of their rows."""
        if self._constant:
            return [Value(self._constant.values.astype(values.held_as(self.dtypes[0])))]
        shape = self.shape(context) if only is None else (len(only), *self.shape(context)[1:])
        size = math.prod(shape)
        data = [np.empty((size, 1), values.held_as(dtype)) for dtype in self.dtypes]
        errors = [np.zeros((size, 1)) if context.mode.bounded else None for _ in self.dtypes]
        for begin in range(0, size, self._points):
            end = min(begin + self._points, size)
            axes = _unravel(np.arange(begin, end)[:, None], shape)
            if only is not None:
                axes[0] = axes[0] + only.start
            for rows, results in self._blocks(context, axes, end - begin):
                for out, error, result in zip(data, errors, results, strict=True):
                    out[begin:end][rows] = np.asarray(result.data).astype(out.dtype)
                    if error is not None:
                        error[begin:end][rows] = result.slack
        is_sum = self._reducer is not None and self._reducer.is_float32_sum
        if context.mode.spread and is_sum and self._body.multiplies:
            largest = np.abs(data[0]).max(initial=0, where=np.isfinite(data[0]))
            errors[0] += context.mode.spread * largest
        return [
            Value(out.reshape(shape), e.reshape(shape) if e is not None and e.any() else None)
            for out, e in zip(data, errors, strict=True)
        ]

    def _blocks(
        self, context: Context, axes: list[Any], count: int
    ) -> Iterator[tuple[slice, list[Value]]]:
        """Yield slices of `count` output points, each with its results."""
        arguments = [Value(axis) for axis in axes]
        if self._reducer is None:
            yield slice(None), self._checked(self._body.run(context, arguments))
            return
        box = self._box(context, arguments, count)
        step = max(1, self._points // max(math.prod(box), 1))
        step = step if self._reducer.is_associative else count  # each of its terms is a Python step
        for row in range(0, count, step):
            rows = slice(row, min(row + step, count))
            part = [Value(axis[rows]) for axis in axes]
            state = self._checked(self._start.run(context, part))
            for taps, within in self._terms(context, part, rows.stop - row, box):
                condition, *terms = self._body.run(context, [*part, *taps])
                present = values.connect(False, within, condition)
                present = Value(present.data.astype(bool), present.error, present.faults)
                used = [values.only_where(term, present.data) for term in terms]
                self._checked([present, *used])
                if context.mode.rounds_factors and self._factor_error:
                    size = np.where(np.isfinite(used[0].data), np.abs(used[0].data), 0.0)
                    used[0] = replace(used[0], error=used[0].slack + self._factor_error * size)
                state = self._reducer.fold(context, state, used, present)
            yield rows, state

    def _box(self, context: Context, axes: list[Value], count: int) -> list[int]:
        """Return the largest extent that each reduction axis has at these `count` output points."""
        box: list[int] = []
        for tape in self._ranges:
            earlier = box if tape.reads_parameters_from(len(axes)) else [min(n, 1) for n in box]
            extents = (
                tape.run(context, [*axes, *taps])[1].data
                for taps, _ in self._terms(context, axes, count, earlier)
            )
            box.append(max([0, *(int(extent.max()) for extent in extents)]))
        return box

    def _terms(
        self, context: Context, axes: list[Value], count: int, box: list[int]
    ) -> Iterator[tuple[list[Value], Value]]:
        """Yield blocks of `box`: the reduction axes, and whether they are within their ranges."""
        size, step = math.prod(box), max(1, self._points // count)
        for begin in range(0, size, step):
            flat = np.arange(begin, min(begin + step, size))[None, :]
            taps: list[Value] = []
            within = Value(np.True_)
            for tape, offset in zip(self._ranges, _unravel(flat, box), strict=False):
                first, extent = tape.run(context, [*axes, *taps])
                taps.append(Value(first.data + offset, first.error, first.faults))
                position = Value(offset, None, first.faults)
                inside = values.compare(np.less, context.mode, position, extent)
                within = values.select(within, inside, Value(np.False_))
            mask = np.broadcast_to(within.data, (count, flat.size))
            yield taps, Value(mask, within.error, within.faults)

    def _checked(self, results: list[Value]) -> list[Value]:
        for read, mask in values.faults_of(*results).items():
            where, *index = np.broadcast_arrays(mask, *read.index)
            first = [int(position[where][0]) for position in index]
            raise OutOfRangeError(
                f"{self.op.name} reads {read.tensor} at {first}, outside its shape {read.shape}"
            )
        return results


def _unravel(flat: np.ndarray, shape: Sequence[int]) -> list[Any]:
    if not shape:
        return []
    return [index.reshape(flat.shape) for index in np.unravel_index(flat.ravel(), shape)]
