"""A recurrence whose steps may be regrouped: the threads of a block share a run of its steps.

Each thread folds a few steps, its warp scans those totals by shuffles, and the warps exchange
theirs. Where that gives too few blocks, time is cut into parts, and a first kernel finds each
part's total.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ZERO, Expr, Tensor, find, integer, node, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import Assume, typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reducer, Values
from opkiln.dsl.ir.rewrite import replace, substitute_all
from opkiln.dsl.ir.values import select
from opkiln.schedules.analysis.costs import outer_reductions, size_in_bytes
from opkiln.schedules.analysis.scans.laws import Step
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import by_stride, flat_offset, stride
from opkiln.schedules.cuda.kernels import Barrier, Do, Kernel, Loop, Statement
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.threads import positions, real_axes, serial, size_of, writes_of
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.gpu import WARP
from opkiln.schedules.lowering.memory import fetch, guarded, with_fetches, write

# These figures are rough estimates.
_STEPS = 4  # of one thread at a time
_SECTOR = 8  # sequences
_LEAST_TILES = 2  # in a part
_PARTS = (1, 4, 16, 64, 256, 1024)


@dataclass(frozen=True)
class PrefixConfig:
    sequences: int  # of one block
    parts: int
    joins: bool  # a map of the states that follows is computed on the way


def apply(
    context: Context,
    choices: Choices,
    step: Step,
    lanes: int,
    following: Stage | None,
    kept: Sequence[Set[Tensor]],
) -> tuple[list[Kernel], bool]:
    """Return the kernels, and whether they compute `following` too.

    `kept` has the tensors that are needed after the scan, and then after `following`.
    """
    law, time = step.as_prefixes(), step.stage.axes[0]
    assert law is not None
    reads = [e for e in find(Op.LOAD, *law[1]) if e.uses(time)]
    offset = flat_offset(max(reads, key=lambda e: size_in_bytes(e.data))) if reads else ZERO
    others = by_stride([axis for axis in real_axes(step.stage) if axis is not time], offset)
    lie_together = bool(others) and 0 < stride(offset, others[-1]) < stride(offset, time)
    width = _SECTOR if lie_together and volume(others) >= _SECTOR else 1
    tiles = typical(time.extent, Assume.LONG) // (lanes // width * _STEPS)
    wanted = 8 * context.gpu.multiprocessors * width // max(volume(others), 1)
    legal = _PARTS[:1] if context.is_frugal else _PARTS
    parts = max(n for n in legal if n <= max(min(wanted, tiles // _LEAST_TILES), 1))
    epilogue = following and _epilogue(step.stage, following)
    usual = PrefixConfig(width, parts, bool(epilogue) and not choices.omits("prefixes"))
    config = choices.pick(
        "prefixes", usual, sequences=(1, _SECTOR), parts=legal, joins=(False, bool(epilogue))
    )

    (state,), stores = step.stage.outputs, list[Store]()
    if state in kept[config.joins]:
        own = Store.of(step.stage)
        stores.append(own.with_values([_element(own)]))
    stores += [epilogue] if epilogue and config.joins else []
    scan = _Scan(step, *law, others, lanes, config)
    return [*([scan.kernel([])] if config.parts > 1 else []), scan.kernel(stores)], config.joins


def _element(store: Store) -> Expr:
    return node(Op.LOAD, store.tensors[0].dtype, store.indices, store.tensors[0])


def _epilogue(scanned: Stage, stage: Stage) -> Store | None:
    """Return `stage` over the scan's axes, if it is a map of each state."""
    store, own = Store.of(stage), Store.of(scanned)
    reads = [e for e in find(Op.LOAD, *store.values) if e.data in scanned.outputs]
    if len(reads) != 1 or outer_reductions(store.values):
        return None
    pairs = [pair for pair in zip(reads[0].args, own.indices, strict=True) if pair != (ZERO, ZERO)]
    is_permuted = len(pairs) == len(real_axes(stage)) and {a for a, _ in pairs} == {
        *real_axes(stage)
    }
    if not is_permuted or any(b is ZERO or a.extent is not b.extent for a, b in pairs):
        return None
    return store.at(dict(pairs))


