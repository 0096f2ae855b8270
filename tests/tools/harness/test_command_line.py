"""`opkiln verify`, `explain` and `doctor`, and the pytest plugin, as a user runs them."""

import json
import os
import select
import shlex
import signal
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from opkiln.tools.cli import diagnosis, main
from opkiln.tools.harness.cases import load
from opkiln.tools.harness.isolation import CaseWorker
from opkiln.tools.harness.results import Options
from opkiln.tools.harness.runner import run_case

MODULE = """\
import os, signal, time
from tvm import te

def scaled(x, by):
    return te.compute(x.shape, lambda *i: x(*i) * by)

def right(x, by):
    return x * by

def wrong(x, by):
    return x * by + (x > 1)

def shout(x):
    raise ValueError("\\x1b[31mred\\x00\\udc80\\uffff [/bold] <&>")

def crash(x):
    os.kill(os.getpid(), signal.SIGKILL)

def hang(x):
    print(os.getpid(), flush=True)
    time.sleep(1000)
"""
CASES = """\
format = 1
case = [
  { name = "crash", op = "mine:crash", shapes = [[3]] },
  { name = "right", op = "mine:scaled", shapes = [[36]], attrs.by = 0.3, reference = "mine:right" },
  { name = "train", op = "mine:scaled", shapes = [[36]], attrs.by = 0.3, step = "train" },
  { name = "wrong", op = "mine:scaled", shapes = [[36]], attrs.by = 0.3, reference = "mine:wrong" },
  { name = "hang", op = "mine:hang", shapes = [[3]], level = 1 },
]
"""


@pytest.fixture
def cases(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)
    (tmp_path / "cases.toml").write_text(CASES)
    return tmp_path / "cases.toml"


@pytest.fixture
def opkiln(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["opkiln", *map(str, words)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, "".join(capsys.readouterr())

    return run


def test_verify_carries_on_and_reports(opkiln, cases):
    junit, record, saved = (cases.with_name(name) for name in ("r.xml", "r.json", "saved"))
    options = ["--level", 0, "--seed", 7, "--junit", junit, "--json", record, "--save", saved]
    code, text = opkiln("verify", cases, *options)
    assert code == 1
    assert "1 crashed, 2 passed, 1 failed" in text

    results = json.loads(record.read_text())["cases"]
    assert [result["status"] for result in results] == ["crashed", "passed", "passed", "failed"]
    suite = ElementTree.parse(junit).find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["4", "1", "1"]
    arrays = np.load(saved / "cases-wrong.npz")
    np.testing.assert_allclose(arrays["output0"], arrays["input0"] * 0.3, rtol=1e-6)

    code, text = opkiln(*shlex.split(results[-1]["replay"])[1:])
    assert code == 1
    assert results[-1]["message"].splitlines()[0] in text


def test_a_case_that_hangs_is_ended(cases):
    with CaseWorker(Options(timeout=0.1)) as worker:
        result = worker.run(load(cases)[-1])
    assert (result.status, result.message) == ("crashed", "no result within 0.1 s")


def test_a_worker_does_not_outlive_verify(cases):
    command = [sys.executable, "-c", "from opkiln.tools.cli import main; main()", "verify", cases]
    with subprocess.Popen([*command, "-k", "hang"], stdout=subprocess.PIPE) as verify:
        worker = int(verify.stdout.readline())
        verify.terminate()
        # The pipe ends once no process holds it.
        has_ended = select.select([verify.stdout], [], [], 60)[0] and not verify.stdout.read()
        if not has_ended:
            os.kill(worker, signal.SIGKILL)
    assert has_ended


def test_text_from_users_stays_text(opkiln, cases, monkeypatch):
    monkeypatch.setattr(CaseWorker, "run", lambda _, case: run_case(case, Options(save=saved)))
    wrong = 'op = "mine:scaled", shapes = [[36]], attrs.by = 0.3, reference = "mine:wrong"'
    rows = ['name = "[/x] :cat: \\u001b[2J", op = "mine:shout", shapes = [[3]]']
    rows += [f'name = "{"é" * 300}{end}", {wrong}' for end in "/?"]
    cases.write_text(f"format = 1\ncase = [{', '.join(f'{{{row}}}' for row in rows)}]", "utf-8")
    junit, saved = cases.with_name("r.xml"), cases.with_name("saved")
    _, text = opkiln("verify", cases, "--junit", junit, "--save", saved)
    case = ElementTree.parse(junit).find("testsuite/testcase")
    name, message = r"[/x] :cat: \x1b[2J", r"\x1b[31mred\x00\udc80\uffff [/bold] <&>"
    assert case.get("name") == name
    assert message in case.find("error").get("message")
    assert name in text and message in text and "\x1b" not in text
    assert len(list(saved.iterdir())) == 2


def test_cases_run_from_pytest(cases):
    words = [
        "-m",
        "pytest",
        "-p",
        "opkiln.tools.harness.plugin",
        cases.name,
        "-k",
        "right or wrong",
    ]
    done = subprocess.run(
        [sys.executable, *words], cwd=cases.parent, capture_output=True, text=True
    )
    assert "1 failed, 1 passed" in done.stdout
    assert "To replay: opkiln verify" in done.stdout


def test_explain(opkiln):
    words = ["explain", "max_pool2d", "n,8,12,12", "-a", "kernel=3,2", "-a", "padding=same"]
    code, plan = opkiln(*words)
    assert code == 0
    assert "max_pool" in plan
    assert ".text" in opkiln(*words, "--source", "asm")[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("explain max_pool2d 1x8x12x12 -a kernel=3 -a stride=0", "stride is 0"),
        ("explain max_pool2d 1x8x1.5 -a kernel=3", "must be written as 8x64x56x56"),
        ("explain sum 3x4 -a axis", "NAME=VALUE"),
        ("explain sum 3x4 --target tpu", "target is 'tpu'"),
        ("verify --target tpu", "target is 'tpu'"),
        ("verify --target {kind", "is not JSON"),
        ("verify absent.toml", "absent.toml: No such file"),
    ],
)
def test_bad_input_prints_one_message(opkiln, words, message):
    code, text = opkiln(*words.split())
    assert code == 2
    assert text.startswith("opkiln: ")
    assert message in text


def test_commands_take_a_target_in_json(opkiln, tmp_path):
    path = tmp_path / "sum.toml"
    path.write_text('format = 1\n[[case]]\nname = "sum"\nop = "sum"\nshapes = [[3, 4]]\n')
    target = ["--target", '{"kind": "llvm", "mcpu": "generic"}']
    assert "vectors of 16 bytes" in opkiln("explain", "sum", "3x4", *target)[1]
    assert opkiln("verify", str(path), *target)[0] == 0
    assert opkiln("tune", str(path), "--seconds", "0.5", *target)[0] == 0
    assert opkiln("tune", str(path), "--target", "tpu")[0] == 2


def test_doctor_gives_the_fix_for_a_wrong_ffi(opkiln, monkeypatch):
    code, text = opkiln("doctor")
    assert code == 0
    assert "a test kernel builds and runs" in text
    monkeypatch.setattr(diagnosis, "_version", lambda package: "0.1.16")
    code, text = opkiln("doctor")
    assert code == 1
    assert "fix: pip install apache-tvm-ffi==0.1.14.post1" in text


def test_help_loads_nothing_heavy():
    script = "import sys, opkiln.tools.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"tvm", "numpy", "torch", "pydantic"} & set(loaded)
