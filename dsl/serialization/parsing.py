"""From a stored text to stages. Nothing in the text is trusted."""

import base64
import json
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from opkiln.dsl.dtypes import FLOATS, HALVES, SUPPORTED, numpy_dtype
from opkiln.dsl.errors import ArgumentError, UnsupportedError
from opkiln.dsl.ir.expr import INDEX, Expr, Tensor, Token, node, tokens
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import cycles_of
from opkiln.dsl.ir.reductions import Reducer
from opkiln.dsl.ir.values import const
from opkiln.dsl.ir.verify import MalformedError, verify
from opkiln.dsl.te.nodes import MAX_DEPTH, MAX_STAGES
from opkiln.dsl.te.trace import MAX_RANK

FORMAT = 2
PLAIN_FORMAT = 1  # has no recurrence, and is written where it will do
MAX_BYTES = 64 << 20
MAX_ENTRIES = 1_000_000
MAX_TEXT = 1000  # characters in a name or a message

_OPERATIONS = {op.label: op for op in Op if not op.row.is_lowered}
_Kind = TypeVar("_Kind")


@dataclass(frozen=True)
class Marked:
    stage: Stage
    stops: bool
    scattered: int | None  # the axis
    requires: tuple[Expr, str] | None
    gradient: tuple[int, int] | None  # which defvjp, and which of its outputs


@dataclass(frozen=True)
class Gradient:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]  # only their shapes and dtypes matter
    heads: tuple[Tensor, ...]
    stages: list[Marked]
    results: list[Tensor | None] | None  # None if it could not be stored


@dataclass(frozen=True)
class Stored:
    inputs: tuple[Tensor, ...]
    outputs: list[tuple[Tensor, str]]  # each with its declared dtype
    constants: dict[Tensor, np.ndarray]
    single: bool
    guards: tuple[Expr, ...]
    stages: list[Marked]
    gradients: list[Gradient]


def parse(text: str, name: str) -> Stored:
    """Return what `text` holds, or refuse it. `name` is its op's."""
    subject = f"the stored declaration of {name!r}"
    if len(text) > MAX_BYTES:
        raise ArgumentError(f"{subject} has {len(text):,} bytes; at most {MAX_BYTES:,} are allowed")
    try:
        data = json.loads(text)
        if (version := _typed(data["format"], int)) <= FORMAT:
            _need(version >= PLAIN_FORMAT, f"there is no format {version}")
            return _Parser(data["entries"]).stored(data)
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise ArgumentError(f"{subject} is damaged: {error!r:.200}") from None
    except MalformedError as error:
        raise ArgumentError(f"{subject} is damaged: {error!s:.200}") from None
    raise UnsupportedError(
        f"{subject} has format {version}, and this opkiln reads up to {FORMAT}; upgrade opkiln"
    )


