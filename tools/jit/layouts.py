"""Declare a function on tensors whose axes lie in memory in another order."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tvm import te

from opkiln.dsl.ir.expr import find, tokens
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.te.reader import read_pieces
from opkiln.dsl.te.trace import Declaration, as_outputs

# A tensor's axes, from the outermost in memory to the innermost. Empty for row-major order.
Order = tuple[int, ...]
Orders = tuple[Order, ...]  # of each input, or empty if all are row-major
_Item = TypeVar("_Item")


def permuted(items: Sequence[_Item], order: Order) -> tuple[_Item, ...]:
    return tuple([items[axis] for axis in order] if order else items)


def inverse(order: Order) -> Order:
    return tuple([order.index(axis) for axis in range(len(order))])


def as_stored(shapes: Sequence[Sequence[_Item]], orders: Orders) -> tuple[tuple[_Item, ...], ...]:
    """Return the shapes of the row-major arrays that hold tensors of these shapes."""
    return tuple(map(permuted, shapes, orders or [()] * len(shapes)))


def relaid(fn: Callable[..., Any], orders: Orders, output: Order = ()) -> Callable[..., Any]:
    """Return `fn` as a function of the row-major arrays that hold its inputs.

    An output that has the rank of `output` is given in that order.
    """
    if not orders:
        return fn

    @functools.wraps(fn)
    def on_storage(*stored: te.Tensor) -> Any:
        result = fn(*map(_transposed, stored, map(inverse, orders)))
        outputs = [
            _transposed(y, output) if y.ndim == len(output) else y for y in as_outputs(fn, result)
        ]
        return outputs[0] if isinstance(result, te.Tensor) else tuple(outputs)

    return on_storage


def filtered_inputs(declaration: Declaration) -> frozenset[int]:
    """Return the inputs that slide under a window of weights, in a stage that is no contraction.

    Such a stage, as in a depthwise convolution, is fast only along rows, and packs nothing.
    """
    graph = read_pieces(declaration)[0]
    sources = {tensor: {position} for position, tensor in enumerate(graph.inputs)}
    found: set[int] = set()
    for stage in graph.stages:
        if stage.values[0].op is not Op.RESULT:
            origins = set[int]().union(*(sources.get(tensor, ()) for tensor in stage.reads))
            sources |= dict.fromkeys(stage.outputs, origins)
        elif len(stage.reads) > 1 and not is_contraction(stage):
            axes = tokens(stage.axes)
            for load in find(Op.LOAD, *stage.values):
                if any(index.free & axes and index.free - axes for index in load.args):
                    found.update(sources.get(load.data, ()))
    return frozenset(found)


def is_contraction(stage: Stage) -> bool:
    """Return whether a stage reduces over two operands that each ignore an axis of the other's."""
    axes = tokens(stage.axes)
    used = {load.free & axes for load in find(Op.LOAD, *stage.values)}
    return stage.values[0].op is Op.RESULT and any(a - b and b - a for a in used for b in used)


def _transposed(x: te.Tensor, order: Order) -> te.Tensor:
    if not order:
        return x
    back = inverse(order)
    return te.compute(permuted(x.shape, order), lambda *i: x(*permuted(i, back)), name=x.op.name)
