"""Random programs build, match the evaluator and pass the gradient check.

By default a small, fixed set runs. For thousands of fresh programs on a chosen target:

    OPKILN_TEST_PROGRAMS=5000 OPKILN_TEST_TARGET=llvm pytest tests/dsl/programs

After a crash or a hang, `latest.py` in pytest's temporary folder holds the program.
"""

import faulthandler
import os
import sys

import pytest
from hypothesis import HealthCheck, given, note, settings

import opkiln
from tests.dsl.programs.generator import programs
from tests.target import TARGET

COUNT = os.environ.get("OPKILN_TEST_PROGRAMS")
HANG_SECONDS = 300


def assert_right(program):
    report = opkiln.check(
        program.function(),
        program.shapes(),
        inputs=program.arrays(),
        # Finite differences say nothing at special values.
        wrt=() if program.data == "special" else None,
        target=TARGET,
    )
    assert report.ok, str(report)


@pytest.mark.parametrize("irregular", [False, True], ids=["affine", "irregular"])
def test_random_programs(irregular, tmp_path):
    @settings(
        max_examples=int(COUNT or 12),
        derandomize=COUNT is None,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(programs(irregular))
    def run(program):
        note(repr(program))
        (tmp_path / "latest.py").write_text(repr(program))
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
        try:
            assert_right(program)
        finally:
            faulthandler.cancel_dump_traceback_later()

    run()
