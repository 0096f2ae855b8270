"""Some nodes of a graph as one kernel, which takes and gives tensors in PyTorch's own layouts."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from opkiln.dsl.errors import ArgumentError, UnsupportedError
from opkiln.dsl.notation.operands import dtype_name
from opkiln.dsl.operators.sizes import shape_of
from opkiln.dsl.te.trace import trace
from opkiln.dsl.te.tracing.guards import sizes_at_hand
from opkiln.tools.build import build
from opkiln.tools.models.pytorch.graph import Reader, function_of, is_size, spec_of
from opkiln.tools.runtime.caller import call_directly, results_of
from opkiln.tools.runtime.kernel import Kernel


def is_view(node: Any) -> bool:
    """Return whether a node only looks at its input's memory. Each user then does so for itself."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    is_alias = getattr(node.target, "is_view", False) and function_of(node) is not None
    return is_alias and node.target is not torch.ops.aten.view.dtype


def with_views(nodes: Iterable[Any]) -> list[Any]:
    """Return `nodes`, each after the views that it reads."""
    found: dict[Any, None] = {}

    def add(node: Any) -> None:
        for source in node.all_input_nodes:
            if source not in found and not is_size(source) and is_view(source):
                add(source)
        found[node] = None

    for node in nodes:
        add(node)
    return list(found)


def usual(size: Any) -> int:
    """Return a size or a stride as it was when PyTorch traced the graph."""
    if isinstance(size, torch.SymInt) and size.node.hint is None:
        raise UnsupportedError("a size depends on data")
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _order(node: Any) -> tuple[int, ...]:
    """Return a tensor's axes as they lie in memory, or as they are if that makes no difference."""
    value = node.meta["val"]
    strides = list(map(usual, value.stride()))
    moved = [axis for axis, size in enumerate(value.shape) if usual(size) > 1 and strides[axis]]
    ranked = iter(sorted(moved, key=lambda axis: -strides[axis]))
    return tuple(next(ranked) if axis in moved else axis for axis in range(value.ndim))


def _inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


def _relaid(x: Any, order: tuple[int, ...]) -> Any:
    return x if order == tuple(range(len(order))) else x.permute(order)


class Segment:
    """Call it on `inputs`, and then on the value of each of `symbols`."""

    def __init__(self, nodes: Sequence[Any], outputs: Sequence[Any], hints: Mapping[Any, int]):
        """`hints` has a usual value for each symbol whose value the graph can tell."""
        self.nodes, self.outputs = with_views(nodes), outputs
        own = set(self.nodes)
        read = dict.fromkeys(x for node in self.nodes for x in node.all_input_nodes)
        self.inputs = [x for x in read if x not in own and not is_size(x)]
        self._orders = list(map(_order, self.inputs))
        self._output_orders = list(map(_order, outputs))
        self._restoring = list(map(_inverse, self._output_orders))
        pairs = list(zip(self.inputs, self._orders, strict=True))
        self._formulas = [[spec_of(x).shape[axis] for axis in order] for x, order in pairs]
        mentioned = [spec_of(x) for x in read if is_size(x)]
        mentioned += [size for shape in self._formulas for size in shape]
        wanted = {symbol for formula in mentioned for symbol in formula.free_symbols}
        told = {size for shape in self._formulas for size in shape}
        # A kernel learns a size only from an array, so each of these comes as an empty one.
        self.symbols = sorted(wanted.intersection(hints) - told, key=str)
        self._patterns = [
            *(tuple(int(n) if n.is_Integer else str(n) for n in shape) for shape in self._formulas),
            *((str(symbol), 0) for symbol in self.symbols),
        ]
        self._dtypes = [dtype_name(spec_of(x).dtype) for x in self.inputs]
        self._dtypes += ["float32"] * len(self.symbols)
        self._usual = [[usual(x.meta["val"].shape[a]) for a in order] for x, order in pairs]
        self._usual += [[hints[symbol], 0] for symbol in self.symbols]
        self._kernels: list[Kernel] = []
        self.__name__ = f"opkiln_{nodes[-1].name}"

    def check(self) -> None:
        """Raise if the nodes cannot be declared."""
        self._at_sizes(trace, self._usual)

    def build(self) -> None:
        self._kernels.append(self._at_sizes(build, self._usual))

    def __call__(self, *arguments: Any) -> list[Any]:
        arrays = [_relaid(x.detach(), o) for x, o in zip(arguments, self._orders, strict=False)]
        arrays += [torch.empty(size, 0, dtype=torch.float32) for size in arguments[len(arrays) :]]
        shapes = tuple([x.shape for x in arrays])
        if not (kernel := next((k for k in self._kernels if _serves(k, shapes)), None)):
            self._kernels.append(kernel := self._at_sizes(build, shapes))
        results = call_directly(kernel, arrays or [torch.empty(0, dtype=torch.float32)])
        return list(map(_relaid, results if self.outputs[1:] else [results], self._restoring))

    def _at_sizes(self, make: Callable[..., Any], shapes: Any) -> Any:
        def graph(*tensors: Any) -> Any:
            return self._declare(tensors)

        with sizes_at_hand(self._patterns, shapes):
            # With no input at all, a kernel would not know that it is to give torch tensors.
            return make(graph, self._patterns or [(0,)], self._dtypes or ["float32"])

    def _declare(self, tensors: Sequence[Any]) -> Any:
        formulas = [*self._formulas, *([symbol] for symbol in self.symbols)]
        pairs = zip(formulas, map(shape_of, tensors), strict=False)
        axes = (axis for both in pairs for axis in zip(*both, strict=False))
        reader = Reader({}, {formula: size for formula, size in axes if formula.is_Symbol})
        for node, x, order, shape in zip(
            self.inputs, tensors, self._orders, formulas, strict=False
        ):
            with reader.nodes.declaring(node.name, "an input"):
                reader.values[node] = _relaid(reader.with_shape(x, shape), _inverse(order))
        for node in self.nodes:
            reader.declare(node)
        results = (reader.values[node] for node in self.outputs)
        return reader.nodes.finished("it", lambda: list(map(_relaid, results, self._output_orders)))


def _serves(kernel: Kernel, shapes: Any) -> bool:
    try:
        results_of(kernel, shapes or ((0,),))
    except ArgumentError:
        return False
    return True
