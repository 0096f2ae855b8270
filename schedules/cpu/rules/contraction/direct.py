"""The rule for any contraction: its instruction, its way round, and whether to sum it in parts."""

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import Expr, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import Assume, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.values import is_nan
from opkiln.schedules.analysis import contractions
from opkiln.schedules.analysis.contractions import Contraction
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cpu.rules import tiling
from opkiln.schedules.cpu.rules.context import Builder, Context
from opkiln.schedules.cpu.rules.contraction import dots, task
from opkiln.schedules.cpu.rules.contraction.estimates import PLAIN, Estimate, estimates
from opkiln.schedules.cpu.rules.contraction.sides import Sides
from opkiln.schedules.cpu.rules.vectorise import nest
from opkiln.schedules.cpu.statements import Nest, Statement, When, loops
from opkiln.schedules.lowering import reductions
from opkiln.schedules.lowering.memory import fetch_at, flatten
from opkiln.schedules.lowering.splitting import split_reduction

# These thresholds are rough estimates.
_DEEP = 2048  # a depth that is worth dividing among tasks, if the output is small
_SMALL_OUTPUT = 1 << 18  # elements
_FINISHING_TILE = 1 << 13  # outputs in a task that folds the parts


@dataclass(frozen=True)
class LayoutConfig:
    swapped: bool  # pack the operand that the estimate would broadcast
    depth_parts: int  # summed by separate tasks


@dataclass(frozen=True)
class InstructionConfig:
    name: str


@dataclass(frozen=True)
class Match:
    estimates: dict[str, Estimate]  # the best for each instruction, and the best of all first
    can_split: bool  # its depth may be summed in parts, if it is deep
    is_whole: bool  # else it is part of another rule's task


def match(context: Context, axes: Sequence[Expr], store: Store) -> Match | Declined:
    if isinstance(readings := contractions.readings(axes, store), Declined):
        return readings
    if context.is_frugal:
        return Declined("its packed panels would pass the workspace limit")
    if any(not value.reads.isdisjoint(store.tensors) for value in store.values):
        return Declined("it adds to its own output, and a tile may write a row twice")
    ranked: dict[str, Estimate] = {}
    for each in sorted(
        (e for r in readings for e in estimates(context, r)), key=lambda e: e.cycles
    ):
        ranked.setdefault(each.instruction, each)
    best = next(iter(ranked.values()))
    is_whole = context.is_whole(best.declared.store.values, best.declared.axes)
    if best.unguarded.hazards and not is_whole:
        return Declined("it is guarded, and only a tile of it is computed")
    is_slower = nest.cycles(context, readings[0].axes, readings[0].store) < best.cycles
    if is_whole and (narrow := _way_for_dots(best)) and _has_few_columns(narrow, Assume.TYPICAL):
        is_slower = False
    # A stored config keeps its rule, whatever today's estimates say.
    is_ours = context.is_given("layout") or context.is_given("dots")
    if is_whole and is_ours != context.is_given("tiles"):
        is_slower = context.is_given("tiles")
    if is_slower:
        return Declined("a plain nest of loops is estimated to be faster")
    is_free = best.declared.reduction.reducer.reorderable
    is_constant = store.tensors[0] in context.constants
    return Match(ranked, is_whole and is_free and not is_constant, is_whole)


def apply(builder: Builder, axes: Sequence[Expr], store: Store, found: Match) -> list[Statement]:
    estimate = found.estimates[_instruction(builder, list(found.estimates))]
    if instruction := estimate.sides[0].instruction:
        builder.remark(f"instruction {instruction.label}")
    narrow = _way_for_dots(estimate) if found.is_whole else None
    if narrow and dots.count(narrow).op is Op.CONST:
        is_usual = _has_few_columns(narrow) and not builder.choices.group_omits("dots")
        if builder.choices.switch("dots", "is_used", is_usual):
            return _by_dots(builder, narrow)
    elif narrow and _has_few_columns(narrow):
        # Of the two ways, the one that does not suit a call's sizes has no tasks.
        excess = dots.count(narrow) - dots.most_columns(builder.context)
        is_many = index.minimum(index.maximum(excess, 0), 1)
        with builder.repeating_steps(variable("many_columns", is_many)):
            builder.add_step(_by_tiles(builder, estimate, found.can_split))
        with builder.repeating_steps(few := variable("few_columns", 1 - is_many)):
            return loops([few], _by_dots(builder, narrow), parallel=True)
    return _by_tiles(builder, estimate, found.can_split)


