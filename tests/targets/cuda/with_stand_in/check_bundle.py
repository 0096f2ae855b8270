"""A bundle runs with no compiler, outlasts kernels that go wrong, and writes records."""

import json
import subprocess
import sys
from pathlib import Path

import opkiln
from opkiln.tools.bench import rows, subject
from opkiln.tools.bench.bundle.packing import pack
from opkiln.tools.cli.cache import import_
from opkiln.tools.harness import cases
from tests.targets.without_compiler import BLOCK

ROOT = Path(__file__).parents[4]
# The kernel of `faulty` crashes under one size of block, and writes nothing under another.
# Attention takes half the time by wgmma.
RUN = (
    BLOCK.replace("import opkiln\n", "")
    + """
import os, runpy
from tests.targets.cuda import stand_in, stand_in_arrays


class Driver(stand_in.Driver):
    def execute(self, source, name, blocks, threads, spans, sizes):
        if "fmaf" not in source and "expf" not in source and spans[0][1] == 4 * 77 * 3:
            if threads == 128:
                os.abort()
            blocks *= threads != 512
        super().execute(source, name, blocks, threads, spans, sizes)
        self.clock -= 0.5 * ("opkiln_start_product" in source)


driver = Driver(sys.argv[1])
driver.is_lazy = False
stand_in_arrays.Libraries(driver)
os.chdir(sys.argv[2])
sys.argv = ["cuda.pyz", "--no-compile", "--repeat=1"]
runpy.run_path("cuda.pyz", run_name="__main__")
"""
)
ATTENTION = rows.Row(
    name="attention", group="a", op="attention", in_pytorch=True, shapes=[(1, 1, 24, 16)] * 3
)
FAULTY = rows.Row(
    name="faulty", group="b", op="mean", attrs={"axis": [1]}, shapes=[(77, 3)], peers=False
)


def test_a_bundle_checks_tunes_and_survives(driver_folder, tmp_path, cache):
    chosen = cases.select([], ["1x1x4x4x16"], None)
    pack(tmp_path / "cuda.pyz", chosen, [FAULTY, ATTENTION], ["sm_90"], scale=1, configs=3)
    command = [sys.executable, "-c", RUN, driver_folder, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and (tmp_path / "results.json").exists(), done.stdout + done.stderr
    report = json.loads((tmp_path / "results.json").read_text())
    statuses = {entry["name"]: entry["status"] for entry in report["paths"] + report["cases"]}
    assert statuses.pop("op") == "skipped" and set(statuses.values()) == {"passed"}, done.stdout

    faulty, attention = report["rows"]
    assert [c["status"] for c in faulty["configs"]] == ["passed", "error", "failed"]
    assert attention["status"] == "passed", done.stdout
    assert set(attention["seconds"]) == {"opkiln", "copy", "torch", "sdpa"}

    import_(tmp_path / "records.jsonl")
    kernel = opkiln.build(subject.step_of(ATTENTION), ATTENTION.shapes, target="cuda")
    fastest = min(attention["configs"], key=lambda config: config["seconds"])
    assert kernel.config.to_json() == fastest["config"] != attention["configs"][0]["config"]
