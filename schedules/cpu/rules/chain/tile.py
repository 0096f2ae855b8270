"""The work on one tile: its products, the running extremes, the terms, and then every sum."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import INDEX, TRUE, Expr, find, symbol, tokens, walk
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.dsl.ir.values import select
from opkiln.schedules.analysis.chains.repairs import repair
from opkiln.schedules.analysis.chains.sinks import Sink
from opkiln.schedules.analysis.contractions import operands
from opkiln.schedules.analysis.costs import cost
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cpu.rules.chain import instruction
from opkiln.schedules.cpu.rules.chain.frame import assigning
from opkiln.schedules.cpu.rules.chain.products import Products
from opkiln.schedules.cpu.rules.chain.skipping import Skipping
from opkiln.schedules.cpu.rules.chain.totals import Totals
from opkiln.schedules.cpu.statements import Nest, Statement, When, when
from opkiln.schedules.lowering.memory import flatten

_WORTH_KEEPING = 3  # operations in a value that two nests need; a rough estimate


class Tile:
    """`body` runs for each tile, and `prologue` once for each block of rows."""

    def __init__(self, totals: Totals, skipping: Skipping) -> None:
        self.totals, self.skipping, self.frame = totals, skipping, totals.frame
        self.domain, self._sinks = totals.domain, totals.sweep.sinks
        self._products = Products(self.frame)
        self._held: dict[Expr, Expr] = {}  # the values that are in scratch, and where
        self._tiles: list[Expr] = []
        self._of_rows: dict[Expr, Expr] = {}
        self._repairs: dict[Sink, Expr] = {}
        self.body: list[Statement] = []
        self._multiply()
        read = frozenset().union(*(e.reads for sink in self._sinks for e in sink.parts))
        running = [sink for sink in self._sinks if not read.isdisjoint(sink.stage.outputs)]
        others = [sink for sink in self._sinks if sink not in running]
        sources = [sink.terms[0] for sink in running]
        self._keep([e for e in sources if cost(self._read([e])) > _WORTH_KEEPING], self._sinks)
        for side in (self.domain.rows, self.domain.columns):
            self._advance([sink for sink in running if sink.kept is side], others)
        self._keep([term for sink in others for term in self._stored_terms(sink)], others)
        for side in (self.domain.rows, self.domain.columns):
            self._fold([sink for sink in others if sink.kept is side and sink.operand is None])
        for sink in others:
            if sink.kept is None:
                self._write(sink)
            elif sink.operand is not None:
                self._contract(sink)

    @property
    def prologue(self) -> list[Statement]:
        frame, nests = self.frame, list(self._products.packing)
        if self._of_rows:
            store = assigning(list(self._of_rows.values()), list(self._of_rows))
            nests.append(frame.nest([frame.padded_row], store.at(frame.at(frame.padded_row))))
        return nests

    def _read(self, roots: Sequence[Expr]) -> list[Expr]:
        return replace_nodes(roots, self._held)

    def _new_tile(self, dtype: str) -> Expr:
        self._tiles.append(
            self.frame.scratch("tile", [self.domain.columns, self.domain.rows], dtype)
        )
        return self._tiles[-1]

    def _multiply(self) -> None:
        for element in self.domain.products([e for sink in self._sinks for e in sink.parts]):
            self._held[element] = self._new_tile(element.dtype)
            self.body += self._products.product(element, self._held[element])

    def _stored_terms(self, sink: Sink) -> list[Expr]:
        """Return the terms that go through a tile, so that all sinks share what they have alike."""
        terms = _terms(sink)
        return (
            terms if sink.operand is not None else [e for e in terms if self.domain.products([e])]
        )

    def _keep(self, terms: Sequence[Expr], readers: Sequence[Sink]) -> None:
        """Compute `terms` in one nest, into the tiles that `readers` then need no more."""
        terms = [term for term in dict.fromkeys(terms) if term not in self._held]
        values = self._read(terms)
        parts = [e for sink in readers for e in (sink.where, *_terms(sink))]
        stand_ins = {term: symbol("term", term.dtype) for term in terms}
        needed = set(walk(*replace_nodes(parts, self._held | stand_ins)))
        free = [tile for tile in self._tiles if tile not in needed]
        self._held = {value: tile for value, tile in self._held.items() if tile not in free}
        for term in terms:
            reused = next((tile for tile in free if tile.dtype == term.dtype), None)
            self._held[term] = self._new_tile(term.dtype) if reused is None else reused
            free = [tile for tile in free if tile is not reused]
        if terms:
            frame, tiles = self.frame, [self._held[term] for term in terms]
            self._add_nest(
                [frame.column, frame.padded_row],
                values,
                lambda values: [assigning(tiles, values).at(frame.at(frame.padded_row))],
            )

    def _advance(self, extremes: Sequence[Sink], others: Sequence[Sink]) -> None:
        """Bring `extremes` up to date, and work out once what that means for the other sinks."""
        if not extremes:
            return
        side, running = extremes[0].kept, self.totals.running
        assert side is not None
        tensors = {tensor for sink in extremes for tensor in sink.stage.outputs}
        results = {e: symbol("old", e.dtype) for sink in extremes for e in sink.results}
        waiting = [sink for sink in others if not sink.terms[0].reads.isdisjoint(tensors)]
        other_side = self.domain.columns if side is self.domain.rows else self.domain.rows
        shifts = operands([sink.terms[0] for sink in waiting], [side], [other_side])
        repairs = {sink: repair(sink.terms[0], results) for sink in waiting}
        derived = [*(e for e in shifts if not e.reads.isdisjoint(tensors)), *repairs.values()]
        kept = {e: self.frame.scratch("running", [side], e.dtype) for e in dict.fromkeys(derived)}

        def with_derived(updates: list[Store]) -> list[Store]:
            pairs = zip(extremes, updates, strict=True)
            new = {e: store.values[i] for sink, store in pairs for e, i in sink.results.items()}
            new = dict(zip(self._placed(side, list(new)), new.values(), strict=True))
            store = assigning(list(kept.values()), list(kept)).at(self._point(side))
            old = self._placed(side, [running[e] for e in results])
            store = store.with_values(replace_nodes(store.values, new))
            return [store.at(dict(zip(results.values(), old, strict=True))), *updates]

        self._fold(extremes, with_derived)
        self._held |= kept
        self._repairs |= {sink: kept[factor] for sink, factor in repairs.items()}

    def _point(self, side: Expr) -> dict[Expr, Expr]:
        """Return the point of the tile for a fold that keeps `side`."""
        return self.frame.at(self.frame.padded_row if side is self.domain.rows else self.frame.row)

    def _placed(self, side: Expr, roots: Sequence[Expr]) -> list[Expr]:
        return substitute_all(roots, self._point(side))

    def _update(self, sink: Sink, totals: Sequence[Expr]) -> Store:
        """Return the store that folds one tile's `totals` into the sink's results."""
        assert sink.reduction is not None
        old = elements = self.totals.of[sink]
        if sink in self._repairs:
            return assigning(elements, [Op.MULADD(old[0], self._repairs[sink], totals[0])])
        return assigning(elements, sink.reduction.reducer.combine(old, totals))

    def _fold(
        self, sinks: Sequence[Sink], more: Callable[[list[Store]], list[Store]] = lambda s: s
    ) -> None:
        if not sinks:
            return
        frame, side = self.frame, sinks[0].kept
        assert side is not None
        is_by_row = side is self.domain.rows
        axis, along = (frame.padded_row, frame.column) if is_by_row else (frame.column, frame.row)
        parts = [(TRUE if _is_sum(s) else s.where, *_terms(s)) for s in sinks]

        def stores(values: Sequence[Expr]) -> list[Store]:
            placed, made = iter(self._placed(side, values)), []
            for sink, own in zip(sinks, parts, strict=True):
                assert sink.reduction is not None
                where, *sources = (next(placed) for _ in own)
                totals = Reduction(
                    sink.reduction.reducer, (along,), tuple(sources), where
                ).results()
                made.append(self._update(sink, totals).at(self._point(side)))
            return more(made)

        self._add_nest([axis], self._read([e for own in parts for e in own]), stores)

    def _write(self, sink: Sink) -> None:
        frame = self.frame
        store = Store(sink.stage.outputs, sink.stage.axes, tuple(self._read(sink.terms)))
        store = store.at(frame.at(frame.row))
        self.body.append(frame.nest(store.in_memory_order([frame.column, frame.row]), store))

    def _contract(self, sink: Sink) -> None:
        assert sink.operand is not None and sink.feature is not None
        frame, is_by_row = self.frame, sink.kept is self.domain.rows
        (weight,) = self._read(_terms(sink))
        row = instruction.for_sink(frame, sink)
        quick = self._products.sums(sink, weight, row, lambda total: self._update(sink, [total]))
        if sink.where is TRUE and row is None:
            self.body += quick
            return
        # A term that is left out has become 0 times the operand, and so may a piece of a weight.
        is_finite = Op.LT(self.skipping.magnitudes.greatest(sink.operand), math.inf)
        axis, along = (frame.row, frame.column) if is_by_row else (frame.column, frame.row)
        assert sink.reduction is not None
        where, source = substitute_all(
            [*self._read([sink.where]), weight * sink.operand], frame.at(frame.row)
        )
        total = replace(sink.reduction, axes=(along,), sources=(source,), where=where).results()
        writes = flatten(self._update(sink, total).at(frame.at(frame.row)))
        exact = Nest((axis, sink.feature), writes, splits_borders=False)
        self.body += when(is_finite, quick, "if the operand is finite")
        self.body.append(When(logic.negate(is_finite), (exact,), "if it is not", is_rare=True))

    def _add_nest(
        self,
        axes: Sequence[Expr],
        values: Sequence[Expr],
        stores: Callable[[Sequence[Expr]], list[Store]],
    ) -> None:
        """Add the nest for `stores(values)`, and another for a tile in which nothing is masked."""
        for condition, description, own in self.skipping.versions(values):
            nest = self.frame.nest(axes, *stores(self._with_rows_kept(own)))
            self.body += when(condition, [nest], description)

    def _with_rows_kept(self, roots: Sequence[Expr]) -> list[Expr]:
        """Read what depends on the row alone from scratch, which is filled once for the block."""
        scratch, rows = self.frame.builder.context.scratch, self.domain.rows
        of_a_row = tokens([*self.domain.batch, rows])
        for e in operands(roots, [rows], [self.domain.columns]):
            for part in find(Op.LOAD, e, skip=(Op.LOAD,)) if e.dtype == INDEX else [e]:
                # An operand inside a reduction also varies along that.
                is_new = part not in self._of_rows and part.uses(rows) and part.free <= of_a_row
                if is_new and part.reads and part.reads.isdisjoint(scratch):
                    self._of_rows[part] = self.frame.scratch("rows", [rows], part.dtype)
        return replace_nodes(roots, self._of_rows)


def _is_sum(sink: Sink) -> bool:
    return sink.reduction is not None and sink.reduction.reducer.kind is Op.ADD


def _terms(sink: Sink) -> list[Expr]:
    """Return the sink's terms. A sum's is 0 where it is left out."""
    return [select(sink.where, sink.terms[0], 0)] if _is_sum(sink) else list(sink.terms)
