import re
import subprocess
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def run_python(page):
    names = {"__name__": "page"}
    exec("\n".join(blocks(page, "python")), names)
    return names


def test_the_c_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = run_python("c-library.md")["weights"]
    (tmp_path / "main.c").write_text(*blocks("c-library.md", "c"))
    printed = subprocess.check_output(blocks("c-library.md", "sh")[1], shell=True, text=True)
    assert float(printed) == pytest.approx(2 * weights[0, 0], rel=1e-5)


def test_the_pytorch_page():
    # A mean of a higher power is a larger one.
    assert run_python("pytorch.md")["model"].p.grad > 0
