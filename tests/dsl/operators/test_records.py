"""Every operator against PyTorch in float64, as its record says."""

import numpy as np
import pytest
import torch

import opkiln
from opkiln import ops
from opkiln.dsl.dtypes import FLOATS, numpy_dtype
from opkiln.dsl.evaluator import evaluate
from opkiln.dsl.te.trace import trace
from tests.dsl.operators import oracles
from tests.dsl.operators.records import RECORDS
from tests.target import build, run

# Relative to an element, and to the largest element. A half type rounds once.
TOLERANCES = {
    "float16": (2**-11, 2e-6),
    "bfloat16": (2**-8, 2e-6),
    "float32": (0, 2e-6),
    "float64": (0, 1e-14),
}


def each(field):
    pairs = [(record, item) for record in RECORDS for item in getattr(record, field)]
    ids = [f"{record.name}-{item}" for record, item in pairs]
    return pytest.mark.parametrize(("record", "sample"), pairs, ids=ids)


def records(wanted):
    return pytest.mark.parametrize("record", list(filter(wanted, RECORDS)), ids=lambda r: r.name)


def arrays_for(record, sample, dtype="float32", ties=False):
    rng = np.random.default_rng(0)
    arrays = [np.asarray(rng.standard_normal(shape)) for shape in sample.shapes]
    if ties or dtype not in FLOATS:
        arrays = [np.rint(2 * array) for array in arrays]
    arrays = [np.asarray(array).astype(numpy_dtype(dtype)) for array in arrays]
    return list(record.prepare(*arrays, **sample.attrs)) if record.prepare else arrays


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def to_torch(array, dtype):
    if array.dtype != numpy_dtype(dtype):
        return torch.tensor(array)
    return torch.tensor(array.astype("float64"), requires_grad=True)


def reference(record, sample, arrays):
    tensors = [to_torch(array, arrays[0].dtype.name) for array in arrays]
    return tensors, as_tuple(record.reference(*tensors, **sample.attrs))


def assert_matches(actual, expected, dtype):
    for result, tensor in zip(as_tuple(actual), expected, strict=True):
        wanted = tensor.detach().numpy()
        rtol, share = TOLERANCES.get(dtype, (0, 0)) if tensor.is_floating_point() else (0, 0)
        atol = share * np.abs(wanted[np.isfinite(wanted)]).max(initial=0) + 2**-25 * (
            dtype == "float16"
        )
        assert result.shape == wanted.shape
        np.testing.assert_allclose(result.astype("float64"), wanted, rtol=rtol, atol=atol)


def assert_trains(record, sample, arrays, shapes=None):
    """Values and, from the same kernel, the gradient of every floating input."""
    fn, dtype = getattr(ops, record.name), arrays[0].dtype.name
    tensors, outputs = reference(record, sample, arrays)
    shapes, expected = list(shapes or sample.shapes), list(outputs)
    if record.differentiable and dtype in FLOATS:
        wrt = tuple(i for i, tensor in enumerate(tensors) if tensor.requires_grad)
        head = np.random.default_rng(1).standard_normal(tuple(outputs[0].shape))
        head = np.asarray(head).astype(numpy_dtype(dtype))
        expected += torch.autograd.grad(
            outputs[0], [tensors[i] for i in wrt], to_torch(head, dtype)
        )
        is_static = shapes == list(sample.shapes)
        shapes.append(head.shape if is_static else [f"head{i}" for i in range(head.ndim)])
        fn, arrays = opkiln.value_and_grad(fn, wrt), [*arrays, head]
    results = as_tuple(build(fn, shapes, [a.dtype for a in arrays], **sample.attrs)(*arrays))
    assert_matches(results, expected, dtype)
    for result, tensor in zip(results, expected, strict=True):
        index_type = "int64" if record.name.startswith("arg") else "int32"
        assert result.dtype.name == (dtype if tensor.is_floating_point() else index_type)


