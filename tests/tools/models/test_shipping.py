"""A model as a C library."""

import ctypes
import gc
import re
import runpy
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import tokenizers
from typer.testing import CliRunner

import opkiln
from opkiln.tools.cli import app
from tests.tools.models.graphs import assert_same, model_of, normal

DENSE = "g (float[n, 512] x) => (float[n, 512] y) { y = MatMul(x, w) }"


def test_the_command_exports_a_model_whatever_its_names(tmp_path):
    model, name = model_of(DENSE, w=(w := normal(512, 512))), '0 */ "\n.byte 1\\'
    (node,), (given,) = model.graph.node, model.graph.input
    node.name = node.input[0] = given.name = given.type.tensor_type.shape.dim[0].dim_param = name
    onnx.save(model, path := tmp_path / "m.onnx")
    result = CliRunner().invoke(app, ["export", str(path), "-o", str(tmp_path / "libm1.so")])
    assert result.exit_code == 0
    x = normal(3, 512)
    assert_same(opkiln.load(tmp_path / "libm1.so")(x), [x @ w], 1e-4)
    assert (tmp_path / "libm1.so").stat().st_size < 1.15 * w.nbytes
    subprocess.run(["cc", "-fsyntax-only", "-Werror", tmp_path / "libm1.h"], check=True)
    setter = ctypes.CDLL(tmp_path / "libm1.so").m1_set_threads
    usual = setter(0)
    assert [setter(3), setter(10**6), setter(-1)] == [3, 1024, usual]


def test_weights_are_kept_once_in_memory_and_in_a_library(tmp_path):
    model = model_of(DENSE, w=(w := normal(512, 512)))
    first = opkiln.from_onnx(model)
    tracemalloc.start()
    second = opkiln.from_onnx(model)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()  # packed weights lie in mappings, which it misses
    tracemalloc.stop()
    assert held < w.nbytes / 2
    first.export(tmp_path / "libboth.so", also={"other": second})
    assert (tmp_path / "libboth.so").stat().st_size < 1.15 * w.nbytes
    x = normal(2, 512)
    assert_same(opkiln.load(tmp_path / "libboth.so", "other")(x), [x @ w], 1e-4)


def test_a_program_links_a_static_library_beside_an_object_and_sets_the_threads(tmp_path):
    kernel = opkiln.from_onnx(model_of(DENSE, w=np.full((512, 512), 2, "float32")))
    kernel.export(tmp_path / "libfirst.a")
    kernel.export(tmp_path / "libsecond.o")
    (tmp_path / "main.c").write_text(
        """#include <dirent.h>
        #include <stdio.h>
        #include "libfirst.h"
        #include "libsecond.h"
        static float x[512][512] = {{3}}, y[512][512], z[512][512];
        static int threads(void) {
          int count = -2;
          for (DIR *tasks = opendir("/proc/self/task"); readdir(tasks);) count++;
          return count;
        }
        int main(void) {
          first_set_threads(1), second_set_threads(3);
          if (first(*x, *y, 512)) return 1;
          printf("%g %d ", y[0][5], threads());
          if (second(*y, *z, 512)) return 1;
          printf("%g %d", z[0][5], threads());
        }"""
    )
    command = ["cc", "main.c", "libfirst.a", "libsecond.o", "-lm", "-pthread"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "a.out", text=True) == "6 1 6144 3"


def test_the_minilm_example_prints_the_embedding(tmp_path, monkeypatch, capsys):
    text = """g (int64[b, n] input_ids, int64[b, n] attention_mask, int64[b, n] token_type_ids)
        => (float[b, n, 8] y) { e = Gather(words, input_ids)  y = MatMul(e, w) }"""
    (tmp_path / "onnx").mkdir()
    onnx.save(model_of(text, words=normal(3, 8), w=normal(8, 8)), tmp_path / "onnx" / "model.onnx")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "kiln": 1, "hot": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(tmp_path / "tokenizer.json"))
    example = Path(__file__).parents[3] / "examples" / "minilm.py"
    monkeypatch.setattr(sys, "argv", ["minilm.py", "--folder", str(tmp_path)])
    runpy.run_path(str(example))
    output = capsys.readouterr().out
    assert float(re.search(r"by at most (\S+)", output)[1]) < 1e-6


def test_a_tied_embedding_is_stored_once(tmp_path):
    text = """g (int64[40] ids) => (float[40, 4000] y) {
        e = Gather(words, ids)  t = Transpose(words)  y = MatMul(e, t) }"""
    words, ids = normal(4000, 256), np.arange(40) * 97
    opkiln.from_onnx(model_of(text, words=words)).export(path := tmp_path / "libtied.so")
    assert path.stat().st_size < 1.15 * words.nbytes
    np.testing.assert_allclose(opkiln.load(path)(ids), words[ids] @ words.T, atol=1e-3)
