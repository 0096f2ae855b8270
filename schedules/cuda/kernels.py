"""A kernel as statements over the expression language, which gains these operations:

fetch(offset, guard)        an element of the tensor in `data`, or 0 unless `guard` holds
put(offset, guard, value)   writes one, if `guard` holds
atomic(offset, guard, value)    folds `value` into one; `data` is (tensor, the reducer's kind)
shuffle(value, distance)    `value` in the thread whose number is ours xor `distance`
address(offset)             of an element, for a call
call(arguments)             of the device function named in `data`
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import TRUE, Expr, Tensor, find, integer, node, variable, walk
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.analysis.stores import Store, with_fetches
from opkiln.schedules.lowering import reductions


@dataclass(frozen=True)
class Do:
    """Puts, atomics and calls. All their operands are computed before any takes effect."""

    effects: Sequence[Expr]


@dataclass(frozen=True)
class Loop:
    axis: Expr
    body: Sequence["Statement"]
    unrolled: bool = False


@dataclass(frozen=True)
class At:
    """Runs `body` with `axis` at `position`, unless that is past its end."""

    axis: Expr
    position: Expr
    body: Sequence["Statement"]


@dataclass(frozen=True)
class When:
    condition: Expr
    body: Sequence["Statement"]


@dataclass(frozen=True)
class Barrier:
    pass


Statement = Do | Loop | At | When | Barrier


@dataclass
class Kernel:
    """A one-dimensional grid of one-dimensional blocks."""

    block: Expr
    thread: Expr
    body: list[Statement] = field(default_factory=list)
    shared: list[Tensor] = field(default_factory=list)
    private: list[Tensor] = field(default_factory=list)  # each thread's own
    is_reproducible: bool = True

    @classmethod
    def of(cls, blocks: Expr, threads: int) -> "Kernel":
        return cls(variable("block", blocks), variable("thread", threads))

    @property
    def threads(self) -> int:
        return self.thread.extent.data

    @property
    def shared_bytes(self) -> int:
        return sum(t.shape[0].data * itemsize(t.dtype) for t in self.shared)

    def new_shared(self, name: str, size: int, dtype: str) -> Tensor:
        self.shared.append(Tensor(name, (integer(size),), dtype))
        return self.shared[-1]

    def new_private(self, name: str, size: int, dtype: str) -> Tensor:
        self.private.append(Tensor(name, (integer(size),), dtype))
        return self.private[-1]

    def written(self) -> list[Tensor]:
        roots = list(_expressions(self.body))
        found = [e.data for e in find(Op.PUT, *roots)] + [
            e.data[0] for e in find(Op.ATOMIC, *roots)
        ]
        return list(dict.fromkeys(found))

    def buffers(self) -> list[Tensor]:
        """The tensors in global memory that it touches."""
        roots = list(_expressions(self.body))
        roots += [axis.extent for axis in find(Op.VAR, *roots)]
        read = sorted({t for e in walk(*roots) for t in e.reads}, key=lambda t: t.serial)
        own = {*self.shared, *self.private}
        return [t for t in dict.fromkeys([*read, *self.written()]) if t not in own]


def _expressions(statements: Sequence[Statement]) -> Iterator[Expr]:
    for statement in statements:
        if isinstance(statement, Do):
            yield from statement.effects
        elif not isinstance(statement, Barrier):
            yield statement.condition if isinstance(statement, When) else statement.axis
            yield from [statement.position] if isinstance(statement, At) else []
            yield from _expressions(statement.body)


def fetch(tensor: Tensor, offset: Expr | int) -> Expr:
    """An element that is known to lie inside `tensor`."""
    return node(Op.FETCH, tensor.dtype, (integer(offset), TRUE), tensor)


def put(tensor: Tensor, offset: Expr | int, value: Expr, guard: Expr = TRUE) -> Expr:
    return node(Op.PUT, "void", (integer(offset), guard, value), tensor)


def address(tensor: Tensor, offset: Expr | int) -> Expr:
    return node(Op.ADDRESS, "handle", (integer(offset),), tensor)


def call(function: str, *arguments: Expr | int) -> Expr:
    return node(Op.CALL, "void", tuple(map(integer, arguments)), function)


def puts(store: Store) -> list[Expr]:
    """The effects of `store`. Its loads are guarded now, while its axes' ranges are plain."""
    pairs = zip(store.tensors, store.values, strict=True)
    return with_fetches([put(tensor, store.offset, value, store.where) for tensor, value in pairs])


def serial(effects: Sequence[Expr]) -> Do:
    """`effects`, with each reduction in them carried out by the one thread."""
    return Do(reductions.rewrite(effects, lambda r: reductions.in_order(reductions.fusing(r))))


def size_of(axes: Sequence[Expr]) -> Expr:
    return index.product(index.maximum(axis.extent, 0) for axis in axes)


def positions(flat: Expr, axes: Sequence[Expr]) -> dict[Expr, Expr]:
    """The point of `axes` that is number `flat` in row-major order."""
    return dict(zip(axes, index.unravel(flat, [axis.extent for axis in axes]), strict=True))


def shared_out(flat: Expr, thread: Expr, body: Sequence[Statement]) -> Statement:
    """A loop in which the values of `thread` take the values of `flat` in turn."""
    step = variable("step", index.ceildiv(flat.extent, thread.extent))
    is_short = step.extent.op is Op.CONST and step.extent.data <= 8
    return Loop(step, [At(flat, step * thread.extent + thread, body)], unrolled=is_short)
