"""Forward-mode differentiation: the walk over the stages, from the inputs to the outputs.

An operation acts element by element, so the rule that scales a cotangent scales a tangent too.
"""

import functools
from collections.abc import Sequence

from tvm import te, tirx

from opkiln.dsl import marks
from opkiln.dsl.autodiff.adjoints import Adjoint
from opkiln.dsl.autodiff.carries import check_steps
from opkiln.dsl.autodiff.reducers import seeds_of
from opkiln.dsl.autodiff.reverse import ReversePass, differentiate
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import ONE, TRUE, ZERO, Expr, Tensor
from opkiln.dsl.ir.graph import Stage, needed_stages
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import Recurrence, stages_of
from opkiln.dsl.ir.reductions import Reduction, reduce
from opkiln.dsl.ir.values import cast, const, load, select, working_dtype
from opkiln.dsl.process import room_to_recurse
from opkiln.dsl.te.trace import declaring

# A tangent as a sum. Each term is a condition, and a value where that holds.
Terms = list[tuple[Expr, Expr]]


@room_to_recurse()
def push_forward(
    outputs: Sequence[te.Tensor], inputs: Sequence[te.Tensor], tangents: Sequence[te.Tensor]
) -> list[te.Tensor]:
    """Return the Jacobian-vector product of each output. A tangent has its input's shape."""
    with declaring(None):
        return _ForwardPass(list(outputs), list(inputs)).tangents(tangents)


