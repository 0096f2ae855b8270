"""`opkiln export`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from opkiln.dsl.errors import ArgumentError
from opkiln.tools.cli.options import (
    Attributes,
    Dtypes,
    Operator,
    Shapes,
    Target,
    Winograd,
    build_named,
)


def export(
    operator: Operator,
    output: Annotated[
        Path, Option("--output", "-o", help="libNAME.so, .a or .o; libNAME.h goes beside it.")
    ],
    shapes: Shapes = None,
    dtype: Dtypes = None,
    attr: Attributes = None,
    constant: Annotated[
        list[str] | None, Option("--constant", "-c", help="POSITION=FILE.npy, to embed an input.")
    ] = None,
    target: Target = "llvm",
    winograd: Winograd = None,
) -> None:
    """Write an operator or an ONNX model as a C library.

    For example: opkiln export softmax n,1000 -o libscores.so
    """
    constants = dict(map(_parse_constant, constant or []))
    build_named(operator, shapes, dtype, attr, target, constants, winograd).export(output)
    print(f"wrote {output} and {output.with_suffix('.h')}")


def _parse_constant(text: str) -> tuple[int, Any]:
    import numpy as np

    position, equals, file = text.partition("=")
    if not equals or not position.isdecimal():
        raise ArgumentError(f"the constant {text!r} must be written as POSITION=FILE.npy")
    try:
        with open(file, "rb") as stream:  # np.load would take any other file for a pickle
            return int(position), np.lib.format.read_array(stream, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise ArgumentError(f"cannot read {file} as a .npy file: {error}") from error
