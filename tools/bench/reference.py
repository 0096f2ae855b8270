"""Seeded inputs for a row, and its results in float64."""

import zlib
from collections.abc import Sequence

import numpy as np

from opkiln.dsl.dtypes import FLOATS, numpy_dtype
from opkiln.dsl.evaluator import Evaluator
from opkiln.dsl.te.trace import trace
from opkiln.tools.bench import subject
from opkiln.tools.bench.peers import PEERS
from opkiln.tools.bench.rows import Row


def arrays_of(row: Row) -> list[np.ndarray]:
    """Return the inputs, then in training a head for each output."""
    specs = zip(*subject.arguments_of(row, row.shapes), strict=True)
    rng = np.random.default_rng(zlib.crc32(row.name.encode()))
    return [
        rng.uniform(*row.ranges[position], shape).astype(numpy_dtype(dtype))
        if position in row.ranges
        else rng.standard_normal(shape, np.float32).astype(numpy_dtype(dtype))
        for position, (shape, dtype) in enumerate(specs)
    ]


def expected(row: Row, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the row's results from PyTorch, or without it from the slower evaluator."""
    results = _evaluated(row, arrays) if PEERS["torch"].missing else _from_torch(row, arrays)
    return [r.astype(np.float32) if r.dtype.kind == "f" else r for r in results]


def _from_torch(row: Row, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    import torch

    from opkiln.tools.bench import torch_forms

    wide = [array.astype(np.float64) if array.dtype.name in FLOATS else array for array in arrays]
    forward, tensors = (
        torch_forms.form_of(row, for_reference=True),
        list(map(torch.from_numpy, wide)),
    )
    return [t.numpy() for t in torch_forms.step(forward, tensors, len(row.shapes))()]


def _evaluated(row: Row, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    shapes, dtypes = [array.shape for array in arrays], [array.dtype for array in arrays]
    declaration = trace(subject.step_of(row), shapes, dtypes, row.attrs)
    evaluator = Evaluator(declaration.inputs, declaration.outputs)
    return [estimate.values for estimate in evaluator.estimates(arrays)]
