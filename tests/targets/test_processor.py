import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm.target.codegen import llvm_get_cpu_features

import opkiln
from opkiln.targets.cpu import cores
from opkiln.targets.cpu.export import source
from opkiln.targets.cpu.extensions import EXTENSIONS, c_test
from opkiln.targets.cpu.processor import this_processor
from opkiln.targets.interface.image import Image
from opkiln.targets.interface.target import Compiled
from opkiln.targets.registry import resolve
from opkiln.tools.runtime.kernel import kernel_of
from tests.targets import programs

X86, ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"


@pytest.mark.parametrize(
    ("triple", "model", "vector_bytes", "registers", "evidence"),
    [
        (X86, "x86-64", 16, 16, "%xmm"),
        (X86, "haswell", 32, 16, "%ymm"),
        (X86, "skylake-avx512", 64, 32, "%zmm"),
        (X86, "znver5", 64, 32, "%zmm"),
        (ARM, "neoverse-n1", 16, 32, ".4s"),
    ],
)
def test_vectors_have_the_full_width(triple, model, vector_bytes, registers, evidence):
    machine = resolve({"kind": "llvm", "mtriple": triple, "mcpu": model}).processor.machine
    assert (machine.vector_bytes, machine.vector_registers) == (vector_bytes, registers)
    kernel = programs.kernel(programs.double_program(), mtriple=triple, mcpu=model)
    assert evidence in kernel.source("asm")


def test_a_kernel_for_another_cpu_says_why_it_cannot_run():
    # No CPU has both AMD's old XOP and AVX-512.
    kernel = programs.kernel(programs.double_program(), mtriple=X86, mattr=["+xop", "+avx512f"])
    with pytest.raises(RuntimeError, match="this CPU lacks"):
        kernel(np.ones((1, 16), np.float32))


@pytest.mark.parametrize(
    ("triple", "model"),
    [(X86, "sapphirerapids"), (X86, "diamondrapids"), (ARM, "neoverse-v2"), (ARM, "apple-m4")],
)
def test_llvm_may_use_only_the_extensions_that_are_checked(triple, model):
    def features(target):
        return set(map(str, llvm_get_cpu_features(target)))

    processor = resolve({"kind": "llvm", "mtriple": triple, "mcpu": model}).processor
    baseline = tvm.target.Target({"kind": "llvm", "mtriple": triple, "mcpu": "generic"})
    used = features(processor.tvm_target()) - features(baseline)
    tuning = {name for name in used if name.startswith(("fast-", "slow-", "prefer-", "idivq"))}
    # SSE4.2 brings crc32, and the rest are in every x86-64 CPU.
    assert used - tuning - {"crc32", "cmov", "fxsr", "mmx", "nopl"} == processor.extensions


def test_graviton_3_does_not_pass_for_neoverse_v2():
    v1, v2 = (
        resolve({"kind": "llvm", "mtriple": ARM, "mcpu": model}).processor.extensions
        for model in ("neoverse-v1", "neoverse-v2")
    )
    assert v2 - v1 == {"sve2"}
    assert c_test({"sve2"}) == "1 && !(~getauxval(26) & 0x2)"  # AT_HWCAP2 and HWCAP2_SVE2


def test_a_library_finds_the_extensions_that_llvm_finds(tmp_path):
    here = this_processor()
    lines = [source.base(here), "int main(void) {"]
    lines += [f'if ({c_test({e})}) puts("{e}");' for e in EXTENSIONS[here.machine.architecture]]
    lines += [
        "}",
        "void opkiln_pool_reset(void (*f)(pthread_t)) {} void opkiln_pool_close(void) {}",
    ]
    folder = Path(source.__file__).parent
    shared = folder.parents[1] / "export"
    command = ["cc", "-O1", "-x", "c", "-", f"-I{folder}", f"-I{shared}", "-pthread"]
    subprocess.run([*command, "-o", tmp_path / "a"], input="\n".join(lines), text=True, check=True)
    assert set(subprocess.check_output([tmp_path / "a"], text=True).split()) == here.extensions


def test_threads_follow_the_affinity_mask_and_the_environment(monkeypatch):
    monkeypatch.delenv("OPKILN_NUM_THREADS", raising=False)
    monkeypatch.setattr(cores, "quotas", lambda *_: [])
    allowed = os.sched_getaffinity(0)
    assert resolve("llvm").processor.machine.threads == len(allowed)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert resolve("llvm").processor.machine.threads == 1
    finally:
        os.sched_setaffinity(0, allowed)
    monkeypatch.setenv("OPKILN_NUM_THREADS", "5")
    assert resolve("llvm").processor.machine.threads == 5
    for text in ["0", "-1", "many", "5000"]:
        monkeypatch.setenv("OPKILN_NUM_THREADS", text)
        with pytest.raises(opkiln.Error, match=f"OPKILN_NUM_THREADS is '{text}'"):
            resolve("llvm")


def test_a_tvm_target_is_taken_as_its_dict():
    options = {"kind": "llvm", "mtriple": X86, "mcpu": "haswell", "mattr": ["-fma"], "num-cores": 3}
    assert resolve(tvm.target.Target(options)) == resolve(options)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("opencl", "allowed are 'llvm'"),
        (7, "target is 7"),
        ({"mcpu": "haswell"}, "allowed are 'llvm'"),
        ({"kind": "llvm", "mtriple": X86, "mcpu": "pentium9"}, "LLVM knows .*haswell"),
        ({"kind": "llvm", "mtriple": "riscv64-linux-gnu"}, "aarch64-linux-gnu"),
        ({"kind": "llvm", "fast-math": True}, "fast-math"),
        ({"kind": "llvm", "mattr": "+avx2"}, "must be a list"),
        ({"kind": "llvm", "mattr": 3}, "must be a list"),
        ({"kind": "llvm", "num-cores": 0}, "num-cores is 0"),
    ],
)
def test_bad_targets(target, message):
    with pytest.raises(opkiln.Error, match=message):
        resolve(target)


def test_a_stored_image_runs_without_its_program():
    target = resolve("llvm")
    image = target.compile(programs.lookup_program())
    stored = Image.from_json(image.to_json())
    assert stored == image
    kernel = kernel_of(target, Compiled(stored, {1: np.arange(16, dtype=np.float32)}, True, None))
    assert np.array_equal(kernel(np.array([3, 5])), [10, 6])
    with pytest.raises(opkiln.Error, match="damaged"):
        Image.from_json(image.to_json()[:100])
    with pytest.raises(opkiln.Error, match="format 3"):
        Image.from_json(image.to_json().replace('"format": 2', '"format": 3'))
