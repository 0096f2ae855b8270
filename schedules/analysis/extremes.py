"""Telling a reducer that finds a maximum or a minimum, whatever else it finds beside that."""

import numpy as np

from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reducer, builtin
from opkiln.dsl.te.reader.reducers import combined, only_compares, probes


def extreme_kind(reducer: Reducer) -> Op | None:
    """Return MAX or MIN if that is the first of the reducer's results."""
    if reducer.kind is not None or not only_compares(reducer):
        return reducer.kind if reducer.kind in (Op.MAX, Op.MIN) else None
    a, b = probes(reducer, 2)
    values = combined(reducer, reducer.results[0], a, b)
    for kind, expected in ((Op.MAX, np.maximum), (Op.MIN, np.minimum)):
        starts_alike = reducer.identity[0] is builtin(kind, reducer.left[0].dtype).identity[0]
        if starts_alike and np.array_equal(values, expected(a[0], b[0]), equal_nan=True):
            return kind
    return None
