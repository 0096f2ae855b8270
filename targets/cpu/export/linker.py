"""Gather the parts of a library and link them with the system's C compiler."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from opkiln.schedules.interface.program import emitting
from opkiln.targets.cpu import codegen, executable
from opkiln.targets.cpu.export import source
from opkiln.targets.cpu.pool import native
from opkiln.targets.cpu.pool.translator import translate
from opkiln.targets.cpu.processor import Processor, lacking_here, this_processor
from opkiln.targets.export import c_source, codes
from opkiln.targets.export.linking import Sources, write_library
from opkiln.targets.interface.target import Compiled


def export(path: Path, kernels: Sequence[tuple[str, Compiled]], processor: Processor) -> None:
    write = functools.partial(_write_kernels, kernels, processor)
    architecture = processor.machine.architecture
    write_library(path, kernels, "llvm", architecture, source.base(processor), write)


def _write_kernels(
    kernels: Sequence[tuple[str, Compiled]], processor: Processor, sources: Sources
) -> None:
    def add_object(name: str, ir: str, cpu: Processor) -> None:
        codegen.parse(ir, cpu).write_to_file(str(sources.folder / name), "o")
        sources.arguments.append(name)

    sources.copy_headers(__file__)
    # The pool's code also runs on a CPU that cannot run the kernels.
    baseline = replace(processor, model="generic", attributes=(), extensions=frozenset())
    entries = ("pool_run", "pool_reset", "pool_close")
    add_object("pool.o", translate(native, entries, processor.machine.architecture), baseline)
    sources.lines += source.thread_setter(kernels[0][0])
    needs = f"those of {processor.model} ({' '.join(sorted(processor.extensions))})"
    for number, (name, compiled) in enumerate(kernels):
        interface, table = compiled.image.interface, f"opkiln_functions_{number}"
        functions = executable.functions_of(interface.steps)
        ir = codegen.wrap_assembly(compiled.image.code, functions)
        ir += f"@{table} = hidden constant {codegen.function_table(functions)}"
        add_object(f"kernel{number}.o", ir, processor)
        fixed = {
            position: sources.embed_weights(array)
            for position, array in (compiled.packed or _fixed_buffers(compiled, processor)).items()
        }
        sources.lines += source.function(name, compiled, table, fixed)
        sources.lines += c_source.error_function(name, codes.messages(interface, needs))


def _fixed_buffers(compiled: Compiled, processor: Processor) -> Mapping[int, np.ndarray]:
    """Pack the constants on this CPU. If it cannot run the set-up steps, compile them again."""
    interface, assembly, here = compiled.image.interface, compiled.image.code, this_processor()
    if lacking_here(processor.machine.architecture, processor.extensions):
        setup = executable.functions_of(interface.setup)
        functions = compiled.program().functions.items()
        kept = {name: f for name, f in functions if name.startswith(setup)}
        assembly = codegen.assemble(emitting(kept), here)
    code = executable.load(assembly, interface.setup)
    return executable.fixed_buffers(interface, code, compiled.constants, here.machine.threads)
