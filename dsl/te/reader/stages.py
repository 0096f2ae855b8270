"""From `te` operations to stages. Each stage is a plain map, or the results of one reduction."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tvm import te, tirx

from opkiln.dsl import marks
from opkiln.dsl.errors import ArgumentError, UnsupportedError
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.copying import Copier
from opkiln.dsl.ir.expr import ONE, TRUE, ZERO, Expr, Tensor, find, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reducer, Reduction, builtin, gradient_sum
from opkiln.dsl.ir.values import cast, load, select, working_dtype
from opkiln.dsl.te.copies import Aliases, Copy
from opkiln.dsl.te.nodes import dtype_of, operations_in_order, step_of, tensors_read
from opkiln.dsl.te.reader.expressions import ExpressionReader
from opkiln.dsl.te.reader.externs import Extern
from opkiln.dsl.te.reader.reducers import (
    builtin_kind,
    from_start,
    is_log_sum_exp,
    is_neutral,
    read_reducer,
)
from opkiln.dsl.te.reader.scans import Loop, State

# From the totals of a reduction to its results.
_Finish = Callable[[Sequence[Expr]], Sequence[Expr]]


@dataclass(frozen=True, eq=False)
class Scan:
    """A `te.scan` that has been read."""

    operation: Any
    loop: Loop
    states: dict[Any, list[Tensor]]  # the update of each placeholder
    tensors: dict[Any, Sequence[Tensor]]  # of each operation of the step, a row for each step


class _Original(NamedTuple):
    """An operation that has been read for its copies."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    copier: Copier


