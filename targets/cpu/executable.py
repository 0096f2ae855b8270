"""Run an image in this process: one native call per kernel call."""

import ctypes
import functools
import itertools
import operator
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opkiln.dsl.errors import ExecutionError, OutOfRangeError
from opkiln.schedules.interface.footprint import workspace_bytes
from opkiln.schedules.interface.formula import evaluate
from opkiln.schedules.interface.program import ALIGNMENT, PACKED_READ_AHEAD, Interface, Step
from opkiln.targets import memory, pages
from opkiln.targets.cpu import jit, pool
from opkiln.targets.cpu.arena import STATUS_BYTES, THREADS, lay_out
from opkiln.targets.cpu.openmp import OpenMP
from opkiln.targets.cpu.pool import native
from opkiln.targets.cpu.processor import Processor, lacking_here
from opkiln.targets.interface.image import Image, passed_buffers, size_of
from opkiln.targets.interface.target import PreparedCall

CODES_REMEMBERED = 64

_KEPT_ARENA_BYTES = 64 << 10  # allocating a smaller one takes as long as its kernel may
_BYTE = np.dtype(np.uint8)


class _BoundSteps:
    """Some steps of a program, with every formula evaluated."""

    def __init__(
        self,
        interface: Interface,
        steps: Sequence[Step],
        code: jit.Code,
        fixed: Mapping[int, np.ndarray],
        passed: Sequence[int],
        values: Mapping[str, int],
    ) -> None:
        """Bind the steps. `fixed` holds buffers by position; a call brings those of `passed`."""
        arena = lay_out(interface, steps)
        cycles = [evaluate(step.cycles, values) for step in steps]
        tasks = [evaluate(step.tasks, values) for step in steps]
        parts = zip(steps, tasks, arena.step_threads, arena.table_starts, cycles, strict=True)
        records = [
            pool.step(code.addresses[step.function], count, evaluate(threads, values), start, cost)
            for step, count, threads, start, cost in parts
            if count > 0
        ]
        self._has_tasks = [count > 0 for count in tasks]
        step_array = (native.Step * len(records))(*records)
        sizes = np.array([values[name] for name in interface.dimensions], np.int64)
        plan = native.Plan(
            steps=ctypes.addressof(step_array),
            step_count=len(records),
            dimensions=memory.address(sizes),
            status_count=len(arena.statuses),
            scratch_offset=evaluate(arena.scratch_offset, values),
            scratch_bytes=evaluate(arena.scratch_bytes, values),
        )
        self._pointed_at = (plan, step_array, sizes, code, fixed)
        self._plan = ctypes.addressof(plan)
        self._run = pool.shared().runner(sum(cycles))
        self.needs_python = bool(arena.statuses) or not pool.is_short(sum(cycles))
        self._fixed = [0, *map(memory.address, fixed.values())]
        self._offsets = [evaluate(offset, values) for offset in arena.offsets.values()]
        # A call lines up its pointers by origin; this puts them in the order of the table. An
        # unused buffer gets the null pointer, and so does the end of the table.
        origins = {buffer: i for i, buffer in enumerate([*passed, None, *fixed, *arena.offsets])}
        order = [origins.get(i, origins[None]) for i in (*arena.table, None, None)]
        self._in_order = operator.itemgetter(*order)
        self._pack = struct.Struct(f"{len(order)}P").pack
        self._messages = [interface.buffers[i].message for i in arena.statuses]
        self._arena_bytes = evaluate(arena.total_bytes, values)
        self._idle: list[tuple[np.ndarray | None, int, list[int]]] = []

    def run(self, addresses: list[int], queue: OpenMP | None) -> None:
        _, start, pointers = arena = self._take_arena()
        table = self._pack(*self._in_order(addresses + pointers))
        if fault := self._run(self._plan, table, start, queue.address if queue else None):
            index = ctypes.c_int64.from_address(start + (fault - 1) * STATUS_BYTES).value
            raise OutOfRangeError(self._messages[fault - 1].replace("{index}", str(index)))
        if self._arena_bytes <= _KEPT_ARENA_BYTES:
            self._idle.append(arena)

    def on_arrays(
        self, inputs: Sequence[np.ndarray], allocators: Sequence[Callable[[], np.ndarray]]
    ) -> Callable[[tuple[Any, ...]], tuple[np.ndarray, ...]]:
        """See `PreparedCall`. The function is valid for as long as these steps live."""
        arena = 1 + len(inputs) + len(allocators)
        places = [(origin, 0) for origin in range(1, arena)]
        places += [(0, address) for address in self._fixed]
        places += [(arena, offset) for offset in self._offsets]
        if makes_arena := self._arena_bytes > _KEPT_ARENA_BYTES:
            allocators = [*allocators, memory.allocator((self._arena_bytes + ALIGNMENT,), _BYTE)]
        table, kept = self._in_order(places), None if makes_arena else self._take_arena()[0]
        return pool.shared().on_arrays(
            self._plan, table, inputs, allocators, kept, makes_arena=makes_arena
        )

    def timed(self, addresses: list[int], counts: Sequence[int]) -> list[float]:
        """Run the steps in parts of `counts`, and return the seconds that each part takes."""
        _arena, start, pointers = self._take_arena()
        table, has_tasks = self._pack(*self._in_order(addresses + pointers)), iter(self._has_tasks)
        part, times = native.Plan.from_buffer_copy(self._pointed_at[0]), []
        for count in counts:
            part.step_count, before = sum(itertools.islice(has_tasks, count)), time.perf_counter()
            self._run(ctypes.addressof(part), table, start, None)
            times.append(time.perf_counter() - before)
            part.steps += part.step_count * native.STEP_BYTES
        return times

    def _take_arena(self) -> tuple[np.ndarray | None, int, list[int]]:
        """Return an arena, its start, and the pointers that a call does not bring."""
        try:
            return self._idle.pop()
        except IndexError:
            pass
        if not (self._arena_bytes or self._offsets):
            return None, 0, self._fixed
        arena = memory.empty((self._arena_bytes + ALIGNMENT,), _BYTE)
        start = memory.address(arena)
        start += -start % ALIGNMENT
        return arena, start, [*self._fixed, *map(start.__add__, self._offsets)]


