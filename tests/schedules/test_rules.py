"""Each CPU rule takes what it should by structure alone, and gives PyTorch's values."""

import dataclasses
import functools
import itertools
import math
import re
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional
from tvm import te

import opkiln
from opkiln import ops
from opkiln.dsl.dtypes import numpy_dtype
from opkiln.dsl.ir.numeric import Assume, assuming_at_least, typical
from opkiln.dsl.te.reader import read_graph
from opkiln.dsl.te.trace import trace
from opkiln.schedules.analysis import downsampling
from opkiln.schedules.cpu.rules import dispatch
from opkiln.schedules.cpu.rules.vectorise import nest
from opkiln.schedules.interface import choices
from opkiln.schedules.interface.choices import dump
from opkiln.schedules.interface.program import PACKED_READ_AHEAD
from opkiln.tools.bench import declarations
from opkiln.tools.compile.request import Request

DIRECT = opkiln.Policy(opkiln.Strategy.HEURISTIC, winograd=False)


def gaussian(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype("float32") for shape in shapes]


def assert_trains_like(fn, torch_fn, shapes, *expected_in_plan, **options):
    arrays = gaussian(*shapes)
    tensors = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays]
    output = torch_fn(*tensors)
    (head,) = gaussian(output.shape, seed=1)
    expected = [output.detach(), *torch.autograd.grad(output, tensors, torch.tensor(head).double())]
    kernel = opkiln.build(
        opkiln.value_and_grad(fn, tuple(range(len(shapes)))), [*shapes, head.shape], **options
    )
    for actual, wanted in zip(kernel(*arrays, head), expected, strict=True):
        assert_allclose(actual, wanted, rtol=0, atol=1e-5 * float(wanted.abs().max()))
    for words in expected_in_plan:
        assert re.search(words, kernel.explain())
    return kernel


def my_conv(filters, image):
    b, depth, rows, columns = image.shape
    v, u, d = (te.reduce_axis((0, n)) for n in (3, 3, depth))
    framed = te.compute(
        (b, depth, rows + 2, columns + 2),
        lambda n, c, y, x: te.if_then_else(
            te.all(y > 0, x > 0, y <= rows, x <= columns), image[n, c, y - 1, x - 1], 0.0
        ),
    )
    return te.compute(
        (b, filters.shape[0], rows, columns),
        lambda n, f, y, x: te.sum(filters[f, d, u, v] * framed[n, d, u + y, v + x], [v, u, d]),
    )


def my_pool(image):
    v, u = te.reduce_axis((0, 3)), te.reduce_axis((0, 3))
    return te.compute(
        (4, 16, 27, 27), lambda n, c, y, x: te.max(image[n, c, u + 2 * y, v + 2 * x], [v, u])
    )


def loops_of(kernel):
    """The plan's loop nests, without the names in them."""
    nests = [
        line
        for line in kernel.explain().splitlines()
        if re.match(r" +(write|for|in parallel)", line)
    ]
    return [re.sub(r"write \w+|\b[a-z_]\w*(?= <| [-+*])", "_", line) for line in nests]


@pytest.mark.parametrize("channels", [2, 48], ids=["direct", "winograd"])
def test_a_users_convolution_gets_the_plan_of_the_built_in_one(channels):
    image, filters = (2, channels, 28, 28), (32, channels, 3, 3)
    mine = opkiln.build(my_conv, [filters, image])
    built_in = opkiln.build(ops.conv2d, [image, filters], attrs={"padding": 1})
    assert mine.config.to_json() == built_in.config.to_json()
    assert loops_of(mine) == loops_of(built_in)
    assert ("Winograd F(" in mine.explain()) == (channels == 48)


def test_a_users_pool_gets_the_plan_of_the_built_in_one():
    mine = opkiln.build(my_pool, [(4, 16, 55, 55)])
    built_in = opkiln.build(ops.max_pool2d, [(4, 16, 55, 55)], attrs={"kernel": 3, "stride": 2})
    assert mine.config.to_json() == built_in.config.to_json()
    assert loops_of(mine) == loops_of(built_in)


