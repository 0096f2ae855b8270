"""Run Arm's matrix instructions under QEMU: `python -m tests.targets.on_arm`.

It needs `qemu-aarch64` and `aarch64-linux-gnu-gcc`: Debian's qemu-user and gcc-aarch64-linux-gnu.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from opkiln.schedules.interface import instructions
from tests.schedules.test_instructions import (
    agree,
    built,
    convolution,
    convolved,
    exact,
    linear,
    values,
)

TARGET = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-v1"}
UNSUPPORTED_MACHINE = 4
CALLER = """
#include <stdio.h>
#include "libproduct.h"
static char x[1 << 22], y[1 << 22];
int main(void) {
  if (!fread(x, 1, sizeof x, stdin)) return 100;
  int code = product((void *)x, (void *)y);
  fwrite(y, 1, sizeof y, stdout);
  return code;
}
"""


def run(folder, kernel, x, cpu):
    kernel.export(folder / "libproduct.so")
    link = ["aarch64-linux-gnu-gcc", "-x", "c", "-", "-I.", "-L.", "-lproduct", "-Wl,-rpath,."]
    subprocess.run(link, input=CALLER, text=True, cwd=folder, check=True)
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu, "./a.out"]
    return subprocess.run(command, input=x.tobytes(), capture_output=True, cwd=folder)


def check(folder, row):
    cases = [
        (linear, lambda x, w: x @ w.T, (37, 2141), (53, 2141)),
        (convolution, convolved, (9, 11, 36), (20, 3, 3, 36)),
    ]
    for fn, reference, *shapes in cases:
        x, w = map(values, shapes, (row.left, row.right))
        kernel = built(row.name, fn, [x, w], constants={1: w}, target=TARGET)
        assert f"\t{row.name}\t" in kernel.source("asm")
        expected, done = reference(exact(x), exact(w)), run(folder, kernel, x, "max")
        assert done.returncode == 0, done.stderr
        agree(
            np.frombuffer(done.stdout, row.total, expected.size).reshape(expected.shape), expected
        )
    assert run(folder, kernel, x, "cortex-a53").returncode == UNSUPPORTED_MACHINE


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for row in instructions.CPU:
            if "aarch64" in row.intrinsic:
                check(Path(folder), row)
                print(f"{row.name}: right")
