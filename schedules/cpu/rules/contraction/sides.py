"""The two operands of a contraction, one way round, and how each is read."""

from collections.abc import Sequence

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir.expr import INDEX, TRUE, Expr, find, walk
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.values import inside
from opkiln.schedules.analysis.contractions import Contraction, operands, uses_any
from opkiln.schedules.analysis.costs import own_cost
from opkiln.schedules.analysis.strides import by_stride, flat_offset, principal_offset, stride
from opkiln.schedules.analysis.windows import region_of
from opkiln.schedules.cpu.rules.context import LINE, Context
from opkiln.schedules.interface.instructions import Instruction
from opkiln.schedules.lowering.memory import with_fetches

# Rows this far apart along the depth would each fall on a page of their own.
FAR_STRIDE = 512
# These are rough estimates.
LARGE_MATRIX = 1 << 18  # elements, for which a small run-time batch is worth code of its own
_OTHER_OPERATION = 0.6  # beside a multiply-add, which fewer of the core's units can do
_WORTH_UNPACKING = 0.75  # the share of an operand's bytes that its parts may take


class Sides:
    """A contraction's operands. The rows' are broadcast, and the columns' packed into panels."""

    def __init__(
        self, context: Context, contraction: Contraction, sums: Stage | None = None
    ) -> None:
        """`sums` is a stage that the contraction's epilogue needs first."""
        self.context, self.contraction, self.sums = context, contraction, sums
        reduction, rows, columns = contraction.reduction, contraction.rows, contraction.columns
        source, parts = reduction.sources[0], [reduction.where, *reduction.sources]
        self.instruction: Instruction | None = source.data if source.op is Op.DOT else None
        self.is_on_vectors = self.instruction is None or self.instruction.is_on_vectors
        self.left = [e for e in operands(parts, rows, columns) if e.reads]
        self.right = operands(parts, columns, rows)
        self.dtype = max((e.dtype for e in (*reduction.sources, *self.right)), key=itemsize)
        self.depth = list(reduction.axes)
        if reduction.reducer.reorderable:
            free = len(self.depth) - (not self.is_on_vectors)  # a tile's own words stay last
            ordered = by_stride(self.depth[:free], principal_offset(self.left[0]))
            self.depth[:free] = sorted(ordered, key=lambda k: not k.extent.free)
        # The last columns, as far as they walk memory as one.
        self.run = min((_run(operand, columns) for operand in self.right), key=len)
        # A shared copy cannot follow the loops of an enclosing tile.
        self.is_whole = context.is_whole(self.right, [*columns, *contraction.batch, *self.depth])

    @property
    def operations(self) -> float:
        """Return the time that a term takes, in multiply-adds."""
        contraction, reduction = self.contraction, self.contraction.reduction
        if self.instruction:
            return 2 * self.instruction.cycles
        if contraction.factors():
            return 1
        parts = walk(reduction.where, *reduction.sources)
        inner = [e for e in parts if uses_any(e, contraction.rows)]
        inner = [e for e in inner if uses_any(e, contraction.columns)]
        folding = sum(own_cost(e) for e in walk(*reduction.reducer.results))
        return _OTHER_OPERATION * (sum(map(own_cost, inner)) + max(folding, 1))

    @property
    def temporaries(self) -> int:
        """Return the registers that a term needs beside its operands and totals."""
        if self.instruction:
            # Widening takes a vector of ones, and LLVM keeps a second product under way.
            return 3 if self.instruction.widening else int(not self.instruction.adds)
        return 0 if self.contraction.factors() else 2

    def is_read_in_place(self, operand: Expr) -> bool:
        if operand.op is not Op.LOAD or inside(operand.args, operand.data.shape) is not TRUE:
            return False
        return self.is_on_vectors and stride(flat_offset(operand), self.depth[-1]) < FAR_STRIDE

    def lies_across(self, operand: Expr) -> bool:
        """Return whether the rows of `operand` are side by side, and its steps far apart."""
        rows, offset = self.contraction.rows, principal_offset(operand)
        is_dense = stride(offset, rows[-1]) == 1 and len(_run(operand, rows)) == len(rows)
        if not (self.is_on_vectors and is_dense and stride(offset, self.depth[-1]) >= 8 * LINE):
            return False
        axes = [*rows, *self.depth]  # a window would be copied once for each tap
        return volume(region_of(operand, axes).axes) >= volume(axes)

    def is_prepared_first(self, operand: Expr) -> bool:
        """Return whether the words of `operand` are made in its own order, then copied to tiles.

        Whole words are quicker to transpose, and a window would make each of them many times.
        """
        axes = [*self.contraction.rows, *self.depth]
        has_windows = volume(region_of(operand, axes).axes) < volume(axes) / 2
        is_across = stride(principal_offset(operand), self.depth[-1]) > 4
        return bool(find(Op.PACK, operand)) and (has_windows or is_across)

    def stored_parts(self, operand: Expr) -> list[Expr]:
        """Return the constants that `operand` is computed from, if they are much the smaller."""
        parts = self._smallest_parts(operand)
        if not parts or self._bytes(parts) > _WORTH_UNPACKING * self._bytes([operand]):
            return []
        return parts if self.context.is_constant(max(parts, key=lambda e: self._bytes([e]))) else []

    def _bytes(self, parts: Sequence[Expr]) -> int:
        """Return the bytes that `parts` take for each column."""
        return sum(itemsize(e.dtype) * volume(filter(e.uses, self.depth)) for e in parts)

    def _smallest_parts(self, root: Expr) -> list[Expr]:
        found: dict[Expr, list[Expr]] = {}
        for e in walk(root, skip=(Op.RESULT,)):
            inner = [arg for arg in e.args if self._varies(arg)]
            if not self._varies(e) or e.dtype == INDEX:
                found[e] = []
            elif e.op in (Op.LOAD, Op.RESULT) or any(arg.dtype == INDEX for arg in inner):
                found[e] = [e]
            else:
                parts = list(dict.fromkeys(part for arg in inner for part in found[arg]))
                found[e] = min(parts, [e], key=self._bytes)
        return found[root]

    def _varies(self, e: Expr) -> bool:
        return bool(e.reads) and uses_any(e, self.contraction.columns)


def _run(operand: Expr, axes: Sequence[Expr]) -> list[Expr]:
    offset = principal_offset(operand)
    run, step = [axes[-1]], stride(offset, axes[-1])
    if axes[-1].extent.op is not Op.CONST and find(Op.GE0, *with_fetches([operand])):
        return run  # to test a border, each lane would have to divide
    for axis in reversed(axes[:-1]):
        if stride(offset, axis) != step * volume(run):
            break
        run.insert(0, axis)
    return run
