"""Matrix instructions: on stand-ins, on this CPU where it has them, and in the code for others."""

import ctypes
import re

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te

import opkiln
from opkiln import ops
from opkiln.schedules.cpu.emit.tiles import AMX_CONFIG
from opkiln.schedules.cpu.rules.dispatch import Dispatcher
from opkiln.schedules.interface import instructions
from opkiln.schedules.interface.choices import dump, parse
from opkiln.targets.cpu.export import source
from opkiln.targets.cpu.extensions import c_test
from opkiln.targets.cpu.processor import lacking_here, this_processor
from opkiln.targets.registry import resolve

BF16 = ml_dtypes.bfloat16
ROWS = {row.name: row for row in instructions.CPU}
HERE = [row.name for row in this_processor().machine.instructions]
SIGNS = [("int8", "int8"), ("uint8", "int8"), ("int8", "uint8"), ("uint8", "uint8")]
# One of each kind; the rest of a kind differ in their signs alone.
KINDS = ["tdpbf16ps", "tdpbusd", "vdpbf16ps", "vpdpbusd", "vpmaddwd", "smmla"]


def wide(dtype):
    return "int32" if "int" in str(dtype) else "float32"


def linear(x, w):
    k, dtype = te.reduce_axis((0, x.shape[1])), wide(x.dtype)
    return te.compute(
        (x.shape[0], w.shape[0]),
        lambda i, j: te.sum(x[i, k].astype(dtype) * w[j, k].astype(dtype), k),
    )


def columns_by_columns(x, w):
    k, dtype = te.reduce_axis((0, x.shape[0])), wide(x.dtype)
    return te.compute(
        (x.shape[1], w.shape[1]),
        lambda i, j: te.sum(x[k, i].astype(dtype) * w[k, j].astype(dtype), k),
    )


def convolution(x, w, zero=0):
    """A 3x3 convolution of (H, W, C) by (O, 3, 3, C), padded by 1."""
    (height, width, channels), dtype = x.shape, wide(x.dtype)
    a, b, c = (te.reduce_axis((0, n)) for n in (3, 3, channels))

    def pixel(i, j):
        inside = te.all(i >= 0, i < height, j >= 0, j < width)
        return te.if_then_else(inside, x[i, j, c].astype(dtype) - zero, 0)

    return te.compute(
        (height, width, w.shape[0]),
        lambda i, j, o: te.sum(
            pixel(i + a - 1, j + b - 1) * w[o, a, b, c].astype(dtype), [a, b, c]
        ),
    )


def convolved(x, w):
    windows = sliding_window_view(np.pad(x, [(1, 1), (1, 1), (0, 0)]), (3, 3), (0, 1))
    return np.einsum("ijcab,oabc->ijo", windows, w)


def values(shape, dtype, seed=0):
    """Return random values, half of them at the ends of an integer type's range."""
    rng = np.random.default_rng([seed, *shape])
    if dtype == "bfloat16":
        return rng.standard_normal(shape).astype(BF16)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    inner = rng.integers(low, high, shape, endpoint=True)
    return np.where(rng.random(shape) < 0.5, inner, rng.choice([low, high], shape)).astype(dtype)


def exact(array):
    return array.astype("int64" if array.dtype.kind in "iu" else "float64")


def built(name, fn, arrays, shapes=None, settings=(), **options):
    config = dump({"0.instruction.0": {"name": name}, **dict(settings)})
    shapes, dtypes = shapes or [a.shape for a in arrays], [a.dtype.name for a in arrays]
    policy = opkiln.Policy(winograd=False)
    kernel = opkiln.build(fn, shapes, dtypes, config=config, policy=policy, **options)
    assert f"instruction {name}" in kernel.explain()
    return kernel


def agree(result, expected):
    if result.dtype.kind == "i":
        assert_array_equal(result, expected.astype("int32"))
    else:
        assert_allclose(result, expected, rtol=1e-5, atol=1e-4)


def operand_types(name):
    return ROWS[name].left, ROWS[name].right


@pytest.fixture
def instruction(request, monkeypatch):
    name, _, way = request.param.partition(" ")
    if way != "here":
        monkeypatch.setenv("OPKILN_STAND_INS", name)
    return name


def on(names):
    both = [*names, *(f"{name} here" for name in HERE if name in names)]
    return pytest.mark.parametrize("instruction", both, indirect=True)


