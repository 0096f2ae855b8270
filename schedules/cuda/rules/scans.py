"""The rule for a recurrence: a thread or a block takes each sequence through time.

A block shares a step's points, or else, where a law lets it, a run of steps.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import Expr, Tensor, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import Assume, typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import substitute_all, transform
from opkiln.dsl.ir.values import const
from opkiln.schedules.analysis.scans.laws import Step
from opkiln.schedules.analysis.scans.units import Scan
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cuda.kernels import At, Barrier, Do, Kernel, Loop, Statement
from opkiln.schedules.cuda.rules import prefixes
from opkiln.schedules.cuda.rules.context import Context
from opkiln.schedules.cuda.rules.threads import (
    distributed,
    positions,
    power_of_two,
    real_axes,
    serial,
    size_of,
    writes_of,
)
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.gpu import WARP
from opkiln.schedules.lowering.memory import fetch, write

# These figures are rough estimates.
_THREADS = 128
_LANES = (1, 32, 64, 128, 256)
_FEW_POINTS = 4  # of a step, which one thread takes in turn
_LONG = 256  # steps


@dataclass(frozen=True)
class ScanConfig:
    lanes: int  # threads that share a sequence


def apply(
    context: Context,
    choices: Choices,
    scan: Scan,
    following: Stage | None,
    kept: Sequence[Set[Tensor]],
) -> tuple[list[Kernel], bool]:
    """Return a scan's kernels, and whether they compute `following` too.

    `kept` has the tensors that are needed after the scan, and then after `following`.
    """
    own, step = scan.recurrence, Step.of(scan.recurrence)
    law = step and step.as_prefixes()
    points = max(volume(_axes_of_a_step(scan, stage)) for stage in own.stages)
    is_idle = volume(axis.variable for axis in scan.sequences) * WARP < context.gpu.busy_threads
    lanes = power_of_two(points, WARP, _LANES[-1]) if points > _FEW_POINTS else 1
    if law and is_idle and typical(own.length, Assume.LONG) >= _LONG:
        lanes = _THREADS
    lanes = choices.pick("scan", ScanConfig(lanes), lanes=_LANES).lanes
    if step and law and lanes > 1:
        return prefixes.apply(context, choices, step, lanes, following, kept)
    count, time = size_of([axis.variable for axis in scan.sequences]), variable("t", own.length)
    kernel = (
        Kernel.of(count, lanes)
        if lanes > 1
        else Kernel.of(index.ceildiv(count, _THREADS), _THREADS)
    )
    sequence, is_scalar = (
        variable("sequence", count),
        not any(_axes_of_a_step(scan, s) for s in own.stages),
    )
    held = _Registers(kernel, scan, kept[0], is_used=is_scalar and lanes == 1)
    body = list[Statement]()
    for stage in own.stages:
        axes, mine = _axes_of_a_step(scan, stage), _sequence_axes(scan, stage)
        flat, now = (
            variable("point", size_of(axes)),
            time.extent - 1 - time if own.is_reverse else time,
        )
        point = {stage.axes[0]: now} | positions(sequence, mine) | positions(flat, axes)
        effects = [serial(substitute_all(held.writes(stage), point))]
        if lanes > 1:
            body += [distributed(flat, kernel.thread, effects), Barrier()]
        else:
            body += [Loop(flat, effects)] if axes else effects
    number = kernel.block if lanes > 1 else kernel.block * _THREADS + kernel.thread
    kernel.body = [At(sequence, number, [*held.start(), Loop(time, [*body, *held.advance()])])]
    return [kernel], False


def _sequence_axes(scan: Scan, stage: Stage) -> list[Expr]:
    return [stage.axes[axis.dims[stage.outputs[0]]] for axis in scan.sequences]


def _axes_of_a_step(scan: Scan, stage: Stage) -> list[Expr]:
    taken = (stage.axes[0], *_sequence_axes(scan, stage))
    return [axis for axis in real_axes(stage) if axis not in taken]


class _Registers:
    """The last few steps of a thread's own sequence, the newest first."""

    def __init__(self, kernel: Kernel, scan: Scan, kept: Set[Tensor], *, is_used: bool) -> None:
        self.directions, self.kept = scan.directions, kept
        self.held = {
            tensor: kernel.new_private(tensor.name, halo + 1, tensor.dtype)
            for tensor, halo in scan.halos.items()
            if is_used and halo is not None
        }

    def start(self) -> list[Statement]:
        zeros = [write(t, i, const(0, t.dtype)) for t, i in self._older()]
        return [Do(zeros)] if zeros else []

    def advance(self) -> list[Statement]:
        moves = [write(t, i, fetch(t, i - 1)) for t, i in self._older()]
        return [Do(moves)] if moves else []

    def writes(self, stage: Stage) -> list[Expr]:
        store = Store.of(stage)

        def read(e: Expr) -> Expr | None:
            if e.op is not Op.LOAD or e.data not in self.held:
                return None
            return fetch(
                self.held[e.data], (store.indices[0] - e.args[0]) * self.directions[e.data]
            )

        pairs = zip(
            store.tensors, writes_of(store.with_values(transform(store.values, read))), strict=True
        )
        effects = list[Expr]()
        for tensor, effect in pairs:
            effects += [write(self.held[tensor], 0, effect.args[2])] if tensor in self.held else []
            effects += [effect] if tensor in self.kept or tensor not in self.held else []
        return effects

    def _older(self) -> list[tuple[Tensor, int]]:
        return [(t, i) for t in self.held.values() for i in range(1, t.shape[0].data)]
