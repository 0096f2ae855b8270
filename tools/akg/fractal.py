"""AKG's convolution and matmul, whose operands are in Ascend's fractal (blocked) formats.

Images are NC1HWC0 and filters (C1 * KH * KW, N1, N0, C0). Of `fmap_shape` and `filter_shape`, which
are NCHW and OIHW, only what the tensors do not tell is read. `attrs` and `params` tile for Ascend.
"""

from collections.abc import Sequence
from typing import Any

from tvm import te, tirx, topi

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.operators import arguments, convolution
from opkiln.dsl.operators.arguments import NUMERIC, Ints
from opkiln.dsl.operators.sizes import Requirements, Shape, row_major, shape_of, show
from opkiln.dsl.operators.windows import Padding, from_sides
from opkiln.tools.akg.operators import LAYOUT, batchmatmul, gradient

# The sides of a fractal block.
BLOCK_IN = BLOCK_OUT = BLOCK_REDUCE = 16
# The order of a matrix's axes in each format: 0 and 1 count blocks of rows and of columns, and
# 2 and 3 the rows and columns of a block. Each order is its own inverse.
_FORMATS = {"zZ": (0, 1, 2, 3), "zN": (1, 0, 2, 3), "nZ": (0, 1, 3, 2), "nN": (1, 0, 3, 2)}


