"""One search: candidates are built side by side, then checked and timed, and the best kept."""

import contextlib
import functools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from opkiln.dsl.errors import ExecutionError
from opkiln.schedules.interface.choices import Settings
from opkiln.schedules.interface.formula import evaluate
from opkiln.schedules.interface.program import Program
from opkiln.targets.cpu.cores import core_count
from opkiln.targets.interface.image import Image
from opkiln.tools.compile.cache.folder import cache_folder
from opkiln.tools.compile.cache.keys import compiler_digest
from opkiln.tools.compile.cache.records import Record, Records
from opkiln.tools.compile.request import Request
from opkiln.tools.measure.worker import Failure, Worker, share_out
from opkiln.tools.runtime.shapes import match
from opkiln.tools.tuning.progress import progress_bar
from opkiln.tools.tuning.runners import Runners
from opkiln.tools.tuning.search import Point, Proposal, Search
from opkiln.tools.tuning.stopwatch import Experiment, Race

_MOST_BUILDERS = 16
_RACE_SECONDS = 0.03
_RACE_OVERHEAD = 0.15  # seconds to load and check a candidate, and to time a quick one
_FINALISTS = 3
_FINAL_SHARE, _LONGEST_FINAL_SECONDS = 0.08, 3.0
# A winner is faster than the heuristic by this much in three rounds of four.
_WINNING_RATIO = 0.99
# A candidate is not compiled if the cost function puts it at this many times the heuristic.
_HOPELESS = 6
# A job that takes a second more than this many times the heuristic's is taken to hang.
_PATIENCE = 10
_STARTING_SECONDS = 60


class Budget(NamedTuple):
    start: float  # by time.monotonic
    seconds: float
    candidates: float = float("inf")


class Trial(NamedTuple):
    config: str
    seconds: float  # of a call, at the pace that the heuristic's first measurement had
    elapsed: float  # since the search began


@dataclass
class Outcome:
    config: str | None = None  # None if the heuristic's is the best
    seconds: float = 0.0
    heuristic_seconds: float = 0.0
    trials: list[Trial] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # by config, the cause


class _Built(NamedTuple):
    image: Image
    space: Settings


def search(request: Request, experiment: Experiment, budget: Budget, runners: Runners) -> Outcome:
    """Search within `budget`. Each trial is stored at once, and the winner at the end."""
    with contextlib.ExitStack() as stack:
        for worker in runners.workers:
            stack.enter_context(worker)
        show = stack.enter_context(progress_bar(request.label, budget.seconds))
        session = _Session(request, experiment, budget, runners)
        for builder in session.builders:
            stack.enter_context(builder)
        while session.try_some():
            best = session.search.points[0].ratio
            show(time.monotonic() - budget.start, len(session.outcome.trials), session.pace, best)
        return session.finish()


