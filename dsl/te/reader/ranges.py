"""Whether each read stays in its tensor: proved, refuted by a point, or checked at run time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opkiln.dsl.errors import OutOfRangeError
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import FALSE, INDEX, TRUE, Expr, Tensor, Token, find, variable, walk
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import evaluate
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, reduce
from opkiln.dsl.ir.rewrite import substitute
from opkiln.dsl.ir.show import show, show_shape
from opkiln.dsl.ir.values import cast, const

NO_FAULT = -(2**63)
_POINTS = 2**16  # tried in the search for a read out of range
_PATHS_PER_NODE = 4
# An index with any other operation in it is checked at run time. A graph's checks are part of the
# key of its tuning record, so this list does not grow with the table of operations.
_SEARCHED = {
    *(Op.CONST, Op.DIM, Op.VAR, Op.SYMBOL, Op.SUM, Op.PRODUCT, Op.CAST, Op.GE0, Op.EQ0),
    *(Op.LT, Op.LE, Op.EQ, Op.NOT, Op.AND, Op.OR, Op.SELECT, Op.MIN, Op.MAX, Op.FABS),
    *(Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.FLOORDIV, Op.FLOORMOD),
    *(Op.EXP, Op.LOG, Op.LOG1P, Op.SQRT, Op.TANH, Op.POW),
}


@dataclass(frozen=True)
class Access:
    """One index of a read or a scattered write, made at the points of `axes` where `path` holds."""

    tensor: Tensor
    axis: int
    position: Expr
    axes: tuple[Expr, ...]
    path: Expr

    @property
    def is_inside(self) -> Expr:
        return logic.within(self.position, self.tensor.shape[self.axis])


def checks_of(
    stage: Stage, *, scattered: int | None = None, given: Expr = TRUE
) -> list[tuple[Stage, str]]:
    """Return the run-time checks that `stage` needs, with their messages, inner reads first.

    Raises on a sure fault. `scattered` is the axis of a scatter, and `given` is known to hold.
    """
    checks: dict[Expr, tuple[Stage, str]] = {}
    writes = () if scattered is None else _scattered_writes(stage, scattered)
    for access in [*accesses_of(stage), *writes]:
        known = logic.all_of([access.path, given])
        if logic.implies(known, access.is_inside) or _search(stage, access):
            continue
        fault = _first_fault(_at_ends(access))
        status = Tensor(f"check of {access.tensor.name}", (), "int64")
        message = (
            f"index {{index}} is out of range for axis {access.axis} of {access.tensor.name}, "
            f"which has shape {show_shape(access.tensor.shape)}: stage {stage.label} "
            f"takes it from {show(access.position)}"
        )
        checks.setdefault(fault, (Stage((status,), (), (fault,)), message))
    return list(reversed(checks.values()))


def accesses_of(stage: Stage) -> Iterator[Access]:
    """Yield each index of each read of `stage`."""
    # A node shared by many branches is reached under any of their conditions.
    reached: dict[Expr, dict[tuple[Expr, ...], list[Expr]]] = {}

    def reach(e: Expr, axes: tuple[Expr, ...], *conditions: Expr) -> None:
        path = logic.all_of(conditions)
        if e.reads and path is not FALSE:
            paths = reached.setdefault(e, {}).setdefault(axes, [])
            paths += [path] if path not in paths else []
            if len(paths) > _PATHS_PER_NODE:
                paths[:] = [logic.any_of(paths)]

    extents = [axis.extent for r in find(Op.REDUCE, *stage.values) for axis in Reduction.of(r).axes]
    for value in stage.values:
        reach(value, stage.axes)
    for e in sorted(walk(*stage.values, *extents), key=lambda part: -part.serial):
        for axes, paths in reached.get(e, {}).items():
            for path in paths:
                for part, inner_axes, condition in _parts(e):
                    reach(part, axes + inner_axes, path, condition)
                if e.op is Op.LOAD:
                    yield from (Access(e.data, i, p, axes, path) for i, p in enumerate(e.args))


def _parts(e: Expr) -> Iterator[tuple[Expr, tuple[Expr, ...], Expr]]:
    """Yield each operand of `e`, with the further axes and the condition under which it counts."""
    if e.op is Op.REDUCE:
        reduction = Reduction.of(e)
        for i, axis in enumerate(reduction.axes):
            yield axis.extent, reduction.axes[:i], TRUE
        yield reduction.where, reduction.axes, TRUE
        yield from ((source, reduction.axes, reduction.where) for source in reduction.sources)
    elif e.op is Op.SELECT:
        condition, a, b = e.args
        yield from ((condition, (), TRUE), (a, (), condition), (b, (), logic.negate(condition)))
    elif e.op in (Op.AND, Op.OR):
        for i, arg in enumerate(e.args):
            earlier = [*e.args[:i], *(later for later in e.args[i + 1 :] if not later.reads)]
            yield arg, (), logic.all_of(earlier if e.op is Op.AND else map(logic.negate, earlier))
    else:
        yield from ((arg, (), TRUE) for arg in e.args)


def _scattered_writes(stage: Stage, axis: int) -> Iterator[Access]:
    """Yield the positions from data that a scatter's condition compares with its `axis`."""
    axes = tuple(a for r in find(Op.REDUCE, *stage.values) for a in Reduction.of(r).axes)
    for position in find(Op.CAST, *find(Op.EQ0, *stage.values)):
        if position.dtype == INDEX:
            batch = tuple(own for own in stage.axes if position.uses(own))
            yield Access(stage.outputs[0], axis, position, batch + axes, TRUE)


