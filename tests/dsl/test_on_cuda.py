"""A sample of the tests that build for OPKILN_TEST_TARGET passes in the CUDA emulator too."""

import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ONE_IN = 20


def test_a_sample_of_the_tests_passes_on_cuda_emu():
    files = [
        path
        for path in sorted(HERE.rglob("test_*.py"))
        # Random programs run on both targets by themselves.
        if path.parent.name != "programs" and re.search(r"\nfrom tests\.target ", path.read_text())
    ]
    options = {"OPKILN_TEST_TARGET": "cuda-emu", "OPKILN_TEST_SAMPLE": str(ONE_IN)}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-n", "0", "-p", "no:cacheprovider", *files],
        cwd=HERE.parents[1],
        env=os.environ | options,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= 10
