"""Check that expressions and graphs are well formed. `OPKILN_VERIFY=1` does so between passes."""

import os
from collections.abc import Iterable

from opkiln.dsl.dtypes import FLOATS, INTEGERS
from opkiln.dsl.ir.expr import INDEX, Expr, tokens, walk
from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.ir.ops import Dtypes, Op
from opkiln.dsl.ir.recurrences import recurrences_of
from opkiln.dsl.ir.reductions import Reduction

_ALLOWED = {
    Dtypes.NUMBER: (*FLOATS, *INTEGERS, INDEX),
    Dtypes.FLOAT: FLOATS,
    Dtypes.INTEGER: (*INTEGERS, INDEX),
    Dtypes.INDEX: (INDEX,),
    Dtypes.LOGIC: ("bool",),
}


class MalformedError(AssertionError):
    """A pass has made something that the table of operations does not allow: a bug in opkiln."""


def is_enabled() -> bool:
    return os.environ.get("OPKILN_VERIFY", "0") != "0"


def verified(graph: Graph, after: str) -> Graph:
    """Return `graph`, having checked it if that is enabled. `after` names the pass that made it."""
    if not is_enabled():
        return graph
    written = set(graph.inputs)
    stages = [part for stage in graph.stages for part in stage.parts]
    steps = {s: set(each.tensors) for each in recurrences_of(stages) for s in each.stages}
    for stage in stages:
        where = f"{after}, stage {stage.label}"
        verify([*stage.values, *stage.axes], where)
        for tensor, value in zip(stage.outputs, stage.values, strict=True):
            if tensor in written or tensor.shape != tuple(axis.extent for axis in stage.axes):
                raise MalformedError(f"after {where}: {tensor.name} is rewritten, or is misshapen")
            if tensor.dtype != value.dtype:
                raise MalformedError(f"after {where}: a {tensor.dtype} tensor gets {value.dtype}")
            if not value.free <= tokens(stage.axes):
                raise MalformedError(f"after {where}: {value} has a variable that is no axis")
        if early := [tensor.name for tensor in stage.reads - written - steps.get(stage, set())]:
            raise MalformedError(f"after {where}: {early} are read before they are written")
        if any(tensor.shape[:1] != stage.outputs[0].shape[:1] for tensor in steps.get(stage, ())):
            raise MalformedError(f"after {where}: the stages of a recurrence differ in length")
        written.update(stage.outputs)
    if missing := [tensor.name for tensor in graph.results if tensor not in written]:
        raise MalformedError(f"after {after}: no stage writes {missing}")
    return graph


def verify(roots: Iterable[Expr], after: str, *, is_lowered: bool = False) -> None:
    """Check each node against its row. Lowered operations are allowed only if `is_lowered`."""
    for e in walk(*roots):
        row = e.op.row
        if row.is_lowered and not is_lowered:
            raise MalformedError(f"after {after}: {e.op} belongs only in a schedule")
        if row.arity not in (None, len(e.args)):
            raise MalformedError(f"after {after}: {e.op} has {len(e.args)} operands")
        if not _has_right_dtypes(e):
            operands = ", ".join(arg.dtype for arg in e.args)
            raise MalformedError(f"after {after}: {e.op} of ({operands}) gives {e.dtype}")


def _has_right_dtypes(e: Expr) -> bool:
    dtypes = [arg.dtype for arg in e.args]
    match e.op.row.dtypes:
        case Dtypes.COMPARE:
            return e.dtype == "bool" and dtypes[0] == dtypes[1] != INDEX
        case Dtypes.INDEX_TEST:
            return e.dtype == "bool" and dtypes == [INDEX]
        case Dtypes.SELECT:
            return dtypes == ["bool", e.dtype, e.dtype]
        case Dtypes.CONVERT:
            return dtypes != [e.dtype]
        case Dtypes.LOAD:
            return e.dtype == e.data.dtype and dtypes == [INDEX] * len(e.data.shape)
        case Dtypes.ACCESS if e.op is Op.FETCH:
            return e.dtype == e.data.dtype and dtypes == [INDEX, "bool"]
        case Dtypes.ACCESS:
            return dtypes == [INDEX, "bool", *(tensor.dtype for tensor in e.data)]
        case Dtypes.OWN:
            return e.op is not Op.REDUCE or _is_well_formed(Reduction.of(e))
        case rule:
            return e.dtype in _ALLOWED[rule] and all(dtype == e.dtype for dtype in dtypes)


def _is_well_formed(reduction: Reduction) -> bool:
    reducer = reduction.reducer
    parts = (reduction.sources, reducer.left, reducer.right, reducer.results, reducer.identity)
    return (
        reduction.where.dtype == "bool"
        and all(axis.op is Op.VAR for axis in reduction.axes)
        and len({tuple(e.dtype for e in part) for part in parts}) == 1
    )