@on([name for name, row in ROWS.items() if not row.right_bound])
def test_each_instruction_with_tails_on_every_axis(instruction):
    left, right = operand_types(instruction)
    x, w = values((37, 141), left), values((53, 141), right)
    agree(built(instruction, linear, [x, w])(x, w), exact(x) @ exact(w).T)


@on(["vdpbf16ps", "vpdpbusd", "vpmaddwd"])
@pytest.mark.parametrize(("batch", "depth"), [(7, 1024), (3, 1108), ("n", 1100)])
def test_a_few_tokens_by_dot_products(instruction, batch, depth):
    dtype = ROWS[instruction].right
    x, w = values((20, depth), dtype), values((1001, depth), dtype)
    settings = {} if batch == "n" else {"0.dots.0": {"is_used": True}}
    kernel = built(instruction, linear, [x, w], [(batch, depth), w.shape], settings)
    assert "dot products" in kernel.explain()
    for tokens in (1, 2, 12, 13, 20) if batch == "n" else (batch,):
        agree(kernel(x[:tokens], w), exact(x[:tokens]) @ exact(w).T)


@on(["vpdpbusd", "vpmaddwd", "tdpbusd"])
@pytest.mark.parametrize("shape", [(515,), (1, 515), (1, 1, 515)])
def test_a_single_token_by_constant_weights(instruction, shape):
    def layer(x, w, scale):
        return ((x.int() - 3) @ w.int()).float() * scale

    x, w, scale = values(shape, "uint8"), values((515, 601), "int8"), np.arange(601, dtype="f")
    shapes, dtypes = [shape, w.shape, scale.shape], ["uint8", "int8", "float32"]
    kernel = opkiln.build(layer, shapes, dtypes, constants={1: w})
    assert "  instruction " in kernel.explain()
    assert_array_equal(kernel(x, scale), ((exact(x) - 3) @ exact(w)).astype("f") * scale)


@on(["vpdpbusd"])
def test_a_single_token_by_weights_that_are_passed(instruction):
    x, w = values((1, 1024), "int8"), values((2101, 1024), "int8")
    agree(opkiln.build(linear, [x.shape, w.shape], "int8")(x, w), exact(x) @ exact(w).T)


@on(["vpdpbusd", "vpmaddwd", "usmmla"])
@pytest.mark.parametrize(("left", "right"), SIGNS)
def test_every_mix_of_signs_is_exact(instruction, left, right):
    x, w = values((19, 132), left), values((40, 132), right)
    kernel = built(instruction, linear, [x, w], constants={1: w})
    agree(kernel(x), exact(x) @ exact(w).T)


@on(KINDS)
def test_blocks_of_the_depth_and_operands_that_lie_across_it(instruction):
    left, right = operand_types(instruction)
    x, w = values((1101, 50), left), values((1101, 70), right)
    blocks = {"0.contraction.0": {"depth": 64, "rows": 24, "columns": 48, "packs_once": False}}
    kernel = built(instruction, columns_by_columns, [x, w], settings=blocks)
    agree(kernel(x, w), exact(x).T @ exact(w))


@on(KINDS)
def test_sizes_given_at_run_time(instruction):
    left, right = operand_types(instruction)
    arrays = [values((1, 1), left), values((1, 1), right)]
    kernel = built(instruction, linear, arrays, [("m", "k"), ("n", "k")])
    for m, k, n in [(1, 1, 1), (3, 0, 2), (70, 3001, 45), (33, 64, 130)]:
        x, w = values((m, k), left), values((n, k), right, 1)
        agree(kernel(x, w), exact(x) @ exact(w).T)


@on(KINDS)
def test_a_convolution_with_padding_and_a_zero_point(instruction):
    is_half = "bf" in instruction
    x = values((9, 11, 36), "bfloat16" if is_half else "uint8")
    w, zero = values((20, 3, 3, 36), "bfloat16" if is_half else "int8"), 0 if is_half else 131
    kernel = built(instruction, convolution, [x, w], attrs={"zero": zero}, constants={1: w})
    agree(kernel(x), convolved(exact(x) - zero, exact(w)))


@on(["tdpbf16ps", "vdpbf16ps"])
def test_a_nan_stays_in_its_own_row_and_column(instruction):
    x, w = values((18, 33), "bfloat16"), values((35, 33), "bfloat16")
    x[4, 0], w[7, 0] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        agree(built(instruction, linear, [x, w])(x, w), exact(x) @ exact(w).T)


