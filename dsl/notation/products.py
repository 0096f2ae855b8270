"""Sums of products: matrix products, einsum, distances and attention."""

import functools
import math
import operator
import re
from collections.abc import Hashable, Sequence
from typing import Any

from tvm import te, tirx

from opkiln.dsl import marks
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError
from opkiln.dsl.notation import sizes
from opkiln.dsl.notation.pointwise import scaled
from opkiln.dsl.notation.reductions import shifted_total, vector_norm
from opkiln.dsl.notation.sizes import axes_of, axis_of, require
from opkiln.dsl.notation.stages import cast, choose, common_dtype, dtype_of, pointwise, stage
from opkiln.dsl.notation.table import define, refuse
from opkiln.dsl.operators.sizes import Size, equal, is_static, shape_of, show, wide

Labels = Sequence[Hashable]
Labelled = tuple[te.Tensor, Labels]


def contract(name: str, operands: Sequence[Labelled], kept: Labels) -> te.Tensor:
    """Return the product of `operands`, summed over the labels that are not `kept`."""
    if (dtype := common_dtype(*(x for x, _ in operands))) == "bool":
        raise ArgumentTypeError("the operands are boolean; convert them first, with .float()")
    places: dict[Hashable, list[tuple[int, int]]] = {}
    for k, (_, labels) in enumerate(operands):
        for axis, label in enumerate(labels):
            places.setdefault(label, []).append((k, axis))
    tensors, extents, repeated = [cast(x, dtype) for x, _ in operands], {}, set()
    for label, own in places.items():
        (extents[label],), repeats = sizes.broadcast(*((shape_of(tensors[k])[a],) for k, a in own))
        repeated |= {place for place, (r,) in zip(own, repeats, strict=True) if r}

    def element(*i: Any) -> Any:
        summed = {a: te.reduce_axis((0, wide(n)), "k") for a, n in extents.items() if a not in kept}
        at = dict(zip(kept, i, strict=True)) | {label: k.var for label, k in summed.items()}
        factors = [
            tensors[k](*(0 if (k, a) in repeated else at[label] for a, label in enumerate(labels)))
            for k, (_, labels) in enumerate(operands)
        ]
        product = functools.reduce(operator.mul, factors)
        return te.sum(product, list(summed.values())) if summed else product

    return stage(name, [extents[label] for label in kept], element, marks.IN_RANGE)


def _require_equal(a: te.Tensor, a_axis: int, b: te.Tensor, b_axis: int) -> None:
    left, right = shape_of(a), shape_of(b)
    message = f"the shapes are {show(left)} and {show(right)}"
    require(bool(left and right), f"{message}; each must have rank 1 or more")
    inner = f"the inner sizes, {show(left[a_axis])} and {show(right[b_axis])}, must be equal"
    require(equal(left[a_axis], right[b_axis]), f"{message}; {inner}")


@define("matmul linalg.matmul")
def matmul(x: te.Tensor, other: te.Tensor) -> te.Tensor:
    rows, columns = ["i"] * (x.ndim > 1), ["j"] * (other.ndim > 1)
    _require_equal(x, -1, other, -1 - len(columns))
    left = [*range(2 - x.ndim, 0), *rows, "k"]
    right = [*range(2 - other.ndim, 0), "k", *columns]
    kept = [*range(2 - max(x.ndim, other.ndim), 0), *rows, *columns]
    return contract("matmul", [(x, left), (other, right)], kept)


