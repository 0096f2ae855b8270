"""Gather the parts of a CUDA library: machine code, PTX, constants and the C that starts them."""

import platform
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from opkiln.dsl.te.trace import MAX_ELEMENTS
from opkiln.schedules.interface.formula import Formula
from opkiln.schedules.interface.gpu import MOST_BLOCKS, VECTOR_BYTES
from opkiln.schedules.interface.program import ALIGNMENT
from opkiln.targets.cuda import compilers
from opkiln.targets.cuda.code import Code
from opkiln.targets.cuda.executable import lay_out_arena
from opkiln.targets.export import c_source, codes, metadata
from opkiln.targets.export.c_source import refuse
from opkiln.targets.export.header import header
from opkiln.targets.export.linking import write_library
from opkiln.targets.interface.image import passed_buffers
from opkiln.targets.interface.target import Compiled


def export(
    path: Path, kernels: Sequence[tuple[str, Compiled]], architectures: Sequence[str]
) -> None:
    write_library(
        path,
        [name for name, _ in kernels],
        header(kernels, on_gpu=True),
        lambda folder: _write_parts(folder, kernels, architectures),
        "cc",
    )


def _write_parts(
    folder: Path, kernels: Sequence[tuple[str, Compiled]], architectures: Sequence[str]
) -> list[str]:
    def embed(symbol: str, contents: bytes, section: str = ".rodata") -> str:
        (folder / symbol).write_bytes(contents)
        lines.append(f'OPKILN_EMBED({symbol}, "{symbol}", "{section}");')
        return symbol

    numbers = {"MAX_ELEMENTS": MAX_ELEMENTS, "MOST_BLOCKS": MOST_BLOCKS}
    numbers |= {code.name: code.value for code in codes.Code}
    (folder / "base.h").write_text(c_source.base(numbers))
    lines = ['#include "base.h"']
    description = metadata.dumps("cuda", platform.machine(), kernels)
    embed("opkiln_metadata", description.encode(), metadata.SECTION)
    own_messages = {
        codes.Code.UNSUPPORTED_MACHINE: "there is no usable CUDA driver, or no GPU that runs "
        f"code for {', '.join(architectures)}",
        codes.Code.MISALIGNED: f"a pointer is not aligned to {VECTOR_BYTES} bytes",
        codes.Code.DEVICE_FAILURE: "a call of the CUDA driver failed",
    }
    for number, (name, compiled) in enumerate(kernels):
        code = Code.from_json(compiled.image.code)
        wanted = [*reversed(architectures), compilers.virtual(architectures[0])]
        images = [
            embed(
                f"opkiln_{a}_{number}",
                (code.binaries.get(a) or compilers.compile_for(code.source, a).data) + b"\0",
            )
            for a in wanted
        ]
        constants, offsets = bytearray(), {}
        for position, array in compiled.constants.items():
            offsets[position] = len(constants)
            constants += array.tobytes() + bytes(-array.nbytes % ALIGNMENT)
        symbol = embed(f"opkiln_constants_{number}", bytes(constants))
        lines += [
            f"static const char *const opkiln_images_{number}[] = {{{', '.join(images)}, 0}};",
            f"static struct opkiln_kernel opkiln_kernel_{number} = "
            f"{{opkiln_images_{number}, {symbol}, {len(constants)}}};",
            *_function(name, f"opkiln_kernel_{number}", compiled, code, offsets),
            *c_source.explainer(name, codes.messages(compiled.image.interface, "") | own_messages),
        ]
    (folder / "library.c").write_text("\n".join(lines) + "\n")
    (folder / "runtime.h").write_text(
        resources.files(__package__).joinpath("runtime.h").read_text()
    )
    return ["library.c", "-ldl"]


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
        f'{{"{step.function}", {c(step.tasks)}, {launch.threads}, '
        f"{numbers([*launch.buffers, *range(len(interface.buffers), len(table))])}, "
        f"{numbers([n for i in launch.checks for n in (i, faults[i])])}}}"
        for step in interface.steps
        for launch in [code.launches[step.function]]
    ]
    return [
        *c_source.checked_opening(name, interface, arrays, "stream"),
        *(refuse(f"{values[i]} % {VECTOR_BYTES}", "OPKILN_MISALIGNED") for i in arrays),
        "  struct opkiln_resident *resident;",
        refuse(f"(code = opkiln_find(&{kernel}, &resident, stream))", "code"),
        f"  uint64_t arena = 0, size = {c(arena_bytes)};",
        refuse(
            "size && (code = opkiln_cuMemAllocAsync(&arena, size, stream))", "opkiln_code(code)"
        ),
        f"  uint64_t values[] = {c_source.array(table)};",
        f"  struct opkiln_step steps[] = {c_source.array([*steps, '{0}'])};",
        "  return opkiln_run(resident->module, steps, values, arena, stream);",
        "}",
    ]
