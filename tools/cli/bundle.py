"""`opkiln bundle`."""

import functools
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def bundle(
    path: Annotated[Path, Argument(dir_okay=False, help="The file to write, such as cuda.pyz.")],
    arch: Annotated[
        list[str] | None, Option(help="An architecture to compile for; sm_80 and sm_90 if none.")
    ] = None,
    case: Annotated[list[str] | None, Option(help="Only cases whose name holds this.")] = None,
    row: Annotated[list[str] | None, Option(help="Only benchmark rows that match this.")] = None,
    scale: Annotated[int, Option(min=1, help="Multiply each row's batch, to fill a GPU.")] = 8,
    configs: Annotated[int, Option(min=1, help="How many configs of each row to hold.")] = 3,
    multiprocessors: Annotated[
        int | None, Option(min=1, help="The GPU's count, if it is no A100 or H100 SXM.")
    ] = None,
) -> None:
    """Write a file that verifies and times the CUDA kernels on a GPU: python FILE."""
    from opkiln.tools.bench import rows
    from opkiln.tools.bench.bundle.packing import pack
    from opkiln.tools.harness import cases

    chosen = cases.select([], case or [], None), rows.select([], [], row or [])
    announce = functools.partial(print, "building", flush=True)
    pack(path, *chosen, arch or ["sm_80", "sm_90"], scale, configs, multiprocessors, announce)
    print(f"wrote {path}, {path.stat().st_size / 1e6:.1f} MB; run it with python on a GPU")
