"""Going through a block's tiles, past those that a mask hides."""

from collections.abc import Sequence

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import INDEX, TRUE, ZERO, Expr, tokens, variable
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import reduce
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.rewrite import substitute, substitute_all
from opkiln.dsl.ir.values import cast, const, select
from opkiln.schedules.analysis.chains.masks import Mask, Truth, span_along, truth_over
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cpu.rules.chain.frame import assigning
from opkiln.schedules.cpu.rules.chain.magnitudes import Magnitudes
from opkiln.schedules.cpu.rules.chain.totals import Totals
from opkiln.schedules.cpu.statements import Let, Statement, loops, when


class Skipping:
    def __init__(self, totals: Totals, mask: Mask | None) -> None:
        self.totals, self.frame, self.mask = totals, totals.frame, mask
        self.magnitudes = Magnitudes(self.frame)
        self._counting: list[Statement] = []
        self._bounds = self._exact = Truth(TRUE, TRUE, True)
        if mask is not None:
            frame = self.frame
            keeps = substitute(mask.keeps, frame.at(frame.row))
            self._bounds = self._exact = truth_over(keeps, tokens([frame.row, frame.column]))
            if not self._bounds.is_tight:
                count = self._flag("kept")
                total = reduce(Op.ADD, cast(keeps, "int32"), [frame.column, frame.row])
                self._counting.append(frame.nest([], assigning([count], [total])))
                is_full = Op.EQ(cast(count, INDEX), frame.row.extent * frame.column.extent)
                self._exact = Truth(is_full, Op.LT(0, count), True)

    def versions(self, roots: Sequence[Expr]) -> list[tuple[Expr, str, Sequence[Expr]]]:
        """Return `roots` for a tile that the mask leaves whole, and for any other."""
        plain = self.mask.dropped_from(roots) if self.mask else roots
        if list(plain) == list(roots):
            return [(TRUE, "", roots)]
        is_whole = self._exact.always
        return [(is_whole, "if nothing is masked", plain), (logic.negate(is_whole), "else", roots)]

    def over_tiles(self, start: list[Statement], tile: list[Statement]) -> list[Statement]:
        """Return `start`, and then `tile` for each tile of a block that could change a result."""
        if self.mask is None:
            return [*start, *self._loop(ZERO, self.frame.origin.extent, tile)]
        before, after = self._safety(self.mask)
        start = [*start, *self._clearing()]
        if before.reads:
            is_safe = self._flag("is_safe")
            start.append(self.frame.nest([], assigning([is_safe], [cast(before, "int32")])))
            before = Op.LT(0, is_safe)
        if after is TRUE:
            return [*start, *self._skipping(self.mask, before, tile)]
        # The rows' results tell whether the hidden terms were negligible. If not, start again.
        frame, attempt, failed = self.frame, variable("attempt", 2), self._flag("failed")
        is_first = logic.is_zero(attempt)
        fails = substitute(
            cast(logic.all_of([before, logic.negate(after)]), "int32"), frame.at(frame.row)
        )
        check = frame.nest([], assigning([failed], [reduce(Op.MAX, fails, [frame.row])]))
        body = [*start, *self._skipping(self.mask, logic.all_of([is_first, before]), tile), check]
        runs = logic.any_of([is_first, Op.LT(0, failed)])
        return loops([attempt], when(runs, body, "at first, or if a hidden term counts"))

    def _safety(self, mask: Mask) -> tuple[Expr, Expr]:
        """Return what skipping depends on: what is known beforehand, and what only afterwards."""
        known = {name: self.magnitudes.greatest(e) for name, e in mask.magnitudes.items()}
        own = {e.data for e in self.totals.running}
        conditions = logic.conjuncts(substitute_all([mask.is_safe], known)[0])
        before = logic.all_of(c for c in conditions if c.reads.isdisjoint(own))
        after = logic.all_of(c for c in conditions if not c.reads.isdisjoint(own))
        return before, replace_nodes([after], self.totals.running)[0]

    def _clearing(self) -> list[Statement]:
        """Return the nests that zero a block's rows of the outputs that have every point."""
        frame, nests = self.frame, list[Statement]()
        for sink in self.totals.sweep.sinks:
            if sink.kept is None:
                zeros = tuple(const(0, term.dtype) for term in sink.terms)
                store = Store(sink.stage.outputs, sink.stage.axes, zeros)
                store = store.at({frame.domain.rows: frame.first_row + frame.row})
                axes = store.in_memory_order([frame.domain.columns, frame.row])
                nests.append(frame.nest(axes, store))
        return nests

    def _skipping(self, mask: Mask, skips: Expr, tile: list[Statement]) -> list[Statement]:
        frame, columns = self.frame, self.frame.domain.columns
        keeps = substitute(mask.keeps, {frame.domain.rows: frame.first_row + frame.row})
        start, stop = span_along(keeps, columns, tokens([frame.row]))
        runs_all = logic.negate(skips)
        if self._counting:
            tile = [
                *self._counting,
                *when(
                    logic.any_of([runs_all, self._exact.sometimes]), tile, "if any point is kept"
                ),
            ]
        tile = when(
            logic.any_of([runs_all, self._bounds.sometimes]), tile, "if any point may be kept"
        )
        return self._loop(select(skips, start, 0), select(skips, stop, columns.extent), tile)

    def _loop(self, start: Expr, stop: Expr, tile: list[Statement]) -> list[Statement]:
        """Cut the columns from `start` to `stop` into tiles of about one width."""
        frame, extent = self.frame, self.frame.origin.extent
        length = variable("length", extent + 1)
        count = index.ceildiv(length, frame.most_columns)
        step = index.round_up(index.ceildiv(length, count), frame.config.tile_rows)
        number = variable("tile", count)
        width = index.minimum(step, length - number * step)
        body = Let(frame.origin, start + number * step, (Let(frame.width, width, tuple(tile)),))
        return [Let(length, index.maximum(stop - start, 0), tuple(loops([number], [body])))]

    def _flag(self, name: str) -> Expr:
        return self.frame.scratch(name, [], "int32")
