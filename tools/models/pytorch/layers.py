"""ATen's operators for layers, and for the gradients of those that PyTorch does not decompose."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te

from opkiln.dsl.autodiff import differentiate
from opkiln.dsl.notation import call
from opkiln.dsl.notation.reductions import shifted_total
from opkiln.dsl.notation.sizes import fixed, is_same
from opkiln.dsl.notation.table import refuse
from opkiln.dsl.operators.scans import scan
from opkiln.dsl.operators.sizes import shape_of
from opkiln.dsl.te.writer import Dimensions, Writer
from opkiln.tools.models.pytorch.aten import define


def _pulled_back(forward: Callable[..., Any], inputs: Sequence[Any], head: Any) -> list[Any]:
    """Return the gradients of `forward`. They are derived on placeholders and then written on
    the tensors, since `differentiate` would read the whole graph before them each time.
    """
    given, dimensions = [*inputs, head], Dimensions()
    blanks = [te.placeholder(x.shape, x.dtype) for x in given]
    gradients = differentiate(forward(*blanks[:-1]), blanks[:-1], blanks[-1])
    reader = dimensions.reader(blanks)
    writer = Writer(dict(zip(reader.read(blanks), given, strict=True)), dimensions.variables, [])
    results = reader.read(gradients)
    for stage in reader.stages:
        writer.write(stage)
    return [writer.like(y, x, "gradient") for y, x in zip(results, inputs, strict=True)]


@define("convolution")
def convolution(
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Any:
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options |= {"output_padding": output_padding} if transposed else {}
    return call(f"F.conv{'_transpose' * transposed}{weight.ndim - 2}d", x, weight, bias, **options)


@define("convolution_backward")
def convolution_gradients(head: Any, x: Any, weight: Any, bias_shape: Any, *rest: Any) -> Any:
    gradients = _pulled_back(lambda v, w: convolution(v, w, None, *rest[:-1]), [x, weight], head)
    return *gradients, head.sum((0, *range(2, head.ndim)))


def _pools(rank: int) -> None:
    @define(f"max_pool{rank}d_with_indices")
    def max_pool(
        x: Any, kernel: Any, stride: Any = (), pad: Any = 0, gap: Any = 1, ceil_mode: bool = False
    ) -> Any:
        # A maximum alone is quicker, and the indices are seldom read.
        arguments = f"F.max_pool{rank}d", x, kernel, stride, pad, gap, ceil_mode
        return call(*arguments), call(*arguments, True)[1]

    @define(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(x: Any, counts: Any) -> Any:
        if all(is_same(count, 1) for count in counts):  # the plane may be a run-time one
            return [y[(..., *[None] * rank)] for y in x.flatten(-rank).max(-1)]
        pairs = [(fixed(n), fixed(k)) for n, k in zip(shape_of(x)[-rank:], counts, strict=True)]
        if any(n % k for n, k in pairs):
            refuse("an output size that does not divide the input's", f"use max_pool{rank}d")
        return max_pool(x, [n // k for n, k in pairs])

    def gradient(name: str, key: str, count: int) -> None:
        @define(name)
        def form(head: Any, x: Any, *options: Any) -> Any:
            return _pulled_back(lambda v: call(key, v, *options[:count]), [x], head)[0]

    gradient(f"max_pool{rank}d_with_indices_backward", f"F.max_pool{rank}d", 5)
    gradient(f"avg_pool{rank}d_backward", f"F.avg_pool{rank}d", 6)


_pools(2)
_pools(3)


@define("native_layer_norm")
def layer_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    axes = tuple(range(x.ndim - len(shape), x.ndim))
    mean = x.mean(axes, True)
    centred = x.sub(mean)
    factor = centred.square().mean(axes, True).add(eps).rsqrt()
    y = centred.mul(factor)
    y = y if weight is None else y.mul(weight)
    return y if bias is None else y.add(bias), mean, factor


@define("native_group_norm")
def group_norm(
    x: Any, weight: Any, bias: Any, batch: Any, channels: Any, plane: Any, groups: int, eps: float
) -> Any:
    variance, mean = call("torch.var_mean", x.reshape(batch, groups, -1), -1, correction=0)
    return call("F.group_norm", x, groups, weight, bias, eps), mean, variance.add(eps).rsqrt()


@define("_native_batch_norm_legit_no_training")
def batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float
) -> Any:
    return call("F.batch_norm", x, mean, variance, weight, bias, eps=eps), *[x.new_zeros(0)] * 2


def _group(q: Any, k: Any) -> int:
    """Return how many heads of queries share each head of keys."""
    heads = shape_of(q)[-3], shape_of(k)[-3]
    return fixed(heads[0]) // fixed(heads[1]) if not is_same(*heads) else 1


def _for_each_head(x: Any, group: int) -> Any:
    return x if group == 1 else x.repeat_interleave(group, -3)


def _over_group(gradient: Any, group: int) -> Any:
    return gradient if group == 1 else gradient.unflatten(-3, (-1, group)).sum(-3)


def _scores(q: Any, k: Any, dropout: float, is_causal: bool, mask: Any, scale: Any) -> Any:
    """Return attention's masked scores, and their scale."""
    if dropout:
        refuse("dropout", "a kernel draws no random numbers")
    scale = 1 / math.sqrt(fixed(shape_of(q)[-1])) if scale is None else scale
    scores = call("matmul", q, k.mT).mul(scale)
    if is_causal:
        rows, columns = (call("torch.arange", n) for n in shape_of(scores)[-2:])
        scores = scores.where(columns.le(rows.unsqueeze(1)), -math.inf)
    return scores if mask is None else scores.add(mask), scale


