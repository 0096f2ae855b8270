"""Choose a kernel for each shape that a function meets, with as few builds as will do."""

import contextlib
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opkiln.dsl.errors import ArgumentError, Error
from opkiln.dsl.te.reader import read_pieces
from opkiln.dsl.te.trace import Declaration, Shape, name_of, trace
from opkiln.dsl.te.tracing.guards import sizes_at_hand
from opkiln.tools.build import build
from opkiln.tools.compile.request import BUILDING
from opkiln.tools.jit.captures.reads import Reads
from opkiln.tools.jit.captures.watching import Captures
from opkiln.tools.runtime.caller import Shapes, results_of
from opkiln.tools.runtime.kernel import Kernel
from opkiln.tools.runtime.shapes import match

# By the position of an input, a name or None for each of its axes.
Dynamic = Mapping[int, Sequence[str | None]]
Axis = tuple[int, int]  # which input, and which of its axes
Declarations = dict[tuple[Shapes, tuple[str, ...]], Declaration]  # by shapes and dtypes

SHAPES_REMEMBERED = 256
KERNELS_REMEMBERED = 64
BUILDS_BEFORE_WARNING = 8


class Specializer:
    """The kernels of a function that takes only tensors.

    It is in no reference cycle, so its machine code is freed as soon as it is dropped.
    """

    def __init__(
        self, fn: Callable[..., Any], dynamic: Dynamic, objects: Sequence[Any] = ()
    ) -> None:
        self.fn = fn
        self.dynamic = dynamic
        self.objects = objects  # among its attributes, each with its path in the call's template
        self.bridge: Any = None  # the PyTorch bridge keeps its record of this function here
        self._forget()

    def kernel(self, shapes: Shapes, dtypes: tuple[str, ...], target: str = "llvm") -> Kernel:
        """Return the kernel for such inputs, and for what the function would read if it ran now."""
        self.refresh()
        key = shapes, dtypes, target
        return self._kernels.get(key) or self._choose(*key)

    def gpu_kernel(self, shapes: Shapes, dtypes: tuple[str, ...]) -> Kernel:
        return self.kernel(shapes, dtypes, "cuda")

    def refresh(self) -> None:
        if self._captures.have_changed():
            self._forget()

    def declares_as_before(self, before: Declarations, shapes: Shapes, dtypes: Any) -> bool:
        """Return whether the function computes what it did when `declarations` was `before`."""
        self.refresh()
        if before is self.declarations or (shapes, dtypes) not in before:
            return True
        return _fingerprint(before[shapes, dtypes]) == _fingerprint(trace(self.fn, shapes, dtypes))

    def _forget(self) -> None:
        self.declarations: Declarations = {}
        self._reads = Reads()
        self._captures = Captures(None, self._reads)
        self._kernels: dict[Any, Kernel] = {}
        self._choosers = {t: _Chooser(self.fn, self.dynamic, t) for t in ("llvm", "cuda")}

    def _choose(self, shapes: Shapes, dtypes: tuple[str, ...], target: str) -> Kernel:
        sizes = tuple(tuple(map(int, shape)) for shape in shapes)
        with BUILDING:
            kernels, declarations = self._kernels, self.declarations
            chooser = self._choosers[target]
            # Tracing the very shapes gives their own errors, and what a general kernel must return.
            with self._reads.recording():
                declaration = trace(self.fn, sizes, dtypes)
            self._captures = captures = Captures(self.fn, self._reads)
            try:
                kernel = chooser.choose(declaration, sizes, dtypes, self._reads)
            finally:
                captures.forget_changed()
            if len(kernels) >= SHAPES_REMEMBERED:
                del kernels[oldest := next(iter(kernels))]
                declarations.pop(oldest[:2], None)
            kernels[shapes, dtypes, target], declarations[shapes, dtypes] = kernel, declaration
        return kernel


class _Chooser:
    """Chooses kernels for one target. The first shape gets a kernel of its own.

    An axis that changes size becomes a run-time dimension, shared with those that have matched it.
    """

    def __init__(self, fn: Callable[..., Any], dynamic: Dynamic, target: str) -> None:
        self.fn = fn
        self.dynamic = dynamic
        self.target = target
        # Each with the shapes and dtypes that it was built for. Several may differ only in guards.
        self._built: deque[tuple[Any, Kernel]] = deque(maxlen=KERNELS_REMEMBERED)
        self._histories: dict[Any, _History] = {}
        self._warned = False

    def choose(
        self, declaration: Declaration, shapes: Shapes, dtypes: tuple[str, ...], reads: Reads
    ) -> Kernel:
        names = [tensor.op.name for tensor in declaration.inputs]
        expected = [(tuple(map(int, t.shape)), str(t.dtype)) for t in declaration.outputs]
        declared = self._declared_axes(names, shapes)
        history = self._histories.setdefault((dtypes, *map(len, shapes)), _History(shapes))
        axes = history.varying(shapes, names, declared) | declared
        with sizes_at_hand(_pattern(shapes, axes), shapes):
            exact = declaration if axes and reads.asks_if_sizes_are_fixed else None
            possible = self._declarable(shapes, dtypes, axes, exact)
            kernel = self._general(shapes, dtypes, possible, expected) if possible else None
        if axes and (kernel is None or possible != axes):
            self._warn_of_many_builds()
        return kernel or self._serving(shapes, shapes, dtypes)

    def _serving(self, pattern: Sequence[Shape], shapes: Shapes, dtypes: tuple[str, ...]) -> Kernel:
        """Return a kernel for `pattern` whose guards `shapes` pass."""
        for key, kernel in self._built:
            if key == (pattern, dtypes):
                with contextlib.suppress(ArgumentError):
                    results_of(kernel, shapes)
                    return kernel
        kernel = build(self.fn, pattern, dtypes, target=self.target)
        self._built.appendleft(((pattern, dtypes), kernel))
        return kernel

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
        self,
        shapes: Shapes,
        dtypes: tuple[str, ...],
        axes: dict[Axis, str],
        exact: Declaration | None,
    ) -> dict[Axis, str]:
        """Return `axes` without the dimensions that the declaration needs as numbers.

        If `exact` is given, the declaration must also compute just what that does, at `shapes`.
        """

        def traces(trial: dict[Axis, str]) -> bool:
            try:
                general = trace(self.fn, _pattern(shapes, trial), dtypes)
                sizes = {name: shapes[i][j] for (i, j), name in trial.items()}
                return exact is None or _fingerprint(general, sizes) == _fingerprint(exact)
            except Error:
                return False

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
        """Return the kernel with these run-time axes, if there is one and it serves `shapes`."""
        try:
            kernel = self._serving(_pattern(shapes, axes), shapes, dtypes)
            return kernel if results_of(kernel, shapes) == expected else None
        except Error:
            return None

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


def _fingerprint(declaration: Declaration, sizes: Mapping[str, int] | None = None) -> str:
    return read_pieces(declaration, sizes)[0].fingerprint()


def _sizes(shapes: Shapes) -> dict[Axis, int]:
    return {(i, j): size for i, shape in enumerate(shapes) for j, size in enumerate(shape)}


def _pattern(shapes: Shapes, axes: Mapping[Axis, str]) -> tuple[Shape, ...]:
    return tuple(
        tuple(axes.get((i, j), size) for j, size in enumerate(shape))
        for i, shape in enumerate(shapes)
    )
