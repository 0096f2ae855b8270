import subprocess

import pytest

from tests.docs import blocks, run_python


def test_the_c_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = run_python("c-library.md")["weights"]
    (tmp_path / "main.c").write_text(*blocks("c-library.md", "c"))
    printed = subprocess.check_output(blocks("c-library.md", "sh")[1], shell=True, text=True)
    assert float(printed) == pytest.approx(2 * weights[0, 0], rel=1e-5)


def test_the_pytorch_page():
    # A mean of a higher power is a larger one.
    assert run_python("pytorch.md")["model"].p.grad > 0
