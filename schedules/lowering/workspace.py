"""Where stored intermediates lie in one block of memory, which they take turns to use."""

import functools
import warnings
from collections.abc import Sequence, Set
from dataclasses import dataclass

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ZERO, Expr, Tensor
from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.ir.numeric import typical
from opkiln.dsl.ir.show import show_shape
from opkiln.schedules.analysis.costs import size_in_bytes
from opkiln.schedules.interface.program import ALIGNMENT

_ENORMOUS = 1 << 30  # bytes; a round figure


def aligned_size(tensor: Tensor) -> Expr:
    return _aligned_size(tensor.shape, tensor.dtype)


@functools.lru_cache(256)
def _aligned_size(shape: tuple[Expr, ...], dtype: str) -> Expr:
    return index.round_up(index.product(shape) * itemsize(dtype), ALIGNMENT)


def warn_if_enormous(graph: Graph, stored: Sequence[Tensor]) -> None:
    ends = sum(size_in_bytes(tensor) for tensor in (*graph.inputs, *graph.outputs))
    for tensor in stored:
        if (size := size_in_bytes(tensor)) > max(_ENORMOUS, 2 * ends):
            warnings.warn(
                f"stage {tensor.name}, of shape {show_shape(tensor.shape)}, must be stored "
                f"and takes {size / 2**30:.1f} GiB; kernel.explain() shows what reads it",
                stacklevel=2,
            )


@dataclass
class _Slot:
    size: Expr
    busy_until: int


def lay_out(
    tensors: Sequence[Tensor], used_by_step: Sequence[Set[Tensor]]
) -> tuple[dict[Tensor, Expr], Expr]:
    """Return the offset of each of `tensors`, given in order of first use, and the total size."""
    first: dict[Tensor, int] = {}
    last: dict[Tensor, int] = {}
    for step, used in enumerate(used_by_step):
        for tensor in used:
            first.setdefault(tensor, step)
            last[tensor] = step
    slots: list[_Slot] = []
    homes: dict[Tensor, int] = {}
    for tensor in tensors:
        size = aligned_size(tensor)
        free = [i for i, slot in enumerate(slots) if slot.busy_until < first[tensor]]
        if not free:
            free, slots = [len(slots)], [*slots, _Slot(ZERO, -1)]
        homes[tensor] = min(free, key=lambda i: abs(typical(slots[i].size) - typical(size)))
        slots[homes[tensor]] = _Slot(index.maximum(slots[homes[tensor]].size, size), last[tensor])
    offsets = [ZERO]
    for slot in slots:
        offsets.append(offsets[-1] + slot.size)
    return {tensor: offsets[slot] for tensor, slot in homes.items()}, offsets[-1]
