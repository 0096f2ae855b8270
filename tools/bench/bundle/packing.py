"""Build the cases and the benchmark's rows, and pack them in a zip file with opkiln's own code."""

import json
import re
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from opkiln import ops
from opkiln.dsl.errors import ArgumentError
from opkiln.schedules.interface.choices import Settings, dump
from opkiln.tools.bench import data, subject
from opkiln.tools.bench.peers import PEERS
from opkiln.tools.bench.rows import Row
from opkiln.tools.build import build
from opkiln.tools.compile.request import Request
from opkiln.tools.gradients import grad
from opkiln.tools.harness.cases import Case, cut_down
from opkiln.tools.harness.workload import Workload
from opkiln.tools.runtime.kernel import Kernel, program_of
from opkiln.tools.tuning.search import Point, Search, moved

FORMAT = 2
# Of an A100 and an H100. Any other architecture gets the target's own guess.
_MULTIPROCESSORS = {"sm_80": 108, "sm_90": 132}
# Where a plan has one of these decisions, its other kernels take little of the time.
_WEIGHTY = re.compile(r"\.(contraction|tensor_cores|group_tile|depth|pipeline|chain|chain_tile)\.")
_WARPGROUPS = re.compile(r"\.(warpgroups|sweeps)\.")
_PEERS = {"torch": "torch", "sdpa": "sdpa", "compile": "torch.compile"}

Entry = dict[str, Any]


def pack(
    path: Path,
    cases: Sequence[Case],
    rows: Sequence[Row],
    architectures: Sequence[str],
    scale: int,
    configs: int = 3,
    multiprocessors: int | None = None,
    announce: Callable[[str], None] = lambda name: None,
) -> None:
    """Write a bundle with up to so many `configs` of each row, for each of `architectures`."""
    with tempfile.TemporaryDirectory(prefix="opkiln-") as name:
        folder, builds = Path(name), list[Entry]()
        rows = sorted(rows, key=lambda row: row.is_loop)  # PyTorch takes long over those
        for architecture in dict.fromkeys(architectures):
            count = multiprocessors or _MULTIPROCESSORS.get(architecture)
            contents = _Contents(folder, {"arch": architecture, "multiprocessors": count}, announce)
            builds.append(contents.paths())
            builds[-1]["cases"] = [contents.case(cut_down(c), i) for i, c in enumerate(cases)]
            builds[-1]["rows"] = [contents.row(row, scale, configs) for row in rows]
        manifest = {"format": FORMAT, "builds": sorted(builds, key=lambda each: each["level"])}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("manifest.json", json.dumps(manifest))
            entry = resources.files(__package__).joinpath("unpacking.py")
            archive.writestr("__main__.py", entry.read_text())
            _add_package(archive, Path(__file__).parents[3], "opkiln")
            for file in sorted([*folder.glob("*.so"), *folder.glob("*.npz")]):
                archive.write(file, file.name, zipfile.ZIP_LZMA)


def _add_package(archive: zipfile.ZipFile, folder: Path, name: str) -> None:
    for path in sorted(folder.iterdir()):
        if path.is_dir() and path.name != "__pycache__":
            _add_package(archive, path, f"{name}/{path.name}")
        elif path.suffix in (".py", ".h", ".cc", ".c", ".toml"):
            archive.write(path, f"{name}/{path.name}")


