"""How the command line spells an operator's shapes, dtypes and attributes."""

import ast
import re
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Argument, Option

from opkiln.dsl.errors import ArgumentError

Shapes = Annotated[
    list[str],
    Argument(help="A shape per input: 8x64x56x56 or n,64,56,56. A name is a run-time dimension."),
]
Dtypes = Annotated[
    list[str] | None, Option("--dtype", "-d", help="One for all inputs, or one for each.")
]
Attributes = Annotated[
    list[str] | None, Option("--attr", "-a", help="NAME=VALUE, such as stride=2 or axis=2,3.")
]
Target = Annotated[
    str, Option(help='llvm, cuda, cuda-emu, or JSON: {"kind": "llvm", "mcpu": "haswell"}')
]


def parse_shape(text: str) -> tuple[int | str, ...]:
    bare = text.strip("()[] ")
    extents = [part.strip() for part in bare.split("," if "," in bare else "x") if part.strip()]
    if not all(re.fullmatch(r"[0-9]+|[A-Za-z_]\w*", extent) for extent in extents):
        raise ArgumentError(f"the shape {text!r} must be written as 8x64x56x56 or n,64,56,56")
    return tuple(int(extent) if extent.isdigit() else extent for extent in extents)


def parse_attrs(pairs: Sequence[str]) -> dict[str, Any]:
    attrs = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise ArgumentError(f"the attribute {pair!r} must be written as NAME=VALUE")
        try:
            value = ast.literal_eval(text.capitalize() if text in ("true", "false") else text)
        except (ValueError, SyntaxError):
            value = text
        attrs[name.strip()] = value
    return attrs
