"""The nodes of the expression language that autodiff, checks and schedules share.

Nodes are immutable and interned, so `a is b` tests structural equality. Make them with the
constructors of the sibling modules, which keep them canonical.
"""

import functools
import itertools
import operator
import weakref
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from opkiln.dsl.ir.ops import Op
from opkiln.dsl.process import fork_safe_lock

# The dtype of positions and sizes: integers that are taken never to overflow.
INDEX = "index"

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Token:
    """The identity of a variable."""

    name: str


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: tuple["Expr", ...]
    dtype: str
    serial: int = field(default_factory=_serials.__next__)  # to put sets of tensors in order
    base: "Tensor | None" = None  # whose memory this one reads as another dtype
    declared: str | None = None  # a half type that it was declared as, though it is kept wider


class Expr:
    __slots__ = ("__weakref__", "args", "bounds", "data", "dtype", "free", "op", "reads", "serial")

    op: Op
    dtype: str
    args: tuple["Expr", ...]
    data: Any
    free: frozenset[Token]  # the variables and symbols that it depends on
    reads: frozenset[Tensor]
    serial: int  # greater than that of every node inside it
    bounds: tuple[float, float] | None  # a cache for `bounds.bounds`

    def __add__(self, other: "Expr | float") -> "Expr":
        return Op.ADD(self, other)

    def __radd__(self, other: float) -> "Expr":
        return Op.ADD(other, self)

    def __sub__(self, other: "Expr | float") -> "Expr":
        return Op.SUB(self, other)

    def __rsub__(self, other: float) -> "Expr":
        return Op.SUB(other, self)

    def __mul__(self, other: "Expr | float") -> "Expr":
        return Op.MUL(self, other)

    def __rmul__(self, other: float) -> "Expr":
        return Op.MUL(other, self)

    def __truediv__(self, other: "Expr | float") -> "Expr":
        return Op.DIV(self, other)

    def __rtruediv__(self, other: float) -> "Expr":
        return Op.DIV(other, self)

    def __floordiv__(self, other: "Expr | int") -> "Expr":
        return Op.FLOORDIV(self, other)

    def __mod__(self, other: "Expr | int") -> "Expr":
        return Op.FLOORMOD(self, other)

    def __neg__(self) -> "Expr":
        return Op.MUL(self, -1)

    def __repr__(self) -> str:
        from opkiln.dsl.ir.show import show

        return show(self)

    @property
    def extent(self) -> "Expr":
        """Return the extent of a variable."""
        return self.args[0]

    def uses(self, variable: "Expr") -> bool:
        return variable.data in self.free


class _Reference(weakref.ref[Expr]):
    """A `weakref.KeyedRef`, without its constructor in Python."""

    __slots__ = ("key",)
    key: Hashable


# Python 3.11 is slow to look up an enum's member, and the functions below run most of all.
_VAR, _SYMBOL, _CONST, _SUM, _REDUCE = Op.VAR, Op.SYMBOL, Op.CONST, Op.SUM, Op.REDUCE
_NOTHING: frozenset[Any] = frozenset()
# No WeakValueDictionary: its callback is Python, which drops a Ctrl-C that arrives in it.
_nodes: dict[Hashable, Any] = {}  # weak references
_dead: list[Any] = []  # those of them whose nodes are gone
_serial_of = operator.attrgetter("serial")
_lock = fork_safe_lock()


def node(op: Op, dtype: str, args: tuple[Expr, ...] = (), data: Any = None) -> Expr:
    """Return the one node with these fields, just as given."""
    # As keys, 0.0 would equal -0.0 and NaN nothing.
    key = (op, dtype, args, repr(data) if type(data) is float else data)
    if (known := _nodes.get(key)) is not None and (found := known()) is not None:
        return found
    with _lock:
        if (known := _nodes.get(key)) is None or (found := known()) is None:
            while _dead:
                gone = _dead.pop()
                stale = getattr(gone, "key", None)  # a Ctrl-C may have come before it had one
                if _nodes.get(stale) is gone:
                    del _nodes[stale]
            found = _create(op, dtype, args, data)
            known = _Reference(found, _dead.append)
            known.key, _nodes[key] = key, known
        return found


def _create(op: Op, dtype: str, args: tuple[Expr, ...], data: Any) -> Expr:
    made = Expr()
    made.op, made.dtype, made.args, made.data = op, dtype, args, data
    made.serial, made.bounds = next(_serials), None
    free, reads = _NOTHING, _NOTHING
    for arg in args:
        if not arg.free <= free:
            free = free | arg.free if free else arg.free
        # A variable only stands for a position, even where its extent comes from data.
        if op is not _VAR and not arg.reads <= reads:
            reads = reads | arg.reads if reads else arg.reads
    if op is _VAR or op is _SYMBOL:
        free = free | {data}
    elif op is _REDUCE:
        axes = args[1 + data.arity :]
        free = free - {axis.data for axis in axes}
        reads = reads.union(*(axis.extent.reads for axis in axes))
    elif isinstance(data, Tensor):
        reads = reads | {data.base or data}
    made.free, made.reads = free, reads
    return made


def integer(value: "Expr | int") -> Expr:
    """Return `value` as an index expression."""
    return value if isinstance(value, Expr) else _integer(int(value))


@functools.lru_cache(4096)
def _integer(value: int) -> Expr:
    return node(_CONST, INDEX, (), value)


ZERO, ONE = integer(0), integer(1)
TRUE, FALSE = node(_CONST, "bool", (), True), node(_CONST, "bool", (), False)


def dimension(name: str) -> Expr:
    return node(Op.DIM, INDEX, (), name)


def variable(name: str, extent: Expr | int) -> Expr:
    """Return a new variable over [0, extent)."""
    return node(_VAR, INDEX, (integer(extent),), Token(name))


def symbol(name: str, dtype: str) -> Expr:
    return node(_SYMBOL, dtype, (), Token(name))


def tokens(variables: Iterable[Expr]) -> frozenset[Token]:
    return frozenset(v.data for v in variables)


def constant_of(e: Expr) -> Any:
    """Return the value of `e` if it is a constant, else None."""
    return e.data if e.op is _CONST else None


def terms(e: Expr) -> tuple[dict[Expr, int], int]:
    """Return an index expression as coefficients by atom, and a constant."""
    if e.op is _SUM:
        return dict(zip(e.args, e.data[0], strict=True)), e.data[1]
    return ({}, e.data) if e.op is _CONST else ({e: 1}, 0)


def from_terms(coefficients: dict[Expr, int], constant: int) -> Expr:
    """Return the index expression that has these coefficients and this constant."""
    atoms = sorted([a for a, c in coefficients.items() if c], key=_serial_of)
    if not atoms:
        return integer(constant)
    if len(atoms) == 1 and constant == 0 and coefficients[atoms[0]] == 1:
        return atoms[0]
    return node(_SUM, INDEX, tuple(atoms), (tuple([coefficients[a] for a in atoms]), constant))


def walk(*roots: Expr, skip: tuple[Op, ...] = ()) -> Iterator[Expr]:
    """Yield every node once, operands first, without entering a variable or an op in `skip`."""
    seen: set[Expr] = set()
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        for e in stack[-1][1]:
            if e not in seen:
                seen.add(e)
                if e.args and e.op is not _VAR and e.op not in skip:
                    stack.append((e, iter(e.args)))
                    break
                yield e
        else:
            if (finished := stack.pop()[0]) is not None:
                yield finished


def find(op: Op, *roots: Expr, skip: tuple[Op, ...] = ()) -> list[Expr]:
    return [e for e in walk(*roots, skip=skip) if e.op == op]
