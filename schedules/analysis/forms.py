"""Finding what is the same work on other tensors, so that it is planned and compiled once."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from opkiln.dsl.ir.expr import Expr, Tensor, Token


class Form:
    """The structure of statements or stages, with tensors and variables numbered as they are met.

    It reads any dataclass field by field. What it does not know it compares by identity, so equal
    keys always mean equal code.
    """

    def __init__(self, root: Any, role: Callable[[Tensor], Hashable]) -> None:
        """`role` gives what counts of a tensor, beyond its shape and its dtype."""
        self.tensors: list[Tensor] = []
        self._role = role
        self._numbers: dict[int, int] = {}
        self._entries: list[Hashable] = []
        self.key: Hashable = (self._of(root), tuple(self._entries))

    def _of(self, thing: Any) -> Hashable:
        kind = type(thing)
        if kind is Expr or hasattr(kind, "__dataclass_fields__"):
            if (number := self._numbers.get(id(thing))) is None:
                entry = self._entry(thing)
                number = self._numbers[id(thing)] = len(self._entries)
                self._entries.append(entry)
            return number
        if kind is tuple or kind is list:
            return tuple(map(self._of, thing))
        if kind is dict:
            return tuple(map(self._of, thing.items()))
        if isinstance(thing, set | frozenset):
            return object() if thing else ()  # it has no order to number its members in
        # A plain number must not be taken for an entry's, nor 0.0 for -0.0.
        return repr(thing) if isinstance(thing, int | float | str) else thing

    def _entry(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is Expr:
            return thing.op, thing.dtype, self._of(thing.args), self._of(thing.data)
        if kind is Tensor and thing.base is not None:  # it has no memory of its own
            return kind, thing.dtype, self._of(thing.shape), self._of(thing.base)
        if kind is Tensor:
            self.tensors.append(thing)
            return kind, thing.dtype, self._of(thing.shape), self._role(thing)
        if kind is Token:
            return kind
        names = (field.name for field in dataclasses.fields(thing) if field.name != "notes")
        return kind, *(self._of(getattr(thing, name)) for name in names)
