"""The points of a chain's product, and the stages that consume a value at each of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import TRUE, Expr, find, tokens
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.values import const, load


@dataclass(frozen=True)
class Domain:
    """A batch of matrices. Only the sinks of one sweep have its variables for axes."""

    batch: tuple[Expr, ...]
    rows: Expr
    columns: Expr

    def transposed(self) -> "Domain":
        return Domain(self.batch, self.columns, self.rows)

    def renamed(self, variables: Mapping[Expr, Expr]) -> "Domain":
        old = (*self.batch, self.rows, self.columns)
        *batch, rows, columns = (variables.get(axis, axis) for axis in old)
        return Domain(tuple(batch), rows, columns)

    def spans(self, e: Expr) -> bool:
        """Return whether `e` varies along both sides."""
        return e.uses(self.rows) and e.uses(self.columns)

    def holds(self, stage: Stage) -> bool:
        return self.rows in stage.axes or self.columns in stage.axes

    def factors(self, e: Expr) -> tuple[Expr, Expr] | None:
        """Return the rows' operand and the columns', if `e` is an element of a matrix product."""
        if e.op is not Op.RESULT or not self.spans(e):
            return None
        product = Reduction.of(e)
        source, depth = product.sources[0], product.axes
        is_plain = product.reducer.kind is Op.ADD and product.where is TRUE and len(depth) == 1
        if is_plain and source.op is Op.MUL and not (depth[0].extent.free or depth[0].extent.reads):
            for a, b in (source.args, source.args[::-1]):
                if not a.uses(self.columns) and not b.uses(self.rows):
                    return a, b
        return None

    def products(self, roots: Sequence[Expr]) -> list[Expr]:
        return [e for e in find(Op.RESULT, *roots, skip=(Op.RESULT,)) if self.factors(e)]


def members_of(domains: Sequence[Domain], stages: Sequence[Stage]) -> dict[Domain, list[Stage]]:
    """Return the stages that each domain holds."""
    owners = {side: domain for domain in domains for side in (domain.rows, domain.columns)}
    members: dict[Domain, list[Stage]] = {domain: [] for domain in domains}
    sides = set(owners)
    for stage in stages:
        if not sides.isdisjoint(stage.axes):
            members[next(owners[axis] for axis in stage.axes if axis in sides)].append(stage)
    return members


@dataclass(frozen=True, eq=False)
class Sink:
    """A stage that stores a value of each point, folds one side, or contracts one side.

    A contraction sums `terms[0] * operand`, where only the operand varies along `feature`.
    """

    stage: Stage
    kept: Expr | None  # the side that is left; None if both are
    reduction: Reduction | None
    terms: tuple[Expr, ...]
    feature: Expr | None = None
    operand: Expr | None = None

    @classmethod
    def of(cls, stage: Stage, domain: Domain) -> "Sink":
        kept = [side for side in (domain.rows, domain.columns) if side in stage.axes]
        if len(kept) == 2:
            return cls(stage, None, None, stage.values)
        reduction = Reduction.of(stage.values[0])
        features = [axis for axis in stage.axes if axis not in (*domain.batch, *kept)]
        if not features:
            return cls(stage, kept[0], reduction, reduction.sources)
        (source,), one = reduction.sources, const(1, reduction.sources[0].dtype)
        # An operand that turns out to be all ones has been folded away, and likewise a weight.
        options = [source.args] if source.op is Op.MUL else []
        weight, operand = next(
            (weight, operand)
            for weight, operand in [*options, (source, one), (one, source)]
            if not index.depends_on(weight, tokens(features)) and not operand.uses(kept[0])
        )
        return cls(stage, kept[0], reduction, (weight,), features[0], operand)

    @property
    def where(self) -> Expr:
        return TRUE if self.reduction is None else self.reduction.where

    @property
    def parts(self) -> tuple[Expr, ...]:
        """Return all that is evaluated at a point of the domain."""
        return self.where, *self.terms

    @property
    def results(self) -> dict[Expr, int]:
        """Return the load of each output at the stage's own axes, with its place in the reducer."""
        pairs = zip(self.stage.outputs, self.stage.values, strict=True)
        return {load(tensor, self.stage.axes): value.data for tensor, value in pairs}
