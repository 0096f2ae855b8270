"""A declaration as stages over the expression language, in an order in which they can run.

The only cycles are those of `recurrences`.
"""

import hashlib
from collections.abc import Hashable, Iterable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from opkiln.dsl.ir.expr import Expr, Tensor, Token, terms
from opkiln.dsl.ir.ops import Law, Op
from opkiln.dsl.ir.reductions import Reducer
from opkiln.dsl.ir.rewrite import substitute
from opkiln.dsl.process import cached_property, room_to_recurse

_NUMBERED = (Tensor, Token)


@dataclass(frozen=True, eq=False)
class Stage:
    """The assignment `outputs[i][axes] = values[i]`, at every point of `axes`."""

    outputs: tuple[Tensor, ...]
    axes: tuple[Expr, ...]
    values: tuple[Expr, ...]
    notes: tuple[str, ...] = ()  # for the plan's reader

    @property
    def reads(self) -> frozenset[Tensor]:
        return self.values[0].reads if len(self.values) == 1 else self._all_reads

    @cached_property
    def _all_reads(self) -> frozenset[Tensor]:
        return frozenset[Tensor]().union(*(value.reads for value in self.values))

    @property
    def memo(self) -> dict[Hashable, Any]:
        """Return the results that analyses keep for this stage, each under a key of its own.

        They are not in a WeakKeyDictionary, as a Ctrl-C that arrives in its callback is lost.
        """
        return vars(self).setdefault("memo", {})

    @property
    def label(self) -> str:
        return ", ".join({output.name: None for output in self.outputs})

    @property
    def parts(self) -> tuple["Stage", ...]:
        """Return the plain stages in this one. A schedule may let several stand as one."""
        return (self,)

    def only(self, tensors: Set[Tensor]) -> "Stage":
        """Return a plain stage of the outputs that are among `tensors`. At least one must be."""
        pairs = zip(self.outputs, self.values, strict=True)
        outputs, values = zip(*(pair for pair in pairs if pair[0] in tensors), strict=True)
        return Stage(outputs, self.axes, values, self.notes)

    def value_at(self, tensor: Tensor, indices: Sequence[Expr]) -> Expr:
        value = self.values[self.outputs.index(tensor)]
        return substitute(value, dict(zip(self.axes, indices, strict=True)))


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    dimensions: tuple[str, ...]
    stages: tuple[Stage, ...]
    # Conditions on the dimensions, each with what to say when it fails.
    requirements: tuple[tuple[Expr, str], ...] = ()
    # Scalars that hold NO_FAULT, or an index out of range for the message's "{index}".
    statuses: dict[Tensor, str] = field(default_factory=dict)
    # Bounds on the values of some constant inputs. The fingerprint leaves them out.
    ranges: dict[Tensor, tuple[int, int]] = field(default_factory=dict)

    @property
    def results(self) -> tuple[Tensor, ...]:
        """Return the tensors that a run must write: the outputs, then the statuses."""
        return (*self.outputs, *self.statuses)

    @room_to_recurse()
    def fingerprint(self) -> str:
        """Return a digest of all that is computed. The names of tensors and axes play no part."""
        digest = _Digest(self.dimensions)
        parts = [digest.of_tensor(tensor) for tensor in self.inputs]
        for stage in self.stages:
            parts += [digest.of_tensor(tensor) for tensor in stage.outputs]
            parts += [digest.of(e) for e in (*stage.axes, *stage.values)]
        parts += [digest.of_tensor(tensor) for tensor in self.results]
        parts += [digest.of(condition) for condition, _ in self.requirements]
        return _hash(parts)


def needed_stages(stages: Sequence[Stage], results: Iterable[Tensor]) -> tuple[Stage, ...]:
    """Return `stages`, without the work that `results` do not depend on."""
    wanted = set(results)
    while True:
        kept, dropped = [], list[Tensor]()
        for stage in reversed(stages):
            if not (type(stage) is Stage and stage.outputs and wanted.issuperset(stage.outputs)):
                dropped += (tensor for tensor in stage.outputs if tensor not in wanted)
                if wanted.isdisjoint(stage.outputs):
                    continue
                stage = stage.only(wanted)
            kept.append(stage)
            wanted |= stage.reads
        if wanted.isdisjoint(dropped):  # else a recurrence has read what comes after it
            return tuple(reversed(kept))


def _hash(parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


class _Digest:
    """Hashes that number tensors and variables in the order in which they are first met."""

    def __init__(self, dimensions: Sequence[str]) -> None:
        self.numbers: dict[Tensor | Token | str, int] = {n: i for i, n in enumerate(dimensions)}
        self.known: dict[Expr, str] = {}

    def number(self, thing: Tensor | Token | str) -> int:
        return self.numbers.setdefault(thing, len(self.numbers))

    def of_tensor(self, tensor: Tensor) -> str:
        return _hash([self.number(tensor), tensor.dtype, list(map(self.of, tensor.shape))])

    def of(self, e: Expr) -> str:
        if (digest := self.known.get(e)) is None:
            digest = self.known[e] = _hash([e.op.label, e.dtype, self._contents(e)])
        return digest

    def _contents(self, e: Expr) -> object:
        args, data = [self.of(arg) for arg in e.args], e.data
        if isinstance(data, _NUMBERED) or e.op is Op.DIM:
            return self.number(data), args
        if e.op is Op.SUM:
            return sorted(zip(args, terms(e)[0].values(), strict=True)), terms(e)[1]
        if isinstance(data, Reducer):
            parts = (*data.left, *data.right, *data.results, *data.identity)
            return [self.of(part) for part in parts], args
        is_unordered = e.dtype == "index" and Law.COMMUTATIVE in e.op.row.laws
        return data, sorted(args) if is_unordered else args
