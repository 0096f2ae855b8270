"""The targets "cuda" and "cuda-emu"."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import tvm

from opkiln.dsl.errors import ArgumentError, UnsupportedError
from opkiln.dsl.ir.graph import Graph
from opkiln.schedules.interface.gpu import Gpu
from opkiln.schedules.interface.limits import Limits
from opkiln.schedules.interface.program import Program
from opkiln.targets.cuda import bindings, codegen, compilers, driver
from opkiln.targets.cuda.code import Code
from opkiln.targets.cuda.emulator.device import EMULATOR
from opkiln.targets.cuda.executable import Executable
from opkiln.targets.cuda.occupancy import describe
from opkiln.targets.interface.image import Image
from opkiln.targets.interface.target import Compiled

# An A100, where there is no GPU to ask.
_USUAL_ARCHITECTURE, _USUAL_MULTIPROCESSORS = "sm_80", 108
_OLDEST = 70


@dataclass(frozen=True)
class CudaTarget:
    device: ClassVar[str] = "cuda"
    gpu: Gpu
    architectures: tuple[str, ...]  # the oldest first
    is_emulated: bool
    compiler: str | None  # with none, building stops at the text

    def schedule(
        self, graph: Graph, fixed: frozenset[int], limits: Limits, config: str | None, strict: bool
    ) -> Program:
        from opkiln.schedules.cuda.plan import schedule  # a stored kernel needs no rules

        return schedule(graph, self.gpu, limits, config, strict)

    def compile(self, program: Program) -> Image:
        code = codegen.generate(tvm.IRModule(program.functions))
        lines = [f"CUDA, {self.gpu.multiprocessors} multiprocessors", program.explanation]
        for architecture in self.architectures if self.compiler else ():
            binary = compilers.compile_for(code.source, architecture)
            code.binaries[architecture] = binary.data
            lines += [
                f"{name} on {architecture}: {describe(binary.usage[name], launch, architecture)}"
                if name in binary.usage
                else f"{name} on {architecture}: {self.compiler} did not report its registers"
                for name, launch in code.launches.items()
            ]
        if not self.compiler:
            reason = "the emulator has none" if self.is_emulated else compilers.MISSING
            lines.append(f"registers are not counted: {reason}")
        return dataclasses.replace(Image.of(program, code.to_json()), explanation="\n".join(lines))

    def load(self, compiled: Compiled) -> Executable:
        if self.is_emulated:
            return Executable(compiled.image, compiled.constants, lambda _: EMULATOR, "cpu")
        return Executable(compiled.image, compiled.constants, driver.gpu, "cuda")

    def source(self, compiled: Compiled, kind: str | None) -> str:
        text = Code.from_json(compiled.image.code).source
        if kind in (None, "cu"):
            return text
        if kind == "ptx":
            return compilers.compile_for(
                text, compilers.virtual(self.architectures[0])
            ).data.decode()
        if kind == "tir":
            return tvm.IRModule(compiled.program().functions).script()
        raise ArgumentError(f"kind is {kind!r}; a CUDA kernel has 'cu' (the default), 'ptx', 'tir'")

    def export(self, path: Path, kernels: Sequence[tuple[str, Compiled]]) -> None:
        if self.is_emulated:
            raise UnsupportedError('the emulator is not exported; build for target="cuda"')
        from opkiln.targets.cuda.export.linker import export

        export(path, kernels, self.architectures)


def create(options: Mapping[str, Any]) -> CudaTarget:
    """Return the target. It reads "arch", which may be a list, and "multiprocessors"."""
    is_emulated, named = options["kind"] == "cuda-emu", options.get("arch")
    here = driver.gpu(0) if not is_emulated and bindings.is_present() else None
    if named is None:
        named = here.architecture if here else _USUAL_ARCHITECTURE
    names = list(named) if isinstance(named, list | tuple) else [named]
    found = [
        re.fullmatch(r"sm_(\d+)[af]?", name) if isinstance(name, str) else None for name in names
    ]
    levels = {match[0]: int(match[1]) for match in found if match}
    if not names or not all(found) or min(levels.values()) < _OLDEST:
        raise ArgumentError(
            f"arch is {named!r}; it must be one name from 'sm_{_OLDEST}' on, or a list of them"
        )
    known = [] if is_emulated else compilers.levels()
    if known and (unknown := [name for name, level in levels.items() if level not in known]):
        whose = "this GPU is" if options.get("arch") is None else "arch is"
        raise ArgumentError(
            f"{whose} {unknown[0]}; {compilers.version()} compiles for sm_{known[0]} at the least: "
            + ", ".join(f"sm_{level}" for level in known)
        )
    count = options.get("multiprocessors")
    if count is None:
        count = here.multiprocessors if here else _USUAL_MULTIPROCESSORS
    if type(count) is not int or count < 1:
        raise ArgumentError(f"multiprocessors is {count!r}; it must be a whole number from 1")
    return CudaTarget(
        Gpu(count, min(levels.values())),
        tuple(sorted(levels, key=levels.__getitem__)),
        is_emulated,
        None if is_emulated else compilers.version(),
    )
