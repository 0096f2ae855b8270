"""The sinks' running results, in registers, and how they reach the outputs."""

from collections.abc import Sequence, Set
from dataclasses import replace

from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import ZERO, Expr, Tensor, integer, node, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.rewrite import substitute_all, transform
from opkiln.dsl.ir.values import load
from opkiln.schedules.analysis.chains.repairs import repair
from opkiln.schedules.analysis.chains.sinks import Sink
from opkiln.schedules.analysis.chains.sweeps import Sweep
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cuda.kernels import At, Do, Loop, Statement, When
from opkiln.schedules.cuda.rules.chain.frame import Frame
from opkiln.schedules.cuda.rules.staging import fragments
from opkiln.schedules.cuda.rules.staging.fragments import QUAD
from opkiln.schedules.cuda.rules.threads import serial, writes_of
from opkiln.schedules.lowering.memory import fetch, write


class Totals:
    """A contraction's are fragments. Of a fold, the four threads of a row each have a part."""

    def __init__(self, frame: Frame, sweep: Sweep) -> None:
        self.frame, self.sweep = frame, sweep
        self._reducers = {s: s.reduction.reducer for s in sweep.sinks if s.reduction is not None}
        self.of = {
            sink: [
                frame.kernel.new_private("total", frame.features.get(sink, QUAD) // 2, e.dtype)
                for e in reducer.identity
            ]
            for sink, reducer in self._reducers.items()
        }
        self._folds = [sink for sink in self.of if sink.operand is None]
        read = frozenset().union(*(e.reads for sink in sweep.sinks for e in sink.parts))
        # Those that other sinks read on the way. All four threads have them whole.
        self.extremes = [s for s in self._folds if not read.isdisjoint(s.stage.outputs)]
        # For the load of each output of a fold, the register that stands for it meanwhile.
        self.running = {e: self.now(s)[n] for s in self._folds for e, n in s.results.items()}
        self._parts = {
            sink: [Tensor("parts", (integer(frame.sizes.parts), *shape), t.dtype) for t in tensors]
            for sink, tensors in (self.of.items() if frame.sizes.parts > 1 else ())
            for shape in [sink.stage.outputs[0].shape]
        }

    def now(self, sink: Sink) -> list[Expr]:
        return [fetch(tensor, self.frame.i) for tensor in self.of[sink]]

    def assign(self, tensors: Sequence[Tensor], values: Sequence[Expr]) -> list[Expr]:
        """Return the writes of one row's `values`."""
        return [write(t, self.frame.i, value) for t, value in zip(tensors, values, strict=True)]

    def start(self) -> list[Statement]:
        body: list[Statement] = []
        for sink, tensors in self.of.items():
            own = variable("element", tensors[0].shape[0])
            pairs = zip(tensors, self._reducers[sink].identity, strict=True)
            body.append(Loop(own, [Do([write(t, own, e) for t, e in pairs])], unrolled=True))
        return body

    def joining(self, sinks: Sequence[Sink]) -> list[Statement]:
        """Return the statements that give each thread of row `i` the fold of all four parts."""
        body: list[Statement] = []
        for distance in (1, 2):
            for sink in sinks:
                own = self.now(sink)
                others = [node(Op.SHUFFLE, e.dtype, (e, integer(distance))) for e in own]
                both = self._reducers[sink].combine(own, others)
                body.append(Do(self.assign(self.of[sink], both)))
        return body

    def join_quads(self) -> list[Statement]:
        return [self.frame.rows(*self.joining([s for s in self._folds if s not in self.extremes]))]

    def have_nan(self, sinks: Sequence[Sink]) -> Expr:
        """Return a condition that holds if row `i` of one of these contractions has a NaN."""
        tests = []
        for sink in sinks:
            places = (fragments.held_at(self.frame.i, n) for n in range(self.width(sink)))
            tests.append(fragments.has_nan(self.of[sink][0], places))
        return logic.any_of(tests)

    def width(self, sink: Sink) -> int:
        """Return how many of a contraction's features each thread has."""
        return self.frame.features[sink] // QUAD

    def finish(self, kept: Set[Tensor]) -> list[Statement]:
        """Write the outputs that are in `kept`, those of the epilogues among them, or the parts."""
        own = variable("feature", max(map(self.width, self.frame.features), default=1))
        held, stores = dict[Tensor, Expr](), list[tuple[Sink, Store]]()
        for sink, tensors in self.of.items():
            place = self.frame.i if sink.operand is None else fragments.held_at(self.frame.i, own)
            values = tuple(fetch(tensor, place) for tensor in tensors)
            if self._parts:
                indices = (self.frame.part, *sink.stage.axes)
                stores.append((sink, Store(tuple(self._parts[sink]), indices, values)))
                continue
            held.update({e.data: values[n] for e, n in sink.results.items()})
            for tensor in kept & set(sink.stage.outputs):
                stores.append((sink, Store.single(tensor, sink.stage.axes, held[tensor])))
        for epilogue in () if self._parts else self.sweep.epilogues:
            store = epilogue.store
            new = transform(store.values, lambda e: held.get(e.data) if e.op is Op.LOAD else None)
            held.update(zip(store.tensors, new, strict=True))
            for tensor in kept & set(store.tensors):
                alone = replace(store, tensors=(tensor,), values=(held[tensor],))
                stores.append((epilogue.sink, alone))
        stores.sort(key=lambda pair: pair[1].tensors[0].serial)
        writing = [self._writing(sink, store, own) for sink, store in stores]
        return [self.frame.rows(At(self.frame.domain.rows, self.frame.row, writing))]

    def _writing(self, sink: Sink, store: Store, own: Expr) -> Statement:
        frame, effects = self.frame, writes_of(store)
        if sink.feature is None:
            is_own = logic.is_zero(frame.kernel.thread % QUAD + frame.slice)
            return When(is_own, [serial(effects)])
        count = 2 if sink.feature.extent % 2 is ZERO else 1  # neighbours, which make a vector
        run = variable("run", self.width(sink) // count)
        start = frame.slice * frame.features[sink]
        position = variable("position", sink.feature.extent // count)
        points = [{own: run * count + n, sink.feature: position * count + n} for n in range(count)]
        body = serial([e for point in points for e in substitute_all(effects, point)])
        first = start + fragments.own_column(frame.kernel.thread, run * count)
        return Loop(run, [At(position, first // count, [body])], unrolled=True)

    def later_stages(self) -> list[Stage]:
        """Return the stages that fold the parts' results, repairing sums, and then finish them."""
        part, stages = variable("part", self.frame.sizes.parts), []
        own = {s: [load(t, [part, *s.stage.axes]) for t in ts] for s, ts in self._parts.items()}
        before = {e: own[s][n] for s in own if s in self.extremes for e, n in s.results.items()}
        for sink, sources in own.items():
            if any(e.data in sink.terms[0].reads for e in before):
                sources = [sources[0] * repair(sink.terms[0], before)]
            totals = Reduction(self._reducers[sink], (part,), tuple(sources)).results()
            stages.append(
                replace(sink.stage, values=tuple(totals[e.data] for e in sink.stage.values))
            )
        return [*stages, *(epilogue.stage for epilogue in self.sweep.epilogues if own)]

    def at_hand(self, condition: Expr) -> Expr:
        """Return `condition`, of the folds' outputs, on the registers of row `i`."""
        return replace_nodes([condition], self.running)[0]
