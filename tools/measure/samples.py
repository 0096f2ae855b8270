"""Seeded inputs for a declaration of which only the shapes are known."""

from collections.abc import Sequence

import numpy as np

from opkiln.dsl.dtypes import FLOATS, numpy_dtype
from opkiln.dsl.errors import OutOfRangeError
from opkiln.dsl.evaluator import Evaluator
from opkiln.dsl.te.trace import Shape

# Tried in turn where Gaussian data leaves the domain of a logarithm, a root or an inverse.
_RANGES = ((0.5, 1.5), (0.1, 0.9), (1.1, 2.0))
# For run-time dimensions: odd, so that a tail shows, and distinct, so that a mix-up does.
_SIZES = (13, 11, 9, 7, 5, 3)


def concrete(shapes: Sequence[Shape]) -> list[tuple[int, ...]]:
    """Return `shapes`, with a size in place of each run-time dimension."""
    names = dict.fromkeys(e for shape in shapes for e in shape if isinstance(e, str))
    sizes = {name: _SIZES[i % len(_SIZES)] for i, name in enumerate(names)}
    return [tuple(sizes[e] if isinstance(e, str) else e for e in shape) for shape in shapes]


def sample_inputs(
    evaluator: Evaluator | None,
    shapes: Sequence[tuple[int, ...]],
    dtypes: Sequence[str],
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Return inputs on which as many outputs as possible are finite."""
    # An integer is likely an index, and one below every leading extent is likely valid.
    extents = [
        e for s, d in zip(shapes, dtypes, strict=True) if d in FLOATS for e in s[:2] if e > 1
    ]
    limit = min([*extents, 8])
    candidates = []
    for bounds in (None, *_RANGES):
        arrays = [_sample(s, d, bounds, limit, rng) for s, d in zip(shapes, dtypes, strict=True)]
        try:
            outputs = evaluator.values(arrays) if evaluator else []
        except OutOfRangeError as error:
            refusal = error
            continue
        undefined = sum(np.count_nonzero(~np.isfinite(output)) for output in outputs)
        if not undefined:
            return arrays
        candidates.append((undefined, arrays))
    if not candidates:
        raise OutOfRangeError(f"on random inputs, {refusal}; give check valid ones as inputs=")
    return min(candidates, key=lambda candidate: candidate[0])[1]


def gaussian(shape: tuple[int, ...], dtype: str, rng: np.random.Generator) -> np.ndarray:
    return np.asarray(rng.standard_normal(shape)).astype(numpy_dtype(dtype))


def _sample(
    shape: tuple[int, ...],
    dtype: str,
    bounds: tuple[float, float] | None,
    limit: int,
    rng: np.random.Generator,
) -> np.ndarray:
    if dtype not in FLOATS:
        return rng.integers(0, 2 if dtype == "bool" else limit, shape).astype(numpy_dtype(dtype))
    if bounds is None:
        return gaussian(shape, dtype, rng)
    return np.asarray(rng.uniform(*bounds, shape)).astype(numpy_dtype(dtype))