@pytest.mark.parametrize("threads", [2, 3, 8])
def test_winograd_shares_a_run_time_image_among_threads(threads):
    (w,) = gaussian((20, 32, 3, 3))
    kernel = opkiln.build(
        ops.conv2d,
        [("n", 32, "h", "w"), w.shape],
        attrs={"padding": 1},
        constants={1: w},
        target={"kind": "llvm", "num-cores": threads},
    )
    assert "Winograd F(" in kernel.explain()
    for batch, height, width in itertools.product((0, 1, 2), (1, 5, 17, 28, 55), (3, 21, 56)):
        (x,) = gaussian((batch, 32, height, width))
        expected = functional.conv2d(*(torch.tensor(a).double() for a in (x, w)), padding=1)
        assert_allclose(kernel(x), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_transposed_read_at_a_run_time_edge(any_machine, dtype):
    kernel = opkiln.build(lambda x: x @ x.T, [("n", 7)], dtype)
    for rows in (0, 1, 3, 13, 16, 17, 37):
        x = np.arange(rows * 7).reshape(rows, 7).astype(dtype)
        assert_array_equal(kernel(x), x @ x.T)


@pytest.mark.parametrize("depth", [1024, 1027])
def test_weights_that_end_inside_a_panel_are_packed_by_transposing(any_machine, depth):
    """Taken one at a time, elements whose rows are 4 KiB apart evict each other's lines."""
    x, w = gaussian((150, depth), (250, depth))
    config = dump({"0.layout.0": {"swapped": False}, "0.contraction.0": {"columns": 128}})
    kernel = opkiln.build(lambda x, w: x @ w.T, [x.shape, w.shape], config=config)
    assert re.search(r"write panels for .*k < .*\(\d+ at a time\), column", kernel.explain())
    assert_allclose(kernel(x, w), x.astype("float64") @ w.T, atol=1e-3)


def test_rows_whose_lanes_are_folded_together_keep_their_own_totals(any_machine):
    def totals(x, y, z):
        return x.sum(1), y.sum(1), z.sum(1), x.amax(1), y.argmax(1)

    kernel = opkiln.build(totals, [("n", "k")] * 3)
    for shape in ((1, 1), (7, 49), (9, 200)):
        x, y, z = np.random.default_rng(0).integers(-9, 9, (3, *shape)).astype("float32")
        expected = x.sum(1), y.sum(1), z.sum(1), x.max(1), y.argmax(1)
        for actual, wanted in zip(kernel(x, y, z), expected, strict=True):
            assert_array_equal(actual, wanted)


def test_winograd_with_ragged_edges(any_machine):
    fn, peer = (lambda x, w, f=f: f(x, w, padding=1) for f in (ops.conv2d, functional.conv2d))
    assert_trains_like(fn, peer, [(3, 45, 23, 19), (50, 45, 3, 3)], r"Winograd F\(")


@pytest.mark.parametrize(
    ("image", "filters", "options"),
    [
        ((1, 130, 9, 14), (70, 130, 3, 3), {"padding": 1}),
        (("n", 600, 6, 5), (33, 600, 3, 3), {}),
        ((2, 2, 21, 19), (20, 2, 5, 5), {"padding": 2}),
        ((1, 24, "h", "w"), (18, 8, 5, 5), {"stride": 2, "groups": 3}),
        ((3, 65, 40), (150, 65, 4), {}),
    ],
)
def test_winograd_with_constant_filters_that_may_not_grow(monkeypatch, image, filters, options):
    monkeypatch.setattr(dispatch, "_FREE_BYTES", 0)
    x, w = gaussian([23 if isinstance(size, str) else size for size in image], filters)
    fn, peer = convolutions(len(image) - 2, **options)
    request = Request.of(fn, [image, filters], "float32", None, {1: w}, "llvm", None)
    limits = dataclasses.replace(request.limits, weight_growth=0.1)
    config = dump({"0.algorithm.0": {"is_used": True}})
    kernel = dataclasses.replace(request, limits=limits).kernel(config)
    assert re.search(r"at build time:\n.*\n *write weights", kernel.explain())
    expected = peer(torch.tensor(x).double(), torch.tensor(w).double())
    assert_allclose(kernel(x), expected, rtol=0, atol=1e-5 * float(expected.abs().max()))


def convolutions(rank=2, **options):
    pair = (getattr(module, f"conv{rank}d") for module in (ops, functional))
    return [lambda x, w, f=f: f(x, w, **options) for f in pair]


@pytest.mark.parametrize(
    ("shapes", "options", "forms"),
    [
        ([(2, 64, 23, 26), (64, 64, 5, 5)], {"padding": 2}, ["2x2, 5x5", "5x5, 2x2"]),
        ([(1, 64, 31, 33), (64, 64, 3, 3)], {"padding": 2, "dilation": 2}, ["4x4, 3x3"]),
        ([(2, 48, 31, 32), (96, 48, 5, 5)], {"padding": 2, "stride": 2}, ["4x4, 3x3"]),
        ([(2, 96, 9, 17), (96, 96, 1, 7)], {"padding": (0, 3)}, ["3, 4"]),
        ([(2, 64, 301), (64, 64, 9)], {"padding": 4}, ["4, 3"]),
        ([(9, 64, 35, 33), (64, 64, 3, 3)], {"padding": 1}, ["3x3, 4x4", r"\n +for i0_tile"]),
    ],
    ids=["5x5", "dilated", "strided", "1x7", "1-D", "a filter's gradient in blocks"],
)
def test_winograd_takes_other_windows(shapes, options, forms):
    assert_trains_like(*convolutions(len(shapes[0]) - 2, **options), shapes, *forms)


@pytest.mark.parametrize("padding", [0, 1])
def test_a_strided_convolution_and_both_its_gradients_are_contractions(any_machine, padding):
    pair, shapes = convolutions(stride=2, padding=padding), [(2, 31, 29, 30), (37, 31, 3, 3)]
    kernel = assert_trains_like(*pair, shapes, "in parallel for .*phase", policy=DIRECT)
    assert len(re.findall(r"rule contraction for \S+ chosen", kernel.explain())) == 3


def test_the_phases_of_a_stride_fill_the_vectors_of_few_channels():
    pair, shapes = convolutions(stride=4, padding=2), [(2, 3, 61, 59), (32, 3, 11, 11)]
    kernel = assert_trains_like(*pair, shapes, "contraction for d_", policy=DIRECT)
    assert not re.search("in parallel for .*phase", kernel.explain())


@pytest.mark.parametrize(
    ("fn", "peer", "filters"),
    [
        (*convolutions(padding=1), (24, 24, 3, 3)),
        (*convolutions(), (40, 24, 1, 1)),
        (*convolutions(stride=2, padding=2), (8, 24, 5, 5)),
        (*convolutions(groups=24, padding=1), (24, 1, 3, 3)),
    ],
    ids=["3x3", "1x1", "strided", "depthwise"],
)
def test_tiles_follow_the_run_time_size_of_an_image(fn, peer, filters):
    shapes = [(5, 24, "h", "w"), filters, (5, filters[0], "rows", "columns")]
    kernel = opkiln.build(opkiln.value_and_grad(fn, (0, 1)), shapes)
    for plane in [(1, 1), (3, 2), (7, 7), (13, 30), (70, 9), (2, 333)]:
        arrays = gaussian((5, 24, *plane), filters)
        tensors = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays]
        output = peer(*tensors)
        (head,) = gaussian(output.shape)
        gradients = torch.autograd.grad(output, tensors, torch.tensor(head).double())
        for actual, expected in zip(
            kernel(*arrays, head), [output.detach(), *gradients], strict=True
        ):
            assert_allclose(actual, expected, rtol=0, atol=1e-5 * float(expected.abs().max()))


