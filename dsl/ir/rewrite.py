"""Rebuilding expressions with some parts replaced. What is rebuilt is simplified anew."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from opkiln.dsl.ir import index, values
from opkiln.dsl.ir.expr import INDEX, Expr, Token, integer, node, variable
from opkiln.dsl.ir.ops import Dtypes, Op


def rebuild(e: Expr, args: Sequence[Expr]) -> Expr:
    """Return `e` with other operands."""
    args = tuple(args)
    if args == e.args:
        return e
    if e.op is Op.SUM:
        return index.linear(zip(args, e.data[0], strict=True), e.data[1])
    if e.op is Op.CAST:
        return values.cast(args[0], e.dtype)
    if e.data is None and e.op.row.dtypes is not Dtypes.CONVERT:
        return values.apply(e.op, *args)
    return node(e.op, e.dtype, args, e.data)


def transform(roots: Iterable[Expr], change: Callable[[Expr], Expr | None]) -> list[Expr]:
    """Apply `change` to every node of `roots`, operands first. None keeps a node."""
    done: dict[Expr, Expr] = {}

    def visit(e: Expr) -> Expr:
        if e not in done:
            rebuilt = rebuild(e, [visit(arg) for arg in e.args])
            done[e] = change(rebuilt) or rebuilt
        return done[e]

    return [visit(root) for root in roots]


def replace(roots: Iterable[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    """Replace whole nodes in `roots`. The extents of variables stay as they are."""
    done = dict(replacements)

    def visit(e: Expr) -> Expr:
        if e not in done:
            done[e] = e if e.op is Op.VAR else rebuild(e, [visit(arg) for arg in e.args])
        return done[e]

    return [visit(root) for root in roots]


def substitute_all(
    roots: Iterable[Expr], values_by_variable: Mapping[Expr, Expr | int]
) -> list[Expr]:
    """Substitute values for some free variables and symbols of `roots`, all at once."""
    visit = _Substitution({v.data: integer(value) for v, value in values_by_variable.items()})
    return [visit(root) for root in roots]


def substitute(e: Expr, values_by_variable: Mapping[Expr, Expr | int]) -> Expr:
    return substitute_all([e], values_by_variable)[0]


class _Substitution:
    def __init__(self, mapping: dict[Token, Expr]) -> None:
        self.mapping = mapping
        self.introduced = frozenset[Token]().union(*(value.free for value in mapping.values()))
        self.done: dict[Expr, Expr] = {}

    def __call__(self, e: Expr) -> Expr:
        if e.free.isdisjoint(self.mapping):
            return e
        if e not in self.done:
            if e.op in (Op.VAR, Op.SYMBOL) and e.data in self.mapping:
                self.done[e] = self.mapping[e.data]
            else:
                visit = self._under(e) if e.op is Op.REDUCE else self
                self.done[e] = rebuild(e, [visit(arg) for arg in e.args])
        return self.done[e]

    def _under(self, reduction: Expr) -> "_Substitution":
        """Return this substitution for use inside a reduction, without capturing its axes."""
        axes = reduction.args[1 + reduction.data.arity :]
        if not any(a.data in self.mapping or a.data in self.introduced for a in axes):
            return self
        mapping = {token: v for token, v in self.mapping.items() if token in reduction.free}
        introduced = _Substitution(mapping).introduced
        for axis in axes:
            if axis.data in introduced:
                mapping[axis.data] = variable(axis.data.name, _Substitution(mapping)(axis.extent))
        return _Substitution(mapping)


def with_extent(axis: Expr, extent: Expr | int) -> Expr:
    """Return the same variable over another range."""
    return node(Op.VAR, INDEX, (integer(extent),), axis.data)
