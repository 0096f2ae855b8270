"""The options that commands share, and the parsing of shapes, dtypes and attributes."""

import ast
import importlib.util
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from opkiln.dsl.errors import ArgumentError
from opkiln.tools.policy import Policy
from opkiln.tools.text import parse_target

_CHART_TYPES = (".svg", ".png", ".pdf")

Operator = Annotated[str, Argument(help="A name in opkiln.ops, module:function or FILE.onnx.")]
Shapes = Annotated[
    list[str] | None,
    Argument(
        help="A shape per input: 8x64x56x56 or n,64,56,56. A name is a run-time dimension. "
        "For a model, INPUT=SHAPE overrides the file's."
    ),
]
Winograd = Annotated[
    bool | None,
    Option(
        help="Allow Winograd's larger weights in every layer, or in none. By default a model's "
        "weights grow by at most 12%."
    ),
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


def build_named(
    operator: str,
    shapes: Sequence[str] | None,
    dtypes: Sequence[str] | None,
    pairs: Sequence[str] | None,
    target: str,
    constants: Mapping[int, Any] | None = None,
    winograd: bool | None = None,
) -> Any:
    """Return the kernel that a command's arguments describe."""
    from opkiln.tools.build import build, kernel_for
    from opkiln.tools.harness.names import find_operator

    if is_model(operator):
        if dtypes or pairs or constants:
            raise ArgumentError("a model takes no --dtype, --attr or --constant")
        return kernel_for(model_request(operator, shapes or [], target, winograd))
    if not shapes:
        raise ArgumentError(f"{operator} needs a shape for each input, such as 8x64x56x56")
    attrs = parse_attrs(pairs or [])
    fn = find_operator(operator, Path.cwd(), attrs)
    dtypes = dtypes or ["float32"]
    declared = list(map(parse_shape, shapes)), dtypes if dtypes[1:] else dtypes[0]
    options = {"target": parse_target(target), "policy": _policy(winograd)}
    return build(fn, *declared, attrs=attrs, constants=constants, **options)


def is_model(argument: str | Path) -> bool:
    return str(argument).lower().endswith(".onnx")


def model_request(
    file: str | Path, shapes: Sequence[str], target: str, winograd: bool | None = None
) -> Any:
    from opkiln.tools.models.onnx import request_of

    given = {}
    for text in shapes:
        name, equals, shape = text.rpartition("=")
        if not equals:
            raise ArgumentError(f"a model's shape {text!r} must be written as INPUT=1x3x224x224")
        given[name] = parse_shape(shape)
    return request_of(file, given, parse_target(target), _policy(winograd))


def _policy(winograd: bool | None) -> Policy | None:
    return None if winograd is None else Policy(winograd=winograd)


def check_destinations(json: Path | None, chart: Path | None) -> None:
    """Refuse output files that cannot be written, before a run that takes minutes."""
    for path in (json, chart):
        if path is not None and not path.parent.is_dir():
            raise ArgumentError(f"cannot write {path}: there is no folder {path.parent}")
    if chart is not None and chart.suffix not in _CHART_TYPES:
        raise ArgumentError(f"the chart is {chart}; it must end in {', '.join(_CHART_TYPES)}")
    if chart is not None and importlib.util.find_spec("matplotlib") is None:
        raise ArgumentError("a chart needs matplotlib: pip install 'opkiln[plot]'")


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
