"""`opkiln.load`: an exported library as a kernel."""

import mmap
import os
from typing import Any

from opkiln.dsl.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from opkiln.targets.cpu.export.loaded import LoadedExecutable
from opkiln.targets.cuda.export.loaded import LoadedCudaExecutable
from opkiln.targets.export import metadata
from opkiln.tools.runtime.kernel import Kernel

_LOADERS: dict[str, Any] = {"llvm": LoadedExecutable, "cuda": LoadedCudaExecutable}


def load(path: str | os.PathLike[str], name: str | None = None) -> Kernel:
    """Return the kernel that `Kernel.export` wrote to `path`. `name` picks one of several.

    A library is native code, and loading runs it: load only files that you trust.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path is {path!r}; it must be the path of an exported library")
    label = os.fspath(path)
    try:
        with open(path, "rb") as file:  # mapped, as a model's weights may be most of the memory
            is_mapped = os.fstat(file.fileno()).st_size > 0
            contents = (
                mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if is_mapped else file.read()
            )
    except OSError as error:
        raise ArgumentError(f"cannot read {label}: {error.strerror}") from error
    library = metadata.read(contents, label)
    if library.kind not in _LOADERS:
        raise UnsupportedError(f"{label} is for the target {library.kind!r}, which is not known")
    chosen = next(iter(library.kernels)) if name is None else name
    if not isinstance(chosen, str) or chosen not in library.kernels:
        raise ArgumentError(f"name is {name!r}; {label} holds {', '.join(library.kernels)}")
    entry = library.kernels[chosen]
    executable = _LOADERS[library.kind](contents, library, chosen, label)
    return Kernel(entry.image, entry.constants, entry.single, executable, None)