def within(shape, dtype, low, high):
    """Return random values from `low` to `high`, with whole rows of each of those two."""
    array = np.random.default_rng(0).integers(low, high, shape, endpoint=True).astype(dtype)
    array[0], array[-1] = low, high
    return array


@on(["vpmaddubsw"])
@pytest.mark.parametrize(
    ("left", "right", "low", "high"),
    [("uint8", "int8", -64, 64), ("int8", "int8", -64, 64), ("uint8", "uint8", 0, 128)],
)
def test_constants_of_a_reduced_range_cannot_saturate(instruction, left, right, low, high):
    x, w = values((37, 141), left), within((53, 141), right, low, high)
    x[0], x[-1] = np.iinfo(left).min, np.iinfo(left).max
    agree(built(instruction, linear, [x, w], constants={1: w})(x), exact(x) @ exact(w).T)


@on(["vpmaddubsw"])
def test_a_declaration_may_show_the_reduced_range(instruction):
    def halved(x, w):
        return linear(x, te.compute(w.shape, lambda j, k: w[j, k].astype("int32") >> 1))

    x, w = within((37, 141), "uint8", 0, 255), within((53, 141), "int8", -128, 127)
    agree(built(instruction, halved, [x, w])(x, w), exact(x) @ (exact(w) >> 1).T)


@pytest.mark.parametrize("model", ["haswell", "skylake-avx512"])
def test_one_weight_beyond_the_bound_rules_out_the_instruction(model):
    w = within((64, 256), "int8", -64, 64)
    options = {"constants": {1: w}, "target": {"kind": "llvm", "mcpu": model}}
    for w[5, 7], is_used in [(64, True), (65, False), (-65, False), (-64, True)]:
        kernel = opkiln.build(linear, [w.shape] * 2, ["uint8", "int8"], **options)
        assert ("vpmaddubsw" in kernel.source("asm")) == is_used


def test_factors_that_fitted_no_instruction_still_have_no_choice_of_one():
    def shifted(x, w):
        return x.astype("int32") @ (w.astype("int32") + 40000)

    w, target = np.ones((256, 64), "int8"), {"kind": "llvm", "mcpu": "haswell"}
    shapes, dtypes = [(64, 256), w.shape], ["uint8", "int8"]
    kernel = opkiln.build(shifted, shapes, dtypes, constants={1: w}, target=target)
    assert "instruction" not in kernel.config.to_json()


def test_equal_layers_with_other_ranges_are_planned_apart():
    def layers(x, *weights):
        return tuple(linear(x, w) for w in weights)

    weights = [within((48, 256), "int8", -64, 127 if i % 3 == 2 else 64) for i in range(14)]
    x = within((32, 256), "uint8", 0, 255)
    shapes, dtypes = [a.shape for a in (x, *weights)], ["uint8", *["int8"] * len(weights)]
    kernel = opkiln.build(layers, shapes, dtypes, constants=dict(enumerate(weights, 1)))
    assert "as for group" in kernel.explain()
    for result, w in zip(kernel(x), weights, strict=True):
        agree(result, exact(x) @ exact(w).T)


def test_products_of_the_least_int16_wrap_around():
    x = np.full((16, 64), -32768, "int16")
    x[::2, 1:] = 1
    agree(opkiln.build(linear, [x.shape] * 2, ["int16"] * 2)(x, x), exact(x) @ exact(x).T)


