"""Loops over an axis that carry a state: `scan`, and running sums, products and extremes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from opkiln.dsl import marks
from opkiln.dsl.batching import map_over_batch
from opkiln.dsl.dtypes import FLOATS, SUPPORTED
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError
from opkiln.dsl.ir.values import working_dtype
from opkiln.dsl.operators import arguments
from opkiln.dsl.operators.arguments import NUMERIC
from opkiln.dsl.operators.selection import is_nan
from opkiln.dsl.operators.sizes import Requirements, equal, shape_of, show, wide
from opkiln.dsl.te.trace import as_tensor, call_declaring, name_of
from opkiln.dsl.te.tracing.arithmetic import log_add_exp
from opkiln.dsl.te.writer import scan_from_nothing

# From the states before a step, its element and its number, to the states after it.
_Combine = Callable[[Sequence[Any], Any, Any], Sequence[Any]]


def scan(
    step: Callable[[Any, Any], Any], init: Any, xs: Any, *, axis: int = 0, reverse: bool = False
) -> tuple[Any, Any]:
    """Return the last carry, and each `y` of `carry, y = step(carry, x)` stacked along `axis`."""
    if not callable(step):
        raise ArgumentTypeError(f"step is {step!r}; it must be a function of (carry, x)")
    reverse = arguments.flag("reverse", reverse)
    starts, inputs = _parts("init", init), _parts("xs", xs)
    if not inputs:
        raise ArgumentError("xs holds no tensor; one must give the number of steps")
    rows = [_time_first(x, _axis("xs", axis, x.ndim), reverse) for x in inputs]
    length, requirements = shape_of(rows[0])[0], Requirements()
    for other in (shape_of(x)[0] for x in rows):
        message = (
            f"xs has the lengths {show(length)} and {show(other)} on axis {axis}; they must agree"
        )
        requirements.add(equal(length, other), message)
    rows = [_resized(x, [length, *x.shape[1:]]) for x in rows]
    states = [te.placeholder([wide(length), *s.shape], s.dtype, "carry") for s in starts]
    returned = []

    def once(*tensors: te.Tensor) -> list[te.Tensor]:
        given = like(init, tensors[: len(starts)]), like(xs, tensors[len(starts) :])
        carry, y = call_declaring(_paired(step), given, {})
        returned.append(y)
        return [*_fitted(_parts("the carry", carry), starts, requirements), *_parts("y", y)]

    given = [*map(_before, states, starts), *rows]
    updates = map_over_batch(once, given, [True] * len(given))
    states += [te.placeholder(y.shape, y.dtype, "y") for y in updates[len(starts) :]]
    results = _closed(states, updates, "scan")
    lasts = [requirements.guard(_last(*pair)) for pair in zip(results, starts, strict=False)]
    ys = [
        requirements.guard(_time_at(y, _axis("the stacked y", axis, y.ndim), reverse))
        for y in results[len(starts) :]
    ]
    return like(init, lasts), like(returned[0], ys)


def cumsum(x: te.Tensor, axis: int = -1) -> te.Tensor:
    """Return the running sum along `axis`, in the dtype of `x`. Floats are added in float64."""
    start = tirx.const(0, _accumulator(x))
    return _running("cumsum", x, axis, [start], lambda before, v, t: [tirx.Add(before[0], v)])[0]


def cumprod(x: te.Tensor, axis: int = -1) -> te.Tensor:
    """Return the running product along `axis`, in the dtype of `x`."""
    start = tirx.const(1, _accumulator(x))
    return _running("cumprod", x, axis, [start], lambda before, v, t: [tirx.Mul(before[0], v)])[0]


def logcumsumexp(x: te.Tensor, axis: int = -1) -> te.Tensor:
    """Return `log(cumsum(exp(x), axis))`, without overflow."""
    start = tirx.const(-math.inf, working_dtype(arguments.dtype_of("x", x, FLOATS)))
    return _running(
        "logcumsumexp",
        x,
        axis,
        [start],
        lambda before, v, t: [log_add_exp(te.logaddexp, before[0], v)],
    )[0]


def cummax(x: te.Tensor, axis: int = -1) -> te.Tensor:
    """Return the running maximum along `axis`. NaN wins, and so does the last of equal values."""
    return running_extreme(x, axis, largest=True)[0]


def running_extreme(x: te.Tensor, axis: int, *, largest: bool) -> list[te.Tensor]:
    """Return the running maximum or minimum, and its int64 index."""
    dtype = working_dtype(arguments.dtype_of("x", x, NUMERIC))
    if dtype in FLOATS:
        worst = tirx.const(-math.inf if largest else math.inf, dtype)
    else:
        worst = te.min_value(dtype) if largest else te.max_value(dtype)

    def combine(before: Sequence[Any], v: Any, t: Any) -> list[Any]:
        wins = tirx.GE(v, before[0]) if largest else tirx.LE(v, before[0])
        wins = tirx.Or(wins, is_nan(v)) if dtype in FLOATS else wins
        return [tirx.Select(wins, v, before[0]), tirx.Select(wins, wide(t), before[1])]

    return _running("cummax" if largest else "cummin", x, axis, [worst, wide(0)], combine)


def _accumulator(x: te.Tensor) -> str:
    dtype = arguments.dtype_of("x", x, NUMERIC)
    return "float64" if dtype in FLOATS else dtype


def _running(
    name: str, x: te.Tensor, axis: int, starts: Sequence[Any], combine: _Combine
) -> list[te.Tensor]:
    """Return the states of a fold after each element. The first is given the dtype of `x`."""
    if not x.ndim:
        row = te.compute([1], lambda t: x(), name=x.op.name)
        return [_first(each) for each in _running(name, row, axis, starts, combine)]
    axis = _axis("x", axis, x.ndim)
    shape = [wide(size) for size in _moved(shape_of(x), axis, 0)]
    states = [te.placeholder(shape, start.ty.dtype, name) for start in starts]

    def update(t: Any, *i: Any) -> Sequence[Any]:
        before = [tirx.Select(t >= 1, s(t - 1, *i), e) for s, e in zip(states, starts, strict=True)]
        return combine(before, x(*_moved((t, *i), 0, axis)).astype(starts[0].ty.dtype), t)

    updates = te.compute(shape, update, name=name)
    first, *others = _closed(states, [updates] if len(states) == 1 else updates, name)
    values = marks.declared_as(first, str(x.dtype)) if first.dtype != x.dtype else first
    return [_time_at(each, axis, False) for each in (values, *others)]


def _closed(states: Sequence[te.Tensor], updates: Sequence[te.Tensor], name: str) -> list[Any]:
    return list(map(scan_from_nothing(name, updates, states).output, range(len(states))))


def _paired(step: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def paired(carry: Any, x: Any) -> Any:
        result = step(carry, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ArgumentTypeError(
                f"{name_of(step)}, the step of a scan, must return a pair (carry, y); y may be None"
            )
        return tuple(like(part, _parts("what the step returns", part)) for part in result)

    paired.__name__ = name_of(step)
    return paired


def _parts(name: str, value: Any) -> list[te.Tensor]:
    """Return the tensors in a tensor, None, or a tuple of such."""
    if value is None or isinstance(value, tuple | list):
        return [tensor for part in value or () for tensor in _parts(name, part)]
    arguments.dtype_of(name, tensor := as_tensor(value), SUPPORTED)
    return [tensor]


def like(model: Any, tensors: Sequence[te.Tensor]) -> Any:
    """Return `model` with `tensors` in place of its own."""
    left = iter(tensors)

    def rebuilt(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return getattr(value, "_make", tuple)([rebuilt(part) for part in value])
        return None if value is None else next(left)

    return rebuilt(model)


def _fitted(
    carry: Sequence[te.Tensor], starts: Sequence[te.Tensor], requirements: Requirements
) -> list[te.Tensor]:
    """Return a step's new carry, which must be like the first."""
    if len(carry) != len(starts):
        raise ArgumentError(
            f"the step returns a carry of {len(carry)} tensors; it must have {len(starts)}, as init"
        )
    for new, start in zip(carry, starts, strict=True):
        requirements.add_shape("the carry that the step returns", new, shape_of(start), "as init")
        if new.dtype != start.dtype:
            raise ArgumentTypeError(
                f"the step returns a carry of dtype {new.dtype}; it must be {start.dtype}, as init"
            )
    return [_resized(new, start.shape) for new, start in zip(carry, starts, strict=True)]


