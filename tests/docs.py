"""The code in the manual's pages."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def run_python(page):
    """Runs the page's Python blocks in order, and gives the names that they define."""
    names = {"__name__": "page"}
    exec("\n".join(blocks(page, "python")), names)
    return names
