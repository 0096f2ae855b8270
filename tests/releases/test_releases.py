"""What each release offered and stored still works. Its folder is never edited; see `save.py`."""

import json
import pickle
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import opkiln
from opkiln import ops
from opkiln.targets.export import metadata
from opkiln.tools.bench.results import Results
from opkiln.tools.cli import app
from opkiln.tools.compile.request import Request
from tests.releases import subjects, surface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/signatures.json"))
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def table(release, name):
    return json.loads((release / name).read_text())


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)))
    assert result.exit_code == 0, result.output
    return result.output


def accepts_the_same_calls(old, new):
    """Whether `new` only adds optional parameters, after the positional ones."""
    old_places, new_places = ([p for p in side if p[1] in POSITIONAL] for side in (old, new))
    added = [p for p in new if p not in old]
    return (
        new_places[: len(old_places)] == old_places
        and all(p in new for p in old)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def test_a_changed_signature_is_noticed():
    x, y = ["x", POSITIONAL[1], None], ["y", POSITIONAL[1], "1"]
    assert accepts_the_same_calls([x], [x, y])
    for new in ([y, x], [x], [x, [*y[:2], "2"]], [x, y, ["z", "KEYWORD_ONLY", None]]):
        assert not accepts_the_same_calls([x, y], new)


def test_names_and_signatures(release):
    today = surface.signatures()
    for name, parameters in table(release, "signatures.json").items():
        assert name in today
        assert parameters is None or accepts_the_same_calls(parameters, today[name]), name


def test_commands_and_flags(release):
    today = surface.commands()
    for name, flags in table(release, "commands.json").items():
        assert set(flags) <= set(today[name]), name


def test_the_keys_of_tuning_records(release):
    targets = {"x86": subjects.TARGET, **subjects.OTHER_TARGETS}
    stored, today = table(release, "keys.json"), {}
    for name in stored:
        build, _, target = name.rpartition(" on ")
        request = Request.of(*subjects.BUILDS[build], None, targets[target], None)
        today[name] = request.key
    assert today == stored


def test_configs(release):
    for name, config in table(release, "configs.json").items():
        fn, shapes, dtypes, attrs = subjects.BUILDS[name]
        kernel = opkiln.build(
            fn, shapes, dtypes, attrs=attrs, target=subjects.TARGET, config=config
        )
        taken = json.loads(kernel.config.to_json())["choices"]
        for decision, fields in json.loads(config)["choices"].items():
            assert fields.items() <= taken[decision].items(), name


@pytest.mark.parametrize("source", ["database", "exported"])
def test_tuning_records(release, source, cache):
    if source == "exported":
        command("cache", "import", release / "records.jsonl")
    else:
        cache.mkdir()
        with closing(sqlite3.connect(cache / "records.sqlite")) as database:
            database.executescript((release / "records.sql").read_text())
    record = table(release, "records.jsonl")
    assert record["operator"] in command("cache", "list")
    kernel = opkiln.build(ops.matmul, subjects.MATMUL_SHAPES, target=subjects.TARGET)
    assert kernel.config.to_json() == record["config"]
    assert not kernel.reproducible  # so it came from the record
    a, b = (np.arange(np.prod(s), dtype="float32").reshape(s) % 7 for s in subjects.MATMUL_SHAPES)
    assert np.array_equal(kernel(a, b), a @ b)


def test_a_case_file(release, tmp_path):
    command("verify", release / "cases.toml", "--json", tmp_path / "report.json")
    assert '"product"' in (tmp_path / "report.json").read_text()


def test_benchmark_results(release):
    stored = table(release, "bench.json")
    opened = json.loads(Results.model_validate(stored).model_dump_json())
    assert {key: opened[key] for key in stored} == stored


def test_pickled_ops(release):
    loaded = pickle.loads((release / "ops.pickle").read_bytes())
    x = np.arange(4, dtype="float32")
    assert loaded["named"] is subjects.gem_pool
    assert loaded["custom"](x).tolist() == [0, 0.5, 1, 1.5]
    assert opkiln.grad(loaded["custom"])(x, x).tolist() == x.tolist()
    assert np.allclose(loaded["softmax"](x), np.exp(x) / np.exp(x).sum())
    assert loaded["max_pool2d"](x.reshape(1, 1, 2, 2), 2).item() == 3


def test_a_pickled_config_and_policy(release):
    loaded = pickle.loads((release / "values.pickle").read_bytes())
    assert loaded["policy"] == opkiln.Policy(opkiln.Strategy.REPRODUCIBLE, workspace_limit=1 << 20)
    kernel = opkiln.build(ops.matmul, subjects.MATMUL_SHAPES, target=subjects.TARGET, **loaded)
    assert kernel.config == loaded["config"]


def test_an_exported_library(release, tmp_path):
    """Today's code stands in for the release's, behind the release's metadata and header."""
    library = tmp_path / "libscores.so"
    subjects.export(library)
    both = f'#include "{release}/libscores.h"\n#undef OPKILN_scores_H\n#include "libscores.h"\n'
    (tmp_path / "both.c").write_text(both)  # C refuses two declarations that differ
    subprocess.run(["cc", "-fsyntax-only", "-Werror", "both.c"], cwd=tmp_path, check=True)

    section = f"{metadata.SECTION}={release / 'libscores.json'}"
    subprocess.run(["objcopy", "--remove-section", metadata.SECTION, library], check=True)
    subprocess.run(["objcopy", "--add-section", section, library], check=True)
    x = np.arange(8, dtype="float32").reshape(2, 4)
    assert np.array_equal(opkiln.load(library)(x), x @ subjects.WEIGHTS)
    pool = opkiln.load(library, "pool")
    assert pool(x.reshape(1, 1, 8)).tolist() == [[[1, 3, 5, 7]]]
    with pytest.raises(opkiln.Error, match="w = 1"):
        pool(x[:1, None, :1])
