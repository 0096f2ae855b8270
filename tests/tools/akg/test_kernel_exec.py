"""AKG's harness functions, used as its test scripts use them."""

from math import inf, nan

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tvm import te, topi

import opkiln
from opkiln import kernel_exec as utils
from opkiln import ops
from opkiln.tools.harness import references, tolerances


def test_an_akg_script_for_maxpool_grad():
    shape, kernel, stride, pad, dtype = (2, 1, 9, 8, 16), (3, 3), (2, 2), "SAME", "float16"
    pads, out = utils.cal_pad_shapes_by_strategy(shape, kernel, stride, pad)
    assert (pads, out) == ([1, 1, 0, 1], [5, 4])
    y_shape = (2, 1, *out, 16)
    mod = utils.op_build_test(
        ops.maxpool_grad,
        [shape, y_shape, y_shape],
        [dtype] * 3,
        op_attrs=[kernel, stride, pad],
        kernel_name="maxpool_grad",
        attrs={"dim": "0 0 1 1", "enable_post_poly_loop_partition": False},
    )
    attrs = {"kernel": kernel, "stride": stride, "pad": pads}
    x = utils.random_gaussian(shape, miu=1, sigma=0.1, seed=0).astype(dtype)
    y, dy = (
        references.pooled_for_grad(x, **attrs),
        utils.random_gaussian(y_shape, seed=1).astype(dtype),
    )
    expect = references.maxpool_grad(*(a.astype("float64") for a in (x, y, dy)), **attrs)
    output = utils.mod_launch(mod, (x, y, dy, np.full(shape, nan, dtype)), expect=expect)
    assert utils.compare_tensor(output, expect, *utils.get_rtol_atol("maxpool_grad", dtype))


def test_lists_of_tensors_named_attributes_and_several_outputs():
    def join(parts, scale, axis):
        whole = topi.multiply(topi.concatenate(parts, axis), scale)
        return whole, ops.sum(whole), {"enable_double_buffer": False}

    mod = utils.op_build(join, [[(2,), (3,)], (1,)], ["float32", "float32"], {"axis": 0})
    args = [
        np.full(size, value, "float32") for size, value in [(2, 1), (3, 2), (1, 10), (5, 0), (1, 0)]
    ]
    total, whole = utils.mod_launch(mod, args, outputs=(-1, 3))
    assert_array_equal(whole, [10, 10, 20, 20, 20])
    assert_array_equal(total, np.array([80], "float32"), strict=True)
    again, statistics = utils.mod_launch(mod, args, tuning=True, repeat_time=3)
    assert again == total
    assert list(statistics) == ["run_time"]
    with pytest.raises(opkiln.Error, match="3 inputs and then a buffer for each of its 2 outputs"):
        utils.mod_launch(mod, args[:4])