@define("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Any = None,
    scale: Any = None,
) -> Any:
    k, v = (_for_each_head(x, _group(q, x)) for x in (k, v))
    scores, _ = _scores(q, k, dropout_p, is_causal, attn_mask, scale)
    peak, weights, total = shifted_total(scores, [scores.ndim - 1], finite=attn_mask is not None)
    total = total if attn_mask is None else total.masked_fill(total.eq(0), 1)  # a row with no key
    return call("matmul", weights, v).div(total), peak.add(total.log()).squeeze(-1)


@define("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_gradients(
    head: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    log_total: Any,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Any = None,
    scale: Any = None,
) -> Any:
    group = _group(q, k)
    k, v = _for_each_head(k, group), _for_each_head(v, group)
    scores, scale = _scores(q, k, dropout_p, is_causal, attn_mask, scale)
    shares = scores.sub(log_total.unsqueeze(-1)).exp()
    slopes = shares.mul(call("matmul", head, v.mT).sub(head.mul(out).sum(-1, True)))
    return (
        call("matmul", slopes, k).mul(scale),
        _over_group(call("matmul", slopes.mT, q), group).mul(scale),
        _over_group(call("matmul", shares.mT, head), group),
    )


def _lstm_cell(states: Sequence[Any], given: Any, recalled: Any) -> tuple[Any, ...]:
    entry, keep, new, emit = given.add(recalled).chunk(4, -1)
    memory = keep.sigmoid().mul(states[1]).add(entry.sigmoid().mul(new.tanh()))
    return emit.sigmoid().mul(memory.tanh()), memory


def _gru_cell(states: Sequence[Any], given: Any, recalled: Any) -> tuple[Any, ...]:
    inputs, own = given.chunk(3, -1), recalled.chunk(3, -1)
    reset, update = (inputs[k].add(own[k]).sigmoid() for k in (0, 1))
    new = inputs[2].add(reset.mul(own[2])).tanh()
    return (states[0].sub(new).mul(update).add(new),)


def _recurrent(name: str, cell: Callable[..., tuple[Any, ...]]) -> None:
    def one_way(x: Any, start: Any, is_backward: bool, w: Any, r: Any, *biases: Any) -> Any:
        def step(states: Any, given: Any) -> Any:
            new = cell(states, given, call("F.linear", states[0], r, *biases[1:]))
            return new, new[0]

        return scan(step, start, call("F.linear", x, w, *biases[:1]), reverse=is_backward)

    @define(name)
    def form(x: Any, starts: Any, weights: Any, has_biases: Any, layers: Any, *rest: Any) -> Any:
        dropout, is_training, is_bidirectional, is_batch_first = rest
        ways, each = 1 + is_bidirectional, 4 if has_biases is True else 2
        is_plain = isinstance(has_biases, bool) and len(weights) == layers * ways * each
        if not is_plain or (dropout and is_training):
            refuse("a packed sequence, proj_size or dropout", "leave it out")
        starts = starts if isinstance(starts, tuple | list) else [starts]
        x, lasts = x.transpose(0, 1) if is_batch_first else x, []
        for layer in range(layers):
            ys = []
            for k in range(layer * ways, (layer + 1) * ways):
                start = tuple(state.select(0, k) for state in starts)
                last, y = one_way(x, start, bool(k % ways), *weights[k * each : (k + 1) * each])
                lasts.append(last)
                ys.append(y)
            x = call("torch.cat", ys, -1)
        states = (call("torch.stack", state) for state in zip(*lasts, strict=True))
        return x.transpose(0, 1) if is_batch_first else x, *states


_recurrent("lstm", _lstm_cell)
_recurrent("gru", _gru_cell)
