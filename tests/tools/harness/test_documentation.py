"""The page on the harness says what the code does."""

from opkiln.tools.harness.cases import Case, load
from opkiln.tools.harness.results import Options
from opkiln.tools.harness.runner import run_case
from opkiln.tools.harness.tolerances import TABLE
from tests.docs import DOCS, blocks


def test_the_case_file_passes(tmp_path):
    (tmp_path / "cases.toml").write_text(*blocks("harness.md", "toml"))
    assert run_case(*load(tmp_path / "cases.toml"), Options()).status == "passed"


def test_every_tolerance_and_key_is_listed():
    page = (DOCS / "harness.md").read_text()
    for row in TABLE:
        assert "| {:g} | {:g} | {} |".format(*row.float32, row.reason) in page
    for key in Case.model_fields:
        assert f"`{key}`" in page
