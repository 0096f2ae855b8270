"""What the CPU rules produce and the emitter consumes: loops over nests of flat reads and writes.

Two more kinds of node occur here. `fetch(offset, guard)` reads its tensor's flat memory, and gives
any value where the guard is false. `write(guard, offset, values...)` writes its tensors.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import TRUE, Expr, Tensor, node
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import transform
from opkiln.dsl.ir.values import cast, working_dtype
from opkiln.schedules.analysis.stores import Store, with_fetches


@dataclass(frozen=True)
class Prefetch:
    """With each vector read from `beside`, ask for what lies `ahead` of that offset in `tensor`."""

    beside: Tensor
    tensor: Tensor
    ahead: Expr
    is_due_soon: bool = False  # then into the nearest cache, else into the second


@dataclass(frozen=True)
class Nest:
    """`writes`, at every point of `axes`."""

    axes: tuple[Expr, ...]
    writes: tuple[Expr, ...]
    # A variable over the lanes of a vector. Either `vector` is split by it, or reductions are.
    lane: Expr | None = None
    vector: Expr | None = None
    # Copies of the body that are jammed together, by axis; in whole vectors for `vector`.
    unroll: dict[Expr, int] = field(default_factory=dict)
    prefetches: tuple[Prefetch, ...] = ()
    splits_borders: bool = True  # else the code stays small, and tests every condition


@dataclass(frozen=True)
class Loop:
    axis: Expr
    body: tuple["Statement", ...]
    is_parallel: bool = False


@dataclass(frozen=True)
class When:
    condition: Expr
    body: tuple["Statement", ...]
    occasion: str  # the condition in words


Statement = Nest | Loop | When


def loops(
    axes: Sequence[Expr], body: Sequence[Statement], *, parallel: bool = False
) -> list[Statement]:
    statements = list(body)
    for axis in reversed(axes):
        statements = [Loop(axis, tuple(statements), parallel)]
    return statements


def tasks_of(step: Sequence[Statement]) -> tuple[list[Expr], Sequence[Statement]]:
    """The outermost parallel loops of a step, which make its tasks, and the body of one task."""
    axes = []
    while len(step) == 1 and isinstance(loop := step[0], Loop):
        if not loop.is_parallel or loop.axis.extent.free:
            break
        axes.append(loop.axis)
        step = loop.body
    return axes, step


def tensors_of(statements: Sequence[Statement]) -> list[Tensor]:
    """All that `statements` write or read, in a fixed order."""
    found: dict[Tensor, None] = {}
    for statement in statements:
        if isinstance(statement, Nest):
            roots = [*statement.writes, *(axis.extent for axis in statement.axes)]
            found.update(dict.fromkeys(hint.tensor for hint in statement.prefetches))
            found.update(dict.fromkeys(t for write in statement.writes for t in write.data))
        else:
            roots = [statement.condition if isinstance(statement, When) else statement.axis.extent]
            found.update(dict.fromkeys(tensors_of(statement.body)))
        reads = frozenset[Tensor]().union(*(root.reads for root in roots))
        found.update(dict.fromkeys(sorted(reads, key=lambda tensor: tensor.serial)))
    return list(found)


def fetch(tensor: Tensor, indices: Sequence[Expr | int]) -> Expr:
    """An element that the caller knows to be inside `tensor`."""
    element = node(Op.FETCH, tensor.dtype, (index.row_major(indices, tensor.shape), TRUE), tensor)
    return cast(element, working_dtype(tensor.dtype))


def flatten(*stores: Store) -> tuple[Expr, ...]:
    """The writes for `stores`, whose indices must be in range wherever they apply."""
    writes = [
        node(
            Op.WRITE,
            "void",
            (s.where, s.offset, *s.values),
            s.tensors,
        )
        for s in stores
    ]
    return tuple(with_fetches(writes))


def guarded(roots: Sequence[Expr], axis: Expr, condition: Expr) -> list[Expr]:
    """`roots` with every access that moves with `axis` made only where `condition` holds."""

    def guard(e: Expr) -> Expr | None:
        if e.op is Op.FETCH and e.uses(axis):
            return node(e.op, e.dtype, (e.args[0], logic.all_of([e.args[1], condition])), e.data)
        if e.op is Op.WRITE:
            return node(e.op, e.dtype, (logic.all_of([e.args[0], condition]), *e.args[1:]), e.data)
        return None

    return list(roots) if condition is TRUE else transform(roots, guard)
