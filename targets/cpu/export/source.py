"""The C file of a library: for each kernel, a function that checks a call and lays it out."""

from collections.abc import Mapping

from opkiln.schedules.interface.formula import Formula
from opkiln.schedules.interface.program import ALIGNMENT
from opkiln.targets.cpu.arena import THREADS, lay_out
from opkiln.targets.cpu.cores import MAX_THREADS
from opkiln.targets.cpu.executable import functions_of
from opkiln.targets.cpu.extensions import c_test
from opkiln.targets.cpu.processor import Processor
from opkiln.targets.export import c_source, codes
from opkiln.targets.export.c_source import refuse
from opkiln.targets.export.naming import setter_of
from opkiln.targets.interface.image import passed_buffers
from opkiln.targets.interface.target import Compiled


def base(processor: Processor) -> str:
    cpu_test = f"({c_test(processor.extensions)})"
    return c_source.base(ALIGNMENT=ALIGNMENT, MAX_THREADS=MAX_THREADS, CPU_TEST=cpu_test)


def thread_setter(name: str) -> list[str]:
    return [f"OPKILN_PUBLIC int {setter_of(name)}(int count) {{ return opkiln_use(count); }}"]


def function(name: str, compiled: Compiled, functions: str, fixed: Mapping[int, str]) -> list[str]:
    """Return the lines of a kernel's C function.

    `functions` is the symbol of the array of its steps' functions, and `fixed` has the symbol of
    each constant or packed buffer.
    """
    interface = compiled.image.interface
    arena = lay_out(interface, interface.steps)
    arrays, sizes = passed_buffers(interface, compiled.constants), c_source.size_names(interface)

    def c(formula: Formula) -> str:
        return c_source.expression(formula, {**sizes, THREADS: "threads"})

    pointers = {i: f"(void *)array{i}" for i in arrays}
    pointers |= {i: f"(void *){symbol}" for i, symbol in fixed.items()}
    pointers |= {i: f"arena->bytes + {c(offset)}" for i, offset in arena.offsets.items()}
    table = [pointers.get(i, "0") for i in arena.table]
    ranks = {symbol: i for i, symbol in enumerate(functions_of(interface.steps))}
    steps = [
        f"{{{functions}[{ranks[step.function]}], {c(step.tasks)}, {c(threads)}, {start}}}"
        for step, threads, start in zip(
            interface.steps, arena.step_threads, arena.table_starts, strict=True
        )
    ]
    signature, *checks = c_source.checked_opening(name, interface, arrays)
    return [
        f"extern const opkiln_function {functions}[];",
        signature,
        refuse("!opkiln_supported", "OPKILN_UNSUPPORTED_MACHINE"),
        *checks,
        "  const int64_t threads = __atomic_load_n(&opkiln_threads, __ATOMIC_RELAXED);",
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