def _ranked(name: str, ranks: tuple[int, int], summed: str | None = None) -> None:
    @define(name)
    def product(x: te.Tensor, other: te.Tensor) -> te.Tensor:
        require((x.ndim, other.ndim) == ranks, f"the ranks must be {ranks}; matmul takes any")
        return matmul(x, other)

    if summed:

        @define(summed)
        def with_sum(x: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> te.Tensor:
            term = scaled(product(a, b), alpha)
            is_dropped = isinstance(beta, int | float) and beta == 0  # and so are its NaNs
            return term if is_dropped else term + scaled(x, beta)


_ranked("mm", (2, 2), "addmm")
_ranked("bmm", (3, 3), "baddbmm")
_ranked("mv", (2, 1), "addmv")
_ranked("dot vdot", (1, 1))


@define("outer ger")
def outer(x: te.Tensor, vec2: te.Tensor) -> te.Tensor:
    require(x.ndim == vec2.ndim == 1, "both operands must be vectors")
    return x[:, None] * vec2


@define("inner")
def inner(x: te.Tensor, other: te.Tensor) -> te.Tensor:
    return tensordot(x, other, ((-1,), (-1,))) if x.ndim and other.ndim else x * other


define("linalg.vecdot")(lambda x, y, *, dim=-1: (x * y).sum(dim))


@define("torch.tensordot")
def tensordot(a: te.Tensor, b: te.Tensor, dims: Any = 2) -> te.Tensor:
    if isinstance(dims, int):
        dims = tuple(range(-dims, 0)), tuple(range(dims))
    paired = dict(zip(axes_of(dims[1], b.ndim), axes_of(dims[0], a.ndim), strict=True))
    right = [paired.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    kept = [label for label in (*range(a.ndim), *right) if label not in paired.values()]
    return contract("tensordot", [(a, range(a.ndim)), (b, right)], kept)


@define("kron")
def kron(x: Any, other: Any) -> te.Tensor:
    rank = max(x.ndim, other.ndim)
    left, right = (range(2 * (rank - t.ndim) + k, 2 * rank, 2) for k, t in enumerate((x, other)))
    a, b = ((*[1] * (rank - t.ndim), *shape_of(t)) for t in (x, other))
    blocks = contract("kron", [(x, left), (other, right)], sorted([*left, *right]))
    return blocks.reshape(tuple(map(operator.mul, a, b)))


@define("cross linalg.cross")
def cross(x: Any, other: Any, dim: int | None = None) -> te.Tensor:
    if dim is None and any(sizes.is_same(size, 3) for size in shape_of(x)[:-1]):
        refuse("a cross product with two axes to choose from", "give dim")
    dim = -1 if dim is None else dim
    for side in (x, other):
        require(equal(shape_of(side)[axis_of(dim, side.ndim)], 3), f"axis {dim} must have size 3")
    return x.roll(-1, dim) * other.roll(1, dim) - x.roll(1, dim) * other.roll(-1, dim)


@define("torch.einsum")
def einsum(equation: str, *operands: Any) -> te.Tensor:
    """Contract from left to right, summing each label as soon as nothing else needs it."""
    if not isinstance(equation, str):
        refuse("the form with lists of labels", "give an equation, such as 'ij,jk->ik'")
    tensors = sizes.spread(operands)
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if len(terms := inputs.split(",")) != len(tensors):
        raise ArgumentError(f"{equation!r} has {len(terms)} terms, for {len(tensors)} operands")
    pending = [(x, _labels(term, x.ndim)) for x, term in zip(tensors, terms, strict=True)]
    every = [label for _, labels in pending for label in labels]
    batch = len({label for label in every if isinstance(label, int)})
    if not arrow:
        output = "..." + "".join(sorted(a for a in every if type(a) is str and every.count(a) == 1))
    kept = _labels(output, len(output.replace("...", "")) + batch * ("..." in output))
    if len(set(kept)) < len(kept) or not set(kept) <= set(every):
        raise ArgumentError(f"in {equation!r}, an output label is repeated, or is in no input")

    def needed(chosen: list[Any], others: list[Any]) -> list[Any]:
        later = {*kept, *(label for _, labels in others for label in labels)}
        return [*dict.fromkeys(a for _, labels in chosen for a in labels if a in later)]

    for k, own in enumerate(pending if len(pending) > 1 else []):
        if len(labels := needed([own], pending[:k] + pending[k + 1 :])) < len(set(own[1])):
            pending[k] = contract("einsum", [own], labels), labels
    while len(pending) > 2:
        labels = needed(pending[:2], pending[2:])
        pending[:2] = [(contract("einsum", pending[:2], labels), labels)]
    return contract("einsum", pending, kept)


def _labels(term: str, rank: int) -> list[Any]:
    """Return a term's letters, and for its ellipsis the numbers of those axes from the end."""
    before, dots, after = term.partition("...")
    hidden = rank - len(before + after)
    if not re.fullmatch("[a-zA-Z]*", before + after) or hidden < 0 or (hidden and not dots):
        raise ArgumentError(f"the term {term!r} must have a letter for each of {rank} axes")
    return [*before, *range(-hidden, 0), *after]


@define("F.linear")
def linear(x: te.Tensor, weight: te.Tensor, bias: te.Tensor | None = None) -> te.Tensor:
    _require_equal(x, -1, weight, -1)
    require(weight.ndim <= 2, f"weight has rank {weight.ndim}; it must have 1 or 2")
    lead, columns = range(x.ndim - 1), ["j"] * (weight.ndim - 1)
    y = contract("linear", [(x, [*lead, "k"]), (weight, [*columns, "k"])], [*lead, *columns])
    return y if bias is None else y + bias


@define("F.bilinear")
def bilinear(input1: Any, input2: Any, weight: Any, bias: Any = None) -> te.Tensor:
    y = einsum("...i,oij,...j->...o", input1, weight, input2)
    return y if bias is None else y + bias


@define("torch.cdist")
def cdist(x1: Any, x2: Any, p: float = 2.0, compute_mode: Any = None) -> te.Tensor:
    """Return the distances between rows. Every `compute_mode` gets the exact formula."""
    _require_equal(x1, -1, x2, -1)
    return vector_norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1)


@define("F.pairwise_distance")
def pairwise_distance(
    x1: Any, x2: Any, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> te.Tensor:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)


@define("F.scaled_dot_product_attention")
def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> te.Tensor:
    if dropout_p:
        refuse(f"dropout_p={dropout_p}", "a kernel draws no random numbers, so give 0")
    if enable_gqa:
        key, value = (_for_heads(x, shape_of(query)[-3]) for x in (key, value))
    if scale is None:
        width = shape_of(query)[-1]
        scale = 1 / math.sqrt(width or 1) if is_static(width) else width**-0.5
    _require_equal(query, -1, key, -1)
    lead = [range(2 - x.ndim, 0) for x in (query, key)]
    operands = [(query, [*lead[0], "i", "k"]), (key, [*lead[1], "j", "k"])]
    scores = scaled(contract("score", operands, [*max(lead, key=len), "i", "j"]), scale)
    if is_causal:
        every = scores
        scores = stage(
            "causal", shape_of(every), lambda *i: choose(i[-1] <= i[-2], every(*i), -math.inf)
        )
    if attn_mask is not None:
        is_boolean = dtype_of(attn_mask) == "bool"
        scores = scores.where(attn_mask, -math.inf) if is_boolean else scores + attn_mask
    # A mask may leave a row with no key, which gives zeros.
    may_be_empty = attn_mask is not None or sizes.is_same(shape_of(key)[-2], 0)
    _, weights, total = shifted_total(scores, [scores.ndim - 1], finite=may_be_empty)
    if may_be_empty:
        total = pointwise("total", lambda t: choose(t.equal(0), 1, t), total)
    mixed = matmul(weights, value)
    return pointwise("attention", tirx.Div, mixed, total, dtype=dtype_of(query))


def _for_heads(x: Any, heads: Size) -> te.Tensor:
    own = shape_of(x)[-3]
    require(equal(heads % own, 0), f"{show(own)} heads of keys must divide the {show(heads)}")
    return x.repeat_interleave(sizes.quotient(heads, own), -3)