class _Session:
    def __init__(
        self, request: Request, experiment: Experiment, budget: Budget, runners: Runners
    ) -> None:
        self.request, self.budget, self.runners = request, budget, runners
        self.records, self.outcome = Records(cache_folder()), Outcome()
        self.images = {experiment.heuristic.config: experiment.heuristic}
        self.heuristic = experiment.heuristic.config

        start = time.monotonic()
        program = request.schedule(None)
        self.build_patience = 1 + _PATIENCE * max(time.monotonic() - start, 0.3)
        inputs = program.interface.buffers[: len(experiment.shapes)]
        sizes = match([(buffer.name, buffer.shape) for buffer in inputs], experiment.shapes)
        compile_one = functools.partial(_build, request, sizes, _cycles(program, sizes))
        count = min(core_count(), _MOST_BUILDERS)
        self.builders = [Worker(lambda: compile_one) for _ in range(count)]

        start = time.monotonic()
        self.pace = self._time_heuristic()
        self.race_cost = min(time.monotonic() - start, _RACE_OVERHEAD + 10 * self.pace)
        self.race_patience = 1 + _PATIENCE * (time.monotonic() - start)
        self.final_seconds = min(_FINAL_SHARE * budget.seconds, _LONGEST_FINAL_SECONDS)
        # A final checks each finalist and runs three rounds at the least.
        reserve = self.final_seconds + _FINALISTS * self.race_cost / 2
        self.deadline = budget.start + budget.seconds - reserve

        known = self.records.trials(request.key, compiler_digest())
        self.record = self.records.find(request.key)
        ranked = sorted((ratio, config) for config, ratio in known.items() if ratio and ratio < 1)
        again = [self.record.config] if self.record else []
        again += [config for _, config in ranked[:_FINALISTS]]
        self.search = Search(Point(self.heuristic, program.space, 1.0), [*known, *again])
        self.pending = [Proposal(c, (), 1.0) for c in dict.fromkeys(again) if c != self.heuristic]
        self.settled = {self.heuristic, *(config for config in known if config not in again)}
        self.allowed = budget.candidates
        self.is_record_untried = self.record is not None and self.record.config != self.heuristic

    def try_some(self) -> bool:
        """Try a round of candidates. Return False if no time or no candidate was left."""
        room = min(2 * max(len(self.builders), len(self.runners.workers)), self.allowed)
        if time.monotonic() >= self.deadline or not self.runners.workers:
            return False
        proposals, self.pending = self.pending or self.search.propose(int(max(room, 0))), []
        self.allowed -= len(proposals)
        # Building and timing take turns, or the one would disturb the other.
        built = self._build(proposals)
        races = [Race([candidate.image], _RACE_SECONDS) for _, candidate in built.values()]
        for race, times in self.runners.run(races, self.race_patience, self.deadline):
            config = race.images[0].config
            proposal, candidate = built[config]
            if isinstance(times, Failure):
                self._fail(proposal, config, times)
                continue
            ratio = statistics.median(_ratios(times[1], times[0]))
            self._report(proposal, Point(config, candidate.space, ratio))
            self.images[config] = candidate.image
            self._note(config, ratio * self.pace)
            self.records.store_trial(self.request.key, compiler_digest(), config, ratio)
        leaders = {point.config for point in self.search.points[:_FINALISTS]}
        kept = {self.heuristic, *leaders, *([self.record.config] if self.record else [])}
        self.images = {config: image for config, image in self.images.items() if config in kept}
        return bool(proposals)

    def finish(self) -> Outcome:
        """Store the winner of a final race, as the best of many noisy trials looks too fast."""
        outcome, finalists = self.outcome, [c for c in self.images if c != self.heuristic]
        outcome.seconds = outcome.heuristic_seconds = self.pace
        race = Race([self.images[config] for config in finalists], self.final_seconds)
        patience = self.final_seconds + _FINALISTS * self.race_patience
        finals = self.runners.run([race] if finalists else [], patience, float("inf"))
        times = next((times for _, times in finals if not isinstance(times, Failure)), None)
        # A record stands until it has lost a final, or has failed.
        if self.record and (self.is_record_untried or (times is None and finalists)):
            outcome.config = self.record.config
            outcome.seconds *= self.record.seconds / self.record.heuristic_seconds
            return outcome
        if times is not None:
            outcome.seconds = outcome.heuristic_seconds = statistics.median(times[0])
            for config, own in zip(finalists, times[1:], strict=True):
                _, middle, upper = statistics.quantiles(_ratios(own, times[0]))
                if upper < _WINNING_RATIO and middle * outcome.heuristic_seconds < outcome.seconds:
                    outcome.config, outcome.seconds = config, middle * outcome.heuristic_seconds
        winner = self.images[outcome.config or self.heuristic]
        self.request.keep(winner)
        seconds = outcome.seconds, outcome.heuristic_seconds
        self.records.store(Record(self.request.key, self.request.label, winner.config, *seconds))
        return outcome

    def _time_heuristic(self) -> float:
        """Return the heuristic's time. It is measured on every runner, which readies each."""
        races = [Race([], _RACE_SECONDS) for _ in self.runners.workers]
        patience = max(_STARTING_SECONDS, self.budget.seconds)
        outcomes = [times for _, times in self.runners.run(races, patience, float("inf"))]
        paces = [statistics.median(t[0]) for t in outcomes if not isinstance(t, Failure)]
        if not paces:
            cause = outcomes[0].cause if outcomes else "every server was lost"
            raise ExecutionError(f"the heuristic's kernel cannot be timed: {cause}")
        self._note(self.heuristic, paces[0])
        return paces[0]

    def _build(self, proposals: Sequence[Proposal]) -> dict[str, tuple[Proposal, _Built]]:
        """Compile proposals, and return the new candidates by config. Two may come to one."""
        # What is built too late to be timed is built in vain.
        deadline = self.deadline - min(len(proposals) * self.race_cost, self.budget.seconds / 4)
        built = {}
        for _, proposal, made in share_out(self.builders, proposals, self.build_patience, deadline):
            if isinstance(made, Failure):
                self._fail(proposal, proposal.config, made)
            elif made is None:
                self._report(proposal, None)
            elif made.image.config not in self.settled:
                self.settled.add(made.image.config)
                self.search.seen.add(made.image.config)
                built[made.image.config] = proposal, made
            else:
                self._tried(proposal)
        if time.monotonic() >= deadline:
            self.allowed = 0
        return built

    def _report(self, proposal: Proposal, point: Point | None) -> None:
        self.search.report(proposal, point)
        self._tried(proposal)

    def _tried(self, proposal: Proposal) -> None:
        if self.record and proposal.config == self.record.config:
            self.is_record_untried = False

    def _fail(self, proposal: Proposal, config: str, failure: Failure) -> None:
        self._report(proposal, None)
        self.outcome.failures[config] = failure.cause
        if not failure.is_timeout:  # which a busy machine can cause
            self.records.store_trial(self.request.key, compiler_digest(), config, None)

    def _note(self, config: str, seconds: float) -> None:
        self.outcome.trials.append(Trial(config, seconds, time.monotonic() - self.budget.start))


def _build(
    request: Request, sizes: dict[str, int], heuristic_cycles: int, proposal: Proposal
) -> _Built | None:
    """Compile a candidate, or return None if the cost function rules it out."""
    program = request.schedule(proposal.config, strict=False)
    if proposal.move and _cycles(program, sizes) > _HOPELESS * heuristic_cycles:
        return None
    return _Built(request.target.compile(program), program.space)


def _cycles(program: Program, sizes: dict[str, int]) -> int:
    return sum(evaluate(step.cycles, sizes) for step in program.interface.steps)


def _ratios(times: Sequence[float], heuristic: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(times, heuristic, strict=True)]
