"""From `te` operations to stages. Each stage is a plain map, or the results of one reduction."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tvm import te, tirx

from opkiln.dsl import marks
from opkiln.dsl.depth import MAX_STAGES
from opkiln.dsl.errors import NO_SCAN, UnsupportedError
from opkiln.dsl.graph import Stage
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, Tensor, variable
from opkiln.dsl.ir.reductions import Reducer, Reduction, builtin
from opkiln.dsl.ir.values import cast, load, working_dtype
from opkiln.dsl.reader.expressions import ExpressionReader, dtype_of, tensors_read
from opkiln.dsl.reader.externs import Extern
from opkiln.dsl.reader.reducers import builtin_kind, is_associative, is_neutral, read_reducer


class StageReader:
    """Reads tensors and all that they depend on. Intermediates get their working dtype."""

    def __init__(self, dimension_of: Callable[[Any], Expr]) -> None:
        self.dimension_of = dimension_of
        self.stages: list[Stage] = []
        self.placeholders: list[Tensor] = []
        self.origins: dict[Tensor, te.Tensor] = {}
        self.operations: dict[Stage, Any] = {}  # the te operation that each stage is part of
        # Each te.extern, as yet with the inputs that it has before they are stored.
        self.externs: dict[Any, Extern] = {}
        self._tensors: dict[Any, Sequence[Tensor]] = {}

    def tensor_of(self, tensor: te.Tensor) -> Tensor:
        """A tensor that has been read."""
        return self._tensors[tensor.op][tensor.value_index]

    def mark(self, stage: Stage, key: str) -> Any:
        operation = self.operations.get(stage)
        return None if operation is None else marks.mark_of(operation.output(0), key)

    def extern_of(self, stage: Stage) -> Extern | None:
        """The extern that wrote what `stage` copies."""
        return self.externs.get(self.operations.get(stage))

    def read(self, tensors: Iterable[te.Tensor]) -> list[Tensor]:
        tensors = list(tensors)
        stack = [(tensor.op, False) for tensor in reversed(tensors)]
        while stack:
            operation, is_ready = stack.pop()
            if operation in self._tensors:
                continue
            if is_ready:
                self._tensors[operation] = made = self._read_operation(operation)
                self.origins.update({t: operation.output(i) for i, t in enumerate(made)})
            else:
                stack.append((operation, True))
                stack += [(tensor.op, False) for tensor in reversed(_predecessors(operation))]
            if len(self._tensors) > MAX_STAGES or len(stack) > 4 * MAX_STAGES:
                raise UnsupportedError(
                    f"the declaration has over {MAX_STAGES} stages, the most allowed; "
                    "build it as several kernels"
                )
        return [self.tensor_of(tensor) for tensor in tensors]

    def expression_reader(self, name: str, *, rounds: bool = True) -> ExpressionReader:
        return ExpressionReader(name, self.tensor_of, self.dimension_of, rounds=rounds)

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
            return add_stage([reader.value(body) for body in operation.body])
        here = [reader.variables[axis.var] for axis in operation.axis]
        results: list[Tensor] = []
        for reduction, starts in _read_reductions(operation.body[0], reader):
            totals = add_stage(reduction.results())
            if starts:
                totals = add_stage(
                    reduction.reducer.combine(starts, [load(t, here) for t in totals])
                )
            results += totals
        return [results[body.value_index] for body in operation.body]

    def _read_extern(self, operation: Any, reader: ExpressionReader) -> Sequence[Tensor]:
        """Other stages read a copy of each output, which has the working dtype."""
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


def _predecessors(operation: Any) -> list[te.Tensor]:
    if isinstance(operation, te.PlaceholderOp):
        return []
    if isinstance(operation, te.ScanOp):
        raise UnsupportedError(f"stage {operation.name} is {NO_SCAN}")
    if isinstance(operation, te.ExternOp):
        return list(operation.inputs)
    if not isinstance(operation, te.ComputeOp):
        raise UnsupportedError(
            f"stage {operation.name} is a {type(operation).__name__}; use te.compute"
        )
    first = operation.output(0)
    custom = marks.mark_of(first, marks.CUSTOM_GRADIENT)
    return [
        *(marks.mark_of(first, marks.DERIVED_FROM) or ()),
        *(custom[0].inputs if custom else ()),
        *tensors_read(operation.name, list(operation.body)),
    ]


def _read_reductions(body: Any, reader: ExpressionReader) -> list[tuple[Reduction, list[Expr]]]:
    """The independent reductions in a `Reduce`, each with the values to start from, if any."""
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
        if starts and not is_associative(reducer):
            raise UnsupportedError(
                f"stage {reader.stage} gives init= to a reducer that is not associative; "
                "make the starting value the reducer's identity"
            )
        return [(Reduction(reducer, tuple(axes), tuple(sources), where), starts)]
    parts = []
    for i, kind in enumerate(map(str, kinds)):
        declared, own_start = dtype_of(body.source[i]), reducer.identity[i]
        start = starts[i : i + 1] or ([] if is_neutral(own_start, kind, declared) else [own_start])
        plain = builtin(kind, working_dtype(declared))
        source, counts = sources[i], where
        if (
            source.op == "select" and source.args[2] is plain.identity[0]
        ):  # `where=` by another name
            source, counts = source.args[1], logic.all_of([where, source.args[0]])
        parts.append((Reduction(plain, tuple(axes), (source,), counts), start))
    return parts
