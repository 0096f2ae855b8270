"""Matrix products and normalisation."""

from typing import Any

from opkiln.dsl.notation import call
from opkiln.dsl.notation.pointwise import scaled
from opkiln.dsl.notation.sizes import axis_of
from opkiln.dsl.notation.table import refuse
from opkiln.dsl.operators.sizes import shape_of
from opkiln.tools.models.onnx import values
from opkiln.tools.models.onnx.operators import quantised
from opkiln.tools.models.onnx.table import Operand, Tensor, define
from opkiln.tools.models.onnx.values import along, tensor


def _product(a: Operand, b: Operand, flips_a: int = 0, flips_b: int = 0) -> Any:
    def multiply(left: Any, right: Any) -> Any:
        return call("matmul", left.mT if flips_a else left, right.mT if flips_b else right)

    rank = len(values.shape(b))
    columns, depth = (rank - 2, rank - 1) if flips_b else (rank - 1, rank - 2)
    if rank >= 2 and quantised.are_integers(a, b, columns, values.shape(b)[depth]):
        return quantised.rescaled(quantised.product(multiply, a, b), a, b, -1)
    return multiply(tensor(a), tensor(b))


@define("MatMul")
def matmul(a: Operand, b: Operand) -> Any:
    return _product(a, b)


@define("Gemm")
def gemm(
    a: Operand,
    b: Operand,
    c: Tensor = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    y = scaled(_product(a, b, transA, transB), alpha)
    return (y if c is None or beta == 0 else y.add(scaled(c, beta))).to(values.dtype(a))


@define("Einsum")
def einsum(*operands: Tensor, equation: str) -> Any:
    return call("torch.einsum", equation, *operands)


@define("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Any:
    running = []
    if not spatial:
        refuse("spatial=0", "export with opset 9 or later")
    if training_mode:
        axes = (0, *range(2, x.ndim))
        own = x.mean(axes), x.var(axes, correction=0)
        running = [new.lerp(old, momentum) for old, new in zip((mean, variance), own, strict=True)]
        mean, variance = own
    factor = variance.add(epsilon).rsqrt().mul(scale)
    offset = shift.sub(mean.mul(factor))
    y = x.mul(along(factor, 1, x.ndim)).add(along(offset, 1, x.ndim))
    return [y.to(values.dtype(x)), *running]


@define("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> Any:
    axes = tuple(range(axis_of(axis, x.ndim), x.ndim))
    y = call("F.layer_norm", x, shape_of(x)[axes[0] :], eps=epsilon).mul(scale)
    y = y if shift is None else y.add(shift)
    if outputs == 1:
        return y
    variance, mean = call("torch.var_mean", x.float(), axes, keepdim=True, correction=0)
    return [y, mean, variance.add(epsilon).rsqrt()]


@define("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, shift: Tensor, *, epsilon: float = 1e-5) -> Any:
    return call("F.instance_norm", x, weight=scale, bias=shift, eps=epsilon)


@define("LpNormalization")
def normalise(x: Tensor, *, axis: int = -1, p: int = 2) -> Any:
    norm = call("linalg.vector_norm", x, p, axis, True)
    return x.div(norm).where(norm.ne(0), 0)


@define("LRN")
def local_response(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    # An even window leans the other way from PyTorch's.
    return call("F.local_response_norm", x.flip(1), size, alpha, beta, bias).flip(1)
