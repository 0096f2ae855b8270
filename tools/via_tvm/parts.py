"""A kernel that runs in parts, each compiled by the rules or by TVM."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from opkiln.dsl.errors import ArgumentError, UnsupportedError
from opkiln.dsl.ir.expr import Tensor
from opkiln.dsl.ir.graph import Graph
from opkiln.schedules.interface.choices import dump, parse
from opkiln.schedules.interface.program import Buffer, Interface, Requirement, Role
from opkiln.schedules.lowering.sizes import to_formula
from opkiln.targets import memory
from opkiln.targets.cpu.packed import PackedFunction
from opkiln.targets.cpu.processor import Processor
from opkiln.targets.cpu.target import CpuTarget
from opkiln.targets.interface.image import Image, size_of
from opkiln.targets.interface.target import Compiled, PreparedCall
from opkiln.tools.compile.request import Request
from opkiln.tools.runtime.kernel import Kernel, program_of


@dataclass(frozen=True)
class Part:
    arguments: tuple[Tensor, ...]
    prepare: Callable[[Mapping[str, int]], PreparedCall]
    workspace_bytes: Callable[[Mapping[str, int]], int]
    source: Callable[[str | None], str]
    explanation: str
    rules: Callable[[], frozenset[str]] = frozenset


def processor_of(request: Request, feature: str, config: str | None) -> Processor:
    """Return the CPU to compile for, or refuse a `request` that does not allow `feature`."""
    if not isinstance(request.target, CpuTarget):
        raise UnsupportedError(f"{feature} needs the target 'llvm'")
    if request.limits.workspace_bytes is not None:
        raise UnsupportedError(f"workspace_limit cannot be kept with {feature}, as TVM allocates")
    if config is not None and parse(config):
        raise ArgumentError(f"config does not fit this operator: {feature} leaves no settings")
    return request.target.processor


def part_by_rules(request: Request, graph: Graph) -> Part:
    """Compile `graph`, which begins with the inputs of `request`, by the rules."""
    target, compiled = request.target, replace(request, graph=graph, pieces=[graph]).compile(None)
    executable = target.load(compiled)
    inputs = [tensor for i, tensor in enumerate(graph.inputs) if i not in request.constants]
    source = functools.partial(target.source, compiled)
    return Part(
        (*inputs, *graph.outputs),
        executable.prepare,
        executable.workspace_bytes,
        source,
        compiled.image.explanation,
        lambda: compiled.program().rules,
    )


def part_by_tvm(
    function: Any,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    processor: Processor,
    explanation: str,
    workspace_bytes: Callable[[Mapping[str, int]], int] = lambda _: 0,
) -> Part:
    results = _buffers(outputs, "output")
    packed = PackedFunction(function, [*_buffers(inputs, "input"), *results], processor)

    def prepare(dimensions: Mapping[str, int]) -> PreparedCall:
        def run(addresses: list[int], queue: Any) -> None:
            packed(addresses, dimensions)

        # A loop such as cumsum's writes its first element however short the axis is.
        is_empty = not any(size_of(buffer, dimensions) for buffer in results)
        return PreparedCall((lambda *_: None) if is_empty else run, workspace_bytes(dimensions))

    def source(kind: str | None) -> str:
        if kind not in (None, "ll", "asm", "tir"):
            raise ArgumentError(f"kind is {kind!r}; a CPU kernel has 'll', 'asm' and 'tir'")
        return function.script() if kind == "tir" else packed.module.inspect_source(kind or "ll")

    return Part((*inputs, *outputs), prepare, workspace_bytes, source, explanation)


def kernel_in_parts(request: Request, graph: Graph, parts: Sequence[Part], feature: str) -> Kernel:
    buffers = (*_buffers(graph.inputs, "input"), *_buffers(graph.outputs, "output"))
    requirements = tuple(Requirement(to_formula(c), text) for c, text in graph.requirements)
    interface = Interface(graph.dimensions, buffers, requirements, (), (), 0, ())
    explanation = "\n".join(f"part {i}: {part.explanation}" for i, part in enumerate(parts))
    image = Image(interface, "", dump({}), explanation, reproducible=True)
    origin = _PartsTarget(request.target.processor, tuple(parts), feature)  # type: ignore[attr-defined]
    compiled = Compiled(image, request.constants, request.single, origin.refuse)
    executable = _Executable(request, parts)
    return Kernel(image, request.constants, request.single, executable, (origin, compiled))


def rules_of(kernel: Kernel) -> frozenset[str]:
    """Return the rules that planned `kernel`, or any of its parts."""
    target, _ = kernel._built("show its plan")
    if isinstance(target, _PartsTarget):
        return frozenset().union(*(part.rules() for part in target.parts))
    return program_of(kernel).rules


def _buffers(tensors: Sequence[Tensor], role: Role) -> list[Buffer]:
    return [Buffer(t.name, role, t.dtype, tuple(map(to_formula, t.shape))) for t in tensors]


class _Executable:
    device = "cpu"

    def __init__(self, request: Request, parts: Sequence[Part]) -> None:
        graph, self._parts, self._names = request.graph, parts, request.graph.dimensions
        self._constants = {graph.inputs[i]: array for i, array in request.constants.items()}
        self._passed = [t for t in (*graph.inputs, *graph.outputs) if t not in self._constants]
        used = dict.fromkeys(tensor for part in parts for tensor in part.arguments)
        stored = [t for t in used if t not in self._constants and t not in self._passed]
        self._stored = dict(zip(stored, _buffers(stored, "workspace"), strict=True))

    def workspace_bytes(self, dimensions: Mapping[str, int]) -> int:
        own = sum(size_of(buffer, dimensions) for buffer in self._stored.values())
        return own + max(part.workspace_bytes(dimensions) for part in self._parts)

    def prepare(self, dimensions: Mapping[str, int]) -> PreparedCall:
        in_order = {name: dimensions[name] for name in self._names}
        launches = [(part.prepare(in_order).run, part.arguments) for part in self._parts]
        sizes = {tensor: size_of(buffer, dimensions) for tensor, buffer in self._stored.items()}

        def run(addresses: list[int], queue: Any) -> None:
            arrays = self._constants | {t: memory.aligned_bytes(size) for t, size in sizes.items()}
            places = {tensor: memory.address(array) for tensor, array in arrays.items()}
            places.update(zip(self._passed, addresses, strict=True))
            for launch, arguments in launches:
                launch([places[tensor] for tensor in arguments], queue)

        return PreparedCall(run, self.workspace_bytes(dimensions))


@dataclass(frozen=True)
class _PartsTarget(CpuTarget):
    """The target of a kernel in parts, which shows their source and refuses to export them."""

    parts: tuple[Part, ...] = field(compare=False)
    feature: str

    def source(self, compiled: Compiled, kind: str | None) -> str:
        return "\n".join(part.source(kind) for part in self.parts)

    def export(self, path: Path, kernels: Sequence[tuple[str, Compiled]]) -> None:
        self.refuse()

    def refuse(self) -> NoReturn:
        raise UnsupportedError(
            f"a kernel with {self.feature} needs TVM's runtime, so it cannot be exported"
        )
