"""Writing stages back as `te`, with TVM's raw constructors, as its operators fold `x * 0`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm_ffi
from tvm import ir, te, tirx

from opkiln.dsl import marks
from opkiln.dsl.ir.expr import INDEX, ZERO, Expr, Tensor, Token, dimension, find, node, terms, walk
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import Recurrence, lag_of, redirected, reversed_in_time
from opkiln.dsl.ir.reductions import Reduction, is_factorable
from opkiln.dsl.ir.rewrite import transform
from opkiln.dsl.ir.values import working_dtype
from opkiln.dsl.te.nodes import comm_reducer, compute_op, scan_op
from opkiln.dsl.te.reader.expressions import BINARY
from opkiln.dsl.te.reader.stages import StageReader
from opkiln.dsl.te.tracing.state import TRACE

_NODES = {op: getattr(tirx, kind) for kind, op in BINARY.items()} | {
    Op.TRUNCDIV: tirx.Div,
    Op.PRODUCT: tirx.Mul,
    Op.LT: tirx.LT,
    Op.LE: tirx.LE,
    Op.EQ: tirx.EQ,
    Op.AND: tirx.And,
    Op.OR: tirx.Or,
}
_SPATIAL, _REDUCTION = 0, 2


class Dimensions:
    """Names each of te's size variables as it is read, so that it can be written back."""

    def __init__(self) -> None:
        self.variables: dict[str, Any] = {}
        self._names: dict[Any, str] = {}

    def reader(self, inputs: Sequence[te.Tensor]) -> StageReader:
        """Return a reader for part of the declaration that is being traced, or of `inputs`."""
        trace = TRACE.get()
        has_float64 = trace.has_float64 if trace else any(str(x.dtype) == "float64" for x in inputs)
        return StageReader(self._dimension_of, has_float64=has_float64)

    def _dimension_of(self, var: Any) -> Expr:
        if var not in self._names:
            self._names[var] = var.name + "'" * sum(v.name == var.name for v in self._names)
            self.variables[self._names[var]] = var
        return dimension(self._names[var])


def scan_from_nothing(name: str, updates: Sequence[te.Tensor], states: Sequence[te.Tensor]) -> Any:
    """Return a scan whose `init` has no rows, as its step says what comes before the first."""

    def init(state: te.Tensor) -> te.Tensor:
        zero = tirx.const(0, str(state.dtype))
        return te.compute([_wide(0), *state.shape[1:]], lambda *i: zero, name="init")

    return scan_op(name, "", None, list(map(init, states)), updates, states)


def blank_head(output: te.Tensor) -> tuple[te.Tensor, te.Tensor]:
    """Return a placeholder for the head of `output`, and that as a defvjp is given it."""
    dtype = str(output.dtype)
    blank = te.placeholder(output.shape, working_dtype(dtype), "head")
    return blank, blank if working_dtype(dtype) == dtype else marks.declared_as(blank, dtype)


