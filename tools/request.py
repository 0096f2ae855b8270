"""A graph to be compiled, and its image: from memory, from disk, or from the compiler."""

import functools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from opkiln.dsl.ir.graph import Graph
from opkiln.schedules.interface.limits import Limits
from opkiln.schedules.interface.program import Program
from opkiln.targets.image import Image
from opkiln.targets.target import Target
from opkiln.tools.cache import kernels
from opkiln.tools.cache.folder import cache_folder
from opkiln.tools.cache.keys import compiler_digest, digest

IMAGES_REMEMBERED = 128

# Builds take turns: they are mostly Python, and threads that want one kernel then share its build.
# A fork waits for its turn too, or the child would inherit a lock that nobody releases.
BUILDING = threading.RLock()
os.register_at_fork(
    before=BUILDING.acquire, after_in_parent=BUILDING.release, after_in_child=BUILDING.release
)


@dataclass(frozen=True)
class Request:
    """With a config, all that decides an image.

    The values of constants play no part: they are packed when an image is loaded.
    """

    key: str  # of what is computed, and where: that of its tuning record
    wording: tuple[str, ...]  # the names and messages that an image quotes
    graph: Graph = field(compare=False)
    constants: frozenset[int] = field(compare=False)
    target: Target = field(compare=False)
    limits: Limits = field(compare=False)

    @staticmethod
    def of(graph: Graph, constants: frozenset[int], target: Target, limits: Limits) -> "Request":
        wording = (
            *(tensor.name for tensor in graph.inputs),
            *graph.dimensions,
            *(text for stage in graph.stages for text in (stage.label, *stage.notes)),
            *(message for _, message in graph.requirements),
            *graph.statuses.values(),
        )
        key = digest(graph.fingerprint(), constants, type(target).__name__, target, limits)
        return Request(key, wording, graph, constants, target, limits)

    def schedule(self, config: str | None, *, strict: bool = True) -> Program:
        with BUILDING:
            return self.target.schedule(
                self.graph, self.constants, self.limits, config, strict=strict
            )

    def compile(self, config: str | None) -> tuple[Image, Callable[[], Program]]:
        """The image, and a way to get its program, which for a stored image is planned anew."""
        with BUILDING:
            return _compile(self, config, cache_folder())

    def keep(self, image: Image) -> None:
        """Store an image that was compiled elsewhere, as that of its own config."""
        kernels.write(cache_folder(), _image_key(self, image.config), image)


@functools.lru_cache(IMAGES_REMEMBERED)
def _compile(
    request: Request, config: str | None, folder: Path
) -> tuple[Image, Callable[[], Program]]:
    key = _image_key(request, config)
    program = functools.cache(functools.partial(request.schedule, config))
    if (image := kernels.read(folder, key)) is None:
        image = request.target.compile(program())
        kernels.write(folder, key, image)
    return image, program


def _image_key(request: Request, config: str | None) -> str:
    return digest(request.key, request.wording, config, compiler_digest())
