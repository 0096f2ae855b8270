"""A target as commands and their reports spell it: a name, or a TVM target dict in JSON."""

import json
from typing import Any

from opkiln.dsl.errors import ArgumentError


def parse_target(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip().startswith("{") else text
    except ValueError as error:
        raise ArgumentError(f"the target {text!r} is not JSON: {error}") from None
