"""Computing once, for each step, a costly value that several stages of a scan have inlined."""

from dataclasses import replace

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir.expr import Expr, Tensor, tokens, walk
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import Recurrence
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.dsl.ir.values import load
from opkiln.schedules.analysis.costs import cost
from opkiln.schedules.analysis.scans.readers import reader_of
from opkiln.schedules.analysis.scans.units import Scan
from opkiln.schedules.analysis.stores import Store

_COSTLY = 12  # operations; a rough estimate of what is worth a write and a read


def with_shared_values(scan: Scan) -> Scan:
    """Make each such value a stage of the recurrence that runs first in a block."""
    own = set(scan.outputs)
    for stage in scan.recurrences[0].stages:
        values = walk(*Store.of(stage).values, skip=(Op.REDUCE,))
        for e in reversed([e for e in values if e.dtype in FLOATS and e.reads.isdisjoint(own)]):
            if (
                e.uses(stage.axes[0])
                and cost([e]) >= _COSTLY
                and (shared := _sharing(scan, stage, e))
            ):
                return with_shared_values(shared)
    return scan


def _sharing(scan: Scan, first: Stage, e: Expr) -> Scan | None:
    """Return `scan` with a stage for `e`, which is part of `first`, if another stage has it too."""
    places = _places(scan, first)
    if e.free != tokens(places):
        return None
    tensor = Tensor(e.op.label, tuple(axis.extent for axis in places), e.dtype)
    there = {stage: _places(scan, stage) for each in scan.recurrences for stage in each.stages}
    there |= {r.stage: [r.time - r.shift, *r.sequences] for r in scan.readers if r.time is not None}
    changed = {}
    for stage, position in there.items():
        (same,), values = (
            substitute_all([e], dict(zip(places, position, strict=True))),
            Store.of(stage).values,
        )
        if same in walk(*values):
            changed[stage] = replace(
                stage, values=tuple(replace_nodes(values, {same: load(tensor, position)}))
            )
    if len(changed) < 2:
        return None
    steps = [tuple(changed.get(s, s) for s in each.stages) for each in scan.recurrences]
    steps[0] = (Stage((tensor,), tuple(places), (e,)), *steps[0])
    sequences = [
        replace(axis, dims=axis.dims | {tensor: dim}) for dim, axis in enumerate(scan.sequences, 1)
    ]
    directions = scan.directions | {tensor: scan.directions[first.outputs[0]]}
    readers = [
        reader_of(changed.get(r.stage, r.stage), directions, sequences) for r in scan.readers
    ]
    if not all(readers):
        return None
    return Scan.joining(list(map(Recurrence, steps)), list(filter(None, readers)), sequences)


def _places(scan: Scan, stage: Stage) -> list[Expr]:
    return [stage.axes[0], *(stage.axes[axis.dims[stage.outputs[0]]] for axis in scan.sequences)]
