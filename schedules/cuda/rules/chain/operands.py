"""A sweep's matrix products, the way that each is carried out, and the tiles that they read."""

from dataclasses import dataclass
from typing import NamedTuple

from opkiln.dsl.dtypes import HALVES, itemsize
from opkiln.dsl.ir.expr import TRUE, Expr, variable
from opkiln.dsl.ir.numeric import typical
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import substitute
from opkiln.dsl.ir.values import cast
from opkiln.schedules.analysis.chains.sinks import Sink
from opkiln.schedules.analysis.chains.sweeps import Sweep
from opkiln.schedules.analysis.narrowing import narrowed
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.staging import fragments, warpgroups
from opkiln.schedules.cuda.rules.staging.fragments import SIDE
from opkiln.schedules.cuda.rules.staging.tiles import PIECES, Shape, is_deep
from opkiln.schedules.interface.instructions import Instruction

MOST_FEATURES = 256  # of all sinks together, in one block: half as many registers of each thread
WEIGHED_FEATURES = 64  # that a warpgroup sums at a time, from weights in pieces
SPLIT_RUN = 64  # terms of a product in pieces that are summed apart, whatever its tiles
_STREAMED_BYTES = 64  # of the depth, where a product's operands are staged a step at a time
_ANY = variable("inner", 1 << 30)


class Operand(NamedTuple):
    """A matrix over one side of the domain, and over a product's depth or a sink's features."""

    value: Expr
    side: Expr
    inner: Expr
    is_split: bool = False

    def shape(self, length: int, width: int, *, sums_side: bool = False) -> Shape:
        """Return the shape of a tile of `length` along the side, and `width` along `inner`."""
        is_dense = is_deep(self.value, self.inner, self.side)
        if sums_side:
            return Shape(width, length, self.value.dtype, not is_dense, self.is_split)
        return Shape(length, width, self.value.dtype, is_dense, self.is_split)

    def key(self, shape: Shape) -> tuple[object, ...]:
        """Return what two whole tiles have in common if one can serve as both."""
        value = substitute(self.value, {self.inner: _ANY})
        return value, self.inner.extent, shape.lines, shape.length, shape.width


class Product(NamedTuple):
    element: Expr
    left: Operand
    right: Operand
    instruction: Instruction | None

    @property
    def is_split(self) -> bool:
        return self.left.is_split or self.right.is_split

    @property
    def streamed_stages(self) -> int:
        return 1 if self.is_split else 2  # pieces wait in registers

    def depth(self, is_resident: bool) -> int:
        """Return the terms in a tile."""
        if not is_resident:
            return (
                SPLIT_RUN if self.is_split else _STREAMED_BYTES // itemsize(self.left.value.dtype)
            )
        return max(-(-self.left.inner.extent.data // SIDE), 1) * SIDE


class Weighing(NamedTuple):
    """A sink's contraction of weights, which are in registers, with an operand."""

    sink: Sink
    operand: Operand
    features: int  # of one block
    instruction: Instruction | None
    pieces: int = 1  # tf32 or bfloat16 numbers for each weight

    def shape(self, columns: int) -> Shape:
        return self.operand.shape(columns, self.features, sums_side=True)

    @property
    def is_whole(self) -> bool:
        extent = self.operand.inner.extent
        return extent.op is Op.CONST and extent.data <= self.features


@dataclass(frozen=True)
class Operands:
    products: list[Product]
    weighings: list[Weighing]
    is_by_warpgroups: bool = False

    @classmethod
    def of(cls, context: Context, sweep: Sweep) -> "Operands":
        domain, products = sweep.domain, []
        for element in domain.products([e for sink in sweep.sinks for e in sink.parts]):
            factors, (k,) = domain.factors(element), Reduction.of(element).axes
            assert factors is not None
            found = None if context.is_ordered else fragments.for_tensor_cores(context, *factors)
            instruction, a, b = found or (None, *factors)
            sides = Operand(a, domain.rows, k), Operand(b, domain.columns, k)
            products.append(Product(element, *sides, instruction))
        sinks = [sink for sink in sweep.sinks if sink.operand is not None]
        most = MOST_FEATURES >> max(len(sinks) - 1, 0).bit_length()
        return cls(products, [_weighing(context, sink, domain.columns, most) for sink in sinks])

    def for_warpgroups(self, context: Context) -> "Operands | None":
        """Return the same operands as `wgmma` takes them, if it can."""

        def taken(operand: Operand, value: Expr) -> Operand:
            return operand._replace(value=value, is_split=warpgroups.is_split(value))

        products, weighings = list[Product](), list[Weighing]()
        for element, left, right, _ in self.products:
            factors = (cast(side.value, "float32") for side in (left, right))
            if context.is_ordered or not (found := warpgroups.operands_for(context, *factors)):
                return None
            sides = taken(left, found.left), taken(right, found.right)
            products.append(Product(element, *sides, found.instruction))
        for sink, operand, features, *_ in self.weighings:
            assert sink.operand is not None
            if not (found := warpgroups.operands_for(context, sink.terms[0], sink.operand)):
                return None
            features += -features % WEIGHED_FEATURES if features > WEIGHED_FEATURES else 0
            is_split = warpgroups.is_split(found.left) or warpgroups.is_split(found.right)
            operand = taken(operand, found.right)
            weighings.append(Weighing(sink, operand, features, found.instruction, PIECES**is_split))
        return Operands(products, weighings, is_by_warpgroups=True)

    @property
    def inexact(self) -> list[Sink]:
        """The sinks in which 0 times an infinity may have made a NaN that was not declared."""
        return [w.sink for w in self.weighings if w.pieces > 1 or w.sink.where is not TRUE]

    @property
    def has_fixed_depths(self) -> bool:
        return all(product.left.inner.extent.op is Op.CONST for product in self.products)

    def shared_bytes(self, rows: int, columns: int, stages: int, is_resident: bool) -> int:
        """Return the size of all tiles. If `is_resident`, each has a product's whole depth."""
        fixed, moving = 0, dict[object, int]()
        for product in self.products:
            left = product.left.shape(rows, product.depth(is_resident))
            right = product.right.shape(columns, product.depth(is_resident))
            streamed = product.streamed_stages * (left.bytes + right.bytes)
            fixed += left.bytes if is_resident else streamed
            moving |= {(product.right.key(right), None): right.bytes} if is_resident else {}
        for each in self.weighings:
            shape = each.shape(columns)
            moving[each.operand.key(shape), None if each.is_whole else each.sink] = shape.bytes
        return fixed + stages * sum(moving.values())


def _weighing(context: Context, sink: Sink, columns: Expr, most: int) -> Weighing:
    assert sink.operand is not None and sink.feature is not None
    features = min(max(-(-typical(sink.feature.extent) // SIDE), 1) * SIDE, most)

    def made(value: Expr, instruction: Instruction | None, pieces: int = 1) -> Weighing:
        assert sink.feature is not None
        return Weighing(sink, Operand(value, columns, sink.feature), features, instruction, pieces)

    found = fragments.for_tensor_cores(context, sink.terms[0], sink.operand)
    if found and found.instruction.left in HALVES:
        return made(found.right, found.instruction)
    tf32 = next((row for row in fragments.instructions(context) if row.left == "tf32"), None)
    half = next(filter(None, (narrowed(sink.operand, dtype) for dtype in HALVES)), None)
    if tf32 and (half or found):
        return made(half or sink.operand, tf32, 1 if found else 2)
    return made(sink.operand, None)
