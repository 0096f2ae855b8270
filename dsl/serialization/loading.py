"""From a stored text to a function that declares it again in `te`.

What it declares is read and checked as any user's declaration is.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tvm import te

from opkiln.dsl import marks
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError, Error, UnsupportedError
from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import TRUE, Expr, Tensor
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import in_units
from opkiln.dsl.ir.rewrite import transform
from opkiln.dsl.ir.show import show, show_shape
from opkiln.dsl.process import room_to_recurse
from opkiln.dsl.serialization.parsing import MAX_TEXT, Gradient, Marked, Stored, parse
from opkiln.dsl.te.trace import declaring
from opkiln.dsl.te.writer import Dimensions, Writer


def loads(text: str, name: str) -> Callable[..., Any]:
    """Return the function of `te.Tensor`s that `text` stands for."""
    name = "".join(filter(str.isprintable, name[:MAX_TEXT]))
    stored = parse(text, name)

    def declare(*inputs: te.Tensor) -> Any:
        with _writing(name):
            outputs = _Loader(stored, name, inputs).outputs()
        return outputs[0] if stored.single else tuple(outputs)

    declare.__name__ = name
    return declare


@contextlib.contextmanager
def _writing(name: str) -> Iterator[None]:
    try:
        with room_to_recurse(), declaring(None):
            yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # TVM refuses it, or its parts do not fit each other
        raise ArgumentError(
            f"the stored declaration of {name!r} is damaged: {error!r:.200}"
        ) from error


class _Loader:
    def __init__(self, stored: Stored, name: str, inputs: Sequence[te.Tensor]) -> None:
        self.stored, self.name = stored, name
        kinds = [(str(x.dtype), x.ndim) for x in inputs]
        if kinds != [(x.dtype, len(x.shape)) for x in stored.inputs]:
            raise ArgumentTypeError(f"{self._purpose}, but got the dtypes and ranks {kinds}")
        dimensions = Dimensions()
        read = dimensions.reader(inputs).expression_reader("a size").position
        self.sizes: dict[Expr, Expr] = {}
        self.conditions = []
        for own, given in zip(stored.inputs, inputs, strict=True):
            for size, actual in zip(own.shape, map(read, given.shape), strict=True):
                expected = self.sizes.setdefault(size, actual) if size.op is Op.DIM else size
                self.conditions.append(logic.is_zero(expected - actual))
        tensors = dict(zip(stored.inputs, inputs, strict=True))
        tensors |= {tensor: marks.constant(values) for tensor, values in stored.constants.items()}
        self.writer = Writer(tensors, dimensions.variables, [])
        self.gradients: dict[int, marks.CustomGradient] = {}

    def outputs(self) -> list[te.Tensor]:
        sources = self._write(self.stored.stages)
        holds = logic.all_of([*self.conditions, *self._sized(self.stored.guards)])
        if holds is not TRUE:
            first = self.writer.tensors[self.stored.outputs[0][0]]
            sources.append(marks.require(first, self.writer.expression(holds), self._purpose))
        # Naming every stage keeps the checks and requirements of those that nothing reads.
        self.writer.sources = sources
        return [self.writer.like(y, self._model(y, t), y.name) for y, t in self.stored.outputs]

    @property
    def _purpose(self) -> str:
        inputs = ", ".join(f"{x.dtype}{show_shape(x.shape)}" for x in self.stored.inputs)
        guards = "".join(f", where {show(guard)}" for guard in self.stored.guards)
        return f"{self.name} was saved for the inputs {inputs}{guards}"

    def _sized(self, roots: Iterable[Expr]) -> list[Expr]:
        """Return `roots` with the sizes of the given inputs for the stored dimensions."""
        return transform(roots, self.sizes.get)

    def _model(self, tensor: Tensor, dtype: str) -> te.Tensor:
        shape = [self.writer.expression(size) for size in self._sized(tensor.shape)]
        return te.placeholder(shape, dtype, tensor.name)

    def _write(self, stages: Sequence[Marked]) -> list[te.Tensor]:
        sized = {
            Stage(
                m.stage.outputs,
                tuple(self._sized(m.stage.axes)),
                tuple(self._sized(m.stage.values)),
            ): m
            for m in stages
        }
        for unit in in_units(list(sized)):
            if isinstance(unit, Stage):
                self._write_stage(sized[unit], unit)
            else:
                self.writer.write_scan(
                    unit, lambda own, stage: self._write_stage(sized[own], stage)
                )
        return [self.writer.tensors[stage.outputs[0]] for stage in sized]

    def _write_stage(self, marked: Marked, stage: Stage) -> None:
        attrs: dict[str, Any] = {marks.STOP_GRADIENT: True} if marked.stops else {}
        attrs |= {} if marked.scattered is None else {marks.SCATTER: marked.scattered}
        if marked.requires:
            (condition,) = self._sized(marked.requires[:1])
            attrs[marks.REQUIREMENT] = [self.writer.expression(condition), marked.requires[1]]
        if marked.gradient:
            which, output = marked.gradient
            attrs[marks.CUSTOM_GRADIENT] = [self._gradient(which), output]
        self.writer.rewrite(stage, attrs)

    def _gradient(self, which: int) -> marks.CustomGradient:
        if which not in self.gradients:
            stored = self.stored.gradients[which]
            self.gradients[which] = marks.CustomGradient(
                [self.writer.tensors[x] for x in stored.inputs],
                [self._model(y, y.dtype) for y in stored.outputs],
                lambda heads: self._pull_back(stored, heads),
            )
        return self.gradients[which]

    def _pull_back(self, gradient: Gradient, heads: Sequence[te.Tensor]) -> list[te.Tensor | None]:
        if gradient.results is None:
            raise UnsupportedError(
                f"{self.name} has a defvjp that could not be saved with it, so it has no gradient "
                "in this process"
            )
        with _writing(self.name):
            self.writer.tensors.update(zip(gradient.heads, heads, strict=True))
            self._write(gradient.stages)
            return [None if t is None else self.writer.tensors[t] for t in gradient.results]
