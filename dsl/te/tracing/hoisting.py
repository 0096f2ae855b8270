"""Giving a stage of its own to each reduction inside a formula, as in `te.sum(x[i, k], k) / n`."""

from collections.abc import Sequence
from typing import Any

from tvm import ir, te, tirx

from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.te import nodes
from opkiln.dsl.te.nodes import dtype_of, loaded_tensor, operands, variables_in

_SPATIAL = 0


def hoisted(name: str, axes: Sequence[Any], body: Sequence[Any]) -> list[Any]:
    """Return `body`, with a load in place of every reduction that is not the whole of it."""
    nodes.tensors_read(name, list(body))  # which refuses what is too deep for the walk below
    hoister = _Hoister(name)
    if all(isinstance(e, tirx.Reduce) for e in body) and nodes.is_one_reduction(body):
        return hoister.reductions(body[0], list(axes), [e.value_index for e in body]) or list(body)
    return [hoister.rebuilt(e, list(axes)) for e in body]


class _Hoister:
    def __init__(self, name: str) -> None:
        self.name = name
        self._done: dict[int, tuple[Any, Any]] = {}
        self._stages: dict[tuple[int, int], Any] = {}

    def rebuilt(self, e: Any, axes: list[Any]) -> Any:
        if e.__chandle__() not in self._done:
            made = self._load(e, axes) if isinstance(e, tirx.Reduce) else self._node(e, axes)
            self._done[e.__chandle__()] = e, made
        return self._done[e.__chandle__()][1]

    def reductions(self, e: Any, axes: list[Any], wanted: Sequence[int]) -> list[Any] | None:
        """Return values of the reduction `e` with none inside it, or None if there was none."""
        old = [*e.source, *e.init, e.condition]
        *new, where = [self.rebuilt(part, [*axes, *e.axis]) for part in old]
        if all(a.same_as(b) for a, b in zip(old, [*new, where], strict=True)):
            return None
        sources, init = tirx.convert(new[: len(e.source)]), tirx.convert(new[len(e.source) :])
        return [tirx.Reduce(e.combiner, sources, e.axis, where, i, init) for i in wanted]

    def _load(self, e: Any, axes: list[Any]) -> Any:
        used = {v.__chandle__() for v in variables_in(e)} - {a.var.__chandle__() for a in e.axis}
        own = [axis for axis in axes if axis.var.__chandle__() in used]
        if any(getattr(axis.dom.min, "value", None) != 0 for axis in own):
            raise UnsupportedError(
                f"stage {self.name} has a reduction inside one whose axis does not start at 0; "
                "give the inner one a stage of its own"
            )
        key = e.combiner.__chandle__(), e.source.__chandle__()
        if key not in self._stages:
            count = range(len(e.source))
            same = [
                tirx.Reduce(e.combiner, e.source, e.axis, e.condition, i, e.init) for i in count
            ]
            spatial = [tirx.IterVar(axis.dom, axis.var, _SPATIAL) for axis in own]
            body = self.reductions(e, axes, count) or same
            self._stages[key] = nodes.compute_op(f"{self.name}_part", "", None, spatial, body)
        return self._stages[key].output(e.value_index)(*(axis.var for axis in own))

    def _node(self, e: Any, axes: list[Any]) -> Any:
        old = operands(e)
        new = [self.rebuilt(part, axes) for part in old]
        if all(a.same_as(b) for a, b in zip(old, new, strict=True)):
            return e
        if (tensor := loaded_tensor(e)) is not None:
            return te.Tensor.__call__(tensor, *new)
        if isinstance(e, ir.Call):
            return tirx.call_intrin(dtype_of(e), e.op.name, *new)
        if isinstance(e, tirx.Cast | tirx.Let):
            return type(e)(dtype_of(e) if isinstance(e, tirx.Cast) else e.var, *new)
        return type(e)(*new)