class StageReader:
    """Reads tensors and all that they depend on. Intermediates get their working dtype."""

    def __init__(
        self,
        dimension_of: Callable[[Any], Expr],
        *,
        has_float64: bool,
        aliases: Aliases | None = None,
    ) -> None:
        self.dimension_of, self.has_float64 = dimension_of, has_float64
        self._aliases = aliases or {}
        self.stages: list[Stage] = []
        self.placeholders: list[Tensor] = []
        self.origins: dict[Tensor, te.Tensor] = {}
        self.operations: dict[Stage, Any] = {}  # the te operation that each stage is part of
        # Each te.extern, as yet with the inputs that it has before they are stored.
        self.externs: dict[Any, Extern] = {}
        self.scans: dict[Stage, Scan] = {}  # for each stage of a step
        self._tensors: dict[Any, Any] = {}  # by operation and output
        self._scans: dict[Any, Scan] = {}
        self._is_in_step = False
        # By operation, and the dtypes that it reads.
        self._originals: dict[Hashable, _Original] = {}
        self._marks = functools.cache(lambda operation: dict(operation.attrs or {}))

    def tensor_of(self, tensor: te.Tensor) -> Tensor:
        """Return our tensor for one of te's that has been read."""
        return self._tensors[tensor.op][tensor.value_index]

    def mark(self, stage: Stage, key: str) -> Any:
        operation = self.operations.get(stage)
        return None if operation is None else self._marks(operation).get(key)

    def noted(self, stage: Stage) -> Stage:
        note = not stage.notes and self.mark(stage, marks.NOTE)
        return replace(stage, notes=(str(note),)) if note else stage

    def extern_of(self, stage: Stage) -> Extern | None:
        """Return the extern that wrote what `stage` copies."""
        return self.externs.get(self.operations.get(stage))

    def read(self, tensors: Iterable[te.Tensor]) -> list[Tensor]:
        tensors = list(tensors)
        for operation in operations_in_order(tensors, self._tensors, self._aliases):
            if isinstance(operation, Copy):
                self._tensors[operation] = self._read_copy(operation)
                continue
            if operation in self._aliases:
                self._tensors[operation] = [self.tensor_of(self._aliases[operation])]
                continue
            self._tensors[operation] = made = self._read_operation(operation)
            is_input = isinstance(operation, te.PlaceholderOp)
            if not self._is_in_step or is_input or marks.constant_of(operation.output(0)):
                self.origins.update({t: operation.output(i) for i, t in enumerate(made)})
        return [self.tensor_of(tensor) for tensor in tensors]

    @contextlib.contextmanager
    def beside(self, stage: Stage) -> Iterator[None]:
        """Read the defvjp of `stage` for a while. If it is in a step, that is in scope.

        What is read there has no meaning in `te` outside the scan, and so gets no origin.
        """
        if (scan := self.scans.get(stage)) is None:
            yield
            return
        inputs = {x.op for x in self.mark(stage, marks.CUSTOM_GRADIENT)[0].inputs}
        if scan.loop.first is not ZERO or not inputs.isdisjoint(scan.states):
            raise UnsupportedError(
                f"stage {stage.label} has a defvjp, which cannot be used in the step of "
                f"{scan.loop.name}, as it is written for whole tensors; write the loop with "
                "ops.scan, or give the whole scan a defvjp"
            )
        added = {op: made for op, made in scan.tensors.items() if op not in self._tensors}
        outer, self._is_in_step = self._is_in_step, True
        self._tensors |= added
        try:
            yield
        finally:
            self._is_in_step = outer
            for operation in added:
                del self._tensors[operation]

    def custom_inputs(self, stage: Stage) -> list[Tensor]:
        """Return the inputs of the defvjp that `stage` is an output of."""
        own = scan.tensors | scan.states if (scan := self.scans.get(stage)) else {}
        return [
            own[x.op][x.value_index] if x.op in own else self.read([x])[0]
            for x in self.mark(stage, marks.CUSTOM_GRADIENT)[0].inputs
        ]

    def fact(self, stage: Stage) -> Expr:
        """Return what is known at each point of `stage`, beyond the ranges of its axes."""
        return self.scans[stage].loop.has_step(stage.axes[0]) if stage in self.scans else TRUE

    def expression_reader(self, name: str, *, rounds: bool = True) -> ExpressionReader:
        return ExpressionReader(
            name, self.tensor_of, self.dimension_of, rounds=rounds, has_float64=self.has_float64
        )

    def _read_operation(self, operation: Any, loop: Loop | None = None) -> Sequence[Tensor]:
        """Read an operation. One in the step of `loop` gets a row for each step."""
        first = operation.output(0)
        if steps := marks.mark_of(first, marks.STEPS_OF):
            return [self._scans[steps[0].op].tensors[steps[1].op][steps[1].value_index]]
        reader = self.expression_reader(
            operation.name, rounds=not marks.mark_of(first, marks.EXACT)
        )
        sizes = list(first.shape)
        if tensors_read(operation.name, [n for n in sizes if not isinstance(n, tirx.IntImm)]):
            raise UnsupportedError(
                f"the shape of {operation.name} depends on data; give it a bound that follows "
                "from the inputs' shapes, and mask what lies beyond"
            )
        shape = tuple(map(reader.position, sizes))
        if isinstance(operation, te.PlaceholderOp):
            self.placeholders.append(Tensor(operation.name, shape, str(first.dtype)))
            return self.placeholders[-1:]
        if isinstance(operation, te.ExternOp):
            return self._read_extern(operation, reader)
        if isinstance(operation, te.ScanOp):
            return self._read_scan(operation, reader)
        shape = loop.shape_in_step(operation.name, shape) if loop else shape
        axes = tuple(variable(a.var.name, n) for a, n in zip(operation.axis, shape, strict=True))
        for axis, own in zip(operation.axis, axes, strict=True):
            reader.variables[axis.var] = ZERO if own.extent is ONE else own
        here = [reader.variables[axis.var] for axis in operation.axis]
        if loop:
            reader.variables[operation.axis[0].var] += loop.first

        def add_stage(values: Sequence[Expr]) -> list[Tensor]:
            half = marks.half_of(first) if operation.num_outputs == len(values) == 1 else None
            outputs = [Tensor(operation.name, shape, e.dtype, declared=half) for e in values]
            self.stages.append(Stage(tuple(outputs), axes, tuple(values)))
            self.operations[self.stages[-1]] = operation
            return outputs

        if not isinstance(operation.body[0], tirx.Reduce):
            return add_stage([reader.stored(body) for body in operation.body])
        results: list[Tensor] = []
        for reduction, finish in _read_reductions(operation.body[0], reader):
            if marks.mark_of(first, marks.FACTORABLE):
                reduction = replace(reduction, reducer=gradient_sum(reduction.sources[0].dtype))
            totals = add_stage(reduction.results())
            results += add_stage(finish([load(t, here) for t in totals])) if finish else totals
        return [results[body.value_index] for body in operation.body]

    def _read_copy(self, copy: Copy) -> Sequence[Tensor]:
        inputs = list(map(self.tensor_of, copy.inputs.values()))
        key = copy.original, *(tensor.dtype for tensor in inputs)
        if (original := self._originals.get(key)) is None:
            inner = StageReader(self.dimension_of, has_float64=self.has_float64)
            for (operation, position), tensor in zip(copy.inputs, inputs, strict=True):
                inner._tensors.setdefault(operation, {})[position] = tensor
            outputs = inner._read_operation(copy.original)
            original = _Original(inputs, outputs, Copier(list(map(inner.noted, inner.stages))))
            # A fingerprint counts the symbols of each reducer that is not built in.
            values = (value for stage in inner.stages for value in stage.values)
            if all(e.data.kind for e in find(Op.REDUCE, *values)):
                self._originals[key] = original
        made = original.copier.copy(dict(zip(original.inputs, inputs, strict=True)), copy.texts)
        self.stages += made.stages
        self.operations |= dict.fromkeys(made.stages, copy.original)
        return [made.renaming[tensor] for tensor in original.outputs]

    def _read_scan(self, scan: Any, reader: ExpressionReader) -> Sequence[Tensor]:
        """Read the step as if the states were given, and then close the loop."""
        if seen := [state.op.name for state in scan.state_placeholder if state.op in self._tensors]:
            raise ArgumentError(
                f"{seen[0]}, a state of {scan.name}, is read outside its step; read what te.scan "
                "returns, and make a state of each stage that is needed afterwards"
            )
        given = [
            Tensor(t.op.name, tuple(map(reader.position, t.shape)), working_dtype(str(t.dtype)))
            for t in scan.state_placeholder
        ]
        inits = [self.tensor_of(init) for init in scan.init]
        loop = Loop(scan.name, given[0].shape[0], inits[0].shape[0])
        step = step_of(scan, self._tensors)
        outside, begin = self._tensors, len(self.stages)
        self._tensors = outside | {
            t.op: [own] for t, own in zip(scan.state_placeholder, given, strict=True)
        }
        try:
            for operation in step:
                _refuse_in_step(scan, operation)
                self._tensors[operation] = self._read_operation(operation, loop)
            tensors = {operation: self._tensors[operation] for operation in step}
            updates = [self.tensor_of(update) for update in scan.update]
        finally:
            self._tensors = outside
        opened, self.stages[begin:] = self.stages[begin:], []
        kept = (marks.STOP_GRADIENT, marks.CUSTOM_GRADIENT)
        closed = loop.closed(
            opened,
            list(map(State, given, inits, updates)),
            lambda stage: all(self.mark(stage, key) is None for key in kept),
        )
        operations = {stage.outputs[0]: self.operations.pop(stage) for stage in opened}
        states = {s.op: [u] for s, u in zip(scan.state_placeholder, updates, strict=True)}
        self._scans[scan] = Scan(scan, loop, states, tensors)
        self.scans |= dict.fromkeys(closed.steps, self._scans[scan])
        for stage in (*closed.steps, *closed.results):
            self.stages.append(stage)
            self.operations[stage] = operations.get(stage.outputs[0], scan)
        for operation, made in () if self._is_in_step else tensors.items():
            self.origins |= {
                t: marks.steps_of(scan, operation.output(i)) for i, t in enumerate(made)
            }
        return [stage.outputs[0] for stage in closed.results]

    def _read_extern(self, operation: Any, reader: ExpressionReader) -> Sequence[Tensor]:
        """Read an extern. Other stages read a copy of each output, which has the working dtype."""
        written = tuple(
            Tensor(operation.name, tuple(map(reader.position, t.shape)), str(t.dtype))
            for t in map(operation.output, range(operation.num_outputs))
        )
        inputs = tuple(map(self.tensor_of, operation.inputs))
        self.externs[operation] = Extern(operation, inputs, written, {})
        copies = [copy_of(tensor, working_dtype(tensor.dtype)) for tensor in written]
        self.stages += copies
        self.operations |= dict.fromkeys(copies, operation)
        return [copy.outputs[0] for copy in copies]


