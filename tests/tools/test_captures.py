"""An op follows every change to what its declaration reads."""

import collections
import concurrent.futures
import contextvars
import cProfile
import dataclasses
import functools
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from tvm import te, tirx

import opkiln
from opkiln.tools.jit import specializer

X = np.ones(3, "float32")
SCALE = 2.0


def scale(value):
    return value * SCALE


@opkiln.op
def scaled(x):
    return te.compute(x.shape, lambda i: scale(x[i]))


@pytest.fixture
def traces(monkeypatch):
    """A list that grows whenever an op traces its declaration."""
    seen, trace = [], specializer.trace
    monkeypatch.setattr(specializer, "trace", lambda *args: seen.append(1) or trace(*args))
    return seen


def test_an_op_follows_a_variable_that_it_closes_over():
    @opkiln.op
    def shifted(x):
        return te.compute(x.shape, lambda i: x[i] + shift)

    for shift in (1.0, 2.0, 1.0):
        assert np.array_equal(shifted(X), X + shift)


def test_ops_made_of_an_op_follow_the_globals_of_its_helpers(monkeypatch):
    gradient = opkiln.grad(scaled)
    derived = [scaled, opkiln.op(lambda x: scaled(x)), lambda x: gradient(x, x)]
    for value in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", value)
        assert [op(X)[0] for op in derived] == [value] * 3
    monkeypatch.setitem(globals(), "scale", lambda value: -value)
    assert [op(X)[0] for op in derived] == [-1] * 3


