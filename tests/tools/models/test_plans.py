"""The plans that models get. Nothing here is compiled."""

import json

from opkiln.dsl.process import environment
from opkiln.schedules.interface.formula import evaluate
from opkiln.tools.bench.models.encoders import encoder
from opkiln.tools.models.onnx import request_of
from tests.tools.models.graphs import model_of, normal


def plan_of(model, config=None):
    return request_of(model, None, "llvm", None).schedule(config)


def test_a_product_under_a_sliding_window_begins_no_chain():
    text = """g (float[8, 16, 56, 56] x, float[96, 16, 1, 1] w) => (float[8, 96, 56, 56] y) {
        wide = Conv(x, w)  y = Conv<group = 96, pads = [1, 1, 1, 1]>(wide, d) }"""
    assert "chain" not in plan_of(model_of(text, d=normal(96, 1, 3, 3))).rules


def test_layers_with_a_run_time_batch_and_length_are_stored():
    text = """g (float[b, n, 32] x) => (float[b, n, 32] y) {
        h = MatMul(x, up)  a = Relu(h)  y = MatMul(a, down) }"""
    assert plan_of(model_of(text, up=normal(32, 256), down=normal(256, 32))).rules == {
        "contraction"
    }


def test_a_vector_reads_a_constant_matrix_along_its_sums():
    text = "g (float[1, 256] x) => (float[1, 512] y) { y = MatMul(x, w) }"
    interface = plan_of(model_of(text, w=normal(256, 512))).interface
    assert [b.shape for b in interface.buffers if b.role == "packed"] == [(512, 256)]
    assert len(interface.steps) == 1


def test_a_config_may_set_one_of_equal_groups_apart():
    usual = plan_of(model := encoder(3, 32, 2, 8))
    config = json.loads(usual.config)
    last = max((key for key in usual.space if ".contraction." in key), key=lambda k: int(k[:-14]))
    own = config["choices"][last]
    own["tile_rows"] = next(n for n in usual.space[last]["tile_rows"] if n != own["tile_rows"])
    changed = plan_of(model, json.dumps(config))
    assert json.loads(changed.config) == config
    functions = [{step.function for step in plan.interface.steps} for plan in (usual, changed)]
    assert len(functions[1]) > len(functions[0])


def test_a_run_time_batch_of_one_has_tasks_for_two_threads():
    text = "g (float[b, 197, 768] x) => (float[b, 197, 768] y) { y = MatMul(x, w) }"
    with environment({"OPKILN_NUM_THREADS": "2"}):
        (step,) = plan_of(model_of(text, w=normal(768, 768))).interface.steps
    assert evaluate(step.tasks, {"b": 1}) >= 2