@pytest.mark.parametrize(
    ("model", "dtypes", "opcode"),
    [
        ("haswell", ("uint8", "int8"), r"vpmaddwd\s.*ymm"),
        ("skylake-avx512", ("int8", "int8"), r"vpmaddwd\s.*zmm"),
        ("alderlake", ("uint8", "int8"), r"vpdpbusd\s.*ymm"),
        ("alderlake", ("int16", "int16"), r"vpdpwssd\s.*ymm"),
        ("znver4", ("int8", "int8"), r"vpdpbusd\s.*zmm"),
        ("znver4", ("int16", "uint8"), r"vpdpwssd\s.*zmm"),
        ("znver5", ("bfloat16", "bfloat16"), r"vdpbf16ps\s.*zmm"),
        ("sapphirerapids", ("bfloat16", "bfloat16"), r"tdpbf16ps\s+%tmm7, %tmm5, %tmm3"),
        ("sapphirerapids", ("int8", "int8"), "tdpbssd"),
        ("sapphirerapids", ("uint8", "int8"), "tdpbusd"),
        ("sapphirerapids", ("int8", "uint8"), "tdpbsud"),
        ("sapphirerapids", ("uint8", "uint8"), "tdpbuud"),
        ("neoverse-n1", ("int8", "int8"), "sdot"),
        ("neoverse-n1", ("uint8", "uint8"), "udot"),
        ("neoverse-v1", ("int8", "int8"), r"\bsmmla"),
        ("neoverse-v1", ("uint8", "int8"), "usmmla"),
        ("neoverse-v1", ("uint8", "uint8"), "ummla"),
        ("neoverse-v1", ("bfloat16", "bfloat16"), "bfdot"),
    ],
)
def test_each_cpu_gets_its_instruction_with_no_config(model, dtypes, opcode):
    triple = "aarch64-linux-gnu" if "neoverse" in model else "x86_64-linux-gnu"
    target = {"kind": "llvm", "mtriple": triple, "mcpu": model}
    kernel = opkiln.build(linear, [(256, 256)] * 2, dtypes, target=target)
    assert re.search(opcode, kernel.source("asm"))


@pytest.mark.parametrize(
    ("name", "model"),
    [("vpmaddwd", "haswell"), ("vpdpbusd", "alderlake"), ("vpdpwssd", "alderlake")],
)
def test_narrower_vectors_are_right_or_refused_by_this_cpu(name, model):
    left, right = operand_types(name)
    x, w = values((37, 141), left), values((53, 141), right)
    target = {"kind": "llvm", "mcpu": model}
    kernel = built(name, linear, [x, w], target=target)
    if lacking_here("x86_64", resolve(target).processor.extensions):
        with pytest.raises(opkiln.Error, match="this CPU lacks"):
            kernel(x, w)
    else:
        agree(kernel(x, w), exact(x) @ exact(w).T)


def test_amx_is_configured_for_eight_full_registers():
    layout = [("palette", "u1"), ("", "V15"), ("bytes", "<u2", 16), ("rows", "u1", 16)]
    (config,) = np.frombuffer(AMX_CONFIG, layout)
    assert config["palette"] == 1 and not any(AMX_CONFIG[1:16])
    assert_array_equal(config["bytes"], [64] * 8 + [0] * 8)
    assert_array_equal(config["rows"], [16] * 8 + [0] * 8)


def test_a_config_with_no_word_of_instructions_keeps_its_plain_plan(monkeypatch):
    monkeypatch.setenv("OPKILN_STAND_INS", "vpdpbusd")
    config = dump({"0.layout.0": {"swapped": False, "depth_parts": 2}})
    kernel = opkiln.build(linear, [(64, 512)] * 2, ["uint8", "int8"], config=config)
    assert parse(kernel.config.to_json())["0.instruction.0"] == {"name": "none"}


def test_an_unknown_stand_in_is_refused(monkeypatch):
    monkeypatch.setenv("OPKILN_STAND_INS", "vpdpbusds")
    with pytest.raises(ValueError, match=r"OPKILN_STAND_INS.*tdpbf16ps"):
        opkiln.build(linear, [(8, 8)] * 2)


def attended(q, k, v):
    q, k, v = (torch.from_numpy(exact(x)) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).numpy()


@on(["tdpbf16ps", "vdpbf16ps", "bfdot"])
@pytest.mark.parametrize("width", [64, 37])
def test_fused_attention_takes_its_scores_from_the_instruction(instruction, width):
    def attention(q, k, v):
        return ops.attention(q, k, v, causal=True)

    kernel = opkiln.build(attention, [(1, 4, "n", width)] * 3, "bfloat16")
    assert f"instruction {instruction}" in kernel.explain() and "rule chain" in kernel.explain()
    for length in (1, 33, 203):
        arrays = [values((1, 4, length, width), "bfloat16", seed) for seed in range(3)]
        assert_allclose(exact(kernel(*arrays)), attended(*arrays), rtol=2**-8, atol=1e-5)


