import contextlib
import functools
import json
import os
import select
import signal
import sys
import time
from types import SimpleNamespace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from tvm import te
from typer.testing import CliRunner

import opkiln
from opkiln import Policy, Strategy, kernel_exec
from opkiln.schedules.interface.choices import parse
from opkiln.tools.cli import app
from opkiln.tools.compile.cache.records import Records
from opkiln.tools.compile.request import Request
from opkiln.tools.measure.worker import Worker
from opkiln.tools.runtime.kernel import Kernel
from opkiln.tools.tuning import session, stopwatch
from opkiln.tools.tuning.report import Report
from opkiln.tools.tuning.search import Point, Search
from opkiln.tools.tuning.tune import Budget, tune_request

X = np.random.default_rng(0).standard_normal((40, 64), np.float32)


def double(x):
    return te.compute(x.shape, lambda *i: 2 * x(*i))


def search(candidates):
    request = Request.of(double, [X.shape], "float32", None, None, "llvm", None)
    return tune_request(request, Budget(time.monotonic(), 600, candidates))


@pytest.fixture(autouse=True)
def _short_finals(cache, monkeypatch):
    monkeypatch.setattr(session, "_LONGEST_FINAL_SECONDS", 0.05)


@pytest.fixture
def clock(monkeypatch):
    """Times that a test dictates: `clock(f)` makes a kernel take `f(its config, is_final)`."""

    def install(seconds_of):
        def take_turns(calls, seconds):
            is_final = seconds != session._RACE_SECONDS
            return [[seconds_of(call.func.config, is_final)] * 3 for call in calls]

        monkeypatch.setattr(stopwatch, "take_turns", take_turns)

    return install


def test_the_winner_is_recorded_and_taken_by_later_builds(cache, clock):
    heuristic = opkiln.build(double, [X.shape]).config
    clock(lambda config, is_final: 2e-3 if config == heuristic else 1e-3)
    kernel, _ = search(2)
    assert kernel.trials[0] == (heuristic, 2e-3)
    assert (kernel.config, 1e-3) in kernel.trials[1:]
    assert_allclose(kernel(X), 2 * X)

    def renamed(y):
        return te.compute(y.shape, lambda a, b: 2 * y[a, b], name="other")

    for strategy in (Strategy.PROFILE, Strategy.PROFILE | Strategy.HEURISTIC):
        later = opkiln.build(renamed, [X.shape], policy=Policy(strategy))
        assert (later.config, later.trials, later.reproducible) == (kernel.config, [], False)
    for options in (
        {"policy": Policy(Strategy.HEURISTIC)},
        {"policy": Policy(Strategy.PROFILE | Strategy.REPRODUCIBLE)},
        {"policy": Policy(winograd=False)},
    ):
        assert opkiln.build(double, [X.shape], **options).config == heuristic
    assert opkiln.build(double, [X.shape], config=kernel.config).reproducible
    assert opkiln.tune(double, [X.shape], seconds=1e-3).config == kernel.config

    (record,) = Records(cache).all()
    Records(cache).store(old := record._replace(config='{"version": 1, "choices": {"gone": {}}}'))
    with pytest.warns(RuntimeWarning, match="is skipped"):
        assert opkiln.build(double, [X.shape]).config == heuristic
    assert Records(cache).all() == [old]


def test_a_lucky_trial_loses_the_final(clock):
    heuristic = opkiln.build(double, [X.shape]).config
    clock(lambda config, is_final: 2e-3 if config == heuristic else 3e-3 if is_final else 1e-3)
    assert search(2)[0].config == heuristic


def test_a_crash_a_hang_and_a_wrong_result_each_cost_one_candidate(monkeypatch, tmp_path):
    heuristic, call = opkiln.build(double, [X.shape]).config, Kernel.__call__
    faults = {
        "crash": lambda out: os.kill(os.getpid(), signal.SIGKILL),
        "hang": lambda out: signal.pause(),
        "wrong": lambda out: out[0].fill(7),
    }

    def faulty(kernel, *arrays, out=None):
        result = call(kernel, *arrays, out=out)
        left = [name for name in faults if not (tmp_path / name).exists()]
        if left and kernel.config != heuristic:
            (tmp_path / left[0]).touch()
            faults[left[0]](result)
        return result

    monkeypatch.setattr(Kernel, "__call__", faulty)
    kernel, outcome = search(6)
    causes = sorted(cause.partition(":")[0] for cause in outcome.failures.values())
    assert causes == ["it took too long", "its result is wrong", "the process died"]
    assert len(kernel.trials) > 1
    assert not {config.to_json() for config, _ in kernel.trials} & set(outcome.failures)


def test_ctrl_c_keeps_the_trials_and_the_next_run_resumes(cache, clock, monkeypatch):
    heuristic, measured = opkiln.build(double, [X.shape]).config, []
    clock(lambda config, is_final: 1e-3 if config == heuristic else 2e-3)
    store = Records.store_trial

    def interrupted(records, key, compiler, config, ratio):
        store(records, key, compiler, config, ratio)
        measured.append(config)
        if len(measured) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Records, "store_trial", interrupted)
    with pytest.raises(KeyboardInterrupt):
        search(4)
    search(2)
    assert len(set(measured)) == len(measured) > 2


