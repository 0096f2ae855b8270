"""Running a tile's stages in one nest where their loops are the same, so that they share loads."""

import math
from collections.abc import Sequence
from dataclasses import replace

from opkiln.dsl.ir.expr import Expr, find, walk
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import transform, with_extent
from opkiln.schedules.analysis.costs import outer_reductions, reduced_axes
from opkiln.schedules.cpu.statements import Nest, tensors_of
from opkiln.schedules.interface.machine import Machine

# These limits are rough estimates.
_LARGEST_BODY = 600  # nodes, with all unrolled copies
_TEMPORARIES = 6  # registers


def merged(machine: Machine, nests: Sequence[Nest]) -> list[Nest]:
    """Return `nests`, each moved into an earlier one if it can be. Every value keeps its bits."""
    done: list[Nest] = []
    for nest in nests:
        for place in _movable_to(nest, done):
            if (both := _together(done[place], nest)) and _fits(both, machine):
                done[place] = both
                break
        else:
            done.append(nest)
    return done


def _movable_to(nest: Nest, earlier: Sequence[Nest]) -> range:
    """Return the places after the last nest that writes what `nest` needs."""
    needed = set(tensors_of([nest]))
    sources = (i for i, e in enumerate(earlier) for w in e.writes if needed.intersection(w.data))
    return range(max(sources, default=-1) + 1, len(earlier))


def _together(first: Nest, second: Nest) -> Nest | None:
    """Return one nest for both, if they differ only in their writes and load a vector alike."""
    own, other = _variables(first), _variables(second)
    if len(own) != len(other) or first.lane is None or first.shortcut:
        return None
    names = {old.data: new for old, new in zip(other, own, strict=True)}

    def rename(e: Expr) -> Expr | None:
        return with_extent(names[e.data], e.extent) if e.op is Op.VAR and e.data in names else None

    if transform(other, rename) != own:
        return None
    alike = replace(
        second,
        axes=tuple(names[axis.data] for axis in second.axes),
        writes=first.writes,
        lane=second.lane and names[second.lane.data],
        vector=second.vector and names[second.vector.data],
        unroll={names[axis.data]: copies for axis, copies in second.unroll.items()},
    )
    writes = transform(second.writes, rename)
    shared = set(find(Op.FETCH, *first.writes)).intersection(find(Op.FETCH, *writes))
    if alike != first or not any(e.uses(first.vector or first.lane) for e in shared):
        return None
    return replace(first, writes=(*first.writes, *writes))


def _variables(nest: Nest) -> list[Expr]:
    return list(dict.fromkeys([*nest.axes, *filter(None, [nest.lane]), *reduced_axes(nest.writes)]))


def _fits(nest: Nest, machine: Machine) -> bool:
    copies = math.prod(nest.unroll.values())
    innermost = [e for e in find(Op.REDUCE, *nest.writes) if not outer_reductions(e.args)]
    totals = copies * sum(Reduction.of(e).reducer.arity for e in innermost)
    size = copies * sum(1 for _ in walk(*nest.writes))
    return totals <= machine.vector_registers - _TEMPORARIES and size <= _LARGEST_BODY
