"""Gather the parts of a CUDA library: machine code, PTX, constants and the C that starts them."""

import functools
import platform
from collections.abc import Sequence
from pathlib import Path

from opkiln.dsl.errors import ExecutionError
from opkiln.schedules.interface.formula import Formula
from opkiln.schedules.interface.gpu import MOST_BLOCKS, VECTOR_BYTES
from opkiln.schedules.interface.program import ALIGNMENT
from opkiln.targets.cuda import compilers
from opkiln.targets.cuda.code import Code
from opkiln.targets.cuda.device import POOL_KEEPS_BYTES
from opkiln.targets.cuda.executable import lay_out_arena
from opkiln.targets.export import c_source, codes
from opkiln.targets.export.c_source import refuse
from opkiln.targets.export.linking import Sources, write_library
from opkiln.targets.interface.image import passed_buffers
from opkiln.targets.interface.target import Compiled


def export(
    path: Path, kernels: Sequence[tuple[str, Compiled]], architectures: Sequence[str]
) -> None:
    write = functools.partial(_write_kernels, kernels, architectures)
    base = c_source.base(
        MOST_BLOCKS=MOST_BLOCKS,
        POOL_KEEPS_BYTES=POOL_KEEPS_BYTES,
        LEAST_DRIVER=1000 * int(_release().partition(".")[0]),
    )
    write_library(path, kernels, "cuda", platform.machine(), base, write)


def _release() -> str:
    """Return the release of CUDA that compiles the library, such as "13.0"."""
    if (compiler := compilers.version()) is None:
        raise ExecutionError(compilers.MISSING)
    return compiler.split()[-1]


def _write_kernels(
    kernels: Sequence[tuple[str, Compiled]], architectures: Sequence[str], sources: Sources
) -> None:
    sources.copy_headers(__file__)
    sources.arguments.append("-ldl")
    own_messages = {
        codes.Code.UNSUPPORTED_MACHINE: "there is no usable CUDA driver, or it finds no GPU",
        codes.Code.OLD_DRIVER: "the CUDA driver is too old for code from CUDA " + _release(),
        codes.Code.WRONG_ARCHITECTURE: f"this GPU runs no code for {', '.join(architectures)}",
        codes.Code.NO_MEMORY: "the GPU has no memory for the code, its constants or its workspace",
        codes.Code.MISALIGNED: f"a pointer is not aligned to {VECTOR_BYTES} bytes",
        codes.Code.DEVICE_FAILURE: "a call of the CUDA driver failed",
    }
    for number, (name, compiled) in enumerate(kernels):
        code = Code.from_json(compiled.image.code)
        wanted = [*reversed(architectures), compilers.virtual(architectures[0])]
        images = [
            sources.embed(
                f"opkiln_{a}_{number}",
                (code.binaries.get(a) or compilers.compile_for(code.source, a).data) + b"\0",
            )
            for a in wanted
        ]
        constants, offsets = bytearray(), {}
        for position, array in compiled.constants.items():
            offsets[position] = len(constants)
            constants += array.tobytes() + bytes(-array.nbytes % ALIGNMENT)
        symbol = sources.embed(f"opkiln_constants_{number}", bytes(constants))
        messages = codes.messages(compiled.image.interface, "") | own_messages
        checks = sum(buffer.role == "status" for buffer in compiled.image.interface.buffers)
        first = codes.first_fault(compiled.image.interface)
        sources.lines += [
            f"static const char *const opkiln_images_{number}[] = {{{', '.join(images)}, 0}};",
            f"static struct opkiln_kernel opkiln_kernel_{number} = "
            f"{{opkiln_images_{number}, {symbol}, {len(constants)}, {checks}, {first}}};",
            *_function(name, f"opkiln_kernel_{number}", compiled, code, offsets),
            *c_source.error_function(name, messages),
        ]


def _function(
    name: str, kernel: str, compiled: Compiled, code: Code, constants: dict[int, int]
) -> list[str]:
    interface = compiled.image.interface
    arrays, sizes = passed_buffers(interface, compiled.constants), c_source.size_names(interface)

    def c(formula: Formula) -> str:
        return c_source.expression(formula, sizes)

    def numbers(values: Sequence[int]) -> str:
        return f"(const int[]){{{', '.join(map(str, [*values, -1]))}}}"

    offsets, arena_bytes = lay_out_arena(interface)
    values = {i: f"(uintptr_t)array{i}" for i in arrays}
    values |= {i: f"resident->constants + {offset}" for i, offset in constants.items()}
    values |= {i: f"arena + {c(offset)}" for i, offset in offsets.items()}
    table = [*(values[i] for i in range(len(interface.buffers))), *sizes.values()]
    statuses = [i for i, buffer in enumerate(interface.buffers) if buffer.role == "status"]
    faults = {i: fault for fault, i in enumerate(statuses, codes.first_fault(interface))}
    steps = [
        f'{{"{step.function}", {c(step.tasks)}, {launch.threads}, {launch.dynamic_bytes}, '
        f"{numbers([*launch.buffers, *range(len(interface.buffers), len(table))])}, "
        f"{numbers([n for i in launch.checks for n in (i, faults[i])])}}}"
        for step in interface.steps
        for launch in [code.launches[step.function]]
    ]
    return [
        *c_source.checked_opening(name, interface, arrays, "stream"),
        *(refuse(f"{values[i]} % {VECTOR_BYTES}", "OPKILN_MISALIGNED") for i in arrays),
        "  struct opkiln_resident *resident;",
        refuse(f"(code = opkiln_find(&{kernel}, &resident))", "code"),
        f"  uint64_t arena = 0, size = {c(arena_bytes)};",
        refuse(
            "size && (code = opkiln_allocate(resident->gpu, &arena, size, stream))",
            "opkiln_code(code)",
        ),
        f"  uint64_t values[] = {c_source.array(table)};",
        f"  struct opkiln_step steps[] = {c_source.array([*steps, '{0}'])};",
        "  return opkiln_run(resident, steps, values, arena, stream);",
        "}",
    ]
