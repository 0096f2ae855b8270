"""ONNX models as they come, against ONNX Runtime and PyTorch."""

import random
import re
import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch

import opkiln
from opkiln.tools.bench.models.encoders import encoder
from opkiln.tools.runtime.kernel import program_of
from tests.docs import DOCS
from tests.tools.models import modules, node_tests
from tests.tools.models.graphs import RNG, assert_same, expected, model_of, normal

DENSE = "g (float[n, 4] x) => (float[n, 3] y) { y = MatMul(x, w) }"


def test_a_seeded_part_of_onnxs_node_tests_passes():
    """A wrong result or a raw error fails here too."""
    by_operator = {}
    for case in random.Random(0).sample(cases := node_tests.cases(), len(cases)):
        by_operator.setdefault(node_tests.operator_of(case), case)
    verdicts = [node_tests.verdict(case)[0] for case in list(by_operator.values())[:60]]
    assert len(verdicts) == 60
    assert verdicts.count("passed") >= 0.9 * len(verdicts)


def test_the_manual_lists_the_table():
    section = (DOCS / "models.md").read_text().partition("### Operators")[2].partition("\n#")[0]
    rows = "".join(line for line in section.splitlines() if line.startswith("|"))
    assert sorted(re.findall(r"`(\w+)`", rows)) == node_tests.NAMES


@pytest.mark.parametrize(
    ("name", "opset"),
    [("convolutional", 11), ("decoder", 13), ("recurrent", 17), ("decoder", None)],
)
def test_both_of_pytorchs_exporters(name, opset, tmp_path):
    module, dynamic, calls = modules.case(name)
    axes = [{axis: n for axis, n in enumerate(names) if n} for names in dynamic.values()]
    options = {"dynamic_shapes": axes, "verbose": False}
    if opset:
        names = [f"in.{i}:0" for i in dynamic]
        options = {"input_names": names, "dynamic_axes": dict(zip(names, axes, strict=True))}
        options |= {"opset_version": opset, "keep_initializers_as_inputs": name == "decoder"}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, calls[0], tmp_path / "m.onnx", dynamo=not opset, **options)
    kernel = opkiln.from_onnx(tmp_path / "m.onnx")
    for inputs in calls:
        assert_same(kernel(*inputs), modules.outputs(module, inputs))


def test_batch_normalisation_goes_into_the_convolution_and_halves_stay_halves():
    statistics = {name: RNG.uniform(0.5, 2, 4).astype("float16") for name in "abcd"}
    text = """g (float16[1, 2, 5, 5] x) => (float16[1, 4, 3, 3] y) {
        t = Conv(x, w)  y = BatchNormalization(t, a, b, c, d) }"""
    w, x = normal(4, 2, 3, 3).astype("float16"), normal(1, 2, 5, 5).astype("float16")
    kernel = opkiln.from_onnx(model_of(text, w=w, **statistics))
    a, b, c, d = (torch.from_numpy(v).float() for v in statistics.values())
    wanted = torch.conv2d(torch.from_numpy(x).float(), torch.from_numpy(w).float())
    wanted = torch.nn.functional.batch_norm(wanted, c, d, a, b)
    assert_same(kernel(x), [wanted.half()], 1e-2)
    assert sum(b.role == "input" for b in program_of(kernel).interface.buffers) == 3  # x, w, bias


def test_a_quantised_graph_sums_integers():
    text = """g (float[2, 8, 6, 6] x) => (float[2, 5] y) {
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)
        f = DequantizeLinear<axis = 0>(w, ws)  c = Conv<pads = [1, 1, 1, 1]>(a, f)
        r = QuantizeLinear(c, t, z)  flat = Flatten(r)  b = DequantizeLinear(flat, t, z)
        m = DequantizeLinear(v, s, vz)  y = Gemm<transB = 1>(b, m) }"""
    weights = {
        "w": RNG.integers(-127, 128, (4, 8, 3, 3), "int8"),
        "v": RNG.integers(-127, 128, (5, 144), "int8"),
        "ws": 2.0 ** -np.arange(5, 9, dtype="float32"),  # so that the reference's floats are exact
    }
    scalars = {"s": np.float32(2**-5), "t": np.float32(1), "z": np.uint8(120), "vz": np.int8(-3)}
    model, x = model_of(text, **weights, **scalars), normal(2, 8, 6, 6)
    kernel = opkiln.from_onnx(model)
    np.testing.assert_array_equal(kernel(x), expected(model, x)[0])
    interface = program_of(kernel).interface
    fixed = (interface.buffers[i] for i in interface.used_buffers)
    floats = [np.prod(b.shape) for b in fixed if b.role == "packed" and "float" in b.dtype]
    assert max(floats, default=0) < weights["w"].size


