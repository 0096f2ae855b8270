"""Decide which axes of a function's inputs are run-time dimensions, so that builds are few."""

import contextlib
import hashlib
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from opkiln.dsl.errors import ArgumentError, Error
from opkiln.dsl.te.reader import read_pieces
from opkiln.dsl.te.trace import Declaration, Shape, name_of, trace
from opkiln.dsl.te.tracing.guards import sizes_at_hand
from opkiln.tools.build import build
from opkiln.tools.jit.layouts import Orders, as_stored, is_contraction, relaid
from opkiln.tools.runtime.caller import Shapes, results_of
from opkiln.tools.runtime.kernel import Kernel
from opkiln.tools.runtime.shapes import match

# By the position of an input, a name or None for each of its axes.
Dynamic = Mapping[int, Sequence[str | None]]
Axis = tuple[int, int]  # which input, and which of its axes
Axes = dict[Axis, str]  # those that are run-time dimensions, with the name of each

KERNELS_REMEMBERED = 64
BUILDS_BEFORE_WARNING = 8


@dataclass(frozen=True)
class Call:
    """The inputs of a call, and what the function declares for those very shapes."""

    shapes: Shapes
    dtypes: tuple[str, ...]
    orders: Orders
    exact: Declaration

    @property
    def names(self) -> list[str]:
        return [tensor.op.name for tensor in self.exact.inputs]

    def pattern(self, axes: Axes) -> tuple[Shape, ...]:
        return tuple(
            tuple(axes.get((i, j), size) for j, size in enumerate(shape))
            for i, shape in enumerate(self.shapes)
        )

    def sizes(self, axes: Axes) -> dict[str, int]:
        return {name: self.shapes[i][j] for (i, j), name in axes.items()}


