"""A write of some values at one place in as many tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ONE, TRUE, ZERO, Expr, Tensor, integer
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.schedules.analysis.strides import by_stride


@dataclass(frozen=True)
class Store:
    """The tensors have one shape. All values are computed before any is written."""

    tensors: tuple[Tensor, ...]
    indices: tuple[Expr, ...]
    values: tuple[Expr, ...]
    where: Expr = TRUE

    @classmethod
    def of(cls, stage: Stage) -> "Store":
        # An axis of extent 1 gets no loop, so nothing may go on using it.
        units = {axis: ZERO for axis in stage.axes if axis.extent is ONE}
        return cls(stage.outputs, stage.axes, stage.values).at(units)

    @classmethod
    def single(cls, tensor: Tensor, indices: Sequence[Expr | int], value: Expr) -> "Store":
        return cls((tensor,), tuple(map(integer, indices)), (value,))

    @property
    def offset(self) -> Expr:
        return index.row_major(self.indices, self.tensors[0].shape)

    def in_memory_order(self, axes: Sequence[Expr]) -> list[Expr]:
        return by_stride(axes, self.offset)

    def at(self, positions: Mapping[Expr, Expr | int]) -> "Store":
        where, *parts = substitute_all([self.where, *self.indices, *self.values], positions)
        rank = len(self.indices)
        return Store(self.tensors, tuple(parts[:rank]), tuple(parts[rank:]), where)

    def only_where(self, condition: Expr) -> "Store":
        return replace(self, where=logic.all_of([self.where, condition]))

    def with_values(self, values: Sequence[Expr]) -> "Store":
        return replace(self, values=tuple(values))

    def with_results(self, reduction: Reduction, totals: Sequence[Expr]) -> "Store":
        """Return the store with `totals` in place of the results of `reduction`."""
        results = dict(zip(reduction.results(), totals, strict=True))
        return self.with_values(replace_nodes(self.values, results))
