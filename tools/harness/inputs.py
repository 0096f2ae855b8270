"""The seeded inputs of a case."""

import math
from typing import Any

import numpy as np

from opkiln.dsl.dtypes import FLOATS, numpy_dtype
from opkiln.dsl.errors import ArgumentError
from opkiln.tools.harness.cases import Data, nearest

_NAN_SHARE = 0.02


def make_input(
    label: str, spec: Any, shape: tuple[int, ...], dtype: str, data: Data, rng: np.random.Generator
) -> np.ndarray:
    """Return the array that `spec` asks for: "random", "arange", {low, high}, or its values."""
    if isinstance(spec, str):
        if spec.lower() == "random":
            return random_array(shape, dtype, data, rng)
        if spec.lower() != "arange":
            raise ArgumentError(f"{label} is {spec!r}{nearest(spec, ('random', 'arange'))}")
        values = np.arange(math.prod(shape)).reshape(shape)
    elif isinstance(spec, dict):
        values = _within(label, spec, shape, dtype, rng)
    else:
        values = literal(label, spec, shape)
    return np.asarray(values).astype(numpy_dtype(dtype))


def random_array(
    shape: tuple[int, ...], dtype: str, data: Data, rng: np.random.Generator
) -> np.ndarray:
    if dtype not in FLOATS or data == "integers":
        signed = dtype in FLOATS or dtype.startswith("int")
        values = rng.integers(-3 if signed else 0, 2 if dtype == "bool" else 4, shape, np.int8)
        return np.asarray(values).astype(numpy_dtype(dtype))
    normal = np.asarray(
        rng.standard_normal(shape, np.float64 if dtype == "float64" else np.float32)
    )
    if data == "relu":
        np.maximum(normal, 0, out=normal)
    if data == "nan" and normal.size:
        # Few enough to leave most results finite.
        count = min(8, math.ceil(_NAN_SHARE * normal.size))
        normal.flat[rng.integers(0, normal.size, count)] = np.nan
    return normal.astype(numpy_dtype(dtype), copy=False)


def literal(label: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return values from a case file: nested as `shape` is, flat, or one number for all."""
    try:
        values = np.asarray(value)
    except ValueError:
        raise ArgumentError(f"{label} has rows of unequal length") from None
    if values.dtype.kind not in "biuf":
        raise ArgumentError(f"{label} must hold numbers only")
    if values.ndim == 0:
        return np.full(shape, values)
    if values.shape not in (shape, (math.prod(shape),)):
        raise ArgumentError(f"{label} has shape {values.shape}; it must be {shape}")
    return values.reshape(shape)


def _within(
    label: str, spec: dict[str, Any], shape: tuple[int, ...], dtype: str, rng: np.random.Generator
) -> Any:
    kinds = (int, float) if dtype in FLOATS else (int,)
    low, high = spec.get("low", 0), spec.get("high", 0)
    is_range = set(spec) == {"low", "high"} and type(low) in kinds and type(high) in kinds
    if not is_range or not 0 < high - low < math.inf:
        raise ArgumentError(
            f"{label} is {spec!r}; write a range of {dtype} as {{ low = 0, high = 10 }}"
        )
    return rng.uniform(low, high, shape) if dtype in FLOATS else rng.integers(low, high, shape)