def conv(
    data: Sequence[te.Tensor],
    fmap_shape: Sequence[int],
    filter_shape: Sequence[int],
    pad: Padding,
    stride: Ints,
    dilation: Ints,
    use_bias: bool = False,
    attrs: Any = None,
    params: Any = None,
) -> te.Tensor:
    """Convolve `data`: an image, filters and, if `use_bias`, a bias of shape (1, N1, 1, 1, N0)."""
    has_bias = arguments.flag("use_bias", use_bias)
    x, w, *rest = _tensors(data, image=5, filters=4, **({"bias": 5} if has_bias else {}))
    (_, c1, _, _, c0), (_, n1, n0, _) = shape_of(x), shape_of(w)
    height, width = _plane("filter_shape", filter_shape)
    requirements, bias = Requirements(), None
    requirements.add_shape("filters", w, (c1 * height * width, n1, n0, c0), "to fit the image")
    filters = te.compute(
        (n1 * n0, c1 * c0, height, width),
        lambda o, c, i, j: w((c // c0 * height + i) * width + j, o // n0, o % n0, c % c0),
        name="filters",
    )
    if has_bias:
        requirements.add_shape("bias", rest[0], (1, n1, 1, 1, n0), "one value for each filter")
        bias = te.compute((n1 * n0,), lambda o: rest[0](0, o // n0, 0, 0, o % n0), name="bias")
    y = convolution.conv(
        2,
        x,
        filters,
        bias,
        stride=stride,
        padding=from_sides(pad),
        dilation=dilation,
        layout=LAYOUT,
    )
    return requirements.guard(y)


def conv_backprop_input(
    data: Sequence[te.Tensor],
    fmap_shape: Sequence[int],
    filter_shape: Sequence[int],
    pad_: Padding,
    stride_: Ints,
    dilation_: Ints,
    attrs: Any = None,
) -> te.Tensor:
    """Return the gradient of `conv` for its image, from `data`: the head and the filters."""
    head, w = _tensors(data, head=5, filters=4)
    (rows, _, _, c0), (height, width) = shape_of(w), _plane("filter_shape", filter_shape)
    shape = (shape_of(head)[0], rows // (height * width), *_plane("fmap_shape", fmap_shape), c0)
    x = te.placeholder(shape, w.dtype, "image")
    return gradient(conv([x, w], fmap_shape, filter_shape, pad_, stride_, dilation_), x, head)


def conv_backprop_filter(
    data: Sequence[te.Tensor],
    fmap_shape: Sequence[int],
    filter_shape: Sequence[int],
    pad_: Padding,
    stride_: Ints,
    dilation_: Ints,
    attrs: Any = None,
) -> te.Tensor:
    """Return the float32 gradient of `conv` for its filters. `data` is a head and an image."""
    head, x = (topi.cast(tensor, "float32") for tensor in _tensors(data, head=5, image=5))
    (_, n1, _, _, n0), (_, c1, _, _, c0) = shape_of(head), shape_of(x)
    height, width = _plane("filter_shape", filter_shape)
    w = te.placeholder((c1 * height * width, n1, n0, c0), "float32", "filters")
    return gradient(conv([x, w], fmap_shape, filter_shape, pad_, stride_, dilation_), w, head)


def matmul(
    x: te.Tensor,
    y: te.Tensor,
    b: te.Tensor | None,
    out_dtype: str,
    left_format: str = "zZ",
    right_format: str = "nZ",
    out_format: str = "zN",
    transpose_x: bool = False,
    transpose_y: bool = False,
    attrs: Any = None,
) -> te.Tensor:
    """Return `x @ y + b`, summed in float32 or int32. Formats are of the matrices as stored."""
    total = "float32" if arguments.common_dtype(NUMERIC, x=x, y=y) in FLOATS else "int32"
    left = topi.cast(_unblocked("x", x, _order("left_format", left_format)), total)
    right = topi.cast(_unblocked("y", y, _order("right_format", right_format)), total)
    product = batchmatmul(left, right, transpose_x, transpose_y)
    order = _order("out_format", out_format)
    *batch, _, columns = shape_of(product)
    rows = _ordered(shape_of(x)[-4:], _FORMATS[left_format])[int(transpose_x) :: 2]
    sides = _ordered(shape_of(y)[-4:], _FORMATS[right_format])[1 - int(transpose_y) :: 2]
    dtype, requirements = arguments.choice("out_dtype", out_dtype, NUMERIC), Requirements()
    if b is not None:
        requirements.add_shape("b", b, (columns,), "one value for each column")

    def element(*i: tirx.Expr) -> tirx.Expr:
        block = _ordered(i[-4:], order)
        row, column = row_major(block[::2], rows), row_major(block[1::2], sides)
        value = product(*i[:-4], row, column)
        return (value if b is None else value + b(column).astype(total)).astype(dtype)

    shape = (*batch, *_ordered((rows[0], sides[0], rows[1], sides[1]), order))
    return requirements.guard(te.compute(shape, element, name="matmul"))


def _order(name: str, value: str) -> Sequence[int]:
    return _FORMATS[arguments.choice(name, value, list(_FORMATS))]


def _ordered(parts: Sequence[Any], order: Sequence[int]) -> Shape:
    return tuple(parts[axis] for axis in order)


def _unblocked(name: str, x: te.Tensor, order: Sequence[int]) -> te.Tensor:
    if x.ndim < 4:
        raise ArgumentError(f"{name} has shape {show(shape_of(x))}; it must have rank 4 or more")
    r1, c1, r0, c0 = _ordered(shape_of(x)[-4:], order)

    def element(*i: tirx.Expr) -> tirx.Expr:
        *batch, row, column = i
        return x(*batch, *_ordered((row // r0, column // c0, row % r0, column % c0), order))

    return te.compute((*shape_of(x)[:-4], r1 * r0, c1 * c0), element, name=name)


def _tensors(data: Sequence[te.Tensor], **ranks: int) -> Sequence[te.Tensor]:
    """Return `data`, which must hold a tensor of each of `ranks`."""
    found = [getattr(t, "ndim", None) for t in data] if isinstance(data, list | tuple) else None
    if found != list(ranks.values()):
        wanted = ", ".join(f"{name} of rank {rank}" for name, rank in ranks.items())
        raise ArgumentError(f"data is {data!r}; it must be a list of {wanted}")
    return data


def _plane(name: str, shape: Sequence[int]) -> Shape:
    if len(sizes := arguments.shape(name, shape)) != 4:
        raise ArgumentError(f"{name} is {shape!r}; it must have 4 sizes")
    return sizes[2:]
