"""Evaluate stages in order, each in blocks of points so that memory stays bounded."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from opkiln.dsl.errors import ArgumentError, OutOfRangeError, UnsupportedError
from opkiln.dsl.evaluator import values
from opkiln.dsl.evaluator.reducers import Reducer
from opkiln.dsl.evaluator.tape import Context, Key, Tape, key_of
from opkiln.dsl.evaluator.values import Estimate, Value

_BLOCK_POINTS = 2**16
_BLOCK_VALUES = 2**22  # over all the steps of a tape


def evaluate(
    inputs: Sequence[te.Tensor], outputs: Sequence[te.Tensor], arrays: Sequence[Any]
) -> list[np.ndarray]:
    """The values of `outputs` when `inputs` hold `arrays`. Floating results are float64."""
    return Evaluator(inputs, outputs).values(arrays)


class Evaluator:
    """`outputs` as a function of `inputs`, which may be any tensors that they are made from."""

    def __init__(self, inputs: Sequence[te.Tensor], outputs: Sequence[te.Tensor]) -> None:
        self._inputs, self._outputs = list(inputs), [key_of(output) for output in outputs]
        self._stages = _in_order(outputs, {key_of(tensor) for tensor in inputs})

    @property
    def tensors(self) -> list[te.Tensor]:
        """Every tensor that is computed, producers first."""
        return [stage.op.output(i) for stage in self._stages for i in range(len(stage.dtypes))]

    @property
    def keeps_whole_numbers(self) -> bool:
        """Whether small whole inputs give whole results, with no rounding on the way."""
        return all(tape.keeps_whole_numbers for stage in self._stages for tape in stage.tapes)

    def values(self, arrays: Sequence[Any], *, rounding: bool = True) -> list[np.ndarray]:
        """The outputs. Without `rounding`, casts between floating types change nothing."""
        return [value.data for value in self._run(arrays, bounded=False, rounding=rounding)]

    def estimates(self, arrays: Sequence[Any]) -> list[Estimate]:
        """The outputs, with the error that arithmetic in their declared dtypes may have."""
        return [
            Estimate(value.data, np.broadcast_to(value.slack, value.data.shape))
            for value in self._run(arrays, bounded=True, rounding=True)
        ]

    def _run(self, arrays: Sequence[Any], *, bounded: bool, rounding: bool) -> list[Value]:
        tensors: dict[Key, Value] = {}
        dimensions: dict[Any, int] = {}
        for tensor, array in zip(self._inputs, arrays, strict=True):
            data = np.asarray(array, values.held_as(str(tensor.dtype)), order="C")
            _bind(tensor, data.shape, dimensions)
            tensors[key_of(tensor)] = Value(data)
        context = Context(tensors, dimensions, bounded, rounding)
        last_use = {key: stage for stage in self._stages for key in stage.reads}
        with np.errstate(all="ignore"):
            for stage in self._stages:
                for position, value in enumerate(stage.compute(context)):
                    tensors.setdefault((stage.op, position), value)
                for key in stage.reads:
                    if last_use[key] is stage and key not in self._outputs:
                        del tensors[key]
        return [tensors[key] for key in self._outputs]


class _Stage:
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
        self._reducer = Reducer(body) if isinstance(body, tirx.Reduce) else None
        if self._reducer is None:
            self._body, self._start = Tape(axes, list(op.body)), Tape([], [])
        else:
            self._depth = len(body.axis)
            bounds = [bound for axis in body.axis for bound in (axis.dom.min, axis.dom.extent)]
            self._start = Tape(axes, [*bounds, *(body.init or self._reducer.identity)])
            variables = [*axes, *(axis.var for axis in body.axis)]
            self._body = Tape(variables, [body.condition, *body.source])
        self.tapes = [self._start, self._body, *([self._reducer.combine] if self._reducer else [])]
        self.reads = dict.fromkeys(key_of(tensor) for tape in self.tapes for tensor in tape.loads)
        self._points = max(64, min(_BLOCK_POINTS, _BLOCK_VALUES // (len(self._body) + 1)))

    def compute(self, context: Context) -> list[Value]:
        shape = tuple(max(int(extent.data), 0) for extent in self._shape.run(context, []))
        size = math.prod(shape)
        data = [np.empty((size, 1), values.held_as(dtype)) for dtype in self.dtypes]
        errors = [np.zeros((size, 1)) if context.bounded else None for _ in self.dtypes]
        for begin in range(0, size, self._points):
            end = min(begin + self._points, size)
            axes = _unravel(np.arange(begin, end)[:, None], shape)
            for rows, results in self._blocks(context, axes, end - begin):
                for out, error, result in zip(data, errors, results, strict=True):
                    out[begin:end][rows] = np.asarray(result.data).astype(out.dtype)
                    if error is not None:
                        error[begin:end][rows] = result.slack
        return [
            Value(out.reshape(shape), e.reshape(shape) if e is not None and e.any() else None)
            for out, e in zip(data, errors, strict=True)
        ]

    def _blocks(
        self, context: Context, axes: list[Any], count: int
    ) -> Iterator[tuple[slice, list[Value]]]:
        """Slices of `count` output points, each with its results."""
        arguments = [Value(axis) for axis in axes]
        if self._reducer is None:
            yield slice(None), self._checked(self._body.run(context, arguments))
            return
        start = self._checked(self._start.run(context, arguments))
        longest = int(np.max(_lengths(start[1 : 2 * self._depth : 2])))
        step = max(1, self._points // max(longest, 1))
        for row in range(0, count, step):
            rows = slice(row, min(row + step, count))
            part = [Value(axis[rows]) for axis in axes]
            yield rows, self._reduce(context, self._reducer, part, rows.stop - row)

    def _reduce(
        self, context: Context, reducer: Reducer, axes: list[Value], count: int
    ) -> list[Value]:
        start = self._start.run(context, axes)
        bounds, state = start[: 2 * self._depth], start[2 * self._depth :]
        firsts, extents = bounds[0::2], bounds[1::2]
        lengths = _lengths(extents)
        longest = int(np.max(lengths))
        for begin in range(0, longest, self._points):
            flat = np.arange(begin, min(begin + self._points, longest))[None, :]
            offsets = _unravel(flat, [np.maximum(extent.data, 1) for extent in extents])
            taps = [Value(first.data + k) for first, k in zip(firsts, offsets, strict=True)]
            condition, *terms = self._body.run(context, [*axes, *taps])
            within = Value(np.broadcast_to(flat < lengths, (count, flat.size)))
            present = values.select(within, condition, Value(np.False_))
            present = Value(present.data.astype(bool), present.error, present.faults)
            used = [values.only_where(term, present.data) for term in terms]
            self._checked([present, *used])
            state = reducer.fold(context, state, used, present)
        unsure = sum(bound.slack for bound in bounds)
        if np.any(unsure):
            state = [Value(s.data, np.where(unsure > 0, np.inf, s.slack)) for s in state]
        return state

    def _checked(self, results: list[Value]) -> list[Value]:
        for read, mask in values.faults_of(*results).items():
            where, *index = np.broadcast_arrays(mask, *read.index)
            first = [int(position[where][0]) for position in index]
            raise OutOfRangeError(
                f"{self.op.name} reads {read.tensor} at {first}, outside its shape {read.shape}"
            )
        return results


def _in_order(outputs: Sequence[te.Tensor], given: set[Key]) -> list[_Stage]:
    seen: dict[Any, _Stage] = {}
    ordered: dict[Any, _Stage] = {}
    pending = [output.op for output in outputs if key_of(output) not in given]
    while pending:
        op = pending[-1]
        if op in seen:
            ordered.setdefault(pending.pop(), seen[op])
        else:
            seen[op] = _Stage(op)
            pending += [key[0] for key in seen[op].reads if key not in given]
    return list(ordered.values())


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


def _lengths(extents: Sequence[Value]) -> Any:
    return math.prod(np.maximum(extent.data.astype(np.int64), 0) for extent in extents)


def _unravel(flat: np.ndarray, extents: Sequence[Any]) -> list[Any]:
    """Like `np.unravel_index`, for extents that may differ from row to row."""
    index = []
    for extent in reversed(extents):
        flat, position = np.divmod(flat, np.asarray(extent, np.int64))
        index.append(position)
    return index[::-1]
