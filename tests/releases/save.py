"""Save a release's stored formats and public surface, for `test_releases.py` to open ever after.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/releases/save.py tests/releases/COMMIT
"""

import json
import os
import pickle
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import opkiln
from opkiln import ops
from opkiln.targets.export import metadata
from opkiln.tools.compile.request import Request

CASES = """\
format = 1

[[case]]
name = "pool"
op = "avg_pool2d"
shapes = [[2, 3, 9, 7]]
build_shapes = [["n", 3, 9, 7]]
step = "train"
data = ["gaussian", "relu"]
attrs = { kernel = 3, stride = 2, padding = "same" }

[[case]]
name = "product"
op = "matmul"
shapes = [[1, 2], [2, 1]]
dtype = "float16"
level = 1
constants = [1]
inputs = [[[1, 2]], [[3], [4]]]
expect = [[11]]
rtol = 0.0
atol = 0.0

[[tolerance]]
op = "avg_pool2d"
dtype = "float32"
rtol = 1e-5
atol = 1e-6
reason = "an example"
"""


def command(*words):
    main = "from opkiln.tools.cli import main; main()"
    subprocess.run([sys.executable, "-P", "-c", main, *map(str, words)], check=True)


def write_table(path, table):
    """As JSON with a line for each key."""
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def save(folder, scratch):
    from tests.releases import subjects, surface

    write_table(folder / "signatures.json", surface.signatures())
    write_table(folder / "commands.json", surface.commands())
    (folder / "cases.toml").write_text(CASES)
    command("bench", "softmax", "--peers", "torch", "--rounds", 2, "--json", folder / "bench.json")

    keys, configs = {}, {}
    for name, (fn, shapes, dtypes, attrs) in subjects.BUILDS.items():
        for label, target in {"x86": subjects.TARGET, **subjects.OTHER_TARGETS}.items():
            request = Request.of(fn, shapes, dtypes, attrs, None, target, None)
            keys[f"{name} on {label}"] = request.key
        kernel = opkiln.build(fn, shapes, dtypes, attrs=attrs, target=subjects.TARGET)
        configs[name] = kernel.config.to_json()
    write_table(folder / "keys.json", keys)
    write_table(folder / "configs.json", configs)

    opkiln.tune(ops.matmul, subjects.MATMUL_SHAPES, target=subjects.TARGET, seconds=20)
    command("cache", "export", folder / "records.jsonl")
    with sqlite3.connect(scratch / "records.sqlite") as database:
        database.execute("DELETE FROM trials WHERE rowid > 3")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        dump = [*database.iterdump(), f"PRAGMA user_version = {version};\n"]
    (folder / "records.sql").write_text("\n".join(dump))

    custom = opkiln.op(subjects.halve, dynamic={0: ("n",)})
    custom.defvjp(subjects.straight_through)
    pickled = {"named": subjects.gem_pool, "custom": custom}
    pickled |= {"softmax": ops.softmax, "max_pool2d": ops.max_pool2d}
    (folder / "ops.pickle").write_bytes(pickle.dumps(pickled, protocol=0))

    config = opkiln.build(ops.matmul, subjects.MATMUL_SHAPES, target=subjects.TARGET).config
    policy = opkiln.Policy(opkiln.Strategy.REPRODUCIBLE, workspace_limit=1 << 20)
    values = {"config": config, "policy": policy}
    (folder / "values.pickle").write_bytes(pickle.dumps(values, protocol=0))

    subjects.export(scratch / "libscores.so")
    shutil.copy(scratch / "libscores.h", folder)
    section = metadata._section((scratch / "libscores.so").read_bytes(), "the library")
    (folder / "libscores.json").write_bytes(section)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2]))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["OPKILN_CACHE_DIR"] = scratch
        Path(sys.argv[1]).mkdir(exist_ok=True)
        save(Path(sys.argv[1]), Path(scratch))