def _way_for_dots(estimate: Estimate) -> Sides | None:
    return None if estimate.unguarded.hazards else next(filter(dots.fit, estimate.sides), None)


def _has_few_columns(sides: Sides, sizes: Assume = Assume.SINGLE) -> bool:
    return volume(sides.contraction.columns, sizes) <= dots.most_columns(sides.context)


def _by_dots(builder: Builder, sides: Sides) -> list[Statement]:
    _add_sums(builder, sides)
    builder.remark("a few columns are taken as dot products")
    return dots.plan(builder, sides)


def _add_sums(builder: Builder, sides: Sides) -> None:
    if sides.sums:
        if builder.context.is_constant(*sides.sums.values, *sides.sums.axes):
            builder.plan.constants.update(sides.sums.outputs)
        builder.add_stage(sides.sums)


def _by_tiles(builder: Builder, estimate: Estimate, can_split: bool) -> list[Statement]:
    _, declared, unguarded, ways = estimate
    can_split = can_split and volume(ways[0].depth) >= _DEEP // 8
    layout = builder.choices.pick(
        "layout",
        LayoutConfig(False, _depth_parts(ways[0]) if can_split else 1),
        swapped=(len(ways) > 1,),
        depth_parts=(1, 2, 4, 8) if can_split else (),
    )
    _add_sums(builder, sides := ways[layout.swapped])
    is_hazardous = _any_not_finite(builder, unguarded.hazards) if unguarded.hazards else None
    if layout.depth_parts > 1:
        finishing = _sum_in_parts(builder, sides, layout.depth_parts)
        cuts = tiling.cut_box(finishing.in_memory_order(declared.axes), _FINISHING_TILE)
        finishing = finishing.at(tiling.positions(cuts))
        body: list[Statement] = [nest.plan(builder.context, tiling.inner_axes(cuts), finishing)]
    else:
        cuts, body = task.plan(builder, sides)
    if is_hazardous is not None:
        exact = flatten((declared.with_gaps or declared.store).at(tiling.positions(cuts)))
        writes = reductions.rewrite(exact, reductions.blocked)
        repair = Nest(tuple(tiling.inner_axes(cuts)), tuple(writes), splits_borders=False)
        body.append(When(is_hazardous, (repair,), "if an operand is not finite", is_rare=True))
    return loops(tiling.outer_axes(cuts), body, parallel=True)


def _instruction(builder: Builder, names: Sequence[str]) -> str:
    """Pick among `names`. A whole config with no word of instructions is for a plain plan."""
    if len(names) == 1:
        return PLAIN
    usual = InstructionConfig(PLAIN if builder.choices.omits("instruction") else names[0])
    return builder.choices.pick("instruction", usual, name=names).name


def _any_not_finite(builder: Builder, hazards: Sequence[Expr]) -> Expr:
    """Add a stage for each of `hazards`, and return the condition that one of them is NaN."""
    builder.remark(
        "terms that its condition leaves out are taken as 0, unless an operand is not finite"
    )
    flags = []
    for hazard in hazards:
        total = builder.new_shared("finiteness", (), hazard)
        builder.add_stage(Stage((total,), (), (hazard,)))
        flags.append(is_nan(fetch_at(total, ())))
    return logic.any_of(flags)


def _depth_parts(sides: Sides) -> int:
    depth, contraction = volume(sides.depth), sides.contraction
    longest = max(volume(contraction.rows), volume(contraction.columns))
    outputs = volume(contraction.axes)
    if depth < max(_DEEP, 2 * longest) or outputs > _SMALL_OUTPUT:
        return 1
    return 4 if outputs > _SMALL_OUTPUT // 4 else 8


def _sum_in_parts(builder: Builder, sides: Sides, count: int) -> Store:
    """Add a step that sums parts of the depth, and return the store that folds the parts."""
    whole, cuts = sides.contraction, tiling.cut_box(sides.depth, volume(sides.depth) // count)
    part = whole.reduction.at(tiling.positions(cuts), tiling.inner_axes(cuts))
    parts = tiling.outer_axes(cuts)
    batch = (*whole.batch, *parts)
    first, totals = split_reduction("parts", part, parts, (*batch, *whole.rows, *whole.columns))
    inner = Contraction(Store.of(first), part.node, batch, whole.rows, whole.columns)
    task_cuts, body = task.plan(builder, Sides(builder.context, inner))
    builder.add_step(loops(tiling.outer_axes(task_cuts), body, parallel=True))
    return whole.finished(totals)
