"""Declaring the nodes of an FX graph."""

import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch._decomp import get_decompositions
from torch.fx.node import map_arg
from tvm import te, tirx

from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import Expr, integer
from opkiln.dsl.notation import sizes
from opkiln.dsl.notation.operands import dtype_name
from opkiln.dsl.notation.stages import cast, view
from opkiln.dsl.operators.sizes import Size, shape_of, show, wide
from opkiln.dsl.te.trace import as_outputs, call_declaring
from opkiln.dsl.te.tracing.templates import traced_once
from opkiln.tools.jit.pytorch.keys import lookup
from opkiln.tools.models.declaring import Nodes
from opkiln.tools.models.pytorch import aten, layers  # noqa: F401

_SPEC = "opkiln_spec"  # in a node's `meta`
_ALSO_DECOMPOSED = (
    *("_native_batch_norm_legit_functional", "_native_batch_norm_legit", "native_batch_norm"),
    *("native_batch_norm_backward", "native_layer_norm_backward", "native_group_norm_backward"),
)
_OF_SIZES = {
    **{"Add": index.add, "Mul": index.multiply, "Max": index.maximum, "Min": index.minimum},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), index.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), index.floormod),
}
_OF_REALS = {
    **{"Add": tirx.Add, "Mul": tirx.Mul, "FloatPow": tirx.power},
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), tirx.Div),
}
_RELATIONS = {
    "==": tirx.EQ,
    "!=": tirx.NE,
    "<": tirx.LT,
    "<=": tirx.LE,
    ">": tirx.GT,
    ">=": tirx.GE,
}


class Spec(NamedTuple):
    """What PyTorch says of a tensor, as plain data: a declaration intercepts questions to one."""

    shape: tuple[Any, ...]  # of SymPy's integers
    dtype: Any
    device: str


def describe(nodes: Iterable[Any]) -> None:
    """Note what each node gives, for `spec_of`."""

    def spec(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            device = value.device.type if value.layout == torch.strided else "a sparse tensor"
            return Spec(tuple(map(spec, value.shape)), value.dtype, device)
        if isinstance(value, list | tuple):
            return [spec(part) for part in value]
        if isinstance(value, torch.SymInt | torch.SymBool | torch.SymFloat):
            return value.node.expr
        return sympy.Integer(value) if type(value) is int else None

    for node in nodes:
        node.meta[_SPEC] = spec(node.meta.get("val"))


def spec_of(node: Any) -> Any:
    """Return a `Spec`, a list of them, a formula of sizes, or None."""
    return node.meta[_SPEC]


def kind_of(node: Any) -> str:
    return str(node.target) if hasattr(node.target, "_schema") else node.target.__name__


def name_of(node: Any) -> str:
    """Return a node's name, after the path of the module that it comes from."""
    path, _ = [("", None), *node.meta.get("nn_module_stack", {}).values()][-1]
    return f"{path}:{node.name}" if path else node.name


def function_of(node: Any) -> Any:
    """Return what declares a node, or None."""
    if node.target is operator.getitem:
        return operator.getitem
    if not hasattr(node.target, "_schema"):
        return None
    if node.target._schema.name == "opkiln::call":
        return _own_op
    return aten.OPERATORS.get(node.target._schema.name.removeprefix("aten::"))


def decompositions_from(usual: Any) -> dict[Any, Any]:
    """Return the `usual` decompositions and some more, less those of the table's operators."""
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED])
    pairs = [*usual.items(), *more.items()]
    return {op: how for op, how in pairs if op.name()[6:].partition(".")[0] not in aten.OPERATORS}


def _own_op(inputs: Any, key: str) -> Any:
    function = lookup(key).fn
    return as_outputs(function, call_declaring(function, inputs, {}))


