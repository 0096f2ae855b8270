"""Choose the next config to try: a descent from the best so far, likeliest moves first."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from opkiln.schedules.interface.choices import Settings, dump, parse

# Expected losses, in the logarithm of the time. They order moves of which nothing is known yet.
_LOSS_PER_STEP = 0.02
_LOSS_OF_A_TRADE = 0.03
_LOSS_PER_TRY = 0.004  # of a decision, so that each gets its turn
_LOSS_OF_A_FAILURE = 1.0
_TRADE_TOLERANCE = 1.25


class Change(NamedTuple):
    decision: str
    field: str
    value: Any


Move = tuple[Change, ...]


class Point(NamedTuple):
    """A config that was measured."""

    config: str
    space: Settings
    ratio: float  # of its time to the heuristic's


class Proposal(NamedTuple):
    config: str  # only what differs from the heuristic, so that the rules adapt all the rest
    move: Move
    origin_ratio: float


class Search:
    def __init__(self, heuristic: Point, known: Iterable[str]) -> None:
        """Start from the heuristic. `known` are configs that need no trial."""
        self.points = [heuristic]  # the best first
        self.seen = {heuristic.config, *known}
        self._heuristic = parse(heuristic.config)
        self._losses: dict[Move, float] = {}
        self._tries = Counter[str]()

    def propose(self, count: int) -> list[Proposal]:
        """Return at most `count` proposals; none once every point's neighbours have been tried."""
        return list(itertools.islice(self._proposals(), count))

    def report(self, proposal: Proposal, point: Point | None) -> None:
        """Record a proposal's result. `point` is None if it failed."""
        if point is not None:
            self.points = sorted([*self.points, point], key=lambda known: known.ratio)
        loss = math.log(point.ratio / proposal.origin_ratio) if point else _LOSS_OF_A_FAILURE
        self._losses[proposal.move] = loss

    def _proposals(self) -> Iterator[Proposal]:
        for origin in self.points:
            taken = parse(origin.config)
            own = {
                key: {f: v for f, v in fields.items() if self._heuristic.get(key, {}).get(f) != v}
                for key, fields in taken.items()
            }
            losses = {
                move: self._expected_loss(move, taken, origin.space)
                for move in (*single_moves(taken, origin.space), *_trades(taken, origin.space))
            }
            while losses:
                move = min(
                    losses, key=lambda m: losses[m] + _LOSS_PER_TRY * self._tries[m[0].decision]
                )
                del losses[move]
                if (whole := dump(moved(taken, move))) not in self.seen:
                    self.seen.add(whole)
                    self._tries[move[0].decision] += 1
                    yield Proposal(dump(moved(own, move)), move, origin.ratio)

    def _expected_loss(self, move: Move, taken: Settings, space: Settings) -> float:
        """Return the loss that this move had before, or else an estimate from shorter moves."""
        if move in self._losses:
            return self._losses[move]
        if len(move) > 1:
            singles = [self._expected_loss((change,), taken, space) for change in move]
            return _LOSS_OF_A_TRADE + min(singles) / 2
        decision, field, value = move[0]
        values = space[decision][field]
        low, high = sorted((values.index(taken[decision][field]), values.index(value)))
        between = [(Change(decision, field, v),) for v in values[low + 1 : high]]
        known = [self._losses[shorter] for shorter in between if shorter in self._losses]
        return _LOSS_PER_STEP * (high - low) + max(known, default=0.0)


def moved(settings: Settings, move: Move) -> Settings:
    changed = {key: dict(fields) for key, fields in settings.items()}
    for decision, field, value in move:
        changed.setdefault(decision, {})[field] = value
    return changed


def single_moves(taken: Settings, space: Settings) -> Iterator[Move]:
    for decision, fields in space.items():
        for field, values in fields.items():
            yield from (
                (Change(decision, field, v),) for v in values if v != taken[decision][field]
            )


def _trades(taken: Settings, space: Settings) -> Iterator[Move]:
    """Yield the moves that change two sizes of one decision and keep their product."""
    for decision, fields in taken.items():
        sizes = [field for field, value in fields.items() if type(value) is int and value > 0]
        for f, g in itertools.combinations(sizes, 2):
            for a, b in itertools.product(space[decision][f], space[decision][g]):
                growth = a * b / (fields[f] * fields[g])
                is_even = 1 / _TRADE_TOLERANCE <= growth <= _TRADE_TOLERANCE
                if is_even and a != fields[f] and b != fields[g]:
                    yield Change(decision, f, a), Change(decision, g, b)
