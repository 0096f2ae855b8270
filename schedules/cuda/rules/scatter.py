"""The rule for scatters: one kernel sets the outputs, and another folds the elements into them.

With atomics each element has a thread. For a fixed order each thread owns some outputs, looks at
all the elements that could reach them, and keeps those that do.
"""

from dataclasses import dataclass

from opkiln.dsl.dtypes import FLOATS, itemsize
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import Expr, node, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.analysis import scatters
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.analysis.scatters import Scatter, Term
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import by_stride, leading_offset
from opkiln.schedules.cuda.kernels import At, Kernel, Loop, Statement
from opkiln.schedules.cuda.rules import maps
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.threads import positions, real_axes, serial, writes_of
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.lowering.memory import fetch

_THREADS = 128  # in a block; a rough estimate


@dataclass(frozen=True)
class OrderedConfig:
    owners: int  # ranges of the first scattered axis


def match(context: Context, stage: Stage) -> Scatter | Declined:
    return scatters.match(stage.axes, stage.values)


def apply(context: Context, choices: Choices, stage: Stage, found: Scatter) -> list[Kernel]:
    store, axes, dtype = Store.of(stage), real_axes(stage), stage.outputs[0].dtype
    is_exact = dtype not in FLOATS
    has_atomics = found.reducer.kind is not None and itemsize(dtype) >= 4
    kernels = [maps.over(context, choices, axes, writes_of(store.with_values(found.start)))]
    for term in found.terms:
        rest = [axis for axis in axes if axis not in term.positions]
        if has_atomics and (is_exact or not context.limits.reproducible):
            kernels.append(_with_atomics(context, choices, store, term, rest))
            kernels[-1].is_reproducible = is_exact
        else:
            kernels.append(_in_order(context, choices, store, term, rest))
    return kernels


def _with_atomics(
    context: Context, choices: Choices, store: Store, term: Term, rest: list[Expr]
) -> Kernel:
    (plain,) = writes_of(term.destination(store))
    effect = node(Op.ATOMIC, "void", plain.args, (*plain.data, term.reduction.reducer.kind))
    ragged = [k for k in term.reduction.axes if k.extent.free or k.extent.reads]
    spread = [axis for axis in (*rest, *term.reduction.axes) if axis not in ragged]
    spread = by_stride(spread, leading_offset(term.reduction))
    if not ragged:
        return maps.over(context, choices, spread, [effect])
    return _serially(spread, ragged, [effect])


def _in_order(
    context: Context, choices: Choices, store: Store, term: Term, rest: list[Expr]
) -> Kernel:
    axis, position = next(iter(term.positions.items()))
    most = max(min(typical(axis.extent), context.gpu.busy_threads // max(volume(rest), 1)), 1)
    config = choices.pick("scatter", OrderedConfig(most), owners=(1, -(-most // 8)))
    owner, share = variable("owner", config.owners), index.ceildiv(axis.extent, config.owners)
    arrival = term.destination(store).only_where(logic.within(position - owner * share, share))
    # The guard keeps a thread from reading outputs that another is writing.
    old = [fetch(tensor, arrival.offset, arrival.where) for tensor in store.tensors]
    effects = writes_of(arrival.with_values(term.reduction.reducer.combine(old, arrival.values)))
    return _serially([owner, *rest], list(term.reduction.axes), effects)


def _serially(spread: list[Expr], looped: list[Expr], effects: list[Expr]) -> Kernel:
    """Return a kernel with a thread for each point of `spread`, which loops over `looped`."""
    flat = variable("position", index.product(axis.extent for axis in spread))
    body: list[Statement] = [serial(effects)]
    for axis in reversed(looped):
        body = [Loop(axis, body)]
    for axis, position in positions(flat, spread).items():
        body = [At(axis, position, body)]
    kernel = Kernel.of(index.ceildiv(flat.extent, _THREADS), _THREADS)
    kernel.body = [At(flat, kernel.block * _THREADS + kernel.thread, body)]
    return kernel
