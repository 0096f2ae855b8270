"""`opkiln.check`: a kernel against the evaluator, and its gradient against finite differences."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opkiln.dsl.dtypes import FLOATS, numpy_dtype
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from opkiln.dsl.evaluator import Estimate, Evaluator
from opkiln.dsl.evaluator.values import distance, rounding_error
from opkiln.dsl.te.trace import Shape, check_dtypes, check_shapes, name_of, trace
from opkiln.dsl.te.tracing.guards import sizes_at_hand
from opkiln.tools.build import build
from opkiln.tools.check.allowances import allowances, uses_winograd, winograd_error
from opkiln.tools.check.gradient_formulas import check_formulas
from opkiln.tools.check.reference import as_array, call_reference, on_tensors, typical_error
from opkiln.tools.check.report import Finding, Report
from opkiln.tools.gradients import grad
from opkiln.tools.jit.backward import floating_positions, with_heads
from opkiln.tools.jit.modules import frozen
from opkiln.tools.measure.comparison import ANY_FINITE, as_tuple, compare, derived_tolerance
from opkiln.tools.measure.samples import concrete, gaussian, sample_inputs
from opkiln.tools.runtime.arrays import dtype_name, is_torch

_SEED = 0
_STEPWISE_ROUNDINGS = 8


def check(
    fn: Callable[..., Any],
    shapes: Sequence[Sequence[int | str]] | None = None,
    dtypes: Any = "float32",
    *,
    inputs: Sequence[Any] | None = None,
    wrt: int | Sequence[int] | None = None,
    attrs: Mapping[str, Any] | None = None,
    reference: Callable[..., Any] | None = None,
    target: Any = "llvm",
) -> Report:
    """Build `fn` and check its values, and its gradient for each of `wrt` (every floating input).

    Inputs are made from `shapes`, or given as `inputs` where they must be valid. Values are
    compared with `reference(*inputs, **attrs)`, or else with a float64 evaluation of `fn`. With
    torch tensors as inputs, the reference may be written for PyTorch.
    """
    if shapes is None and inputs is None:
        raise ArgumentError("check needs shapes, such as [(2, 3)], or inputs")
    if reference is not None and not callable(reference):
        raise ArgumentTypeError(f"reference is {reference!r}; it must be a function of arrays")
    given = {"wrt": wrt, "attrs": attrs, "target": None if target == "llvm" else target}
    arrays = None if inputs is None else _as_arrays(inputs, dtypes)
    if arrays is not None:
        dtypes = [array.dtype.name for array in arrays]
        shapes = [array.shape for array in arrays] if shapes is None else shapes
    checked = check_shapes(shapes)
    with sizes_at_hand(checked, concrete(checked) if arrays is None else [a.shape for a in arrays]):
        checker = _Checker(frozen(fn), checked, check_dtypes(dtypes, len(checked)), attrs, target)
        values, gradients = checker.check(arrays, wrt, reference, any(map(is_torch, inputs or ())))

    words = [name_of(fn), repr(list(checked))]
    common = checker.dtypes[0] if len(set(checker.dtypes)) == 1 else checker.dtypes
    words.append(repr(common) if inputs is None else "inputs=inputs")
    words += [f"{name}={value!r}" for name, value in given.items() if value is not None]
    words += [f"reference={name_of(reference)}"] if reference else []
    replay = f"opkiln.check({', '.join(words)})"
    return Report(checker.title, (*values, *gradients), replay, outputs=len(values))


class _Checker:
    def __init__(
        self,
        fn: Callable[..., Any],
        shapes: Sequence[Shape],
        dtypes: Sequence[str],
        attrs: Mapping[str, Any] | None,
        target: Any,
    ) -> None:
        self.declaration = trace(fn, shapes, dtypes, attrs)
        self.fn, self.shapes, self.dtypes = fn, list(shapes), list(dtypes)
        self.attrs, self.target = dict(attrs or {}), target
        self.rng = np.random.default_rng(_SEED)

    @property
    def title(self) -> str:
        parameters = (
            f"{tensor.op.name}: {tensor.dtype}[{', '.join(map(str, shape))}]"
            for tensor, shape in zip(self.declaration.inputs, self.shapes, strict=True)
        )
        return f"{name_of(self.fn)}({', '.join(parameters)}) on {self.target}"

    def check(
        self,
        arrays: list[np.ndarray] | None,
        wrt: Any,
        reference: Callable[..., Any] | None,
        has_torch: bool,
    ) -> tuple[list[Finding], list[Finding]]:
        """Return the findings on the outputs, and those on the gradients."""
        positions, outputs = self._positions(wrt), self.declaration.outputs
        kernel = build(self.fn, self.shapes, self.dtypes, attrs=self.attrs, target=self.target)
        try:
            evaluator = Evaluator(self.declaration.inputs, outputs)
        except UnsupportedError:
            if reference is None:
                raise
            evaluator = None
        if arrays is None:
            arrays = sample_inputs(evaluator, concrete(self.shapes), self.dtypes, self.rng)
        results = as_tuple(kernel(*arrays))

        estimates = evaluator.estimates(arrays, **allowances(kernel)) if evaluator else None
        judge = functools.partial(self._check_values, kernel, arrays, results, estimates)
        if reference is not None and has_torch:
            findings = _by_either(judge, reference, on_tensors(reference, self.dtypes))
        else:
            findings = judge(reference)
        if not positions or not any(str(output.dtype) in FLOATS for output in outputs):
            return findings, []
        if evaluator is None:
            return findings, [Finding("gradient", "unchecked", "a stage is not a te.compute")]
        return findings, self._check_gradients(positions, arrays, results)

    def _check_values(
        self,
        kernel: Any,
        arrays: list[np.ndarray],
        results: Sequence[np.ndarray],
        estimates: Sequence[Estimate] | None,
        reference: Callable[..., Any] | None,
    ) -> list[Finding]:
        outputs = self.declaration.outputs
        if reference is not None:
            expected = call_reference(reference, arrays, self.attrs, len(outputs))
            estimates = [
                estimates[i]._replace(values=values)
                if estimates and estimates[i].values.shape == values.shape
                else Estimate(values, typical_error(values, str(outputs[i].dtype)))
                for i, values in enumerate(expected)
            ]
        labels = ["values"] if len(outputs) == 1 else [f"output {i}" for i in range(len(outputs))]
        return list(map(functools.partial(_judge, kernel), labels, results, estimates or ()))

    def _check_gradients(
        self, wrt: tuple[int, ...], arrays: list[np.ndarray], results: Sequence[np.ndarray]
    ) -> list[Finding]:
        shapes, dtypes = with_heads(self.declaration, self.shapes)
        heads = [
            gaussian(y.shape, y.dtype.name, self.rng) for y in results if y.dtype.name in FLOATS
        ]
        gradient = grad(self.fn, wrt)
        with sizes_at_hand(shapes, [array.shape for array in (*arrays, *heads)]):
            declared = trace(gradient, shapes, dtypes, self.attrs)
            backward = Evaluator(declared.inputs, declared.outputs)
            kernel = build(gradient, shapes, dtypes, attrs=self.attrs, target=self.target)

        labels = [f"d/d{self.declaration.inputs[position].op.name} kernel" for position in wrt]
        estimates = backward.estimates([*arrays, *heads], **allowances(kernel))
        gradients = as_tuple(kernel(*arrays, *heads))
        kernels = map(functools.partial(_judge, kernel), labels, gradients, estimates)
        formulas = check_formulas(self.declaration, backward, wrt, arrays, heads, self.rng)
        return [finding for pair in zip(formulas, kernels, strict=True) for finding in pair]

    def _positions(self, wrt: Any) -> tuple[int, ...]:
        floating = floating_positions(self.dtypes)
        if wrt is None:
            return floating
        positions = tuple(wrt) if isinstance(wrt, list | tuple) else (wrt,)
        if not all(isinstance(position, int) and position in floating for position in positions):
            raise ArgumentError(f"wrt is {wrt!r}; the floating inputs are at {list(floating)}")
        return positions


def _by_either(
    judge: Callable[[Any], list[Finding]], for_numpy: Callable[..., Any], for_torch: Any
) -> list[Finding]:
    """Judge by a reference of unknown library. `x.var(-1)` runs in both, with different results."""
    try:
        findings = judge(for_numpy)
    except Exception:
        return judge(for_torch)
    if any(finding.status == "WRONG" for finding in findings):
        with contextlib.suppress(Exception):
            others = judge(for_torch)
            if all(finding.status != "WRONG" for finding in others):
                note = "; the reference agrees on torch tensors, and not on NumPy arrays"
                return [replace(finding, detail=finding.detail + note) for finding in others]
    return findings


def _judge(kernel: Any, label: str, actual: np.ndarray, estimate: Estimate) -> Finding:
    allowed = derived_tolerance(estimate, actual.dtype.name)
    if uses_winograd(kernel):  # the evaluator does not see every sum of products that a plan does
        allowed = np.maximum(allowed, winograd_error(estimate.values))
    comparison = compare(actual, estimate.values, allowed)
    if not comparison.ok:
        return Finding(label, "WRONG", comparison.message)
    is_open = allowed >= np.float64(ANY_FINITE)
    undecided = np.count_nonzero(is_open & ~_is_stepwise(actual, estimate))
    if undecided and undecided == actual.size:
        return Finding(label, "unchecked", "rounding or overflow could give any result")
    detail = f"error {comparison.error:.2g}, allowed {comparison.allowed:.2g}"
    detail = detail if comparison.error else "exact"
    if confirmed := np.count_nonzero(is_open) - undecided:
        detail += f"; {confirmed:,} ill-conditioned elements match a step-by-step evaluation"
    if undecided:
        detail += f"; {undecided:,} of {actual.size:,} elements are too ill-conditioned to tell"
    return Finding(label, "ok", detail)


def _is_stepwise(actual: np.ndarray, estimate: Estimate) -> Any:
    """Return where `actual` is the finite result of evaluating each step in its own dtype."""
    if estimate.stepwise is None or actual.dtype.name not in FLOATS:
        return np.False_
    allowed = rounding_error(estimate.stepwise, actual.dtype.name, _STEPWISE_ROUNDINGS)
    return np.isfinite(estimate.stepwise) & (distance(actual, estimate.stepwise) <= allowed)


def _as_arrays(inputs: Any, dtypes: Any) -> list[np.ndarray]:
    if not isinstance(inputs, list | tuple):
        raise ArgumentTypeError(
            f"inputs is a {type(inputs).__name__}; it must be a list of one array per input"
        )
    return list(map(_as_array, inputs, check_dtypes(dtypes, len(inputs))))


def _as_array(value: Any, dtype: str) -> np.ndarray:
    """Return `value` as a NumPy array. Only a plain number or list takes `dtype`."""
    if is_torch(value):
        return as_array(value).astype(numpy_dtype(dtype_name(value)))
    return np.asarray(value, None if hasattr(value, "dtype") else numpy_dtype(dtype))
