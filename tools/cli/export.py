"""`opkiln export`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from opkiln.dsl.errors import ArgumentError
from opkiln.tools.cli.options import Attributes, Dtypes, Shapes, Target, parse_attrs, parse_shape
from opkiln.tools.target_text import parse_target


def export(
    operator: Annotated[str, Argument(help="A name in opkiln.ops, or module:function.")],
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
    from opkiln.tools.build import build
    from opkiln.tools.harness.names import check_attribute_names, find_operator

    fn, attrs = find_operator(operator, Path.cwd()), parse_attrs(attr or [])
    check_attribute_names(fn, attrs)
    dtypes = dtype or ["float32"]
    kernel = build(
        fn,
        [parse_shape(shape) for shape in shapes],
        dtypes if dtypes[1:] else dtypes[0],
        attrs=attrs,
        constants=dict(map(_parse_constant, constant or [])),
        target=parse_target(target),
    )
    kernel.export(output)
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
