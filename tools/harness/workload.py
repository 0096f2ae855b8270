"""A case workload concrete: the function to build, its inputs, and its expected results."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, get_args

import numpy as np

from opkiln.dsl.dtypes import FLOATS, numpy_dtype
from opkiln.dsl.errors import ArgumentError, UnsupportedError
from opkiln.dsl.evaluator import Estimate, Evaluator
from opkiln.dsl.process import cached_property
from opkiln.dsl.te.trace import check_dtypes, trace
from opkiln.tools.check.reference import call_reference, typical_error
from opkiln.tools.gradients import value_and_grad
from opkiln.tools.harness import references, tolerances
from opkiln.tools.harness.cases import Case, Data
from opkiln.tools.harness.inputs import literal, make_input, random_array
from opkiln.tools.harness.names import find_function, find_operator
from opkiln.tools.jit.backward import floating_positions, with_heads
from opkiln.tools.measure.comparison import (
    as_tuple,
    derived_tolerance,
    fixed_tolerance,
    typical_size,
)

# Whole numbers up to this are exact in float32, with room for larger partial sums.
_EXACT_LIMIT = 2**20


class Workload:
    def __init__(self, case: Case) -> None:
        self.case, count = case, len(case.shapes)
        self.fn = find_operator(case.op, case.file.parent, case.attrs)
        for key in ("inputs", "build_shapes"):
            if (value := getattr(case, key)) is not None and len(value) != count:
                raise ArgumentError(f"{key} has {len(value)} entries; it needs {count}, as shapes")
        if any(position >= count for position in case.constants):
            raise ArgumentError(f"constants is {case.constants}; there are only {count} inputs")
        self.shapes = [tuple(shape) for shape in case.shapes]
        self.dtypes = list(check_dtypes(case.dtype if case.dtype[1:] else case.dtype[0], count))
        self.forward = self.declaration = trace(self.fn, self.shapes, self.dtypes, case.attrs)
        self.wrt = floating_positions(self.dtypes)
        if case.step == "train":
            self.shapes, self.dtypes = with_heads(self.forward, self.shapes)
            self.fn = value_and_grad(self.fn, self.wrt)
            self.declaration = trace(self.fn, self.shapes, self.dtypes, case.attrs)
        self.build_shapes = [*(case.build_shapes or case.shapes), *self.shapes[count:]]
        self.outputs = [
            (tuple(map(int, output.shape)), numpy_dtype(str(output.dtype)))
            for output in self.declaration.outputs
        ]
        self.reference = self._function("reference") or references.REFERENCES.get(
            (case.op, case.step)
        )
        self._specs = case.inputs or ["random"] * count

    @cached_property
    def evaluator(self) -> Evaluator | None:
        try:
            return Evaluator(self.declaration.inputs, self.declaration.outputs)
        except UnsupportedError:
            if self.reference is None and self.case.expect is None:
                raise
            return None

    @property
    def data_kinds(self) -> Sequence[Data]:
        """The kinds of data to run on."""
        if self.case.data:
            return self.case.data
        if not any(isinstance(spec, str) and spec.lower() == "random" for spec in self._specs):
            return ["gaussian"]
        # What a NaN does to a gradient is a convention, on which references differ.
        return [kind for kind in get_args(Data) if kind != "nan" or self.case.step == "forward"]

    def inputs(self, data: Data, seed: int) -> list[np.ndarray]:
        """Return the inputs, then the heads. They depend on nothing but the seed and the case."""
        rng = np.random.default_rng([seed, zlib.crc32(f"{self.case.name}/{data}".encode())])
        # Only the first input has zeros or NaNs: in a weight or a head they would hide faults.
        others: Data = "integers" if data == "integers" else "gaussian"
        arrays = [
            make_input(f"inputs[{i}]", spec, self.shapes[i], self.dtypes[i], kind, rng)
            for i, spec in enumerate(self._specs)
            for kind in [others if i else data]
        ]
        if prepare := self._function("prepare"):
            arrays = self._prepared(as_tuple(prepare(*arrays, **self.case.attrs)))
        elif self.case.op == "maxpool_grad":
            arrays[1] = references.pooled_for_grad(arrays[0], **self.case.attrs)
        heads = list(zip(self.shapes, self.dtypes, strict=True))[len(arrays) :]
        return arrays + [random_array(shape, dtype, others, rng) for shape, dtype in heads]

    def expectations(self, arrays: Sequence[np.ndarray]) -> list[tuple[np.ndarray, Any]]:
        """Return each output's expected values and the error allowed."""
        estimates = functools.cache(lambda: self.evaluator and self.evaluator.estimates(arrays))
        if self.reference is not None:
            expected = call_reference(self.reference, arrays, self.case.attrs, len(self.outputs))
        else:
            expected = [estimate.values for estimate in estimates() or ()]
        if self.case.expect is not None:
            expected[:1] = [literal("expect", self.case.expect, self.outputs[0][0])]
        is_exact = (
            self.evaluator is not None
            and self.evaluator.keeps_whole_numbers
            and all(map(_is_small_and_whole, [*arrays, *expected]))
        )
        expectations: list[tuple[np.ndarray, Any]] = []
        for position, values in enumerate(expected):
            shape, dtype = self.outputs[position]
            if values.shape != shape:
                expectations.append((values, 0.0))
            elif dtype.name in FLOATS and (own := self.case.tolerance(dtype.name)):
                expectations.append((values, fixed_tolerance(values, *own)))
            elif is_exact:
                expectations.append((values.astype(dtype), 0.0))
            elif self.reference and (row := tolerances.lookup(self.case.op, dtype.name)):
                expectations.append((values, _from_table(values, *self._widened(row, position))))
            else:
                found = estimates()
                estimate = (
                    found[position]._replace(values=values)
                    if found
                    else Estimate(values, typical_error(values, dtype.name))
                )
                expectations.append((values, derived_tolerance(estimate, dtype.name)))
        return expectations

    def _widened(self, row: tuple[float, float], position: int) -> tuple[float, float]:
        """Return `row`, widened for a gradient: it sums windows where the forward step selects."""
        if position < len(self.forward.outputs):
            return row
        return max(row, tolerances.lookup("maxpool_grad", self.outputs[position][1].name) or row)

    def _function(self, key: str) -> Callable[..., Any] | None:
        name = getattr(self.case, key)
        return None if name is None else find_function(key, name, self.case.file.parent)

    def _prepared(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        shapes = [np.shape(array) for array in arrays]
        if shapes != self.shapes[: len(self._specs)]:
            raise ArgumentError(
                f"prepare returned shapes {shapes}; they must be {self.case.shapes}"
            )
        return [np.asarray(a, numpy_dtype(d)) for a, d in zip(arrays, self.dtypes, strict=False)]


def _from_table(expected: np.ndarray, rtol: float, atol: float) -> Any:
    if not rtol and not atol:
        return 0.0
    return fixed_tolerance(expected, rtol, atol * max(1.0, typical_size(expected)))


def _is_small_and_whole(array: np.ndarray) -> bool:
    # The first elements settle it for most arrays.
    parts = (part.astype(np.float64, copy=False) for part in (array.flat[:64], array))
    return all(((np.abs(part) <= _EXACT_LIMIT) & (part == np.rint(part))).all() for part in parts)
