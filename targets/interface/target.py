"""The interface of a target. `opkiln.targets.registry` lists the targets that exist."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from opkiln.schedules.interface.limits import Limits
from opkiln.schedules.interface.program import Program
from opkiln.targets.interface.image import Image

if TYPE_CHECKING:  # the runtime imports this module, and needs none of the IR
    from opkiln.dsl.ir.graph import Graph


class PreparedCall(NamedTuple):
    """A kernel made ready for one set of run-time dimensions."""

    # Takes the addresses of the dense inputs (constants left out) and outputs, and then the queue
    # on which the arrays' library works, or None: OpenMP's threads on a CPU, a stream on a GPU.
    run: Callable[[list[int], Any], None]
    workspace_bytes: int
    # A short call may offer this. From dense NumPy inputs and an allocator for each output, it
    # makes a function of a tuple of inputs. For inputs just like those, that returns a tuple that
    # begins with the outputs; for others, ().
    on_arrays: Callable[[Sequence[Any], Sequence[Any]], Callable[[Any], Any]] | None = None


class Executable(Protocol):
    """An image together with its constants."""

    device: str  # where its arrays lie, by PyTorch's name

    def workspace_bytes(self, dimensions: Mapping[str, int]) -> int:
        """Return the memory that a call takes beyond its inputs and outputs."""

    def prepare(self, dimensions: Mapping[str, int]) -> PreparedCall:
        """Return the call for `dimensions`, which must meet the interface's requirements."""


@dataclass(frozen=True)
class Compiled:
    """All that a target needs to load, show or export a kernel."""

    image: Image
    constants: Mapping[int, np.ndarray]  # dense, by position among the inputs
    single: bool  # the declaration returned one tensor, not a sequence
    program: Callable[[], Program]  # may schedule again, for an image that was stored
    # By position, the constant buffers as the steps read them, if they have been packed already.
    # Then `constants` has only its positions left.
    packed: Mapping[int, np.ndarray] | None = None


class Target(Hashable, Protocol):
    """A machine to build for. Equal targets make equal images of a graph."""

    device: ClassVar[str]  # as for an `Executable`

    def schedule(
        self, graph: Graph, fixed: frozenset[int], limits: Limits, config: str | None, strict: bool
    ) -> Program:
        """Plan a graph whose inputs at `fixed` are constants.

        Unless `strict`, the settings of `config` that do not fit are dropped.
        """

    def compile(self, program: Program) -> Image: ...

    def load(self, compiled: Compiled) -> Executable:
        """Load an image. If this machine cannot run it, only `prepare` raises."""

    def source(self, compiled: Compiled, kind: str | None) -> str: ...

    def export(self, path: Path, kernels: Sequence[tuple[str, Compiled]]) -> None:
        """Write a library that has a C function of each name, and its header."""
