"""Prefetching for a scan whose tensors lie along time.

A block then begins a short run in each sequence, too many for the hardware to follow. So the steps,
which touch only scratch, ask for the block's outputs and for the next block's inputs.
"""

from collections.abc import Iterator, Sequence

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, Tensor, constant_of
from opkiln.dsl.ir.numeric import Assume
from opkiln.dsl.ir.rewrite import substitute
from opkiln.schedules.analysis.strides import flat_offset, stride
from opkiln.schedules.cpu.rules import tiling
from opkiln.schedules.cpu.rules.scan.frame import Frame
from opkiln.schedules.cpu.statements import Prefetch
from opkiln.schedules.interface.program import ALIGNMENT


def prefetches(
    frame: Frame, reads: Sequence[Expr], beside: Tensor, is_reverse: bool
) -> Iterator[Prefetch]:
    """Yield the prefetches for a nest that loads a row of `beside`, a copy of one of `reads`."""
    sequences = [axis for axis in tiling.inner_axes(frame.cuts) if axis.extent is not ONE]
    count = constant_of(index.product(beside.shape[1:]))
    next_block = -frame.size if is_reverse else frame.size
    runs = [*((e.data, flat_offset(e) + next_block) for e in reads), *_outputs(frame)]
    is_near = frame.builder.context.is_cached({tensor for tensor, _ in runs}, Assume.SINGLE)
    if is_near or len(sequences) != 1 or count is None:
        return
    for tensor, offset in runs:
        # Each step asks for a line of one sequence in every `line`, and they take turns.
        line = ALIGNMENT // itemsize(tensor.dtype)
        for first in range(0, count, line):
            place = {frame.step: frame.step // line * line, sequences[0]: first + frame.step % line}
            yield Prefetch(beside, tensor, substitute(offset, place), every=count, pace=ZERO)


def _outputs(frame: Frame) -> Iterator[tuple[Tensor, Expr]]:
    """Yield the tensors that readers write along time, each with the offset of the block's step."""
    for reader in frame.scan.readers:
        if reader.time is not None and reader.reduction is None:
            place = {v: cut.position for v, cut in zip(reader.sequences, frame.cuts, strict=True)}
            place[reader.time] = frame.origin + reader.shift + frame.step
            offset = substitute(reader.store.offset, place)
            if stride(offset, frame.step) == 1 and set(reader.axes) <= place.keys():
                yield from ((tensor, offset) for tensor in reader.store.tensors)