def test_a_row_with_no_key_gives_zeros_as_the_graph_says():
    text = """g (float[3, 4] s, float[4, 2] v) => (float[3, 2] y) {
        p = Softmax(s)  bad = IsNaN(p)  safe = Where(bad, zero, p)  y = MatMul(safe, v) }"""
    model, s, v = model_of(text, zero=np.float32(0)), normal(3, 4), normal(4, 2)
    s[0], s[1, 2] = -np.inf, np.nan
    wanted = torch.from_numpy(s).softmax(-1).nan_to_num() @ torch.from_numpy(v)
    assert_same(opkiln.from_onnx(model)(s, v), [wanted])


def test_recurrences_stop_at_each_sequences_length():
    text = """g (float[5, 3, 2] x, int32[3] n) => (float[5, 2, 3, 4] y, float[2, 3, 4] h) {
        y, h = GRU<hidden_size = 4, direction = "bidirectional">(x, w, r, b, n) }"""
    model = model_of(text, w=normal(2, 12, 2), r=normal(2, 12, 4), b=normal(2, 24))
    inputs = normal(5, 3, 2), np.array([5, 2, 1], "int32")
    assert_same(opkiln.from_onnx(model)(*inputs), expected(model, *inputs))


def test_functions_branches_and_slices_on_unnamed_axes():
    text = """g (float[?, 6] x) => (float[?, ?] y) {
        width = Shape<start = 1>(x)  wide = Greater(width, one)
        y = If(wide) <then_branch = a () => (t) { t = own.Back<by = 2.0>(x) },
                      else_branch = b () => (e) { e = Neg(x) }> }
        <domain: "own", opset_import: ["" : 18]>
        Back<by>(x) => (y) {
            c = Constant<value_float: float = @by>()  back = Constant<value_ints = [-1]>()
            far = Constant<value_ints = [-2147483648]>()  axis = Constant<value_ints = [0]>()
            flipped = Slice(x, back, far, axis, back)  y = Mul(flipped, c) }"""
    kernel = opkiln.from_onnx(model_of(text, one=[1]))
    for x in (normal(1, 6), normal(4, 6)):
        assert_same(kernel(x), [2 * x[::-1]])


def test_shapes_override_the_files_for_every_input_of_that_name():
    model = model_of("g (float[n, 2] a, float[n, 2] b) => (float[n, 2] y) { y = Add(a, b) }")
    assert "b: float32[3, 2]" in repr(opkiln.from_onnx(model, {"a": (3, 2)}))
    for shapes, message in [({"c": (1,)}, "the inputs are a, b"), ({"a": (1,)}, "has rank 2")]:
        with pytest.raises(opkiln.Error, match=message):
            opkiln.from_onnx(model, shapes)


def test_one_error_lists_every_node_that_is_not_supported():
    text = """g (float[2, 2] x, int64[2] shape) => (float y, float z, int64[2, ?] w) {
        [first] d = Det(x)  [second] y = Dropout(d, half, yes)
        [third] z = Reshape(x, shape)  [fourth] w = NonZero(x) }"""
    with pytest.raises(opkiln.Error) as raised:
        opkiln.from_onnx(model_of(text, half=np.float32(0.5), yes=True))
    for line in [
        "4 nodes",
        "Det: .*first",
        "training.*second",
        "on data.*third",
        "NonZero.*fourth",
    ]:
        assert re.search(line, str(raised.value))


def test_external_data_is_read_only_from_the_models_folder(tmp_path):
    w, x, path = normal(4, 3), normal(2, 4), tmp_path / "in" / "m.onnx"
    path.parent.mkdir()
    options = {"location": "w.bin", "size_threshold": 0}
    onnx.save(model_of(DENSE, w=w), path, save_as_external_data=True, **options)
    assert_same(opkiln.from_onnx(path)(x), [x @ w])

    model = onnx.load(path, load_external_data=False)
    with pytest.raises(opkiln.Error, match="give the model's path"):
        opkiln.from_onnx(model)
    (tmp_path / "w.bin").write_bytes(w.tobytes())
    (path.parent / "link.bin").symlink_to(tmp_path / "w.bin")
    (path.parent / "short.bin").write_bytes(w.tobytes()[:-1])
    outside = dict.fromkeys(["../w.bin", str(tmp_path / "w.bin"), "link.bin"], "outside the model")
    for location, message in (outside | {"short.bin": "cut short", "no": "no such file"}).items():
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(opkiln.Error, match=message):
            opkiln.from_onnx(path)


