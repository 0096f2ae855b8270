"""What a graph tells of its run-time dimensions: one that it shrinks many times over is large."""

from opkiln.dsl.ir.expr import find
from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.ir.numeric import Assume, typical
from opkiln.dsl.ir.ops import Op

# These figures are rough estimates.
_LEAST_FACTOR = 8  # below it, the usual guess leaves enough
_REMAINING = 7  # cells, as when a network takes 224 pixels down by 32


def least_sizes(graph: Graph) -> dict[str, int]:
    """Return the size below which each such dimension is unlikely to be."""
    extents = {e for stage in graph.stages for tensor in stage.outputs for e in tensor.shape}
    sizes: dict[str, int] = {}
    for extent in extents:
        if len(dimensions := find(Op.DIM, extent)) != 1:
            continue
        growth = typical(extent, Assume.LONGEST) - typical(extent, Assume.LONG)
        factor = round((Assume.LONGEST - Assume.LONG) / growth) if growth > 0 else 0
        if factor >= _LEAST_FACTOR:
            name = dimensions[0].data
            sizes[name] = max(sizes.get(name, 0), _REMAINING * factor)
    return sizes
