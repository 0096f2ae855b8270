"""The loops in which a stage reads a block of a scan's steps while those are in cache."""

from collections.abc import Sequence
from dataclasses import replace

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.bounds import greatest
from opkiln.dsl.ir.expr import ZERO, Expr, Tensor, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reducer, Reduction, builtin
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.values import cast, load
from opkiln.schedules.analysis.scans.readers import Reader
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import by_stride, flat_offset, stride
from opkiln.schedules.cpu.rules.scan.frame import Frame
from opkiln.schedules.cpu.rules.vectorise import nest
from opkiln.schedules.cpu.statements import Statement, when


class Reading:
    """A reduction over time, or over sequences of other tasks, leaves partial results.

    `start` runs before a task's first block, and the stage `finishing` after all tasks.
    """

    def __init__(self, frame: Frame, reader: Reader) -> None:
        self.frame, self.reader = frame, reader
        self.cuts = dict(zip(reader.sequences, frame.cuts, strict=True))
        folded = reader.reduction.axes if reader.reduction else ()
        self.parts = [c.outer for v, c in self.cuts.items() if v in folded and c.outer is not ZERO]
        self.folds_time = reader.time in folded
        self.start: list[Statement] = []
        self.finishing: Stage | None = None
        self.store = reader.store
        if reader.reduction and (self.parts or self.folds_time):
            self._keep_partial_results(reader.reduction)

    def loops(self) -> list[Statement]:
        frame, time, shift = self.frame, self.reader.time, self.reader.shift
        last = frame.block.extent - 1
        if time is None:
            block = index.minimum(index.maximum(shift, 0) // frame.size, last)
            return when(
                logic.is_zero(frame.block - block), self._at({}), "in the block that it reads"
            )
        statements = self._during(time, frame.origin + shift, frame.step)
        # Its range may pass the scan's at either end.
        for block, start, stop in ((ZERO, ZERO, shift), (last, frame.length + shift, time.extent)):
            if greatest(stop - start) > 0:
                rest = self._during(time, start, variable("t", index.maximum(stop - start, 0)))
                statements += when(logic.is_zero(frame.block - block), rest, "beyond the steps")
        return statements

    def _during(self, time: Expr, start: Expr, step: Expr) -> list[Statement]:
        return self._at({time: (step, start + step)}, logic.within(start + step, time.extent))

    def _at(self, moved: dict[Expr, tuple[Expr, Expr]], *exists: Expr) -> list[Statement]:
        """Return the loops in which each variable of `moved` is a position over a new variable."""
        moved = moved | {v: (cut.inner, cut.position) for v, cut in self.cuts.items()}
        positions, store = {v: position for v, (_, position) in moved.items()}, self.store
        if (whole := self.reader.reduction) is None:
            store = store.at(positions)
        else:
            part = whole.at(positions, _inner(whole.axes, moved))
            if self.folds_time:
                part, exists = replace(part, where=logic.all_of([part.where, *exists])), ()
            store = store.with_results(whole, part.results()).at(positions)
        (store,) = self.frame.in_windows(store.only_where(logic.all_of(exists)))
        axes, builder = _inner(self.reader.axes, moved), self.frame.builder
        if self.frame.step in axes and _narrows_across(store, self.frame.step):
            return self._narrowed_first(axes, store)
        return builder.loops_for(axes, store)

    def _narrowed_first(self, axes: Sequence[Expr], store: Store) -> list[Statement]:
        """Return the nests that narrow a block and then transpose it, with fewer shuffles."""
        builder, (value,) = self.frame.builder, store.values
        order = by_stride(axes, flat_offset(value.args[0]))
        shape = [index.upper_bound(axis.extent) or axis.extent for axis in order]
        narrow = builder.new_scratch("narrowed", shape, value.dtype)
        return [
            nest.plan(builder.context, order, Store.single(narrow, order, value)),
            *builder.loops_for(axes, store.with_values([load(narrow, order)])),
        ]

    def _keep_partial_results(self, reduction: Reduction) -> None:
        stage, reducer = self.reader.stage, _for_running_totals(reduction.reducer, self.folds_time)
        shape = (*(part.extent for part in self.parts), *stage.outputs[0].shape)
        tensors = tuple(Tensor(f"{stage.label}_partial", shape, e.dtype) for e in reducer.identity)
        here = (*self.parts, *self.store.indices)
        values = [cast(e, t.dtype) for e, t in zip(reduction.results(), tensors, strict=True)]
        if self.folds_time:
            values = list(reducer.combine([load(tensor, here) for tensor in tensors], values))
            moved = {v: (cut.inner, cut.position) for v, cut in self.cuts.items()}
            blank = Store(tensors, here, reducer.identity, self.store.where)
            blank = blank.at({v: position for v, (_, position) in moved.items()})
            context = self.frame.builder.context
            self.start.append(nest.plan(context, _inner(self.reader.axes, moved), blank))
        self.store = Store(tensors, here, tuple(values), self.store.where)
        parts, own = [variable("part", part.extent) for part in self.parts], Store.of(stage)
        sources = tuple(load(tensor, [*parts, *own.indices]) for tensor in tensors)
        totals = Reduction(reducer, tuple(parts), sources).results() if parts else sources
        results = self.reader.declared_results()
        folded = {e: cast(total, e.dtype) for e, total in zip(results, totals, strict=True)}
        self.finishing = replace(stage, values=tuple(replace_nodes(own.values, folded)), notes=())


def _inner(axes: Sequence[Expr], moved: dict[Expr, tuple[Expr, Expr]]) -> list[Expr]:
    inner = (moved[axis][0] if axis in moved else axis for axis in axes)
    return [axis for axis in inner if axis is not ZERO]


def _narrows_across(store: Store, step: Expr) -> bool:
    """Return whether `store` only makes a float64 a float32, in a tensor that lies along time."""
    value, *others = store.values
    is_cast = not others and value.op is Op.CAST and value.args[0].op is Op.LOAD
    is_narrowing = is_cast and (value.args[0].dtype, value.dtype) == ("float64", "float32")
    return is_narrowing and stride(store.offset, step) == 1 < stride(
        flat_offset(value.args[0]), step
    )


def _for_running_totals(reducer: Reducer, is_running: bool) -> Reducer:
    """Return `reducer`, in float64 if it is a running sum, whose error must not grow with time."""
    is_narrow_sum = reducer.kind is Op.ADD and reducer.identity[0].dtype == "float32"
    return builtin(Op.ADD, "float64") if is_running and is_narrow_sum else reducer
