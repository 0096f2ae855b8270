"""Choose a kernel for each shape that a function meets, with as few builds as will do."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opkiln.dsl.errors import ArgumentError, Error
from opkiln.dsl.trace import Shape, name_of, trace
from opkiln.tools.build import build
from opkiln.tools.kernel import Kernel, Shapes, results_of
from opkiln.tools.request import BUILDING
from opkiln.tools.shapes import match

# By the position of an input, a name or None for each of its axes.
Dynamic = Mapping[int, Sequence[str | None]]
Axis = tuple[int, int]  # which input, and which of its axes

SHAPES_REMEMBERED = 256
KERNELS_REMEMBERED = 64
BUILDS_BEFORE_WARNING = 8


class Specializer:
    """The kernels of a function that takes only tensors.

    It is in no reference cycle, so its machine code is freed as soon as it is dropped.
    """

    def __init__(self, fn: Callable[..., Any], dynamic: Dynamic) -> None:
        self.fn = fn
        self.dynamic = dynamic
        # From the inputs' shapes and dtypes.
        self.kernel = functools.lru_cache(SHAPES_REMEMBERED)(_Chooser(fn, dynamic).choose)
        self.gpu_kernel = functools.lru_cache(SHAPES_REMEMBERED)(
            _Chooser(fn, dynamic, "cuda").choose
        )
        self.bridge: Any = None  # the PyTorch bridge keeps its record of this function here


class _Chooser:
    """The first shape gets a kernel of its own. An axis that later has another size becomes a
    run-time dimension, shared with the axes that have always had the same size as it.
    """

    def __init__(self, fn: Callable[..., Any], dynamic: Dynamic, target: str = "llvm") -> None:
        self.fn = fn
        self.dynamic = dynamic
        self._build = functools.lru_cache(KERNELS_REMEMBERED)(
            functools.partial(build, fn, target=target)
        )
        self._histories: dict[Any, _History] = {}
        self._warned = False

    def choose(self, shapes: Shapes, dtypes: tuple[str, ...]) -> Kernel:
        shapes = tuple(tuple(map(int, shape)) for shape in shapes)
        # Tracing the very shapes gives their own errors, and what a general kernel must return.
        declaration = trace(self.fn, shapes, dtypes)
        names = [tensor.op.name for tensor in declaration.inputs]
        expected = [(tuple(map(int, t.shape)), str(t.dtype)) for t in declaration.outputs]
        declared = self._declared_axes(names, shapes)
        with BUILDING:
            family = (dtypes, *map(len, shapes))
            history = self._histories.setdefault(family, _History(shapes))
            axes = history.varying(shapes, names, declared) | declared
            possible = self._declarable(shapes, dtypes, axes)
            kernel = self._general(shapes, dtypes, possible, expected) if possible else None
            if axes and (kernel is None or possible != axes):
                self._warn_of_many_builds()
            return kernel or self._build(shapes, dtypes)

    def _declared_axes(self, names: Sequence[str], shapes: Shapes) -> dict[Axis, str]:
        for position, pattern in self.dynamic.items():
            if position >= len(shapes) or len(pattern) != len(shapes[position]):
                raise ArgumentError(
                    f"dynamic[{position}] is {tuple(pattern)}, which does not fit inputs of "
                    f"shapes {list(shapes)}; it needs a name or None for each axis"
                )
        patterns = self.dynamic.items()
        match([(names[i], pattern) for i, pattern in patterns], [shapes[i] for i, _ in patterns])
        return {(i, j): name for i, pattern in patterns for j, name in enumerate(pattern) if name}

    def _declarable(
        self, shapes: Shapes, dtypes: tuple[str, ...], axes: dict[Axis, str]
    ) -> dict[Axis, str]:
        """`axes` without the dimensions that the declaration needs as numbers."""

        def traces(trial: dict[Axis, str]) -> bool:
            try:
                trace(self.fn, _pattern(shapes, trial), dtypes)
            except Error:
                return False
            return True

        if not axes or traces(axes):
            return axes
        kept: dict[Axis, str] = {}
        for dimension in dict.fromkeys(axes.values()):
            trial = kept | {axis: name for axis, name in axes.items() if name == dimension}
            kept = trial if traces(trial) else kept
        return kept

    def _general(
        self, shapes: Shapes, dtypes: tuple[str, ...], axes: dict[Axis, str], expected: Any
    ) -> Kernel | None:
        """The kernel with these run-time axes, if there is one and it serves `shapes`."""
        try:
            kernel = self._build(_pattern(shapes, axes), dtypes)
            return kernel if results_of(kernel, shapes) == expected else None
        except Error:
            return None

    def _warn_of_many_builds(self) -> None:
        if self._build.cache_info().misses >= BUILDS_BEFORE_WARNING and not self._warned:
            self._warned = True
            warnings.warn(
                f"{name_of(self.fn)} is built anew for each shape, as its declaration needs a size "
                "as a number; avoid int(), range() and `if` on sizes that change",
                RuntimeWarning,
                stacklevel=2,
            )


class _History:
    """What the calls so far, all of the same ranks and dtypes, tell of each axis."""

    def __init__(self, shapes: Shapes) -> None:
        self._first = _sizes(shapes)
        self._varied: set[Axis] = set()
        # For each axis, the first of those that have always had its size.
        self._leaders: dict[Axis, Axis] = dict.fromkeys(self._first, (0, 0))

    def varying(
        self, shapes: Shapes, names: Sequence[str], declared: Mapping[Axis, str]
    ) -> dict[Axis, str]:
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
            # A declaration may broadcast along an axis of size 1, and along no other.
            if axis in self._varied and sizes[axis] != 1
        }


def _sizes(shapes: Shapes) -> dict[Axis, int]:
    return {(i, j): size for i, shape in enumerate(shapes) for j, size in enumerate(shape)}


def _pattern(shapes: Shapes, axes: Mapping[Axis, str]) -> tuple[Shape, ...]:
    return tuple(
        tuple(axes.get((i, j), size) for j, size in enumerate(shape))
        for i, shape in enumerate(shapes)
    )
