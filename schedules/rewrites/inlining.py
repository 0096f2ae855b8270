"""Which tensors are stored, and which are recomputed where they are read."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, replace
from typing import NamedTuple

from opkiln.dsl.dtypes import INTEGERS, itemsize
from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, Tensor, find, terms, walk
from opkiln.dsl.ir.graph import Graph, Stage, needed_stages
from opkiln.dsl.ir.numeric import Assume, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import recurrences_of
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import substitute_all, transform
from opkiln.dsl.ir.values import load
from opkiln.schedules.analysis import scatters
from opkiln.schedules.analysis.chains.sinks import Domain
from opkiln.schedules.analysis.contractions import is_contraction
from opkiln.schedules.analysis.costs import (
    cost,
    elements,
    occurrences,
    outer_reductions,
    size_in_bytes,
)
from opkiln.schedules.analysis.layers import Layers, layers_of
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.lowering import reductions

# These costs and thresholds are rough estimates.
# What it costs to write an element and bring it back, beyond the load itself.
_STORE_COST = 5
_STORE_COSTS = (1, _STORE_COST, 25)  # that a tuner tries
_LARGEST_EXPRESSION = 400  # nodes
_MOST_UNPACKING, _MOST_FIELDS = 20, 8  # operations for each value, and values in an integer
SMALL_BYTES = 32 << 10
_LONG_REDUCTION = 2048  # worth dividing among threads
_SHORT_REDUCTION = 4  # so short that it counts as plain arithmetic
# A tensor is huge if it has this many bytes, and so many times those of the inputs and outputs:
# fewer if it is read element for element, as no border is then computed twice.
_HUGE_BYTES, _HUGE_RATIO, _HUGE_RATIO_UNDER_WINDOWS = 32 << 20, 3, 16
# With nothing stored, a stage may cost this many times the whole plan that stores.
_MOST_RECOMPUTATION = 200
# A contraction of up to so many terms is one running sum, and so keeps its register tiles.
_LONGEST_CHAIN = 4096


@dataclass(frozen=True)
class StoringConfig:
    cost: int  # of a stored element. The higher, the more is computed again and the less is saved


class _Use(NamedTuple):
    reader: int  # a stage's position
    load: Expr
    within: tuple[Expr, ...]  # the reduction axes that repeat it


def inline(
    graph: Graph,
    constants: Set[Tensor],
    *,
    frugal: bool = False,
    domains: Sequence[Domain] = (),
    small_bytes: int = SMALL_BYTES,
    choices: Choices | None = None,
    layers: Layers | None = None,
) -> Graph:
    """Move cheap stages and huge ones into their readers. If `frugal`, move all that can be.

    The sinks of `domains` keep their form, and so do the states and reductions of recurrences.
    A wider copy of a narrow operand may be stored if it has at most `small_bytes`.
    `layers` are those of the whole graph, if this is a section of one.
    """
    usual = StoringConfig(_STORE_COST)
    storing = functools.cache(
        lambda: (choices or Choices()).pick("storing", usual, cost=_STORE_COSTS)
    )
    layers = layers or layers_of(graph, constants)
    inliner = _Inliner(
        graph, constants, layers, frugal, domains, small_bytes, lambda: storing().cost
    )
    return replace(graph, stages=inliner.run())


class _Inliner:
    def __init__(
        self,
        graph: Graph,
        constants: Set[Tensor],
        layers: Layers,
        frugal: bool,
        domains: Sequence[Domain],
        small_bytes: int,
        store_cost: Callable[[], int],
    ) -> None:
        self.small_bytes, self.store_cost = small_bytes, store_cost
        self.stages, self.results, self.frugal = list(graph.stages), set(graph.results), frugal
        self.constants, self.domains = set(constants), domains
        self.ends = max(layers.ends, layers.widest)
        self.budget = _MOST_RECOMPUTATION * sum(
            volume(s.axes) * cost(s.values) for s in graph.stages
        )
        recurrences = recurrences_of(graph.stages)
        self.steps = {tensor for each in recurrences for tensor in each.tensors}
        self.states = {tensor for each in recurrences for tensor in each.states}
        self.readers: dict[Tensor, set[int]] = defaultdict(set)
        for position, stage in enumerate(self.stages):
            self._set(position, stage)
            if stage.reads and stage.reads <= self.constants and not self._is_sink(stage):
                self.constants.update(stage.outputs)

    def run(self) -> tuple[Stage, ...]:
        for position in range(len(self.stages)):
            stage = self.stages[position]
            inner = [tensor for tensor in stage.outputs if tensor not in self.results]
            is_inlined = not inner or (
                not self._stays(stage) and self._try_inlining(position, inner)
            )
            if not is_inlined and self.steps.isdisjoint(stage.outputs):
                self._write_results_directly(position)
        return tuple(map(scatters.with_all_results, needed_stages(self.stages, self.results)))

    def _is_sink(self, stage: Stage) -> bool:
        return any(domain.holds(stage) for domain in self.domains)

    def _stays(self, stage: Stage) -> bool:
        """Return whether the stage is part of a unit whose rule needs it as it is."""
        if self.steps and outer_reductions(stage.values):
            readers = [self.stages[i] for i in self._readers_of(stage.outputs)]
            is_read_by_step = any(not self.steps.isdisjoint(each.outputs) for each in readers)
            is_only_copied = all(each.reads <= {*stage.outputs} for each in readers) and not any(
                outer_reductions(each.values) for each in readers
            )
            is_step = not self.steps.isdisjoint(stage.outputs)
            reads_step = not self.steps.isdisjoint(stage.reads)
            if is_step or is_read_by_step or (reads_step and not is_only_copied):
                return True
        return self._is_sink(stage) or not self.states.isdisjoint(stage.outputs)

    def _set(self, position: int, stage: Stage) -> None:
        self.stages[position] = stage
        for tensor in stage.reads:
            self.readers[tensor].add(position)

    def _readers_of(self, tensors: Iterable[Tensor]) -> list[int]:
        return sorted({i for t in tensors for i in self.readers[t] if t in self.stages[i].reads})

    def _try_inlining(self, position: int, tensors: list[Tensor]) -> bool:
        stage = self.stages[position]
        uses = [
            _Use(i, e, within)
            for i in self._readers_of(tensors)
            for e, within in occurrences(self.stages[i].values)
            if e.op is Op.LOAD and e.data in tensors
        ]
        size = size_in_bytes(tensors[0], Assume.STORED)
        has_windows = any(len(terms(i)[0]) > 1 for use in uses for i in use.load.args)
        ratio = _HUGE_RATIO_UNDER_WINDOWS if has_windows else _HUGE_RATIO
        is_huge = size > max(ratio * self.ends, _HUGE_BYTES) or self._is_bulky_step(stage)
        if not (self.frugal or is_huge or self._pays(stage, uses)):
            return False
        if len({(use.reader, use.load.args) for use in uses}) > 1:
            stage = _rounding_alike(stage)
        changed = {i: with_inlined(self.stages[i], stage) for i in self._readers_of(tensors)}
        is_scatter = scatters.has_scatter(stage.axes, stage.values)
        for i, reader in changed.items():
            most = _LARGEST_EXPRESSION * (8 if self.frugal or is_huge else 1)
            if sum(1 for _ in walk(*reader.values)) > most and cost(stage.values) > 1:
                return False
            if self.frugal and volume(reader.axes) * cost(reader.values) > max(self.budget, 10**7):
                return False
            holds_scatter = is_scatter or scatters.has_scatter(reader.axes, self.stages[i].values)
            if holds_scatter and not self.frugal:
                values = scatters.with_all_results(reader).values
                if isinstance(scatters.match(reader.axes, values), Declined):
                    return False
        for i, reader in changed.items():
            self._set(i, reader)
        self.stages[position] = Stage((), stage.axes, ())
        return True

    def _is_bulky_step(self, stage: Stage) -> bool:
        """Return whether the stage is a map as large as a state that is too large to store."""
        tensor = stage.outputs[0]
        is_alike = any(index.product(tensor.shape) is index.product(t.shape) for t in self.states)
        is_bulky = is_alike and size_in_bytes(tensor, Assume.STORED) > self.ends
        return is_bulky and not outer_reductions(stage.values)

    def _pays(self, stage: Stage, uses: list[_Use]) -> bool:
        each, size = cost(stage.values), elements(stage.outputs[0])
        if each <= 1 and not any(i.reads for e in find(Op.LOAD, *stage.values) for i in e.args):
            return True
        is_operand = stage.outputs[0] in self.constants or all(use.within for use in uses)
        if is_operand and each <= _MOST_UNPACKING and _widens(stage, self.small_bytes):
            return True
        if stage.outputs[0] in self.constants and any(
            not self.stages[use.reader].reads <= self.constants for use in uses
        ):
            return False
        sites = {(use.reader, use.load.args): use for use in uses}.values()
        if _long_reductions(stage):
            return len(sites) == 1 and self._is_epilogue(stage, uses[0])
        readers = (self.stages[use.reader] for use in uses)
        if each <= _STORE_COST and any(
            not self.steps.isdisjoint(r.outputs) or self._is_bulky_step(r) for r in readers
        ):
            return True
        runs = 0
        for use in sites:
            reader = self.stages[use.reader]
            count = volume([*reader.axes, *use.within])
            # A contraction computes each side once per tile, not once per product.
            runs += min(count, 2 * size) if use.within and is_contraction(reader) else count
        # What dwarfs the inputs and outputs would have to go through memory.
        is_bulky = size_in_bytes(stage.outputs[0], Assume.STORED) > _HUGE_RATIO * self.ends
        repeated, stores = runs * (each - 1) - size * each, size * (4 if is_bulky else 1)
        is_clear = not stores * _STORE_COSTS[0] < repeated <= stores * _STORE_COSTS[-1]
        return repeated <= stores * (_STORE_COST if is_clear else self.store_cost())

    def _is_epilogue(self, stage: Stage, use: _Use) -> bool:
        """Return whether the one reader of a reduction can finish it off, element by element."""
        reader = self.stages[use.reader]
        if use.within or volume(reader.axes) > elements(use.load.data):
            return False
        shifted = [terms(i)[0] for i in use.load.args if i.op is not Op.CONST]
        if not all(
            len(t) == 1 and next(iter(t)) in reader.axes and 1 in t.values() for t in shifted
        ):
            return False
        if not _long_reductions(reader):
            return True
        both = (stage, reader)
        # A long reduction with few outputs must be alone in its stage to be divided among threads.
        lengths = ((s, volume(Reduction.of(e).axes)) for s in both for e in _long_reductions(s))
        if any(length > max(volume(s.axes), _LONG_REDUCTION) for s, length in lengths):
            return False
        kinds = {scatters.has_scatter(s.axes, s.values) for s in both}
        return len(kinds) == 1 and not any(map(is_contraction, both))

    def _write_results_directly(self, position: int) -> None:
        """Have a stored stage write the results that are only copies of it."""
        for i in self._readers_of(self.stages[position].outputs):
            stage, copy = self.stages[position], self.stages[i]
            if len(copy.outputs) != 1 or copy.outputs[0] not in self.results:
                continue
            (result,), (value,) = copy.outputs, copy.values
            source = value.args[0] if value.op is Op.CAST else value
            here = tuple(ZERO if axis.extent is ONE else axis for axis in copy.axes)
            is_copy = source.op is Op.LOAD and source.args in (here, copy.axes)
            if not is_copy or source.data.shape != result.shape:
                continue
            is_inner = source.data not in self.results and source.data not in self.constants
            if source is value and is_inner:
                self._rename(position, source.data, result)
            elif (
                scatters.has_scatter(stage.axes, stage.values)
                or source.data in self.constants
                or self._stays(stage)
            ):
                continue
            else:
                moved = dict(zip(copy.axes, Store.of(stage).indices, strict=True))
                values = substitute_all(with_inlined(copy, stage).values, moved)
                both = replace(stage, outputs=(*stage.outputs, result))
                self._set(position, replace(both, values=(*stage.values, *values)))
            self.stages[i] = Stage((), copy.axes, ())

    def _rename(self, position: int, old: Tensor, new: Tensor) -> None:
        stage = self.stages[position]
        self.stages[position] = replace(
            stage, outputs=tuple(new if t is old else t for t in stage.outputs)
        )
        alias = Stage((old,), stage.axes, (load(new, stage.axes),))
        for i in self._readers_of([old]):
            self._set(i, with_inlined(self.stages[i], alias))


def _rounding_alike(stage: Stage) -> Stage:
    """Fix the order of the stage's sums, so that all readers that recompute it get equal bits."""
    terms = max((volume(Reduction.of(e).axes) for e in outer_reductions(stage.values)), default=0)
    if not terms or scatters.has_scatter(stage.axes, stage.values):
        return stage
    in_blocks = terms > _LONGEST_CHAIN or not is_contraction(stage)
    return replace(
        stage, values=tuple(reductions.in_fixed_order(stage.values, in_blocks=in_blocks))
    )


