"""Where each sink keeps its running results, and how they reach its outputs."""

from collections.abc import Sequence, Set
from dataclasses import replace

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, Tensor, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.dsl.ir.values import load
from opkiln.schedules.analysis.chains.repairs import repair
from opkiln.schedules.analysis.chains.sinks import Sink
from opkiln.schedules.analysis.chains.sweeps import Sweep
from opkiln.schedules.analysis.strides import flat_offset
from opkiln.schedules.cpu.rules.chain.frame import Frame, assigning
from opkiln.schedules.cpu.statements import Statement
from opkiln.schedules.rewrites.inlining import with_inlined


class Totals:
    """The rows' results are in scratch. The columns' last a whole task, and so are in memory."""

    def __init__(self, frame: Frame, sweep: Sweep, part: Expr) -> None:
        self.frame, self.sweep, self.domain, self.part = frame, sweep, sweep.domain, part
        # For each sink that folds a side, the element that holds each value of its reducer.
        self.of = {sink: self._new(sink) for sink in sweep.sinks if sink.kept is not None}
        # For the load of each of their outputs, the element that stands for it meanwhile.
        self.running = {e: self.of[s][place] for s in self.of for e, place in s.results.items()}

    def start(self, side: Expr) -> list[Statement]:
        """Return the nests that set the results along `side` to their identities."""
        frame, nests = self.frame, list[Statement]()
        for feature, sinks in self._by_feature(side).items():
            stores = [
                assigning(self.of[s], Reduction.of(s.stage.values[0]).reducer.identity)
                for s in sinks
            ]
            if side is self.domain.rows:
                stores = [store.at(frame.at(frame.padded_row)) for store in stores]
                nests.append(frame.nest([*feature, frame.padded_row], *stores))
            else:
                nests.append(frame.nest([side, *feature], *stores))
        return nests

    def finish_rows(self, read_later: Set[Tensor]) -> list[Statement]:
        """Return the nests that write a block's outputs, and those of its epilogues."""
        frame, stores = self.frame, []
        for sink in self.sweep.sinks:
            wanted = [e for e in sink.results if e.data in read_later]
            if sink.kept is self.domain.rows and wanted:
                stores.append((sink, assigning(wanted, wanted)))
        stores += [(epilogue.sink, epilogue.store) for epilogue in self.sweep.epilogues]
        nests: list[Statement] = []
        for sink, store in stores:
            store = store.with_values(replace_nodes(store.values, self.running))
            store = store.at(frame.at(frame.row))
            nests.append(frame.nest(store.in_memory_order([frame.row, *_features(sink)]), store))
        return nests

    def merging_stages(self) -> list[Stage]:
        """Return the stages that fold the tasks' own results for the columns, repairing sums."""
        stages, part = [], variable("part", self.part.extent)
        for sink in self.of:
            if sink.kept is self.domain.columns and not self._is_in_place(sink):
                assert sink.reduction is not None
                sources = self.of[sink]
                if any(term.reads & self._extremes() for term in sink.terms):
                    sources = [sources[0] * repair(sink.terms[0], self.running)]
                sources = substitute_all(sources, {self.part: part})
                totals = Reduction(sink.reduction.reducer, (part,), tuple(sources)).results()
                values = tuple(totals[value.data] for value in sink.stage.values)
                stage = replace(sink.stage, values=values)
                copy = self.sweep.copies.get(sink)
                stages.append(with_inlined(copy.stage, stage) if copy else stage)
        return stages

    def _extremes(self) -> set[Tensor]:
        return {e.data for e in self.running}

    def _new(self, sink: Sink) -> list[Expr]:
        assert sink.reduction is not None
        name, dtypes = sink.stage.label, [source.dtype for source in sink.reduction.sources]
        if sink.kept is self.domain.rows:
            axes = [*_features(sink), self.domain.rows]
            return [self.frame.scratch(name, axes, dtype) for dtype in dtypes]
        if self._is_in_place(sink):
            return self._outputs(sink)
        axes = [*self.domain.batch, self.part, self.domain.columns, *_features(sink)]
        shape = tuple(axis.extent for axis in axes)
        place = [ZERO if axis.extent is ONE else axis for axis in axes]
        return [load(Tensor(f"{name}_parts", shape, dtype), place) for dtype in dtypes]

    def _is_in_place(self, sink: Sink) -> bool:
        """Return whether one task has all of the sink's terms, and can add them in its outputs."""
        assert sink.reduction is not None
        has_all_outputs = len(sink.results) == sink.reduction.reducer.arity
        offset = flat_offset(self._outputs(sink)[0])
        has_vectors = sink.feature is None or index.coefficient(offset, sink.feature) is ONE
        return self.part.extent is ONE and has_all_outputs and has_vectors

    def _outputs(self, sink: Sink) -> list[Expr]:
        if (copy := self.sweep.copies.get(sink)) is not None:
            return [load(copy.store.tensors[0], copy.store.indices)]
        return sorted(sink.results, key=sink.results.__getitem__)

    def _by_feature(self, side: Expr) -> dict[tuple[Expr, ...], list[Sink]]:
        groups: dict[tuple[Expr, ...], list[Sink]] = {}
        for sink in self.of:
            if sink.kept is side:
                groups.setdefault(tuple(_features(sink)), []).append(sink)
        return groups


def _features(sink: Sink) -> Sequence[Expr]:
    return [] if sink.feature is None else [sink.feature]
