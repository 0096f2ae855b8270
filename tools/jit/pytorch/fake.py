"""The shapes and dtypes of an op's outputs, for tensors that have no data and maybe no sizes."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tvm import tirx

from opkiln.dsl.errors import Error, UnsupportedError
from opkiln.dsl.te.trace import Declaration, trace
from opkiln.dsl.te.tracing.guards import sizes_at_hand
from opkiln.schedules.interface.formula import OPERATORS, Formula
from opkiln.schedules.lowering.sizes import to_formula
from opkiln.tools.runtime.arrays import dtype_name

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: torch.sym_min,
    tirx.Max: torch.sym_max,
}


def fake_outputs(
    fn: Callable[..., Any], inputs: Sequence[torch.Tensor]
) -> tuple[list[torch.Tensor], Declaration]:
    """Return empty outputs, and what `fn` declares for all the sizes that the inputs stand for."""
    try:
        return _outputs(fn, inputs, [tensor.shape for tensor in inputs])
    except Error:
        # The declaration needs numbers. Asking for them makes PyTorch compile for each shape.
        return _outputs(fn, inputs, [tuple(map(int, tensor.shape)) for tensor in inputs])


def _outputs(
    fn: Callable[..., Any], inputs: Sequence[torch.Tensor], shapes: Sequence[Sequence[Any]]
) -> tuple[list[torch.Tensor], Declaration]:
    symbols = {str(size): size for shape in shapes for size in shape if _is_symbol(size)}
    named = [[str(size) if _is_symbol(size) else int(size) for size in shape] for shape in shapes]
    hints = {name: size.node.hint for name, size in symbols.items() if size.node.hint is not None}
    with sizes_at_hand([list(hints)], [hints.values()]):
        declaration = trace(fn, named, [dtype_name(tensor) for tensor in inputs])
    # Asking PyTorch the same questions makes them guards of its graph too.
    if not all(_holds(to_formula(guard), symbols) for guard in declaration.guards):
        raise UnsupportedError("the sizes are not those that the declaration assumed")
    placed = next((tensor for tensor in inputs if not tensor.is_cpu), inputs[0])
    outputs = [
        placed.new_empty(
            [_size(extent, symbols) for extent in output.shape],
            dtype=getattr(torch, str(output.dtype)),
        )
        for output in declaration.outputs
    ]
    return outputs, declaration


def _holds(formula: Formula, symbols: Mapping[str, Any]) -> Any:
    """Evaluate a formula of symbolic sizes. Each comparison in it is decided, as 1 or 0."""
    if isinstance(formula, int | str):
        return symbols.get(formula, formula)  # type: ignore[arg-type]
    value = OPERATORS[formula[0]](*(_holds(operand, symbols) for operand in formula[1:]))
    return int(bool(value)) if formula[0] in (">=", "==") else value


def _is_symbol(size: Any) -> bool:
    return not str(size).isdecimal()


def _size(extent: Any, symbols: Mapping[str, Any]) -> Any:
    if isinstance(extent, tirx.IntImm):
        return extent.value
    if isinstance(extent, tirx.Var):
        return symbols[extent.name]
    if isinstance(extent, tirx.Cast) and str(extent.value.ty.dtype).startswith("int"):
        return _size(extent.value, symbols)
    if type(extent) not in _OPERATORS:
        raise UnsupportedError(f"PyTorch cannot follow the extent {extent}")
    return _OPERATORS[type(extent)](_size(extent.a, symbols), _size(extent.b, symbols))
