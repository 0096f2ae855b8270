"""Expressions of `te`, flattened into a list of NumPy steps that runs on a block of points."""

import enum
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from tvm import ir, te, tirx

from opkiln.dsl.dtypes import FLOATS, numpy_dtype
from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.evaluator import values
from opkiln.dsl.evaluator.functions import COMPARISONS, FUNCTIONS
from opkiln.dsl.evaluator.values import Mode, Read, Value

Key: TypeAlias = tuple[Any, int]


def key_of(tensor: te.Tensor) -> Key:
    return tensor.op, int(tensor.value_index)


@dataclass(frozen=True)
class Context:
    tensors: Mapping[Key, Value]
    dimensions: Mapping[Any, int]
    mode: Mode


Step: TypeAlias = Callable[..., Value]  # of the context and the operands' values


class _Origin(enum.IntEnum):
    """What a value is made from. It has the greatest origin among its operands."""

    CONSTANT = enum.auto()
    VARIABLE = enum.auto()
    DATA = enum.auto()


class Tape:
    """A function from values of `parameters` to the values of `expressions`."""

    def __init__(
        self, parameters: Sequence[tirx.Var], expressions: Sequence[tirx.Expr], rounds: bool = True
    ) -> None:
        """Record the steps of `expressions`. Casts to a half type round only if `rounds`."""
        self.loads: list[te.Tensor] = []
        self.rows: list[Any] = []  # the first index of each load, if it has one
        self.keeps_whole_numbers, self.multiplies = True, False
        self._steps: list[tuple[Step, list[int]]] = []
        self._slots: dict[Any, int] = {variable: i for i, variable in enumerate(parameters)}
        self._first, self._rounds = len(parameters), rounds
        self._origins = [_Origin.VARIABLE] * len(parameters)  # by slot
        self._results = [self._record(expression) for expression in expressions]

    def __len__(self) -> int:
        return len(self._steps)

    def reads_parameters_from(self, first: int) -> bool:
        used = [*self._results, *(slot for _, operands in self._steps for slot in operands)]
        return any(first <= slot < self._first for slot in used)

    def run(self, context: Context, arguments: Sequence[Value]) -> list[Value]:
        slots = list(arguments)
        for step, operands in self._steps:
            slots.append(step(context, *(slots[operand] for operand in operands)))
        return [slots[result] for result in self._results]

    def _record(self, root: tirx.Expr) -> int:
        # A loop, as a long chain of additions is deeper than Python's stack.
        pending = [root]
        while pending:
            node = pending[-1]
            if node in self._slots:
                pending.pop()
                continue
            if isinstance(node, tirx.Let):
                self._slots[node.var] = self._record(node.value)
                self._slots[node] = self._record(node.body)
                continue
            step, operands = self._translate(node)
            if missing := [operand for operand in operands if operand not in self._slots]:
                pending += missing
                continue
            self._slots[node] = self._first + len(self._steps)
            slots = [self._slots[operand] for operand in operands]
            self._steps.append((step, slots))
            self._origins.append(max([_origin(node), *(self._origins[slot] for slot in slots)]))
        return self._slots[root]

    def _cast(self, node: tirx.Cast) -> Step:
        source, dtype = str(node.value.ty.dtype), str(node.ty.dtype)
        # Constants and counts stay exact, so that a mean of many halves can divide by one.
        least = _Origin.VARIABLE if source in FLOATS else _Origin.DATA
        # An operand with no slot yet is recorded first, and the cast is then translated again.
        slot = self._slots.get(node.value)
        rounds = self._rounds and slot is not None and self._origins[slot] >= least
        if dtype == "float32" and slot is not None and self._origins[slot] < _Origin.DATA:
            source = "int64"  # like an integer, a formula of sizes may keep its digits or not
        return lambda c, a: values.cast(source, dtype, rounds, c.mode, a)

    def _translate(self, node: Any) -> tuple[Step, list[Any]]:
        if isinstance(node, tirx.IterVar):
            return lambda _, value: value, [node.var]
        dtype = str(node.ty.dtype)
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            self.keeps_whole_numbers &= math.isinf(node.value) or node.value % 1 == 0
            return functools.partial(_constant, node.value, dtype), []
        if isinstance(node, tirx.Var):
            return functools.partial(_dimension, node), []
        if isinstance(node, tirx.Cast):
            return self._cast(node), [node.value]
        name, operands = _operation(node)
        if name == "tensor_load":
            tensor, *index = operands
            self.loads.append(tensor)
            self.rows.append(index[0] if index else None)
            return functools.partial(_load, key_of(tensor), tensor.op.name), index
        if name == "reinterpret":
            source, self.keeps_whole_numbers = str(operands[0].ty.dtype), False
            return lambda _, a: values.reinterpret(source, dtype, a), operands
        if name in _LAZY:
            return _LAZY[name], operands
        if name in COMPARISONS:
            return lambda c, a, b: values.compare(COMPARISONS[name], c.mode, a, b), operands
        if name in FUNCTIONS:
            self.multiplies |= name == "Mul" and dtype in FLOATS
            is_exact = not FUNCTIONS[name].roundings or name in ("Add", "Sub", "Mul")
            self.keeps_whole_numbers &= is_exact or dtype not in FLOATS
            return lambda c, *a: values.apply(FUNCTIONS[name], dtype, c.mode, *a), operands
        raise UnsupportedError(f"the evaluator cannot compute {name}; give check a reference")


