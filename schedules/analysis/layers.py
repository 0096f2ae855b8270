"""The layers of a model: contractions of an activation with constant weights."""

from collections.abc import Set
from typing import NamedTuple

from opkiln.dsl.ir.expr import Tensor
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.numeric import Assume, volume
from opkiln.schedules.analysis.contractions import is_contraction
from opkiln.schedules.analysis.costs import bytes_at_ends, elements, reduced_axes, size_in_bytes

_LARGE = 1 << 16  # elements; a rough figure


class Layers(NamedTuple):
    outputs: set[Tensor]
    # The bytes of the largest intermediate that a layer takes. With a large or run-time batch
    # every activation looks too large to store, yet some of this size are stored in any case.
    widest: int
    ends: int  # the bytes of the graph's inputs and outputs


def layers_of(graph: Graph, constants: Set[Tensor]) -> Layers:
    known, outputs, taken = set(constants), set[Tensor](), set[Tensor]()
    for stage in graph.stages:
        if stage.reads and stage.reads <= known:
            known.update(stage.outputs)
        elif not known.isdisjoint(stage.reads) and is_contraction(stage):
            outputs.update(stage.outputs)
            taken |= stage.reads - known
    sizes = [size_in_bytes(tensor, Assume.STORED) for tensor in taken.difference(graph.inputs)]
    return Layers(outputs, max(sizes, default=0), bytes_at_ends(graph))


def streams_weights(stage: Stage, constants: Set[Tensor]) -> bool:
    """Return whether the stage is a vector's product with a large constant matrix."""
    large = [size for t in stage.reads if t in constants and (size := elements(t)) >= _LARGE]
    axes = reduced_axes(stage.values) if large else []
    return bool(axes) and volume([*stage.axes, *axes]) in large
