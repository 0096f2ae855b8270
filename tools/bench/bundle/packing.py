"""Build the cases and the benchmark's rows, and pack them with their runner in a zip file."""

import json
import tempfile
import zipfile
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from opkiln.tools.bench import subject
from opkiln.tools.bench.rows import Row
from opkiln.tools.build import build
from opkiln.tools.harness.cases import Case, cut_down
from opkiln.tools.harness.workload import Workload
from opkiln.tools.runtime.caller import Shapes, results_of
from opkiln.tools.runtime.kernel import Kernel, program_of
from opkiln.tools.runtime.shapes import match

FORMAT = 1


def pack(
    path: Path, cases: Sequence[Case], rows: Sequence[Row], architectures: Sequence[str], scale: int
) -> None:
    with tempfile.TemporaryDirectory(prefix="opkiln-") as name:
        contents = _Contents(Path(name), {"kind": "cuda", "arch": list(architectures)})
        manifest = {
            "format": FORMAT,
            "cases": [contents.case(cut_down(case)) for case in cases],
            "rows": [contents.row(row, scale) for row in rows],
        }
        (first, kernel), *others = contents.kernels.items()
        kernel.export(contents.folder / f"lib{first}.so", also=dict(others))
        bench = resources.files("opkiln.tools.bench")
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("manifest.json", json.dumps(manifest))
            archive.writestr("__main__.py", bench.joinpath("bundle/runner.py").read_text())
            archive.writestr("torch_forms.py", bench.joinpath("torch_forms.py").read_text())
            archive.write(contents.folder / f"lib{first}.so", "kernels.so")
            for file in sorted(contents.folder.glob("*.npz")):
                archive.write(file, file.name)


class _Contents:
    def __init__(self, folder: Path, target: dict[str, Any]) -> None:
        self.folder, self.target = folder, target
        self.kernels: dict[str, Kernel] = {}

    def case(self, case: Case) -> dict[str, Any]:
        """Add a case, with inputs of its first kind of data, expected values and tolerances."""
        workload = Workload(case)
        arrays = workload.inputs(workload.data_kinds[0], seed=0)
        fn, shapes = workload.fn, workload.build_shapes
        kernel = build(fn, shapes, workload.dtypes, attrs=case.attrs, target=self.target)
        entry = self._add(case.name, kernel, tuple(workload.shapes), workload.dtypes)
        stored: dict[str, Any] = {
            f"input{i}": np.frombuffer(array.tobytes(), np.uint8) for i, array in enumerate(arrays)
        }
        for i, (expected, allowed) in enumerate(workload.expectations(arrays)):
            stored |= {f"expected{i}": expected.astype(np.float64), f"allowed{i}": allowed}
        np.savez(self.folder / f"{entry['function']}.npz", **stored)
        return entry

    def row(self, row: Row, scale: int) -> dict[str, Any]:
        """Add a row. The runner makes its inputs, and checks it against PyTorch."""
        shapes = [
            (shape[0] * scale, *shape[1:]) if i in row.batched else shape
            for i, shape in enumerate(row.shapes)
        ]
        shapes, dtypes = subject.arguments_of(row, shapes)
        kernel = build(subject.step_of(row), shapes, dtypes, attrs=row.attrs, target=self.target)
        fields = row.model_dump(include={"group", "op", "attrs", "ranges", "kinks", "peers"})
        fields["heads"] = len(shapes) - len(row.shapes)
        return self._add(row.name, kernel, tuple(shapes), dtypes) | fields

    def _add(
        self, name: str, kernel: Kernel, shapes: Shapes, dtypes: Sequence[str]
    ) -> dict[str, Any]:
        function, interface = f"kernel_{len(self.kernels)}", program_of(kernel).interface
        self.kernels[function] = kernel
        sizes = match([(b.name, b.shape) for b in interface.buffers if b.role == "input"], shapes)
        return {
            "name": name,
            "function": function,
            "inputs": list(zip(shapes, dtypes, strict=True)),
            "outputs": results_of(kernel, shapes),
            "dimensions": [sizes[dimension] for dimension in interface.dimensions],
        }
