"""Equal layers, which are traced, rewritten and planned once."""

import json

import numpy as np
import pytest
from tvm import te

import opkiln
from opkiln import ops
from opkiln.dsl.te.nodes import MAX_STAGES
from opkiln.dsl.te.tracing import templates
from opkiln.tools.bench.models.encoders import encoder
from opkiln.tools.models.onnx import request_of
from tests.tools.models.graphs import assert_same, expected, model_of, normal

_LAYERS = 9
# A mask and a mean that every layer reads, a cache that each writes, and an index to check.
_LAYER = """
    q# = MatMul(x#, wq#)  k# = MatMul(x#, wk#)  t# = Transpose(k#)  s# = MatMul(q#, t#)
    m# = Add(s#, mask)  p# = Softmax(m#)  a# = MatMul(p#, k#)  o# = MatMul(a#, wo#)
    g# = Gather(e#, ids)  h# = Mul(g#, mean)  u# = Add(o#, h#)  x@ = Add(x#, u#)"""


def decoder():
    layers = "".join(_LAYER.replace("#", str(i)).replace("@", str(i + 1)) for i in range(_LAYERS))
    caches = ", ".join(f"float[n, 16] k{i}" for i in range(_LAYERS))
    text = f"""g (float[n, 16] x0, int64[n] ids) => (float[n, 16] x{_LAYERS}, {caches}) {{
        rows = Shape<end = 1>(x0)  both = Concat<axis = 0>(rows, rows)
        low = ConstantOfShape<value = float[1] {{-inf}}>(both)  mask = Trilu(low, one)
        sums = CumSum(x0, one)  mean = ReduceMean(sums) {layers} }}"""
    names = [f"{kind}{i}" for kind in ("wq", "wk", "wo", "e") for i in range(_LAYERS)]
    return model_of(text, one=1, **{name: normal(16, 16) / 8 for name in names})


def graph_of(model):
    return request_of(model, None, "llvm", None).graph


def test_sections_share_side_inputs_and_keep_their_own_names():
    kernel = opkiln.from_onnx(model := decoder())
    assert "sections" in kernel.config.to_json()
    x, ids = normal(37, 16), np.arange(37) % 16
    assert_same(kernel(x, ids), expected(model, x, ids), 1e-4)
    groups = kernel.profile(x, ids).groups
    assert sum(group.rule == "chain" for group in groups) == _LAYERS
    for i in range(_LAYERS):
        assert sum(f"MatMul:o{i}" in group.label for group in groups) == 1
    with pytest.raises(opkiln.Error, match="16"):
        kernel(x, ids + 1)


def test_a_config_with_no_word_of_sections_is_for_the_whole_graph():
    request = request_of(encoder(6, 32, 2, 8), None, "llvm", None)
    config = json.loads(request.schedule(None).config)
    assert config["choices"].pop("0.sections.0")
    whole = request.schedule(json.dumps(config), strict=False)
    assert '"apart": true' in whole.config  # a tuner's partial config does not turn them off
    config["choices"] = {k: v for k, v in config["choices"].items() if not k.startswith("0.")}
    assert '"apart": false' in request.schedule(json.dumps(config)).config


def test_a_layer_may_feed_a_state_that_only_its_scan_reads():
    def smoothed(x, w):
        u = ops.matmul(x, w)
        a, b = (te.placeholder(u.shape) for _ in range(2))
        starts = [te.compute((1, 16), lambda t, i: 0.0) for _ in range(2)]
        steps = te.compute(u.shape, lambda t, i: (a[t - 1, i] + u[t, i], b[t - 1, i] + a[t - 1, i]))
        return te.scan(starts, list(steps), [a, b])[1]

    ones = np.ones((16, 16), "float32")
    kernel = opkiln.build(smoothed, [ones.shape] * 2, constants={1: ones})
    assert kernel(ones)[:5, 0].tolist() == [0, 0, 16, 48, 96]


def test_copied_nodes_give_the_graph_that_tracing_each_gives(monkeypatch):
    def unkeyed(*args):
        raise templates._Unkeyed

    def contents(graph):
        return graph.fingerprint(), [(stage.label, stage.notes) for stage in graph.stages]

    # The pairs differ only in what a key could overlook.
    near = model_of(
        """g (float[4, 4] x, float[4, 4] y, float16[4, 4] h) => (float[4, 4] z) {
        a = Sub(x, x)  b = Sub(x, y)  c = Div(a, zero)  d = Div(b, minus_zero)
        i = ArgMax(c)  j = ArgMax(d)  k = Add(i, j)  e = Cast<to = 1>(k)
        f = Exp(h)  g = Exp(f)  w = Cast<to = 1>(g)  z = Add(e, w) }""",
        zero=np.float32(0),
        minus_zero=np.float32(-0.0),
    )
    models = near, decoder()
    copied = [contents(graph_of(model)) for model in models]
    monkeypatch.setattr(templates, "_key", unkeyed)
    assert copied == [contents(graph_of(model)) for model in models]


def test_a_model_keeps_the_fingerprint_of_its_released_tuning_records():
    assert graph_of(encoder(2, 32, 2, 8)).fingerprint() == "b028cff800b90073f5ff207dc8f3a342"


def test_a_model_may_have_more_stages_than_a_declaration():
    count = MAX_STAGES // 8
    nodes = " ".join(f"x{i + 1} = LayerNormalization(x{i}, w)" for i in range(count))
    model = model_of(f"g (float[2, 4] x0) => (float[2, 4] x{count}) {{ {nodes} }}", w=normal(4))
    assert len(graph_of(model).stages) > MAX_STAGES
