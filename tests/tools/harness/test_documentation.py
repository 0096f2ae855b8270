"""The pages on operators and the harness say what the code does."""

import re
from pathlib import Path

import pytest

from opkiln.tools.harness.cases import Case, load
from opkiln.tools.harness.results import Options
from opkiln.tools.harness.runner import run_case
from opkiln.tools.harness.tolerances import TABLE

DOCS = Path(__file__).parents[3] / "docs"


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["harness.md", "operators.md"])
def test_the_example_runs(page):
    (example,) = blocks(page, "python")
    exec(example, {})


def test_the_case_file_passes(tmp_path):
    (tmp_path / "cases.toml").write_text(*blocks("harness.md", "toml"))
    assert run_case(*load(tmp_path / "cases.toml"), Options()).status == "passed"


def test_every_tolerance_and_key_is_listed():
    page = (DOCS / "harness.md").read_text()
    for row in TABLE:
        assert "| {:g} | {:g} | {} |".format(*row.float32, row.reason) in page
    for key in Case.model_fields:
        assert f"`{key}`" in page
