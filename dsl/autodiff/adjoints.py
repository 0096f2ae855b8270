"""The gradient of each tensor, gathered from the stages that read it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from opkiln.dsl.autodiff.inversion import Contribution, Piece, invert
from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import ONE, TRUE, ZERO, Expr, Tensor, terms, variable
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, gradient_sum
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.dsl.ir.show import show
from opkiln.dsl.ir.values import load, select

# A gradient that is zero but for one element in this many is carried as a formula, so that the
# stages before it can skip the zeros.
_SPARSE_RATIO = 32
_MOST_SPARSE_TERMS = 4


class AddStage(Protocol):
    """Declares a stage, and gives its outputs. They count as declared in `half`, if given."""

    def __call__(
        self,
        name: str,
        axes: Sequence[Expr],
        values: Sequence[Expr],
        notes: Sequence[str],
        half: str | None = None,
    ) -> Sequence[Tensor]: ...


@dataclass
class Adjoint:
    """A sum of terms over `axes`. Each is a condition, and a value where that holds."""

    tensor: Tensor
    axes: tuple[Expr, ...]
    dense: list[tuple[Expr, Expr]] = field(default_factory=list)
    sparse: list[tuple[Expr, Expr]] = field(default_factory=list)
    has_exact_zeros: bool = False  # where a branch is not taken, or an element is not read
    keeps_first_axis: bool = False  # each stage spans all of it, as in a recurrence

    @classmethod
    def of(cls, tensor: Tensor) -> "Adjoint":
        return cls(tensor, tuple(variable(f"i{i}", size) for i, size in enumerate(tensor.shape)))

    @property
    def name(self) -> str:
        return f"d_{self.tensor.name}"

    def add(self, contribution: Contribution, add_stage: AddStage) -> None:
        for piece in invert(
            contribution, self.tensor.shape, keeps_first_axis=self.keeps_first_axis
        ):
            own_axes = [placement.axis for placement in piece.placements]
            positions, is_placed = self._positions(piece)
            if piece.summed:
                reducer, summed = gradient_sum(piece.value.dtype), tuple(piece.summed)
                (total,) = Reduction(reducer, summed, (piece.value,), piece.where).results()
                (stored,) = add_stage(self.name, own_axes, [total], _notes(piece))
                where, value = TRUE, load(stored, positions)
            else:
                moved = dict(zip(own_axes, positions, strict=True))
                where, value = substitute_all([piece.where, piece.value], moved)
            is_sparse = self._is_one_hot(where) and len(self.sparse) < _MOST_SPARSE_TERMS
            (self.sparse if is_sparse else self.dense).append(
                (logic.all_of([is_placed, where]), value)
            )
            self.has_exact_zeros |= is_placed is not TRUE or piece.where is not TRUE

    def store(self, parts: Sequence[tuple[Expr, Expr]], add_stage: AddStage) -> Tensor | None:
        """Return a tensor that holds the sum of some of the terms, or None if there are none."""
        if not parts:
            return None
        return add_stage(self.name, self.axes, [self.total(parts)], (), self.tensor.declared)[0]

    @staticmethod
    def total(parts: Sequence[tuple[Expr, Expr]]) -> Expr:
        return functools.reduce(Expr.__add__, (select(where, value, 0) for where, value in parts))

    def _positions(self, piece: Piece) -> tuple[list[Expr], Expr]:
        """Return which element of `piece` belongs at `axes`, and whether one does."""
        positions, conditions = [], []
        for axis, placement in zip(self.axes, piece.placements, strict=True):
            offset = axis - placement.start
            positions.append(offset // placement.step)
            conditions.append(logic.is_zero(offset % placement.step))
            conditions.append(logic.within(positions[-1], placement.axis.extent))
            if placement.axis.extent is ONE:
                positions[-1] = ZERO
        return positions, logic.all_of(conditions)

    def _is_one_hot(self, where: Expr) -> bool:
        equalities = [c.args[0] for c in logic.conjuncts(where) if c.op is Op.EQ0 and c.reads]
        return any(
            volume([atom for atom in terms(e)[0] if atom in self.axes]) >= _SPARSE_RATIO
            for e in equalities
        )


def _notes(piece: Piece) -> list[str]:
    return [
        f"slow: no inverse was found for the index equation {show(equation)} == 0, so the gradient "
        "is scattered element by element"
        for equation in piece.unsolved
        if not equation.reads
    ]
