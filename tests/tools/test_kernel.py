import copy
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import te

import opkiln


def scaled_sum(a, b, scale=2.0):
    return te.compute(a.shape, lambda *i: a(*i) * scale + b(*i))


def both_signs(x):
    return te.compute(x.shape, lambda *i: x(*i) + 0.5), te.compute(x.shape, lambda *i: -x(*i))


def times(x, factor):
    return te.compute(x.shape, lambda i: x[i] * factor())


@pytest.fixture(scope="module")
def kernel():
    return opkiln.build(scaled_sum, [("n", 37), ("n", 37)])


def numbers(*shape):
    return np.random.default_rng(0).integers(-99, 99, shape).astype(np.float32)


def misaligned(array, offset):
    raw = np.zeros(array.nbytes + 128, np.uint8)
    moved = np.ndarray(array.shape, array.dtype, raw, -raw.ctypes.data % 64 + offset)
    moved[...] = array
    return moved


def read_only(array):
    array.flags.writeable = False
    return array


ARRAYS = {
    "element-aligned": lambda: misaligned(numbers(5, 37), 4),
    "byte-aligned": lambda: misaligned(numbers(5, 37), 1),
    "strided": lambda: numbers(10, 111)[::2, ::3],
    "reversed": lambda: numbers(5, 37)[::-1, ::-1],
    "transposed": lambda: numbers(37, 5).T,
    "byte-swapped": lambda: numbers(5, 37).astype(">f4"),
    "empty": lambda: numbers(0, 37),
    "large": lambda: numbers(3000, 37),
    "subclass": lambda: numbers(5, 37).view(np.recarray),
}
READ_ONLY = {
    "broadcast": lambda: np.broadcast_to(numbers(37), (5, 37)),
    "read-only": lambda: read_only(numbers(5, 37)),
}


@pytest.mark.parametrize("make", (ARRAYS | READ_ONLY).values(), ids=ARRAYS | READ_ONLY)
def test_any_array_is_an_input(kernel, make):
    a = make()
    before, b = a.copy(), np.ones(a.shape, np.float32)
    # Plain arrays of the same shape come between, since they take a shorter path.
    for given in (a, np.array(before, np.float32, order="C"), a, a):
        result = kernel(given, b)
        assert type(result) is np.ndarray
        assert result.dtype == np.float32
        assert np.array_equal(result, 2 * before + 1)
    assert np.array_equal(a, before)


@pytest.mark.parametrize("make", ARRAYS.values(), ids=ARRAYS)
def test_any_writeable_array_is_an_output(kernel, make):
    out = make()
    a = numbers(*out.shape)
    assert kernel(a, a, out=out) is out
    assert np.array_equal(out, 3 * a)


def test_an_array_of_another_library_comes_in_by_dlpack(kernel):
    a = numbers(2, 37)
    assert np.array_equal(kernel(tvm.runtime.tensor(a), a), 3 * a)


def test_results_never_share_memory(kernel):
    a = numbers(3000, 37)
    results = [kernel(a, np.full_like(a, i))[1:] for i in range(4)]
    for i, result in enumerate(results):
        assert np.array_equal(result, 2 * a[1:] + i)


def test_out_may_interleave_with_an_input_but_not_overlap_it(kernel):
    block = numbers(8, 37)
    expected = 3 * block[::2]
    assert np.array_equal(kernel(block[::2], block[::2], out=block[1::2]), expected)
    with pytest.raises(ValueError, match="out overlaps b"):
        kernel(numbers(4, 37), block[:4], out=block[3:7])


@pytest.mark.parametrize(
    ("out", "kind", "message"),
    [
        (read_only(numbers(2, 37)), ValueError, "out is read-only"),
        (numbers(3, 37), ValueError, r"out has shape \(3, 37\); it must be \(2, 37\)"),
        (np.zeros((2, 37)), TypeError, "out has dtype float64"),
        (np.ndarray((2, 37), "f4", numbers(99), 0, (4, 4)), ValueError, "overlap each other"),
        (3, TypeError, "must be a NumPy array"),
        ([numbers(2, 37)] * 2, ValueError, "out has 2 arrays"),
    ],
)
def test_bad_out(kernel, out, kind, message):
    with pytest.raises(kind, match=message) as caught:
        kernel(numbers(2, 37), numbers(2, 37), out=out)
    assert isinstance(caught.value, opkiln.Error)


@pytest.mark.parametrize(
    ("arrays", "kind", "message"),
    [
        ([numbers(2, 37)], TypeError, r"takes 2 arrays \(a, b\), but got 1"),
        ([numbers(2, 36)] * 2, ValueError, r"a has shape \(2, 36\); it must be \('n', 37\)"),
        ([numbers(37)] * 2, ValueError, r"a has shape \(37,\)"),
        ([numbers(2, 37), numbers(3, 37)], ValueError, "'n' is 2 as in a"),
        ([numbers(2, 37), np.ones((2, 37))], TypeError, "b has dtype float64; .* for float32"),
        ([numbers(2, 37), [[1.0] * 37] * 2], TypeError, "b is a list"),
        ([numbers(2, 37), None], TypeError, "b is a NoneType"),
        ([np.ma.array(numbers(2, 37))] * 2, TypeError, "masked"),
    ],
)
def test_bad_inputs(kernel, arrays, kind, message):
    kernel(numbers(2, 37), numbers(2, 37))
    with pytest.raises(kind, match=message) as caught:
        kernel(*arrays)
    assert isinstance(caught.value, opkiln.Error)


