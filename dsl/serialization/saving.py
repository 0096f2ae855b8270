"""From a declaration to its text."""

import base64
import json
from collections.abc import Iterable, Sequence
from typing import Any

from tvm import te

from opkiln.dsl import marks
from opkiln.dsl.errors import Error, OutOfRangeError, UnsupportedError
from opkiln.dsl.ir.expr import Expr, Tensor, Token, dimension
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import cycles_of
from opkiln.dsl.ir.reductions import Reducer
from opkiln.dsl.ir.rewrite import transform
from opkiln.dsl.ir.values import inside, select
from opkiln.dsl.process import room_to_recurse
from opkiln.dsl.serialization.parsing import FORMAT, MAX_BYTES, MAX_TEXT, PLAIN_FORMAT
from opkiln.dsl.te.declaration import Declaration
from opkiln.dsl.te.reader.ranges import checks_of
from opkiln.dsl.te.reader.stages import StageReader
from opkiln.dsl.te.writer import blank_head


@room_to_recurse()
def dumps(declaration: Declaration) -> tuple[str, bool]:
    """Return the text of `declaration`, and whether it holds every defvjp too."""
    saver = _Saver(declaration)
    inputs = saver.tensors(declaration.inputs)
    outputs = saver.tensors(declaration.outputs)
    stages = saver.new_stages()
    # A defvjp may call its own op, so those that only a defvjp uses are left out.
    gradients = [saver.gradient(custom) for custom in list(saver.customs)]
    data = {
        "format": FORMAT if cycles_of(saver.reader.stages) else PLAIN_FORMAT,
        "inputs": inputs,
        "outputs": [[y, str(t.dtype)] for y, t in zip(outputs, declaration.outputs, strict=True)],
        "single": declaration.single,
        "guards": saver.numbers(declaration.guards),
        "constants": saver.constants(),
        "stages": stages,
        "gradients": gradients + [saver.lost(c) for c in saver.customs[len(gradients) :]],
        "entries": saver.entries,
    }
    text = json.dumps(data, separators=(",", ":"))
    if len(text) > MAX_BYTES:
        raise UnsupportedError(f"the declaration takes over {MAX_BYTES} bytes to store")
    return text, saver.is_whole


