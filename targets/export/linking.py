"""Link a library with the system's C compiler, and put it in place."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from opkiln.dsl.errors import ArgumentError, ExecutionError
from opkiln.targets.export import metadata
from opkiln.targets.export.header import header
from opkiln.targets.export.naming import functions_of
from opkiln.targets.interface.target import Compiled

_FLAGS = (
    *("-fPIC", "-O2", "-std=gnu99", "-fno-builtin", "-fvisibility=hidden", "-pthread"),
    "-Wl,-z,noexecstack",
)
_SHARED = ("-shared", "-Wl,--no-undefined", "-Wl,--exclude-libs,ALL")
# Those that a library's callers are likely to include.
_STANDARD_HEADERS = (
    *("assert", "ctype", "errno", "fcntl", "fenv", "float", "inttypes", "limits", "locale", "math"),
    *("setjmp", "signal", "stdarg", "stdbool", "stddef", "stdio", "stdlib", "string", "time"),
    *("unistd", "wchar"),
)


class Sources:
    """The folder in which a library is built, and the lines of its one C file."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.lines = folder, ['#include "base.h"']
        self.arguments = ["library.c"]  # of the C compiler
        self._weights: dict[bytes, str] = {}  # symbols, by a digest of what they point to

    def embed_weights(self, array: np.ndarray) -> str:
        """Return a symbol that points to the bytes of a dense array. Equal ones are stored once."""
        contents = array.reshape(-1).view(np.uint8).data
        if (digest := hashlib.sha256(contents).digest()) not in self._weights:
            symbol = self._weights[digest] = f"opkiln_weights_{len(self._weights)}"
            (self.folder / symbol).write_bytes(contents)
            self.lines.append(f'OPKILN_EMBED_FAR({symbol}, "{symbol}");')
        return self._weights[digest]

    def embed(self, symbol: str, contents: bytes, section: str = ".rodata") -> str:
        """Declare `symbol` as an array that holds `contents`, and return it."""
        (self.folder / symbol).write_bytes(contents)
        self.lines.append(f'OPKILN_EMBED({symbol}, "{symbol}", "{section}");')
        return symbol

    def copy_headers(self, module_file: str) -> None:
        """Add the headers that lie beside a Python module."""
        for file in Path(module_file).parent.glob("*.h"):
            shutil.copyfile(file, self.folder / file.name)


def write_library(
    path: Path,
    kernels: Sequence[tuple[str, Compiled]],
    kind: str,
    architecture: str,
    base: str,
    write_kernels: Callable[[Sources], None],
) -> None:
    """Write `path` and its header. If this fails, earlier files of those names are unchanged.

    `base` is the text of `base.h`, and `write_kernels` adds the target's headers and functions.
    """
    if kind != "llvm" and path.suffix != ".so":
        raise ArgumentError(f"path is {str(path)!r}; a library for a GPU must be libNAME.so")
    compiler = "cc" if architecture == platform.machine() else f"{architecture}-linux-gnu-gcc"
    files = (path.with_suffix(".h"), path)
    command = [*(shlex.split(os.environ.get("CC", "")) or [compiler]), *_FLAGS]
    try:
        for file in files:
            if file.is_dir():
                raise ArgumentError(f"cannot write {file}: it is a folder")
        # Beside the destination, since only a rename within one file system is atomic.
        with tempfile.TemporaryDirectory(prefix=".opkiln-", dir=path.absolute().parent) as name:
            sources = Sources(folder := Path(name))
            sources.copy_headers(__file__)
            description = metadata.dumps(kind, architecture, kernels)
            sources.embed("opkiln_metadata", description.encode(), metadata.SECTION)
            write_kernels(sources)
            (folder / "base.h").write_text(base)
            (folder / "library.c").write_text("\n".join(sources.lines) + "\n")
            _check_names(folder, [name for name, _ in kernels], command)
            for step in _link_commands(command, path, sources.arguments, architecture):
                if (errors := _errors_of(step, folder)) is not None:
                    raise ExecutionError(f"{step[0]} could not link {path.name}:\n{errors}")
            (folder / files[0].name).write_text(header(kernels, on_gpu=kind == "cuda"))
            for file in files:
                os.replace(folder / file.name, file)
    except OSError as error:
        raise ExecutionError(f"cannot write {path}: {error.strerror}") from error


def _link_commands(
    compiler: Sequence[str], path: Path, inputs: Sequence[str], architecture: str
) -> list[list[str]]:
    if path.suffix == ".so":
        return [[*compiler, *_SHARED, f"-Wl,-soname,{path.name}", "-o", path.name, *inputs, "-lm"]]
    # One object whose inner symbols are local, so that a program can link several.
    prefix = "" if architecture == platform.machine() else f"{architecture}-linux-gnu-"
    whole = path.with_suffix(".o").name
    commands = [
        [*compiler, "-r", "-nostdlib", "-o", whole, *inputs],
        [f"{prefix}objcopy", "--localize-hidden", whole],
    ]
    return commands + [[f"{prefix}ar", "rcs", path.name, whole]] * (path.suffix == ".a")


def _check_names(folder: Path, names: Sequence[str], command: Sequence[str]) -> None:
    """Refuse a name that the compiler or a header has taken. Only the compiler knows them all."""

    def are_free(words: Sequence[str]) -> bool:
        lines = ['#include "base.h"', *(f"#include <{name}.h>" for name in _STANDARD_HEADERS)]
        # An enumerator clashes with any other declaration of its name.
        lines += [f"#ifdef {word}\n#error\n#endif\nenum {{ {word} }};" for word in words]
        (folder / "names.c").write_text("\n".join(lines) + "\n")
        return _errors_of([*command, "-fsyntax-only", "-w", "names.c"], folder) is None

    functions = [function for name in names for function in functions_of(name)]
    if are_free(functions) or not are_free([]):  # the link will say what is wrong with a compiler
        return
    for function in functions:
        if not are_free([function]):
            raise ArgumentError(
                f"{function!r} cannot name a C function: the compiler or a standard header "
                "already gives it a meaning"
            )


def _errors_of(command: Sequence[str], folder: Path) -> str | None:
    """Run the C compiler. Return None if it succeeds, or else what it printed."""
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, check=False)
    except OSError as error:
        raise ExecutionError(
            f"exporting needs a C compiler and its tools, and {command[0]} could not be "
            f"run ({error.strerror}); install it, or name one in CC"
        ) from error
    return result.stderr.decode(errors="replace").strip() if result.returncode else None