def test_a_tail_of_any_length_writes_no_further(any_machine):
    kernel = opkiln.build(lambda x: te.compute(x.shape, lambda i: x[i] + 1), [("n",)])
    for length in range(40):
        room = np.zeros(length + 16, "float32")
        kernel(np.arange(length, dtype="float32"), out=room[:length])
        assert_array_equal(room, [*range(1, length + 1), *[0] * 16])


@pytest.mark.parametrize("length", [5, 64, 1001, "n"])
def test_the_first_extreme_wins_in_every_lane(length):
    count = 333 if length == "n" else length
    x = np.random.default_rng(0).integers(0, 3, (50, count)).astype("float32")
    x[0], x[1, 2:], x[2, [3, -1]], x[3, :-1] = -np.inf, np.nan, np.nan, -np.inf
    for fn, peer in ((ops.argmax, np.argmax), (ops.argmin, np.argmin)):
        assert_array_equal(opkiln.build(fn, [(50, length)], attrs={"axis": 1})(x), peer(x, 1))
        assert_array_equal(opkiln.build(fn, [(length, 50)], attrs={"axis": 0})(x.T), peer(x, 1))


def test_a_sum_over_a_tile_runs_along_its_rows():
    plan = opkiln.build(ops.softmax, [(4096, 1024)]).explain()
    assert re.search(r"write total for i0 < \d+, reducing lane", plan)


def test_a_window_with_strided_lanes(any_machine):
    fn, peer = (lambda x, f=f: f(x, 3, 2, 1) for f in (ops.max_pool2d, functional.max_pool2d))
    assert_trains_like(fn, peer, [(2, 5, 21, 75)], "never stored")


@pytest.mark.parametrize("stride", [3, 5, 6])
def test_vectors_are_unrolled_until_they_meet_a_strides_phase_again(any_machine, stride):
    assert_trains_like(
        lambda x: ops.avg_pool1d(x, stride),
        lambda x: functional.avg_pool1d(x, stride),
        [(2, 9, 997)],
        r"< 997 \([35] at a time, in vectors",
    )


def test_a_transposed_convolution_skips_its_gaps():
    def peer(x, w):
        return functional.conv_transpose2d(x, w, stride=2, padding=1)

    shapes = [(2, 24, 9, 9), (24, 16, 4, 4)]
    assert_trains_like(
        declarations.transposed_conv, peer, shapes, r"reducing r0 < 24, r1 < 2, r2 < 2"
    )


def test_a_term_that_is_left_out_never_meets_an_infinite_weight():
    x, w, dy = gaussian((1, 32, 12, 12), (32, 32, 5, 5), (1, 32, 8, 8))
    w[3, 7, 0, 0] = np.inf
    kernel = opkiln.build(opkiln.grad(ops.conv2d), [x.shape, w.shape, dy.shape], policy=DIRECT)
    assert "if an operand is not finite" in kernel.explain()
    reached = np.zeros(x.shape, bool)
    reached[0, 7, :8, :8] = True
    assert_array_equal(~np.isfinite(kernel(x, w, dy)), reached)


def test_every_long_sum_of_a_gradient_is_divided_among_threads():
    def normalize(x):
        mean = ops.mean(x, 0)
        centred = te.compute(x.shape, lambda i, j: x[i, j] - mean[j])
        variance = ops.mean(te.compute(x.shape, lambda i, j: centred[i, j] * centred[i, j]), 0)
        return te.compute(x.shape, lambda i, j: centred[i, j] / te.sqrt(variance[j]))

    plan = assert_trains_like(
        normalize, lambda x: (x - x.mean(0)) / x.std(0, unbiased=False), [(9000, 24)]
    ).explain()
    assert not re.search(r"^  write .* reducing i0", plan, re.MULTILINE)


