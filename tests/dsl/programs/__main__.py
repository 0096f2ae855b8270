"""Check the random programs of a range of seeds, and count how many reach each rule."""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tests.dsl.programs.generator import OPENINGS, program_for
from tests.dsl.programs.trial import Outcome, describe_failure, rules_for, try_seed

HANG_SECONDS = 300


def outcomes(seeds, target):
    """Yield each seed and its outcome. A child does the work, so a crash ends only one seed."""
    pending = list(seeds)
    while pending:
        # A fork needs no imports, and opkiln survives one.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            try:
                while pending:
                    seed = pending.pop(0)
                    yield seed, child.submit(_watched, seed, target).result()
            except BrokenProcessPool:
                yield seed, Outcome("CRASHED", details="the process died or hung; see stderr")


def _watched(seed, target):
    faulthandler.enable(sys.__stderr__)
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
    try:
        return try_seed(seed, target)
    finally:
        faulthandler.cancel_dump_traceback_later()


def run(seeds, target):
    """Print each failure and then the counts. Return the seeds that failed."""
    programs, verdicts, reach, failed = set(), Counter(), Counter(), []
    for seed, outcome in outcomes(seeds, target):
        verdicts[outcome.verdict] += 1
        if outcome.is_failure:
            failed.append(seed)
            print(describe_failure(seed, target, outcome), end="\n\n", flush=True)
        program = program_for(seed)
        if (identity := (program.source, program.dtype, program.inputs)) not in programs:
            programs.add(identity)
            reach.update(outcome.rules)
    print(f"{len(seeds)} seeds on {target}, {len(programs)} distinct programs")
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    for rule in rules_for(target):
        print(f"  {rule:14}{reach[rule]:6}")
    if failed:
        print("failed seeds:", *failed)
    return failed


def main():
    parser = argparse.ArgumentParser("python -m tests.dsl.programs", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, nargs="?", help="one past the last; by default, first + 1")
    parser.add_argument(
        "--target", default="llvm", choices=["llvm", "cuda-emu", "cuda-emu:sm_90", "cuda"]
    )
    motifs = {opening.__name__: place for place, opening in enumerate(OPENINGS)}
    parser.add_argument("--motif", choices=motifs, help="run only the seeds that open with it")
    options = parser.parse_args()
    seeds = range(options.first, options.first + 1 if options.end is None else options.end)
    if not seeds:
        parser.error(f"end is {options.end}; it must be above first")
    if options.motif:
        seeds = [seed for seed in seeds if seed % len(OPENINGS) == motifs[options.motif]]
    with tempfile.TemporaryDirectory(prefix="opkiln-") as cache:
        os.environ["OPKILN_CACHE_DIR"] = cache
        return 1 if run(seeds, options.target) else 0


if __name__ == "__main__":
    sys.exit(main())
