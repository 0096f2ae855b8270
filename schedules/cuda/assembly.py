"""From a plan's kernels to a program, and to the text that explains it."""

from collections.abc import Iterator, Sequence

import tvm

from opkiln.dsl.graph import Graph
from opkiln.dsl.ir.expr import Tensor
from opkiln.dsl.ir.show import show, show_shape
from opkiln.schedules.choices import Choices
from opkiln.schedules.cuda.emit.function import emit_kernel
from opkiln.schedules.cuda.launches import Launch
from opkiln.schedules.cuda.planner import Group
from opkiln.schedules.formulas import to_formula
from opkiln.schedules.program import Buffer, Interface, Program, Requirement, Role, Step
from opkiln.schedules.workspace import lay_out, warn_if_enormous


def assemble(graph: Graph, groups: Sequence[Group], choices: Choices) -> Program:
    kernels = [kernel for group in groups for kernel in group.kernels]
    used = [kernel.buffers() for kernel in kernels]
    roles: dict[Tensor, Role] = {
        **dict.fromkeys(graph.inputs, "input"),
        **dict.fromkeys(graph.outputs, "output"),
        **dict.fromkeys(graph.statuses, "status"),
    }
    stored = list(dict.fromkeys(t for tensors in used for t in tensors if t not in roles))
    warn_if_enormous(graph, stored)
    offsets, workspace_bytes = lay_out(stored, [set(tensors) for tensors in used])
    slots = {tensor: i for i, tensor in enumerate([*roles, *stored])}
    functions, steps = {}, []
    for number, (kernel, tensors) in enumerate(zip(kernels, used, strict=True)):
        name = f"kernel{number}"
        checks = [slots[tensor] for tensor in kernel.written() if tensor in graph.statuses]
        launch = Launch(kernel.threads, kernel.shared_bytes, [slots[t] for t in tensors], checks)
        functions[name] = launch.attach(emit_kernel(name, kernel, tensors, graph.dimensions))
        steps.append(Step(name, to_formula(kernel.block.extent), cycles=0, scratch_bytes=0))
    interface = Interface(
        graph.dimensions,
        tuple(
            Buffer(
                t.name,
                roles.get(t, "workspace"),
                t.dtype,
                tuple(map(to_formula, t.shape)),
                to_formula(offsets[t]) if t in offsets else 0,
                graph.statuses.get(t, ""),
            )
            for t in slots
        ),
        tuple(Requirement(to_formula(holds), message) for holds, message in graph.requirements),
        (),
        tuple(steps),
        to_formula(workspace_bytes),
        tuple(sorted({slots[tensor] for tensors in used for tensor in tensors})),
    )
    lines = [
        *_explain(groups, choices),
        f"stored: {', '.join(t.name + show_shape(t.shape) for t in stored) or 'nothing'}",
    ]
    return Program(
        tvm.IRModule(functions),
        interface,
        choices.to_json(),
        "\n".join(lines),
        choices.space,
        reproducible=all(kernel.is_reproducible for kernel in kernels),
    )


def _explain(groups: Sequence[Group], choices: Choices) -> Iterator[str]:
    count = 0
    for number, group in enumerate(groups):
        yield f"group {number}: {'; '.join(stage.label for stage in group.stages)}"
        notes = dict.fromkeys(note for stage in group.stages for note in stage.notes)
        yield from (f"  {line}" for line in (*notes, *group.remarks))
        for key, fields in choices.taken.items():
            if key.startswith(f"{number}."):
                yield f"  config {key}: {', '.join(f'{f}={v}' for f, v in fields.items())}"
        for kernel in group.kernels:
            yield (
                f"  kernel{count}: grid {show(kernel.block.extent)}, block {kernel.threads}, "
                f"{kernel.shared_bytes} bytes of shared memory"
                + ("" if kernel.is_reproducible else ", atomics in no fixed order")
            )
            count += 1
