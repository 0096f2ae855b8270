"""One record per operator. Adding an operator to `opkiln.ops` needs a record here, and no more."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tests.dsl.operators import oracles


class Sample:
    def __init__(self, *shapes, **attrs):
        self.shapes, self.attrs = shapes, attrs

    def __repr__(self):
        words = ["x".join(map(str, shape)) or "scalar" for shape in self.shapes]
        return ",".join(words + [f"{k}={v}" for k, v in self.attrs.items()]).replace(" ", "")


class Refusal(Sample):
    """Bad input, and a pattern that its message must match."""

    def __init__(self, message, *shapes, dtypes="float32", **attrs):
        super().__init__(*shapes, **attrs)
        self.message, self.dtypes = message, dtypes


@dataclass(frozen=True)
class Record:
    name: str
    reference: Callable
    # The first also runs in every dtype and layout, and with run-time dimensions.
    samples: Sequence[Sample]
    refusals: Sequence[Refusal] = ()
    integers: bool = False
    layouts: bool = False
    differentiable: bool = True
    # From random arrays and the attributes to valid arrays.
    prepare: Callable | None = None
    # The forms of another rank share all their code with the 2-D one.
    every_dtype: bool = True


S, R = Sample, Refusal
IMAGE = (2, 4, 9, 11)

WINDOWS = [
    S(IMAGE, kernel=3, stride=2, padding=1),
    S(IMAGE, kernel=2),
    S(IMAGE, kernel=(2, 4), stride=(3, 2), padding=(0, 3)),
    S(IMAGE, kernel=(3, 2), stride=1, padding=((2, 0), (0, 1))),
    S(IMAGE, kernel=4, stride=3, padding="SAME"),
    S(IMAGE, kernel=3, stride=2, padding="valid", dilation=2),
    S((1, 3, 8, 6), kernel=3, stride=2, padding=1, ceil_mode=True),
]
BAD_WINDOWS = [
    R("x has shape .* rank 3.* needs rank 4", (4, 9, 11), kernel=2),
    R("layout is 'CHWN'.*'NCHW'", IMAGE, kernel=2, layout="CHWN"),
    R("stride is 0.*at least 1", IMAGE, kernel=2, stride=0),
    R("dilation is -1", IMAGE, kernel=2, dilation=-1),
    R(r"kernel is \(2, 2, 2\).*2 of them", IMAGE, kernel=(2, 2, 2)),
    R("kernel is 2.5", IMAGE, kernel=2.5),
    R("larger than the padded input", IMAGE, kernel=12, padding=1),
    R(r"padding is \(0, 1, 0, 1\).*\[\(0, 1\), \(0, 1\)\]", IMAGE, kernel=2, padding=(0, 1, 0, 1)),
    R("padding is -1.*at least 0", IMAGE, kernel=2, padding=-1),
    R("padding is 'full'.*'same'", IMAGE, kernel=2, padding="full"),
    R("padding is 2.*no real cell", IMAGE, kernel=2, padding=2),
    R("padding is 1.*no real cell", (1, 1, 1, 1), kernel=2, dilation=2, padding=1),
    R("ceil_mode is 'yes'", IMAGE, kernel=2, ceil_mode="yes"),
]
ADAPTIVE = [S(IMAGE, output_size=(4, 3)), S(IMAGE, output_size=1), S(IMAGE, output_size=(None, 13))]
BAD_ADAPTIVE = [
    R("output_size is 0", IMAGE, output_size=0),
    R("every spatial size", (1, 1, 0, 3), output_size=2),
]
AXES = [
    S((3, 5, 19), axis=(0, 2)),
    S((3, 5, 19)),
    S((37, 18), axis=0, keepdims=True),
    S((3, 70), axis=-1),
    S((3, 5), axis=()),
]
BAD_AXES = [
    R("axis is 2, out of range.*-2 to 1", (3, 4), axis=2),
    R(r"axis is \(1, -1\).*repeated", (3, 4), axis=(1, -1)),
    R("axis is 'rows'", (3, 4), axis="rows"),
]
EMPTY_AXIS = R("must not be empty", (3, 0), axis=1)
NOT_FLOATING = "dtype int32; it must be float16"
LINE, VOLUME = (2, 4, 19), (1, 4, 5, 6, 7)


def other_ranks(name, reference, weights=None, **attrs):
    return [
        Record(
            name.format(len(x) - 2),
            reference,
            [S(x, *([(*weights, *[3] * (len(x) - 2))] if weights else []), **attrs)],
            layouts=True,
            every_dtype=False,
        )
        for x in (LINE, VOLUME)
    ]


def extreme(name, function, **options):
    reference = oracles.reduction(function)
    return Record(name, reference, AXES, [*BAD_AXES, EMPTY_AXIS], integers=True, **options)


def running(name, function, *refusals, **options):
    samples = [S((3, 7, 18), axis=1), S((5, 37)), S((19,), axis=0), S((2, 1)), S((2, 0)), S(())]
    refusals = [R("axis is 2, out of range", (3, 4), axis=2), BAD_AXES[2], *refusals]
    return Record(name, lambda x, axis=-1: function(x, axis), samples, refusals, **options)


def with_pooled(x, y, dy, **attrs):
    # Whole numbers make ties, on which the two behaviours differ.
    x = np.rint(x.astype("float64")).astype(x.dtype)
    pooled = oracles.pool_blocks(torch.tensor(x.astype("float64")), **attrs)
    return x, pooled.numpy().astype(x.dtype), dy


def with_indices(values, indices, shape, reduce="sum"):
    return values, np.arange(indices.size).reshape(indices.shape) * 7 % 11 % shape[0]


def with_labels(logits, labels, ignore_index=-100, reduction="mean"):
    labels = np.arange(labels.size).reshape(labels.shape) * 7 % logits.shape[1]
    labels.flat[1] = ignore_index
    return logits, labels


def backward(y, **attrs):
    return S((2, 2, 7, 6, 16), *[(2, 2, *y, 16)] * 2, **attrs)


RECORDS = [
    Record("max_pool2d", oracles.max_pool, WINDOWS, BAD_WINDOWS, integers=True, layouts=True),
    Record(
        "avg_pool2d",
        oracles.avg_pool,
        [
            *(S(*s.shapes, **s.attrs, count_include_pad=False) for s in WINDOWS),
            *(WINDOWS[i] for i in (0, 3, 6)),
        ],
        [*BAD_WINDOWS, R(NOT_FLOATING, IMAGE, dtypes="int32", kernel=2)],
        layouts=True,
    ),
    Record(
        "max_pool2d_with_index",
        oracles.max_pool_with_index,
        [
            *(WINDOWS[i] for i in (0, 6)),
            S(IMAGE, kernel=2, stride=1, dilation=2),
            S(IMAGE, kernel=(2, 3), stride=2, padding=1, index="window"),
            S(IMAGE, kernel=3, stride=1, padding=1, index="window", tie="last"),
            S(IMAGE, kernel=3, global_pooling=True),
        ],
        [
            *BAD_WINDOWS,
            R("index is 'flat'.*'plane' or 'window'", IMAGE, kernel=2, index="flat"),
            R("tie is 'any'", IMAGE, kernel=2, tie="any"),
            R("int32", (1, 1, 2**16, 2**16), kernel=2),
        ],
        integers=True,
        layouts=True,
    ),
    Record("adaptive_max_pool2d", oracles.adaptive("max"), ADAPTIVE, BAD_ADAPTIVE, layouts=True),
    Record("adaptive_avg_pool2d", oracles.adaptive("avg"), ADAPTIVE, BAD_ADAPTIVE, layouts=True),
    Record(
        "conv2d",
        oracles.conv,
        [
            S(IMAGE, (6, 4, 3, 3), (6,), padding=1),
            S((1, 19, 6, 21), (35, 19, 1, 1)),
            S(IMAGE, (6, 4, 4, 2), stride=2, padding="same"),
            S(IMAGE, (6, 2, 3, 2), stride=(2, 3), dilation=2, groups=2, padding=((0, 3), (1, 0))),
            S(IMAGE, (4, 1, 3, 3), groups=4, padding=1),
            S(IMAGE, (8, 1, 2, 2), groups=4, stride=3, padding=4),
        ],
        [
            R("x has 4 channels; it must have 3", IMAGE, (6, 3, 3, 3)),
            R("groups is 4; it must divide", IMAGE, (6, 1, 3, 3), groups=4),
            R("groups is 0", IMAGE, (6, 4, 3, 3), groups=0),
            R("w has shape .*rank 4", IMAGE, (6, 4, 3)),
            R(r"bias has shape \(4,\); it must be \(6,\)", IMAGE, (6, 4, 3, 3), (4,)),
            R("w has dtype float16", IMAGE, (6, 4, 3, 3), dtypes=["float32", "float16"]),
            R("larger than the padded input", IMAGE, (6, 4, 10, 3)),
            R("multiple of the block", (1, 1, 5, 5, 4), (6, 4, 3, 3), layout="NC1HWC0"),
        ],
        integers=True,
        layouts=True,
    ),
    *other_ranks("max_pool{}d", oracles.max_pool, kernel=3, stride=2, padding=1),
    *other_ranks("max_pool{}d_with_index", oracles.max_pool_with_index, kernel=2, padding=1),
    *other_ranks("avg_pool{}d", oracles.avg_pool, kernel=3, stride=2, padding="same"),
    *other_ranks("adaptive_max_pool{}d", oracles.adaptive("max"), output_size=3),
    *other_ranks("adaptive_avg_pool{}d", oracles.adaptive("avg"), output_size=4),
    *other_ranks("conv{}d", oracles.conv, weights=(2, 4), stride=2, padding=1),
    Record("sum", oracles.reduction(lambda x: x.sum(-1)), [*AXES, S(())], BAD_AXES, integers=True),
    Record(
        "mean",
        oracles.reduction(lambda x: x.mean(-1)),
        AXES,
        [*BAD_AXES, R(NOT_FLOATING, (3,), dtypes="int32")],
    ),
    extreme("max", lambda x: x.max(-1).values),
    extreme("min", lambda x: x.min(-1).values),
    extreme("argmax", lambda x: x.argmax(-1), differentiable=False),
    extreme("argmin", lambda x: x.argmin(-1), differentiable=False),
    running("cumsum", torch.cumsum, integers=True),
    running("cumprod", torch.cumprod, integers=True),
    running("logcumsumexp", torch.logcumsumexp, R(NOT_FLOATING, (3,), dtypes="int32")),
    running("cummax", lambda x, axis: x.cummax(axis).values, integers=True),
    Record(
        "matmul",
        torch.matmul,
        [
            S((13, 21), (21, 35)),
            S((2, 1, 5, 7), (3, 7, 4)),
            S((7,), (2, 7, 4)),
            S((2, 5, 7), (7,)),
            S((40,), (40,)),
            S((3, 0), (0, 4)),
        ],
        [
            R("inner sizes, 4 and 5", (3, 4), (5, 6)),
            R("batch sizes", (2, 3, 4), (3, 4, 5)),
            R("rank 1 or more", (), (3,)),
        ],
        integers=True,
    ),
    Record(
        "softmax",
        lambda x, axis=-1: x.softmax(axis),
        [S((5, 37)), S((3, 6, 18), axis=1), S((1,))],
        [BAD_AXES[0], R(NOT_FLOATING, (3,), dtypes="int32")],
    ),
    Record(
        "layer_norm",
        oracles.layer_norm,
        [S((5, 37), (37,), (37,)), S((2, 3, 4, 5), (4, 5), (4, 5), eps=0.1)],
        [
            R(r"gamma has shape \(4,\); it must be \(5,\)", (4, 5), (4,), (4,)),
            R("beta has shape", (4, 5), (5,), (4,)),
            R("eps is -1", (4, 5), (5,), (5,), eps=-1),
        ],
    ),
    Record("log_softmax", lambda x, axis=-1: x.log_softmax(axis), [S((5, 37)), S((3, 6), axis=0)]),
    Record(
        "rms_norm",
        lambda x, weight, eps=1e-6: torch.nn.functional.rms_norm(x, weight.shape, weight, eps),
        [S((5, 37), (37,)), S((2, 3, 4, 5), (4, 5), eps=0.1)],
    ),
    Record(
        "attention",
        oracles.attention,
        [
            S((2, 2, 9, 8), (2, 2, 11, 8), (2, 2, 11, 5)),
            S((1, 4, 70, 8), (1, 2, 70, 8), (1, 2, 70, 8), causal=True, scale=0.5),
            S((1, 2, 1, 8), (1, 1, 40, 8), (1, 1, 40, 8)),
        ],
        [
            R(r"q has shape \(3, 4\).*heads", (3, 4), (1, 1, 3, 4), (1, 1, 3, 4)),
            R("k has 2 heads; that must divide the 3", (1, 3, 5, 4), *[(1, 2, 5, 4)] * 2),
            R("v has shape .* a value for each key", *[(1, 2, 5, 4)] * 2, (1, 2, 6, 4)),
            R("mask is 1; it must be a function", *[(1, 2, 5, 4)] * 3, mask=1),
            R("scale is nan", *[(1, 2, 5, 4)] * 3, scale=float("nan")),
        ],
    ),
    Record(
        "cross_entropy",
        torch.nn.functional.cross_entropy,
        [
            S((9, 37), (9,)),
            S((9, 5), (9,), ignore_index=2, reduction="none"),
            S((2, 5, 3), (2, 3), reduction="sum"),
        ],
        [
            R("target has shape", (3, 4), (4,), dtypes=["float32", "int64"]),
            R("reduction is 'max'", (3, 4), (3,), dtypes=["float32", "int64"], reduction="max"),
        ],
        prepare=with_labels,
    ),
    Record(
        "scatter",
        oracles.scatter,
        [
            S((9, 19), (9,), shape=(12, 19)),
            S((3, 4), (3, 4), shape=(5,), reduce="max"),
            S((9, 2), (9,), shape=(4, 2), reduce="min"),
        ],
        [
            R("indices has dtype float32", (3,), (3,), shape=(4,)),
            R("values has shape", (3, 2), (3,), dtypes=["float32", "int32"], shape=(4, 5)),
            R("reduce is 'or'", (3,), (3,), dtypes=["float32", "int32"], shape=(4,), reduce="or"),
        ],
        integers=True,
        prepare=with_indices,
    ),
    Record("stop_gradient", lambda x: x.detach() + 0 * x, [S((3, 5))], integers=True),
    Record(
        "mean_ad",
        oracles.mean_ad,
        [
            S((2, 3, 1, 1), input_shape=(2, 3, 7, 7), axis=(2, 3), keepdims=True),
            S((5,), input_shape=(4000, 5), axis=0, keepdims=False),
            S((1,), input_shape=(3, 4), axis=None, keepdims=False),
            S((), input_shape=(3, 4), axis=(0, 1), keepdims=False),
            S((3, 4), input_shape=(3, 4), axis=(), keepdims=False),
        ],
        [
            R(
                r"head has shape \(3,\); it must be \(4,\)",
                (3,),
                input_shape=(3, 4),
                axis=0,
                keepdims=0,
            )
        ],
    ),
    Record(
        "maxpool_grad",
        oracles.maxpool_grad,
        [
            backward((4, 3), kernel=(3, 3), stride=(2, 2), pad="SAME"),
            backward((3, 3), kernel=(3, 3), stride=(2, 2), pad=(1, 0, 0, 1)),
            backward((4, 3), kernel=(1, 1), stride=(2, 2), pad="VALID"),
            backward((7, 6), kernel=(2, 3), stride=(1, 1), pad=(0, 1, 1, 1), behaviour=1),
        ],
        [
            R("y has shape", *[(1, 1, 4, 4, 16)] * 3, kernel=2, stride=2, pad="VALID"),
            R("behaviour is 2", *[(1, 1, 4, 4, 16)] * 3, kernel=1, stride=1, pad=0, behaviour=2),
        ],
        differentiable=False,
        prepare=with_pooled,
    ),
]