def _refuse_in_step(scan: Any, operation: Any) -> None:
    is_inner = marks.mark_of(operation.output(0), marks.STEPS_OF)
    if is_inner or not isinstance(operation, te.ComputeOp):
        kind = "te.extern" if isinstance(operation, te.ExternOp) else "scan"
        raise UnsupportedError(
            f"the step of {scan.name} passes its state to {operation.name}, which is a {kind}; "
            "a step may hold only te.compute stages, so write that as a reduction"
        )


def copy_of(source: Tensor, dtype: str) -> Stage:
    axes = tuple(variable(f"i{i}", extent) for i, extent in enumerate(source.shape))
    return Stage(
        (Tensor(source.name, source.shape, dtype),), axes, (cast(load(source, axes), dtype),)
    )


def _read_reductions(body: Any, reader: ExpressionReader) -> list[tuple[Reduction, _Finish | None]]:
    """Read the independent reductions in a `Reduce`, each with what brings in its `init`."""
    axes = []
    for axis in body.axis:
        extent = index.maximum(reader.position(axis.dom.extent), 0)
        axes.append(variable(axis.var.name, extent))
        offset = ZERO if extent is ONE else axes[-1]
        reader.variables[axis.var] = reader.position(axis.dom.min) + offset
    where = reader.value(body.condition)
    sources = [reader.value(source) for source in body.source]
    starts = [reader.value(start) for start in body.init]
    reducer: Reducer = read_reducer(body.combiner, reader)
    kinds = [builtin_kind(reducer, i) for i in range(reducer.arity)]
    if None in kinds:
        return [_started(Reduction(reducer, tuple(axes), tuple(sources), where), starts)]
    parts: list[tuple[Reduction, _Finish | None]] = []
    for i, kind in enumerate(filter(None, kinds)):
        declared, own_start = dtype_of(body.source[i]), reducer.identity[i]
        start = starts[i : i + 1] or ([] if is_neutral(own_start, kind, declared) else [own_start])
        source, counts = reader.stored(body.source[i]), where
        plain = builtin(kind, source.dtype)
        if (
            source.op is Op.SELECT and source.args[2] is plain.identity[0]
        ):  # `where=` by another name
            source, counts = source.args[1], logic.all_of([where, source.args[0]])
        finish = functools.partial(plain.combine, [cast(s, source.dtype) for s in start])
        parts.append((Reduction(plain, tuple(axes), (source,), counts), finish if start else None))
    return parts


def _started(reduction: Reduction, starts: Sequence[Expr]) -> tuple[Reduction, _Finish | None]:
    """Make a reduction by the user's own reducer fold from `starts`, if there are any."""
    reducer = reduction.reducer
    if all(start.op is Op.CONST for start in starts):
        reducer = replace(reducer, identity=tuple(starts) or reducer.identity)
        return replace(reduction, reducer=reducer), None
    if is_log_sum_exp(reducer) and is_neutral(reducer.identity[0], Op.MAX, starts[0].dtype):
        return reduction, functools.partial(reducer.combine, starts)
    sources = (*reduction.sources, *starts, TRUE)
    carried = replace(reduction, reducer=from_start(reducer), sources=sources)
    return carried, lambda totals: [select(totals[-1], totals[i], s) for i, s in enumerate(starts)]
