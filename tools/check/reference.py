"""Call a user's reference, which is written for NumPy or for PyTorch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.evaluator.values import held_as, rounding_error, working_type
from opkiln.dsl.te.trace import name_of
from opkiln.tools.measure.comparison import as_tuple, typical_size
from opkiln.tools.runtime.arrays import is_torch

_ROUNDINGS = 64


def call_reference(
    reference: Callable[..., Any],
    arrays: Sequence[np.ndarray],
    attrs: Mapping[str, Any],
    count: int,
) -> list[np.ndarray]:
    """Return the `count` results of `reference` on copies of `arrays`, with floats in float64."""
    with np.errstate(all="ignore"):
        results = as_tuple(reference(*(a.astype(held_as(a.dtype.name)) for a in arrays), **attrs))
    if len(results) != count or any(result is None for result in results):
        given = sum(result is not None for result in results)
        raise ArgumentError(
            f"the reference {name_of(reference)} returned {given} arrays; it must return {count}"
        )
    return [np.asarray(result) for result in results]


def on_tensors(reference: Callable[..., Any], dtypes: Sequence[str]) -> Callable[..., Any]:
    """Return a reference that is written for PyTorch as one of NumPy arrays."""
    import torch

    @functools.wraps(reference, updated=())
    def on_arrays(*arrays: np.ndarray, **attrs: Any) -> list[Any]:
        try:
            results = reference(*map(torch.tensor, arrays), **attrs)
        except RuntimeError:  # it may hold tensors that do not mix with float64
            pairs = zip(arrays, dtypes, strict=True)
            results = reference(*(torch.tensor(a).to(getattr(torch, d)) for a, d in pairs), **attrs)
        return [as_array(result) if is_torch(result) else result for result in as_tuple(results)]

    return on_arrays


def as_array(tensor: Any) -> np.ndarray:
    # NumPy cannot take bfloat16 from PyTorch, and float64 holds every floating type.
    plain = tensor.detach().cpu()
    return (plain.double() if plain.is_floating_point() else plain).numpy()


def typical_error(expected: np.ndarray, dtype: str) -> np.ndarray:
    """Return the error to allow where the evaluator cannot follow the arithmetic."""
    if dtype not in FLOATS:
        return np.zeros(expected.shape)
    return rounding_error(
        np.abs(expected) + typical_size(expected), working_type(dtype), _ROUNDINGS
    )