class Executable:
    device = "cpu"

    def __init__(
        self, image: Image, constants: Mapping[int, np.ndarray], processor: Processor
    ) -> None:
        self._interface = interface = image.interface
        self._model, self._threads = processor.model, processor.machine.threads
        self._passed = passed_buffers(interface, constants)
        self._lacking = lacking_here(processor.machine.architecture, processor.extensions)
        self.packed: dict[int, np.ndarray] = {}
        if not self._lacking:
            pool.shared()  # now, since first calls that raced would each make a pool
            self._code = load(image.code, (*interface.setup, *interface.steps))
            self.packed = fixed_buffers(interface, self._code, constants, self._threads)

    def workspace_bytes(self, dimensions: Mapping[str, int]) -> int:
        formula = workspace_bytes(self._interface, self._interface.steps, self._threads)
        return evaluate(formula, dimensions)

    def prepare(self, dimensions: Mapping[str, int]) -> PreparedCall:
        steps = self._bound(dimensions)
        on_arrays = None if steps.needs_python else steps.on_arrays
        return PreparedCall(steps.run, self.workspace_bytes(dimensions), on_arrays)

    def stopwatch(self, dimensions: Mapping[str, int]) -> Callable[[list[int]], list[float]]:
        """Return a call that gives the seconds of each group. Its indices must be in range."""
        counts = [group.steps for group in self._interface.groups]
        return functools.partial(self._bound(dimensions).timed, counts=counts)

    def _bound(self, dimensions: Mapping[str, int]) -> _BoundSteps:
        if self._lacking:
            raise ExecutionError(
                f"the kernel was built for {self._model}, and this CPU lacks "
                f"{', '.join(self._lacking)}; export it, or build it for target='llvm'"
            )
        interface, values = self._interface, {**dimensions, THREADS: self._threads}
        return _BoundSteps(
            interface, interface.steps, self._code, self.packed, self._passed, values
        )


def load(assembly: str, steps: Sequence[Step]) -> jit.Code:
    return _load(assembly, functions_of(steps))


def functions_of(steps: Sequence[Step]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(step.function for step in steps))


_load = functools.lru_cache(CODES_REMEMBERED)(jit.load_assembly)


def fixed_buffers(
    interface: Interface, code: jit.Code, constants: Mapping[int, np.ndarray], threads: int
) -> dict[int, np.ndarray]:
    """Run the set-up steps, and return the constant and packed buffers that the steps read."""
    values = dict.fromkeys(interface.dimensions, 0) | {THREADS: threads}
    buffers = dict(constants)
    packed = {i for i, buffer in enumerate(interface.buffers) if buffer.role == "packed"}
    used = set(interface.used_buffers)
    for own in filter(None, (sorted(packed & used), sorted(packed - used))):
        sizes = [size_of(interface.buffers[i], values) for i in own]
        # Zeros, so that gaps carry nothing of this process into a library.
        buffers.update(zip(own, pages.zeros([*sizes, PACKED_READ_AHEAD]), strict=False))
    if interface.setup:
        _BoundSteps(interface, interface.setup, code, buffers, (), values).run([], None)
    return {i: array for i, array in buffers.items() if i in used}
