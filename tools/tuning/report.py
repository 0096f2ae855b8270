"""The results of several searches: as lines, as JSON and as a plot."""

import itertools
import json
import statistics
import textwrap
from pathlib import Path

from opkiln.tools.text import printable
from opkiln.tools.tuning.session import Outcome

FORMAT = 1

_LABEL_WIDTH = 48  # characters; a wider legend leaves the axes no room


class Report:
    def __init__(self, seconds: float, path: Path | None) -> None:
        """Start a report. `path` is written after each search, so an interruption loses none."""
        self._seconds, self._path = seconds, path
        self._outcomes: list[tuple[str, Outcome]] = []

    def add(self, name: str, outcome: Outcome) -> str:
        """Add a search, and return a line that describes it."""
        self._outcomes.append((name, outcome))
        if self._path is not None:
            self._path.write_text(self._to_json() + "\n", encoding="utf-8")
        failed = f", {len(outcome.failures)} failed" if outcome.failures else ""
        return printable(
            f"{name}: {outcome.heuristic_seconds * 1e3:.4g} ms to {outcome.seconds * 1e3:.4g} ms, "
            f"{_gain(outcome):.2f}x, in {len(outcome.trials)} trials{failed}"
        )

    def draw(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        for _, outcome in self._outcomes:
            times = [trial.seconds / outcome.trials[0].seconds for trial in outcome.trials]
            elapsed = [trial.elapsed for trial in outcome.trials]
            best = list(itertools.accumulate(times, min))
            axes.step(elapsed, best, ".-", where="post")
        axes.set(xlabel="search time (s)", ylabel="best time / the heuristic's")
        if self._outcomes:
            # Matplotlib skips a label that starts with an underscore, so names are set afterwards.
            blanks = ["-"] * len(axes.lines)
            legend = figure.legend(axes.lines, blanks, loc="outside right upper", fontsize="small")
            for text, (name, _) in zip(legend.get_texts(), self._outcomes, strict=True):
                label = textwrap.fill(printable(name), _LABEL_WIDTH, max_lines=4)
                text.set(text=label, parse_math=False, usetex=False)
        figure.savefig(path)

    def _to_json(self) -> str:
        searches = [
            {
                "name": name,
                "heuristic_seconds": outcome.heuristic_seconds,
                "seconds": outcome.seconds,
                "gain": _gain(outcome),
                "heuristic_config": outcome.trials[0].config,
                "config": outcome.config or outcome.trials[0].config,
                "trials": [[trial.elapsed, trial.seconds] for trial in outcome.trials],
                "failures": outcome.failures,
            }
            for name, outcome in self._outcomes
        ]
        mean = statistics.geometric_mean(_gain(outcome) for _, outcome in self._outcomes)
        fields = {"format": FORMAT, "budget_seconds": self._seconds, "mean_gain": mean}
        return json.dumps({**fields, "searches": searches}, indent=1)


def _gain(outcome: Outcome) -> float:
    return outcome.heuristic_seconds / outcome.seconds
