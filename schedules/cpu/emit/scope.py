"""A block of statements being written. Each value is computed once, as far out as it can be."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx

from opkiln.dsl.ir.expr import Expr, Tensor, Token
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.cpu.emit import tir
from opkiln.schedules.cpu.statements import Prefetch
from opkiln.schedules.interface.machine import Machine
from opkiln.schedules.interface.program import ALIGNMENT
from opkiln.schedules.lowering.tir import Value

# Bytes before and after the scratch tensors, so that a vector may hang over either end.
SLACK = 2 * ALIGNMENT
_ATOMS = (tirx.Var, tirx.IntImm, tirx.FloatImm)


@dataclass
class Environment:
    """What all the scopes of one nest share."""

    machine: Machine
    buffers: Mapping[Tensor, Any]
    dimensions: Mapping[str, Value]
    has_slack: frozenset[Tensor]  # a vector that starts in one of these may be read whole
    compute: Callable[["Scope", Expr], Value]
    is_portable: bool = False  # it may be compiled again for another CPU, so calls no intrinsic
    lane: Expr | None = None
    prefetches: tuple[Prefetch, ...] = ()
    is_nontemporal: bool = False
    steps: int = 1  # of an innermost reduction, in each iteration
    code_budget: int = 0  # copies of a body for its borders stop at about this many nodes
    written: frozenset[Tensor] = frozenset()
    positive: frozenset[Expr] = frozenset()  # the dimensions without which the step has no task
    vectors: set[Token] = field(default_factory=set)  # the lane, and accumulators that vary with it
    definitions: dict[str, str] = field(default_factory=dict)  # LLVM IR that it calls, by name
    named: dict[int, Value] = field(default_factory=dict)  # what `bind` has given out, by id
    slots: Counter[str] = field(default_factory=Counter)  # of the whole function, by dtype


class Scope:
    def __init__(
        self,
        shared: Environment,
        parent: "Scope | None" = None,
        bound: Mapping[Token, Value] | None = None,
    ) -> None:
        self.shared, self.parent, self.bound = shared, parent, dict(bound or {})
        self.statements: list[Any] = []
        self.known: dict[Any, Value] = {}
        # The fetches of the body being written, which may be loaded together.
        self.neighbours: frozenset[Expr] = parent.neighbours if parent else frozenset()
        self.used_once: frozenset[Expr] = frozenset()  # these need no name
        self.prefetched: dict[Any, list[int]] = {}  # the constant parts of offsets, by the rest
        self.is_conditional = False  # then what it reads may not be there to read outside it

    def child(
        self, bound: Mapping[Token, Value] | None = None, *, is_conditional: bool = False
    ) -> "Scope":
        scope = Scope(self.shared, self, bound)
        scope.is_conditional = is_conditional
        return scope

    def home(self, e: Expr) -> "Scope":
        """Return the outermost scope of this nest that `e` can be computed in."""
        if not e.reads.isdisjoint(self.shared.written):
            return self
        scope = self
        while (
            e.free.isdisjoint(scope.bound) and scope.parent and scope.parent.shared is scope.shared
        ):
            if scope.is_conditional and e.reads:
                break
            scope = scope.parent
        return scope

    def lookup(self, token: Token) -> Value:
        scope: Scope | None = self
        while scope is not None and token not in scope.bound:
            scope = scope.parent
        assert scope is not None, f"{token.name} is not bound"
        return scope.bound[token]

    def has_bound(self, e: Expr) -> bool:
        """Return whether all the variables of `e` have values here."""
        scope: Scope | None = self
        missing = set(e.free)
        while scope is not None and missing:
            missing, scope = missing - scope.bound.keys(), scope.parent
        return not missing

    def lanes(self, e: Expr) -> int:
        lane = self.shared.lane
        return 1 if lane is None or e.free.isdisjoint(self.shared.vectors) else lane.extent.data

    def value(self, e: Expr, lanes: int = 1) -> Value:
        """Return the value of `e`, broadcast to `lanes` if it is the same in all."""
        home = self.home(e)
        if e not in home.known:
            home.neighbours = self.neighbours
            value = self.shared.compute(home, e)
            needs_no_name = _is_trivial(e) or (home is self and e in self.used_once)
            home.known[e] = value if needs_no_name else home.bind(value)
        if lanes == 1 or self.lanes(e) == lanes:
            return home.known[e]
        return tir.spread(home.known[e], lanes)

    def bind(self, value: Value) -> Value:
        """Compute `value` here once, and return a name for it.

        It goes through a stack slot, which LLVM turns into a register. A `Bind` would hand it to
        TVM's simplifier, which takes exponential time and crashes on vector comparisons.
        """
        if type(value) in _ATOMS or id(value) in self.shared.named:
            return value
        name = self.slot(value).value
        self.shared.named[id(name)] = name
        return name

    def slot(self, initial: Value) -> "tir.Slot":
        """Return a new stack slot that holds `initial`."""
        dtype, counts = tir.dtype_of(initial), self.shared.slots
        counts[dtype] += 1
        slot = tir.slot(dtype, counts[dtype])
        self.statements += [slot.allocation, slot.write(initial)]
        return slot

    def forget(self, tensors: tuple[Tensor, ...]) -> None:
        """Drop what was read from `tensors`, which have just been written."""
        for key in list(self.known):
            if not (key[0] if isinstance(key, tuple) else key).reads.isdisjoint(tensors):
                del self.known[key]


def _is_trivial(e: Expr) -> bool:
    """Return whether `e` adds a constant to a value, which LLVM folds into an address."""
    return e.op is Op.SUM and e.data[1] != 0
