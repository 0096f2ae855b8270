"""The examples run as a user runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def printed(name, *arguments):
    # Threads that spin would take the core of the test that runs beside this one.
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.check_output(command, text=True, env=environment)


def test_resnet18_matches_pytorch_in_python_and_in_c():
    output = printed("resnet18.py", "--batch", "1")
    assert float(re.search(r"logits within (\S+)", output)[1]) < 1e-3
    assert "the C program gives the same logits" in output


def test_the_learned_pooling_trains_as_it_does_in_pytorch():
    output = printed("digits.py")
    assert float(re.search(r"opkiln +held-out accuracy ([\d.]+)%", output)[1]) > 95
    assert float(re.search(r"more than (\S+)", output)[1]) < 1e-3


@pytest.mark.parametrize(("example", "steps"), [("transformer.py", "6"), ("mamba.py", "12")])
def test_a_language_model_trains_as_it_does_in_pytorch(example, steps):
    output = printed(example, steps)
    first, last = map(float, re.search(r"opkiln +loss (\S+) -> (\S+),", output).groups())
    assert last < first - 1
    assert float(re.search(r"more than (\S+)", output)[1]) < 1e-4
