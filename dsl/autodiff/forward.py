"""Forward-mode differentiation: the walk over the stages, from the inputs to the outputs.

An operation acts element by element, so the rule that scales a cotangent scales a tangent too.
"""

import functools
from collections.abc import Sequence

from tvm import te, tirx

from opkiln.dsl import marks
from opkiln.dsl.autodiff.reducers import seeds_of
from opkiln.dsl.autodiff.reverse import ReversePass, differentiate
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import ONE, TRUE, ZERO, Expr, Tensor
from opkiln.dsl.ir.graph import Stage, needed_stages
from opkiln.dsl.ir.ops import Op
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
        for stage in self._differentiated():
            if custom := self._custom(stage):
                position = int(self.reader.mark(stage, marks.CUSTOM_GRADIENT)[1])
                if tangent := self._push_through(custom)[position]:
                    self._tangents[stage.outputs[0]] = tangent
            elif extern := self.reader.extern_of(stage):
                raise UnsupportedError(
                    f"the derivative passes through {extern.name}, a te.extern, and cannot be "
                    "derived; make that stage an op, and give it a defvjp"
                )
            else:
                self._push(stage)
        return [
            self.writer.like(self._tangents.get(self.reader.tensor_of(y)), y, f"t_{y.op.name}")
            for y in self.outputs
        ]

    def _differentiated(self) -> list[Stage]:
        """Return the stages whose tangents reach an output, and so none that a defvjp covers."""
        wanted, stages = set(self.reader.read(self.outputs)), []
        for stage in reversed(self.forward):
            if not wanted & self.active & set(stage.outputs) - self._tangents.keys():
                continue
            stages.append(stage)
            custom = self._custom(stage)
            wanted.update(self.reader.read(custom.inputs) if custom else stage.reads)
        return stages[::-1]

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
        if e in known or e.dtype not in FLOATS or not self._is_active(e):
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

    def _push_through(self, custom: marks.CustomGradient) -> list[Tensor | None]:
        """Return the tangents of the outputs of an op with a defvjp, by transposing that."""
        if custom in self._pushed:
            return self._pushed[custom]
        heads = [_zeros_like(y) for y in custom.outputs]
        pairs = [
            (gradient, self.writer.like(tangent, x, "tangent"))
            for x, gradient in zip(custom.inputs, custom.pullback(heads), strict=True)
            if gradient is not None and (tangent := self._tangents.get(self.reader.tensor_of(x)))
        ]
        floating = [i for i, head in enumerate(heads) if str(head.dtype) in FLOATS]
        found: dict[int, Tensor] = {}
        if pairs:
            gradients, tangents = zip(*pairs, strict=True)
            transposed = differentiate(gradients, [heads[i] for i in floating], tangents)
            found = dict(zip(floating, self.reader.read(transposed), strict=True))
            used = needed_stages(self.reader.stages, found.values())
            if any(not stage.reads.isdisjoint(self.reader.read(heads)) for stage in used):
                raise UnsupportedError(
                    f"the defvjp that gives {custom.outputs[0].op.name} its gradient is not linear "
                    "in the head, so no forward-mode derivative follows from it; use reverse mode"
                )
        return self._pushed.setdefault(custom, [found.get(i) for i in range(len(heads))])


def _here(stage: Stage) -> list[Expr]:
    return [ZERO if axis.extent is ONE else axis for axis in stage.axes]


def _total(terms: Terms) -> Expr:
    return functools.reduce(Expr.__add__, (select(where, value, 0) for where, value in terms))


def _zeros_like(model: te.Tensor) -> te.Tensor:
    return te.compute(model.shape, lambda *i: tirx.const(0, str(model.dtype)), name="head")
