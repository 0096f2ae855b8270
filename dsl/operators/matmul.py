"""Matrix products, by NumPy's rules for batches and 1-D operands."""

from tvm import te, tirx

from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.operators import arguments
from opkiln.dsl.operators.arguments import NUMERIC
from opkiln.dsl.operators.sizes import Requirements, Shape, equal, is_known, shape_of, show


def matmul(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """Return `a @ b`. Batch axes broadcast where their size is 1 at build time."""
    arguments.common_dtype(NUMERIC, a=a, b=b)
    a_shape, b_shape, requirements = shape_of(a), shape_of(b), Requirements()
    shapes = f"a has shape {show(a_shape)} and b has shape {show(b_shape)}"
    if not a_shape or not b_shape:
        raise ArgumentError(f"{shapes}; each must have rank 1 or more")
    rows, columns = a_shape[-2:-1], b_shape[-1:] if b.ndim > 1 else ()
    depth, b_depth = a_shape[-1], b_shape[-1 - len(columns)]
    requirements.add(
        equal(depth, b_depth),
        f"{shapes}; the inner sizes, {show(depth)} and {show(b_depth)}, must be equal",
    )
    rank = max(a.ndim, b.ndim, 2) - 2
    batch = []
    for a_size, b_size in zip(_aligned(a_shape, rank), _aligned(b_shape, rank), strict=True):
        if not is_known(a_size, 1) and not is_known(b_size, 1):
            requirements.add(equal(a_size, b_size), f"{shapes}; batch sizes must be equal, or 1")
        batch.append(b_size if is_known(a_size, 1) else a_size)

    def product(*out: tirx.Expr) -> tirx.Expr:
        k = te.reduce_axis((0, depth), "k")
        row, column = out[rank : rank + len(rows)], out[rank + len(rows) :]
        left = a(*_broadcast(out[:rank], a_shape[:-2]), *row, k.var)
        right = b(*_broadcast(out[:rank], b_shape[:-2]), k.var, *column)
        return te.sum(left * right, axis=k)

    return requirements.guard(te.compute((*batch, *rows, *columns), product, name="matmul"))


def _aligned(shape: Shape, rank: int) -> Shape:
    """Return the batch sizes of an operand, led by as many ones as make `rank` of them."""
    return (1,) * (rank - len(shape[:-2])) + shape[:-2]


def _broadcast(index: Shape, batch: Shape) -> Shape:
    trailing = index[len(index) - len(batch) :]
    return tuple(0 if is_known(size, 1) else i for i, size in zip(trailing, batch, strict=True))