@pytest.mark.parametrize("size", [(16, 16), (19, 37), (40, 200)])
def test_indices_that_wrap_around(any_machine, size):
    h, w = size

    def periodic(x):
        wrapped = te.compute((h + 4, w + 6), lambda i, j: x[(i - 2) % h, (j - 3) % w])
        return te.compute(size, lambda i, j: wrapped[i, j + 6] * x[(i + 5) % h, (w - j) % w])

    assert_trains_like(
        periodic, lambda x: x.roll((2, -3), (0, 1)) * x.flip(1).roll((-5, 1), (0, 1)), [size]
    )


@pytest.mark.parametrize("from_data", [False, True])
def test_a_masked_channel_of_a_convolution_may_hold_nan(from_data):
    def masked(x, w, keep):
        c, k = te.reduce_axis((0, 64)), te.reduce_axis((0, 9))
        where = keep[c] > 0 if from_data else c < 60
        return te.compute(
            (4, 64, 600), lambda n, o, t: te.sum(x[n, c, t + k] * w[o, c, k], [c, k], where=where)
        )

    x, w = gaussian((4, 64, 608), (64, 64, 9))
    x[:, 60:] = w[:, 60:] = np.nan
    keep = (np.arange(64) < 60).astype("float32")
    expected = functional.conv1d(*(torch.tensor(a[:, :60]).double() for a in (x, w)))
    actual = opkiln.build(masked, [x.shape, w.shape, keep.shape])(x, w, keep)
    assert_allclose(actual, expected, rtol=0, atol=1e-5 * float(expected.abs().max()))


@pytest.mark.parametrize("batch", [1024, "n"])
def test_winograd_keeps_its_bound_over_a_long_sum(batch):
    shapes = [(batch, 16, 58, 58), (16, 16, 3, 3), (batch, 16, 56, 56)]
    config = choices.dump({"0.algorithm.0": {"is_used": True}, "0.winograd.0": {"depth": 128}})
    kernel = opkiln.build(opkiln.grad(ops.conv2d, 1), shapes, config=config)
    x, w, head = (
        np.full([1024 if n == batch else n for n in shape], value, "float32")
        for shape, value in zip(shapes, (0.1, 1, 0.7), strict=True)
    )
    assert_allclose(kernel(x, w, head), 0.07 * 1024 * 56 * 56, rtol=1e-5)


def test_winograd_sees_through_a_reflected_border():
    def convolve(x, w):
        def mirror(i):
            return te.min(te.abs(i - 1), 59 - i)

        padded = te.compute((1, 32, 32, 32), lambda n, c, i, j: x[n, c, mirror(i), mirror(j)])
        return ops.conv2d(padded, w)

    assert_trains_like(
        convolve,
        lambda x, w: functional.conv2d(functional.pad(x, (1, 1, 1, 1), "reflect"), w),
        [(1, 32, 30, 30), (32, 32, 3, 3)],
        "Winograd F",
    )


@pytest.mark.parametrize("shape", [(64, 96), (48, 35), (35, 48)])
def test_a_transposition(any_machine, shape):
    assert_trains_like(
        lambda x: te.compute(shape[::-1], lambda i, j: x[j, i]),
        lambda x: x.T,
        [shape],
    )


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("depth", [300, 1100])
def test_a_run_time_batch_of_one_gets_a_narrow_tile(any_machine, depth, swapped):
    (w,) = gaussian((depth, 1001))
    config = dump({"0.layout.0": {"swapped": swapped}, "0.contraction.0": {"tile_vectors": 2}})
    kernel = opkiln.build(ops.matmul, [("n", depth), w.shape], constants={1: w}, config=config)
    assert "if the batch is small" in kernel.explain()
    for batch in (0, 1, 2, 4, 5, 8, 9, 16, 17, 1153):
        (x,) = gaussian((batch, depth), seed=1)
        assert_allclose(kernel(x), x.astype("float64") @ w, rtol=0, atol=5e-4)


