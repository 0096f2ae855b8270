"""Give a declaration a batch axis: each stage that depends on a batched input gains one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tvm import te

from opkiln.dsl import marks
from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.ir.expr import Expr, Tensor, node, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, reduce
from opkiln.dsl.ir.rewrite import transform
from opkiln.dsl.process import room_to_recurse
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
                batch.bind(element, tensor, batched)
        outputs = [batch.broadcast(output) for output in as_outputs(fn, result)]
    return outputs[0] if isinstance(result, te.Tensor) else tuple(outputs)


class _Batch:
    """Writes the stages of one element again, for all of them."""

    def __init__(self, given: Sequence[te.Tensor], size: Any) -> None:
        dimensions = Dimensions()
        self.reader = dimensions.reader(given)
        self.reader.read(given)
        self.size, self.extent = size, self.reader.expression_reader("the batch").position(size)
        self.writer = Writer(dict(self.reader.origins), dimensions.variables, [])
        self.batched: set[Tensor] = set()  # those that are written with the batch axis
        self.gradients: dict[marks.CustomGradient, marks.CustomGradient] = {}
        self.done = len(self.reader.stages)
        self.written: list[te.Tensor] = []

    def bind(self, element: te.Tensor, whole: te.Tensor, is_batched: bool) -> None:
        """Let `whole` stand for the placeholder `element`."""
        (tensor,) = self.reader.read([element])
        self.writer.tensors[tensor] = whole
        self.batched |= {tensor} if is_batched else set()

    def broadcast(self, element: te.Tensor) -> te.Tensor:
        """Return `element` for the whole batch, which is its first axis."""
        tensor = self._write(element)
        source, first = self.writer.tensors[tensor], 0 if tensor in self.batched else 1

        def value(*i: Any) -> Any:
            return source(*i[first:]).astype(element.dtype)

        # Naming every stage keeps the checks and requirements of those that nothing reads.
        attrs = {marks.DERIVED_FROM: self.written, marks.EXACT: True}
        shape = [self.size, *element.shape]
        return te.compute(shape, value, name=element.op.name, attrs=attrs)

    def _write(self, element: te.Tensor) -> Tensor:
        """Write all that `element` depends on."""
        (tensor,) = self.reader.read([element])
        for placeholder in self.reader.placeholders:
            self.writer.tensors.setdefault(placeholder, self.reader.origins[placeholder])
        while self.done < len(self.reader.stages):
            self.done += 1
            self._write_stage(self.reader.stages[self.done - 1])
        return tensor

    def _write_stage(self, stage: Stage) -> None:
        if extern := self.reader.extern_of(stage):
            if not self.batched.isdisjoint(extern.inputs):
                raise UnsupportedError(
                    f"stage {extern.name} is a te.extern, which cannot be given a batch axis; "
                    "write it with te.compute, or let it take the whole batch"
                )
            self.writer.tensors |= {t: self.reader.origins[t] for t in stage.outputs}
            return
        attrs = dict(self.reader.operations[stage].attrs or {})
        attrs.pop(marks.EXACT, None)  # rounding is explicit in what was read
        if marks.DERIVED_FROM in attrs:
            attrs[marks.DERIVED_FROM] = []
        reads = set(stage.reads)
        if custom := attrs.get(marks.CUSTOM_GRADIENT):
            reads.update(self.reader.read(custom[0].inputs))
            attrs[marks.CUSTOM_GRADIENT] = [self._gradient(custom[0]), custom[1]]
        if not self.batched.isdisjoint(reads):
            b = variable("batch", self.extent)
            values = tuple(transform(stage.values, functools.partial(self._indexed, b)))
            if attrs.pop(marks.SCATTER, None):
                self._add(_over_the_batch(stage, values[0], b), {marks.SCATTER: True})
            self.batched.update(stage.outputs)
            stage = Stage(stage.outputs, (b, *stage.axes), values)
        self._add(stage, attrs)

    def _add(self, stage: Stage, attrs: dict[str, Any]) -> None:
        self.writer.rewrite(stage, attrs)
        self.written.append(self.writer.tensors[stage.outputs[0]])

    def _indexed(self, b: Expr, e: Expr) -> Expr | None:
        is_batched = e.op is Op.LOAD and e.data in self.batched
        return node(Op.LOAD, e.dtype, (b, *e.args), e.data) if is_batched else None

    def _gradient(self, custom: marks.CustomGradient) -> marks.CustomGradient:
        """Return `custom` for the batch. An input that all elements share gets their sum."""
        if custom in self.gradients:
            return self.gradients[custom]
        inputs = self.reader.read(custom.inputs)
        is_batched = not self.batched.isdisjoint(inputs)

        def pullback(heads: Sequence[te.Tensor]) -> list[te.Tensor | None]:
            blanks = [blank_head(output) for output in custom.outputs]
            for (placeholder, _), head in zip(blanks, heads, strict=True):
                self.bind(placeholder, head, is_batched)
            gradients = custom.pullback([declared for _, declared in blanks])
            return [
                None if gradient is None else self._gradient_of(x, gradient, is_batched)
                for x, gradient in zip(inputs, gradients, strict=True)
            ]

        # Only the shapes and dtypes of the outputs matter to a pass over the batch.
        lead = [self.size] if is_batched else []
        outputs = [te.placeholder([*lead, *y.shape], y.dtype, y.op.name) for y in custom.outputs]
        wholes = [self.writer.tensors[x] for x in inputs]
        return self.gradients.setdefault(custom, marks.CustomGradient(wholes, outputs, pullback))

    def _gradient_of(self, x: Tensor, element: te.Tensor, is_batched: bool) -> te.Tensor:
        if not is_batched:
            return self.writer.tensors[self._write(element)]
        each = self.broadcast(element)
        if x in self.batched:
            return each
        b = te.reduce_axis((0, self.size), "batch")
        return te.compute(element.shape, lambda *i: te.sum(each(b, *i), b), each.op.name)


def _over_the_batch(scatter: Stage, value: Expr, b: Expr) -> Stage:
    """Return a scatter of the whole batch into one output. Nothing reads it.

    It checks the indices, which only a scatter along its first axis does.
    """
    if value.op is Op.RESULT:
        reduction = Reduction.of(value)
        total = replace(reduction, axes=(b, *reduction.axes)).results()[0]
    else:
        total = reduce(Op.MAX, value, [b])
    model = scatter.outputs[0]
    return Stage((Tensor(model.name, model.shape, total.dtype),), scatter.axes, (total,))
