"""ONNX's own node tests, for the operators in the table.

    python -m tests.tools.models.node_tests [OPERATOR ...]

An input that decides a shape, such as Reshape's second, is given as an initialiser, as models do.
One of a type such as float8 is given as its bits, as the manual says.
"""

import sys
import warnings
from collections import Counter

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import opkiln
from opkiln.tools.models.onnx import operators, table, values  # noqa: F401

NAMES = sorted({*table.OPERATORS, *table.BY_DEFINITION, *table.STRUCTURAL})
# Beyond those that the table marks as fixed.
DECIDING = {"Range": [0], "If": [0], "CenterCropPad": [1]}


def cases():
    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases(None)
    return [
        case
        for case in found
        if len(case.model.graph.node) == 1 and "_expanded" not in case.name
        if operator_of(case) in NAMES and not case.model.graph.node[0].domain
    ]


def operator_of(case):
    return case.model.graph.node[0].op_type


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def verdict(case):
    """Return "passed" or "refused", and why. A wrong result or a raw error is raised."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    (node,), (given, expected) = model.graph.node, case.data_sets[0]
    forms = table.forms(table.OPERATORS.get(node.op_type, lambda: None), len(node.input))
    places = [i for i, form in enumerate(forms) if form is values.fixed]
    fixed = {node.input[i] for i in places + DECIDING.get(node.op_type, [])}
    arrays = []
    for declared, value in zip(model.graph.input, map(as_array, given), strict=True):
        if declared.name in fixed:
            model.graph.initializer.append(numpy_helper.from_array(np.array(value), declared.name))
        else:
            array = np.array(value) if isinstance(value, np.generic) else value
            is_coded = isinstance(array, np.ndarray) and values.is_coded(array.dtype)
            arrays.append(array.view("uint8") if is_coded else array)
    try:
        kernel = opkiln.from_onnx(model)
    except opkiln.Error as error:
        return "refused", str(error).splitlines()[-1].strip()
    results = kernel(*arrays)
    results = results if isinstance(results, tuple) else (results,)
    for result, wanted in zip(results, map(as_array, expected), strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        rtol = 2**-6 if wanted.dtype.name == "bfloat16" else case.rtol  # as ONNX's runner has it
        if "float" in wanted.dtype.name:
            np.testing.assert_allclose(result.astype(float), wanted.astype(float), rtol, case.atol)
        else:
            np.testing.assert_array_equal(result, wanted)
    return "passed", ""


def main(names):
    counts = Counter()
    for case in cases():
        if not names or operator_of(case) in names:
            try:
                outcome, why = verdict(case)
            except Exception as error:
                outcome, why = "failed", " ".join(f"{type(error).__name__}: {error}".split())[:300]
            counts[outcome] += 1
            if why:
                print(f"{case.name} {outcome}: {why}", flush=True)
    print(f"{len(NAMES)} operators:", dict(counts))
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