def _axis(name: str, axis: Any, rank: int) -> int:
    if not arguments.is_integer(axis):
        raise ArgumentTypeError(f"axis is {axis!r}; it must be an integer")
    if not -rank <= int(axis) < rank:
        raise ArgumentError(f"axis is {axis!r}, out of range for {name}, which has rank {rank}")
    return int(axis) % rank


def _moved(items: Sequence[Any], source: int, target: int) -> list[Any]:
    moved = list(items)
    moved.insert(target, moved.pop(source))
    return moved


def _view(x: te.Tensor, shape: Sequence[Any], element: Callable[..., Any]) -> te.Tensor:
    extents = [wide(size) for size in shape]
    return te.compute(extents, lambda *i: element(*i), name=x.op.name, attrs={marks.IN_RANGE: True})


def _resized(x: te.Tensor, shape: Sequence[Any]) -> te.Tensor:
    """Return `x` with other formulas for its extents, which a requirement says are equal."""
    return _view(x, shape, x)


def _first(x: te.Tensor) -> te.Tensor:
    return _view(x, [], lambda: x(0))


def _time_first(x: te.Tensor, axis: int, reverse: bool) -> te.Tensor:
    shape = _moved(shape_of(x), axis, 0)
    return _view(
        x, shape, lambda t, *i: x(*_moved((shape[0] - 1 - t if reverse else t, *i), 0, axis))
    )


def _time_at(x: te.Tensor, axis: int, reverse: bool) -> te.Tensor:
    def element(*i: Any) -> Any:
        t, *rest = _moved(i, axis, 0)
        return x(x.shape[0] - 1 - t if reverse else t, *rest)

    return _view(x, _moved(shape_of(x), 0, axis), element)


def _before(state: te.Tensor, start: te.Tensor) -> te.Tensor:
    return _view(state, state.shape, lambda t, *i: tirx.Select(t >= 1, state(t - 1, *i), start(*i)))


def _last(state: te.Tensor, start: te.Tensor) -> te.Tensor:
    length = wide(shape_of(state)[0])
    return _view(
        state, start.shape, lambda *i: tirx.Select(length >= 1, state(length - 1, *i), start(*i))
    )