@on(["tdpbf16ps", "vdpbf16ps"])
def test_a_score_has_the_same_bits_in_both_sweeps_of_a_step(instruction):
    def attention(q, k, v):
        return ops.attention(q, k, v, causal=True)

    shapes = [(1, 2, 150, 40)] * 4
    step = opkiln.build(opkiln.value_and_grad(attention, (2,)), shapes, "bfloat16")
    assert step.explain().count(f"instruction {instruction}") == 2
    q, k, v, head = (values(shapes[0], "bfloat16", seed) for seed in range(4))
    # At this size, a score that differed by a rounding would overflow its exponential.
    q, k = ((exact(x) * 2**16).astype(BF16) for x in (q, k))
    scores = np.where(np.tri(150, dtype=bool), exact(q) @ exact(k).swapaxes(2, 3), -np.inf)
    winners = scores == scores.max(-1, keepdims=True)
    expected = winners.swapaxes(2, 3) @ exact(head)
    assert_allclose(exact(step(q, k, v, head)[1]), expected, rtol=2**-8, atol=1e-5)


def causal_in_float32(q, k, v):
    return ops.attention(*(x.astype("float32") for x in (q, k, v)), causal=True)


@on(["tdpbf16ps"])
@pytest.mark.parametrize("width", [64, 37])
def test_weights_enter_a_matrix_unit_with_all_their_digits(instruction, width):
    kernel = opkiln.build(causal_in_float32, [(1, 2, "n", width)] * 3, "bfloat16")
    assert "with each weight in pieces" in kernel.explain()
    for length in (1, 33, 203):
        arrays = [values((1, 2, length, width), "bfloat16", seed) for seed in range(3)]
        assert_allclose(kernel(*arrays), attended(*arrays), rtol=0, atol=2e-6)


@on(["tdpbf16ps"])
def test_all_seven_products_of_attentions_step_take_a_matrix_unit(instruction):
    def attention(q, k, v):
        return ops.attention(q, k, v, causal=True)

    arrays = [values((1, 2, 150, 48), "bfloat16", seed) for seed in range(4)]
    step = opkiln.build(
        opkiln.value_and_grad(attention, (0, 1, 2)), [arrays[0].shape] * 4, "bfloat16"
    )
    assert step.explain().count(f"instruction {instruction}") == 3
    assert step.explain().count("with each weight in pieces") == 4
    *inputs, head = (torch.from_numpy(exact(x)).requires_grad_() for x in arrays)
    y = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
    for ours, wanted in zip(step(*arrays), [y, *torch.autograd.grad(y, inputs, head)], strict=True):
        assert_allclose(exact(ours), wanted.detach(), rtol=2**-8, atol=1e-5)


@on(["tdpbf16ps"])
@pytest.mark.parametrize("infinite", ["a weight", "a value"])
def test_pieces_do_not_turn_an_infinity_into_nan(instruction, infinite):
    def mixed(q, k, v):
        q, k, v = (x.astype("float32") for x in (q, k, v))
        return (q @ k.T).tril().relu() @ v

    q, k, v = (np.ones((70, 32), BF16) for _ in range(3))
    (q if infinite == "a weight" else v)[0, 3] = np.inf
    kernel = opkiln.build(mixed, [q.shape] * 3, "bfloat16")
    assert "with each weight in pieces" in kernel.explain()
    with np.errstate(invalid="ignore"):
        expected = (np.tril((exact(q)[:, None] * exact(k)).sum(-1))[..., None] * exact(v)).sum(1)
    assert np.isinf(expected).any()
    assert_array_equal(kernel(q, k, v), expected)


@on(["tdpbf16ps"])
def test_a_config_with_no_word_of_pieces_keeps_its_plan(instruction):
    config = dump({"0.chains.0": {}, "0.sweeps.0": {"instruction": instruction}, "0.chain.0": {}})
    kernel = opkiln.build(causal_in_float32, [(1, 2, 128, 64)] * 3, "bfloat16", config=config)
    assert f"instruction {instruction}" in kernel.explain() and "in pieces" not in kernel.explain()


@on(["tdpbf16ps"])
def test_a_scale_stays_where_a_user_wrote_it(instruction):
    def scaled(a, s):
        return ((a.float() * s[:, None]) @ a.float().T).bfloat16()

    a, s = np.full((100, 64), 2.0**-80, BF16), np.full(100, 2.0**80, "float32")
    assert (opkiln.op(scaled)(a, s) == 2.0**-74).all()