def test_profile_measures_only_the_likely_few_and_only_once():
    policy = Policy(Strategy.PROFILE | Strategy.OPTIMIZED)
    kernel = opkiln.build(double, [("n", 64)], policy=policy)
    assert 1 <= len(kernel.trials) <= 9
    assert_allclose(kernel(X), 2 * X)
    again = opkiln.build(double, [("n", 64)], policy=policy)
    assert (again.config, again.trials) == (kernel.config, [])


def test_the_search_finds_a_best_that_no_single_change_leads_to():
    def point(rows, vectors):
        config = json.dumps({"choices": {"d": {"rows": rows, "vectors": vectors}}, "version": 1})
        ratio = {(6, 4): 1.0, (12, 2): 0.5}.get((rows, vectors), 1.3)
        return Point(config, {"d": {"rows": [*range(1, 15)], "vectors": [1, 2, 3, 4]}}, ratio)

    state = Search(point(6, 4), [])
    for _ in range(15):
        (proposal,) = state.propose(1)
        state.report(proposal, point(**{"rows": 6, "vectors": 4, **parse(proposal.config)["d"]}))
    assert state.points[0] == point(12, 2)


def test_a_fresh_worker_is_a_new_interpreter(monkeypatch):
    monkeypatch.setattr(sys, "inherited", True, raising=False)
    start = functools.partial(functools.partial, eval)
    for fresh in (False, True):
        with contextlib.closing(Worker(start, fresh=fresh)) as worker:
            assert worker.call("hasattr(__import__('sys'), 'inherited')", 60) == (not fresh)


def test_the_report_gives_gains_and_shows_names_as_they_are(tmp_path):
    names = ["matmul_$M_$N", "_hidden", "a$b$ <&> \x1b[31m"]
    report = Report(1, tmp_path / "r.json")
    trials = [SimpleNamespace(config="{}", elapsed=t, seconds=s) for t, s in [(0, 8.0), (1, 2.0)]]
    for name, seconds in zip(names, [8.0, 4.0, 2.0], strict=True):
        fields = {"heuristic_seconds": 8.0, "config": None, "failures": {}}
        line = report.add(name, SimpleNamespace(seconds=seconds, trials=trials, **fields))
    assert line == "a$b$ <&> \\x1b[31m: 8000 ms to 2000 ms, 4.00x, in 2 trials"
    found = json.loads((tmp_path / "r.json").read_text())
    assert [(s["name"], s["gain"]) for s in found["searches"]] == [
        *zip(names, [1, 2, 4], strict=True)
    ]
    assert found["mean_gain"] == pytest.approx(2)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        report.draw(tmp_path / "p.svg")
    texts = {element.text for element in ElementTree.parse(tmp_path / "p.svg").iter()}
    assert texts >= {*names[:2], "a$b$ <&> \\x1b[31m"}


def test_the_command_tunes_a_case_file(cache, tmp_path):
    cases, results, plot = tmp_path / "cases.toml", tmp_path / "r.json", tmp_path / "p.svg"
    cases.write_text('format = 1\n[[case]]\nname = "total"\nop = "sum"\nshapes = [[9, 40]]\n')
    words = ["tune", cases, "--seconds", "1", "--json", results, "--plot", plot]
    assert CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).exit_code == 0
    (found,) = json.loads(results.read_text())["searches"]
    assert opkiln.build(opkiln.ops.sum, [(9, 40)]).config.to_json() == found["config"]
    (record,) = Records(cache).all()
    assert found["gain"] == record.heuristic_seconds / record.seconds
    assert "<svg" in plot.read_text()


def test_akgs_tuning_mode_gives_configs_that_build():
    space, key = kernel_exec.op_build_test(double, [X.shape], ["float32"], tuning=True)
    assert isinstance(key, str)
    mods = [
        kernel_exec.op_build_test(double, [X.shape], ["float32"], attrs={"config": config})
        for config in space[:3]
    ]
    assert len({mod.config for mod in mods}) == 3
    for mod in mods:
        assert_allclose(kernel_exec.mod_launch(mod, (X, np.empty_like(X))), 2 * X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seconds": 0}, "seconds is 0"),
        ({"seconds": float("nan")}, "seconds is nan"),
        ({"seconds": "3"}, "seconds is '3'"),
        ({"inputs": []}, "list of the 1 arrays"),
        ({"inputs": [X.T]}, r"inputs\[0\] has shape"),
        ({"rpc": "board"}, "HOST:PORT/KEY"),
        ({"target": {"kind": "llvm", "mtriple": "aarch64-linux-gnu"}}, "cannot be timed.*lacks"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(opkiln.Error, match=message):
        opkiln.tune(double, [X.shape], **options)


def test_a_worker_does_not_outlive_its_parent():
    def start_a_busy_worker(_):
        child = Worker(lambda: lambda seconds: time.sleep(seconds) or os.getpid())
        pid = child.call(0, 60)
        child.submit(600, 600)
        return pid

    ended, held = os.pipe()
    with contextlib.closing(Worker(lambda: start_a_busy_worker)) as parent:
        pid = parent.call(None, 60)
    os.close(held)
    has_ended = select.select([ended], [], [], 60)[0]
    os.close(ended)
    if not has_ended:
        os.kill(pid, signal.SIGKILL)
    assert has_ended