def _search(stage: Stage, access: Access) -> bool:
    """Raise if the access can be shown to fail. True if every point was tried and none does."""
    fails = logic.all_of([access.path, logic.negate(access.is_inside)])
    parts = [fails, access.position, *(axis.extent for axis in access.axes)]
    if not all(e.op in _SEARCHED for e in walk(*parts)):
        return False
    names = sorted({d.data for d in find(Op.DIM, *parts, *access.tensor.shape)})
    outcomes = [_try_points(access, fails, sizes) for sizes in _trial_sizes(names)]
    if all(point is not None for point, _ in outcomes):
        point = outcomes[0][0] or {}
        named = [*names, *(axis.data for axis in access.axes if fails.uses(axis))]
        at = ", ".join(f"{getattr(key, 'name', key)}={point[key]}" for key in named)
        raise OutOfRangeError(
            f"stage {stage.label} reads outside {access.tensor.name}, which has shape "
            f"{show_shape(access.tensor.shape)}: its index on axis {access.axis}, "
            f"{show(access.position)}, is {evaluate(access.position, point)}"
            f"{' at ' + at if at else ''}; guard the read with te.if_then_else, or clamp the index"
        )
    return not names and outcomes[0][1]


def _trial_sizes(names: Sequence[str]) -> list[dict[str, int]]:
    """Return sizes so varied that a read which fails for all of them is simply wrong."""
    trials = [dict.fromkeys(names, size) for size in ((12, 1, 2, 3, 97, 2**20) if names else (1,))]
    for name in names if len(names) > 1 else ():
        trials += [{**trials[0], name: size} for size in (1, 2**20)]
    return trials


def _try_points(
    access: Access, fails: Expr, sizes: dict[str, int]
) -> tuple[dict[Token | str, int] | None, bool]:
    """Return a point at which `fails` holds, if one is found, and whether all points were tried."""
    relevant = fails.free.union(*(axis.extent.free for axis in access.axes))
    point: dict[Any, Any] = {**sizes}
    random = np.random.default_rng(0)
    count, is_valid, is_exhaustive = 1, np.asarray(True), True
    is_box = not any(axis.extent.free for axis in access.axes)
    spans = [int(evaluate(a.extent, point)) for a in access.axes if is_box and a.data in relevant]
    if not is_box or math.prod(spans) > _POINTS:
        count, is_exhaustive = _POINTS // 16, False
    lines = iter(
        np.indices([max(n, 0) for n in spans]).reshape(len(spans), -1)
        if is_exhaustive and spans
        else ()
    )
    for axis in access.axes:
        extent = np.asarray(evaluate(axis.extent, point))
        is_valid = is_valid & (extent > 0)
        if axis.data not in relevant:
            point[axis.data] = 0
        elif is_exhaustive:
            point[axis.data] = next(lines)
        else:  # faults gather at the ends
            near = random.geometric(0.5, count) - 1
            choices = [near, extent - 1 - near, random.integers(2**62, size=count)]
            point[axis.data] = np.choose(random.integers(3, size=count), choices) % np.maximum(
                extent, 1
            )
    failed = np.flatnonzero(is_valid & evaluate(fails, point))
    if not failed.size:
        return None, is_exhaustive
    found = {
        key: int(v if np.ndim(v) == 0 else np.asarray(v)[failed[0]]) for key, v in point.items()
    }
    return found, is_exhaustive


def _at_ends(access: Access) -> Access:
    """Test only the two ends of a range from data, where the index just steps along it."""
    for axis in access.axes:
        is_plain = index.coefficient(access.position, axis) is not None and not access.path.uses(
            axis
        )
        if axis.extent.reads and is_plain and not any(a.extent.uses(axis) for a in access.axes):
            end = variable(axis.data.name, 2)
            access = replace(
                access,
                position=substitute(access.position, {axis: end * (axis.extent - 1)}),
                axes=tuple(end if a is axis else a for a in access.axes),
                path=logic.all_of([access.path, logic.below(0, axis.extent)]),
            )
    return access


def _first_fault(access: Access) -> Expr:
    """Return an expression for NO_FAULT, or else for the greatest index that is out of range."""
    conditions = [logic.negate(access.is_inside), *logic.conjuncts(access.path)]
    # Axes that the index has nothing to do with need only be non-empty, so the check stays cheap.
    tied = set(access.position.free)
    links = [*conditions, *(axis for axis in access.axes if axis.extent.free)]
    while any(not link.free <= tied for link in links if link.free & tied):
        tied = tied.union(*(link.free for link in links if link.free & tied))
    apart = [c for c in conditions if c.free and not c.free & tied]
    masked = set[Token]().union(*(link.free for link in links if not link.free & tied))
    happens = [logic.below(0, a.extent) for a in access.axes if a.data not in tied | masked]
    happens.append(
        reduce(Op.MAX, logic.all_of(apart), [a for a in access.axes if a.data in masked])
    )
    where = logic.all_of([*happens, *(c for c in conditions if c not in apart)])
    reported = Op.MAX(cast(access.position, "int64"), const(NO_FAULT + 1, "int64"))
    return reduce(Op.MAX, reported, [axis for axis in access.axes if axis.data in tied], where)
