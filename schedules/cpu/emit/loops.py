"""The loops of a nest: vectors, unrolled copies, tails, borders, and reductions jammed together."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm import tirx

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expr,
    find,
    node,
    symbol,
    tokens,
    variable,
    walk,
)
from opkiln.dsl.ir.numeric import typical
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import substitute, substitute_all
from opkiln.schedules.analysis.costs import reduced_axes
from opkiln.schedules.analysis.quantised import unpacks
from opkiln.schedules.cpu.emit import across_lanes, tiles, tir
from opkiln.schedules.cpu.emit.borders import interior
from opkiln.schedules.cpu.emit.loads import prefetch
from opkiln.schedules.cpu.emit.operations import operation
from opkiln.schedules.cpu.emit.scope import Scope
from opkiln.schedules.cpu.emit.writes import write
from opkiln.schedules.cpu.statements import Nest
from opkiln.schedules.lowering.memory import guarded
from opkiln.schedules.lowering.tir import Value

_CODE_BUDGET = 6000  # nodes in all the copies of a body; a rough limit on compile time
_LEAST_ITERATIONS = 4  # of several steps each, for which a loop is unrolled


def compute(scope: Scope, e: Expr) -> Value:
    if e.op is not Op.RESULT:
        return operation(scope, e)
    if (e.args[0], Op.RESULT, e.data) not in scope.known:
        _reduce(scope, [e.args[0]])
    return scope.known[e.args[0], Op.RESULT, e.data]


def emit_nest(outside: Scope, nest: Nest) -> None:
    if nest.shortcut:
        (condition, simpler), quick, usual = nest.shortcut, outside.child(), outside.child()
        emit_nest(quick, simpler)
        emit_nest(usual, replace(nest, shortcut=None))
        branch = tir.branch(outside.value(condition), quick.statements, usual.statements)
        outside.statements.append(branch)
        return

    def version(writes: Sequence[Expr], budget: int) -> list[Any]:
        shared = replace(
            outside.shared,
            lane=nest.lane,
            prefetches=nest.prefetches,
            is_nontemporal=nest.is_nontemporal,
            steps=nest.steps,
            written=frozenset(tensor for effect in writes for tensor in effect.data),
            vectors={nest.lane.data} if nest.lane else set(),
        )
        scope = Scope(shared, outside)
        with tiles.configured(scope, writes):
            _Loops(nest.vector, nest.unroll).emit(scope, nest.axes, writes, budget)
        return scope.statements

    # A border may also lie between tasks, as when each takes one row.
    budget, writes, tests = _CODE_BUDGET if nest.splits_borders else 0, nest.writes, []
    inner = tokens([*nest.axes, *reduced_axes(writes), *filter(None, [nest.lane])])
    for axis in (a for a in find(Op.VAR, *writes) if budget and a.data not in inner):
        if core := interior(axis, writes, inner, ignoring=tokens(nest.axes)):
            writes = tuple(core.effects)
            tests.append(logic.within(axis - core.start, core.stop - core.start))
    body = version(writes, budget)
    if tests:
        is_inside = outside.value(logic.all_of(tests))
        body = [tir.branch(is_inside, body, version(nest.writes, budget // 3))]
    outside.statements += body


@dataclass
class _Loops:
    """An emitter of loops over axes. An effect is a write, or the next values of accumulators."""

    vector: Expr | None = None
    unroll: Mapping[Expr, int] = field(default_factory=dict)
    accumulators: Mapping[Expr, tir.Slot] = field(default_factory=dict)  # by their symbols

    def emit(
        self, scope: Scope, axes: Sequence[Expr], effects: Sequence[Expr], budget: int
    ) -> None:
        if not effects:
            return
        if not axes and (product := tiles.Product.of(effects[0])):
            if product.instruction.intrinsic:
                product.emit(scope)
            else:
                self.emit(scope, *product.by_elements(), 0)
            return
        if not axes:
            scope.shared.code_budget = budget  # for the reductions in this copy of the body
            self._body(scope, effects)
            return
        axis, inner = axes[0], axes[1:]
        lane = scope.shared.lane if self.vector and axis.data is self.vector.data else None
        width = lane.extent.data if lane else 1
        copies = next((n for a, n in self.unroll.items() if a.data is axis.data), 1)
        if self._takes_several_steps(scope, axis, inner, effects):
            self._in_steps(scope, axis, effects)
            return
        if width * copies == 1:
            self._loop(scope, axis, inner, effects, budget)
            return

        def at(start: Expr, count: int, *, is_tail: bool) -> list[Expr]:
            made = []
            for copy in range(count):
                position = start + copy * width + (lane or ZERO)
                is_inside = logic.below(position, axis.extent)
                own = guarded(effects, is_inside, axis) if is_tail and lane else effects
                made.append(substitute_all(own, {axis: position}))
            # An inner axis's copies go side by side, so what they share is live only briefly.
            return [effect for neighbours in zip(*made, strict=True) for effect in neighbours]

        extent = index.maximum(axis.extent, 0)
        whole = variable(axis.data.name, extent // (width * copies))
        done = whole.extent * (width * copies)
        main = at(whole * (width * copies), copies, is_tail=False)
        with _prefetching_at(scope, axis, whole * (width * copies)):
            self._loop(scope, whole, inner, main, budget, is_split=True)
        if axis.extent % (width * copies) is ZERO:
            return
        left = index.ceildiv(extent - done, width)
        with _prefetching_at(scope, axis, done):
            if left.op is Op.CONST:
                self.emit(scope, inner, at(done, left.data, is_tail=True), budget // 2)
            elif copies == 1:
                self._if(scope, logic.below(0, left), inner, at(done, 1, is_tail=True), 0)
            else:
                rest = variable(axis.data.name, left)
                tail = at(done + rest * width, 1, is_tail=True)
                self._loop(scope, rest, inner, tail, budget // 2)

    def _takes_several_steps(
        self, scope: Scope, axis: Expr, inner: Sequence[Expr], effects: Sequence[Expr]
    ) -> bool:
        steps = scope.shared.steps
        if steps == 1 or inner or not self.accumulators or any(_loops_in(scope, effects)):
            return False
        is_long = typical(axis.extent) >= _LEAST_ITERATIONS * steps
        return is_long and not interior(axis, effects, scope.shared.vectors)

    def _in_steps(self, scope: Scope, axis: Expr, effects: Sequence[Expr]) -> None:
        """Emit a reduction's loop with several steps in each iteration, in the same order."""
        steps, extent = scope.shared.steps, index.maximum(axis.extent, 0)
        whole, rest = (variable(axis.data.name, n) for n in (extent // steps, extent % steps))
        counter = tirx.Var(axis.data.name, "int64")
        inside = scope.child({whole.data: counter})
        for step in range(steps):
            self._body(inside, substitute_all(effects, {axis: whole * steps + step}))
        count = scope.value(whole.extent)
        scope.statements.append(tir.loop(counter, scope.value(ZERO), count, inside.statements))
        self._loop(scope, rest, (), substitute_all(effects, {axis: extent - rest.extent + rest}), 0)

    def _loop(
        self,
        scope: Scope,
        axis: Expr,
        inner: Sequence[Expr],
        effects: Sequence[Expr],
        budget: int,
        *,
        is_split: bool = False,
    ) -> None:
        def step(position: int, allowance: int) -> None:
            parts = substitute_all([*inner, *effects], {axis: position})
            happens = logic.below(position, axis.extent)
            with _prefetching_at(scope, axis, position):
                self._if(scope, happens, parts[: len(inner)], parts[len(inner) :], allowance)

        def version(body: Sequence[Expr], allowance: int, *, is_border: bool = False) -> list[Any]:
            # A border's sums may be free of the counter, but must not run where it is not met.
            inside = scope.child({axis.data: counter}, is_conditional=is_border)
            self.emit(inside, inner, body, allowance)
            return inside.statements

        if axis.extent in (ZERO, ONE):
            step(0, budget)
            return
        if self.accumulators and not inner and unpacks(axis, effects):
            for position in range(axis.extent.data):
                step(position, budget)
            return
        size, counter = sum(1 for _ in walk(*effects)), tirx.Var(axis.data.name, "int64")
        varying = tokens([*inner, *reduced_axes(effects)]) | scope.shared.vectors
        core = interior(axis, effects, varying) if 2 * size <= budget else None
        # With a constant for the counter, a border step's masks are known, or at least hoisted.
        spare = budget // size - 1 if is_split or not inner else 0
        before, after = core.edges(axis.extent, spare) if core else (range(0), range(0))
        start, stop = index.integer(before.stop), axis.extent - len(after)
        for position in before:
            step(position, budget // 3)
        body = version(core.effects if core else effects, budget)
        if core:
            tests = [logic.not_negative(start - core.start), logic.not_negative(core.stop - stop)]
            if logic.all_of(tests) is not TRUE:
                first, last = scope.value(core.start), scope.value(core.stop)
                is_inside = tirx.And(tirx.GE(counter, first), tirx.LT(counter, last))
                body = [tir.branch(is_inside, body, version(effects, budget // 3, is_border=True))]
        count = scope.value(index.maximum(stop - start, 0))
        scope.statements.append(tir.loop(counter, scope.value(start), count, body))
        for position in after:
            step(position, budget // 3)

    def _if(
        self,
        scope: Scope,
        condition: Expr,
        axes: Sequence[Expr],
        effects: Sequence[Expr],
        budget: int,
    ) -> None:
        if condition is TRUE:
            self.emit(scope, axes, effects, budget)
        elif condition is not FALSE:
            inside = scope.child(is_conditional=True)
            self.emit(inside, axes, effects, budget)
            scope.statements.append(tir.branch(scope.value(condition), inside.statements))

    def _body(self, outside: Scope, effects: Sequence[Expr]) -> None:
        scope = outside.child()
        uses = Counter(arg for e in walk(*effects) for arg in e.args)
        scope.neighbours = frozenset(e for e in uses if e.op is Op.FETCH)
        scope.used_once = frozenset(
            e for e in uses if uses[e] == 1 and e.reads.isdisjoint(scope.shared.written)
        )
        # Before the loads: LLVM keeps whatever is loaded ahead of a prefetch in a register.
        loops = list(_loops_in(scope, effects))
        prefetch(outside, find(Op.FETCH, *effects, skip=(Op.REDUCE,) if loops else ()))
        for total, slot in self.accumulators.items():
            scope.bound[total.data] = scope.bind(slot.value)
        groups: dict[tuple[Scope, tuple[Expr, ...]], list[Expr]] = defaultdict(list)
        for e in loops:
            if (e, Op.RESULT, 0) not in scope.home(e).known:
                groups[scope.home(e), Reduction.of(e).axes].append(e)
        for (home, _), members in groups.items():
            _reduce(home, members)
        across_lanes.emit_totals(scope, effects)
        for effect in effects:
            if effect.op is Op.WRITE:
                write(scope, effect)
            else:
                for total, value in zip(effect.data, effect.args, strict=True):
                    new = scope.value(value, scope.lanes(total))
                    scope.statements.append(self.accumulators[total].write(new))
        outside.statements += scope.statements


@contextlib.contextmanager
def _prefetching_at(scope: Scope, axis: Expr, position: Expr | int) -> Iterator[None]:
    """Put `position` for `axis` in the prefetches, as has been done in the body."""
    hints = scope.shared.prefetches
    moved = (replace(hint, ahead=substitute(hint.ahead, {axis: position})) for hint in hints)
    scope.shared.prefetches = tuple(moved)
    yield
    scope.shared.prefetches = hints


def _loops_in(scope: Scope, roots: Sequence[Expr]) -> Iterator[Expr]:
    """Yield the outermost reductions that need a loop."""
    for e in find(Op.REDUCE, *roots, skip=(Op.REDUCE,)):
        yield from _loops_in(scope, e.args) if across_lanes.applies(scope, e) else [e]


def _reduce(scope: Scope, nodes: Sequence[Expr]) -> None:
    """Compute reductions over the same axes in one loop."""
    if across_lanes.applies(scope, nodes[0]):
        across_lanes.emit(scope, nodes[:1])
        return
    accumulators, effects = {}, []
    for e in dict.fromkeys(nodes):
        reduction, lanes = Reduction.of(e), scope.lanes(e)
        totals = tuple(symbol("total", source.dtype) for source in reduction.sources)
        scope.shared.vectors.update(total.data for total in totals if lanes > 1)
        for total, identity in zip(totals, reduction.reducer.identity, strict=True):
            accumulators[total] = scope.slot(scope.value(identity, lanes))
        folded = reduction.reducer.fold(totals, reduction.sources, reduction.where)
        effects.append(node(Op.ASSIGN, "void", folded, totals))
    _Loops(accumulators=accumulators).emit(
        scope, Reduction.of(nodes[0]).axes, effects, scope.shared.code_budget // 2
    )
    for e, effect in zip(dict.fromkeys(nodes), effects, strict=True):
        for i, total in enumerate(effect.data):
            scope.known[e, Op.RESULT, i] = scope.bind(accumulators[total].value)