class Writer:
    def __init__(
        self,
        tensors: dict[Tensor, te.Tensor],
        dimensions: Mapping[str, Any],
        sources: list[te.Tensor],
    ) -> None:
        """Add what is written to `tensors`, and mark it as derived from `sources`."""
        self.tensors, self.dimensions, self.sources = tensors, dimensions, sources
        self.stopped: set[Tensor] = set()  # those through which no gradient is to flow

    def write(self, unit: Stage | Recurrence) -> None:
        """Declare a stage or a recurrence, whose inputs have been declared."""
        if isinstance(unit, Stage):
            attrs = {marks.DERIVED_FROM: self.sources, marks.NOTE: "; ".join(unit.notes)}
            stops = {marks.STOP_GRADIENT: True} if unit.outputs[0] in self.stopped else {}
            free = {marks.FACTORABLE: True} if is_factorable(unit.values[0]) else {}
            self._write(unit, attrs | stops | free)
            return
        forward, views = reversed_in_time(unit) if unit.is_reverse else (unit, [])
        self.stopped.update(
            flipped.outputs[0]
            for flipped, stage in zip(forward.stages, unit.stages, strict=True)
            if stage.outputs[0] in self.stopped
        )
        self.write_scan(forward, lambda _, stage: self.write(stage))
        for view in views:
            self.write(view)

    def write_scan(self, recurrence: Recurrence, write: Callable[[Stage, Stage], None]) -> None:
        """Declare a forward recurrence. `write` gets each stage, and the form to declare it in."""
        lagged = recurrence.states
        states = {t: Tensor(t.name, t.shape, t.dtype) for t in recurrence.tensors if t in lagged}
        for stage in recurrence.stages:
            shape = self._expressions([axis.extent for axis in stage.axes], {})
            for tensor in (t for t in stage.outputs if t in states):
                self.tensors[states[tensor]] = te.placeholder(shape, tensor.dtype, tensor.name)

        def earlier(stage: Stage, e: Expr) -> Expr | None:
            is_earlier = e.data in states and lag_of(stage, e) is not ZERO
            return node(Op.LOAD, e.dtype, e.args, states[e.data]) if is_earlier else None

        for stage in recurrence.stages:
            write(stage, redirected(stage, functools.partial(earlier, stage)))
        placeholders = [self.tensors.pop(state) for state in states.values()]
        updates, name = [self.tensors[t] for t in states], next(iter(states)).name
        scan = scan_from_nothing(name, updates, placeholders)
        self.tensors |= {t: marks.steps_of(scan, self.tensors[t]) for t in recurrence.tensors}

    def rewrite(self, stage: Stage, attrs: Mapping[str, Any]) -> None:
        """Declare `stage` as a user would, with these marks. Its reads are checked again."""
        values = tuple(transform(stage.values, _with_data_positive))
        self._write(replace(stage, values=values), attrs)

    def _write(self, stage: Stage, attrs: Mapping[str, Any]) -> None:
        variables: dict[Token, Any] = {}
        axes = self._axes(stage.axes, variables, _SPATIAL)
        if stage.values[0].op is Op.RESULT:
            body = self._reduction(stage.values, variables)
        else:
            body = self._expressions(stage.values, variables)
        if half := stage.outputs[0].declared:
            attrs = {**attrs, marks.DECLARED: half}
        operation = compute_op(stage.outputs[0].name, "", attrs, axes, body)
        self.tensors.update({t: operation.output(i) for i, t in enumerate(stage.outputs)})

    def like(self, tensor: Tensor | None, model: te.Tensor, name: str) -> te.Tensor:
        """Return `tensor`, or zeros, with exactly the shape and dtype of `model`."""

        def element(*i: Any) -> Any:
            if tensor is None:
                return tirx.const(0, str(model.dtype))
            return _cast(self.tensors[tensor](*i), str(model.dtype))

        attrs = {marks.DERIVED_FROM: self.sources, marks.EXACT: True}
        return te.compute(model.shape, element, name=name, attrs=attrs)

    def expression(self, e: Expr) -> Any:
        """Return a formula of the run-time dimensions as te's."""
        return self._expressions([e], {})[0]

    def _axes(self, axes: Sequence[Expr], variables: dict[Token, Any], kind: int) -> list[Any]:
        made = []
        for axis in axes:
            (extent,) = self._expressions([axis.extent], variables)
            variables[axis.data] = te.var(axis.data.name, "int64")
            made.append(
                tirx.IterVar(ir.Range.from_min_extent(_wide(0), extent), variables[axis.data], kind)
            )
        return made

    def _reduction(self, results: Sequence[Expr], variables: dict[Token, Any]) -> list[Any]:
        reduction = Reduction.of(results[0])
        reducer = reduction.reducer
        axes = self._axes(reduction.axes, variables, _REDUCTION)
        operands = {s.data: tirx.Var(s.data.name, s.dtype) for s in reducer.left + reducer.right}
        combiner = comm_reducer(
            *(
                self._expressions(part, operands)
                for part in (reducer.left, reducer.right, reducer.results, reducer.identity)
            )
        )
        where, *sources = self._expressions([reduction.where, *reduction.sources], variables)
        # The values of one operation must share these very arrays.
        sources, axes, init = (tvm_ffi.convert(part) for part in (sources, axes, []))
        return [
            tirx.Reduce(combiner, sources, axes, where, result.data, init) for result in results
        ]

    def _expressions(self, roots: Sequence[Expr], variables: dict[Token, Any]) -> list[Any]:
        made: dict[Expr, Any] = {}
        for e in walk(*roots):
            if e.op in (Op.VAR, Op.SYMBOL):
                made[e] = variables[e.data]
            else:
                made[e] = self._node(e, [made[arg] for arg in e.args])
        return [made[root] for root in roots]

    def _node(self, e: Expr, args: list[Any]) -> Any:
        dtype = "int64" if e.dtype == INDEX else e.dtype
        if e.op is Op.AND:  # a guard goes before the reads that it guards
            args = [
                arg
                for _, arg in sorted(
                    zip(e.args, args, strict=True), key=lambda pair: _indirection(pair[0])
                )
            ]
        if e.op in _NODES:
            return functools.reduce(_NODES[e.op], args)
        if e.op.row.is_intrinsic or e.op is Op.REINTERPRET:
            family = "prim" if e.op in (Op.CEIL, Op.LOG2, Op.CLZ) else "tirx"
            return tirx.call_intrin(dtype, f"{family}.{e.op}", *args)
        match e.op:
            case Op.CONST:
                return tirx.const(e.data, dtype)
            case Op.DIM:
                return _cast(self.dimensions[e.data], dtype)
            case Op.SUM:  # data first, so that the axes are read back outside it
                parts = sorted(
                    zip(e.args, args, e.data[0], strict=True), key=lambda p: not p[0].reads
                )
                return sum((arg * c for _, arg, c in parts), _wide(0)) + _wide(e.data[1])
            case Op.LOAD:
                return _cast(self.tensors[e.data](*args), dtype)
            case Op.CAST:
                return _cast(args[0], dtype)
            case Op.ROUNDED:
                return tirx.Cast(dtype, tirx.Cast(e.data, args[0]))
            case Op.GE0 | Op.EQ0:
                return (tirx.GE if e.op is Op.GE0 else tirx.EQ)(args[0], _wide(0))
            case Op.NOT:
                return tirx.Not(args[0])
            case Op.SELECT:
                return tirx.call_intrin(dtype, "prim.if_then_else", *args)
        raise AssertionError(f"no te form for {e.op}")


def _with_data_positive(e: Expr) -> Expr | None:
    """Turn `i - at[k] == 0` round, as `-at[k]` would be read back as the index from data."""
    if e.op is Op.EQ0 and any(a.reads and c == -1 for a, c in terms(e.args[0])[0].items()):
        return node(Op.EQ0, "bool", (-e.args[0],))
    return None


def _indirection(e: Expr) -> int:
    """Return how deeply loads are nested in `e`."""
    outer = find(Op.LOAD, e, skip=(Op.LOAD,))
    return max((1 + max(map(_indirection, load.args), default=0) for load in outer), default=0)


def _wide(value: int) -> Any:
    return tirx.const(value, "int64")


def _cast(e: Any, dtype: str) -> Any:
    return e if str(e.ty.dtype) == dtype else tirx.Cast(dtype, e)
