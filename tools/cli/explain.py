"""`opkiln explain`."""

from typing import Annotated

from typer import Option

from opkiln.tools.cli.options import (
    Attributes,
    Dtypes,
    Operator,
    Shapes,
    Target,
    Winograd,
    build_named,
)


def explain(
    operator: Operator,
    shapes: Shapes = None,
    dtype: Dtypes = None,
    attr: Attributes = None,
    target: Target = "llvm",
    source: Annotated[
        str | None, Option(help="Print this source instead: tir, ll or asm; for CUDA, cu or ptx.")
    ] = None,
    winograd: Winograd = None,
) -> None:
    """Print how an operator or an ONNX model is scheduled.

    For example: opkiln explain max_pool2d 8x64x56x56 -a kernel=3
    """
    kernel = build_named(operator, shapes, dtype, attr, target, winograd=winograd)
    print(kernel.explain() if source is None else kernel.source(source))
