"""`opkiln explain`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from opkiln.tools.cli.options import Attributes, Dtypes, Shapes, Target, parse_attrs, parse_shape
from opkiln.tools.target_text import parse_target


def explain(
    operator: Annotated[str, Argument(help="A name in opkiln.ops, or module:function.")],
    shapes: Shapes,
    dtype: Dtypes = None,
    attr: Attributes = None,
    target: Target = "llvm",
    source: Annotated[
        str | None, Option(help="Print this source instead: tir, ll or asm; for CUDA, cu or ptx.")
    ] = None,
) -> None:
    """Print how an operator is scheduled.

    For example: opkiln explain max_pool2d 8x64x56x56 -a kernel=3
    """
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
        target=parse_target(target),
    )
    print(kernel.explain() if source is None else kernel.source(source))