@pytest.mark.parametrize("tile_rows", [1, 5, 8])
@pytest.mark.parametrize(
    ("shape", "is_open"),
    [((70, 131), False), ((900, 200), False), ((3, 40, 7, 19), False), ((600, 139), True)],
)
def test_rows_that_lie_side_by_side_are_packed_so(any_machine, shape, is_open, tile_rows):
    def product(a, b):
        return a.reshape(b.shape[0], -1).relu().T @ b if a.ndim == 4 else a.T @ b

    depth = math.prod(shape[: len(shape) // 2])
    a, b = gaussian(shape, (depth, 64))
    blocks = {"tile_rows": tile_rows, "tile_vectors": 1, "rows": 48}
    config = dump({"0.contraction.0": blocks, "0.slivers.0": {"is_used": True}})
    shapes = [("k", shape[1]), ("k", 64)] if is_open else [a.shape, b.shape]
    kernel = opkiln.build(product, shapes, config=config)
    assert "write slivers" in kernel.explain()
    expected = product(torch.tensor(a).double(), torch.tensor(b).double())
    assert_allclose(kernel(a, b), expected, rtol=0, atol=3e-4)


def test_a_deep_product_is_summed_in_parts():
    assert_trains_like(ops.matmul, torch.matmul, [(24, 9001), (9001, 40)], "depth_parts=8")


def test_any_reducer_over_two_sides_gets_register_tiles():
    def max_plus(a, b):
        k = te.reduce_axis((0, a.shape[1]))
        return te.compute((a.shape[0], b.shape[0]), lambda i, j: te.max(a[i, k] + b[j, k], k))

    a, b = gaussian((50, 70), (90, 70))
    kernel = opkiln.build(max_plus, [a.shape, b.shape])
    assert re.search(r"rule contraction for \S+ chosen", kernel.explain())
    assert_array_equal(kernel(a, b), (a[:, None] + b).max(-1))


def test_a_large_window_is_folded_an_axis_at_a_time():
    fn, peer = (lambda x, f=f: f(x, 7, 1, 3) for f in (ops.avg_pool2d, functional.avg_pool2d))
    assert_trains_like(fn, peer, [(2, 6, 30, 41)], "_rows")


def test_layer_norm_and_its_gradient_share_one_pass():
    def peer(x, gamma, beta):
        return functional.layer_norm(x, gamma.shape, gamma, beta)

    kernel = assert_trains_like(ops.layer_norm, peer, [(300, 200), (200,), (200,)])
    assert "group 1" not in kernel.explain()


@pytest.mark.parametrize("shape", [(1027, 200), (700, 3000), (3, 301, 130), ("n", 96)])
def test_sums_down_columns_add_a_run_of_tiles_to_each_partial_result(shape):
    def columns(x):
        rows = tuple(range(x.ndim - 1))
        return x.sum(rows), x.amax(rows), x.argmin(-2)

    kernel = opkiln.build(lambda x: columns(x)[:2], [shape])
    assert re.search(r"in parallel for [^\n]*_tile_tile", kernel.explain())
    with_positions = opkiln.build(columns, [shape])
    for length in (1, 7, 5001) if "n" in shape else [shape[0]]:
        (x,) = gaussian((length, *shape[1:]))
        expected = columns(torch.tensor(x).double())
        for results in (kernel(x), with_positions(x)):
            for actual, wanted in zip(results, expected, strict=False):
                assert_allclose(actual, wanted, rtol=0, atol=2e-4)


def test_rows_of_a_run_time_length_are_right_on_both_sides_of_short(any_machine):
    kernel = opkiln.build(lambda x: x.sum((1, 2)), [(1003, "h", "w")])
    peaks = opkiln.build(lambda x: x.amax(1), [(1003, "n")])
    for sizes in ((0, 3), (1, 1), (4, 4), (1, 17), (4, 8), (3, 11), (7, 7), (8, 8), (5, 13)):
        (x,) = gaussian((1003, *sizes))
        assert_allclose(kernel(x), x.astype("float64").sum((1, 2)), rtol=0, atol=1e-5)
        if x.size:
            assert_array_equal(peaks(x.reshape(1003, -1) - 9), (x - 9).max((1, 2)))


def test_a_config_decides_between_saving_a_stage_and_computing_it_again():
    def gated(x):
        return (x.sigmoid() * x).sum(1)

    plans = []
    for cost in (1, 25):
        config = dump({"0.storing.0": {"cost": cost}})
        plans.append(assert_trains_like(gated, gated, [(300, 200)], config=config).explain())
    recomputed = [re.search("computed where they are read: .*", plan)[0] for plan in plans]
    assert [" sigmoid" in line for line in recomputed] == [False, True]


@pytest.mark.parametrize(("rows", "cycles"), [(2, math.inf), (64, 0)])
def test_a_config_keeps_its_rule_when_the_estimates_change(monkeypatch, rows, cycles):
    x, w = gaussian((rows, 768), (300, 768))
    before = opkiln.build(lambda x, w: x @ w.T, [x.shape, w.shape])
    assert ("0.layout.0" in before.config.to_json()) == (cycles == 0)
    monkeypatch.setattr(nest, "cycles", lambda *_: cycles)
    after = opkiln.build(lambda x, w: x @ w.T, [x.shape, w.shape], config=before.config)
    assert after.config == before.config
    assert_array_equal(after(x, w), before(x, w))


def test_a_config_with_no_word_of_runs_is_for_a_plan_with_none():
    def squares(x):
        return (x * x).mean(0)

    older = dump({key: {} for key in ("0.tiles.0", "0.nest.0", "0.tiles.1")})
    kernel, (x,) = opkiln.build(squares, [(2000, 256)], config=older), gaussian((2000, 256))
    assert "_tile_tile" not in kernel.explain()
    assert_allclose(kernel(x), squares(x.astype("float64")), rtol=1e-5)


def test_channels_stay_innermost_between_convolutions():
    def chain(conv, pool):
        return lambda x, u, w: conv(pool(conv(x, u), 2), w)

    shapes = [(2, 8, 15, 15), (24, 8, 2, 2), (20, 24, 2, 2)]
    assert "(2, 7, 7, 24)" in opkiln.build(chain(ops.conv2d, ops.avg_pool2d), shapes).explain()
    assert_trains_like(
        chain(ops.conv2d, ops.max_pool2d), chain(functional.conv2d, functional.max_pool2d), shapes
    )


@pytest.mark.parametrize(("rule", "fused"), [("chain", True), ("streaming", False)])
def test_logits_before_a_loss_are_never_stored(rule, fused):
    def log_partition(h, w):
        d = te.reduce_axis((0, h.shape[1]))
        logits = te.compute((h.shape[0], w.shape[0]), lambda i, v: te.sum(h[i, d] * w[v, d], d))
        peak = ops.max(logits, 1)
        total = ops.sum(te.compute(logits.shape, lambda i, v: te.exp(logits[i, v] - peak[i])), 1)
        return te.compute(total.shape, lambda i: te.log(total[i]) + peak[i])

    shapes = [(2100, 16), (4201, 16)]
    kernel = assert_trains_like(
        log_partition,
        lambda h, w: (h @ w.T).logsumexp(1),
        shapes,
        f"rule {rule} for .*: chosen",
        config=dump({"0.chains.0": {"fused": fused}}),
    )
    assert kernel.workspace_bytes < 2100 * 4201 * 4 / 8


def test_all_pairwise_distances_are_never_stored():
    shapes = [(30000, 3), (30000, 3), (30000,), (30000,)]
    kernel = opkiln.build(opkiln.value_and_grad(declarations.chamfer, (0, 1)), shapes)
    assert kernel.workspace_bytes < 30000 * 30000 * 4 / 1000
    assert re.search(r"rule scatter for \S+ chosen", kernel.explain())


@pytest.mark.parametrize(("batch", "channels"), [(2, 37), ("n", 16), (5, 9)])
def test_channels_that_go_to_one_place_are_scattered_together(any_machine, batch, channels):
    shapes = [(batch, channels, 9, 11), (batch, 7, 13, 2), (batch, channels, 7, 13)]
    image, grid, head = gaussian(*([3 if n == "n" else n for n in shape] for shape in shapes))
    leaf = torch.tensor(image, dtype=torch.float64, requires_grad=True)
    sampled = functional.grid_sample(leaf, torch.tensor(grid).double(), align_corners=True)
    sampled.backward(torch.tensor(head).double())
    kernel = opkiln.build(opkiln.grad(declarations.grid_sample), shapes)
    assert_allclose(kernel(image, grid, head), leaf.grad, atol=1e-5)
    assert re.search(r"write totals for i < 7, j < 13, .*in vectors", kernel.explain())


@pytest.mark.parametrize("size", [(23, 37), (3, 5), (8, 64)])
def test_a_large_window_loops_along_its_rows(any_machine, size):
    assert_trains_like(
        lambda x, w: ops.conv2d(x, w, padding=(3, 4), groups=6),
        lambda x, w: functional.conv2d(x, w, padding=(3, 4), groups=6),
        [(2, 6, *size), (6, 1, 7, 9)],
        *([r"write conv for .*reducing \w+ < 9\n"] if size[1] > 16 else []),
    )


def test_a_gathers_gradient_is_a_scatter():
    indices = np.array([[5, 0, 5], [999, 5, 2]])
    table, head = gaussian((1000, 19), (2, 3, 19))
    kernel = opkiln.build(
        opkiln.grad(declarations.embedding, 1),
        [indices.shape, table.shape, head.shape],
        ["int64", "float32", "float32"],
    )
    expected = np.zeros_like(table)
    np.add.at(expected, indices, head)
    assert re.search(r"rule scatter for \S+ chosen", kernel.explain())
    assert_array_equal(kernel(indices, table, head), expected)


@pytest.mark.parametrize("is_clamped", [False, True])
def test_a_clamp_spares_the_range_check(is_clamped):
    def lookup(table, at):
        return te.compute(
            at.shape, lambda i: table[te.min(te.max(at[i], 0), 9) if is_clamped else at[i]]
        )

    plan = opkiln.build(lookup, [(10,), (4,)], ["float32", "int32"]).explain()
    assert ("check of table" in plan) != is_clamped


def test_an_enormous_tensor_that_must_be_stored_is_named():
    def histogram_peak(values, bins):
        counts = ops.scatter(values, bins, (2**29,))
        return ops.max(counts)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        opkiln.build(histogram_peak, [(8,), (8,)], ["float32", "int32"])
    assert re.search(r"stage scatter, of shape \(536870912,\).* 2.0 GiB", str(caught[0].message))


@pytest.mark.parametrize(
    ("target", "multiply_add", "least"),
    [
        ({"mtriple": "x86_64-linux-gnu", "mcpu": "haswell"}, r"vfmadd\w+ps.*ymm", 12),
        ({"mtriple": "x86_64-linux-gnu", "mcpu": "skylake-avx512"}, r"vfmadd\w+ps.*zmm", 24),
        ({"mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-n1"}, r"fmla\s+v\d+\.4s", 16),
    ],
    ids=["AVX2", "AVX-512", "NEON"],
)
@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (ops.matmul, [(192, 256), (256, 192)]),
        (convolutions(padding=2)[0], [(4, 32, 28, 28), (64, 32, 5, 5)]),
        (convolutions(padding=1, stride=2)[0], [(4, 64, 56, 56), (128, 64, 3, 3)]),
        (
            lambda x, w: ops.conv2d(x, w, stride=2, padding=1, layout="NHWC"),
            [(8, 56, 56, 128), (128, 3, 3, 128)],
        ),
    ],
    ids=["matmul", "5x5", "strided", "prefetched"],
)
def test_the_register_tile_fills_the_machine_and_never_spills(
    fn, shapes, target, multiply_add, least
):
    kernel = opkiln.build(fn, shapes, target={"kind": "llvm", **target}, policy=DIRECT)
    bodies = re.findall(
        r"^(\.LBB\w+):((?:(?!^\.LBB).)*?\1$)", kernel.source("asm"), re.DOTALL | re.MULTILINE
    )
    _, hottest = max(bodies, key=lambda loop: len(re.findall(multiply_add, loop[1])))
    assert len(re.findall(multiply_add, hottest)) >= (least if fn is ops.matmul else 12)
    assert not re.search(r"[yz]mm.*%rsp|%rsp.*[yz]mm|q\d+, \[sp", hottest)


