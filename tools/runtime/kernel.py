"""`Kernel`: a built operator."""

import importlib
import operator
import os
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

from numpy import ndarray

from opkiln.dsl.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from opkiln.dsl.process import BUILDING
from opkiln.schedules.interface.program import Program
from opkiln.targets.export.naming import library_path, named_kernels
from opkiln.targets.interface.image import Image
from opkiln.targets.interface.target import Compiled, Executable, Target
from opkiln.targets.memory import address
from opkiln.tools.runtime.caller import Caller
from opkiln.tools.runtime.libraries import library_of


@dataclass(frozen=True)
class Config:
    """The choices that made a kernel. Its contents are private: keep it, and give it to `build`."""

    _json: str

    def to_json(self) -> str:
        return self._json


class Kernel(Caller):
    """Call it on arrays. `opkiln.build` and `opkiln.load` make one."""

    def __init__(
        self,
        image: Image,
        constants: Collection[int],
        single: bool,
        executable: Executable,
        origin: tuple[Target, Compiled] | None,
    ) -> None:
        """Wrap an executable. `origin` is None for a kernel that was loaded from a library."""
        super().__init__(image.interface, constants, single, executable)
        self._image, self._origin = image, origin
        self.config = Config(image.config)
        self.trials: list[tuple[Config, float]] = []  # what this build measured, in seconds

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        """Return the outputs for these inputs: one array or a tuple, of the inputs' library.

        Constants are left out of the call. `out` is an array, or one per output, to write into.
        """
        # The common call, on plain arrays just like those of an earlier one, needs no checks.
        if arrays and type(arrays[0]) is ndarray and out is None and (known := self._latest_known):
            prepared, allocators, native = known
            if native and (made := native(arrays)):
                self._latest = prepared
                return made[0] if self._single else made[: len(allocators)]
        form: list[Any] = []
        for array in arrays:
            if type(array) is not ndarray:
                return self._call(arrays, out, None)
            form += array.shape, array.dtype, array.flags.num
        if out is not None or (known := self._known_forms.get(tuple(form))) is None:
            return self._call(arrays, out, tuple(form))
        prepared, allocators, _ = self._latest_known = known
        self._latest = prepared
        outputs = tuple(map(operator.call, allocators))
        prepared.run([*map(address, arrays + outputs)], None)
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
        from opkiln.tools.runtime.torch_launch import launch

        return launch(self, arrays, given)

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

    def explain(self, *arrays: Any) -> str:
        """Return the plan: what is fused and stored, and each group's rule and config.

        Given the host arrays of a call, a CUDA kernel adds what the emulator counts of it.
        """
        if arrays:
            from opkiln.tools.runtime.counting import explain_counts

            return explain_counts(self, self._built("be emulated")[1], arrays)
        return self._image.explanation

    def profile(self, *arrays: Any) -> Any:
        """Return a `Profile` of calls on these arrays: each group's time, rule and share of the
        roofline. The first one in a process also measures the machine, for a few seconds.
        """
        self._built("be profiled")
        # It is a layer above, and needs the compiler.
        return importlib.import_module("opkiln.tools.profile").profile(self, arrays)

    def source(self, kind: str | None = None) -> str:
        """Return the generated code. For a CPU, `kind` is "ll" (the default), "asm" or "tir".

        For CUDA it is "cu" (the default), "ptx" or "tir".
        """
        target, compiled = self._built("show its source")
        with BUILDING:
            return target.source(compiled, kind)

    def export(
        self, path: str | os.PathLike[str], *, also: Mapping[str, "Kernel"] | None = None
    ) -> None:
        """Write the C library `libNAME.so`, where this kernel is `NAME`, and `libNAME.h`.

        `libNAME.a` is a static library, and `libNAME.o` an object file.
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
        with BUILDING:
            target.export(file, named_kernels(file, main, compiled))

    def __repr__(self) -> str:
        inputs = ", ".join(f"{b.name}: {b.dtype}{list(b.shape)}" for b in self._inputs)
        return f"<opkiln.Kernel ({inputs}) -> {', '.join(b.dtype for b in self._outputs)}>"

    def __copy__(self) -> Self:
        """Return this kernel: like a function, it is shared by the copies of a model."""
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


def kernel_of(target: Target, compiled: Compiled) -> Kernel:
    executable = target.load(compiled)
    if packed := getattr(executable, "packed", None):  # the weights need not be kept twice
        positions = dict.fromkeys(compiled.constants, ndarray(0))
        compiled = replace(compiled, constants=positions, packed=packed)
    origin = (target, compiled)
    return Kernel(compiled.image, compiled.constants, compiled.single, executable, origin)


def program_of(kernel: Kernel) -> Program:
    """Return the plan that `kernel` was compiled from, with the space of its config."""
    return kernel._built("show its plan")[1].program()
