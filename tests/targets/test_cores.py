"""How many threads run, and where: in the JIT and in exported libraries alike."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from opkiln.targets.cpu import cores
from opkiln.targets.registry import resolve

QUOTA_IN_C = """
#define _GNU_SOURCE
#include "cores.h"
int main(int count, char **words) { printf("%ld", opkiln_quota(words[1], words[2])); }
"""
# A new process, as OpenMP reads its variables once and opkiln must be imported after the fork.
BOUND_AND_FORKED = """
import faulthandler, json, os, sys
import numpy as np, torch
torch.set_num_threads(2)
x = torch.ones(1000, 1000).exp()
if (child := os.fork()) != 0:
    sys.exit(os.waitpid(child, 0)[1] != 0)
faulthandler.dump_traceback_later(100, exit=True)
import opkiln
from opkiln import ops
from opkiln.targets.cpu.processor import thread_count

def masks_of_new_threads(call):
    before = set(os.listdir("/proc/self/task"))
    call()
    return [len(os.sched_getaffinity(int(t))) for t in set(os.listdir("/proc/self/task")) - before]

kernel, out = opkiln.build(ops.softmax, [x.shape]), torch.empty(x.shape)
kernel.export(sys.argv[1])
library = opkiln.load(sys.argv[1])
facts = {
    "threads": thread_count(),
    "jit": masks_of_new_threads(lambda: kernel(x.T, out=out.T)),
    "library": masks_of_new_threads(lambda: library(x.numpy())),
    "own": len(os.sched_getaffinity(0)),
    "right": bool(np.allclose(out.numpy(), 0.001) and np.allclose(ops.softmax(x).numpy(), 0.001)),
}
print(json.dumps(facts), flush=True)
os._exit(0)  # PyTorch's exit handlers would wait for threads of the parent
"""


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.fixture(scope="module")
def quota_in_c(tmp_path_factory):
    program = tmp_path_factory.mktemp("quota") / "quota"
    headers = Path(cores.__file__).with_name("export")
    command = ["cc", "-x", "c", "-", f"-I{headers}", "-o", program]
    subprocess.run(command, input=QUOTA_IN_C, text=True, check=True)
    return program


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/a:b/c", {"a:b/cpu.max": "250000 100000", "a:b/c/cpu.max": "max 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "800000 100000", "a/b/cpu.max": "200000 50000"}, 4),
        ("0::/a", {"b/cpu.max": "100000 100000", "a/cpu.max": ""}, None),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1f\n0::/", version_1("cpu", "150000"), 2),
        ("2:cpuacct,cpu:/a", version_1("cpu/a", "300000") | version_1("cpu", "-1"), 3),
        ("2:cpu:/\n1:cpuacct:/a", version_1("cpu/a", "300000") | version_1("cpu", "-1"), None),
        (None, {}, None),
    ],
)
def test_the_quota_of_a_control_group(membership, files, expected, tmp_path, quota_in_c):
    for name, text in ({**files, "self": membership} if membership else files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert min(cores.quotas(tmp_path / "self", tmp_path), default=None) == expected
    printed = subprocess.check_output([quota_in_c, tmp_path / "self", tmp_path])
    assert int(printed) == (expected or 2**63 - 1)


def test_a_quota_limits_the_threads_unless_they_are_given(monkeypatch):
    monkeypatch.delenv("OPKILN_NUM_THREADS", raising=False)
    monkeypatch.setattr(cores, "usable_cores", lambda: set(range(64)))
    monkeypatch.setattr(cores, "quotas", lambda *_: [8, 3])
    assert resolve("llvm").processor.machine.threads == 3
    monkeypatch.setenv("OPKILN_NUM_THREADS", "5")
    assert resolve("llvm").processor.machine.threads == 5


def test_a_first_call_in_the_fork_of_a_process_that_openmp_has_bound(tmp_path, monkeypatch):
    monkeypatch.delenv("OPKILN_NUM_THREADS", raising=False)
    threads, usable = cores.core_count(), len(os.sched_getaffinity(0))
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    command = [sys.executable, "-c", BOUND_AND_FORKED, tmp_path / "libbound.so"]
    facts = json.loads(subprocess.check_output(command))
    assert (facts["threads"], facts["own"], facts["right"]) == (threads, 1, True)
    assert set(facts["jit"]) == set(facts["library"]) == ({usable} if threads > 1 else set())