def test_several_outputs():
    kernel, x = opkiln.build(both_signs, [(5,)]), numbers(5)
    for out in (None, None, [np.empty_like(x), np.empty_like(x)]):
        results = kernel(x, out=out)
        assert type(results) is tuple
        assert np.array_equal(results, [x + 0.5, -x])
    with pytest.raises(opkiln.Error, match=r"out\[1\] overlaps out\[0\]"):
        kernel(x, out=[np.empty_like(x)] * 2)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_no_axes_and_every_float(dtype):
    result = opkiln.build(scaled_sum, [(), ()], dtype, attrs={"scale": 2})(np.array(1.5, dtype), 4)
    assert (result.shape, result.dtype, float(result)) == ((), dtype, 7)


def test_a_scalar_takes_a_number_that_fits():
    kernel, x = opkiln.build(times, [(3,), ()], "int8"), np.arange(3, dtype=np.int8)
    assert np.array_equal(kernel(x, 5), [0, 5, 10])
    assert np.array_equal(kernel(x, np.int64(-2)), [0, -2, -4])
    with pytest.raises(opkiln.Error, match="300, which does not fit int8"):
        kernel(x, 300)
    with pytest.raises(opkiln.Error, match=r"factor is 1\.5; the kernel was built for int8"):
        kernel(x, 1.5)


def test_a_kernel_is_shared_by_copies_and_refuses_to_be_pickled():
    kernel = opkiln.build(opkiln.ops.softmax, [(2, 3)])
    assert copy.copy(kernel) is kernel
    assert copy.deepcopy({"layer": kernel})["layer"] is kernel
    with pytest.raises(opkiln.Error, match="build it in the other process"):
        pickle.dumps(kernel)


def repeated(kernel, *arrays):
    """Call until the kernel no longer goes through Python for such arrays."""
    for _ in range(3):
        result = kernel(*arrays)
    assert kernel._latest_known.native(arrays)
    return result


@pytest.mark.parametrize("make", [*ARRAYS.values(), *READ_ONLY.values()], ids=[*ARRAYS, *READ_ONLY])
def test_a_repeated_call_notices_any_other_array(kernel, make):
    other = make()
    usual = np.ones(other.shape if other.shape[0] == 5 else (5, 37), np.float32)
    repeated(kernel, usual, usual)
    np.testing.assert_array_equal(kernel(np.ones(other.shape, np.float32), other), other + 2)


@pytest.mark.parametrize(
    "others",
    [[], [numbers(5, 37).view(np.int32)], [numbers(5, 37, 1)], [numbers(37, 5)], [None], [3.0] * 2],
)
def test_a_repeated_call_still_refuses(kernel, others):
    repeated(kernel, numbers(5, 37), numbers(5, 37))
    with pytest.raises(opkiln.Error):
        kernel(numbers(5, 37), *others)


def test_a_repeated_call_with_constants_and_a_workspace_keeps_no_reference():
    def layers(x, w):
        hidden = x @ w
        return hidden.sum(0), hidden.amax(1)

    x, w = numbers(24, 40), numbers(40, 48)
    kernel = opkiln.build(layers, [x.shape, w.shape], constants={1: w})
    held = sys.getrefcount(x)
    sums, peaks = repeated(kernel, x)
    assert kernel.workspace_bytes and sys.getrefcount(x) == held
    np.testing.assert_array_equal(sums, (x @ w).sum(0))
    np.testing.assert_array_equal(peaks, (x @ w).max(1))
    gone = weakref.ref(sums)
    del sums
    assert gone() is None


def test_repeated_calls_on_several_threads_share_no_workspace():
    def layers(x):
        return (x @ x.T) @ x

    inputs = [np.full((48, 48), i, np.float32) for i in range(4)]
    kernel = opkiln.build(layers, [(48, 48)])
    repeated(kernel, inputs[0])
    assert 0 < kernel.workspace_bytes <= 64 << 10

    def always_right(x):
        return all((kernel(x) == 48 * 48 * x[0, 0] ** 3).all() for _ in range(2000))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(always_right, inputs))


def test_a_repeated_call_passes_on_a_lack_of_memory(kernel):
    def failing():
        raise MemoryError

    arrays = numbers(5, 37), numbers(5, 37)
    repeated(kernel, *arrays)
    with pytest.raises(MemoryError):
        kernel._latest_known.prepared.on_arrays(arrays, [failing])(arrays)
