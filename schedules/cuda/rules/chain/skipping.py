"""Going through a block's tiles, past those that a mask hides."""

from collections.abc import Callable, Sequence

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import FALSE, TRUE, ZERO, Expr, Tensor, terms, tokens, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, builtin, reduce
from opkiln.dsl.ir.rewrite import substitute
from opkiln.dsl.ir.values import select
from opkiln.schedules.analysis.chains.intervals import spread_out
from opkiln.schedules.analysis.chains.masks import Mask, mask_of, span_along, truth_over
from opkiln.schedules.analysis.chains.sinks import Domain
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import by_stride, principal_offset
from opkiln.schedules.cuda.kernels import At, Do, Kernel, Statement, When, address, invoke
from opkiln.schedules.cuda.rules import rows
from opkiln.schedules.cuda.rules.chain.totals import Totals
from opkiln.schedules.cuda.rules.lanes import Lanes
from opkiln.schedules.cuda.rules.threads import positions, size_of
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.gpu import WARP
from opkiln.schedules.lowering.memory import fetch, with_fetches, write

_PARTS, _LANES = 128, 256  # blocks and threads that measure the operands; rough estimates


class Skipping:
    """`kernels` run before the sweep, and `prologue` at the start of each of its blocks."""

    def __init__(self, choices: Choices, totals: Totals) -> None:
        self.frame, sweep = totals.frame, totals.sweep
        # A sink that stores each point has to visit each.
        is_folded = all(sink.kept is not None for sink in sweep.sinks)
        self.mask = mask_of(sweep.domain, sweep.sinks) if is_folded else None
        self.kernels, self.prologue = list[Kernel](), list[Statement]()
        self._is_safe, self.fails = TRUE, FALSE  # known beforehand; and for row `i`, afterwards
        self._row = variable("row", self.frame.height)
        if self.mask is not None:
            if _widens(self.mask.keeps, sweep.domain):  # the longest blocks should not start last
                self.frame.take_last_rows_first()
            known = self._magnitudes(choices, self.mask)
            own = {e.data for e in totals.running}
            conditions = logic.conjuncts(substitute(self.mask.is_safe, known))
            before = logic.all_of(c for c in conditions if c.reads.isdisjoint(own))
            after = logic.all_of(c for c in conditions if not c.reads.isdisjoint(own))
            if before is not TRUE:
                flag = self.frame.kernel.new_private("is_safe", 1, "bool")
                self.prologue.append(self.frame.do([write(flag, 0, before)]))
                self._is_safe = fetch(flag, 0)
            self.fails = logic.all_of([self._is_safe, logic.negate(totals.at_hand(after))])

    def tiles(self, is_first: Expr) -> tuple[Callable[[list[Statement]], Statement], Expr, Expr]:
        """Return what binds two values around some statements: the first tile, and their count."""
        frame, start, stop = self.frame, ZERO, self.frame.tile.extent
        if self.mask is not None:
            skips, size = logic.all_of([is_first, self._is_safe]), frame.sizes.columns
            keeps = substitute(self.mask.keeps, {frame.domain.rows: frame.first_row + self._row})
            low, high = with_fetches(span_along(keeps, frame.domain.columns, tokens([self._row])))
            start = select(skips, index.minimum(low // size, stop), start)
            stop = select(skips, index.ceildiv(high, size), stop)
        first, count = (variable(name, frame.tile.extent + 1) for name in ("first", "count"))
        length, parts = index.maximum(stop - start, 0), frame.sizes.parts
        begin, end = (length * n // parts for n in (frame.part, frame.part + 1))
        return lambda body: At(first, start + begin, [At(count, end - begin, body)]), first, count

    def around(self, work: Sequence[Statement], is_first: Expr) -> Sequence[Statement]:
        """Return `work` for a tile of which some point could change a result."""
        if self.mask is None:
            return work
        frame, keeps = self.frame, self.mask.keeps
        runs_all = logic.negate(logic.all_of([is_first, self._is_safe]))
        column = variable("column", frame.sizes.columns)
        point = {frame.domain.rows: frame.first_row + self._row}
        point[frame.domain.columns] = frame.first_column + column
        bounds = truth_over(substitute(keeps, point), tokens([self._row, column]))
        if not bounds.is_tight:
            flag = frame.kernel.new_private("keeps_any", 1, "bool")
            is_kept = logic.all_of([frame.is_real_row, frame.is_real_column, keeps])
            note = frame.do([write(flag, 0, logic.any_of([fetch(flag, 0), is_kept]))])
            work = [
                Do([write(flag, 0, runs_all)]),
                frame.rows(frame.columns(note)),
                Do([invoke("opkiln_any", address(flag, 0))]),
                When(fetch(flag, 0), work),
            ]
        (may_count,) = with_fetches([logic.any_of([runs_all, bounds.sometimes])])
        return [When(may_count, work)]

    def _magnitudes(self, choices: Choices, mask: Mask) -> dict[Expr, Expr]:
        """Add the kernel that finds each symbol's magnitude by parts, and return their greatest."""
        part, found = variable("part", _PARTS), dict[Expr, Expr]()
        for name, e in mask.magnitudes.items():
            value, axes = spread_out(e)
            axes = by_stride(axes, principal_offset(value))
            own = variable("element", index.round_up(index.ceildiv(size_of(axes), _PARTS), 8))
            flat = part * own.extent + own
            value = Op.FABS(substitute(value, positions(flat, axes)))
            found[name] = reduce(Op.MAX, value, [own], logic.below(flat, size_of(axes)))
        if not found:
            return {}
        tensors = tuple(Tensor("magnitude", (part.extent,), e.dtype) for e in found.values())
        stage = Stage(tensors, (part,), tuple(found.values()))
        members = [rows.Member(stage, Store.of(stage), ())]
        self.kernels.append(rows.apply(choices, rows.Match(members, _LANES), set(tensors)))
        kernel = self.frame.kernel
        warp = Lanes(kernel, variable("lane", WARP))
        for name, t in zip(list(found), tensors, strict=True):
            parts = Reduction(builtin(Op.MAX, t.dtype), (part,), (fetch(t, part),))
            (found[name],) = warp.share(parts.results())
        self.prologue.append(At(warp.lane, kernel.thread % WARP, warp.body))
        return found


def _widens(keeps: Expr, domain: Domain) -> bool:
    """Return whether a condition keeps more of each row than of the one before, as a causal one."""
    sums = [c.args[0] for c in logic.conjuncts(keeps) if c.op is Op.GE0 and c.uses(domain.columns)]
    return any(terms(e)[0].get(domain.rows, 0) > 0 for e in sums)
