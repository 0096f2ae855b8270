import numpy as np
import pytest
from numpy.testing import assert_allclose

from opkiln.dsl.evaluator import Evaluator
from opkiln.dsl.te.trace import trace
from opkiln.tools.bench import reference, rows
from opkiln.tools.bench.metaschedule.declarations import BY_ROW


@pytest.mark.parametrize("row", rows.select([], [], list(BY_ROW)), ids=lambda row: row.name)
def test_metaschedule_is_given_the_rows_own_operator(row):
    small = [(2, 4, 8, 8), (5, 4, 3, 3), (5,)][: len(row.shapes)]
    row = row.model_copy(update={"shapes": small})
    arrays = reference.arrays_of(row)
    declaration = trace(BY_ROW[row.name], [array.shape for array in arrays])
    results = Evaluator(declaration.inputs, declaration.outputs).values(arrays)
    for result, expected in zip(results, reference.expected(row, arrays), strict=True):
        assert_allclose(result.astype(np.float32), expected, rtol=1e-6, atol=1e-6)
