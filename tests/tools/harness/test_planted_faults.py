"""The harness can fail: every planted kernel is caught, and no right one is, at the defaults."""

import functools
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from tvm import te, topi

import opkiln
from opkiln import ops
from opkiln.tools.harness.cases import load
from opkiln.tools.harness.results import Options
from opkiln.tools.harness.runner import run_case

CASES = {case.name: case for case in load(Path(__file__).with_name("victims.toml"))}


def declared(wrong=None, **changes):
    """A kernel of another declaration, or of the right one with other attributes."""

    def build(fn, shapes, dtypes, attrs, **options):
        return opkiln.build(wrong or fn, shapes, dtypes, attrs=attrs | changes, **options)

    return build


def wrapped(misbehave):
    """The right kernel, run through `misbehave(kernel, *inputs, out)`."""

    def build(*args, **kwargs):
        return functools.partial(misbehave, opkiln.build(*args, **kwargs))

    return build


def spoiled(spoil):
    """The right kernel, with its result changed in place."""
    return wrapped(lambda kernel, *inputs, out: spoil(kernel(*inputs, out=out)))


def fed(change):
    """The right kernel, on changed inputs."""
    return wrapped(lambda kernel, *inputs, out: kernel(*change(*inputs), out=out))


def scaled(factor):
    return spoiled(lambda y: np.multiply(y, factor, out=y))


def beside(array, offset):
    """The element `offset` past the last one, or before the first if negative."""
    flat = array.reshape(-1)
    return as_strided(flat[-1:] if offset > 0 else flat, (2,), (offset * array.itemsize,))[1:]


def skip_tail(kernel, *inputs, out):
    out[..., :-1] = kernel(*inputs)[..., :-1]


def add_to_output(kernel, *inputs, out):
    out += kernel(*inputs)


def write_only_nonzeros(kernel, *inputs, out):
    np.copyto(out, y := kernel(*inputs), where=y != 0)


def use_input_as_scratch(kernel, x, out):
    kernel(x, out=out)
    x[0, 0] = 0


def read_past_input(kernel, x, out):
    kernel(x, out=out)
    out[-1] += 0 * beside(x, 1)[0]


def accumulate_in_float16(kernel, x, out):
    out[...] = np.cumsum(x, axis=1, dtype="float16")[:, -1]


def zero_padded_max(x, kernel, stride, padding):
    return ops.max_pool2d(topi.nn.pad(x, (0, 0, 1, 1)), kernel, stride)


def one_pass_variance(x, gamma, beta):
    mean, square = ops.mean(x, 1), ops.mean(x * x, 1)

    def normalised(i, j):
        return (x[i, j] - mean[i]) * te.rsqrt(square[i] - mean[i] * mean[i] + 1e-5)

    return te.compute(x.shape, normalised) * gamma + beta


def to_bfloat16(x):
    return (x.view("uint32") & 0xFFFF0000).view("float32")


# The case that the kernel stands in for, the kernel, and words of the report.
FAULTS = {
    "dropped tail of the output": ("conv", wrapped(skip_tail), "in the tail (index 8) of axis 3"),
    "dropped tail of a sum": (
        "sum",
        fed(lambda x: [np.where(np.arange(300) < 296, x, 0)]),
        "differ",
    ),
    "shifted window": ("max_pool", declared(padding=((0, 2), (1, 1))), "differ"),
    "padding that wins a max": ("max_pool", declared(zero_padded_max), "border of axes 2 and 3"),
    "swallowed NaN": ("max_pool", fed(lambda x: [np.nan_to_num(x, nan=-9)]), "on nan data"),
    "last of tied indices": ("index", declared(tie="last"), "on relu data"),
    "index in the window": ("index", declared(index="window"), "output 1"),
    "gradient to every tie": ("maxpool_grad", declared(behaviour=1), "differ"),
    "uncovered cells not written": ("maxpool_grad", wrapped(write_only_nonzeros), "did not write"),
    "divisor at the border": ("avg_pool", declared(count_include_pad=True), "on the border"),
    "gradient 0.01% off": (
        "avg_pool",
        spoiled(lambda y: np.multiply(y[1], 1.0001, y[1])),
        "output 1",
    ),
    "float16 accumulation": ("sum16", wrapped(accumulate_in_float16), "differ"),
    "4000/3999": ("sum", scaled(4000 / 3999), "differ"),
    "mean_ad 0.2% off": ("mean_ad", scaled(1.002), "differ"),
    "small halves flushed to zero": ("mean_ad16", scaled(0), "everywhere"),
    "slight bias": ("softmax", spoiled(lambda y: np.add(y, 1e-6, out=y)), "differ"),
    "bias that only whole numbers show": ("conv", scaled(1 + 2**-21), "on integers data"),
    "one channel lost": ("conv", spoiled(lambda y: y[:, 2].fill(0)), "at index 2 of axis 1"),
    "flipped filter": ("conv", fed(lambda x, w: [x, w[..., ::-1, ::-1]]), "differ"),
    "operands cut to bfloat16": ("conv", fed(lambda x, w: [to_bfloat16(x), w]), "differ"),
    "output not cleared first": ("conv", wrapped(add_to_output), "everywhere"),
    "variance that cancels": ("layer_norm", declared(one_pass_variance), "differ"),
    "wrong epsilon": ("layer_norm", declared(eps=0.1), "differ"),
    "write past the end": ("sum", spoiled(lambda y: beside(y, 1).fill(0)), "past the end"),
    "write before the start": ("sum", spoiled(lambda y: beside(y, -9).fill(0)), "before the start"),
    "changed input": ("sum", wrapped(use_input_as_scratch), "changed 1 elements"),
    "read past the end": ("sum", wrapped(read_past_input), "nan, where"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    name, builder, words = FAULTS[fault]
    result = run_case(CASES[name], Options(), builder)
    assert result.status == "failed", result.message
    assert words in result.message


@pytest.mark.parametrize("name", CASES)
def test_no_false_alarm_over_100_seeds(name):
    kernels = []

    def build_once(*args, **kwargs):
        kernels[:] = kernels or [opkiln.build(*args, **kwargs)]
        return kernels[0]

    for seed in range(100):
        result = run_case(CASES[name], Options(seed=seed), build_once)
        assert result.status == "passed", result.explanation
