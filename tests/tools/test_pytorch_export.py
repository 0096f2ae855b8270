"""Graphs that `torch.export` saves, and the stored declarations in them."""

import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from tvm import te, topi

import opkiln
from opkiln import ops
from opkiln.dsl import serialization
from opkiln.dsl.te.trace import trace

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


SCALES = torch.linspace(0.5, 1, 5)


@opkiln.op
def snap(x):
    return te.compute(x.shape, lambda *i: te.round(x(*i)))


snap.defvjp(lambda inputs, output, head: head * 3)


@opkiln.op
def pick(x, at):
    scores = ops.softmax(snap(x) * SCALES)
    return te.compute(at.shape, lambda i: scores[i, at[i]])


def pick_in_torch(x, at):
    return (
        ((3 * x + (x.round() - 3 * x).detach()) * SCALES).softmax(-1).gather(1, at[:, None])[:, 0]
    )


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs) + 1


def inputs(rows):
    generator = torch.Generator().manual_seed(rows)
    return 3 * torch.randn(rows, 5, generator=generator), torch.arange(rows) % 5


def key_in(program):
    (key,) = [n.args[1] for n in program.graph.nodes if n.target == torch.ops.opkiln.call.default]
    return key


LOADER = """
import sys, torch, opkiln.pytorch
x, at = torch.load("inputs.pt")
y = torch.export.load("model.pt2").module()(x.requires_grad_(), at)
torch.save((y, *torch.autograd.grad(y.sum(), x)), "results.pt")
"""


def test_a_saved_graph_runs_in_a_fresh_process(tmp_path):
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(Calling(pick), inputs(3), dynamic_shapes=((rows, rows),))
    torch.export.save(program, tmp_path / "model.pt2")
    x, at = inputs(7)
    torch.save((x, at), tmp_path / "inputs.pt")
    environment = {**os.environ, "OPKILN_CACHE_DIR": str(tmp_path / "empty")}
    subprocess.run([sys.executable, "-c", LOADER], cwd=tmp_path, env=environment, check=True)
    y = pick_in_torch(x.requires_grad_(), at) + 1
    assert_close(torch.load(tmp_path / "results.pt"), (y, *torch.autograd.grad(y.sum(), x)))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_holds_the_declaration_and_checks_indices(strict):
    torch.export.save(
        torch.export.export(Calling(pick), inputs(3), strict=strict), f := io.BytesIO()
    )
    program = torch.export.load(f)
    assert key_in(program).startswith("pick##")
    x, at = inputs(3)
    assert_close(program.run_decompositions().module()(x, at), pick_in_torch(x, at) + 1)
    with pytest.raises(IndexError, match="index 5 is out of range"):
        program.module()(x, at + 3)
    with pytest.raises(opkiln.Error, match=r"saved for the inputs float32\(3, 5\), int64\(3,\)"):
        torch.ops.opkiln.call(inputs(4), key_in(program))
    with pytest.raises(opkiln.Error, match="damaged: its digest fails"):
        torch.ops.opkiln.call(inputs(3), key_in(program).replace("exp", "sin"))


def test_an_extern_runs_only_where_it_was_exported():
    program = torch.export.export(Calling(opkiln.op(lambda x: topi.cumsum(x, 0))), (torch.ones(3),))
    assert program.module()(torch.ones(3)).tolist() == [2, 3, 4]
    with pytest.raises(opkiln.Error, match=r"not known to this process.*te\.extern"):
        torch.ops.opkiln.call([torch.ones(3)], key_in(program) + "0")


def stored(fn, shapes, dtypes="float32"):
    return serialization.dumps(trace(fn, shapes, dtypes))


def test_a_defvjp_that_cannot_be_stored_refuses_its_gradient():
    double = opkiln.op(lambda x: x * 2)
    double.defvjp(lambda inputs, output, head: topi.cumsum(head, 0))
    text, is_whole = stored(double, [(3,)])
    loaded, x = opkiln.op(serialization.loads(text, "double")), np.ones(3, "float32")
    assert not is_whole
    assert loaded(x).tolist() == [2, 2, 2]
    with pytest.raises(opkiln.Error, match="defvjp that could not be saved"):
        opkiln.grad(loaded)(x, x)


def test_a_stored_read_is_checked_again():
    data = json.loads(stored(lambda x: te.compute((3,), lambda i: x[i + 1]), [(4,)])[0])
    next(entry for entry in data["entries"] if entry[0] == "sum")[3][1] = 2
    with pytest.raises(IndexError, match="reads outside"):
        opkiln.build(serialization.loads(json.dumps(data), "shift"), [(4,)])


def test_bad_texts_are_refused():
    text = stored(ops.softmax, [(3,)])[0]
    for bad, message in [
        (text.replace('"format":1', '"format":9'), "has format 9.*upgrade"),
        (text[:-9], "damaged"),
        ("[" * 100_000, "damaged"),
        (text.replace('"exp"', '"call"'), "kind 'call' is not known"),
        (text.replace('"x"', r'"x\n"'), "no plain text"),
        (" " * serialization.MAX_BYTES + text, "at most"),
    ]:
        with pytest.raises(opkiln.Error, match=message):
            serialization.loads(bad, "softmax")


def test_any_change_to_a_text_declares_something_or_is_refused():
    shapes, dtypes = [("n", 5), ("n",)], ["float32", "int64"]
    text, random, refused = stored(pick, shapes, dtypes)[0], np.random.default_rng(0), 0
    for _ in range(300):
        part = data = json.loads(text)
        while isinstance(part, list | dict) and part:
            holder = part
            place = list(part if isinstance(part, dict) else range(len(part)))
            part = holder[place := place[random.integers(len(place))]]
        holder[place] = [None, -1, 7, 2**70, "bool", [], 0.5][random.integers(7)]
        try:
            trace(serialization.loads(json.dumps(data), "pick"), shapes, dtypes)
        except opkiln.Error:
            refused += 1
    assert refused > 200
