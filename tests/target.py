"""The target that the operator, TOPI, semantics and random-program tests build for."""

import os

import numpy as np

import opkiln

TARGET = os.environ.get("OPKILN_TEST_TARGET", "llvm")


def build(fn, shapes, dtypes="float32", **attrs):
    return opkiln.build(fn, shapes, dtypes, attrs=attrs, target=TARGET)


def run(fn, *arrays, **attrs):
    """`fn` on `arrays`, through a kernel built for just their shapes."""
    arrays = [np.asarray(array) for array in arrays]
    return build(fn, [a.shape for a in arrays], [a.dtype for a in arrays], **attrs)(*arrays)


def assert_checks(fn, *args, **kwargs):
    """`opkiln.check` passes, having left nothing unchecked."""
    report = opkiln.check(fn, *args, **kwargs, target=TARGET)
    assert all(finding.status == "ok" for finding in report.findings), str(report)
