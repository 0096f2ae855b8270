"""Pools, reductions, softmax and batched products, under AKG's names and signatures.

Pools take NC1HWC0, and a padding of "SAME", "VALID" or (top, bottom, left, right).
"""

from collections.abc import Sequence

from tvm import te, tirx, topi

from opkiln.dsl.autodiff import differentiate
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.operators import arguments, backward, normalization, pooling, reductions
from opkiln.dsl.operators.arguments import NUMERIC, Axes, Ints
from opkiln.dsl.operators.matmul import matmul
from opkiln.dsl.operators.pooling import Pool
from opkiln.dsl.operators.selection import selector
from opkiln.dsl.operators.sizes import (
    Requirements,
    Shape,
    equal,
    row_major,
    shape_of,
    show,
    smaller,
    wide,
)
from opkiln.dsl.operators.windows import Padding, from_sides

LAYOUT = "NC1HWC0"


def maxpool(data: te.Tensor, kernel: Ints, stride: Ints, strategy: Padding) -> te.Tensor:
    """Return the maximum of each window."""
    return pooling.max_pool(2, data, kernel, stride, from_sides(strategy), layout=LAYOUT)


def maxpool_with_argmax(
    data: te.Tensor, kernel: Ints, stride: Ints, strategy: Padding
) -> tuple[te.Tensor, te.Tensor]:
    """Return `maxpool`, and a mask (N, C1, KH, KW, OH, OW, C0) with 1 at each first maximum."""
    dtype, pool = arguments.dtype_of("data", data, NUMERIC), _pool(data, kernel, stride, strategy)
    extents = [window.kernel for window in pool.windows]

    def first_maximum(*out: tirx.Expr) -> tirx.Expr:
        taps, cell, real = pool.window(out)
        tap = wide(row_major([k.var for k in taps], extents))
        return selector()((data(*cell), tap), axis=taps, where=real)

    peak, chosen = te.compute(pool.shape, first_maximum, name="maxpool")
    mask = te.compute(
        _mask_shape(pool),
        lambda *i: equal(chosen(*i[:2], *i[4:]), row_major(i[2:4], extents)).astype(dtype),
        name="mask",
    )
    return pool.requirements.guard(peak), mask


def maxpool_grad_with_argmax(
    head: te.Tensor, mask: te.Tensor, shape: Sequence[int], kernel: Ints, stride: Ints, pad: Padding
) -> te.Tensor:
    """Return the gradient of a max pool over `shape`, from the mask of `maxpool_with_argmax`."""
    dtype = arguments.common_dtype(FLOATS, head=head, mask=mask)
    data = te.placeholder(arguments.shape("shape", shape), dtype, "data")
    pool = _pool(data, kernel, stride, pad)
    pool.requirements.add_shape("mask", mask, _mask_shape(pool), "one for each tap of each window")

    def masked_sum(*out: tirx.Expr) -> tirx.Expr:
        taps, cell, real = pool.window(out)
        weight = mask(*out[:2], *(k.var for k in taps), *out[2:])
        return te.sum(data(*cell) * weight, axis=taps, where=real)

    return pool.requirements.guard(gradient(te.compute(pool.shape, masked_sum), data, head))


def maxpool_ad(
    head: te.Tensor,
    data: te.Tensor,
    forward: te.Tensor,
    mask: te.Tensor,
    kernel: Ints,
    stride: Ints,
    pad: Padding,
) -> te.Tensor:
    """Return `maxpool_grad_with_argmax` for the shape of `data`. The mask says all of `forward`."""
    return maxpool_grad_with_argmax(head, mask, shape_of(data), kernel, stride, pad)


def maxpool_ad_all_max(
    head: te.Tensor, data: te.Tensor, kernel: Ints, stride: Ints, pad: Padding
) -> te.Tensor:
    """Return the gradient of `maxpool` in which every maximum of a window takes `head`."""
    pooled = maxpool(data, kernel, stride, pad)
    return backward.maxpool_grad(data, pooled, head, kernel, stride, pad, behaviour=1)


def avgpool(data: te.Tensor, kernel: Ints, stride: Ints, strategy: Padding) -> te.Tensor:
    """Return the mean of each window, in which padding counts as 0."""
    return pooling.avg_pool(2, data, kernel, stride, from_sides(strategy), layout=LAYOUT)


def avgpool_ad(
    head: te.Tensor, data: te.Tensor, kernel: Ints, stride: Ints, pad: Padding
) -> te.Tensor:
    """Return the gradient of `avgpool`."""
    return gradient(avgpool(data, kernel, stride, pad), data, head)