def test_the_gradient_of_a_scattered_maximum_is_linear_too():
    def scattered(values, at):
        return ops.scatter(values, at, (50, 3), "max")

    values, head = gaussian((4, 3), (50, 3))
    at = np.array([9, 2, 9, 9])
    step = opkiln.value_and_grad(scattered)
    kernel = opkiln.build(step, [(4, 3), (4,), (50, 3)], ["float32", "int64", "float32"])
    assert re.search(r"rule scatter for scatter_aux.*: chosen", kernel.explain())
    peaks, gradient = kernel(values, at, head)
    assert_array_equal(peaks[[9, 2]], [values[[0, 2, 3]].max(0), values[1]])
    assert_array_equal(gradient, np.where(values == peaks[at], head[at], 0))


def test_a_scatter_may_be_written_with_a_select():
    def histogram(at):
        (k,) = (te.reduce_axis((0, n)) for n in at.shape)
        return te.compute((100,), lambda i: te.sum(te.if_then_else(at[k] == i, 1.0, 0.0), k))

    at = np.array([3, 99, 3, 0], "int32")
    kernel = opkiln.build(histogram, [at.shape], "int32")
    assert re.search(r"rule scatter for \S+ chosen", kernel.explain())
    assert_array_equal(kernel(at), np.bincount(at))


