"""`schedule=`: the user's own function on an `s_tir.Schedule`, in place of the rules."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tvm_ffi
from tvm import s_tir, sym, tirx

from opkiln.dsl.dtypes import FLOATS, itemsize
from opkiln.dsl.errors import (
    ArgumentError,
    ArgumentTypeError,
    Error,
    ExecutionError,
    OutOfRangeError,
)
from opkiln.dsl.ir.graph import needed_stages
from opkiln.dsl.process import BUILDING, room_to_recurse
from opkiln.dsl.te.trace import name_of
from opkiln.tools.compile.request import Request
from opkiln.tools.measure.comparison import as_tuple, disagreement
from opkiln.tools.measure.samples import concrete, sample_inputs
from opkiln.tools.runtime.kernel import Kernel
from opkiln.tools.via_tvm.parts import kernel_in_parts, part_by_rules, part_by_tvm, processor_of
from opkiln.tools.via_tvm.prim_func import to_prim_func

_FEATURE = "schedule="


def scheduled_kernel(request: Request, schedule: Any, config: str | None) -> Kernel:
    if not callable(schedule):
        raise ArgumentTypeError(f"schedule is {schedule!r}; it must be a function of a Schedule")
    request.refuse_externs("take a schedule")
    processor, graph = processor_of(request, _FEATURE, config), request.graph
    with BUILDING, room_to_recurse():
        declared, needs = to_prim_func(graph)
        function = _apply(schedule, declared)
        parts = []
        if graph.statuses:  # TVM's code checks no index, so the rules' code does so first
            checks = replace(graph, outputs=(), stages=needed_stages(graph.stages, graph.statuses))
            parts.append(part_by_rules(request, checks))
        explanation = f"the schedule {name_of(schedule)}, which gives\n{function.script()}"
        allocated = functools.partial(_allocated_bytes, _allocations(function))
        parts.append(
            part_by_tvm(function, graph.inputs, graph.outputs, processor, explanation, allocated)
        )
        graph = replace(graph, requirements=graph.requirements + needs)
        kernel = kernel_in_parts(request, graph, parts, _FEATURE)
    _compare_with_rules(request, kernel_in_parts(request, graph, parts, _FEATURE), schedule)
    return kernel


def _apply(schedule: Callable[[Any], Any], function: Any) -> Any:
    state = s_tir.Schedule(function, error_render_level="fast")
    try:
        result = schedule(state)
    except (Error, MemoryError):
        raise
    except Exception as error:
        blocks = [state.get(b).name_hint for b in state.get_child_blocks(state.get_sblock("root"))]
        cause = str(error).strip().rpartition("Error message: ")[2]
        raise ArgumentError(
            f"the schedule {name_of(schedule)} failed, on the blocks {', '.join(blocks)}: "
            f"{type(error).__name__}: {cause}"
        ) from error
    return (result if isinstance(result, s_tir.Schedule) else state).mod["main"]


def _allocations(function: Any) -> list[Any]:
    """Return the buffers that the scheduled function allocates, at their sizes after compaction."""
    passes = s_tir.transform
    module = s_tir.Schedule(function).mod
    for lower in (
        passes.LowerInitBlock(),
        passes.PlanAndUpdateBufferAllocationLocation(),
        passes.ConvertBlocksToOpaque(),
        passes.CompactBufferAllocation(),
        passes.LowerMatchBuffer(),
        passes.LowerOpaqueBlock(),
    ):
        module = lower(module)
    found: list[Any] = []
    tvm_ffi.structural_walk(
        module["main"].body, (tirx.AllocBuffer, lambda node: found.append(node.buffer))
    )
    return found


def _allocated_bytes(buffers: list[Any], dimensions: Mapping[str, int]) -> int:
    def size(extent: Any) -> int:
        sized = tvm_ffi.structural_map(
            extent, (tirx.Var, lambda var: tirx.const(dimensions.get(var.name, 0), var.ty.dtype))
        )
        return max(int(sym.Analyzer().simplify(sized)), 0)

    return sum(math.prod(map(size, b.shape)) * itemsize(str(b.dtype)) for b in buffers)


def _compare_with_rules(request: Request, kernel: Kernel, schedule: Any) -> None:
    """Refuse a result unlike the rules': TVM trusts a schedule, and assumes finite numbers."""
    plain = replace(request, limits=replace(request.limits, winograd=False))
    trusted = plain.kernel(None)
    dtypes, rng = [tensor.dtype for tensor in request.graph.inputs], np.random.default_rng(0)
    samples = sample_inputs(None, concrete(request.shapes), dtypes, rng)
    arrays = [array for position, array in enumerate(samples) if position not in request.constants]
    for data in ("random data", "data with a NaN"):
        try:
            expected = as_tuple(trusted(*arrays))
        except (ArgumentError, OutOfRangeError) as error:
            message = f"the schedule {name_of(schedule)} is unchecked, as on {data}, {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
            return
        if difference := disagreement(as_tuple(kernel(*arrays)), expected):
            raise ExecutionError(
                f"the schedule {name_of(schedule)} changes the result on {data}: {difference}"
            )
        for array in arrays:
            if array.dtype.name in FLOATS and array.size:
                array.flat[rng.integers(array.size)] = np.nan
