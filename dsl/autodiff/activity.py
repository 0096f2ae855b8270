"""Activity analysis: which values vary with the inputs that are being differentiated."""

from collections.abc import Iterable

from opkiln.dsl import marks
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.ir.expr import Expr, Tensor, walk
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import Recurrence, stages_of
from opkiln.dsl.te.reader.stages import StageReader


class Activity:
    """What `inputs` reach through `units`. `tensors` are the floating ones."""

    def __init__(
        self, reader: StageReader, units: Iterable[Stage | Recurrence], inputs: Iterable[Tensor]
    ) -> None:
        self._reader = reader
        self.tensors = set(inputs)
        self._bits: set[Tensor | Expr] = set()  # integers made from the bits of an active value
        for unit in units:
            self._follow(unit)

    def reaches(self, part: Stage | Expr) -> bool:
        return not (self.tensors.isdisjoint(part.reads) and self._bits.isdisjoint(part.reads))

    def is_active(self, e: Expr) -> bool:
        """Return whether a derivative passes through `e`, or raise if none can."""
        if e in self._bits:
            raise UnsupportedError(
                "the gradient passes through reinterpret, whose bits have no derivative; put its "
                "operand behind ops.stop_gradient, or give the operator a defvjp"
            )
        return self.reaches(e)

    def _follow(self, unit: Stage | Recurrence) -> None:
        known = len(self.tensors) + len(self._bits)
        for stage in stages_of(unit):
            self._follow_values(stage)
            self._follow_bits(stage)
        if isinstance(unit, Recurrence) and len(self.tensors) + len(self._bits) > known:
            self._follow(unit)

    def _follow_values(self, stage: Stage) -> None:
        reader, extern = self._reader, self._reader.extern_of(stage)
        reads = extern.inputs if extern else stage.reads
        if reader.mark(stage, marks.CUSTOM_GRADIENT):
            reads = tuple(reader.custom_inputs(stage))
        if not self.tensors.isdisjoint(reads) and not reader.mark(stage, marks.STOP_GRADIENT):
            self.tensors.update(tensor for tensor in stage.outputs if tensor.dtype in FLOATS)

    def _follow_bits(self, stage: Stage) -> None:
        """Note the values that hold an active value's bits, or a float made straight from those."""
        if self._reader.mark(stage, marks.STOP_GRADIENT):
            return
        for e in walk(*stage.values):
            is_opened = e.op is Op.REINTERPRET and e.args[0].dtype in FLOATS
            parts = [e.data] if e.op is Op.LOAD else [a for a in e.args if a.dtype not in FLOATS]
            if (is_opened and not self.tensors.isdisjoint(e.reads)) or (
                e.dtype != "bool" and not self._bits.isdisjoint(parts)
            ):
                self._bits.add(e)
        for tensor, value in zip(stage.outputs, stage.values, strict=True):
            if value in self._bits and tensor.dtype not in FLOATS:
                self._bits.add(tensor)
            elif tensor.dtype in FLOATS and not self._bits.isdisjoint(value.reads):
                self.tensors.add(tensor)