class Chooser:
    """Chooses kernels for one target. The first shape gets a kernel of its own.

    An axis that changes size becomes a run-time dimension, shared with those that have matched it.
    """

    def __init__(self, fn: Callable[..., Any], dynamic: Dynamic, target: str) -> None:
        self.fn = fn
        self.dynamic = dynamic
        self.target = target
        # Each with the inputs that it was built for. Several may differ only in guards.
        self._built: deque[tuple[Any, Kernel]] = deque(maxlen=KERNELS_REMEMBERED)
        self.histories: dict[Any, _History] = {}
        self._warned = False

    def choose(
        self, call: Call, followed: Axes | None, *, asks_if_fixed: bool, is_trained: bool
    ) -> tuple[Kernel, Axes]:
        """Return a kernel for `call`, and its run-time axes: those of `followed`, if given."""
        shapes, declared = call.shapes, self._declared_axes(call)
        history = self.histories.setdefault((call.dtypes, *map(len, shapes)), _History(shapes))
        axes = history.varying(shapes, call.names, declared) | declared
        if followed is not None:
            axes = followed
        else:
            # A declaration may broadcast along an axis of size 1, and along no other.
            wide = {(i, j): n for (i, j), n in axes.items() if shapes[i][j] != 1} | declared
            axes = (
                axes if wide != axes and self._serves_ones(call, axes, wide, is_trained) else wide
            )
        with sizes_at_hand(call.pattern(axes), shapes):
            possible = self._declarable(call, axes, must_match=asks_if_fixed)
            kernel = self._general(call, possible) if possible else None
        if axes and (kernel is None or possible != axes):
            self._warn_of_many_builds()
        return (kernel, possible) if kernel else (self._serving(call, {}), {})

    def with_heads(self, call: Call, axes: Axes, used: Sequence[int]) -> Axes:
        """Return the run-time axes of the backward pass of a kernel, for heads of `used`."""
        if not axes:
            return {}
        general = self._trace(call, axes)
        names = {variable: name for name, variable in general.dimensions.items()}
        return axes | {
            (i, j): names.get(extent, f"head{position}.shape[{j}]")
            for i, position in enumerate(used, len(call.shapes))
            for j, extent in enumerate(general.outputs[position].shape)
            if not isinstance(extent, tirx.IntImm)
        }

    def _trace(self, call: Call, axes: Axes) -> Declaration:
        with sizes_at_hand(pattern := call.pattern(axes), call.shapes):
            return trace(self.fn, pattern, call.dtypes)

    def _serving(self, call: Call, axes: Axes) -> Kernel:
        """Return a kernel with these run-time axes, whose guards `call` passes."""
        wanted = as_stored(call.pattern(axes), call.orders), call.dtypes, call.orders
        for key, kernel in self._built:
            if key == wanted:
                with contextlib.suppress(ArgumentError):
                    results_of(kernel, as_stored(call.shapes, call.orders))
                    return kernel
        kernel = build(relaid(self.fn, call.orders), *wanted[:2], target=self.target)
        self._built.appendleft((wanted, kernel))
        return kernel

    def _declared_axes(self, call: Call) -> Axes:
        shapes, names = call.shapes, call.names
        for position, pattern in self.dynamic.items():
            if position >= len(shapes) or len(pattern) != len(shapes[position]):
                raise ArgumentError(
                    f"dynamic[{position}] is {tuple(pattern)}, which does not fit inputs of "
                    f"shapes {list(shapes)}; it needs a name or None for each axis"
                )
        patterns = self.dynamic.items()
        match([(names[i], pattern) for i, pattern in patterns], [shapes[i] for i, _ in patterns])
        return {(i, j): name for i, pattern in patterns for j, name in enumerate(pattern) if name}

    def _serves_ones(self, call: Call, axes: Axes, wide: Axes, is_trained: bool) -> bool:
        """Return whether axes that are 1 now can stay run-time dimensions, as all of `axes` are.

        A contraction with one row is much faster in a kernel of its own. That pays in decoding,
        and not for the last batch of an epoch.
        """
        try:
            general, sizes = self._trace(call, axes), call.sizes(axes)
            if not is_trained and any(map(is_contraction, read_pieces(general)[0].stages)):
                return False
            if fingerprint(general, sizes) != fingerprint(self._trace(call, wide), sizes):
                return False
        except Error:
            return False
        return True

    def _declarable(self, call: Call, axes: Axes, *, must_match: bool) -> Axes:
        """Return `axes` without the dimensions that the declaration needs as numbers.

        If it `must_match`, it must also compute just what the exact one does, at these shapes.
        """

        def traces(trial: Axes) -> bool:
            try:
                general = trace(self.fn, call.pattern(trial), call.dtypes)
                sizes = call.sizes(trial)
                return not must_match or fingerprint(general, sizes) == fingerprint(call.exact)
            except Error:
                return False

        if not axes or traces(axes):
            return axes
        kept: Axes = {}
        for dimension in dict.fromkeys(axes.values()):
            trial = kept | {axis: name for axis, name in axes.items() if name == dimension}
            kept = trial if traces(trial) else kept
        return kept

    def _general(self, call: Call, axes: Axes) -> Kernel | None:
        """Return the kernel with these run-time axes, if there is one and it serves `call`."""
        expected = [(tuple(map(int, t.shape)), str(t.dtype)) for t in call.exact.outputs]
        try:
            kernel = self._serving(call, axes)
            results = results_of(kernel, as_stored(call.shapes, call.orders))
        except Error:
            return None
        return kernel if results == expected else None

    def _warn_of_many_builds(self) -> None:
        if len(self._built) >= BUILDS_BEFORE_WARNING and not self._warned:
            self._warned = True
            warnings.warn(
                f"{name_of(self.fn)} is built anew for each shape, as its declaration needs a size "
                "as a number; on sizes that change, use te's functions "
                "in place of int(), range(), math and lookups",
                RuntimeWarning,
                stacklevel=2,
            )


class _History:
    """The sizes that each axis has had, over calls of the same ranks and dtypes."""

    def __init__(self, shapes: Shapes) -> None:
        self._first = _sizes(shapes)
        self._varied: set[Axis] = set()
        # For each axis, the first of those that have always had its size.
        self._leaders: dict[Axis, Axis] = dict.fromkeys(self._first, (0, 0))

    def varying(self, shapes: Shapes, names: Sequence[str], declared: Axes) -> Axes:
        """Take note of `shapes`, and name the dimension of each axis that has varied."""
        sizes = _sizes(shapes)
        self._varied |= {axis for axis, size in sizes.items() if size != self._first[axis]}
        firsts: dict[tuple[Axis, int], Axis] = {}
        self._leaders = {
            axis: firsts.setdefault((leader, sizes[axis]), axis)
            for axis, leader in self._leaders.items()
        }
        dimensions = {self._leaders[axis]: name for axis, name in declared.items()}
        return {
            axis: dimensions.get((i, j), f"{names[i]}.shape[{j}]")
            for axis, (i, j) in self._leaders.items()
            if axis in self._varied
        }


def fingerprint(declaration: Declaration, sizes: Mapping[str, int] | None = None) -> str:
    """Return a digest of what is computed, and of the captured arrays."""
    digest = hashlib.blake2b(read_pieces(declaration, sizes)[0].fingerprint().encode())
    for values in declaration.constants.values():
        digest.update(values.tobytes())
    return digest.hexdigest()


def _sizes(shapes: Shapes) -> dict[Axis, int]:
    return {(i, j): size for i, shape in enumerate(shapes) for j, size in enumerate(shape)}
