"""A build request, and its image: from memory, from disk, or from the compiler."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from opkiln.dsl.errors import ArgumentTypeError, UnsupportedError
from opkiln.dsl.ir.expr import Tensor
from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import is_factorable
from opkiln.dsl.process import BUILDING, cached_property
from opkiln.dsl.te.reader import Extern, read_pieces
from opkiln.dsl.te.trace import Shape, check_shapes, name_of, trace
from opkiln.schedules.interface.limits import Limits
from opkiln.schedules.interface.program import Program
from opkiln.targets import pages
from opkiln.targets.interface.image import Image
from opkiln.targets.interface.target import Compiled, Target
from opkiln.targets.registry import resolve
from opkiln.tools.compile.cache import kernels
from opkiln.tools.compile.cache.folder import cache_folder
from opkiln.tools.compile.cache.keys import compiler_digest, digest
from opkiln.tools.compile.snapshots import reduced_ranges, snapshot_constants
from opkiln.tools.policy import Policy, Strategy
from opkiln.tools.runtime.kernel import Kernel, kernel_of

IMAGES_REMEMBERED = 128
# By cache folder and key, each image with its planner; the least recently used first.
_images: dict[tuple[Path, str], tuple[Image, Callable[[], Program]]] = {}


@dataclass(frozen=True, eq=False)
class Request:
    """The arguments of `build` or `tune`, checked, with the declaration read into a graph."""

    name: str
    shapes: tuple[Shape, ...]
    graph: Graph
    pieces: Sequence[Graph | Extern]  # the graph alone, unless it has te.extern stages
    single: bool
    constants: Mapping[int, np.ndarray]
    target: Target
    strategy: Strategy
    limits: Limits

    @staticmethod
    def of(
        fn: Callable[..., Any],
        shapes: Any,
        dtypes: Any,
        attrs: Any,
        constants: Any,
        target: Any,
        policy: Any,
    ) -> "Request":
        resolved, policy = resolve(target), Policy() if policy is None else policy
        if not isinstance(policy, Policy):
            raise ArgumentTypeError(f"policy is {policy!r}; it must be an opkiln.Policy or None")
        limit, strategy = policy.workspace_limit, policy.strategy
        is_reproducible = Strategy.REPRODUCIBLE in strategy
        limits = Limits(limit and int(limit), policy.winograd, is_reproducible, policy.tf32)
        declaration, checked = trace(fn, shapes, dtypes, attrs), check_shapes(shapes)
        fixed = snapshot_constants(constants, declaration, checked)
        for values in declaration.constants.values():
            fixed[len(checked)] = np.require(values, requirements=["C", "A"])  # these never change
            checked = (*checked, values.shape)
        with BUILDING:
            graph, pieces = read_pieces(declaration)
        graph = replace(graph, ranges=reduced_ranges(graph.inputs, fixed))
        name, single = name_of(fn), declaration.single
        return Request(name, checked, graph, pieces, single, fixed, resolved, strategy, limits)

    @property
    def externs(self) -> list[Extern]:
        return [piece for piece in self.pieces if isinstance(piece, Extern)]

    @property
    def label(self) -> str:
        inputs = zip(self.graph.inputs, self.shapes, strict=True)
        return f"{self.name}({', '.join(f'{t.dtype}{list(shape)}' for t, shape in inputs)})"

    def refuse_externs(self, purpose: str) -> None:
        if self.externs:
            raise UnsupportedError(
                f"{self.name} has the te.extern stage {self.externs[0].name}, so it cannot "
                f"{purpose}; build the stages before and after that one as operators of their own"
            )

    @cached_property
    def key(self) -> str:
        """The key of the tuning record: a digest of what is computed, and for which target."""
        where = type(self.target).__name__, self.target, self.limits
        with BUILDING:
            return digest(self.graph.fingerprint(), set(self.constants), *where)

    def schedule(self, config: str | None, *, strict: bool = True) -> Program:
        with BUILDING:
            positions = frozenset(self.constants)
            return self.target.schedule(self.graph, positions, self.limits, config, strict)

    def compile(self, config: str | None) -> Compiled:
        """Return the compiled plan. For a stored image, the rules run only on `program()`."""
        with BUILDING:
            place = cache_folder(), self._image_key(config)
            entry = _images.pop(place) if place in _images else self._fetch(place, config)
            image, program = _images[place] = entry
            if len(_images) > IMAGES_REMEMBERED:
                del _images[next(iter(_images))]
        return Compiled(image, self.constants, self.single, program)

    def kernel(self, config: str | None, *, is_measured: bool = False) -> Kernel:
        """Return the kernel. A measured one is not reproducible: another plan may win next time."""
        with BUILDING, pages.warming(self._bytes_to_pack()):
            compiled = self.compile(config)
            if is_measured:
                compiled = replace(compiled, image=replace(compiled.image, reproducible=False))
            return kernel_of(self.target, compiled)

    def _bytes_to_pack(self) -> int:
        """Estimate the host memory for packed constants: as much as those that a sum reads."""
        if self.target.device != "cpu" or not self.constants:
            return 0
        summed = set[Tensor]()
        for stage in reversed(self.graph.stages):
            is_view = len(stage.reads) == 1 and stage.outputs[0] in summed
            if is_view or stage.values[0].op is Op.RESULT:
                summed |= stage.reads
        return sum(a.nbytes for i, a in self.constants.items() if self.graph.inputs[i] in summed)

    def keep(self, image: Image) -> None:
        """Store an image that was compiled elsewhere, as that of its own config."""
        kernels.write(cache_folder(), self._image_key(image.config), image)

    def _fetch(
        self, place: tuple[Path, str], config: str | None
    ) -> tuple[Image, Callable[[], Program]]:
        # Planning needs only the constants' positions, and the cache must not keep their values.
        bare = replace(self, constants=dict.fromkeys(self.constants, np.empty(0)))
        program = functools.cache(functools.partial(bare.schedule, config))
        if (image := kernels.read(*place)) is None:
            image = self.target.compile(program())
            kernels.write(*place, image)
        return image, program

    def _image_key(self, config: str | None) -> str:
        """Return a digest of all that decides an image, the names that it quotes included."""
        graph = self.graph
        wording = (
            *(tensor.name for tensor in graph.inputs),
            *graph.dimensions,
            *(text for stage in graph.stages for text in (stage.label, *stage.notes)),
            *(tensor.declared for stage in graph.stages for tensor in stage.outputs),
            *(message for _, message in graph.requirements),
            *graph.statuses.values(),
        )
        ranges = [graph.ranges.get(tensor) for tensor in graph.inputs]
        factorable = [i for i, stage in enumerate(graph.stages) if is_factorable(stage.values[0])]
        return digest(self.key, wording, ranges, factorable, config, compiler_digest())