# These read an operand only where it decides the result, so a guard protects it.
_LAZY: dict[str, Step] = {
    "Select": lambda _, condition, a, b: values.select(condition, a, b),
    "if_then_else": lambda _, condition, a, b: values.select(condition, a, b),
    "And": lambda _, a, b: values.connect(False, a, b),
    "Or": lambda _, a, b: values.connect(True, a, b),
}


def _operation(node: Any) -> tuple[str, list[Any]]:
    if isinstance(node, ir.Call):
        return node.op.name.rpartition(".")[2], list(node.args)
    if isinstance(node, tirx.Select):
        return "Select", [node.condition, node.true_value, node.false_value]
    return type(node).__name__, [getattr(node, name) for name in "ab" if hasattr(node, name)]


def _origin(node: Any) -> _Origin:
    if isinstance(node, ir.Call) and _operation(node)[0] == "tensor_load":
        return _Origin.DATA
    return _Origin.VARIABLE if isinstance(node, tirx.Var) else _Origin.CONSTANT


def _constant(number: Any, dtype: str, context: Context) -> Value:
    if dtype not in FLOATS:
        return Value(np.asarray(number).astype(numpy_dtype(dtype)))
    data, mode = np.float64(number), context.mode
    error = values.distance(data, data.astype(mode.working_type(dtype))) if mode.bounded else 0
    return Value(mode.rounded(data, dtype), error or None)


def _dimension(variable: tirx.Var, context: Context) -> Value:
    if variable not in context.dimensions:
        raise UnsupportedError(
            f"the variable {variable.name} is neither an axis in scope nor a dimension of an input"
        )
    return Value(np.int64(context.dimensions[variable]))


def _load(key: Key, name: str, context: Context, *index: Value) -> Value:
    tensor, faults = context.tensors[key], values.faults_of(*index)
    shape, positions = tensor.data.shape, [i.data for i in index]
    outside = np.False_
    for position, extent in zip(positions, shape, strict=True):
        if position.min() < 0 or position.max() >= extent:
            outside = outside | (position < 0) | (position >= extent)
    if outside.any():
        faults[Read(name, shape, positions)] = outside
    if tensor.data.size == 0:
        return Value(np.zeros((), tensor.data.dtype), None, faults)
    wide = tuple(position.astype(np.int64, copy=False) for position in positions)
    offset = np.ravel_multi_index(wide, shape, mode="clip") if shape else 0
    error = None if tensor.error is None else tensor.error.take(offset)
    for i in index:
        if i.error is not None:
            error = np.where(i.error > 0, np.inf, 0.0 if error is None else error)
    return Value(tensor.data.take(offset), error, faults)