class _Parser:
    def __init__(self, entries: Any) -> None:
        _need(len(_typed(entries, list)) <= MAX_ENTRIES, f"it has over {MAX_ENTRIES} entries")
        self.things: list[Any] = []
        self.heights: dict[Expr, int] = {}
        for entry in entries:
            self.things.append(self._entry(*_typed(entry, list)))
        verify(self.heights, "loading")

    def stored(self, data: dict[str, Any]) -> Stored:
        inputs = self._all(data["inputs"], Tensor)
        sizes = [size for tensor in inputs for size in tensor.shape]
        _need(all(size.op in (Op.CONST, Op.DIM) for size in sizes), "an input's size is a formula")
        _need(all(e in sizes for e in self.heights if e.op is Op.DIM), "a dimension has no input")
        known = set(inputs)
        _need(len(known) == len(inputs), "an input is listed twice")
        constants = dict(self._constant(*constant) for constant in data["constants"])
        _need(known.isdisjoint(constants), "an input is a constant")
        known.update(constants)
        stages = self._stages(data["stages"], known)
        outputs = [(self._one(y, Tensor), _dtype(dtype)) for y, dtype in data["outputs"]]
        _need(bool(outputs) and all(y in known for y, _ in outputs), "an output is never written")
        gradients = [self._gradient(gradient, known) for gradient in data["gradients"]]
        for marked in [*stages, *(s for gradient in gradients for s in gradient.stages)]:
            if marked.gradient:
                which, output = marked.gradient
                is_listed = 0 <= which < len(gradients)
                _need(is_listed and 0 <= output < len(gradients[which].outputs), "no such defvjp")
        guards = tuple(map(_condition, self._all(data["guards"], Expr)))
        return Stored(
            inputs, outputs, constants, _typed(data["single"], bool), guards, stages, gradients
        )

    def _constant(self, position: Any, text: Any) -> tuple[Tensor, np.ndarray]:
        tensor, contents = self._one(position, Tensor), base64.b64decode(text, validate=True)
        is_fixed = all(size.op is Op.CONST and size.data >= 0 for size in tensor.shape)
        _need(is_fixed, "a constant has no fixed shape")
        _need(tensor.dtype != "bool" or max(contents, default=0) <= 1, "a bool is neither 0 nor 1")
        values = np.frombuffer(contents, numpy_dtype(tensor.dtype))
        return tensor, values.reshape([size.data for size in tensor.shape])

    def _gradient(self, data: dict[str, Any], known: set[Tensor]) -> Gradient:
        inputs, outputs, heads = (
            self._all(data[k], Tensor) for k in ("inputs", "outputs", "heads")
        )
        known.update(heads)
        stages, results = self._stages(data["stages"], known), None
        if data["results"] is not None:
            results = [None if r is None else self._one(r, Tensor) for r in data["results"]]
            is_paired = len(results) == len(inputs) and len(heads) == len(outputs)
            is_written = all(t is None or t in known for t in (*inputs, *results))
            _need(is_paired and is_written, "a defvjp does not fit its op")
        return Gradient(inputs, outputs, heads, stages, results)

    def _stages(self, stages: Any, known: set[Tensor]) -> list[Marked]:
        _need(len(_typed(stages, list)) <= MAX_STAGES, f"it has over {MAX_STAGES} stages")
        listed = [self._stage(_typed(stage, dict)) for stage in stages]
        steps: dict[Stage, frozenset[Tensor]] = {}
        for cycle in cycles_of([marked.stage for marked in listed]):
            lengths = {stage.outputs[0].shape[:1] for stage in cycle}
            _need(len(lengths) == 1 and () not in lengths, "a recurrence has no one length")
            steps |= dict.fromkeys(cycle, frozenset(t for stage in cycle for t in stage.outputs))
        for stage in (marked.stage for marked in listed):
            _need(
                stage.reads - known <= steps.get(stage, set()),
                "a tensor is read before it is written",
            )
            _need(known.isdisjoint(stage.outputs), "a stage does not fit its output")
            known.update(stage.outputs)
        return listed

    def _stage(self, data: dict[str, Any]) -> Marked:
        axes, values = self._all(data["axes"], Expr), self._all(data["values"], Expr)
        stage = Stage(self._all(data["outputs"], Tensor), axes, values)
        _need(bool(values) and all(axis.op is Op.VAR for axis in axes), "a stage is misshapen")
        for tensor, value in zip(stage.outputs, values, strict=True):
            fits = tensor.shape == tuple(a.extent for a in axes) and tensor.dtype == value.dtype
            _need(fits and value.free <= tokens(axes), "a stage does not fit its output")
        requires, gradient = None, None
        if "requires" in data:
            condition, message = data["requires"]
            requires = _condition(self._one(condition, Expr)), _text(message)
        if "gradient" in data:
            which, output = data["gradient"]
            gradient = _typed(which, int), _typed(output, int)
        stops, scatters = (_typed(data.get(key, False), bool) for key in ("stops", "scatters"))
        scattered = (
            _typed(data["scatters_on"], int) if "scatters_on" in data else 0 if scatters else None
        )
        _need(scattered is None or 0 <= scattered < len(axes), "a scatter has no such axis")
        return Marked(stage, stops, scattered, requires, gradient)

    def _entry(self, kind: Any, *fields: Any) -> Any:
        match kind, fields:
            case "token", (name,):
                return Token(_text(name))
            case "tensor", (name, dtype, sizes):
                shape = self._all(sizes, Expr)
                is_plain = all(e.dtype == INDEX and not (e.reads or e.free) for e in shape)
                _need(is_plain and len(shape) <= MAX_RANK, "a shape is not made of sizes")
                return Tensor(_text(name), shape, _dtype(dtype))
            case "reducer", (_, _, _, _):
                left, right, results, identity = (self._all(part, Expr) for part in fields)
                _need(all(e.op is Op.SYMBOL for e in left + right), "a reducer is misshapen")
                # Its laws are shown again when it is read.
                return Reducer(None, left, right, results, identity, reorderable=False)
            case str(), (dtype, operands, data) if kind in _OPERATIONS:
                args = self._all(operands, Expr)
                e = self._node(
                    _OPERATIONS[kind], dtype if dtype == INDEX else _dtype(dtype), args, data
                )
                self.heights[e] = 1 + max([self.heights[arg] for arg in args], default=0)
                _need(self.heights[e] <= MAX_DEPTH, f"an expression is over {MAX_DEPTH} deep")
                return e
        raise ValueError(f"an entry of kind {kind!r:.50} is not known")

    def _node(self, op: Op, dtype: str, args: tuple[Expr, ...], data: Any) -> Expr:
        if op is Op.CONST:
            if dtype in FLOATS:
                return const(float.fromhex(data), dtype)
            return const(_typed(data, bool) if dtype == "bool" else _whole(data), dtype)
        if op is Op.DIM:
            data = f"size{_whole(data)}"
        elif op in (Op.VAR, Op.SYMBOL, Op.LOAD, Op.REDUCE):
            data = self._one(data, {Op.LOAD: Tensor, Op.REDUCE: Reducer}.get(op, Token))
        elif op is Op.SUM:
            coefficients, constant = data
            data = tuple(map(_whole, coefficients)), _whole(constant)
            _need(len(data[0]) == len(args), "a sum lacks a coefficient")
        elif op is Op.RESULT:
            is_part = args[0].op is Op.REDUCE and 0 <= _whole(data) < args[0].data.arity
            _need(is_part, "a result has no reduction")
        else:
            _need(data in HALVES if op is Op.ROUNDED else data is None, f"{op} has stray data")
        return node(op, dtype, args, data)

    def _one(self, position: Any, kind: type[_Kind]) -> _Kind:
        _need(0 <= _typed(position, int) < len(self.things), f"there is no entry {position}")
        return _typed(self.things[position], kind)

    def _all(self, positions: Any, kind: type[_Kind]) -> tuple[_Kind, ...]:
        return tuple(self._one(position, kind) for position in _typed(positions, list))


def _need(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _typed(value: Any, kind: type[_Kind]) -> _Kind:
    _need(type(value) is kind, f"a {type(value).__name__} stands for a {kind.__name__}")
    return value


def _whole(value: Any) -> int:
    _need(-(2**63) <= _typed(value, int) < 2**64, "a number is out of range")
    return value


def _text(value: Any) -> str:
    _need(len(_typed(value, str)) <= MAX_TEXT and value.isprintable(), "a name is no plain text")
    return value


def _dtype(value: Any) -> str:
    _need(value in SUPPORTED, f"{value!r:.50} is no dtype")
    return value


def _condition(e: Expr) -> Expr:
    _need(e.dtype == "bool" and not (e.reads or e.free), "a condition is not one on sizes")
    return e
