"""From `te` operations to stages. Each stage is a plain map, or the results of one reduction."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tvm import te, tirx

from opkiln.dsl import marks
from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ONE, TRUE, ZERO, Expr, Tensor, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reducer, Reduction, builtin
from opkiln.dsl.ir.values import cast, load, select, working_dtype
from opkiln.dsl.te.nodes import dtype_of, operations_in_order, tensors_read
from opkiln.dsl.te.reader.expressions import ExpressionReader
from opkiln.dsl.te.reader.externs import Extern
from opkiln.dsl.te.reader.reducers import (
    builtin_kind,
    from_start,
    is_log_sum_exp,
    is_neutral,
    read_reducer,
)

# From the totals of a reduction to its results.
_Finish = Callable[[Sequence[Expr]], Sequence[Expr]]


class StageReader:
    """Reads tensors and all that they depend on. Intermediates get their working dtype."""

    def __init__(self, dimension_of: Callable[[Any], Expr], *, has_float64: bool) -> None:
        self.dimension_of, self.has_float64 = dimension_of, has_float64
        self.stages: list[Stage] = []
        self.placeholders: list[Tensor] = []
        self.origins: dict[Tensor, te.Tensor] = {}
        self.operations: dict[Stage, Any] = {}  # the te operation that each stage is part of
        # Each te.extern, as yet with the inputs that it has before they are stored.
        self.externs: dict[Any, Extern] = {}
        self._tensors: dict[Any, Sequence[Tensor]] = {}

    def tensor_of(self, tensor: te.Tensor) -> Tensor:
        """Return our tensor for one of te's that has been read."""
        return self._tensors[tensor.op][tensor.value_index]

    def mark(self, stage: Stage, key: str) -> Any:
        operation = self.operations.get(stage)
        return None if operation is None else marks.mark_of(operation.output(0), key)

    def extern_of(self, stage: Stage) -> Extern | None:
        """Return the extern that wrote what `stage` copies."""
        return self.externs.get(self.operations.get(stage))

    def read(self, tensors: Iterable[te.Tensor]) -> list[Tensor]:
        tensors = list(tensors)
        for operation in operations_in_order(tensors, self._tensors):
            self._tensors[operation] = made = self._read_operation(operation)
            self.origins.update({t: operation.output(i) for i, t in enumerate(made)})
        return [self.tensor_of(tensor) for tensor in tensors]

    def expression_reader(self, name: str, *, rounds: bool = True) -> ExpressionReader:
        return ExpressionReader(
            name, self.tensor_of, self.dimension_of, rounds=rounds, has_float64=self.has_float64
        )

    def _read_operation(self, operation: Any) -> Sequence[Tensor]:
        first = operation.output(0)
        reader = self.expression_reader(
            operation.name, rounds=not marks.mark_of(first, marks.EXACT)
        )
        if any(tensors_read(operation.name, [size]) for size in first.shape):
            raise UnsupportedError(
                f"the shape of {operation.name} depends on data; give it a bound that follows "
                "from the inputs' shapes, and mask what lies beyond"
            )
        shape = tuple(reader.position(size) for size in first.shape)
        if isinstance(operation, te.PlaceholderOp):
            self.placeholders.append(Tensor(operation.name, shape, str(first.dtype)))
            return self.placeholders[-1:]
        if isinstance(operation, te.ExternOp):
            return self._read_extern(operation, reader)
        axes = tuple(variable(a.var.name, n) for a, n in zip(operation.axis, shape, strict=True))
        for axis, own in zip(operation.axis, axes, strict=True):
            reader.variables[axis.var] = ZERO if own.extent is ONE else own

        def add_stage(values: Sequence[Expr]) -> list[Tensor]:
            outputs = [Tensor(operation.name, shape, value.dtype) for value in values]
            self.stages.append(Stage(tuple(outputs), axes, tuple(values)))
            self.operations[self.stages[-1]] = operation
            return outputs

        if not isinstance(operation.body[0], tirx.Reduce):
            return add_stage([reader.stored(body) for body in operation.body])
        here = [reader.variables[axis.var] for axis in operation.axis]
        results: list[Tensor] = []
        for reduction, finish in _read_reductions(operation.body[0], reader):
            totals = add_stage(reduction.results())
            results += add_stage(finish([load(t, here) for t in totals])) if finish else totals
        return [results[body.value_index] for body in operation.body]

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
