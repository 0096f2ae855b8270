"""Finding what is the same work on other tensors, so that it is planned and compiled once."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

from opkiln.dsl.ir.copying import original_of, renaming_of
from opkiln.dsl.ir.expr import Expr, Tensor, Token
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op

_SUM = Op.SUM


class Form:
    """The structure of statements or stages, with tensors and variables numbered as they are met.

    It reads any dataclass field by field. What it does not know it compares by identity, so equal
    keys always mean equal code.
    """

    def __init__(self, root: Any, role: Callable[[Tensor], Hashable]) -> None:
        """`role` gives what counts of a tensor, beyond its shape and its dtype."""
        self.tensors: list[Tensor] = []
        self._leaves: list[Tensor | Token] = []
        self._role = role
        self._numbers: dict[int, int] = {}
        self._entries: list[Hashable] = []
        self.key: Hashable = (self._of(root), tuple(self._entries))

    def _of(self, thing: Any) -> Hashable:
        if (number := self._numbers.get(id(thing))) is not None:
            return number
        kind: Any = type(thing)
        if kind is tuple or kind is list:
            return tuple([self._of(part) for part in thing])
        if kind is Expr or hasattr(kind, "__dataclass_fields__"):
            entry = self._node(thing) if kind is Expr else self._entry(thing)
            number = self._numbers[id(thing)] = len(self._entries)
            self._entries.append(entry)
            return number
        if kind is dict:
            return tuple(map(self._of, thing.items()))
        if isinstance(thing, set | frozenset):
            return object() if thing else ()  # it has no order to number its members in
        # A plain number must not be taken for an entry's, nor 0.0 for -0.0.
        return repr(thing) if isinstance(thing, int | float | str) else thing

    def _node(self, e: Expr) -> Hashable:
        known = self._numbers.get  # a quicker way to all entries but number 0
        args = [known(id(arg)) or self._of(arg) for arg in e.args]
        is_plain = e.data is None or e.op is _SUM
        return e.op, e.dtype, *args, e.data if is_plain else self._of(e.data)

    def _entry(self, thing: Any) -> Any:
        kind: Any = type(thing)
        if kind is Stage:
            key, leaves = _of_stage(thing)
            return key, *map(self._of, leaves)
        if kind is Tensor or kind is Token:
            self._leaves.append(thing)
        if kind is Tensor and thing.base is not None:  # it has no memory of its own
            return kind, thing.dtype, self._of(thing.shape), self._of(thing.base)
        if kind is Tensor:
            self.tensors.append(thing)
            return kind, thing.dtype, self._of(thing.shape), self._role(thing)
        if kind is Token:
            return kind
        return kind, *[self._of(getattr(thing, name)) for name in _fields(kind)]


def _of_stage(stage: Stage) -> tuple[Hashable, list[Tensor | Token]]:
    """Return the form of a stage alone, and its tensors and tokens. A copy is not read again."""
    if _of_stage not in stage.memo:
        if (original := original_of(stage)) is stage:
            form = Form((stage.outputs, stage.axes, stage.values), lambda _: None)
            key: Hashable = frozenset([form.key])  # which keeps its hash
            leaves = form._leaves
        else:
            key, theirs = _of_stage(original)
            leaves = list(map(renaming_of(stage).get, theirs, theirs))
        stage.memo[_of_stage] = key, leaves
    return stage.memo[_of_stage]


@functools.cache
def _fields(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.name != "notes"]
