"""Convolutions with few filters, and transposed ones, whose sums have gaps."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import opkiln
from opkiln.schedules.interface.choices import dump


def normal(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def assert_agrees(results, wanted):
    for result, value in zip(results, wanted, strict=True):
        largest = value[value.isfinite()].abs().max().item()
        torch.testing.assert_close(
            result.double(), value, rtol=0, atol=2e-5 * largest, equal_nan=True
        )


def padded(x, w):
    return functional.conv2d(x.relu(), w, padding=1).tanh()


def doubled(x, w):
    return functional.conv_transpose2d(x, w, stride=2, padding=1)


def each_doubled(x, w):
    return functional.conv_transpose2d(x, w, stride=2, padding=1, groups=w.shape[0])


@pytest.mark.parametrize(
    ("function", "shapes", "pattern", "sign"),
    [
        (padded, [(2, 17, 11, 13), (3, 17, 3, 3)], ("n", 17, "h", 13), "channels_first=True"),
        (doubled, [(1, 20, 9, 11), (20, 3, 4, 3)], None, "channels_first=True"),
        (each_doubled, [(2, 5, 9, 11), (5, 1, 4, 5)], ("n", 5, 9, "w"), "skipped=True"),
        (doubled, [(1, 2, 9, 37), (2, 1, 6, 6)], None, "i3_phase < 2 (2 at a time)"),
    ],
)
def test_values(function, shapes, pattern, sign):
    x, w = normal(*shapes)
    kernel = opkiln.build(function, [pattern or shapes[0], shapes[1]])
    assert sign in kernel.explain()
    assert_agrees([kernel(x, w)], [function(x.double(), w.double())])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: functional.conv1d(functional.pad(x, (3, 0)), w),
        lambda x, w: functional.conv1d(functional.pad(x, (3, 0), value=1.0), w),
        lambda x, w: functional.conv1d(functional.pad(x, (3, 0)) + 1, w),
        lambda x, w: functional.conv1d(functional.pad(x, (3, 0), "reflect").exp(), w),
        lambda x, w: functional.conv1d(x, functional.pad(w, (0, 2)) * 2),
    ],
)
def test_padding_may_be_on_one_side_and_under_other_work(function):
    x, w = normal((1, 16, 40), (3, 16, 4))
    assert_agrees([opkiln.op(function)(x, w)], [function(x.double(), w.double())])


def test_the_gradient_of_a_stem_sums_its_filters_first():
    def stem(x, w):
        return functional.conv2d(x, w, stride=2, padding=2)

    x, w, head = normal((1, 3, 21, 24), (24, 3, 5, 5), (1, 24, 11, 12))
    kernel = opkiln.build(opkiln.grad(stem), [x.shape, w.shape, head.shape])
    assert "channels_first=True" in kernel.explain()
    wanted = torch.nn.grad.conv2d_input(x.shape, w.double(), head.double(), 2, 2)
    assert_agrees([kernel(x, w, head)], [wanted])


@pytest.mark.parametrize(("channels", "stride"), [(12, 1), (12, 2), (1, 2)])
def test_padding_and_gaps_still_multiply_an_infinite_weight(channels, stride):
    def spread(x, w):
        return functional.conv_transpose1d(x, w, stride=stride)

    x, w = normal((1, channels, 20), (channels, 2, 4))
    w[0, 1, 2] = np.inf
    cells = torch.zeros(channels, 19 * stride + 7, dtype=torch.float64)
    cells[:, 3:-3:stride] = x[0]
    terms = cells.unfold(1, 4, 1)[:, None] * w.flip(-1)[:, :, None]
    wanted = terms.sum((0, 3))[None]
    assert wanted.isnan().any() and wanted.isinf().any()
    assert_agrees([opkiln.build(spread, [x.shape, w.shape])(x, w)], [wanted])


def test_a_config_with_no_word_of_these_is_for_a_plan_with_one_sum():
    for function, shapes in (
        (padded, [(1, 8, 5, 9), (2, 8, 3, 3)]),
        (each_doubled, [(1, 2, 5, 9), (2, 1, 4, 4)]),
    ):
        kernel = opkiln.build(function, shapes, config=dump({"0.tiles.0": {}}))
        assert "_taps" not in kernel.explain() and "_gaps" not in kernel.explain()


def test_a_last_row_that_a_tile_repeats_may_be_summed_outside_its_loop():
    """Its prefetches then have no row to follow."""
    x, w = normal((1, 64, 3, 45), (3, 64, 7, 7))
    blocks = {"tile_rows": 8, "tile_vectors": 1, "patches": 16, "depth": 128}
    config = dump({"0.algorithm.0": {"is_used": True}, "0.winograd.0": blocks})

    def wide(x, w):
        return functional.conv2d(x, w, padding=3)

    kernel = opkiln.build(wide, [x.shape, w.shape], constants={1: w.numpy()}, config=config)
    assert_agrees([kernel(x)], [wide(x.double(), w.double())])


def test_the_parts_of_a_sum_may_be_more_in_one_phase_than_in_another():
    def enlarged(x, w):
        return functional.conv_transpose2d(x, w, stride=2, padding=1, output_padding=(1, 0))

    x, w, head = normal((1, 17, 78, 72), (17, 64, 5, 5), (1, 64, 158, 145))
    shapes = [("n", *x.shape[1:]), w.shape, ("n", *head.shape[1:])]
    kernel = opkiln.build(opkiln.grad(enlarged, (1,)), shapes)
    weights = w.double().requires_grad_()
    wanted = torch.autograd.grad(enlarged(x.double(), weights), weights, head.double())
    assert_agrees(kernel(x, w, head), wanted)