def test_a_chain_stays_plain_if_a_config_omits_it_or_labels_compute_their_own(monkeypatch):
    def loss(x, w, labels):
        return ops.cross_entropy(x.astype("float32") @ w.astype("float32").T, labels)

    monkeypatch.setenv("OPKILN_STAND_INS", "vdpbf16ps")
    plan = opkiln.build(loss, [(2048, 64), (4096, 64), (2048,)], ["bfloat16"] * 2 + ["int64"])
    assert "rule chain" in plan.explain() and "instruction" not in plan.explain()
    older = dump({"0.chains.0": {}, "0.chain.0": {}})
    shapes, attrs = [(1, 2, 128, 64)] * 3, {"causal": True}
    kernel = opkiln.build(ops.attention, shapes, "bfloat16", attrs=attrs, config=older)
    assert parse(kernel.config.to_json())["0.sweeps.0"] == {"instruction": "none"}


def mlp(x, up, down):
    return ops.gelu(x @ up.T) @ down.T


def mlp_in_float32(x, up, down):
    hidden = ops.gelu((x @ up.T).astype("float32"))
    return (hidden @ down.T.astype("float32")).astype("bfloat16")


MLP, DEEP_MLP = [(40, 48), (72, 48), (48, 72)], [(40, 400), (72, 400), (400, 72)]


@on(["tdpbf16ps", "vdpbf16ps"])
def test_every_product_of_a_training_step_takes_the_instruction(instruction):
    step = opkiln.value_and_grad(mlp, (0, 1, 2))
    plan = opkiln.build(step, [*MLP, (40, 48)], "bfloat16").explain()
    assert plan.count(f"instruction {instruction}") == 6
    assert opkiln.check(mlp, MLP, "bfloat16").verdict == "passed"


def test_the_backward_kernel_knows_what_a_saved_tensor_was_declared_as(monkeypatch):
    monkeypatch.setenv("OPKILN_STAND_INS", "vdpbf16ps")
    plans = []
    monkeypatch.setattr(Dispatcher, "remark", lambda self, text: plans.append(text))
    tensors = [torch.randn(shape).bfloat16().requires_grad_() for shape in DEEP_MLP]
    x, up, down = wide_ones = [t.detach().double().requires_grad_() for t in tensors]
    opkiln.op(mlp)(*tensors).sum().backward()
    (torch.nn.functional.gelu(x @ up.T) @ down.T).sum().backward()
    products = [text for text in plans if re.fullmatch("rule contraction .*: chosen", text)]
    assert sum(text.startswith("instruction") for text in plans) == len(products) == 6
    for ours, theirs in zip(tensors, wide_ones, strict=True):
        assert (ours.grad - theirs.grad).abs().max() < 2**-7 * theirs.grad.abs().max()


def test_a_factor_that_is_declared_as_float32_is_never_rounded(monkeypatch):
    arrays = [values(shape, "bfloat16") for shape in MLP]
    x, up, down = (torch.from_numpy(exact(array)) for array in arrays)
    expected = (torch.nn.functional.gelu(x @ up.T) @ down.T).numpy()
    monkeypatch.setenv("OPKILN_STAND_INS", "vdpbf16ps")
    results = [opkiln.build(fn, MLP, "bfloat16")(*arrays) for fn in (mlp_in_float32, mlp)]
    kept, rounded = (np.mean(result == expected.astype(BF16)) for result in results)
    assert kept > 0.99 and rounded < 0.9


@pytest.mark.parametrize(("dtype", "asks"), [("int8", True), ("float32", False)])
def test_a_library_asks_for_amx_only_if_it_uses_it(tmp_path, monkeypatch, dtype, asks):
    tests = []
    monkeypatch.setattr(source, "c_test", lambda names: tests.append(c_test(names)) or tests[-1])
    target = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "sapphirerapids"}
    w = np.ones((64, 64), dtype)
    kernel = opkiln.build(linear, [w.shape] * 2, dtype, constants={1: w}, target=target)
    kernel.export(tmp_path / "libproduct.so")
    assert ("syscall(158L, 4131L, 18L) == 0" in tests[-1]) == asks
    out = np.zeros(w.shape, wide(dtype))
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (w, out))
    code = ctypes.CDLL(tmp_path / "libproduct.so").product(*pointers)
    needed = resolve(target).processor.needed_for(kernel.source("asm")).extensions
    assert (code, out.min()) == ((4, 0) if lacking_here("x86_64", needed) else (0, 64))
