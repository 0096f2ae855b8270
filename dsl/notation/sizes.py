"""Questions about sizes, which may be run-time dimensions, and about the numbers of axes."""

import functools
import math
import operator
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from tvm import te, tirx

from opkiln.dsl.errors import ArgumentError, ArgumentTypeError
from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import Expr, integer, terms
from opkiln.dsl.ir.numeric import Assume, typical
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.operators.sizes import Shape, Size, equal, is_known, is_static, show, wide
from opkiln.dsl.te.nodes import variables_in
from opkiln.dsl.te.tracing.guards import Guards
from opkiln.dsl.te.tracing.state import current

# While a function of the table runs: the conditions that its kernel must test, with messages.
PENDING = ContextVar[dict[Expr, tuple[Any, str]] | None]("pending", default=None)

_WRITTEN = {
    Op.PRODUCT: operator.mul,
    Op.FLOORDIV: te.floordiv,
    Op.FLOORMOD: te.floormod,
    Op.MIN: te.min,
    Op.MAX: te.max,
}


def expect(condition: Any, message: str) -> bool:
    """Return whether a condition on sizes holds.

    The sizes of the call decide, and the answer becomes a guard. With none at hand it is taken to
    hold, and the kernel refuses other sizes with `message`.
    """
    if isinstance(condition, bool):
        return condition
    guards = _guards(condition)
    read, pending = guards.read(condition), PENDING.get()
    if read.op is Op.CONST or guards.has_sizes:
        return guards.truth(read, None)
    assert pending is not None
    pending.setdefault(read, (condition, message))
    return True


def require(condition: Any, message: str) -> None:
    if not expect(condition, message):
        raise ArgumentError(message)


def is_one(size: Size) -> bool:
    if is_static(size):
        return size == 1
    return not expect(tirx.Not(equal(size, 1)), f"{show(size)} may not be 1 in this kernel")


def is_same(a: Size, b: Size) -> bool:
    """Return whether two sizes are equal whatever the run-time dimensions are."""
    return a == b if is_static(a, b) else is_known(simplest(wide(a) - wide(b)), 0)


def is_usually_negative(size: Size) -> bool:
    """Return whether a formula of run-time dimensions is negative when they are large."""
    return typical(_guards(size).read(size), Assume.LONGEST) < 0


def require_shape(name: str, shape: Shape, expected: Shape) -> None:
    message = f"{name} has shape {show(shape)}; it must be {show(expected)}"
    require(len(shape) == len(expected), message)
    for size, wanted in zip(shape, expected, strict=True):
        require(equal(size, wanted), message)


def simplest(size: Size) -> Size:
    """Return a size in canonical form: an int if it is fixed."""
    if is_static(size):
        return size
    guards = _guards(size)
    return _written(guards.read(size), guards)


def as_index(size: Size) -> Expr:
    return integer(size) if is_static(size) else _guards(size).read(size)


def from_index(e: Expr) -> Size:
    """Return the size that a formula of the declaration's run-time dimensions stands for."""
    return _written(e, current().guards or Guards({}))


def quotient(a: Size, b: Size) -> Size:
    """Return `a // b`, with their common run-time factors cancelled."""
    if is_static(a, b):
        return a // b
    guards = _guards(wide(a) + wide(b))
    whole, rest = index.divided(guards.read(wide(a)), guards.read(wide(b)))
    return simplest(_written(whole, guards) + _written(rest, guards) // b)


def count(shape: Sequence[Size]) -> Size:
    return simplest(math.prod(shape))


def fixed(size: Size) -> int:
    """Return a size as a number. An op then builds a kernel for each value of it."""
    if is_static(size):
        return size
    guards = _guards(size)
    return guards.number(guards.read(size))


def broadcast(*shapes: Shape) -> tuple[Shape, list[list[bool]]]:
    """Return the shape that `shapes` broadcast to, and for each of their axes, if it repeats."""
    rank = max(map(len, shapes), default=0)
    message = f"the shapes {' and '.join(map(show, shapes))} must broadcast"
    result, repeats = [], [[False] * len(shape) for shape in shapes]
    for axis in range(-rank, 0):
        present = [(i, shape[axis]) for i, shape in enumerate(shapes) if len(shape) >= -axis]
        common: Size = 1
        for _, size in present:
            if is_known(size, 1):
                continue
            if is_known(common, 1) or expect(equal(size, common), message):
                common = size if is_known(common, 1) or is_static(size) else common
            elif is_one(common):
                common = size
            elif not is_one(size):
                raise ArgumentError(message)
        for i, size in present:
            repeats[i][axis] = is_known(size, 1) or not expect(equal(size, common), message)
        result.append(common)
    return tuple(result), repeats


def axis_of(dim: Any, rank: int) -> int:
    """Return `dim` counted from the front. A 0-d tensor answers to 0 and -1."""
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise ArgumentTypeError(f"dim is {dim!r}; it must be an integer")
    rank = max(rank, 1)
    if not -rank <= dim < rank:
        raise ArgumentError(f"dim is {dim}; it must be from {-rank} to {rank - 1}")
    return dim % rank


def axes_of(dims: Any, rank: int) -> list[int]:
    axes = [axis_of(dim, rank) for dim in listed(dims)]
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"dim is {dims!r}; each axis may appear once")
    return axes if rank else []


def listed(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def spread(values: tuple[Any, ...], keyword: Any = None) -> tuple[Any, ...]:
    """Return the sizes of a call that gives them one by one, as one sequence or by keyword."""
    if keyword is not None:
        return listed(keyword)
    return listed(values[0]) if len(values) == 1 else values


def replaced(values: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    """Return an index or a shape, with `new` in place of one axis."""
    return (*values[:axis], *new, *values[axis + 1 :])


def _guards(e: Any) -> Guards:
    # An op that is called on tensors which opkiln did not make has no list of dimensions.
    return current().guards or Guards({str(v.__chandle__()): v for v in variables_in(e)})


def _written(e: Expr, guards: Guards) -> Size:
    if e.op is Op.DIM:
        return wide(guards.variables[e.data])
    if e.op in (Op.SUM, Op.CONST):
        coefficients, constant = terms(e)
        parts = [_written(atom, guards) * c for atom, c in coefficients.items()]
        return functools.reduce(operator.add, parts) + constant if parts else constant
    if e.op not in _WRITTEN:
        return guards.number(e)
    return functools.reduce(_WRITTEN[e.op], [wide(_written(arg, guards)) for arg in e.args])
