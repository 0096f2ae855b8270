"""Verify this bundle's kernels on a GPU, tune its rows and time them. Needs NumPy and PyTorch."""

import argparse
import functools
import json
import time
from pathlib import Path
from typing import Any

from opkiln.tools.bench.bundle.jobs import Entry, Jobs
from opkiln.tools.bench.bundle.paths import PATHS
from opkiln.tools.measure.worker import Failure, Worker

FORMAT = 2
_LEAST_GAIN = 1.03  # over the heuristic, for another config to be recorded


class Run:
    """Gives each job to a child, so that a kernel that faults or hangs costs only that job.

    This process never touches the GPU, and so a new child is a quick fork.
    """

    def __init__(self, worker: Worker, options: argparse.Namespace) -> None:
        self._worker, self._options = worker, options
        self._deadline = time.monotonic() + 60 * options.minutes
        self.report: Entry = {"format": FORMAT, "paths": [], "cases": [], "rows": []}
        self.records: list[Entry] = []

    def job(self, *job: Any) -> Entry:
        if time.monotonic() > self._deadline:
            return {"status": "skipped", "message": "the time was up"}
        outcome = self._worker.call(job, self._options.timeout)
        if isinstance(outcome, Failure):
            return {"status": "hung" if outcome.is_timeout else "error", "message": outcome.cause}
        return outcome

    def add(self, kind: str, name: str, result: Entry) -> None:
        self.report[kind].append({"name": name, **result})
        times = (f"{who} {1e6 * s:.1f} us" for who, s in result.get("seconds", {}).items())
        print(name, result["status"], *times, result.get("message", ""), sep="  ", flush=True)
        self.save()

    def save(self) -> None:
        """Write what is known so far, so that a run that is cut short leaves its results."""
        Path(self._options.json).write_text(json.dumps(self.report, indent=2))
        Path(self._options.records).write_text("".join(f"{json.dumps(r)}\n" for r in self.records))

    def row(self, row: Entry, is_recorded: bool) -> Entry:
        """Check each config, and time those that are right beside the peers that start quickly."""
        expecting = self.job("expect", row)
        if expecting["status"] == "skipped":
            return expecting
        is_checked = expecting["status"] == "passed"
        configs = [
            {"config": config, **self.job("check", row, number, is_checked)}
            for number, config in enumerate(row["configs"])
        ]
        result: Entry = {"status": "passed", "group": row["group"], "configs": configs}
        result |= {} if is_checked else {"status": "unchecked", "message": expecting["message"]}
        good = [i for i, config in enumerate(configs) if config["status"] == "passed"]
        timed: Entry = self.job("time", row, good) if good else {"status": "passed"}
        if troubles := [each for each in (*configs, timed) if each["status"] != "passed"]:
            result |= {"status": troubles[0]["status"], "message": troubles[0]["message"]}
        if "configs" not in timed:
            return result
        times = dict(zip(good, timed["configs"], strict=True))
        for number, seconds in times.items():
            configs[number]["seconds"] = seconds
        best = min(times, key=lambda i: times[i] * (_LEAST_GAIN if i else 1))
        result |= {"bytes": timed["bytes"], "seconds": {"opkiln": times[best], **timed["seconds"]}}
        if is_recorded and is_checked and 0 in times:
            record = {"format": 1, "key": row["key"], "operator": row["operator"]}
            record |= {"config": row["configs"][best], "seconds": times[best]}
            self.records.append(record | {"heuristic_seconds": times[0]})
        for peer in ("torch", "sdpa"):
            self.peer(row, result, peer)
        return result

    def peer(self, row: Entry, result: Entry, peer: str) -> None:
        """Add a peer's time. PyTorch may lack the memory, a kernel or a compiler."""
        if peer in row["peers"] and "seconds" in result:
            outcome = self.job("peer", row, peer)
            result["seconds"] |= outcome.get("seconds", {})
            result |= {f"{peer}_error": outcome["message"]} if "message" in outcome else {}


def main(folder: Path) -> int:
    parser = _parser()
    options = parser.parse_args()
    if min(options.repeat, options.minutes, options.timeout) <= 0:
        parser.error("--repeat, --minutes and --timeout must be above 0")
    builds = json.loads((folder / "manifest.json").read_text())["builds"]
    with Worker(functools.partial(Jobs, folder, options.device, options.repeat)) as worker:
        run = Run(worker, options)
        if "message" in (card := run.job("describe")):
            parser.error(f"this needs a GPU, its driver and PyTorch for CUDA: {card['message']}")
        # The newest code that this GPU runs, or else the oldest, whose errors then say why not.
        build = next((b for b in builds[::-1] if b["level"] <= card["level"]), builds[0])
        is_recorded = all(build[fact] == card[fact] for fact in ("level", "multiprocessors"))
        run.report |= {**card, "built_for": f"sm_{build['level']}"}
        if not is_recorded:
            print(
                "no tuning records are written: they need a bundle made with "
                f"--arch sm_{card['level']} --multiprocessors {card['multiprocessors']}"
            )
        for name in PATHS:
            run.add("paths", name, run.job("path", build["paths"], name))
        for case in build["cases"]:
            run.add("cases", case["name"], run.job("verify", case))
        for row in build["rows"]:
            run.add("rows", row["name"], run.row(row, is_recorded))
        # It takes seconds for each row, and so gets the time that is left.
        for row, result in zip(build["rows"], run.report["rows"], strict=True):
            if options.compile:
                run.peer(row, result, "torch.compile")
                run.save()
    results = (entry for kind in ("paths", "cases", "rows") for entry in run.report[kind])
    return any(entry["status"] in ("failed", "error", "hung") for entry in results)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", default="results.json", help="where to write the results")
    parser.add_argument("--records", default="records.jsonl", help="for `opkiln cache import`")
    parser.add_argument("--minutes", type=float, default=10, help="after which no job starts")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for one job")
    parser.add_argument("--repeat", type=int, default=20, help="timed calls of each kernel")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--device", default="cuda:0", help="the GPU, by PyTorch's name")
    return parser
