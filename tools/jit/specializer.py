"""Keep a kernel for each shape that a function meets, while the values that it reads stay."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from opkiln.dsl.autodiff.joint import Label
from opkiln.dsl.process import BUILDING
from opkiln.dsl.te.nodes import operations_in_order
from opkiln.dsl.te.trace import Declaration, name_of, trace
from opkiln.tools.build import announced
from opkiln.tools.jit.captures.reads import Reads
from opkiln.tools.jit.captures.watching import Captures
from opkiln.tools.jit.chooser import Axes, Call, Chooser, Dynamic, fingerprint
from opkiln.tools.jit.layouts import Orders, filtered_inputs
from opkiln.tools.jit.saving import Cuts
from opkiln.tools.runtime.caller import Shapes
from opkiln.tools.runtime.kernel import Kernel

Dtypes = tuple[str, ...]
Declarations = dict[tuple[Shapes, Dtypes], Declaration]

SHAPES_REMEMBERED = 256


class Specializer:
    """The kernels of a function that takes only tensors.

    It is in no reference cycle, so its machine code is freed as soon as it is dropped.
    """

    def __init__(
        self, fn: Callable[..., Any], dynamic: Dynamic, objects: Sequence[Any] = (), why: str = ""
    ) -> None:
        """Start with no kernels. `why` says why the same op needs other ones than before."""
        self.fn = fn
        self.dynamic = dynamic
        self.objects = objects  # among its attributes, each with its path in the call's template
        self.bridge: Any = None  # the PyTorch bridge keeps its record of this function here
        self._forward: tuple[weakref.ref[Specializer], Sequence[int]] | None = None
        self._is_trained = False
        self._forget(why)

    def kernel(
        self, shapes: Shapes, dtypes: Dtypes, target: str = "llvm", orders: Orders = ()
    ) -> Kernel:
        """Return the kernel for such inputs, and for what the function would read if it ran now.

        With `orders`, it takes the row-major arrays that hold the inputs.
        """
        self.refresh()
        key = shapes, dtypes, target, orders
        return self._kernels.get(key) or self._choose(*key)

    def gpu_kernel(self, shapes: Shapes, dtypes: Dtypes) -> Kernel:
        return self.kernel(shapes, dtypes, "cuda")

    def follower(self, backward: Callable[..., Any], used: Sequence[int]) -> "Specializer":
        """Return the kernels of a backward pass, whose run-time axes are this function's.

        `backward` takes the inputs, and then a head for each output in `used`.
        """
        follower = Specializer(backward, self.dynamic)
        follower._forward, self._is_trained = (weakref.ref(self), used), True
        return follower

    def variant(self, fn: Callable[..., Any]) -> "Specializer":
        """Return the kernels of a function of the same inputs, whose sizes have varied as these."""
        variant = Specializer(fn, self.dynamic)
        for target, chooser in variant._choosers.items():
            chooser.histories = self._choosers[target].histories
        return variant

    def refresh(self) -> None:
        if self._captures.have_changed():
            self._forget(f"{self._captures.first_change()} changed")

    def declaration(self, shapes: Shapes, dtypes: Dtypes) -> Declaration:
        """Return what the function declares for these very shapes, and watch what it reads."""
        with BUILDING:
            if (found := self.declarations.get((shapes, dtypes))) is not None:
                return found
            with self._reads.recording():
                found = trace(self.fn, tuple(tuple(map(int, shape)) for shape in shapes), dtypes)
            self._captures = Captures(self.fn, self._reads)
            remember(self.declarations, (shapes, dtypes), found)
            return found

    def unread_inputs(self, shapes: Shapes, dtypes: Dtypes) -> frozenset[int]:
        """Return the positions of the inputs on whose values no output depends."""
        self.refresh()
        if (unread := self._unread.get((shapes, dtypes))) is None:
            declaration = self.declaration(shapes, dtypes)
            read = set(operations_in_order(declaration.outputs))
            unread = frozenset(i for i, x in enumerate(declaration.inputs) if x.op not in read)
            remember(self._unread, (shapes, dtypes), unread)
        return unread

    def worth_keeping(self, shapes: Shapes, dtypes: Dtypes, orders: Orders) -> Orders:
        """Return `orders`, with row-major order for the inputs that are better copied."""
        self.refresh()
        if (copied := self._copied.get((shapes, dtypes))) is None:
            copied = filtered_inputs(self.declaration(shapes, dtypes))
            remember(self._copied, (shapes, dtypes), copied)
        return tuple([() if i in copied else order for i, order in enumerate(orders)])

    def worth_saving(self, shapes: Shapes, dtypes: Dtypes, wrt: Sequence[int]) -> tuple[Label, ...]:
        """Return the tensors that a forward pass should keep for the gradients of `wrt`."""
        self.refresh()
        if (labels := self._saved.get((shapes, dtypes, wrt))) is None:
            with BUILDING:
                stages = operations_in_order(self.declaration(shapes, dtypes).outputs)
                kind = dtypes, wrt, *map(len, shapes), *(op.name for op in stages)
                cuts = self._cuts.setdefault(kind, Cuts(self.fn, shapes, self.dynamic))
                labels = cuts.labels(shapes, dtypes, wrt)
            remember(self._saved, (shapes, dtypes, wrt), labels)
        return labels

    def declares_as_before(self, before: Declarations, shapes: Shapes, dtypes: Dtypes) -> bool:
        """Return whether the function computes what it did when `declarations` was `before`."""
        if (shapes, dtypes) not in before:
            return True
        return fingerprint(before[shapes, dtypes]) == fingerprint(trace(self.fn, shapes, dtypes))

    def _forget(self, why: str) -> None:
        self.declarations: Declarations = {}
        self.launches: dict[Any, Any] = {}  # the bridge's calls that need no checks again
        self.passes: dict[Any, Any] = {}  # likewise, those that autograd records
        self._reads = Reads()
        self._captures = Captures(None, self._reads)
        self._kernels: dict[Any, Kernel] = {}
        self._unread: dict[Any, frozenset[int]] = {}
        self._copied: dict[Any, frozenset[int]] = {}
        self._saved: dict[Any, tuple[Label, ...]] = {}
        self._cuts: dict[Any, Cuts] = {}
        self._choices: dict[Any, tuple[Call, Axes]] = {}
        self._choosers = {t: Chooser(self.fn, self.dynamic, t) for t in ("llvm", "cuda")}
        self._why = why
        self._latest: Call | None = None

    def _choose(self, shapes: Shapes, dtypes: Dtypes, target: str, orders: Orders) -> Kernel:
        sizes = tuple(tuple(map(int, shape)) for shape in shapes)
        with BUILDING:
            kernels, chooser = self._kernels, self._choosers[target]
            # Tracing the very shapes gives their own errors, and what a general kernel must return.
            call = Call(sizes, dtypes, orders, self.declaration(shapes, dtypes))
            captures, reads = self._captures, self._reads
            why = _difference(self._latest, call) if self._latest else self._why
            inputs = [f"{dtype}{list(shape)}" for dtype, shape in zip(dtypes, sizes, strict=True)]
            try:
                with announced(f"{name_of(self.fn)}({', '.join(inputs)})", why):
                    kernel, axes = chooser.choose(
                        call,
                        self._followed(call, target),
                        asks_if_fixed=reads.asks_if_sizes_are_fixed,
                        is_trained=self._is_trained,
                    )
            finally:
                captures.forget_changed()
            self._latest = call
            remember(self._choices, (sizes, dtypes, target), (call, axes))
            remember(kernels, (shapes, dtypes, target, orders), kernel)
        return kernel

    def _followed(self, call: Call, target: str) -> Axes | None:
        """Return the run-time axes that follow from the forward pass's, if this is a backward."""
        if self._forward is None or (forward := self._forward[0]()) is None:
            return None
        used = self._forward[1]
        key = call.shapes[: -len(used)], call.dtypes[: -len(used)], target
        choice = forward._choices.get(key)
        return forward._choosers[target].with_heads(*choice, used) if choice else None


def remember(table: dict[Any, Any], key: Any, value: Any) -> None:
    if len(table) >= SHAPES_REMEMBERED:
        del table[next(iter(table))]
    table[key] = value


def _difference(before: Call, now: Call) -> str:
    """Return how the inputs of one call differ from those of an earlier one."""
    changes = []
    for i, name in enumerate(now.names):
        old, new = before.shapes[i], now.shapes[i]
        if before.dtypes[i] != now.dtypes[i]:
            changes.append(f"{name} went from {before.dtypes[i]} to {now.dtypes[i]}")
        elif len(old) != len(new):
            changes.append(f"{name} went from rank {len(old)} to {len(new)}")
        elif old != new:
            sizes = enumerate(zip(old, new, strict=True))
            changes += [f"{name}.shape[{j}] went from {a} to {b}" for j, (a, b) in sizes if a != b]
        elif len({call.orders[i] if call.orders else () for call in (before, now)}) > 1:
            changes.append(f"the axes of {name} lie in another order")
    return ", ".join(changes[:3])