LIBRARY = """
import dataclasses, functools, os

VALUE = 2.0

def read():
    return VALUE

def with_default(value=2.0, *, named=1.0):
    return value * named

class Base:
    shared = 2.0

    def __init__(self):
        self.own = 2.0

    def method(self):
        return VALUE

    def __call__(self):
        return self.own

    @property
    def doubled(self):
        return self.own

    @classmethod
    def of_class(cls):
        return cls.shared

class Derived(Base):
    pass

@dataclasses.dataclass(slots=True, eq=False)
class Slotted:
    own: float = 2.0
"""
# A way to set up `s`, an expression that reads 2 from it, and a statement that makes that 3.
CHANGES = [
    ("s = lib.read", "s()", "lib.VALUE = 3.0"),
    ("s = lib", "s.read()", "lib.VALUE = 3.0"),
    ("s = lib", "s.VALUE", "lib.VALUE = 3.0"),
    ("s = lib", "s.read()", "lib.read = lambda: 3.0"),
    ("s = lib", "getattr(s, 'val'.upper() + 'UE')", "lib.VALUE = 3.0"),
    ("s = lib.with_default", "s()", "s.__defaults__ = (3.0,)"),
    ("s = lib.with_default", "s()", "s.__kwdefaults__['named'] = 1.5"),
    ("s = functools.partial(lib.with_default, named=1.0)", "s()", "s.keywords['named'] = 1.5"),
    ("s = lib.Derived().method", "s()", "lib.VALUE = 3.0"),
    ("s = lib.Derived()", "s.own", "s.own = 3.0"),
    ("s = lib.Derived()", "s()", "s.own = 3.0"),
    ("s = lib.Derived()", "s.doubled", "s.own = 3.0"),
    ("s = lib.Derived()", "s.shared", "lib.Base.shared = 3.0"),
    ("s = lib.Derived()", "s.shared", "lib.Derived.shared = 3.0"),
    ("s = lib.Derived()", "s.shared", "s.shared = 3.0"),
    ("s = lib.Derived()", "s.method()", "lib.Base.method = lambda self: 3.0"),
    ("s = lib.Derived()", "getattr(s, 'late', 2.0)", "s.late = 3.0"),
    ("s = lib.Derived()", "vars(s)['own']", "s.own = 3.0"),
    ("s = lib.Derived", "s.of_class()", "lib.Base.shared = 3.0"),
    ("s = lib.Slotted()", "s.own", "s.own = 3.0"),
    ("s = lib.Slotted()", "dataclasses.astuple(s)[0]", "s.own = 3.0"),
    ("s = types.SimpleNamespace(a=[{'k': 2.0}])", "s.a[0]['k']", "s.a[0]['k'] = 3.0"),
    ("s = [1.0, 1.0]", "sum(s)", "s.append(1.0)"),
    ("s = {1, 2}", "len(s)", "s.add(3)"),
    ("s = collections.UserDict(k=2.0)", "s['k']", "s['k'] = 3.0"),
    ("s = lib.Base(); s.own = np.array([2.0])", "float(s.own[0])", "s.own[0] = 3"),
    ("s = lib.Base(); s.own = np.zeros(2)", "s.own.shape[0]", "s.own = np.zeros(3)"),
    ("s = lib.Base(); s.own = torch.tensor(2.0)", "s.own.item()", "s.own.data += 1"),
    (
        "s = torch.nn.Module(); s.norm = torch.nn.LayerNorm(1, 2.0)",
        "s.norm.eps",
        "s.norm.eps = 3.0",
    ),
    ("s = {'k': 2.0, 'n': 0}", "s.update(n=s['n'] + 1) or s['k']", "s['k'] = 3.0"),
    ("s = [2.0]", "s.append(0) or s[0]", "s[0] = 3.0"),
    ("s = lib.Base(); s.own = {'k': [2.0]}", "s.own['k'][0]", "s.own = {'k': [3.0]}"),
    ("s = [0, 0]", "len(s)", "s.append(0)"),
    ("d = {'k': 2.0}; s = types.MappingProxyType(d)", "s['k']", "d['k'] = 3.0"),
    ("d = {'k': 2.0}; s = d.get", "s('k')", "d['k'] = 3.0"),
    ("d = {'k': 2.0}; s = d.values()", "sum(s)", "d['k'] = 3.0"),
    ("s = contextvars.ContextVar('s', default=2.0)", "s.get()", "s.set(3.0)"),
    ("k = lib.Base(); s = weakref.ref(k)", "s().own", "k.own = 3.0"),
    ("s = lib.Base()", "float('{0.own}'.format(s))", "s.own = 3.0"),
    ("s = functools.cache(lib.read); s()", "s()", "lib.VALUE = 3.0; s.cache_clear()"),
    ("s = 'OPKILN_TEST_VALUE'", "float(os.getenv(s, 2))", "os.environ[s] = '3'"),
]
WAYS_IN = {
    "global": "op = opkiln.op(lambda x: x * ({})); call = lambda: op(X)",
    "attribute": "op = opkiln.op(lambda x, s: x * ({})); call = lambda: op(X, s)",
    "default": "op = opkiln.op(lambda x, s=s: x * ({})); call = lambda: op(X)",
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_every_change_is_seen(way, monkeypatch):
    for setup, reading, change in CHANGES:
        monkeypatch.setenv("OPKILN_TEST_VALUE", "2")
        lib = types.ModuleType("lib")
        monkeypatch.setitem(sys.modules, "lib", lib)
        exec(LIBRARY, vars(lib))
        modules = [
            collections,
            contextvars,
            weakref,
            dataclasses,
            functools,
            opkiln,
            os,
            torch,
            types,
            lib,
        ]
        scope = {"__name__": "user", "X": X, "np": np} | {m.__name__: m for m in modules}
        exec(f"{setup}; {WAYS_IN[way].format(reading)}", scope)
        before = scope["call"]()[0]
        exec(change, scope)
        assert (before, scope["call"]()[0]) == (2, 3), (setup, reading, change)


def test_a_module_imported_by_the_declaration(tmp_path, monkeypatch):
    (tmp_path / "settings_of_a_test.py").write_text("VALUE = 2.0")
    monkeypatch.syspath_prepend(tmp_path)

    @opkiln.op
    def op(x):
        from settings_of_a_test import VALUE

        return x * VALUE

    assert op(X)[0] == 2
    sys.modules["settings_of_a_test"].VALUE = 3.0
    assert op(X)[0] == 3
    del sys.modules["settings_of_a_test"]


def test_each_thread_reads_its_own_local():
    local = threading.local()
    op = opkiln.op(lambda x: x * local.scale)

    def scaled_by(value):
        local.scale = value
        return op(X)[0]

    with concurrent.futures.ThreadPoolExecutor(1) as other:
        assert [scaled_by(2.0), other.submit(scaled_by, 3.0).result()] == [2, 3]


def test_of_a_table_only_the_entries_that_are_read_are_watched(traces):
    table, weights = dict.fromkeys(range(9), 2.0), np.ones(9)
    op = opkiln.op(lambda x: x * table[2] * float(weights[0]) * len(weights))
    for table[5] in (1.0, 2.0):
        weights[1] += 1
        assert op(X)[0] == 18
    assert len(traces) == 1


def test_changes_are_seen_under_a_profiler(monkeypatch):
    op = opkiln.op(lambda x: scale(x))
    with cProfile.Profile():
        assert op(X)[0] == 2
        monkeypatch.setitem(globals(), "SCALE", 3.0)
        assert op(X)[0] == 3


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


Named = collections.namedtuple("Named", "value")


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (Named, lambda held: held.value),
        (Frozen, lambda held: held.value),
        (lambda v: Frozen(Named((v,))), lambda held: held.value.value[0]),
        (lambda v: frozenset([v]), min),
        (lambda v: {v: None}, min),
    ],
)
def test_attribute_objects_that_python_holds_equal_are_told_apart(wrap, unwrap, traces):
    fill = opkiln.op(lambda held: te.compute((), lambda: tirx.const(unwrap(held))))
    for _ in range(3):
        traces.clear()
        results = [fill(wrap(value)) for value in (0, 0.0, -0.0, False)]
        assert [repr(result.item()) for result in results] == ["0", "0.0", "-0.0", "False"]
    assert not traces