class _Saver:
    def __init__(self, declaration: Declaration) -> None:
        self.declaration = declaration
        names = {variable: name for name, variable in declaration.dimensions.items()}

        def dimension_of(variable: Any) -> Expr:
            if variable not in names:
                raise UnsupportedError(f"the variable {variable.name} is no dimension of an input")
            return dimension(names[variable])

        has_float64 = any(str(tensor.dtype) == "float64" for tensor in declaration.inputs)
        self.reader = StageReader(dimension_of, has_float64=has_float64)
        self.entries: list[Any] = []
        self.customs: list[marks.CustomGradient] = []
        self.is_whole = True
        self._marked: dict[marks.CustomGradient, Stage] = {}  # an output of each defvjp
        self._positions: dict[Any, int] = {}
        self._given = set(self.reader.read(declaration.inputs))
        self._saved_stages = 0

    def tensors(self, tensors: Iterable[te.Tensor]) -> list[int]:
        return self.numbers(self.reader.read(tensors))

    def numbers(self, things: Iterable[Any]) -> list[int]:
        return [self._number(thing) for thing in things]

    def new_stages(self) -> list[Any]:
        """Return the stages that have been read since the last time."""
        stages = self.reader.stages[self._saved_stages :]
        self._saved_stages += len(stages)
        return [self._stage(stage) for stage in stages]

    def constants(self) -> list[Any]:
        """Return each captured array's tensor, and its little-endian bytes in base 64."""
        found = filter(None, map(marks.constant_of, list(self.reader.origins.values())))
        arrays = {self.reader.tensor_of(c.placeholder): c.values for c in found}
        for tensor in self.reader.placeholders:
            if tensor not in self._given and tensor not in arrays:
                raise UnsupportedError(f"the placeholder {tensor.name} is no input")
        return [
            [self._number(t), base64.b64encode(a.tobytes()).decode()] for t, a in arrays.items()
        ]

    def gradient(self, custom: marks.CustomGradient) -> dict[str, Any]:
        """Return a defvjp as stages of its own. Those may read the declaration's."""
        blanks = [blank_head(output) for output in custom.outputs]
        heads = self.reader.read(placeholder for placeholder, _ in blanks)
        self._given.update(heads)
        try:
            with self.reader.beside(self._marked[custom]):
                results = custom.pullback([declared for _, declared in blanks])
                numbers = [None if r is None else self.tensors([r])[0] for r in results]
            stages = self.new_stages()
        except Error:
            return self.lost(custom)
        return {
            **self._ends(custom),
            "heads": self.numbers(heads),
            "stages": stages,
            "results": numbers,
        }

    def lost(self, custom: marks.CustomGradient) -> dict[str, Any]:
        self.is_whole = False
        return {**self._ends(custom), "heads": [], "stages": [], "results": None}

    def _ends(self, custom: marks.CustomGradient) -> dict[str, Any]:
        read = self.reader.expression_reader("a shape").position
        outputs = [
            Tensor(y.op.name, tuple(map(read, y.shape)), str(y.dtype)) for y in custom.outputs
        ]
        inputs = self.reader.custom_inputs(self._marked[custom])
        return {"inputs": self.numbers(inputs), "outputs": self.numbers(outputs)}

    def _stage(self, stage: Stage) -> dict[str, Any]:
        if extern := self.reader.extern_of(stage):
            raise UnsupportedError(f"stage {extern.name} is a te.extern, which cannot be stored")
        values = list(stage.values)
        if self.reader.mark(stage, marks.DERIVED_FROM) is not None and _may_leave_range(stage):
            # A gradient may read outside a tensor where the value is unused, and loading checks.
            values = transform(values, _guarded)
        saved: dict[str, Any] = {
            "outputs": self.numbers(stage.outputs),
            "axes": self.numbers(stage.axes),
            "values": self.numbers(values),
        }
        if self.reader.mark(stage, marks.STOP_GRADIENT):
            saved["stops"] = True
        if (axis := self.reader.mark(stage, marks.SCATTER)) is not None:
            saved |= {"scatters_on": int(axis)} if axis else {"scatters": True}
        if required := self.reader.mark(stage, marks.REQUIREMENT):
            condition = self.reader.expression_reader("a requirement").value(required[0])
            saved["requires"] = [self._number(condition), _text(required[1])]
        if custom := self.reader.mark(stage, marks.CUSTOM_GRADIENT):
            self.customs += [custom[0]] if custom[0] not in self.customs else []
            self._marked.setdefault(custom[0], stage)
            saved["gradient"] = [self.customs.index(custom[0]), int(custom[1])]
        return saved

    def _number(self, thing: Expr | Tensor | Token | Reducer) -> int:
        if thing not in self._positions:
            self.entries.append(self._entry(thing))
            self._positions[thing] = len(self.entries) - 1
        return self._positions[thing]

    def _entry(self, thing: Expr | Tensor | Token | Reducer) -> Sequence[Any]:
        if isinstance(thing, Token):
            return "token", _text(thing.name)
        if isinstance(thing, Tensor):
            return "tensor", _text(thing.name), thing.dtype, self.numbers(thing.shape)
        if isinstance(thing, Reducer):
            parts = thing.left, thing.right, thing.results, thing.identity
            return "reducer", *map(self.numbers, parts)
        data = thing.data
        if isinstance(data, Tensor | Token | Reducer):
            data = self._number(data)
        elif thing.op is Op.DIM:
            data = list(self.declaration.dimensions).index(data)
        elif isinstance(data, float):
            data = data.hex()  # JSON has no infinity and no NaN
        return thing.op.label, thing.dtype, self.numbers(thing.args), data


def _may_leave_range(stage: Stage) -> bool:
    try:
        return bool(checks_of(stage))
    except OutOfRangeError:
        return True


def _guarded(e: Expr) -> Expr | None:
    return select(inside(e.args, e.data.shape), e, 0) if e.op is Op.LOAD else None


def _text(text: Any) -> str:
    return "".join(c if c.isprintable() else " " for c in str(text)[:MAX_TEXT])
