"""The loops that the stages of a group share.

An axis or a dimension may take several steps for each of the shared loop's: a group norm's channels
share a loop with its groups. That number, its scale, is the ratio of the two extents.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ONE, Expr, Tensor, find
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import typical
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.analysis.costs import size_in_bytes

_LEAST_PLANE = 32  # elements after a dimension that is cut by a scale; a rough estimate

MayScale = Callable[[], bool]  # it is asked only where a scale would be of use


@dataclass(eq=False)
class SharedAxis:
    """A loop of a group: an axis of each member, and a dimension of the tensors that follow."""

    extent: Expr
    # If the axis is a reduction's, each tile gives a partial result, to be folded after the group.
    of_stage: dict[Stage, Expr] = field(default_factory=dict)
    dims: dict[Tensor, int] = field(default_factory=dict)

    def add(self, stage: Stage, axis: Expr, may_scale: MayScale) -> None:
        self.of_stage[stage], self.extent = axis, coarser(self.extent, axis.extent) or self.extent
        for e in find(Op.LOAD, *stage.values):
            if axis in e.args:
                self.dims.setdefault(e.data, e.args.index(axis))
                continue
            for dim, size in enumerate(e.data.shape):
                is_long = typical(index.product(e.data.shape[dim + 1 :])) >= _LEAST_PLANE
                if is_long and keeps_pace(e.args[dim], size, axis, self.extent) and may_scale():
                    self.dims.setdefault(e.data, dim)
        if axis in stage.axes:
            self.dims.update(dict.fromkeys(stage.outputs, stage.axes.index(axis)))

    def scale(self, extent: Expr) -> int:
        return _scale(extent, self.extent) or 1

    def scale_in(self, tensor: Tensor) -> int:
        return self.scale(tensor.shape[self.dims[tensor]])

    @property
    def is_innermost(self) -> bool:
        """Return whether the axis is innermost in the largest tensor that follows it."""
        tensor = max(self.dims, key=size_in_bytes, default=None)
        return tensor is not None and all(
            size is ONE for size in tensor.shape[self.dims[tensor] + 1 :]
        )

    @property
    def has_planes(self) -> bool:
        planes = (index.product(tensor.shape[dim + 1 :]) for tensor, dim in self.dims.items())
        return any(typical(plane) >= _LEAST_PLANE for plane in planes)


def coarser(a: Expr, b: Expr) -> Expr | None:
    """Return whichever extent divides the other."""
    return a if _scale(b, a) else b if _scale(a, b) else None


def keeps_pace(position: Expr, size: Expr, axis: Expr, steps: Expr) -> bool:
    """Return whether `position` and `axis` are always in the same of so many equal parts."""
    own, other = _scale(size, steps), _scale(axis.extent, steps)
    if not (own and other and position.uses(axis)) or position.reads:
        return False
    return position // own is axis // other


def _scale(extent: Expr, steps: Expr) -> int | None:
    if extent is steps:
        return 1
    is_fixed = extent.op is steps.op is Op.CONST and extent.data > steps.data > 1
    return extent.data // steps.data if is_fixed and extent.data % steps.data == 0 else None
