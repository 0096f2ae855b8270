"""Random programs build, match the evaluator and pass the gradient check, on every rule.

A few seeds run here. `python -m tests.dsl.programs FIRST END` runs a range of them.
"""

import os
import signal

import pytest

import opkiln
from tests.dsl.programs import __main__ as long_run
from tests.dsl.programs.generator import OPENINGS, program_for
from tests.dsl.programs.trial import describe_failure, rules_for, try_seed
from tests.target import TARGET

LEAST_SEEDS = int(os.environ.get("OPKILN_TEST_PROGRAMS", len(OPENINGS)))
# Which seed first reaches a rule depends on the processor.
MOST_SEEDS = LEAST_SEEDS + 5 * len(OPENINGS)


@pytest.mark.parametrize("target", dict.fromkeys([TARGET, "cuda-emu:sm_90"]))
def test_random_programs_are_right_and_reach_every_rule(target):
    rules, passed = set(rules_for(target)), set()
    for seed in range(MOST_SEEDS):
        outcome = try_seed(seed, target)
        assert not outcome.is_failure, describe_failure(seed, target, outcome)
        passed |= outcome.rules if outcome.verdict == "passed" else set()
        if seed + 1 >= LEAST_SEEDS and passed >= rules:
            break
    passed -= {"halves"} - rules  # only some CPUs have the instructions for it
    assert passed == rules, "each rule needs a motif that reaches it, and a place in RULE_NAMES"


def test_a_seed_gives_one_program_and_others_give_others():
    programs = [program_for(seed) for seed in range(200)]
    assert programs == [program_for(seed) for seed in range(200)]
    assert len({program.source for program in programs}) > 190


def test_the_long_run_carries_on_past_a_wrong_kernel_and_a_crash(monkeypatch, capsys):
    def try_with_faults(seed, target):
        if seed == 7:
            os.kill(os.getpid(), signal.SIGKILL)
        with monkeypatch.context() as patch:
            if seed == 8:
                call = opkiln.Kernel.__call__
                patch.setattr(opkiln.Kernel, "__call__", lambda *args: plus_one(call(*args)))
            return try_seed(seed, target)

    def plus_one(result):
        return tuple(map(plus_one, result)) if isinstance(result, tuple) else result + 1

    monkeypatch.setattr(long_run, "try_seed", try_with_faults)
    assert long_run.run(range(7, 10), "llvm") == [7, 8]
    text = capsys.readouterr().out
    assert "To reproduce: python -m tests.dsl.programs --target llvm 8\n" in text
    assert "3 distinct programs\n1 CRASHED, 1 FAILED, 1 passed\n" in text
    assert all(f"  {rule} " in text for rule in rules_for("llvm"))
