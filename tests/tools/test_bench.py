import json

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import opkiln
from opkiln.tools.bench import data, reference, report, rows, subject
from opkiln.tools.bench.peers import PEERS, Peer
from opkiln.tools.bench.results import Results, Roofline, RowResult, Side, summarize
from opkiln.tools.cli.bench import bench

ROWS = rows.select([], [], [])


def run(*arguments):
    app = typer.Typer()
    app.command()(bench)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def small(row):
    """The row with no extent over 12."""
    limit = 6 if row.op == "volume_conv" else 12
    shapes = [[min(extent, limit) for extent in shape] for shape in row.shapes]
    if len(shapes[0]) > 3:
        for position in row.batched:
            shapes[position][0] = 2
    attrs = row.attrs | ({"groups": 12} if "groups" in row.attrs else {})
    if row.name.startswith("conv_grouped"):
        attrs["groups"], shapes[1][1] = 4, 3
    if row.op == "group_norm":
        attrs["groups"] = 4
    ranges = {0: (0, 12)} if row.op == "embedding" else row.ranges
    if row.op == "linear_cross_entropy":
        ranges = ranges | {2: (0, 12)}
    if row.op in ("lstm", "gru"):
        for shape, whole in zip(shapes[1:], row.shapes[1:], strict=True):
            shape[0] = 12 * whole[0] // row.shapes[0][2]
    if row.op == "int4_linear":
        shapes[0][1], shapes[1][1], shapes[2][1] = 256, 128, 2
    if row.op == "attention" and shapes[0][1] % shapes[1][1]:
        shapes[1][1] = shapes[2][1] = 4
    update = {"shapes": list(map(tuple, shapes)), "attrs": attrs, "ranges": ranges}
    return row.model_copy(update=update)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_the_declaration_and_its_form_in_torch_agree(row, monkeypatch):
    row = small(row)
    arrays = reference.arrays_of(row)
    from_torch = reference.expected(row, arrays)
    monkeypatch.setitem(PEERS, "torch", Peer("PyTorch", ("not_installed",), None, None))
    data.check(row, reference.expected(row, arrays), from_torch)


def test_filters():
    assert len(rows.select(["main"], [], [])) == 26
    assert len({row.name for row in ROWS}) == len(ROWS)
    chosen = rows.select([], ["user"], ["conv_3*", "rms_norm"])
    assert [(row.name, row.is_training, row.constants) for row in chosen] == [
        ("conv_3d", False, [1]),
        ("conv_3d_train", True, []),
        ("rms_norm", False, []),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "no row matches 'nothing'; there are maxpool_nchw"),
        (["--group", "pools"], "allowed are pool, reduce"),
        (["--suite", "x"], "allowed are main"),
        (["--peers", "jax"], "allowed are torch"),
        (["--json", "/no/such/folder/a.json"], "no folder"),
        (["--chart", "a.txt"], "must end in"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(opkiln.Error, match=message):
        run(*arguments)


@pytest.mark.parametrize("fault", [np.nan, 1.01, 0.0])
def test_one_wrong_element_fails_the_check(fault):
    expected = np.ones((50, 50), np.float32)
    result = expected.copy()
    data.check(ROWS[0], [result], [expected])
    result[49, 49] = fault
    with pytest.raises(opkiln.Error, match="1 of 2500 elements"):
        data.check(ROWS[0], [result], [expected])


def test_the_work_of_a_row():
    (matmul,) = rows.select([], [], ["matmul"])
    assert subject.operations(matmul) == 2 * 512 * 768 * 3072
    assert subject.array_bytes(matmul) == 4 * (512 * 768 + 768 * 3072 + 512 * 3072)
    roofline = Roofline(peak_flops=100, bandwidths={10: 20, 1000: 10})
    assert [roofline.floor(2000, work) for work in (100, 10**5)] == [200, 1000]
    best = roofline.at_least(Roofline(peak_flops=200, bandwidths={10: 5, 1000: 15}))
    assert best == Roofline(peak_flops=200, bandwidths={10: 20, 1000: 15})


def test_a_speedup_is_over_the_fastest_peer_that_is_right():
    def row(**peers):
        sizes = {"array_bytes": 1, "operations": 1, "floor_seconds": 1}
        ours = {"fixed": Side(rounds=[1, 2, 9])}
        return RowResult(name="a", group="g", goal=None, opkiln=ours, peers=peers, **sizes)

    first = row(torch=Side(rounds=[20]), onnx=Side(rounds=[16]), numpy=Side(rounds=[1], error="!"))
    assert (first.fastest_peer, first.speedup) == ("onnx", 8)
    group = summarize([first, row(torch=Side(rounds=[1])), row()], {})["g"]
    assert (group.mean, group.worst, group.rows) == (pytest.approx(2), 0.5, 2)


def test_a_report_in_a_file_cuts_no_name_short(capsys):
    name, side = max((row.name for row in ROWS), key=len), Side(rounds=[0.00123])
    sizes = {"array_bytes": 1, "operations": 1, "floor_seconds": 1}
    sides = {"opkiln": {"fixed": side, "fused": side}, "peers": dict.fromkeys(PEERS, side)}
    row = RowResult(name=name, group="g", goal=1, **sides, **sizes)
    machine = {"machine": "m", "threads": 1, "versions": {}, "missing_peers": {}, "call_seconds": 1}
    roofline = Roofline(peak_flops=1, bandwidths={1: 1})
    report.print_results(Results(roofline=roofline, rows=[row], groups={}, **machine))
    printed = capsys.readouterr().out
    assert name in printed
    assert "…" not in printed


def test_a_whole_run(tmp_path, monkeypatch):
    tiny = [small(row) for row in rows.select([], [], ["matmul", "avgpool_train_nhwc"])]
    monkeypatch.setattr(rows, "select", lambda *filters: tiny)
    monkeypatch.setitem(PEERS, "onnx", Peer("ONNX Runtime", ("not_installed",), None, None))
    file, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    result = run("--peers", "numpy,onnx", "--rounds", 2, "--json", file, "--chart", chart)
    assert result.exit_code == 0, result.output
    assert "ONNX Runtime was left out; not installed: not_installed" in result.stdout
    results = json.loads(file.read_text())
    pool, matmul = results["rows"]
    assert list(pool["opkiln"]) == ["fixed", "fused", "batch", "image", "larger"]
    assert (pool["peers"], matmul["fastest_peer"]) == ({}, "numpy")
    assert len(matmul["peers"]["numpy"]["rounds"]) == 2
    assert "<svg" in chart.read_text()
