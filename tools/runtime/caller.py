"""The checked call of an executable on the arrays of any library."""

import functools
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

from numpy import ndarray

from opkiln.dsl.dtypes import numpy_dtype
from opkiln.dsl.errors import ArgumentError
from opkiln.schedules.interface.program import Buffer, Interface
from opkiln.targets.interface.image import passed_buffers
from opkiln.targets.interface.target import Executable, PreparedCall
from opkiln.targets.memory import allocator
from opkiln.tools.runtime import shapes
from opkiln.tools.runtime.arrays import Library
from opkiln.tools.runtime.identity import HeldById
from opkiln.tools.runtime.libraries import library_of

Shapes = tuple[tuple[int, ...], ...]
_SHAPES_REMEMBERED = 256


class Known(NamedTuple):
    """A call on NumPy arrays that has passed every check that their shapes and dtypes decide."""

    prepared: PreparedCall
    allocators: list[Callable[[], ndarray]]
    native: Callable[[Any], Any] | None  # see `PreparedCall.on_arrays`


class Caller(HeldById):
    """The part of a `Kernel` that runs it, which PyTorch's dispatcher also calls."""

    def __init__(
        self, interface: Interface, constants: Collection[int], single: bool, executable: Executable
    ) -> None:
        self._single = single
        self._executable = executable
        self._device = executable.device
        passed = [interface.buffers[i] for i in passed_buffers(interface, constants)]
        self._inputs = [buffer for buffer in passed if buffer.role == "input"]
        self._outputs = [buffer for buffer in passed if buffer.role == "output"]
        self._prepare = functools.lru_cache(_SHAPES_REMEMBERED)(
            functools.partial(_prepare, interface, self._inputs, self._outputs, executable)
        )
        self._known_forms: dict[Hashable, Known] = {}
        self._latest_known: Known | None = None
        self._latest: PreparedCall | None = None

    def _run(
        self,
        library: Library,
        arrays: Sequence[Any],
        given: Sequence[Any] | None,
        form: Hashable | None,
    ) -> Any:
        dense = [
            library.dense(array, buffer.name, buffer.dtype, self._device)
            for array, buffer in zip(arrays, self._inputs, strict=True)
        ]
        prepared, results = self._prepare(tuple([array.shape for array in dense]))
        self._latest = prepared
        if given is None:
            outputs = [library.empty(shape, dtype) for shape, dtype in results]
        else:
            outputs = self._destinations(library, given, arrays, results)
        prepared.run([*map(library.address, dense + outputs)], library.queue)
        is_new = form is not None and form not in self._known_forms
        if is_new and all(map(operator.is_, dense, arrays)):
            if len(self._known_forms) >= _SHAPES_REMEMBERED:
                self._known_forms.clear()
            allocators = [allocator(shape, numpy_dtype(dtype)) for shape, dtype in results]
            native = prepared.on_arrays and prepared.on_arrays(arrays, allocators)
            self._known_forms[form] = Known(prepared, allocators, native)
        if given is not None:
            for destination, output in zip(given, outputs, strict=True):
                if destination is not output:
                    library.assign(destination, output)
            outputs = list(given)
        return outputs[0] if self._single else tuple(outputs)

    def _destinations(
        self,
        library: Library,
        given: Sequence[Any],
        inputs: Sequence[Any],
        results: Sequence[tuple[tuple[int, ...], str]],
    ) -> list[Any]:
        """Return the array to write each output to: the given one if dense, else a new one."""
        if len(given) != len(results):
            raise ArgumentError(f"out has {len(given)} arrays; the kernel returns {len(results)}")
        others = [(buffer.name, array) for buffer, array in zip(self._inputs, inputs, strict=True)]
        destinations = []
        for position, (array, (shape, dtype)) in enumerate(zip(given, results, strict=True)):
            name = "out" if self._single else f"out[{position}]"
            is_dense = library.check_output(array, name, dtype, self._device)
            if array.shape != shape:
                raise ArgumentError(f"{name} has shape {tuple(array.shape)}; it must be {shape}")
            for other_name, other in others:
                if library.overlap(array, other):
                    raise ArgumentError(f"{name} overlaps {other_name}; it needs memory of its own")
            others.append((name, array))
            destinations.append(array if is_dense else library.empty(shape, dtype))
        return destinations


def call_directly(kernel: Caller, arrays: Sequence[Any]) -> Any:
    """Return `kernel(*arrays)` from inside a PyTorch operator, where tracers have seen the call."""
    return kernel._run(library_of(arrays), arrays, None, None)


def prepared_for(
    kernel: Caller, input_shapes: Shapes
) -> tuple[PreparedCall, list[tuple[tuple[int, ...], str]]]:
    """Return the unchecked call on inputs of these shapes, and `results_of` it."""
    return kernel._prepare(input_shapes)


def results_of(kernel: Caller, input_shapes: Shapes) -> list[tuple[tuple[int, ...], str]]:
    """Return the shape and dtype of each output, or raise what a call on such inputs would."""
    return kernel._prepare(input_shapes)[1]


def _prepare(
    interface: Interface,
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    executable: Executable,
    input_shapes: Shapes,
) -> tuple[PreparedCall, list[tuple[tuple[int, ...], str]]]:
    sizes = shapes.match([(buffer.name, buffer.shape) for buffer in inputs], input_shapes)
    shapes.check_requirements(interface.requirements, sizes)
    results = [(shapes.shape_of(buffer, sizes), buffer.dtype) for buffer in outputs]
    return executable.prepare(sizes), results
