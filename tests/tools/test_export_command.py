import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import opkiln
from opkiln.tools.cli.export import export


def run(*arguments):
    app = typer.Typer()
    app.command()(export)
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False)


def test_export_with_a_constant_and_a_run_time_dimension(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = np.arange(12, dtype=np.float32).reshape(3, 4)
    np.save("w.npy", weights)
    target = '{"kind": "llvm", "mcpu": "generic"}'
    result = run("matmul", "n,3", "3x4", "-c", "1=w.npy", "-o", "libdense.so", "--target", target)
    assert result.stdout == "wrote libdense.so and libdense.h\n"
    assert (
        "int dense(const float *a, float *out, int64_t n);" in (tmp_path / "libdense.h").read_text()
    )
    assert np.array_equal(opkiln.load("libdense.so")(weights.T), weights.T @ weights)


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("-c", "w.npy", "POSITION=FILE.npy"),
        ("-c", "1=missing.npy", "cannot read missing.npy"),
        ("-c", f"1={__file__}", "as a .npy file: the magic string"),
        ("--target", "{kind", "is not JSON"),
    ],
)
def test_bad_options(option, value, message, tmp_path):
    with pytest.raises(opkiln.Error, match=message):
        run("matmul", "2x3", "3x4", "-o", str(tmp_path / "libdense.so"), option, value)
