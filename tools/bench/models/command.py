"""The command of the benchmark of whole models."""

import json
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from opkiln.dsl.process import environment

FORMAT = 1
NAMES = ("resnet50", "mobilenetv2", "vit", "distilbert", "minilm", "gpt2-prompt", "gpt2-token")
_DEPTHS = (4, 48)
_PEERS = ("onnxruntime", "eager", "compiled")
_TIMES = ("opkiln", "run-time", "winograd", *_PEERS)
# Every side keeps its memory, so that no lead comes from page faults.
_SETTINGS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "TORCH_LOGS": "-onnx"}


def _measure(kind: str, *args: Any) -> dict[str, float]:
    from opkiln.tools.bench.models import figures

    return getattr(figures, kind)(*args)


def _in_new_process(folder: str, kind: str, *args: Any) -> dict[str, float]:
    context = multiprocessing.get_context("spawn")
    settings = _SETTINGS | {"OPKILN_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
    with environment(settings), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_measure, kind, *args).result()


def _line(name: str, row: dict[str, float]) -> str:
    parts = [f"{side} {row[side] * 1e3:.2f} ms" for side in _TIMES if side in row]
    if "run-time" in row:
        parts += [
            f"run-time over fixed {row['run-time'] / row['opkiln']:.2f}",
            f"library over weights {row['size']:.2f}",
        ]
    parts += [
        f"{key} {row[key]:.2f} s" for key in ("build", "run-time build", "load") if key in row
    ]
    return f"{name}: {row['speed-up']:.2f}x; {', '.join(parts)}"


def _first_build(layers: int) -> float:
    with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        return _in_new_process(folder, "depth", layers)["build"]


def main(
    names: Annotated[
        list[str] | None, Argument(help=f"{', '.join(NAMES)}, or depth. The default is all.")
    ] = None,
    compile: Annotated[bool, Option(help="Time torch.compile's Inductor too.")] = False,
    train: Annotated[
        bool, Option(help="Time a training step through the backend, beside Inductor.")
    ] = False,
    rounds: Annotated[int, Option(min=1, help="How often the sides take turns.")] = 5,
    results: Annotated[Path | None, Option("--json", help="Write the figures here.")] = None,
) -> None:
    """Time untuned models beside the fastest peer. `depth` times the builds of 4 and 48 layers."""
    chosen = names or [*NAMES, "depth"]
    if unknown := [name for name in chosen if name not in (*NAMES, "depth")]:
        raise typer.BadParameter(f"{unknown[0]!r} is not one of {', '.join(NAMES)} and depth")
    rows = {}
    for name in chosen:
        with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
            if name == "depth":
                turns = [[_first_build(n) for n in _DEPTHS] for _ in range(rounds)]
                few, many = map(statistics.median, zip(*turns, strict=True))
                rows[name] = dict(zip(map(str, _DEPTHS), (few, many), strict=True))
                line = f"depth: 4 layers build in {few:.2f} s and 48 in {many:.2f} s"
            else:
                how = ("training", name, rounds)
                rows[name] = row = _in_new_process(
                    folder, *(how if train else ("inference", name, Path(folder), rounds, compile))
                )
                row["speed-up"] = min(row[peer] for peer in _PEERS if peer in row) / row["opkiln"]
                line = _line(name, row)
        print(line, flush=True)
        if results is not None:
            results.write_text(json.dumps({"format": FORMAT, "rows": rows}, indent=1) + "\n")
    if ratios := [row["speed-up"] for row in rows.values() if "speed-up" in row]:
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")
