"""Loss functions."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from tvm import te, tirx

from opkiln.dsl.dtypes import FLOATS, INTEGERS
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError
from opkiln.dsl.notation.activations import log_sigmoid
from opkiln.dsl.notation.operands import literal
from opkiln.dsl.notation.pointwise import xlogy
from opkiln.dsl.notation.products import pairwise_distance
from opkiln.dsl.notation.reductions import shifted_total
from opkiln.dsl.notation.sizes import replaced, require, require_shape
from opkiln.dsl.notation.stages import choose, dtype_of, pointwise, require_floating, stage
from opkiln.dsl.notation.table import define, refuse
from opkiln.dsl.operators.sizes import shape_of


def _loss(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Enter a loss. Its `size_average` and `reduce`, PyTorch's old spellings, must be None."""

    def enter(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def loss(*args: Any, **options: Any) -> Any:
            given = inspect.signature(function).bind(*args, **options).arguments
            if given.get("size_average") is not None or given.get("reduce") is not None:
                refuse("size_average or reduce", "give reduction")
            return function(*args, **options)

        return define(f"F.{name}")(loss)

    return enter


def _reduced(losses: Any, reduction: str, weights: Any = None) -> te.Tensor:
    """Return the losses, their sum or their mean. A mean divides by the sum of any `weights`."""
    if reduction not in ("none", "mean", "sum"):
        raise ArgumentError(f"reduction is {reduction!r}; it must be 'none', 'mean' or 'sum'")
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    return losses.mean() if weights is None else losses.sum() / weights.sum()


def _weighted(losses: Any, weight: Any) -> Any:
    return losses if weight is None else losses * weight


def _of_gaps(name: str, formula: Callable[[Any], Any]) -> None:
    @_loss(name)
    def loss(
        x: Any,
        target: Any,
        size_average: None = None,
        reduce: None = None,
        reduction: str = "mean",
        weight: Any = None,
    ) -> te.Tensor:
        losses = pointwise(name, lambda a, b: formula(a - b), x, target)
        return _reduced(_weighted(losses, weight), reduction, weight)


_of_gaps("mse_loss", lambda gap: gap * gap)
_of_gaps("l1_loss", tirx.abs)


def _smooth(x: Any, target: Any, beta: float) -> Any:
    def formula(a: Any, b: Any) -> Any:
        gap = tirx.abs(a - b)
        return choose(gap < beta, (a - b) * (a - b) * (0.5 / beta), gap - 0.5 * beta)

    require(beta >= 0, f"the width of the smooth part is {beta}; it must not be negative")
    return pointwise("smooth_l1", formula, x, target) if beta else (x - target).abs()


@_loss("smooth_l1_loss")
def smooth_l1_loss(
    x: Any,
    target: Any,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> te.Tensor:
    return _reduced(_smooth(x, target, beta), reduction)


@_loss("huber_loss")
def huber_loss(
    x: Any, target: Any, reduction: str = "mean", delta: float = 1.0, weight: Any = None
) -> te.Tensor:
    return _reduced(_weighted(_smooth(x, target, delta) * delta, weight), reduction)


@_loss("binary_cross_entropy")
def binary_cross_entropy(
    x: Any,
    target: Any,
    weight: Any = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> te.Tensor:
    def formula(p: Any, t: Any) -> Any:
        yes, no = (choose(log < -100, -100, log) for log in (tirx.log(p), tirx.log1p(-p)))
        return (t - 1) * no - t * yes

    require_shape("target", shape_of(target), shape_of(x))
    return _reduced(_weighted(pointwise("bce", formula, x, target), weight), reduction)


@_loss("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: Any,
    target: Any,
    weight: Any = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    pos_weight: Any = None,
) -> te.Tensor:
    def formula(v: Any, t: Any, positive: Any) -> Any:
        return (1 - t) * v - ((positive - 1) * t + 1) * log_sigmoid(v)

    require_shape("target", shape_of(target), shape_of(x))
    losses = pointwise("bce", formula, x, target, 1 if pos_weight is None else pos_weight)
    return _reduced(_weighted(losses, weight), reduction)


@_loss("kl_div")
def kl_div(
    x: Any,
    target: Any,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> te.Tensor:
    def formula(v: Any, t: Any) -> Any:
        return tirx.exp(t) * (t - v) if log_target else xlogy(t, t) - t * v

    losses = pointwise("kl_div", formula, x, target)
    if reduction == "batchmean":
        return losses.sum() / (shape_of(x)[0] if x.ndim else 1)
    return _reduced(losses, reduction)


def _at_labels(x: te.Tensor, labels: Any, ignored: int, axis: int) -> Any:
    """Return the element of `x` that each label names along `axis`, or 0 if it is ignored."""

    def element(*i: Any) -> Any:
        position = (*i[:axis], labels(*i), *i[axis:]) if x.ndim > 1 else (labels(*i),)
        is_counted = tirx.NE(literal(labels(*i), "int64"), literal(ignored, "int64"))
        return te.if_then_else(is_counted, x(*position), literal(0, dtype_of(x)))

    return stage("picked", shape_of(labels), element)


def _class_axis(x: te.Tensor, weight: Any) -> int:
    require_floating(x)
    require(x.ndim >= 1, "the input has rank 0; it must have an axis of classes")
    axis = int(x.ndim > 1)
    if weight is not None:
        require_shape("weight", shape_of(weight), shape_of(x)[axis : axis + 1])
    return axis


def _label_weights(x: te.Tensor, labels: Any, weight: Any, ignored: int, axis: int) -> Any:
    if dtype_of(labels) not in INTEGERS:
        raise ArgumentTypeError(f"target has dtype {dtype_of(labels)}; labels must be integers")
    require_shape("target", shape_of(labels), replaced(shape_of(x), axis))
    return labels != ignored if weight is None else _at_labels(weight, labels, ignored, 0)


@_loss("nll_loss")
def nll_loss(
    x: te.Tensor,
    target: Any,
    weight: Any = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
) -> te.Tensor:
    axis = _class_axis(x, weight)
    weights = _label_weights(x, target, weight, ignore_index, axis)
    losses = 0 - _at_labels(x, target, ignore_index, axis)
    losses = losses if weight is None else losses * weights
    return _reduced(losses.where(target != ignore_index, 0), reduction, weights)


@_loss("cross_entropy")
def cross_entropy(
    x: Any,
    target: Any,
    weight: Any = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> te.Tensor:
    require(0 <= label_smoothing <= 1, f"label_smoothing is {label_smoothing}; use 0 to 1")
    axis = _class_axis(x, weight)
    classes = shape_of(x)[axis]
    by_class = None if weight is None else weight[(slice(None), *[None] * (x.ndim - axis - 1))]
    peak, _, total = shifted_total(x, [axis])
    surprises = _weighted(total.log() - (x - peak), by_class)
    if dtype_of(target) in FLOATS:
        require_shape("a target of probabilities", shape_of(target), shape_of(x))
        if label_smoothing:
            target = target * (1 - label_smoothing) + label_smoothing / classes
        return _reduced((surprises * target).sum(axis), reduction)
    weights = _label_weights(x, target, weight, ignore_index, axis)
    picked = _at_labels(x, target, ignore_index, axis)
    losses = total.squeeze(axis).log() - (picked - peak.squeeze(axis))
    losses = losses if weight is None else losses * weights
    if label_smoothing:
        losses = losses * (1 - label_smoothing) + surprises.mean(axis) * label_smoothing
    return _reduced(losses.where(target != ignore_index, 0), reduction, weights)


@_loss("soft_margin_loss")
def soft_margin_loss(
    x: Any, target: Any, size_average: None = None, reduce: None = None, reduction: str = "mean"
) -> te.Tensor:
    losses = pointwise("soft_margin", lambda v, t: -log_sigmoid(v * t), x, target)
    return _reduced(losses, reduction)


@_loss("margin_ranking_loss")
def margin_ranking_loss(
    input1: Any,
    input2: Any,
    target: Any,
    margin: float = 0,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> te.Tensor:
    return _reduced((margin - target * (input1 - input2)).clamp_min(0), reduction)


@_loss("hinge_embedding_loss")
def hinge_embedding_loss(
    x: Any,
    target: Any,
    margin: float = 1.0,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> te.Tensor:
    losses = (margin - x).clamp_min(0).where(target != 1, 0) + x.where(target != -1, 0)
    return _reduced(losses, reduction)


@_loss("cosine_embedding_loss")
def cosine_embedding_loss(
    input1: Any,
    input2: Any,
    target: Any,
    margin: float = 0,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> te.Tensor:
    first, second = (x.square().sum(-1) + 1e-12 for x in (input1, input2))
    cosine = (input1 * input2).sum(-1) / (first * second).sqrt()
    apart = (cosine - margin).clamp_min(0).where(target == -1, 0)
    return _reduced((1 - cosine).where(target == 1, 0) + apart, reduction)


@_loss("triplet_margin_loss")
def triplet_margin_loss(
    anchor: Any,
    positive: Any,
    negative: Any,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> te.Tensor:
    near, far = (pairwise_distance(anchor, x, p, eps) for x in (positive, negative))
    far = far.minimum(pairwise_distance(positive, negative, p, eps)) if swap else far
    return _reduced((margin + near - far).clamp_min(0), reduction)


@_loss("poisson_nll_loss")
def poisson_nll_loss(
    x: Any,
    target: Any,
    log_input: bool = True,
    full: bool = False,
    size_average: None = None,
    eps: float = 1e-8,
    reduce: None = None,
    reduction: str = "mean",
) -> te.Tensor:
    losses = x.exp() - target * x if log_input else x - target * (x + eps).log()
    if full:
        stirling = target * target.log() - target + 0.5 * (2 * math.pi * target).log()
        losses = losses + stirling.masked_fill(target <= 1, 0)
    return _reduced(losses, reduction)


@_loss("gaussian_nll_loss")
def gaussian_nll_loss(
    x: Any, target: Any, var: Any, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> te.Tensor:
    if not isinstance(var, te.Tensor):
        var = x.new_full((), var)
    elif var.ndim == x.ndim - 1 > 0:
        var = var[..., None]
    # The floor holds for the value, and the gradient passes it. PyTorch raises below 0.
    floored = var.detach().clamp(min=eps).masked_fill(var < 0, math.nan) + (var - var.detach())
    losses = (floored.log() + (x - target).square() / floored) * 0.5
    return _reduced(losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction)
