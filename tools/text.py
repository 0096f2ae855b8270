"""Read a target from a user's text, and make such text safe to show."""

import json
import re
from typing import Any

from opkiln.dsl.errors import ArgumentError

# Controls other than tab and newline, lone surrogates, and the two characters that XML also bars.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Return `text` with an escape for each character that XML, UTF-8 or a terminal cannot show."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def parse_target(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip().startswith("{") else text
    except ValueError as error:
        raise ArgumentError(f"the target {text!r} is not JSON: {error}") from None