def test_a_damaged_file_is_refused(tmp_path):
    model, path = model_of(DENSE, w=normal(4, 3)), tmp_path / "m.onnx"
    whole = model.SerializeToString()
    model.graph.initializer[0].raw_data = b"\0" * 8
    unwritten = model_of(DENSE).SerializeToString()
    for contents in (b"", b"hello\n", whole[:-20], model.SerializeToString(), unwritten):
        path.write_bytes(contents)
        with pytest.raises(opkiln.Error, match=r"m\.onnx is damaged"):
            opkiln.from_onnx(path)


def test_equal_layers_are_planned_and_compiled_once():
    few, many = (opkiln.from_onnx(encoder(layers, 32, 2, 8)) for layers in (3, 5))
    x = normal(1, 8, 32)
    assert_same(many(x), expected(encoder(5, 32, 2, 8), x), 1e-4)
    steps = [program_of(kernel).interface.steps for kernel in (few, many)]
    assert len(steps[0]) < len(steps[1])
    assert len({step.function for step in steps[0]}) == len({step.function for step in steps[1]})
    summary = many.explain().partition("\ngroup 0")[0]
    assert re.search(r"x5 +contraction +MatMul_\d+, Gelu_\d+", summary)

    profile = many.profile(x)
    assert all(group.seconds > 0 and group.roofline > 0 for group in profile.groups)
    assert f"runs {len(profile.groups)} groups" in summary
    assert len(re.findall(r"% +contraction +MatMul_\d+, Gelu", str(profile))) == 5


def test_a_transposed_initialiser_is_a_weight():
    text = "g (float[n, 4] x) => (float[n, 3] y) { t = Transpose(w)  y = MatMul(x, t) }"
    model, x = model_of(text, w=normal(3, 4)), normal(5, 4)
    assert_same(opkiln.from_onnx(model)(x), expected(model, x))


def test_winograds_larger_weights_need_a_policy():
    text = """g (float[1, 128, 28, 28] x) => (float[1, 128, 28, 28] y) {
        y = Conv<pads = [1, 1, 1, 1]>(x, w) }"""
    model = model_of(text, w=normal(128, 128, 3, 3))
    x, growths = normal(1, 128, 28, 28), []
    for policy in (None, opkiln.Policy(), opkiln.Policy(winograd=False)):
        kernel = opkiln.from_onnx(model, policy=policy)
        assert_same(kernel(x), expected(model, x), 1e-3)
        size = sum(array.nbytes for array in kernel._executable.packed.values())
        growths.append(("winograd" in program_of(kernel).rules, round(size / (128 * 128 * 9 * 4))))
    assert growths == [(True, 1), (True, 4), (False, 1)]


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4", "uint2"])
def test_narrow_types_are_dequantised_and_never_made(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype)).lower()
    x, w = (np.abs(2 * normal(*shape)).clip(0, 3).astype(dtype) for shape in [(5, 70), (70, 40)])
    scales, heading = normal(40), f"g ({kind}[5, 70] x) => (float[?, ?] y)"
    body = "f = Cast<to=1>(x)  d = DequantizeLinear(w, scales)  y = MatMul(f, d)"
    kernel = opkiln.from_onnx(model_of(f"{heading} {{ {body} }}", 25, w=w, scales=scales))
    wanted = x.astype("float64") @ (w.astype("float64") * scales)
    assert_same(kernel(x.view("uint8")), [wanted.astype("float32")], 1e-4)
    for node in ("CastLike(scales, x)", "QuantizeLinear(scales, scales, x)", "Transpose(x)"):
        with pytest.raises(opkiln.Error, match=name):
            opkiln.from_onnx(model_of(f"{heading} {{ y = {node} }}", 25, scales=scales))


def test_experts_are_routed_as_the_older_exporter_writes_it():
    text = """g (float[n, 6] x) => (float[n, 2] top, int64[n, 2] chosen, float[n, 12] twice) {
        top, chosen = TopK(x, two)
        size = Shape<start = 1>(x)  pair = Concat<axis = 0>(one, size)
        counts = OneHot(one, depth, pair)  flat = Reshape(counts, all)
        first = Slice(x, zero, two, one)  twice = Tile(first, flat) }"""
    numbers = {"zero": [0], "one": [1], "two": [2], "depth": 2, "all": [-1]}
    model, x = model_of(text, **numbers), normal(5, 6)
    assert_same(opkiln.from_onnx(model)(x), expected(model, x))
