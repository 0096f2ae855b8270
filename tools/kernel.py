"""A built operator."""

import functools
import operator
import os
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from numpy import ndarray

from opkiln.dsl.dtypes import numpy_dtype
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from opkiln.schedules.interface.program import Buffer, Interface, Program
from opkiln.targets.image import Image, passed_buffers
from opkiln.targets.memory import address, allocator
from opkiln.targets.naming import library_path, named_kernels
from opkiln.targets.target import Compiled, Executable, Launch, Target
from opkiln.tools import shapes
from opkiln.tools.arrays import Library, library_of

Shapes = tuple[tuple[int, ...], ...]

_SHAPES_REMEMBERED = 256


@dataclass(frozen=True)
class Config:
    """The choices that made a kernel. Its contents are private: keep it, and give it to `build`."""

    _json: str

    def to_json(self) -> str:
        return self._json


class Kernel:
    """Call it on arrays. `opkiln.build` and `opkiln.load` make one."""

    def __init__(
        self,
        image: Image,
        constants: Collection[int],
        single: bool,
        executable: Executable,
        origin: tuple[Target, Compiled] | None,
    ) -> None:
        """`origin` is None for a kernel that was loaded from a library."""
        interface = image.interface
        self._image = image
        self._single = single
        self._executable = executable
        self._origin = origin
        self._device = executable.device
        passed = [interface.buffers[i] for i in passed_buffers(interface, constants)]
        self._inputs = [buffer for buffer in passed if buffer.role == "input"]
        self._outputs = [buffer for buffer in passed if buffer.role == "output"]
        self._prepare = functools.lru_cache(_SHAPES_REMEMBERED)(
            functools.partial(_prepare, interface, self._inputs, self._outputs, executable)
        )
        self._known_forms: dict[Hashable, tuple[Launch, list[Callable[[], ndarray]]]] = {}
        self._latest: Launch | None = None
        self.config = Config(image.config)
        self.trials: list[tuple[Config, float]] = []  # what this build measured, in seconds

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        """The outputs for these inputs: one array or a tuple, of the inputs' library.

        Constants are left out of the call. `out` is an array, or one per output, to write into.
        """
        # The common call, on plain arrays just like those of an earlier one, needs no checks.
        form: list[Any] = []
        for array in arrays:
            if type(array) is not ndarray:
                return self._call(arrays, out, None)
            form += array.shape, array.dtype, array.flags.num
        if out is not None or (known := self._known_forms.get(tuple(form))) is None:
            return self._call(arrays, out, tuple(form))
        launch, allocators = known
        self._latest = launch
        outputs = tuple(map(operator.call, allocators))
        launch([*map(address, arrays + outputs)], None)
        return outputs[0] if self._single else outputs

    def _call(self, arrays: Sequence[Any], out: Any, form: Hashable | None) -> Any:
        if len(arrays) != len(self._inputs):
            raise ArgumentTypeError(
                f"the kernel takes {len(self._inputs)} arrays "
                f"({', '.join(b.name for b in self._inputs)}), but got {len(arrays)}"
            )
        given = None if out is None else out if isinstance(out, (list, tuple)) else (out,)
        library = library_of(arrays or given or ())
        if not library.intercepts((*arrays, *given) if given else arrays):
            return self._run(library, arrays, given, form)
        from opkiln.tools.pytorch.launch import launch

        return launch(self, arrays, given)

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
        launch, results = self._prepare(tuple([array.shape for array in dense]))
        self._latest = launch
        if form is not None and all(map(operator.is_, dense, arrays)):
            if len(self._known_forms) >= _SHAPES_REMEMBERED:
                self._known_forms.clear()
            allocators = [allocator(shape, numpy_dtype(dtype)) for shape, dtype in results]
            self._known_forms[form] = launch, allocators
        if given is None:
            outputs = [library.empty(shape, dtype) for shape, dtype in results]
        else:
            outputs = self._destinations(library, given, arrays, results)
        launch([*map(library.address, dense + outputs)], library.queue)
        if given is not None:
            for destination, output in zip(given, outputs, strict=True):
                if destination is not output:
                    library.assign(destination, output)
            outputs = list(given)
        return outputs[0] if self._single else tuple(outputs)

    @property
    def workspace_bytes(self) -> int:
        """The memory that a call takes beyond its inputs and outputs, on all threads together.

        With run-time dimensions: that of the latest call, or before any, with each of them 1.
        """
        if self._latest is not None:
            return self._latest.workspace_bytes
        ones = dict.fromkeys(self._image.interface.dimensions, 1)
        return max(0, self._executable.workspace_bytes(ones))

    @property
    def reproducible(self) -> bool:
        """Whether every run, with any number of threads, gives the same bits."""
        return self._image.reproducible

    def explain(self) -> str:
        """The plan: what is fused and stored, and the rule and config of each group of stages."""
        return self._image.explanation

    def source(self, kind: str | None = None) -> str:
        """The generated code. For a CPU, `kind` is "ll" (the default), "asm" or "tir".

        For CUDA it is "cu" (the default), "ptx" or "tir".
        """
        target, compiled = self._built("show its source")
        return target.source(compiled, kind)

    def export(
        self, path: str | os.PathLike[str], *, also: Mapping[str, "Kernel"] | None = None
    ) -> None:
        """Write the C library `libNAME.so`, where this kernel is `NAME`, and `libNAME.h`.

        `also` holds more kernels for the same library, by the name of their C function.
        """
        target, main = self._built("be exported again")
        others = {} if also is None else also
        if not isinstance(others, Mapping) or not all(
            isinstance(kernel, Kernel) for kernel in others.values()
        ):
            raise ArgumentTypeError(f"also is {also!r}; it must be a dict from names to kernels")
        compiled = {}
        for name, kernel in others.items():
            other_target, compiled[name] = kernel._built("be exported again")
            if other_target != target:
                raise ArgumentError(f"also[{name!r}] was built for another target than this kernel")
        file = library_path(path)
        target.export(file, named_kernels(file, main, compiled))

    def __repr__(self) -> str:
        inputs = ", ".join(f"{b.name}: {b.dtype}{list(b.shape)}" for b in self._inputs)
        return f"<opkiln.Kernel ({inputs}) -> {', '.join(b.dtype for b in self._outputs)}>"

    def __copy__(self) -> Self:
        """Like a function, it is shared by the copies of a model that holds it."""
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(
            "a kernel cannot be pickled; build it in the other process, where the cache makes "
            "that quick, or pass an opkiln.op"
        )

    def _built(self, purpose: str) -> tuple[Target, Compiled]:
        if self._origin is None:
            raise UnsupportedError(f"a kernel that was loaded from a library cannot {purpose}")
        return self._origin

    def _destinations(
        self,
        library: Library,
        given: Sequence[Any],
        inputs: Sequence[Any],
        results: Sequence[tuple[tuple[int, ...], str]],
    ) -> list[Any]:
        """Where to write each output: the array given for it if that is dense, else a new one."""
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


