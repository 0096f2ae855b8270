"""`opkiln export`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from opkiln.dsl.errors import ArgumentError
from opkiln.tools.cli.options import Attributes, Dtypes, Operator, Shapes, Target, build_named


def export(
    operator: Operator,
    shapes: Shapes,
    output: Annotated[Path, Option("--output", "-o", help="libNAME.so; libNAME.h goes beside it.")],
    dtype: Dtypes = None,
    attr: Attributes = None,
    constant: Annotated[
        list[str] | None, Option("--constant", "-c", help="POSITION=FILE.npy, to embed an input.")
    ] = None,
    target: Target = "llvm",
) -> None:
    """Write an operator as a C library: opkiln export softmax n,1000 -o libscores.so"""
    constants = dict(map(_parse_constant, constant or []))
    build_named(operator, shapes, dtype, attr, target, constants).export(output)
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
