"""Gather the parts of a library and link them with the system's C compiler."""

import dataclasses
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path

import numpy as np
import tvm

from opkiln.targets.cpu import codegen, executable
from opkiln.targets.cpu.export import source
from opkiln.targets.cpu.pool import native
from opkiln.targets.cpu.pool.translator import translate
from opkiln.targets.cpu.processor import Processor, lacking_here, this_processor
from opkiln.targets.export import metadata
from opkiln.targets.export.header import header
from opkiln.targets.export.linking import write_library
from opkiln.targets.interface.target import Compiled

_HEADERS = ("runtime.h", "cores.h")


def export(path: Path, kernels: Sequence[tuple[str, Compiled]], processor: Processor) -> None:
    architecture = processor.machine.architecture
    is_native = architecture == this_processor().machine.architecture
    compiler = "cc" if is_native else f"{architecture}-linux-gnu-gcc"
    write_library(
        path,
        [name for name, _ in kernels],
        header(kernels),
        lambda folder: _write_parts(folder, kernels, processor),
        compiler,
    )


def _write_parts(
    folder: Path, kernels: Sequence[tuple[str, Compiled]], processor: Processor
) -> list[str]:
    """Returns the files that the C compiler is to be given."""
    architecture = processor.machine.architecture
    # The pool's code also runs on a CPU that cannot run the kernels.
    baseline = dataclasses.replace(
        processor, model="generic", attributes=(), extensions=frozenset()
    )
    pool_ir = translate(native, ("pool_run", "pool_reset", "pool_close"), architecture)
    objects = {"pool.o": codegen.parse(pool_ir, baseline)}
    embedded = []
    for number, (_, compiled) in enumerate(kernels):
        functions = executable.functions_of(compiled.image.interface.steps)
        ir = codegen.wrap_assembly(compiled.image.code, functions)
        ir += (
            f"@{source.table_symbol(number)} = hidden constant {codegen.function_table(functions)}"
        )
        objects[f"kernel{number}.o"] = codegen.parse(ir, processor)
        fixed = _fixed_buffers(compiled, processor)
        embedded.append(list(fixed))
        for position, array in fixed.items():
            (folder / source.fixed_symbol(number, position)).write_bytes(array.tobytes())
    texts = {
        "base.h": source.base(processor),
        "library.c": source.library_source(kernels, embedded, processor),
        **{name: resources.files(__package__).joinpath(name).read_text() for name in _HEADERS},
        source.METADATA_FILE: metadata.dumps("llvm", architecture, kernels),
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    for name, module in objects.items():
        module.write_to_file(str(folder / name), "o")
    return ["library.c", *objects]


def _fixed_buffers(compiled: Compiled, processor: Processor) -> Mapping[int, np.ndarray]:
    """Packing runs here. For a CPU that this one cannot imitate, it is compiled a second time."""
    interface, assembly, here = compiled.image.interface, compiled.image.code, this_processor()
    if lacking_here(processor.machine.architecture, processor.extensions):
        setup = executable.functions_of(interface.setup)
        functions = compiled.program().module.functions.items()
        kept = {name: f for name, f in functions if name.name_hint.startswith(setup)}
        assembly = codegen.assemble(tvm.IRModule(kept), here)
    code = executable.load(assembly, interface.setup)
    return executable.fixed_buffers(interface, code, compiled.constants, here.machine.threads)