def kernel_of(target: Target, compiled: Compiled) -> Kernel:
    executable = target.load(compiled)
    origin = (target, compiled)
    return Kernel(compiled.image, compiled.constants, compiled.single, executable, origin)


def program_of(kernel: Kernel) -> Program:
    """The plan that `kernel` was compiled from, with the space of its config."""
    return kernel._built("show its plan")[1].program()


def call_directly(kernel: Kernel, arrays: Sequence[Any]) -> Any:
    """Return `kernel(*arrays)` from inside a PyTorch operator, where tracers have seen the call."""
    return kernel._run(library_of(arrays), arrays, None, None)


def inputs_of(kernel: Kernel) -> Sequence[Buffer]:
    return kernel._inputs


def is_single(kernel: Kernel) -> bool:
    return kernel._single


def results_of(kernel: Kernel, input_shapes: Shapes) -> list[tuple[tuple[int, ...], str]]:
    """The shape and dtype of each output. Raises what a call on such inputs would."""
    return kernel._prepare(input_shapes)[1]


def _prepare(
    interface: Interface,
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    executable: Executable,
    input_shapes: Shapes,
) -> tuple[Launch, list[tuple[tuple[int, ...], str]]]:
    sizes = shapes.match([(buffer.name, buffer.shape) for buffer in inputs], input_shapes)
    shapes.check_requirements(interface.requirements, sizes)
    results = [(shapes.shape_of(buffer, sizes), buffer.dtype) for buffer in outputs]
    return executable.prepare(sizes), results
