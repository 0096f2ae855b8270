"""Small ONNX models, written as text, and what ONNX Runtime makes of them."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype("float32")


def model_of(text, opset=18, **weights):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1]>\n'
    model = onnx.parser.parse_model(header + text)
    arrays = (numpy_helper.from_array(np.array(values), name) for name, values in weights.items())
    model.graph.initializer.extend(arrays)
    return model


def expected(model, *arrays):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    return session.run(None, {x.name: a for x, a in zip(session.get_inputs(), arrays, strict=True)})


def assert_same(results, wanted, tolerance=1e-5):
    results = results if isinstance(results, tuple) else (results,)
    for result, value in zip(results, wanted, strict=True):
        result, value = np.asarray(result), np.asarray(value)
        assert (result.shape, result.dtype) == (value.shape, value.dtype)
        np.testing.assert_allclose(result, value, tolerance, tolerance)
