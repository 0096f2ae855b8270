"""The manual's code runs, its links lead somewhere, and its reference lists all that is public."""

import re

import pytest
import typer

import opkiln
from opkiln import kernel_exec, ops
from opkiln.dsl.notation import FUNCTIONS
from opkiln.tools.cli import app
from tests.docs import DOCS, run_python


@pytest.mark.parametrize(
    ("page", "library"), [("../README.md", "libgem"), ("first-operator.md", "libsoft_pool")]
)
def test_a_first_example_checks_and_exports(page, library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_python(page)["report"].ok
    assert {path.name for path in tmp_path.iterdir()} == {f"{library}.so", f"{library}.h"}


@pytest.mark.parametrize(
    "page",
    [
        "chains.md",
        "scans.md",
        "harness.md",
        "operators.md",
        "irregular.md",
        "architecture.md",
        "from-pytorch.md",
        "lessons.md",
        "notation.md",
    ],
)
def test_a_pages_own_assertions_hold(page):
    assert "opkiln" in run_python(page)


def test_every_link_leads_to_a_file():
    for page in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
        for target in re.findall(r"\]\(([^)#:]+)[#)]", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_path_in_the_manual_exists():
    for page in DOCS.glob("*.md"):
        for path in re.findall(
            r"`((?:dsl|schedules|targets|tools|tests)/[\w/.]*)`", page.read_text()
        ):
            assert (DOCS.parent / path).exists(), f"{page.name} names {path}"


def test_the_manual_lists_the_table_of_notation():
    section = (DOCS / "notation.md").read_text().partition("## Functions")[2].partition("\n## ")[0]
    rows = "".join(line for line in section.splitlines() if line.startswith("|"))
    assert sorted(re.findall(r"`([\w.]+)`", rows)) == sorted(FUNCTIONS)


def test_every_public_name_and_command_is_documented():
    reference, operators = ((DOCS / page).read_text() for page in ("reference.md", "operators.md"))
    for name in opkiln.__all__:
        assert re.search(rf"`(opkiln\.)?{name}\b", reference), name
    for name in kernel_exec.__all__:
        assert re.search(rf"`{name}\b", (DOCS / "harness.md").read_text()), name
    for name in ops.__all__:
        assert re.search(rf"`{re.sub('[13]d', '2d', name)}\b", operators), name
    for command in typer.main.get_command(app).commands:
        assert f"`opkiln {command}" in reference
