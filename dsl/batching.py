"""Give a declaration a batch axis: each stage that depends on a batched input gains one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te

from opkiln.dsl import marks
from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.ir.expr import Expr, Tensor, node, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import Recurrence, in_units, stages_of
from opkiln.dsl.ir.rewrite import transform
from opkiln.dsl.process import room_to_recurse
from opkiln.dsl.te.nodes import follow_dependence
from opkiln.dsl.te.trace import as_outputs, declaring
from opkiln.dsl.te.writer import Dimensions, Writer, blank_head


def map_over_batch(
    fn: Callable[..., Any], tensors: Sequence[te.Tensor], is_batched: Sequence[bool]
) -> Any:
    """Declare `fn` for each element along the first axis of the tensors that are batched.

    Every output has the batch as its first axis.
    """
    pairs = list(zip(tensors, is_batched, strict=True))
    elements = [te.placeholder(t.shape[1:], t.dtype, t.op.name) if b else t for t, b in pairs]
    result = fn(*elements)
    with room_to_recurse(), declaring(None):
        batch = _Batch(tensors, next(t.shape[0] for t, batched in pairs if batched))
        for element, (tensor, batched) in zip(elements, pairs, strict=True):
            if batched:
                batch.bind(element, tensor, 0)
        outputs = [batch.broadcast(output) for output in as_outputs(fn, result)]
    return outputs[0] if isinstance(result, te.Tensor) else tuple(outputs)


class _Batch:
    """Writes the stages of one element again, for all of them.

    The batch is the first axis, or the second in the step of a scan, where time is the first.
    """

    def __init__(self, given: Sequence[te.Tensor], size: Any) -> None:
        dimensions = Dimensions()
        self.reader = dimensions.reader(given)
        self.size, self.extent = size, self.reader.expression_reader("the batch").position(size)
        self.writer = Writer({}, dimensions.variables, [])
        self.batched: dict[Tensor, int] = {}  # each that is written with the batch, and its axis
        self.is_changed: dict[Any, bool] = {}  # whether each operation needs a bound placeholder
        self.gradients: dict[marks.CustomGradient, marks.CustomGradient] = {}
        self.done = 0
        self.written: list[te.Tensor] = []

    def bind(self, element: te.Tensor, whole: te.Tensor, axis: int | None) -> None:
        """Let `whole`, which has the batch on `axis`, stand for the placeholder `element`."""
        (tensor,) = self.reader.read([element])
        self.writer.tensors[tensor] = whole
        self.batched |= {} if axis is None else {tensor: axis}
        self.is_changed[element.op] = True

    def broadcast(self, element: te.Tensor, axis: int = 0) -> te.Tensor:
        """Return `element` for the whole batch, which is on `axis`."""
        tensor = self._write(element, axis)
        source, own = self.writer.tensors[tensor], self.batched.get(tensor)

        def value(*i: Any) -> Any:
            rest = [*i[:axis], *i[axis + 1 :]]
            return source(*(rest if own is None else _with(i[axis], own, rest))).astype(
                element.dtype
            )

        # Naming every stage keeps the checks and requirements of those that nothing reads.
        attrs = {marks.DERIVED_FROM: self.written, marks.EXACT: True}
        shape = _with(self.size, axis, list(element.shape))
        return te.compute(shape, value, name=element.op.name, attrs=attrs)

    def _write(self, element: te.Tensor, axis: int) -> Tensor:
        """Write all that `element` depends on."""
        (tensor,) = self.reader.read([element])
        follow_dependence([element], self.is_changed)
        self._write_new_stages(axis)
        return tensor

    def _write_new_stages(self, axis: int) -> None:
        while True:
            for placeholder in self.reader.placeholders:
                self.writer.tensors.setdefault(placeholder, self.reader.origins[placeholder])
            stages, self.done = self.reader.stages[self.done :], len(self.reader.stages)
            if not stages:
                return
            for unit in in_units(stages):
                self._write_unit(unit, axis)

    def _write_unit(self, unit: Stage | Recurrence, axis: int) -> None:
        stages = stages_of(unit)
        scan = self.reader.scans.get(stages[0])
        operation = scan.operation if scan else self.reader.operations[stages[0]]
        is_batched = any(
            tensor in self.batched for stage in stages for tensor in self._reads(stage)
        )
        if not (is_batched or self.is_changed.get(operation)):
            self._keep(stages)
            return
        if extern := self.reader.extern_of(stages[0]):
            raise UnsupportedError(
                f"stage {extern.name} is a te.extern, which cannot be given a batch axis; "
                "write it with te.compute, or let it take the whole batch"
            )
        outputs = [tensor for stage in stages for tensor in stage.outputs]
        if is_batched:
            axis = 1 if scan else min(axis, len(stages[0].axes))
            self.batched |= dict.fromkeys(outputs, axis)
        widened = tuple(map(self._widened, stages))
        originals = dict(zip(widened, stages, strict=True))

        def write(own: Stage, stage: Stage) -> None:
            self.writer.rewrite(stage, self._attrs(originals[own]))

        if isinstance(unit, Recurrence):
            self.writer.write_scan(Recurrence(widened), write)
        else:
            write(widened[0], widened[0])
        self.written.append(self.writer.tensors[outputs[0]])

    def _reads(self, stage: Stage) -> set[Tensor]:
        is_custom = self.reader.mark(stage, marks.CUSTOM_GRADIENT)
        return {*stage.reads, *(self.reader.custom_inputs(stage) if is_custom else ())}

    def _keep(self, stages: Sequence[Stage]) -> None:
        """Use stages as they were declared, so that what the function captures is computed once."""
        origins = self.reader.origins
        self.writer.tensors |= {t: origins[t] for s in stages for t in s.outputs if t in origins}
        for stage in stages:
            if any(tensor not in origins for tensor in stage.outputs):
                self.writer.write(stage)  # a part of a te operation
            self.written.append(self.writer.tensors[stage.outputs[0]])

    def _attrs(self, stage: Stage) -> dict[str, Any]:
        attrs = dict(self.reader.operations[stage].attrs or {})
        attrs.pop(marks.EXACT, None)  # rounding is explicit in what was read
        if marks.DERIVED_FROM in attrs:
            attrs[marks.DERIVED_FROM] = []
        if marks.SCATTER in attrs and stage.outputs[0] in self.batched:
            own = int(attrs[marks.SCATTER])
            attrs[marks.SCATTER] = own + (self.batched[stage.outputs[0]] <= own)
        if custom := attrs.get(marks.CUSTOM_GRADIENT):
            attrs[marks.CUSTOM_GRADIENT] = [self._gradient(custom[0], stage), custom[1]]
        return attrs

    def _widened(self, stage: Stage) -> Stage:
        if stage.outputs[0] not in self.batched:
            return stage
        b = variable("batch", self.extent)
        axes = _with(b, self.batched[stage.outputs[0]], stage.axes)
        values = transform(stage.values, functools.partial(self._indexed, b))
        return Stage(stage.outputs, tuple(axes), tuple(values))

    def _indexed(self, b: Expr, e: Expr) -> Expr | None:
        if e.op is not Op.LOAD or e.data not in self.batched:
            return None
        return node(Op.LOAD, e.dtype, tuple(_with(b, self.batched[e.data], e.args)), e.data)

    def _gradient(self, custom: marks.CustomGradient, stage: Stage) -> marks.CustomGradient:
        """Return `custom` for the batch. An input that all elements share gets their sum."""
        if custom in self.gradients:
            return self.gradients[custom]
        inputs, axis = self.reader.custom_inputs(stage), self.batched.get(stage.outputs[0])

        def pullback(heads: Sequence[te.Tensor]) -> list[te.Tensor | None]:
            self.written = []  # the forward stages may be a scan's step, which no gradient can name
            blanks = [blank_head(output) for output in custom.outputs]
            for (placeholder, _), head in zip(blanks, heads, strict=True):
                self.bind(placeholder, head, axis)
            gradients = custom.pullback([declared for _, declared in blanks])
            with self.reader.beside(stage):
                return [
                    None if gradient is None else self._gradient_of(x, gradient, axis)
                    for x, gradient in zip(inputs, gradients, strict=True)
                ]

        # Only the shapes and dtypes of the outputs matter to a pass over the batch.
        outputs = [
            te.placeholder(
                y.shape if axis is None else _with(self.size, axis, list(y.shape)),
                y.dtype,
                y.op.name,
            )
            for y in custom.outputs
        ]
        wholes = [self.writer.tensors[x] for x in inputs]
        return self.gradients.setdefault(custom, marks.CustomGradient(wholes, outputs, pullback))

    def _gradient_of(self, x: Tensor, element: te.Tensor, axis: int | None) -> te.Tensor:
        tensor = self._write(element, axis or 0)
        if axis is None:
            return self.writer.tensors[tensor]
        each = self.broadcast(element, self.batched.get(x, 0))
        if x in self.batched:
            return each
        b = te.reduce_axis((0, self.size), "batch")
        return te.compute(element.shape, lambda *i: te.sum(each(b, *i), b), each.op.name)


def _with(item: Any, place: int, items: Sequence[Any]) -> list[Any]:
    return [*items[:place], item, *items[place:]]