def test_an_absurd_range_from_data_is_refused_before_it_is_walked():
    def bag(table, words, ends):
        k = te.reduce_axis((ends[0], ends[1]))
        return te.compute((), lambda: te.sum(table[words[k]], k))

    kernel = opkiln.build(bag, [(5,), (3,), (2,)], ["float32", "int64", "int64"])
    with pytest.raises(IndexError, match=f"index {2**45 - 1} .* of words"):
        kernel(np.ones(5, "float32"), np.zeros(3, "int64"), np.array([0, 2**45]))


def test_a_long_scattered_sum_does_not_drift():
    values, at = np.full(2_000_000, 0.1, "float32"), np.zeros(2_000_000, "int32")
    assert_allclose(ops.scatter(values, at, (8,)), [200_000, *[0] * 7], rtol=1e-6)


@pytest.mark.parametrize("policy", [None, DIRECT], ids=["winograd", "direct"])
def test_a_sum_over_long_run_time_rows_is_blocked(policy):
    shapes = [("n", 32, "h", "w"), (32, 32, 3, 3), ("n", 32, "oh", "ow")]
    gradient = opkiln.grad(lambda x, w: ops.conv2d(x, w, padding=1), 1)
    kernel = opkiln.build(gradient, shapes, policy=policy)
    assert ("Winograd F(" in kernel.explain()) == (policy is None)
    for n, h, w in [(1, 1, 40000), (1, 40000, 1), (20000, 1, 1), (1, 300, 500)]:
        x, head = (np.full((n, 32, h, w), value, "float32") for value in (0.1, 0.7))
        counts = n * np.outer([h - 1, h, h - 1], [w - 1, w, w - 1])
        error = kernel(x, *gaussian(shapes[1]), head) - 0.07 * counts
        assert abs(error).max() <= 1e-5 * 0.07 * n * h * w


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        ("float32", "bfloat16"),
        ("int32", "int16"),
        ("int32", "int8"),
        ("int16", "uint8"),
        ("int64", "int32"),
        ("int64", "int8"),
    ],
)
def test_a_narrowed_last_element_leaves_its_neighbour_alone(source, dtype):
    x = np.arange(1, 66).astype(source)
    kernel = opkiln.build(
        lambda x: te.compute(x.shape, lambda i: te.abs(x[i]).astype(dtype)), [x.shape], source
    )
    room = np.full(80, 99).astype(numpy_dtype(dtype))
    kernel(x, out=room[:65])
    assert room.tolist() == [*range(1, 66), *[99] * 15]


