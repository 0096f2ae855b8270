"""Describe a CPU: this one, or the one that a TVM target dict names."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm.target import codegen

from opkiln.dsl.errors import ArgumentError, UnsupportedError
from opkiln.schedules.interface import instructions
from opkiln.schedules.interface.machine import Machine
from opkiln.targets.cpu.cores import MAX_THREADS, thread_count
from opkiln.targets.cpu.extensions import EXTENSIONS, arm_extensions_here, is_amx_granted

# L1 and L2 of one core, by the width of its vectors, for a CPU that cannot be asked.
_TYPICAL_CACHES = {16: (32 << 10, 512 << 10), 32: (32 << 10, 512 << 10), 64: (32 << 10, 1 << 20)}
_ZEN_L3_BYTES, _ZEN_CORES = 32 << 20, 8  # a cache, and the cores that share it
_X86_TUNING = (
    "+fast-variable-crosslane-shuffle",
    "+fast-variable-perlane-shuffle",
    # Else LLVM turns scalar loops into these, which are slower than the loops on most cores.
    "+prefer-no-gather",
    "+prefer-no-scatter",
)
_ARM_BASELINE = ("+fp-armv8", "+neon")
_STAND_INS = "OPKILN_STAND_INS"
_OPTIONS = ("kind", "mtriple", "mcpu", "mattr", "num-cores", "keys", "tag")


@dataclass(frozen=True)
class Processor:
    """A CPU as LLVM and as the rules see it."""

    triple: str
    model: str
    attributes: tuple[str, ...]  # such as "+avx2", on top of what the model implies
    extensions: frozenset[str]
    machine: Machine

    def needed_for(self, *assemblies: str) -> "Processor":
        """Return this CPU without AMX, which a system may withhold, unless the code uses that."""
        if any("%tmm" in assembly for assembly in assemblies):
            return self
        kept = frozenset(name for name in self.extensions if not name.startswith("amx"))
        return replace(self, extensions=kept)

    def tvm_target(self) -> tvm.target.Target:
        """Return a target that has no extension beyond `extensions`, which are checked for."""
        model, features = self.model, [f"+{name}" for name in sorted(self.extensions)]
        if self.machine.architecture == "x86_64":
            # Tuned for a named model, LLVM unrolls loops again that the rules have already sized,
            # which spills accumulators and doubles the time to compile.
            model, features = "x86-64", [*features, *_X86_TUNING]
        else:  # the model stays for its latencies
            implied = sorted(_features(self.triple, model, ()))
            features = [*(f"-{name}" for name in implied), *_ARM_BASELINE, *features]
        options = {"mtriple": self.triple, "mcpu": model, "mattr": features}
        return tvm.target.Target({"kind": "llvm", "opt-level": 2, **options})


def this_processor() -> Processor:
    """Return the CPU that this process runs on, with the threads that it may use now."""
    return _with_stand_ins(_this_processor(thread_count()))


def named_processor(options: Mapping[str, Any]) -> Processor:
    """Return the CPU of a TVM target dict; this one if the dict names none."""
    if unknown := [key for key in options if key not in _OPTIONS]:
        raise ArgumentError(
            f"target has the options {unknown}; an llvm target takes {', '.join(_OPTIONS[:5])}"
        )
    threads = options.get("num-cores", thread_count())
    if not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
        raise ArgumentError(f"target's num-cores is {threads!r}; allowed are 1 to {MAX_THREADS}")
    if not options.keys() & {"mtriple", "mcpu", "mattr"}:
        return _with_stand_ins(_this_processor(threads))
    triple = str(options.get("mtriple", codegen.llvm_get_system_triple()))
    model = str(options.get("mcpu", "generic"))
    attributes = options.get("mattr", ())
    is_list = isinstance(attributes, Sequence) and not isinstance(attributes, str)
    if not is_list or not all(str(a).startswith(("+", "-")) for a in attributes):
        raise ArgumentError(f"target's mattr is {attributes!r}; it must be a list like ['+avx2']")
    return _named_processor(triple, model, tuple(attributes), threads)


def lacking_here(architecture: str, extensions: frozenset[str]) -> list[str]:
    """Return the extensions, or the instruction set, that this CPU lacks to run such code."""
    here = _this_processor(1)
    if architecture != here.machine.architecture:
        return [f"the {architecture} instruction set"]
    return sorted(extensions - here.extensions)


def _with_stand_ins(processor: Processor) -> Processor:
    """Give `processor` stand-ins in place of its matrix instructions, if the environment asks."""
    if not (text := os.environ.get(_STAND_INS)):
        return processor
    names, known = {name.strip() for name in text.split(",")}, [r.name for r in instructions.CPU]
    if not names <= set(known):
        allowed = ", ".join(dict.fromkeys(known))
        raise ArgumentError(f"{_STAND_INS} is {text!r}; it must list some of {allowed}")
    rows = instructions.stand_ins(names, processor.machine.lanes(4))
    return replace(
        processor,
        attributes=(*processor.attributes, *(f"+stand-in-{row.name}" for row in rows)),
        machine=replace(processor.machine, instructions=rows),
    )


@functools.cache
def _this_processor(threads: int) -> Processor:
    triple = str(codegen.llvm_get_system_triple())
    # A virtual machine may hide extensions that its CPU's model implies.
    present = tvm_ffi.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    if present.get("amx-tile") and not is_amx_granted():
        present = {name: on and not name.startswith("amx") for name, on in present.items()}
    attributes = tuple(sorted(f"{'+' if on else '-'}{name}" for name, on in present.items()))
    if _architecture(triple) == "aarch64":
        present = {**present, **arm_extensions_here()}
    features = {str(name) for name, on in present.items() if on}
    model = str(codegen.llvm_get_system_cpu())
    return _describe(triple, model, attributes, features, _caches_here(), threads)


@functools.lru_cache(maxsize=64)
def _named_processor(
    triple: str, model: str, attributes: tuple[str, ...], threads: int
) -> Processor:
    _architecture(triple)
    if not codegen.llvm_is_valid_cpu(model, triple):
        known = codegen.llvm_get_cpu_archlist(
            tvm.target.Target({"kind": "llvm", "mtriple": triple})
        )
        raise ArgumentError(
            f"target's mcpu is {model!r}; for {triple} LLVM knows {', '.join(sorted(known))}"
        )
    return _describe(triple, model, attributes, _features(triple, model, attributes), {}, threads)


def _features(triple: str, model: str, attributes: tuple[str, ...]) -> set[str]:
    options = {"kind": "llvm", "mtriple": triple, "mcpu": model, "mattr": list(attributes)}
    return set(map(str, codegen.llvm_get_cpu_features(tvm.target.Target(options))))


def _describe(
    triple: str,
    model: str,
    attributes: tuple[str, ...],
    features: set[str],
    caches: Mapping[int, int],
    threads: int,
) -> Processor:
    architecture = _architecture(triple)
    vector_bytes = 64 if "avx512f" in features else 32 if "avx" in features else 16
    registers = 32 if architecture == "aarch64" or "avx512f" in features else 16
    l1_bytes, l2_bytes = _TYPICAL_CACHES[vector_bytes]
    machine = Machine(
        architecture=architecture,
        vector_bytes=vector_bytes,
        vector_registers=registers,
        l1_bytes=caches.get(1, l1_bytes),
        l2_bytes=caches.get(2, l2_bytes),
        threads=threads,
        instructions=instructions.available(features, vector_bytes // 4),
        has_avx512="avx512bw" in features,
        nontemporal_megabytes=_nontemporal_megabytes(model, caches, threads),
    )
    return Processor(triple, model, attributes, EXTENSIONS[architecture] & features, machine)


def _nontemporal_megabytes(model: str, caches: Mapping[int, int], threads: int) -> int:
    """Return a little more than the threads' L3 on a Zen. One core of a Xeon may be slowed."""
    if not model.startswith("znver"):
        return 0
    return caches.get(3, _ZEN_L3_BYTES) * math.ceil(threads / _ZEN_CORES) * 5 // 4 >> 20


def _architecture(triple: str) -> str:
    architecture, _, system = triple.partition("-")
    if architecture not in EXTENSIONS or "linux" not in system:
        raise UnsupportedError(
            f"the target triple is {triple!r}; opkiln builds for x86_64-linux-gnu "
            "and aarch64-linux-gnu"
        )
    return architecture


def _caches_here() -> dict[int, int]:
    """Return the size in bytes of each level of data cache that Linux reports."""
    return {
        int((cache / "level").read_text()): int(size.read_text().strip().removesuffix("K")) << 10
        for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        if ((cache := size.parent) / "type").read_text().strip() != "Instruction"
    }