class _Contents:
    """The libraries for one kind of GPU."""

    def __init__(self, folder: Path, options: Entry, announce: Callable[[str], None]) -> None:
        self.folder, self.target, self.announce = folder, {"kind": "cuda", **options}, announce

    def paths(self) -> Entry:
        """Add the kernels that `paths.py` calls, and describe the GPU."""
        request = Request.of(ops.softmax, [("n", "m")], "float32", None, None, self.target, None)
        backward = build(grad(ops.softmax), [("n", "m")] * 2, target=self.target)
        library = self._export([request.kernel(None)], backward=backward)["library"]
        target: Any = request.target
        gpu = target.gpu
        return {"level": gpu.level, "multiprocessors": gpu.multiprocessors, "paths": library}

    def case(self, case: Case, number: int) -> Entry:
        """Add a case, with inputs of its first kind of data, expected values and tolerances."""
        self.announce(case.name)
        workload, file = Workload(case), self.folder / f"case{number}.npz"
        fn, shapes = workload.fn, workload.build_shapes
        kernel = build(fn, shapes, workload.dtypes, attrs=case.attrs, target=self.target)
        if not file.exists():
            arrays = workload.inputs(workload.data_kinds[0], seed=0)
            stored: dict[str, Any] = {
                f"input{i}": np.frombuffer(a.tobytes(), np.uint8) for i, a in enumerate(arrays)
            }
            for i, (expected, allowed) in enumerate(workload.expectations(arrays)):
                stored[f"expected{i}"], stored[f"allowed{i}"] = _compact(expected, allowed)
            np.savez(file, **stored)
        inputs = list(zip(workload.shapes, workload.dtypes, strict=True))
        return {"name": case.name, "inputs": inputs, "arrays": file.name, **self._export([kernel])}

    def row(self, row: Row, scale: int, configs: int) -> Entry:
        """Add a row. The runner makes its inputs, and checks it against PyTorch."""
        self.announce(row.name)
        shapes = [
            (shape[0] * scale, *shape[1:]) if i in row.batched else shape
            for i, shape in enumerate(row.shapes)
        ]
        shapes, dtypes = subject.arguments_of(row, shapes)
        request = Request.of(
            subject.step_of(row), shapes, dtypes, row.attrs, None, self.target, None
        )
        kernels = _candidates(request, configs)
        return {
            **row.model_dump(include={"name", "group", "op", "in_pytorch", "attrs", "ranges"}),
            **self._export(kernels),
            "kinks": row.kinks,
            "tolerance": data.tolerance_of(row),
            "inputs": list(zip(shapes, dtypes, strict=True)),
            "count": len(row.shapes),  # the rest are heads
            "peers": [name for key, name in _PEERS.items() if row.peers and PEERS[key].takes(row)],
            "configs": [kernel.config.to_json() for kernel in kernels],
            "key": request.key,
            "operator": request.label,
        }

    def _export(self, kernels: Sequence[Kernel], **named: Kernel) -> Entry:
        name = f"entry{len(list(self.folder.glob('*.so')))}"
        others = {f"config{i}": kernel for i, kernel in enumerate(kernels[1:], 1)}
        kernels[0].export(self.folder / f"lib{name}.so", also=others | named)
        return {"library": f"lib{name}.so", "functions": [name, *others]}


def _candidates(request: Request, count: int) -> list[Kernel]:
    """Return the heuristic's kernel, the one with `wgmma`, and those that the tuner would try."""
    heuristic = request.kernel(None)
    config, space = heuristic.config.to_json(), program_of(heuristic).space
    kernels = {config: heuristic}
    flipped = {key: dict.fromkeys(space[key], True) for key in filter(_WARPGROUPS.search, space)}
    if flipped and count > 1:
        program = request.schedule(dump(flipped), strict=False)
        config, space = program.config, program.space
        kernels[config] = request.kernel(config)
    weighty = {key: fields for key, fields in space.items() if _WEIGHTY.search(key)}
    fixed: Settings = {key: {field: [] for field in fields} for key, fields in space.items()}
    search = Search(Point(config, fixed | (weighty or space), 1.0), ())
    for proposal in search.propose(2 * count):
        if len(kernels) < count:
            try:
                whole = request.schedule(dump(moved(flipped, proposal.move)), strict=False).config
                kernels[whole] = kernels.get(whole) or request.kernel(whole)
            except ArgumentError:
                continue
    return list(kernels.values())


def _compact(expected: np.ndarray, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the two arrays in float64, with the tolerance's last bits dropped so that it packs."""
    bits = np.array(allowed, np.float64).view(np.uint64) & ~np.uint64(2**44 - 1)
    return expected.astype(np.float64), np.asarray(bits).view(np.float64)
