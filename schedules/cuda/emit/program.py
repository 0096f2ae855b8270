"""From a plan's kernels to a program, and to the text that explains it."""

from collections.abc import Iterator, Sequence

from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import Expr, find
from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.show import show
from opkiln.schedules.cuda.emit.function import emit_kernel
from opkiln.schedules.cuda.kernels import Group, Kernel, When, expressions_of
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.interface.grid import Launch
from opkiln.schedules.interface.program import NO_FAULT, Program, Step, emitting
from opkiln.schedules.lowering.memory import fetch
from opkiln.schedules.lowering.placement import Placement
from opkiln.schedules.lowering.sizes import to_formula


def emit_program(
    graph: Graph, groups: Sequence[Group], choices: Choices, remarks: Sequence[str]
) -> Program:
    kernels = [kernel for group in groups for kernel in group.kernels]
    _guard_ranges(graph, kernels)
    used = [kernel.buffers() for kernel in kernels]
    placement = Placement(graph, used)
    slots = placement.slots
    functions, steps = {}, []
    for number, (kernel, tensors) in enumerate(zip(kernels, used, strict=True)):
        name = f"kernel{number}"
        checks = [slots[tensor] for tensor in kernel.written() if tensor in graph.statuses]
        launch = Launch(kernel.threads, kernel.shared_bytes, [slots[t] for t in tensors], checks)
        functions[name] = launch.attach(emit_kernel(name, kernel, tensors, graph.dimensions))
        steps.append(Step(name, to_formula(kernel.block.extent), cycles=0, scratch_bytes=0))
    return Program(
        emitting(functions),
        placement.interface((), steps),
        choices.to_json(),
        "\n".join([*_explain(groups, choices), *remarks, placement.explain()]),
        choices.space,
        reproducible=all(kernel.is_reproducible for kernel in kernels),
    )


def _guard_ranges(graph: Graph, kernels: Sequence[Kernel]) -> None:
    """Skip loops over ranges from data after a failed check, as a captured graph does not stop."""
    passed: list[Expr] = []
    for kernel in kernels:
        if passed and any(k.extent.reads for k in find(Op.VAR, *expressions_of(kernel.body))):
            kernel.body = [When(logic.all_of(passed), kernel.body)]
        passed += [Op.EQ(fetch(t, 0), NO_FAULT) for t in kernel.written() if t in graph.statuses]


def _explain(groups: Sequence[Group], choices: Choices) -> Iterator[str]:
    count = 0
    for number, group in enumerate(groups):
        yield f"group {number}: {'; '.join(stage.label for stage in group.stages)}"
        notes = dict.fromkeys(note for stage in group.stages for note in stage.notes)
        yield from (f"  {line}" for line in (*notes, *group.remarks, *choices.explain(number)))
        for kernel in group.kernels:
            yield (
                f"  kernel{count}: grid {show(kernel.block.extent)}, block {kernel.threads}, "
                f"{kernel.shared_bytes} bytes of shared memory"
                + ("" if kernel.is_reproducible else ", atomics in no fixed order")
            )
            count += 1