class _ForwardPass(ReversePass):
    """Shares the reverse pass's reading of the stages, and its analysis of what is active."""

    def tangents(self, given: Sequence[te.Tensor]) -> list[te.Tensor]:
        self._tangents = dict(zip(*map(self.reader.read, (self.inputs, given)), strict=True))
        self._pushed: dict[marks.CustomGradient, list[Tensor | None]] = {}
        for unit in self._differentiated():
            if isinstance(unit, Recurrence):
                self._push_recurrence(unit)
            else:
                self._push_stage(unit)
        return [
            self.writer.like(self._tangents.get(self.reader.tensor_of(y)), y, f"t_{y.op.name}")
            for y in self.outputs
        ]

    def _differentiated(self) -> list[Stage | Recurrence]:
        """Return the units whose tangents reach an output, and so none that a defvjp covers."""
        wanted, units = set(self.reader.read(self.outputs)), list[Stage | Recurrence]()

        def is_wanted(stage: Stage) -> bool:
            return bool(wanted & self.active & set(stage.outputs) - self._tangents.keys())

        for unit in reversed(self.units):
            stages = set[Stage]()
            while found := [s for s in stages_of(unit) if s not in stages and is_wanted(s)]:
                for stage in found:
                    wanted.update(
                        self.reader.custom_inputs(stage) if self._custom(stage) else stage.reads
                    )
                stages.update(found)
            if stages and isinstance(unit, Recurrence):
                unit = Recurrence(tuple(stage for stage in unit.stages if stage in stages))
            units += [unit] if stages else []
        return units[::-1]

    def _push_recurrence(self, recurrence: Recurrence) -> None:
        """Push through one step, at all steps at once, given the tangents of the earlier ones."""
        promised = {
            tensor: self.backlog.promise(f"t_{tensor.name}", tensor, working_dtype(tensor.dtype))
            for tensor in recurrence.tensors
            if tensor in self.active
        }
        self._tangents |= promised
        for stage in recurrence.stages:
            self._push_stage(stage)
        formulas = []
        for tensor, blank in promised.items():
            axes, tangent = Adjoint.of(tensor).axes, self._tangents[tensor]
            value = (
                const(0, blank.dtype)
                if tangent is blank
                else cast(load(tangent, axes), blank.dtype)
            )
            formulas.append(Stage((blank,), axes, (value,)))
            if tangent is blank:
                del self._tangents[tensor]

        def checked(stages: list[Stage]) -> list[Stage]:
            check_steps(stages, recurrence.length, self.handwritten)
            return stages

        self.backlog.settle(formulas, checked)

    def _push_stage(self, stage: Stage) -> None:
        if custom := self._custom(stage):
            position = int(self.reader.mark(stage, marks.CUSTOM_GRADIENT)[1])
            if tangent := self._push_through(custom, stage)[position]:
                self._tangents[stage.outputs[0]] = tangent
        elif extern := self.reader.extern_of(stage):
            raise UnsupportedError(
                f"the derivative passes through {extern.name}, a te.extern, and cannot be "
                "derived; make that stage an op, and give it a defvjp"
            )
        else:
            self._push(stage)

    def _push(self, stage: Stage) -> None:
        results = [load(t, _here(stage)) for t in stage.outputs]
        for i, (tensor, value) in enumerate(zip(stage.outputs, stage.values, strict=True)):
            if tensor not in self.active:
                continue
            if value.op is Op.RESULT:
                terms = self._of_reduction(stage, results, i)
            else:
                terms = self._terms(value, {}, {value: results[i]})
            if terms:
                name = f"t_{tensor.name}"
                (self._tangents[tensor],) = self._add_stage(name, stage.axes, [_total(terms)], ())

    def _of_reduction(self, stage: Stage, results: Sequence[Expr], component: int) -> Terms:
        """Sum each element's tangent times its slope. A product gives a contraction per factor."""
        reduction, one = Reduction.of(stage.values[0]), const(1, results[component].dtype)
        store = functools.partial(self._store, stage)
        terms: Terms = []
        for seed in seeds_of(reduction, results, {component: one}, store):
            for where, tangent in self._terms(seed.node, {}, {}):
                scaled = cast(seed.gradient * tangent, one.dtype)
                total = reduce(Op.ADD, scaled, reduction.axes, logic.all_of([seed.where, where]))
                (stored,) = self._add_stage(f"t_{stage.outputs[0].name}", stage.axes, [total], ())
                terms.append((TRUE, load(stored, _here(stage))))
        return terms

    def _terms(self, e: Expr, known: dict[Expr, Terms], stored: dict[Expr, Expr]) -> Terms:
        """Return the tangent of `e`. `stored` maps nodes to loads that hold them."""
        if e in known or e.dtype not in FLOATS or not self.activity.is_active(e):
            return known.get(e, [])
        if e.op is Op.LOAD:
            tangent = self._tangents.get(e.data)
            return [(TRUE, cast(load(tangent, e.args), working_dtype(e.dtype)))] if tangent else []
        terms: Terms = []
        for position, operand in enumerate(e.args):
            if not (parts := self._terms(operand, known, stored)):
                continue
            where, value = parts[0] if len(parts) == 1 else (TRUE, _total(parts))
            if e.op is Op.CAST:
                terms.append((where, cast(value, working_dtype(e.dtype))))
                continue
            if (rule := e.op.row.gradient) is None:
                raise UnsupportedError(f"the derivative passes through {e.op}, which has none here")
            if (share := rule(value, stored.get(e, e), *e.args)[position]) is not None:
                condition, value = share if isinstance(share, tuple) else (TRUE, share)
                terms.append((logic.all_of([condition, where]), value))
        known[e] = terms
        return terms

    def _push_through(self, custom: marks.CustomGradient, stage: Stage) -> list[Tensor | None]:
        """Return the tangents of the outputs of an op with a defvjp, by transposing that."""
        if custom in self._pushed:
            return self._pushed[custom]
        heads = [_zeros_like(y) for y in custom.outputs]
        tangents = [self._tangents.get(x) for x in self.reader.custom_inputs(stage)]
        floating = [i for i, head in enumerate(heads) if str(head.dtype) in FLOATS]

        def transposed(given: Sequence[te.Tensor]) -> list[te.Tensor | None]:
            triples = zip(custom.pullback(heads), given, tangents, strict=True)
            pairs = [(g, t) for g, t, is_given in triples if g is not None and is_given]
            found: dict[int, te.Tensor] = {}
            if pairs:
                gradients, own = zip(*pairs, strict=True)
                results = differentiate(gradients, [heads[i] for i in floating], own)
                found = dict(zip(floating, results, strict=True))
            return [found.get(i) for i in range(len(heads))]

        pushed = self._applied(stage, transposed, tangents, custom.inputs)
        used = needed_stages(self.reader.stages, filter(None, pushed))
        if any(not each.reads.isdisjoint(self.reader.read(heads)) for each in used):
            raise UnsupportedError(
                f"the defvjp that gives {custom.outputs[0].op.name} its gradient is not linear "
                "in the head, so no forward-mode derivative follows from it; use reverse mode"
            )
        return self._pushed.setdefault(custom, pushed)


def _here(stage: Stage) -> list[Expr]:
    return [ZERO if axis.extent is ONE else axis for axis in stage.axes]


def _total(terms: Terms) -> Expr:
    return functools.reduce(Expr.__add__, (select(where, value, 0) for where, value in terms))


def _zeros_like(model: te.Tensor) -> te.Tensor:
    return te.compute(model.shape, lambda *i: tirx.const(0, str(model.dtype)), name="head")
