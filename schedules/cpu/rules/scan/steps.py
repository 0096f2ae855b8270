"""The loops that take a recurrence through one block of steps."""

from collections.abc import Sequence, Set
from dataclasses import replace

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, Tensor, find, node
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import Recurrence
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.schedules.analysis.contractions import is_contraction
from opkiln.schedules.analysis.scans.sequences import is_pointwise
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import flat_offset, stride
from opkiln.schedules.cpu.rules.scan import streams
from opkiln.schedules.cpu.rules.scan.frame import Frame
from opkiln.schedules.cpu.rules.vectorise import nest
from opkiln.schedules.cpu.rules.vectorise.lanes import TRANSPOSED_SIDE
from opkiln.schedules.cpu.statements import Prefetch, Statement, loops


def crosswise_reads(stage: Stage, own: Set[Tensor]) -> list[Expr]:
    """Return the loads from outside that lie along time, where a step wants them side by side."""
    time, *others = stage.axes
    inner = next((axis for axis in reversed(others) if axis.extent is not ONE), None)
    return [
        e
        for e in find(Op.LOAD, *stage.values, skip=(Op.REDUCE,))
        if inner is not None and e.data not in own and not any(i.reads for i in e.args)
        if stride(flat_offset(e), time) == 1 and stride(flat_offset(e), inner) > TRANSPOSED_SIDE
    ]


class Steps:
    def __init__(self, frame: Frame, recurrence: Recurrence) -> None:
        self.frame, self.builder, self.recurrence = frame, frame.builder, recurrence
        self._transposing: list[Statement] = []
        self._copies: dict[Expr, Tensor] = {}  # by the read that was transposed

    def loops(self) -> list[Statement]:
        stages, step, context = self.recurrence.stages, self.frame.step, self.builder.context
        placed = [self._placed(stage) for stage in stages]
        if is_pointwise(self.recurrence) and not any(map(is_contraction, stages)):
            # Time goes around the finished nest, which must not take it for one of its own axes.
            axes = placed[0][0]
            stores = [s.at(dict(zip(own, axes, strict=True))) for own, each in placed for s in each]
            inner = nest.plan(context, axes, *stores, tiles=[self.frame.block, step])
            inner = replace(inner, axes=(step, *inner.axes), prefetches=self._prefetches())
            return [*self._transposing, inner]
        body = list[Statement]()
        for axes, stores in placed:
            if len(stores) == 1:
                body += self.builder.loops_for(axes, stores[0])
            else:
                body.append(nest.plan(context, axes, *stores))
        return [*self._transposing, *loops([step], body)]

    def _placed(self, stage: Stage) -> tuple[list[Expr], list[Store]]:
        """Return the axes of one step of `stage` within the box, and its stores."""
        frame, (time, *others) = self.frame, stage.axes
        cuts = {stage.axes[dim]: cut for dim, cut in frame.cuts_by_dim(stage.outputs[0]).items()}
        positions = {time: frame.origin + frame.step} | {a: cut.position for a, cut in cuts.items()}
        axes = [cuts[axis].inner if axis in cuts else axis for axis in others]
        axes = [axis for axis in axes if axis is not ZERO and axis.extent is not ONE]
        whole = Store.of(stage)
        if not self.builder.context.is_frugal:
            own = set(frame.scan.outputs)
            reads = crosswise_reads(replace(stage, values=whole.values), own)
            placed = whole.with_values(reads).at(positions).values
            copies = {e: self._transposed(e, axes) for e in placed if e.op is Op.LOAD}
        else:
            copies = {}
        store = whole.at(positions)
        stores = frame.in_windows(store.with_values(replace_nodes(store.values, copies)))
        if self.recurrence.is_reverse:
            stores = [s.at({frame.step: frame.step.extent - 1 - frame.step}) for s in stores]
        return axes, stores

    def _transposed(self, read: Expr, axes: Sequence[Expr]) -> Expr:
        """Return a load of a copy of the block's part of `read`, which has time outermost."""
        place = [self.frame.step, *filter(read.uses, axes)]
        shape: list[Expr | int] = [self.frame.size]
        shape += [index.upper_bound(axis.extent) or axis.extent for axis in place[1:]]
        copy = self.builder.new_scratch(f"{read.data.name}_transposed", shape, read.dtype)
        order = [*place[1:-1], place[0], *place[1:][-1:]]
        store = Store.single(copy, place, read)
        self._transposing.append(
            nest.plan(self.builder.context, order, store, tiles=[self.frame.block])
        )
        self._copies[read] = copy
        return node(Op.LOAD, read.dtype, tuple(place), copy)

    def _prefetches(self) -> tuple[Prefetch, ...]:
        if not self._copies:
            return ()
        reads, (beside, *_) = list(self._copies), self._copies.values()
        return tuple(streams.prefetches(self.frame, reads, beside, self.recurrence.is_reverse))