def test_every_operator_has_a_record():
    # The others are names for notation, which OpInfo's samples test. `scan` has test_scans.py.
    own = [name for name in ops.__all__ if not getattr(ops, name).__doc__.startswith("PyTorch's")]
    assert sorted(record.name for record in RECORDS) == sorted(
        {*own} - {"compute", "constant", "scan"}
    )


@each("samples")
@pytest.mark.parametrize("ties", [False, True], ids=["gaussian", "ties"])
def test_formula_holds_with_every_dimension_unknown(record, sample, ties):
    arrays = arrays_for(record, sample, "float64", ties)
    declaration = trace(
        getattr(ops, record.name), named(sample.shapes), [a.dtype for a in arrays], sample.attrs
    )
    results = evaluate(declaration.inputs, declaration.outputs, arrays)
    assert_matches(results, reference(record, sample, arrays)[1], "float64")


def named(shapes):
    """A run-time dimension for each extent but 1, which may broadcast."""
    return [
        tuple(1 if extent == 1 else f"d{i}_{j}" for j, extent in enumerate(shape))
        for i, shape in enumerate(shapes)
    ]


@each("samples")
def test_values_and_gradients(record, sample):
    assert_trains(record, sample, arrays_for(record, sample))


@records(lambda record: "max" in record.name or "min" in record.name)
def test_ties(record):
    sample = record.samples[0]
    assert_trains(record, sample, arrays_for(record, sample, ties=True))


@records(lambda record: record.every_dtype)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_floating_dtypes(record, dtype):
    assert_trains(record, record.samples[0], arrays_for(record, record.samples[0], dtype))


@records(lambda record: record.integers)
def test_integers(record):
    assert_trains(record, record.samples[0], arrays_for(record, record.samples[0], "int32"))


@records(lambda record: record.every_dtype)
def test_run_time_dimensions(record):
    sample = record.samples[0]
    assert_trains(record, sample, arrays_for(record, sample), named(sample.shapes))


@records(lambda record: record.layouts)
@pytest.mark.parametrize("layout", ["NHWC", "NC1HWC0"])
def test_layouts(record, layout):
    def arrange(image):
        return image.movedim(1, -1) if layout == "NHWC" else oracles.to_blocks(image, 2)

    sample = record.samples[0]
    tensors, outputs = reference(record, sample, arrays_for(record, sample))
    images = 2 if layout == "NHWC" else 1  # weights move only for NHWC
    moved = [arrange(t) if i < images else t for i, t in enumerate(tensors)]
    arrays = [tensor.detach().float().numpy() for tensor in moved]
    fn, expected = getattr(ops, record.name), [arrange(output) for output in outputs]
    if record.every_dtype:
        head = torch.randn(expected[0].shape, generator=torch.Generator().manual_seed(0))
        (dx,) = torch.autograd.grad(expected[0], tensors[0], head.double())
        fn, arrays, expected = opkiln.value_and_grad(fn), [*arrays, head], [*expected, arrange(dx)]
    assert_matches(run(fn, *arrays, **sample.attrs, layout=layout), expected, "float32")


@each("refusals")
def test_bad_input_is_refused_by_name(record, sample):
    with pytest.raises(opkiln.Error, match=sample.message) as caught:
        build(getattr(ops, record.name), sample.shapes, sample.dtypes, **sample.attrs)
    assert isinstance(caught.value, ValueError | TypeError)


@pytest.mark.parametrize(
    ("name", "shapes", "attrs", "message"),
    [
        ("max_pool2d", [(1, 1, 2, 2)], {"kernel": 3}, "larger than the padded input"),
        ("conv2d", [(1, 4, 3, 3), (2, 3, 2, 2)], {}, "channels"),
        ("matmul", [(2, 3), (4, 5)], {}, "inner sizes"),
        ("max", [(2, 0)], {"axis": 1}, "must not be empty"),
    ],
)
def test_bad_run_time_dimensions_are_refused_at_the_call(name, shapes, attrs, message):
    kernel = build(getattr(ops, name), named(shapes), **attrs)
    with pytest.raises(opkiln.Error, match=message):
        kernel(*(np.zeros(shape, "float32") for shape in shapes))