def avgpool_grad(
    x: te.Tensor, dy: te.Tensor, kernel: Ints, stride: Ints, pad: Padding
) -> te.Tensor:
    """Return `avgpool_ad`, whose tensors come in the other order."""
    return avgpool_ad(dy, x, kernel, stride, pad)


def argmax(data: te.Tensor, axis: Axes) -> te.Tensor:
    """Return the int32 index of the first maximum."""
    return topi.cast(reductions.argmax(data, axis), "int32")


def argmin(data: te.Tensor, axis: Axes) -> te.Tensor:
    """Return the int32 index of the first minimum."""
    return topi.cast(reductions.argmin(data, axis), "int32")


def softmax_ad(head: te.Tensor, data: te.Tensor, axis: Ints = -1) -> te.Tensor:
    """Return the gradient of `softmax`."""
    return gradient(normalization.softmax(data, axis), data, head)


def relu(inputs: te.Tensor) -> te.Tensor:
    """Return max(inputs, 0)."""
    zero = tirx.const(0, arguments.dtype_of("inputs", inputs, NUMERIC))
    return te.compute(inputs.shape, lambda *i: te.max(inputs(*i), zero), name="relu")


def relu_ad(head: te.Tensor, a: te.Tensor) -> te.Tensor:
    """Return the gradient of `relu`: `head` where `a` is above 0, and 0 elsewhere."""
    zero = tirx.const(0, arguments.common_dtype(FLOATS, head=head, a=a))
    requirements = Requirements()
    requirements.add_shape("head", head, shape_of(a), "the shape of a")
    return requirements.guard(
        te.compute(a.shape, lambda *i: tirx.Select(a(*i) > zero, head(*i), zero), name="relu_ad")
    )


def batchmatmul(
    a_value: te.Tensor, b_value: te.Tensor, trans_a: bool = False, trans_b: bool = False
) -> te.Tensor:
    """Return the matrix product, with the last two axes of either operand swapped if asked."""
    return matmul(
        _transposed("a_value", a_value) if arguments.flag("trans_a", trans_a) else a_value,
        _transposed("b_value", b_value) if arguments.flag("trans_b", trans_b) else b_value,
    )


def batchmatmul_bias(
    a_value: te.Tensor, b_value: te.Tensor, bias_value: te.Tensor, trans_a: bool, trans_b: bool
) -> te.Tensor:
    """Return `batchmatmul` plus a bias that broadcasts to it, at run time too."""
    arguments.common_dtype(NUMERIC, a_value=a_value, bias_value=bias_value)
    y, sizes = batchmatmul(a_value, b_value, trans_a, trans_b), shape_of(bias_value)
    message = f"bias_value has shape {show(sizes)}; it must broadcast to {show(shape_of(y))}"
    requirements, lead = Requirements(), y.ndim - len(sizes)
    requirements.add(lead >= 0, message)
    for size, extent in zip(sizes, shape_of(y)[lead:], strict=True):
        requirements.add(equal((size - 1) * (size - extent), 0), message)

    def biased(*i: tirx.Expr) -> tirx.Expr:
        return y(*i) + bias_value(
            *(smaller(j, n - 1) for j, n in zip(i[lead:], sizes, strict=True))
        )

    return requirements.guard(te.compute(y.shape, biased, name="biased"))


def gradient(output: te.Tensor, source: te.Tensor, head: te.Tensor) -> te.Tensor:
    """Return the gradient for `source`, given a `head` whose sizes may be run-time ones."""
    arguments.common_dtype(FLOATS, data=source, head=head)
    requirements = Requirements()
    requirements.add_shape("head", head, shape_of(output), "the shape of the forward result")
    fitted = te.compute(output.shape, lambda *i: head(*i), name="head")
    return requirements.guard(differentiate(output, [source], fitted)[0])


def _pool(data: te.Tensor, kernel: Ints, stride: Ints, padding: Padding) -> Pool:
    return Pool.over(data, 2, kernel, stride, from_sides(padding), 1, False, LAYOUT)


def _mask_shape(pool: Pool) -> Shape:
    return (*pool.shape[:2], *(window.kernel for window in pool.windows), *pool.shape[2:])


def _transposed(name: str, x: te.Tensor) -> te.Tensor:
    if x.ndim < 2:
        raise ArgumentError(
            f"{name} has shape {show(shape_of(x))}; only a matrix can be transposed"
        )
    return topi.transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])