class _Scan:
    def __init__(
        self,
        step: Step,
        reducer: Reducer,
        terms: Values,
        others: Sequence[Expr],
        lanes: int,
        config: PrefixConfig,
    ) -> None:
        self.step, self.reducer, self.terms, self.others = step, reducer, terms, others
        self.lanes, self.width, self.parts = lanes, config.sequences, config.parts
        size = (size_of(others) * self.parts,)
        self.totals = [Tensor("part_totals", size, term.dtype) for term in terms]

    def kernel(self, stores: Sequence[Store]) -> Kernel:
        """Return the kernel that makes `stores` of each state or, with none, the parts' totals."""
        time, combine, width = self.step.stage.axes[0], self.reducer.combine, self.width
        count, rows = size_of(self.others), self.lanes // width
        kernel = Kernel.of(index.ceildiv(count, width) * self.parts, self.lanes)
        thread, part = kernel.thread, kernel.block % self.parts
        sequence, row = kernel.block // self.parts * width + thread % width, thread // width
        tile = variable("tile", index.ceildiv(time.extent, self.parts * rows * _STEPS))
        first, exists = (
            ((part * tile.extent + tile) * rows + row) * _STEPS,
            logic.below(sequence, count),
        )
        runs, carried = (
            [kernel.new_private(name, size, e.dtype) for e in self.terms]
            for name, size in (("run", _STEPS), ("carried", 1))
        )

        def placed(roots: Sequence[Expr], n: int) -> tuple[list[Expr], Expr]:
            done = first + n
            point = {time: done if self.step.back < 0 else time.extent - 1 - done}
            is_real = logic.all_of([exists, logic.below(done, time.extent)])
            point |= positions(sequence, self.others)
            return substitute_all(guarded(roots, is_real), point), is_real

        folding, total = list[Expr](), None
        for n in range(_STEPS):
            elements, is_real = placed(with_fetches(self.terms), n)
            padded = _either(is_real, elements, self.reducer.identity)
            total = combine(total, padded) if total else padded
            folding += _assign(runs, total, n)
        body: list[Statement] = [serial(folding)]
        before, after = self._across_rows(kernel, body, _at(carried), _at(runs, _STEPS - 1))
        element, writing = _element(Store.of(self.step.stage)), list[Expr]()
        for n in range(_STEPS):
            state = {element: combine(before, _at(runs, n))[-1]}
            for store in stores:
                effects = writes_of(store.with_values(replace(store.values, state)))
                writing += placed(effects, n)[0]
        body += [serial(writing), Do(_assign(carried, after)), Barrier()]

        kernel.body = [Do(_assign(carried, self.reducer.identity))]
        if stores and self.parts > 1:  # each row of threads folds some of the earlier parts
            each = -(-self.parts // rows)
            total = self.reducer.identity
            for past in (row * each + n for n in range(each)):
                counts = logic.all_of([exists, logic.below(past, part)])
                totals = [fetch(t, sequence * self.parts + past, counts) for t in self.totals]
                total = combine(total, _either(counts, totals, self.reducer.identity))
            _, earlier = self._across_rows(kernel, kernel.body, _at(carried), total)
            kernel.body.append(Do(_assign(carried, earlier)))
        kernel.body.append(Loop(tile, body))
        if not stores:
            place, is_own = sequence * self.parts + part, logic.all_of([exists, logic.is_zero(row)])
            pairs = zip(self.totals, _at(carried), strict=True)
            kernel.body.append(Do([write(t, place, value, is_own) for t, value in pairs]))
        return kernel

    def _across_rows(
        self, kernel: Kernel, body: list[Statement], start: Sequence[Expr], own: Sequence[Expr]
    ) -> tuple[Values, Values]:
        """Add to `body` a scan of each thread's `own`, from `start`. Return the fold of the rows
        before the thread's, and that of all.
        """
        thread, width, combine = kernel.thread, self.width, self.reducer.combine
        before, total, other = (
            [kernel.new_private(name, 1, e.dtype) for e in own]
            for name in ("before", "own", "other")
        )
        body.append(serial([*_assign(before, self.reducer.identity), *_assign(total, own)]))
        for distance in (width << bit for bit in range((WARP // width).bit_length() - 1)):
            others = [node(Op.SHUFFLE, e.dtype, (e, integer(distance))) for e in _at(total)]
            is_later = logic.not_negative(thread // distance % 2 - 1)
            first, second = (
                _either(is_later, _at(other), _at(total)),
                _either(is_later, _at(total), _at(other)),
            )
            longer = _either(is_later, combine(_at(other), _at(before)), _at(before))
            body += [
                Do(_assign(other, others)),
                Do([*_assign(before, longer), *_assign(total, combine(first, second))]),
            ]
        warps = self.lanes // WARP
        shared = [kernel.new_shared("prefixes", warps * width, e.dtype) for e in own]
        place, is_first = thread // WARP * width + thread % width, logic.below(thread % WARP, width)
        pairs = zip(shared, _at(total), strict=True)
        body += [Do([write(t, place, e, is_first) for t, e in pairs]), Barrier()]
        earlier = whole = tuple(start)
        for warp in range(warps):
            earlier = _either(logic.not_negative(thread // WARP - warp), whole, earlier)
            whole = combine(whole, _at(shared, warp * width + thread % width))
        return combine(earlier, _at(before)), whole


def _at(tensors: Sequence[Tensor], place: Expr | int = 0) -> list[Expr]:
    return [fetch(tensor, place) for tensor in tensors]


def _assign(tensors: Sequence[Tensor], values: Sequence[Expr], place: Expr | int = 0) -> list[Expr]:
    return [write(t, place, value) for t, value in zip(tensors, values, strict=True)]


def _either(condition: Expr, a: Sequence[Expr], b: Sequence[Expr]) -> Values:
    return tuple(select(condition, *pair) for pair in zip(a, b, strict=True))
