"""The walk over the stages, from the outputs back to the inputs."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tvm import te

from opkiln.dsl import marks
from opkiln.dsl.autodiff.activity import Activity
from opkiln.dsl.autodiff.adjoints import Adjoint
from opkiln.dsl.autodiff.backlog import Backlog
from opkiln.dsl.autodiff.backprop import Seed, backpropagate
from opkiln.dsl.autodiff.carries import Carries
from opkiln.dsl.autodiff.inversion import Contribution
from opkiln.dsl.autodiff.reducers import seeds_of
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ONE, TRUE, ZERO, Expr, Tensor, dimension, walk
from opkiln.dsl.ir.graph import Stage, needed_stages
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import Recurrence, flattened, in_units
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.dsl.ir.show import show_shape
from opkiln.dsl.ir.values import cast, const, is_nan, load, select, working_dtype
from opkiln.dsl.process import room_to_recurse
from opkiln.dsl.te.reader.stages import StageReader
from opkiln.dsl.te.trace import declaring
from opkiln.dsl.te.tracing.state import TRACE
from opkiln.dsl.te.writer import Writer, blank_head

Tensors: TypeAlias = te.Tensor | Sequence[te.Tensor]


@room_to_recurse()
def differentiate(output: Tensors, inputs: Tensors, head: Tensors) -> list[te.Tensor]:
    """Return the vector-Jacobian product: the gradient of `sum(output * head)` for each input.

    `output` and `head` may be lists of the same length.
    """
    outputs, heads = _as_list("output", output), _as_list("head", head)
    if len(outputs) != len(heads):
        raise ArgumentError(
            f"there are {len(outputs)} outputs and {len(heads)} heads; give one each"
        )
    with declaring(None):
        return ReversePass(outputs, _as_list("inputs", inputs)).gradients(heads)


def _as_list(name: str, tensors: Any) -> list[te.Tensor]:
    listed = (
        [tensors]
        if isinstance(tensors, te.Tensor) or not isinstance(tensors, Sequence)
        else list(tensors)
    )
    for tensor in listed:
        if not isinstance(tensor, te.Tensor):
            raise ArgumentTypeError(
                f"{name} holds {tensor!r}; it must be a te.Tensor or a list of them"
            )
        if str(tensor.dtype) not in FLOATS:
            raise ArgumentTypeError(
                f"{name} holds {tensor.op.name}, of dtype {tensor.dtype}; "
                "only floating tensors have gradients"
            )
    return listed


class ReversePass:
    """The stages behind `outputs`, and which of their tensors vary with `inputs`."""

    def __init__(self, outputs: list[te.Tensor], inputs: list[te.Tensor]) -> None:
        self.outputs, self.inputs = outputs, inputs
        self.names: dict[Any, str] = {}
        self.variables: dict[str, Any] = {}
        trace = TRACE.get()
        has_float64 = trace.has_float64 if trace else any(str(x.dtype) == "float64" for x in inputs)
        self.reader = StageReader(self._dimension_of, has_float64=has_float64)
        self.reader.read([*inputs, *outputs])
        self.writer = Writer(self.reader.origins, self.variables, outputs)
        self.backlog = Backlog(self.writer)
        self.units = in_units(self._forward_stages())
        self.forward = flattened(self.units)
        self.adjoints: dict[Tensor, Adjoint] = {}
        self.totals: dict[Tensor, Tensor | None] = {}
        self.handwritten: set[Tensor] = set()  # by a defvjp in a scan's step
        self.activity = Activity(self.reader, self.units, self.reader.read(inputs))
        self.active = self.activity.tensors
        self._carries: Carries | None = None  # of the recurrence that is being differentiated
        self._passed: set[Tensor] = set()  # those of the recurrences that have been
        self._first_of_custom = {self._custom(stage): stage for stage in reversed(self.forward)}

    def gradients(self, heads: Sequence[te.Tensor | None]) -> list[te.Tensor]:
        for output, head in zip(self.outputs, heads, strict=True):
            if head is not None:
                self._receive(output, head, "the head")
        for unit in reversed(self.units):
            if isinstance(unit, Recurrence):
                self._reverse_recurrence(unit)
            else:
                self._reverse_stage(unit)
        return [
            self.writer.like(self._total(self.reader.tensor_of(x)), x, f"d_{x.op.name}")
            for x in self.inputs
        ]

    def _reverse_stage(self, stage: Stage) -> None:
        if custom := self._custom(stage):
            if self._first_of_custom[custom] is stage:
                self._pull_back(custom, stage)
        elif extern := self.reader.extern_of(stage):
            adjoint = self._adjoint(stage.outputs[0])
            if (adjoint.dense or adjoint.sparse) and not self.active.isdisjoint(extern.inputs):
                raise UnsupportedError(
                    f"the gradient passes through {extern.name}, a te.extern, and cannot be "
                    "derived; make that stage an op, and give it a defvjp"
                )
        elif not self.reader.mark(stage, marks.STOP_GRADIENT):
            self._propagate(stage)

    def _reverse_recurrence(self, recurrence: Recurrence) -> None:
        """Differentiate one step, at all steps at once, given what the later steps hand back."""
        adjoints = [self._adjoint(t) for t in recurrence.tensors if t in self.active]
        if any(adjoint.dense or adjoint.sparse for adjoint in adjoints):
            self._carries, states = (
                Carries(recurrence, self.backlog, self._add_stage),
                recurrence.states,
            )
            for adjoint in adjoints:
                adjoint.dense, adjoint.sparse = adjoint.dense + adjoint.sparse, []
                if adjoint.tensor in states:
                    incoming = self._carries.incoming(adjoint.tensor)
                    adjoint.dense.append((TRUE, load(incoming, adjoint.axes)))
                    adjoint.has_exact_zeros = False
            for stage in reversed(recurrence.stages):
                self._reverse_stage(stage)
            self._carries.close(self.handwritten)
        self._carries = None
        self._passed.update(recurrence.tensors)

    def _forward_stages(self) -> list[Stage]:
        """Return the stages to differentiate, all of them declared."""
        for stage in self.reader.stages:
            if any(tensor not in self.writer.tensors for tensor in stage.outputs):
                self.writer.write(stage)  # a part of a te operation
        return list(self.reader.stages)

    def _dimension_of(self, var: Any) -> Expr:
        if str(var.ty.dtype) in FLOATS:
            raise UnsupportedError(
                f"{var.name} is a floating te.var; pass it as an input of shape ()"
            )
        if var not in self.names:
            self.names[var] = var.name + "'" * sum(other.name == var.name for other in self.names)
            self.variables[self.names[var]] = var
        return dimension(self.names[var])

    def _custom(self, stage: Stage) -> marks.CustomGradient | None:
        mark = self.reader.mark(stage, marks.CUSTOM_GRADIENT)
        return mark[0] if mark else None

    def _add_stage(
        self,
        name: str,
        axes: Sequence[Expr],
        values: Sequence[Expr],
        notes: Sequence[str],
        half: str | None = None,
    ) -> Sequence[Tensor]:
        shape = tuple(axis.extent for axis in axes)
        outputs = tuple(Tensor(name, shape, value.dtype, declared=half) for value in values)
        self.backlog.add(Stage(outputs, tuple(axes), tuple(values), tuple(notes)))
        return outputs

    def _adjoint(self, tensor: Tensor) -> Adjoint:
        if tensor not in self.adjoints:
            self.adjoints[tensor] = Adjoint.of(tensor)
        return self.adjoints[tensor]

    def _total(self, tensor: Tensor) -> Tensor | None:
        if tensor not in self.totals:
            adjoint = self._adjoint(tensor)
            self.totals[tensor] = adjoint.store(adjoint.dense + adjoint.sparse, self._add_stage)
        return self.totals[tensor]

    def _receive(self, of: te.Tensor, gradient: Any, role: str) -> None:
        """Add a gradient that the user declared."""
        self._add_whole(*self.reader.read([of, self._fitted(of, gradient, role)]))

    def _add_whole(self, tensor: Tensor, given: Tensor) -> None:
        adjoint = self._adjoint(tensor)
        adjoint.dense.append((TRUE, cast(load(given, adjoint.axes), working_dtype(tensor.dtype))))

    def _fitted(self, of: te.Tensor, gradient: Any, role: str) -> te.Tensor:
        """Return `gradient`, with the requirement that it has the shape of `of`."""
        if not isinstance(gradient, te.Tensor):
            raise ArgumentTypeError(
                f"{role} for {of.op.name} is {gradient!r}; it must be a te.Tensor"
            )
        read = self.reader.expression_reader("a shape").position
        tensor, given = (Tensor(t.op.name, tuple(map(read, t.shape)), "") for t in (of, gradient))
        differences = [
            index.subtract(a, b) for a, b in zip(tensor.shape, given.shape, strict=False)
        ]
        if len(given.shape) != len(tensor.shape) or any(
            d.op is Op.CONST and d.data for d in differences
        ):
            raise ArgumentError(
                f"{role} has shape {show_shape(given.shape)}; it must have the shape of "
                f"{tensor.name}, {show_shape(tensor.shape)}"
            )
        if any(difference is not ZERO for difference in differences):
            sizes = [
                a.astype("int64").equal(b.astype("int64"))
                for a, b in zip(of.shape, gradient.shape, strict=True)
            ]
            message = f"{role} must have the shape of {tensor.name}, {show_shape(tensor.shape)}"
            return marks.require(gradient, te.all(*sizes), message)
        return gradient

    def _pull_back(self, custom: marks.CustomGradient, first: Stage) -> None:
        marked = {
            self.reader.mark(stage, marks.CUSTOM_GRADIENT)[1]: stage.outputs[0]
            for stage in self.forward
            if self._custom(stage) is custom
        }
        totals = {i: self._total(tensor) for i, tensor in marked.items() if tensor in self.active}
        if not any(totals.values()):
            return
        inputs = self.reader.custom_inputs(first)

        def pullback(heads: Sequence[te.Tensor]) -> list[te.Tensor | None]:
            return [
                self._fitted(x, gradient, "the gradient from defvjp")
                if gradient is not None and tensor in self.active
                else None
                for x, tensor, gradient in zip(
                    custom.inputs, inputs, custom.pullback(heads), strict=True
                )
            ]

        heads = [totals.get(i) for i in range(len(custom.outputs))]
        for tensor, gradient in zip(
            inputs, self._applied(first, pullback, heads, custom.outputs), strict=True
        ):
            if gradient and tensor in self._passed:
                raise UnsupportedError(
                    f"stage {first.label}, in the step of a scan, has a defvjp for {tensor.name} "
                    "but does not read it; give the whole scan a defvjp"
                )
            if gradient:
                self._add_whole(tensor, gradient)
                self._adjoint(tensor).has_exact_zeros = True

    def _applied(
        self,
        stage: Stage,
        function: Callable[[Sequence[te.Tensor]], Sequence[te.Tensor | None]],
        arguments: Sequence[Tensor | None],
        models: Sequence[te.Tensor],
    ) -> list[Tensor | None]:
        """Call a function that the defvjp of `stage` gives. None among `arguments` is zeros."""
        if stage not in self.reader.scans:
            pairs = zip(arguments, models, strict=True)
            results = function([self.writer.like(tensor, model, "head") for tensor, model in pairs])
            return [None if r is None else self.reader.read([r])[0] for r in results]
        # In a step the arguments may not be declared yet, so its stages are read and written anew.
        blanks = list(map(blank_head, models))
        with self.reader.beside(stage):
            results = function([declared for _, declared in blanks])
            tensors = [None if r is None else self.reader.read([r])[0] for r in results]
        stages = []
        for blank, argument in zip(self.reader.read(b for b, _ in blanks), arguments, strict=True):
            axes = Adjoint.of(blank).axes
            value = cast(load(argument, axes), blank.dtype) if argument else const(0, blank.dtype)
            stages.append(Stage((blank,), axes, (value,)))
        for each in self.reader.stages:
            if not any(t in self.writer.tensors or t in self.backlog.tensors for t in each.outputs):
                stages.append(each)
                self.handwritten.update(each.outputs)
                self.writer.stopped.update(
                    each.outputs if self.reader.mark(each, marks.STOP_GRADIENT) else ()
                )
        self.backlog.add(*needed_stages(stages, filter(None, tensors)))
        return tensors

    def _propagate(self, stage: Stage) -> None:
        if not self.activity.reaches(stage):
            return
        here = [ZERO if axis.extent is ONE else axis for axis in stage.axes]
        live = {i: self.adjoints[t] for i, t in enumerate(stage.outputs) if t in self.adjoints}
        dense = {i: adjoint.store(adjoint.dense, self._add_stage) for i, adjoint in live.items()}
        if heads := {i: load(total, here) for i, total in dense.items() if total}:
            self._distribute(stage, TRUE, heads, any(a.has_exact_zeros for a in live.values()))
        for i, adjoint in live.items():
            for term in adjoint.sparse:
                where, head = substitute_all(term, dict(zip(adjoint.axes, here, strict=True)))
                self._distribute(stage, where, {i: head}, adjoint.has_exact_zeros)

    def _distribute(
        self, stage: Stage, where: Expr, heads: dict[int, Expr], has_exact_zeros: bool
    ) -> None:
        """Hand the gradient of some of a stage's values on to the tensors that it reads."""
        axes = tuple(axis for axis in stage.axes if axis.extent is not ONE)
        results = [load(t, [a if a in axes else 0 for a in stage.axes]) for t in stage.outputs]
        is_contraction = False
        if stage.values[0].op is Op.RESULT:
            reduction = Reduction.of(stage.values[0])
            seeds = seeds_of(reduction, results, heads, lambda *args: self._store(stage, *args))
            is_contraction = reduction.reducer.kind is Op.ADD and _is_plain_product(
                reduction.sources[0]
            )
            axes += reduction.axes
        else:
            seeds = [Seed(stage.values[i], TRUE, head) for i, head in heads.items()]
        stored = dict(zip(stage.values, results, strict=True))
        for seed in backpropagate(seeds, self.activity.is_active, stored):
            if seed.node.data not in self.active:
                continue
            gradient = seed.gradient
            if has_exact_zeros and not is_contraction:
                gradient = _keeping_zeros(gradient, list(heads.values()))
            conditions = logic.all_of([where, seed.where])
            contribution = Contribution(axes, seed.node.args, conditions, gradient)
            if self._carries and self._carries.is_carried(stage, seed.node):
                self._carries.add(stage, seed.node, contribution)
                continue
            adjoint = self._adjoint(seed.node.data)
            adjoint.has_exact_zeros |= has_exact_zeros
            adjoint.add(contribution, self._add_stage)

    def _store(
        self, stage: Stage, values: Sequence[Expr], more_axes: Sequence[Expr] = (), *notes: str
    ) -> list[Expr]:
        if any(axis.extent.free or axis.extent.reads for axis in more_axes):
            raise UnsupportedError(
                f"stage {stage.label} folds a varying range with a reducer of its own, whose "
                "gradient cannot be derived; fold a fixed range with where=, or give it a defvjp"
            )
        axes = [*stage.axes, *more_axes]
        here = [ZERO if axis.extent is ONE else axis for axis in axes]
        return [
            load(t, here)
            for t in self._add_stage(f"{stage.outputs[0].name}_aux", axes, values, notes)
        ]


def _is_plain_product(e: Expr) -> bool:
    """Return whether `e` multiplies two loaded elements, and so hides no infinite derivative."""
    inside = (part for part in walk(*e.args, skip=(Op.LOAD,)) if part.dtype in FLOATS)
    return e.op is Op.MUL and all(
        part.op in (Op.LOAD, Op.CAST, Op.SELECT, Op.CONST) for part in inside
    )


def _keeping_zeros(gradient: Expr, heads: Sequence[Expr]) -> Expr:
    """Return `gradient`, but 0 where a zero head met an infinite derivative.

    So a branch that is not taken contributes nothing, even if it is a stage of its own.
    """
    if gradient in heads or all(e in heads or e.op is Op.CONST for e in gradient.args):
        return gradient
    is_spurious = logic.all_of([is_nan(gradient), *(Op.EQ(head, 0) for head in heads)])
    return select(is_spurious, 0, gradient)
