"""The "llvm" target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import tvm

from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.ir.graph import Graph
from opkiln.schedules.interface.limits import Limits
from opkiln.schedules.interface.program import Program
from opkiln.targets.cpu import codegen
from opkiln.targets.cpu.executable import Executable
from opkiln.targets.cpu.processor import Processor, named_processor
from opkiln.targets.interface.image import Image
from opkiln.targets.interface.target import Compiled


@dataclass(frozen=True)
class CpuTarget:
    device: ClassVar[str] = "cpu"
    processor: Processor

    def schedule(
        self, graph: Graph, fixed: frozenset[int], limits: Limits, config: str | None, strict: bool
    ) -> Program:
        from opkiln.schedules.cpu.plan import schedule  # a stored kernel needs no rules

        machine = self.processor.machine
        return schedule(
            graph, machine, constants=fixed, limits=limits, config=config, strict=strict
        )

    def compile(self, program: Program) -> Image:
        return Image.of(program, codegen.assemble(program.emit, self.processor))

    def load(self, compiled: Compiled) -> Executable:
        return Executable(
            compiled.image, compiled.constants, self.processor.needed_for(compiled.image.code)
        )

    def source(self, compiled: Compiled, kind: str | None) -> str:
        if kind in (None, "ll"):
            return codegen.generate(compiled.program().functions, self.processor).inspect_source(
                "ll"
            )
        if kind == "asm":
            return compiled.image.code
        if kind == "tir":
            return tvm.IRModule(compiled.program().functions).script()
        raise ArgumentError(f"kind is {kind!r}; a CPU kernel has 'll' (the default), 'asm', 'tir'")

    def export(self, path: Path, kernels: Sequence[tuple[str, Compiled]]) -> None:
        from opkiln.targets.cpu.export.linker import export

        codes = (compiled.image.code for _, compiled in kernels)
        export(path, kernels, self.processor.needed_for(*codes))


def create(options: Mapping[str, Any]) -> CpuTarget:
    return CpuTarget(named_processor(options))