def test_what_a_declaration_does_not_read_costs_no_trace(traces):
    class Layer:
        def __init__(self):
            self.weights, self.steps, self.log, self.sizes = np.ones(3, "float32"), 0, [], (2.5, 3)
            self.op = opkiln.op(self.declare)

        def declare(self, x, w):
            self.log.append(getattr(x, "ndim", None))
            return x * w * self.sizes[0] + self.weights.shape[0]

        def __call__(self, x):
            self.steps += 1
            self.weights += 1
            self.sizes = (float("2.5"), 3)
            return self.op(x, self.weights)

    layer = Layer()
    assert [layer(X)[0] for _ in range(3)] == [8, 10.5, 13]
    assert len(traces) == 1


def test_a_gradient_follows_a_later_defvjp():
    double = opkiln.op(lambda x: te.compute(x.shape, lambda i: 2 * x[i]))
    gradient = opkiln.grad(double)
    assert gradient(X, X)[0] == 2
    double.defvjp(lambda inputs, output, head: head)
    assert gradient(X, X)[0] == 1


def test_a_change_between_forward_and_backward(monkeypatch):
    op = opkiln.op(lambda x: scale(x) if SCALE > 0 else x * -SCALE)
    x = torch.ones(3, requires_grad=True)
    y = op(x).sum()
    monkeypatch.setitem(globals(), "SCALE", -2.0)  # which declares the same
    assert torch.autograd.grad(y, x, retain_graph=True)[0].tolist() == [2] * 3
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    with pytest.raises(opkiln.Error, match="changed between its forward and backward"):
        y.backward()
    assert torch.autograd.grad(op(x).sum(), x)[0].tolist() == [3] * 3


def test_a_compiled_graph_follows_a_change(monkeypatch):
    compiled = torch.compile(lambda x: scaled(x).sum(), backend="aot_eager", fullgraph=True)
    x = torch.ones(3, requires_grad=True)
    for value in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", value)
        y = compiled(x)
        assert (y.item(), torch.autograd.grad(y, x)[0][0].item()) == (3 * value, value)
