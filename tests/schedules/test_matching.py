"""A rule's `match` changes nothing, and what a rule makes is verified before it is emitted."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tvm import te

import opkiln
from opkiln import ops
from opkiln.dsl.ir.expr import node
from opkiln.dsl.ir.verify import MalformedError
from opkiln.dsl.te.reader import read_graph
from opkiln.dsl.te.trace import trace
from opkiln.schedules.analysis.matching import Decision
from opkiln.schedules.cpu import plan as cpu
from opkiln.schedules.cpu.rules.vectorise import nest
from opkiln.schedules.cuda import plan as cuda
from opkiln.schedules.cuda.rules.windows import WindowConfig
from opkiln.schedules.interface.choices import Choices, dump, parse
from opkiln.schedules.interface.gpu import Gpu
from opkiln.schedules.interface.limits import Limits
from opkiln.schedules.interface.machine import Machine

MACHINE = Machine("x86_64", 32, 16, 32 << 10, 1 << 20, threads=2)
CONVOLUTION = [(1, 64, 28, 28), (64, 64, 3, 3)]
SMALL_FILTER = [(1, 1, 9, 13), (1, 1, 3, 3)]


def graph_of(fn, shapes, **attrs):
    return read_graph(trace(fn, shapes, ["float32"] * len(shapes), attrs))


def on_cpu(graph, config=None):
    return cpu.schedule(graph, MACHINE, config=config)


def on_cuda(graph, config=None):
    return cuda.schedule(graph, Gpu(108), Limits(), config, True)


class MatchingTwice:
    def __init__(self, rule):
        self.rule, self.apply = rule, rule.apply

    def match(self, *arguments):
        self.rule.match(*arguments)
        return self.rule.match(*arguments)


@pytest.mark.parametrize(
    ("target", "schedule", "shapes", "attrs", "rule"),
    [
        (cpu, on_cpu, CONVOLUTION, {"padding": 1}, "winograd"),
        (cpu, on_cpu, [(1, 64, 28, 28), (64, 64, 1, 1)], {}, "contraction"),
        (cuda, on_cuda, CONVOLUTION, {"padding": 1}, "contraction"),
        (cuda, on_cuda, SMALL_FILTER, {"padding": 1}, "windows"),
    ],
)
def test_matching_again_changes_no_plan(monkeypatch, target, schedule, shapes, attrs, rule):
    graph = graph_of(ops.conv2d, shapes, **attrs)
    once = schedule(graph)
    monkeypatch.setattr(target, "RULES", {n: MatchingTwice(r) for n, r in target.RULES.items()})
    twice = schedule(graph, once.config)
    assert rule in once.rules
    assert (twice.config, twice.explanation) == (once.config, once.explanation)


def test_a_preview_sees_the_given_config_and_records_nothing():
    choices = Choices(dump({"0.windows.0": {"side": 4}}))
    decision = Decision("windows", WindowConfig(8), {"side": (4, 16)})
    assert decision.preview(choices) == WindowConfig(4)
    assert not choices.taken
    assert decision.take(choices) == WindowConfig(4)


def test_a_decision_that_declines_a_rule_stays_in_the_config():
    graph = graph_of(ops.conv2d, CONVOLUTION, padding=1)
    program = on_cpu(graph, dump({"0.algorithm.0": {"is_used": False}}))
    assert "winograd" not in program.rules
    assert parse(program.config)["0.algorithm.0"] == {"is_used": False}


def test_a_write_with_its_operands_swapped_is_caught(monkeypatch):
    def swapped(*arguments, plan=nest.plan, **options):
        made = plan(*arguments, **options)
        (e,) = made.writes
        wrong = node(e.op, e.dtype, (e.args[1], e.args[0], *e.args[2:]), e.data)
        return dataclasses.replace(made, writes=(wrong,))

    monkeypatch.setenv("OPKILN_VERIFY", "1")
    monkeypatch.setattr(nest, "plan", swapped)
    with pytest.raises(MalformedError, match="after rules: write"):
        on_cpu(graph_of(lambda x: te.compute(x.shape, lambda i: x[i] + 1), [(8,)]))


def test_cuda_declines_a_contraction_with_too_many_operands_for_shared_memory():
    def distance(a, b):
        k = te.reduce_axis((0, 8))
        return te.compute(
            (64, 64),
            lambda i, j: te.max(sum(te.abs(a[n, i, k] - b[n, j, k]) for n in range(12)), k),
        )

    a, b = np.random.default_rng(0).standard_normal((2, 12, 64, 8)).astype("float32")
    kernel = opkiln.build(distance, [a.shape, b.shape], target="cuda-emu")
    assert "do not fit in shared memory" in kernel.explain()
    assert_allclose(kernel(a, b), abs(a[:, :, None] - b[:, None]).sum(0).max(-1), rtol=1e-5)