def test_nothing_is_dumped_unless_asked_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    utils.op_build_test(topi.exp, [(4,)], ["float32"], kernel_name="exp")
    assert not list(tmp_path.iterdir())
    utils.op_build_test(topi.exp, [(4,)], ["float32"], None, "exp", dump_ir=True, dump_code=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["exp.code", "exp.ir"]


def test_tolerances_are_akgs_and_verify_keeps_its_own():
    assert utils.get_rtol_atol("maxpool_grad", "float16") == (5e-3, 5e-3)
    assert utils.get_rtol_atol("softmax", np.float32, 1e-2, 0) == (1e-2, 0)
    expected = np.full(8, 1 / 4000)
    for dtype, wrong in (("float32", expected * 1.002), ("float16", expected * 0)):
        tolerance = tolerances.lookup("mean_ad", dtype)
        assert utils.compare_tensor(expected.astype(dtype), expected, *tolerance)
        assert not utils.compare_tensor(wrong.astype(dtype), expected, *tolerance)


def test_a_reference_that_is_computed_in_float16_passes():
    x = utils.random_gaussian((300, 16), miu=1, sigma=0.1, seed=0).astype("float16")
    powers = np.exp(x - x.max(0))
    mod = utils.op_build_test(utils.softmax, [x.shape], ["float16"], [0])
    output = utils.mod_launch(mod, [x, np.empty_like(x)])
    tolerance = utils.get_rtol_atol("softmax", "float16")
    assert utils.compare_tensor(output, powers / powers.sum(0), *tolerance)


def test_run_time_sizes_may_follow_the_buffers():
    mod = utils.op_build(utils.sum_value, [[te.var("I0"), te.var("I1")]], ["float32"], [(0, 1)])
    for shape in [(2, 3), (5, 4)]:
        output = np.zeros(utils.get_reduce_out_shape(shape, (0, -1)), "float32")
        args = [np.ones(shape, "float32"), output, *shape, 32]
        assert utils.compare_tensor(utils.mod_launch(mod, args, (-4,)), np.prod(shape))
    with pytest.raises(opkiln.Error, match="names a size"):
        utils.mod_launch(mod, args)


def test_an_input_may_have_its_axes_split_but_not_swapped():
    mod, x = utils.op_build(utils.relu, [(6, 4)], ["float32"]), np.arange(24, dtype="float32")
    output = np.zeros((6, 4), "float32")
    assert_array_equal(utils.mod_launch(mod, [x.reshape(2, 3, 4), output]).ravel(), x)
    with pytest.raises(opkiln.Error, match=r"has shape \(4, 6\)"):
        utils.mod_launch(mod, [x.reshape(4, 6), output])


def test_a_module_is_a_kernel_that_shows_its_source(tmp_path):
    mod = utils.op_build(topi.negative, [(2,)], ["float32"])
    assert_array_equal(mod(np.ones(2, "float32")), [-1, -1])
    utils.create_code("negative", str(tmp_path / "code"), mod.imported_modules[0].get_source())
    assert (tmp_path / "code/negative.cce").read_text() == mod.source()


def test_gen_kernel_name():
    shapes, attrs = [[(1, 2), (3,)], (te.var("n"),)], [(3, 3), "SAME", -0.5, True, {"dim": 1}, None]
    name = utils.gen_kernel_name(shapes, ["float16", "int32"], attrs, "pool")
    assert name == "pool_float16_1_2_float16_3_int32_n_3_3_SAME_0_5_True"
    assert len(utils.gen_kernel_name([(1,)], ["int8"], list(range(200)))) == 250


def test_small_helpers():
    assert utils.get_reduce_out_shape((2, 3, 4), -2, keepdims=True) == [2, 1, 4]
    assert utils.get_reduce_out_shape((2, 3, 4), [0, 2]) == [3]
    assert utils.get_bytes("float16") == 2
    assert [utils.get_value(n, utils.tvm.expr.IntImm) for n in (te.const(3), 4)] == [3, 4]


@pytest.mark.parametrize(
    ("actual", "expected", "equal_nan", "passes"),
    [
        ([1, 1], [1], False, False),
        ([nan], [1], True, False),
        ([1], [nan], True, False),
        ([nan], [nan], False, False),
        ([nan], [nan], True, True),
        ([inf], [1e300], False, False),
        ([1e300], [inf], False, False),
        ([-inf], [inf], False, False),
        ([inf], [inf], False, True),
    ],
)
def test_compare_tensor(actual, expected, equal_nan, passes):
    assert utils.compare_tensor(np.array(actual), np.array(expected), 1, 1, equal_nan) is passes


def test_compare_tensor_reports_on_stderr(capsys):
    assert not utils.compare_tensor(np.array([[1, 2.5], [9, 4]]), np.array([[1, 2], [3, 4]]))
    out, err = capsys.readouterr()
    assert not out
    assert "2 of 4 elements differ" in err
    assert "[1, 0]: 9, where 3 is expected" in err


def test_random_gaussian():
    sample = utils.random_gaussian((200, 100), miu=1, sigma=2, epsilon=0.01, seed=3)
    assert_array_equal(sample, utils.random_gaussian([200, 100], 1, 2, 0.01, 3))
    assert (sample.mean(), sample.std()) == pytest.approx((1, 2), abs=0.05)
    assert abs(sample).min() == 0.01


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("valid", ([0, 0, 0, 0], [55, 55])),
        ("SAME", ([0, 1, 0, 1], [56, 56])),
        ((1, 0, 2, 3), ([1, 0, 2, 3], [56, 58])),
    ],
)
def test_cal_pad_shapes_by_strategy(strategy, expected):
    assert (
        utils.cal_pad_shapes_by_strategy((32, 4, 112, 112, 16), (3, 3), (2, 2), strategy)
        == expected
    )