def _widens(stage: Stage, small_bytes: int) -> bool:
    """Return whether the stage only converts or unpacks a large tensor of a narrower type."""
    is_small = size_in_bytes(stage.outputs[0]) <= small_bytes
    if is_small or not stage.reads or outer_reductions(stage.values):
        return False
    source, result = max(stage.reads, key=elements), stage.outputs[0]
    is_as_many = elements(source) <= elements(result) <= _MOST_FIELDS * elements(source)
    is_smaller = 3 * sum(map(size_in_bytes, stage.reads)) <= 2 * size_in_bytes(result)
    is_packed = source.dtype in INTEGERS or itemsize(source.dtype) < itemsize(result.dtype)
    return is_as_many and is_smaller and is_packed


def _long_reductions(stage: Stage) -> list[Expr]:
    return [
        e for e in outer_reductions(stage.values) if volume(Reduction.of(e).axes) > _SHORT_REDUCTION
    ]


def with_inlined(reader: Stage, producer: Stage) -> Stage:
    def inlined(e: Expr) -> Expr | None:
        is_read = e.op is Op.LOAD and e.data in producer.outputs
        return producer.value_at(e.data, e.args) if is_read else None

    notes = tuple(dict.fromkeys(producer.notes + reader.notes))
    return replace(reader, values=tuple(transform(reader.values, inlined)), notes=notes)
