"""A scan, as the rules get it."""

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.ir.expr import Tensor, find
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import (
    Recurrence,
    flattened,
    lag_of,
)
from opkiln.dsl.process import cached_property
from opkiln.schedules.analysis.scans.readers import MOST_LAG, Reader
from opkiln.schedules.analysis.scans.sequences import SequenceAxis
from opkiln.schedules.analysis.units import Unit


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(Unit):
    """`replayed` runs in the other direction, and `recurrence` reads its steps.

    One step of it in every block is kept, and the others are computed again from that.
    """

    recurrence: Recurrence
    replayed: Recurrence | None
    readers: tuple[Reader, ...]
    sequences: tuple[SequenceAxis, ...]

    @classmethod
    def joining(
        cls,
        recurrences: Sequence[Recurrence],
        readers: Sequence[Reader],
        sequences: Sequence[SequenceAxis],
    ) -> "Scan":
        return cls.of(
            [*flattened(recurrences), *(reader.stage for reader in readers)],
            recurrence=recurrences[-1],
            replayed=recurrences[0] if len(recurrences) > 1 else None,
            readers=tuple(readers),
            sequences=tuple(sequences),
        )

    @property
    def recurrences(self) -> list[Recurrence]:
        return [each for each in (self.replayed, self.recurrence) if each is not None]

    @cached_property
    def directions(self) -> dict[Tensor, int]:
        return {t: direction_of(each) for each in self.recurrences for t in each.tensors}

    @cached_property
    def halos(self) -> dict[Tensor, int | None]:
        """Return how many steps back each tensor is read; None if that is far, or varies."""
        lags = {t: [reader.reach.get(t, 0) for reader in self.readers] for t in self.directions}
        for stage in (stage for each in self.recurrences for stage in each.stages):
            for e in (e for e in find(Op.LOAD, *stage.values) if e.data in lags):
                lag = lag_of(stage, e) * self.directions[e.data]
                lags[e.data].append(lag.data if lag.op is Op.CONST else MOST_LAG + 1)
        most = {tensor: max(own, default=0) for tensor, own in lags.items()}
        return {tensor: lag if lag <= MOST_LAG else None for tensor, lag in most.items()}


def direction_of(recurrence: Recurrence) -> int:
    return -1 if recurrence.is_reverse else 1
