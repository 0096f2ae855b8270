import contextlib
import multiprocessing
import os
import resource
import signal
import sqlite3
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tvm import te
from typer.testing import CliRunner

import opkiln
from opkiln.targets.cpu.target import CpuTarget
from opkiln.tools.cli import app
from opkiln.tools.compile import request
from opkiln.tools.compile.cache import kernels
from opkiln.tools.compile.cache.records import FILE, Record, Records

X = np.arange(8, dtype=np.float32)
RECORD = Record("0" * 32, "f(float32[8])", "{}", 1.0, 2.0)
NOBODY = 65534
FORK = multiprocessing.get_context("fork")


def build_anew(shift=1.0):
    """Builds as a new process would, checks the kernel, and returns the warnings."""
    request._images.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernel = opkiln.build(lambda x: te.compute((8,), lambda i: x[i] + shift), [(8,)])
    assert np.array_equal(kernel(X), X + shift)
    return [str(warning.message) for warning in caught]


def exit_codes(function, count=1):
    children = [FORK.Process(target=function, args=(i,), daemon=True) for i in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    return [child.exitcode for child in children]


def command(*words):
    return CliRunner().invoke(app, ["cache", *map(str, words)], catch_exceptions=False).output


def test_a_stored_kernel_is_not_compiled_again_nor_ever_stale(cache, monkeypatch):
    build_anew(1.0)
    build_anew(2.0)
    with monkeypatch.context() as patch:
        patch.delattr(CpuTarget, "schedule")
        assert build_anew(1.0) == build_anew(2.0) == []
    monkeypatch.setattr(request, "compiler_digest", lambda: "edited")
    build_anew(1.0)
    assert len(kernels.sizes(cache)) == 3


def test_eight_processes_at_once(cache):
    def work(rank):
        warnings.simplefilter("error")
        Records(cache).store(RECORD._replace(key=str(rank)))
        assert build_anew(rank % 2 + 1.0) == []

    assert exit_codes(work, 8) == [0] * 8
    assert (len(Records(cache).all()), len(kernels.sizes(cache))) == (8, 2)


def test_a_kill_in_the_middle_of_a_write(cache):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def write_kernel(_):
        os.replace = die
        build_anew()

    def write_records(_):
        many = (RECORD._replace(key=str(i), config="x" * 9999) for i in range(999))
        Records(cache).merge(die() if record.key == "998" else record for record in many)

    Records(cache).store(RECORD)
    assert exit_codes(write_kernel) == exit_codes(write_records) == [-signal.SIGKILL]
    assert build_anew() == []
    assert Records(cache).all() == [RECORD]


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[:40] + b[:39:-1]])
@pytest.mark.parametrize("pattern", ["*.gz", FILE])
def test_a_damaged_file_costs_one_warning(cache, pattern, damage):
    Records(cache).store(RECORD)
    build_anew()
    (path,) = cache.rglob(pattern)
    path.write_bytes(damaged := damage(path.read_bytes()))
    (warning,) = build_anew() + build_anew()
    assert path.name in warning
    if pattern == FILE:
        Records(cache).store(RECORD)
        assert [p.read_bytes() for p in cache.glob("*.damaged-*")] == [damaged]
        assert Records(cache).all() == [RECORD]


def test_a_folder_that_cannot_be_made_costs_one_warning(cache):
    cache.write_text("in the way")
    (warning,) = build_anew(1.0) + build_anew(2.0)
    assert "cannot be stored" in warning


def test_a_read_only_folder_still_serves_and_costs_one_warning(monkeypatch):
    def work(_):
        if os.geteuid() == 0:
            os.seteuid(folder.stat().st_uid)  # permissions do not bind root
        assert build_anew(1.0) == []
        assert Records(folder).all() == [RECORD]
        (warning,) = build_anew(2.0) + build_anew(3.0)
        assert "cannot be stored" in warning
        Records(folder).store(RECORD._replace(key="new"))

    # Not in pytest's own folder, which no other user may enter.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        monkeypatch.setenv("OPKILN_CACHE_DIR", name)
        Records(folder).store(RECORD)
        build_anew(1.0)
        for path in (*folder.rglob("*"), folder):
            path.chmod(0o500)
            os.chown(path, os.geteuid() or NOBODY, -1)
        assert exit_codes(work) == [0]
        assert (len(kernels.sizes(folder)), Records(folder).all()) == (1, [RECORD])


def test_a_full_disk_costs_one_warning_and_leaves_nothing(cache):
    def work(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        with warnings.catch_warnings(record=True) as caught:
            kernels.write(cache, "a", image)
            Records(cache).store(RECORD)
        assert len(caught) == 1

    image = opkiln.build(opkiln.ops.sum, [(8,)])._image
    kernels.clear(cache)
    assert exit_codes(work) == [0]
    assert kernels.sizes(cache) == Records(cache).all() == []


def test_a_newer_database_is_left_alone(cache):
    Records(cache).store(RECORD)
    with contextlib.closing(sqlite3.connect(cache / FILE)) as database:
        database.execute("PRAGMA user_version = 2")
    before = (cache / FILE).read_bytes()
    (warning,) = build_anew()
    assert "format 2" in warning
    Records(cache).store(RECORD._replace(key="new"))
    with pytest.raises(opkiln.Error, match="format 2"):
        command("clear", "--records")
    assert (cache / FILE).read_bytes() == before


def test_the_kernels_used_longest_ago_make_room(cache, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_MEGABYTES", "1")
    image = replace(opkiln.build(opkiln.ops.sum, [(8,)])._image, code=os.urandom(20_000).hex())
    kernels.clear(cache)
    for age, key in enumerate(("a1", "a2")):
        kernels.write(cache, key, image)
        os.utime(next(cache.rglob(f"{key}.*")), (age, age))
    assert kernels.read(cache, "a1") == image
    kernels.write(cache, "a3", image)
    assert [bool(kernels.read(cache, key)) for key in ("a1", "a2", "a3")] == [True, False, True]


def test_the_command_lists_shares_and_clears(cache, tmp_path):
    file = tmp_path / "team.jsonl"
    build_anew()
    Records(cache).store(RECORD)
    assert "1 kernels" in command("list")
    assert "2.00x  f(float32[8])" in command("list")
    command("export", file)
    assert "0 kernels in 0.0 of 256 MiB, 1 tuning records" in command("clear")
    assert "0 tuning records" in command("clear", "--records")

    line = file.read_text()
    file.write_text(line + line.replace('"format":1', '"format":2'))
    with pytest.raises(opkiln.Error, match=r"team.jsonl:2 is not a record of format 1"):
        command("import", file)
    assert Records(cache).all() == []
    file.write_text(line + line.replace('"seconds":1.0', '"seconds":1.5'))
    command("import", file)
    assert Records(cache).all() == [RECORD]


def test_an_operators_name_stays_text(cache):
    Records(cache, tolerant=False).store(RECORD._replace(operator="'); --\udc80\x1b[2J"))
    assert r"'); --\udc80\x1b[2J" in CliRunner().invoke(app, ["cache", "list"]).output


def test_sqlite_gets_its_options_by_keyword(cache, monkeypatch):
    connect = sqlite3.connect  # as it is from Python 3.15 on
    monkeypatch.setattr(sqlite3, "connect", lambda path, **options: connect(path, **options))
    Records(cache).store(RECORD)
    assert Records(cache).all() == [RECORD]