class Reader:
    def __init__(self, values: dict[Any, Any], symbols: Mapping[Any, Size]) -> None:
        self.values, self.symbols, self.nodes = values, symbols, Nodes()

    def declare(self, node: Any) -> None:
        """Declare a node whose inputs have been. If it fails, a placeholder stands in for it."""
        spec, kind = spec_of(node), kind_of(node)
        with self.nodes.declaring(name_of(node), kind):
            if (function := function_of(node)) is None:
                raise UnsupportedError("this operator is not supported")
            if all(x in self.values or is_size(x) for x in node.all_input_nodes):
                args, options = map_arg((node.args, node.kwargs), self._argument)
                is_plain = function not in (operator.getitem, _own_op)
                result = (
                    traced_once(function, args, options) if is_plain else function(*args, **options)
                )
                self.values[node] = self._fitted(result, spec)
        if node not in self.values:
            with Nodes().declaring("", kind):  # whatever fails here has been reported
                self.values[node] = self._stand_in(spec)

    def size(self, formula: Any) -> Size:
        return int(formula) if formula.is_Integer else sizes.from_index(self._index(formula))

    def with_shape(self, x: te.Tensor, formulas: Iterable[Any]) -> te.Tensor:
        """Return an input, with formulas of the other dimensions in place of its own."""
        shape = tuple(map(self.size, formulas))
        if all(map(sizes.is_same, shape, shape_of(x))):
            return x
        sizes.require_shape(x.op.name, shape_of(x), shape)
        return view(x.op.name, x, shape, lambda *i: i)

    def require(self, guard: Any) -> None:
        """Make the kernel refuse sizes for which one of PyTorch's guards is false."""
        if guard is not sympy.true:
            if not isinstance(guard, sympy.core.relational.Relational):
                raise UnsupportedError(f"the condition {guard} on sizes is not supported")
            left, right = (wide(self.size(side)) for side in guard.args)
            message = f"PyTorch traced the model for sizes where {show(left)} {guard.rel_op} "
            sizes.require(_RELATIONS[guard.rel_op](left, right), message + show(right))

    def _index(self, formula: Any) -> Expr:
        if formula.is_Integer:
            return integer(int(formula))
        if formula in self.symbols:
            return sizes.as_index(self.symbols[formula])
        name = type(formula).__name__
        if name in ("Pow", "PowByNatural") and formula.args[1].is_Integer and formula.args[1] >= 0:
            return index.product([self._index(formula.args[0])] * int(formula.args[1]))
        if name not in _OF_SIZES:
            raise UnsupportedError(f"the number {formula} is no formula of the inputs' sizes")
        return functools.reduce(_OF_SIZES[name], map(self._index, formula.args))

    def _argument(self, node: Any) -> Any:
        if not is_size(node):
            return self.values[node]
        return self.size(formula) if (formula := spec_of(node)).is_integer else self._real(formula)

    def _real(self, formula: Any) -> Any:
        if formula.is_Number:
            return tirx.const(float(formula), "float64")
        if type(formula).__name__ == "ToFloat":
            return self._real(formula.args[0])
        if formula.is_integer:
            return tirx.Cast("float64", wide(self.size(formula)))
        if (function := _OF_REALS.get(type(formula).__name__)) is None:
            raise UnsupportedError(f"the number {formula} is no formula of the inputs' sizes")
        return functools.reduce(function, map(self._real, formula.args))

    def _fitted(self, result: Any, spec: Any) -> Any:
        """Return a result in the dtype that PyTorch gives it. Its shape must be PyTorch's."""
        if isinstance(spec, list):
            return [self._fitted(*pair) for pair in zip(result, spec, strict=True)]
        if spec is None:
            return None
        sizes.require_shape("the result", shape_of(result), tuple(map(self.size, spec.shape)))
        return cast(result, dtype_name(spec.dtype))

    def _stand_in(self, spec: Any) -> Any:
        if isinstance(spec, list):
            return list(map(self._stand_in, spec))
        return spec and te.placeholder(
            [wide(self.size(n)) for n in spec.shape], dtype_name(spec.dtype)
        )


def is_size(node: Any) -> bool:
    return isinstance(spec_of(node), sympy.Basic)
