"""A checked graph as a function for `s_tir`, in terms whose meaning TVM's pipeline keeps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvm import te, tirx

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.ir import logic
from opkiln.dsl.ir.bounds import least
from opkiln.dsl.ir.expr import INDEX, TRUE, Expr, Tensor, constant_of, find, walk
from opkiln.dsl.ir.graph import Graph, Stage, needed_stages
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import cycles_of
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.values import select
from opkiln.dsl.te.writer import Writer
from opkiln.schedules.lowering.tir import fenced, may_be_fused

_DIVISIONS = (Op.FLOORDIV, Op.FLOORMOD, Op.TRUNCDIV, Op.TRUNCMOD)


def to_prim_func(graph: Graph) -> tuple[Any, tuple[tuple[Expr, str], ...]]:
    """Return a function of the dimensions, inputs and outputs, and its conditions on the first."""
    stages = needed_stages(graph.stages, graph.outputs)
    _refuse_traps(graph, stages)
    variables = {name: te.var(name, "int64") for name in graph.dimensions}
    writer = _CarefulWriter({}, variables, [])
    for tensor in graph.inputs:
        shape = writer._expressions(tensor.shape, {})
        writer.tensors[tensor] = te.placeholder(shape, tensor.dtype, tensor.name)
    taken: set[Tensor] = set(graph.inputs)
    for stage in stages:
        output, value = stage.outputs[0], stage.values[0]
        # The reader writes each output by a copy, which the user knows nothing of.
        if output in graph.outputs and _is_whole_tensor(value, output) and value.data not in taken:
            taken.add(value.data)
            writer.tensors[output] = writer.tensors[value.data]
        else:
            writer.write(_unconditional(stage))
    tensors = [writer.tensors[tensor] for tensor in (*graph.inputs, *graph.outputs)]
    message = "with schedule=, a reduction needs a term, or TVM leaves its result unwritten"
    extents = {axis.extent for stage in stages for axis in _reduction_axes(stage)}
    needs = tuple((logic.not_negative(e - 1), message) for e in extents if least(e) < 1)
    return te.create_prim_func([*variables.values(), *tensors], "int64"), needs


def _is_whole_tensor(value: Expr, output: Tensor) -> bool:
    return value.op is Op.LOAD and value.data.dtype == output.dtype


def _reduction_axes(stage: Stage) -> Sequence[Expr]:
    return Reduction.of(stage.values[0]).axes if stage.values[0].op is Op.RESULT else ()


def _unconditional(stage: Stage) -> Stage:
    """Return `stage` with the identity in place of left-out terms, as TVM drops `where`."""
    if stage.values[0].op is not Op.RESULT:
        return stage
    reduction = Reduction.of(stage.values[0])
    pairs = zip(reduction.sources, reduction.reducer.identity, strict=True)
    sources = tuple(select(reduction.where, source, identity) for source, identity in pairs)
    results = replace(reduction, sources=sources, where=TRUE).results()
    # TVM stores every result of a reduction, whether or not it is read.
    kept = {value.data: output for value, output in zip(stage.values, stage.outputs, strict=True)}
    name, shape = stage.outputs[0].name, stage.outputs[0].shape
    outputs = tuple(kept.get(i) or Tensor(name, shape, e.dtype) for i, e in enumerate(results))
    return replace(stage, outputs=outputs, values=results)


def _refuse_traps(graph: Graph, stages: Sequence[Stage]) -> None:
    def refuse(what: str, why: str) -> None:
        raise UnsupportedError(f"{what}, which schedule= does not allow: {why}")

    for tensor in (*graph.inputs, *graph.outputs):
        if tensor.dtype == "bfloat16":
            refuse(f"{tensor.name} is bfloat16", "TVM's conversion loses NaNs")
    for cycle in cycles_of(stages):
        refuse(f"stage {cycle[0].label} is in a scan", "TVM cannot lower one")
    for stage in stages:
        name = f"stage {stage.label}"
        if any(axis.extent.free or axis.extent.reads for axis in _reduction_axes(stage)):
            refuse(f"{name} reduces over a varying range", "TVM leaves an empty one unwritten")
        if any(e.data == "bfloat16" for e in find(Op.ROUNDED, *stage.values)):
            refuse(f"{name} casts to bfloat16", "TVM's conversion loses NaNs")
        for e in walk(*stage.values):
            is_from_data = e.op in _DIVISIONS and (e.dtype != INDEX or e.args[1].reads)
            if is_from_data and e.dtype not in FLOATS and not constant_of(e.args[1]):
                refuse(f"{name} divides integers by data", "a zero would end the process")


class _CarefulWriter(Writer):
    summed: Sequence[Expr] = ()  # the terms of the stage's sum, which may be fused into it

    def _write(self, stage: Stage, attrs: Mapping[str, Any]) -> None:
        reduction = Reduction.of(stage.values[0]) if stage.values[0].op is Op.RESULT else None
        self.summed = reduction.sources if reduction and reduction.reducer.kind is Op.ADD else ()
        super()._write(stage, attrs)

    def _node(self, e: Expr, args: list[Any]) -> Any:
        if e.dtype in FLOATS and e.op in (Op.MAX, Op.MIN):  # TVM's own forgets a NaN
            return tirx.call_llvm_pure_intrin(e.dtype, f"llvm.{e.op}imum", *args)
        if e.dtype in FLOATS and e.op is Op.SUB:  # TVM folds x - x and (x + y) - y
            return tirx.Add(args[0], tirx.Mul(args[1], tirx.const(-1, e.dtype)))
        if may_be_fused(e) and e not in self.summed:
            return fenced(super()._node(e, args))
        if e.op is Op.TANH:  # TVM's own is 0 near 0
            return tirx.call_pure_extern(
                e.dtype, "tanhf" if e.dtype == "float32" else "tanh", *args
            )
        if e.op in (Op.LT, Op.LE, Op.EQ) and e.args[0].dtype in FLOATS:
            # TVM rewrites comparisons and their negations as if there were no NaN.
            comparison = super()._node(e, args)
            if e.op is Op.EQ and e.args[0] is e.args[1]:
                return tirx.Not(tirx.isnan(args[0]))
            return tirx.all(*(tirx.Not(tirx.isnan(arg)) for arg in args), comparison)
        return super()._node(e, args)
