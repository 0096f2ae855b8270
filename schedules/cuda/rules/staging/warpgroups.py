"""The operands and the calls of a warpgroup's products, which `targets/cuda/warpgroups.h` has."""

from typing import NamedTuple

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir.expr import Expr, Tensor, variable
from opkiln.schedules.analysis.narrowing import narrowed
from opkiln.schedules.cuda.kernels import Do, Kernel, Loop, Statement, address, invoke
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.staging import fragments
from opkiln.schedules.cuda.rules.staging.fragments import HELD, SIDE, Operands
from opkiln.schedules.cuda.rules.staging.tiles import Tile
from opkiln.schedules.interface.grid import wgmma_struct
from opkiln.schedules.interface.instructions import Instruction
from opkiln.schedules.lowering.memory import fetch, write

# No GPU has run these products yet. So only a tuner turns to them, as it checks each candidate.
IS_USUAL = False
ROWS = 4 * SIDE
_PATTERN_BYTES = 1024  # after which a tile's swizzle repeats


def operands_for(context: Context, left: Expr, right: Expr) -> Operands | None:
    """Return the factors as `wgmma` takes them. One that stays float32 goes in as three pieces."""
    if not context.gpu.has_warpgroups:
        return None
    if (found := fragments.for_tensor_cores(context, left, right)) is not None:
        return None if found.instruction.left == "tf32" else found
    if left.dtype != "float32":
        return None
    row = next(row for row in fragments.instructions(context) if row.left == "bfloat16")
    return Operands(row, *(narrowed(factor, row.left) or factor for factor in (left, right)))


def is_split(factor: Expr) -> bool:
    """Return whether one of the factors from `operands_for` is in pieces."""
    return itemsize(factor.dtype) == 4


def prepare(kernel: Kernel) -> None:
    kernel.alignment = _PATTERN_BYTES


class Multiplier(NamedTuple):
    """The product of two tiles. `row` is the first of the warp's."""

    instruction: Instruction
    left: Tile
    right: Tile
    row: Expr
    is_swapped: bool = False  # the pieces go in the order that they would with `right` on the left

    def start(
        self, totals: Tensor, step: Expr, *, adds: bool, terms: range | None = None
    ) -> Statement:
        """Start to add the product of a step's tiles to `totals`, or unless it `adds`, set them."""
        left, right, terms = self.left, self.right, terms or range(self.left.shape.terms)
        columns = right.shape.places
        sizes = f"{columns // SIDE}, {terms.start}, {terms.stop}, {self.is_swapped:d}"
        method = (
            f"{wgmma_struct(self.instruction, columns)}, {sizes}, {left.layout}, {right.layout}"
        )
        arguments = address(totals, 0), left.start(step), self.row, right.start(step), int(adds)
        return Do([invoke(f"opkiln_start_product<{method}>", *arguments)])


def end_products(totals: Tensor, pending: int = 0) -> Statement:
    """Wait for the products that were started, but for the latest `pending`."""
    function = f"opkiln_end_products<{pending}, {totals.shape[0].data // HELD}>"
    return Do([invoke(function, address(totals, 0))])


def add_to(totals: Tensor, part: Tensor) -> Statement:
    own = variable("element", totals.shape[0])
    return Loop(own, [Do([write(totals, own, fetch(totals, own) + fetch(part, own))])], True)
