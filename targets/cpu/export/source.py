"""The C file of a library: for each kernel, a function that checks a call and lays it out."""

from collections.abc import Collection, Sequence

from opkiln.dsl.te.trace import MAX_ELEMENTS
from opkiln.schedules.interface.formula import Formula
from opkiln.schedules.interface.program import ALIGNMENT
from opkiln.targets.cpu.arena import THREADS, lay_out
from opkiln.targets.cpu.cores import MAX_THREADS
from opkiln.targets.cpu.executable import functions_of
from opkiln.targets.cpu.extensions import c_test
from opkiln.targets.cpu.processor import Processor
from opkiln.targets.export import c_source, codes, metadata
from opkiln.targets.export.c_source import refuse
from opkiln.targets.interface.image import passed_buffers
from opkiln.targets.interface.target import Compiled

METADATA_FILE = "metadata.json"


def table_symbol(number: int) -> str:
    """The array of the functions of kernel `number`, in the order of `functions_of`."""
    return f"opkiln_functions_{number}"


def fixed_symbol(number: int, position: int) -> str:
    """The array, and the file, that holds a constant or packed buffer."""
    return f"opkiln_fixed_{number}_{position}"


def base(processor: Processor) -> str:
    return c_source.base(
        {
            "ALIGNMENT": ALIGNMENT,
            "MAX_ELEMENTS": MAX_ELEMENTS,
            "MAX_THREADS": MAX_THREADS,
            "CPU_TEST": f"({c_test(processor.extensions)})",
            **{code.name: code.value for code in codes.Code},
        }
    )


def library_source(
    kernels: Sequence[tuple[str, Compiled]], fixed: Sequence[Collection[int]], processor: Processor
) -> str:
    """`fixed` has the positions of each kernel's embedded buffers."""
    lines = [
        '#include "base.h"',
        f'OPKILN_EMBED(opkiln_metadata, "{METADATA_FILE}", "{metadata.SECTION}");',
    ]
    needs = f"those of {processor.model} ({' '.join(sorted(processor.extensions))})"
    for number, (name, compiled) in enumerate(kernels):
        lines += _kernel(number, name, compiled, fixed[number])
        lines += c_source.explainer(name, codes.messages(compiled.image.interface, needs))
    return "\n".join(lines) + "\n"


def _kernel(number: int, name: str, compiled: Compiled, fixed: Collection[int]) -> list[str]:
    interface = compiled.image.interface
    arena = lay_out(interface, interface.steps)
    arrays, sizes = passed_buffers(interface, compiled.constants), c_source.size_names(interface)

    def c(formula: Formula) -> str:
        return c_source.expression(formula, {**sizes, THREADS: "opkiln_threads"})

    symbols = {i: fixed_symbol(number, i) for i in fixed}
    pointers = {i: f"(void *)array{i}" for i in arrays}
    pointers |= {i: f"(void *){symbol}" for i, symbol in symbols.items()}
    pointers |= {i: f"arena->bytes + {c(offset)}" for i, offset in arena.offsets.items()}
    table = [pointers.get(i, "0") for i in range(len(interface.buffers))]
    functions = {function: i for i, function in enumerate(functions_of(interface.steps))}
    steps = [
        f"{{{table_symbol(number)}[{functions[step.function]}], {c(step.tasks)}, {c(threads)}}}"
        for step, threads in zip(interface.steps, arena.step_threads, strict=True)
    ]
    signature, *checks = c_source.checked_opening(name, interface, arrays)
    return [
        f"extern const opkiln_function {table_symbol(number)}[];",
        *(f'OPKILN_EMBED({symbol}, "{symbol}", ".rodata");' for symbol in symbols.values()),
        signature,
        refuse("!opkiln_supported", "OPKILN_UNSUPPORTED_MACHINE"),
        *checks,
        f"  struct opkiln_arena *arena = opkiln_take_arena({c(arena.total_bytes)});",
        refuse("!arena", "OPKILN_NO_MEMORY"),
        f"  void *buffers[] = {c_source.array(table)};",
        f"  int64_t dimensions[] = {c_source.array(list(sizes.values()))};",
        f"  struct opkiln_step steps[] = {c_source.array(steps)};",
        f"  struct opkiln_plan plan = {{steps, {len(steps)}, dimensions, {len(arena.statuses)},",
        f"    {c(arena.scratch_offset)}, {c(arena.scratch_bytes)}}};",
        f"  return opkiln_run(&plan, buffers, arena, {codes.first_fault(interface)});",
        "}",
    ]