def test_panels_are_prefetched_no_further_than_their_spare_room():
    """An address with no page costs a page walk, at every step of the register tile."""
    kernel = opkiln.build(
        ops.conv2d,
        [(8, 56, 56, 128), (128, 3, 3, 128)],
        attrs={"stride": 2, "padding": 1, "layout": "NHWC"},
        target={"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "skylake-avx512"},
    )
    hottest = hottest_loop(kernel)
    asked, base = re.search(r"prefetcht0\s+(-?\d*)(\(.*\))", hottest).groups()
    read = re.search(rf"vmovups\s+(-?\d*){re.escape(base)}", hottest)[1]
    assert 0 < int(asked or 0) - int(read or 0) <= PACKED_READ_AHEAD + 256


def test_an_axis_of_one_element_inside_a_streamed_contraction():
    def scores(a, b):
        product = ops.matmul(a, b)
        return ops.sum(te.compute(product.shape, lambda *i: te.tanh(product(*i))), 2)

    report = opkiln.check(scores, [("n", 4, 8), (8, "m")], wrt=0)
    assert report.ok, report


def hottest_loop(kernel):
    bodies = re.split(r"^\.LBB", kernel.source("asm"), flags=re.MULTILINE)
    loops = (re.split(r"^\tj", body, flags=re.MULTILINE)[0] for body in bodies)
    return max(loops, key=lambda loop: len(re.findall("vfmadd|vpmadd", loop)))


@pytest.mark.parametrize("dtypes", [("float32", "float32"), ("uint8", "int8")])
def test_a_small_tile_takes_several_steps_with_one_prefetch_and_no_spill(dtypes):
    def product(x, w):
        return x @ w if dtypes[0] == "float32" else x.astype("int32") @ w.astype("int32")

    shapes, target = [(120, 512), (512, 2048)], {"kind": "llvm", "mcpu": "haswell"}
    weights = {1: np.ones(shapes[1], dtypes[1])}
    loop = hottest_loop(opkiln.build(product, shapes, dtypes, constants=weights, target=target))
    assert len(re.findall("vfmadd|vpmadd", loop)) >= 32
    assert loop.count("prefetch") == 1 and "(%rsp)" not in loop


@pytest.mark.parametrize(("stride", "new_taps"), [(2, 4), (3, 9)])
def test_a_window_prefetches_only_the_taps_that_no_earlier_window_has_read(stride, new_taps):
    kernel = opkiln.build(
        ops.max_pool2d,
        [(256, 15, 15, 128)],
        attrs={"kernel": 3, "stride": stride, "layout": "NHWC"},
        target={"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "skylake-avx512"},
        config=dump({"0.nest.0": {"rows": 1}}),
    )
    assert kernel.source("asm").count("prefetch") == new_taps


@pytest.mark.parametrize("depth", [15, 16, 17, 18, 19, 771])
def test_steps_that_are_left_over_from_an_unrolled_tile(depth):
    rng = np.random.default_rng(depth)
    x, w = (rng.integers(-9, 9, shape).astype("float32") for shape in [(50, depth), (depth, 400)])
    for shapes in ([x.shape, w.shape], [("m", "k"), ("k", 400)]):
        assert_array_equal(opkiln.build(ops.matmul, shapes)(x, w), x @ w)


def test_a_shallow_product_writes_a_large_output_row_by_row():
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-9, 9, shape).astype("float32") for shape in [(3001, 9), (9, 3003)])
    kernel = opkiln.build(ops.matmul, [x.shape, w.shape])
    assert re.search(r"write matmul for row .*, panel", kernel.explain())
    assert_array_equal(kernel(x, w), x @ w)


def test_short_rows_of_every_run_time_length():
    kernel = opkiln.build(lambda x: x.sum(1), [(3001, "n")])
    for length in range(70):
        x = np.random.default_rng(length).integers(-9, 9, (3001, length)).astype("float32")
        assert_array_equal(kernel(x), x.sum(1))


def test_a_dimension_that_is_shrunk_many_times_over_is_planned_for_as_large():
    def late_layer(x, w):
        return functional.conv2d(x[..., ::32, ::32], w, padding=1)

    x, w = gaussian((1, 64, 100, 70), (64, 64, 3, 3))
    wanted = late_layer(torch.tensor(x).double(), torch.tensor(w).double())
    build = functools.partial(opkiln.build, late_layer, [(1, 64, "h", "w"), w.shape])
    usual, stored = build(), build(config=dump({"0.layout.0": {}}))
    assert "is_large=True" in usual.explain() and "is_large=False" in stored.explain()
    for kernel in (usual, stored):
        assert_allclose(kernel(x, w), wanted, rtol=0, atol=1e-5 * float(wanted.abs().max()))


def test_estimates_take_a_shrunk_dimension_to_leave_some_cells():
    def stages(x, y):
        return x[::32], x[::16], y[::4], y[:1], y.sum()

    graph = read_graph(trace(stages, [("h",), ("n",)], ["float32"] * 2, {}))
    h, n = (tensor.shape[0] for tensor in graph.inputs)
    with assuming_at_least(downsampling.least_sizes(graph)):
        assert (typical(h), typical(h, Assume.LONG), typical(n)) == (224, 4096, 64)
    assert typical(h) == 64


def test_a_math_epilogue_takes_no_workspace_under_a_limit_or_a_config_without_it():
    x, w = gaussian((512, 64), (64, 512))
    wanted = (torch.tensor(x).double() @ torch.tensor(w).double()).sigmoid()
    build = functools.partial(opkiln.build, lambda x, w: (x @ w).sigmoid(), [x.shape, w.shape])
    limit = opkiln.Policy(workspace_limit=1 << 18)
    kernels = build(), build(policy=limit), build(config=dump({"0.layout.0": {}}))
    for kernel, in_registers in zip(kernels, (False, True, True), strict=True):
        assert f"epilogue.0: in_registers={in_registers}" in kernel.explain()
        assert_allclose(kernel(x, w), wanted, rtol=0, atol=1e-5)
