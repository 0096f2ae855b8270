"""The rule for a scan: a task takes a box of sequences through time, a block of steps at a time."""

from collections.abc import Set
from dataclasses import replace

from opkiln.dsl.ir.expr import Tensor
from opkiln.dsl.ir.numeric import typical
from opkiln.schedules.analysis.scans.units import Scan
from opkiln.schedules.cpu.rules import tiling
from opkiln.schedules.cpu.rules.context import Builder
from opkiln.schedules.cpu.rules.scan import along_time, blocking
from opkiln.schedules.cpu.rules.scan.frame import Frame
from opkiln.schedules.cpu.rules.scan.readers import Reading
from opkiln.schedules.cpu.rules.scan.steps import Steps
from opkiln.schedules.cpu.statements import Statement, loops


def apply(builder: Builder, scan: Scan, read_later: Set[Tensor]) -> None:
    """Add the scan's steps. Of its recurrence's tensors, only those in `read_later` are stored."""
    context, choices, own = builder.context, builder.choices, scan.recurrence
    stored = set(scan.outputs) if context.is_frugal else read_later
    fold = along_time.match(scan, stored)
    if fold and not choices.switch("lanes", "along_time", not choices.group_omits("lanes")):
        fold = None
    if fold:
        config = choices.pick("scan", along_time.heuristic(context), steps=along_time.STEPS)
        cuts = [tiling.Cut.of(axis.variable, 1) for axis in scan.sequences]
        builder.remark("vectors run along time, and are folded across their lanes")
    else:
        usual = blocking.heuristic(context, scan)
        config = choices.pick("scan", usual, sequences=blocking.SEQUENCES, steps=blocking.STEPS)
        cuts = blocking.cuts_of(scan, config)
        halves = blocking.halved(scan, cuts)
        if halves and choices.switch(
            "small_batch", "halved", not choices.group_omits("small_batch")
        ):
            cuts = halves
    alone = replace(context, machine=replace(context.machine, threads=1))
    inside = replace(builder, context=replace(alone, repeats=max(typical(own.length), 1)))
    frame = Frame(inside, scan, cuts, config.steps, stored)
    readings = [Reading(frame, reader) for reader in scan.readers]
    task = [statement for reading in readings for statement in reading.start]
    block = list[Statement]()
    if replayed := scan.replayed:
        steps, (keeping, restoring) = (
            Steps(frame, replayed).loops(),
            frame.checkpoints(replayed.tensors),
        )
        if keeping:
            ahead = [*keeping, *steps, *frame.carrying(replayed.tensors)]
            task += frame.over_blocks(ahead, replayed.is_reverse)
        block += [*restoring, *steps]
        names = ", ".join(stage.label for stage in replayed.stages)
        builder.remark(f"kept at one step in {frame.size}, and computed again between: {names}")
    block += [along_time.steps(frame, fold)] if fold else Steps(frame, own).loops()
    block += [statement for reading in readings for statement in reading.loops()]
    task += frame.over_blocks([*block, *frame.carrying(own.tensors)], own.is_reverse)
    if frame.windows:
        names = ", ".join(dict.fromkeys(tensor.name for tensor in frame.windows))
        builder.remark(f"kept for a block of {frame.size} steps, never stored: {names}")
    builder.add_step(loops(tiling.outer_axes(cuts), task, parallel=True))
    for stage in filter(None, (reading.finishing for reading in readings)):
        builder.add_stage(stage)
