"""Link a library with the system's C compiler, and put it in place."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path

from opkiln.dsl.errors import ArgumentError, ExecutionError

_FLAGS = (
    *("-shared", "-fPIC", "-O2", "-std=gnu99", "-fno-builtin", "-fvisibility=hidden", "-pthread"),
    *("-Wl,--no-undefined", "-Wl,--exclude-libs,ALL", "-Wl,-z,noexecstack"),
)


def write_library(
    path: Path, header: str, write_parts: Callable[[Path], Sequence[str]], compiler: str
) -> None:
    """Write `path` and its header. If this fails, earlier files of those names are unchanged.

    `write_parts` fills a folder and returns the C compiler's arguments. `CC` overrides `compiler`.
    """
    files = (path.with_suffix(".h"), path)
    for file in files:
        if file.is_dir():
            raise ArgumentError(f"cannot write {file}: it is a folder")
    try:
        # Beside the destination, since only a rename within one file system is atomic.
        with tempfile.TemporaryDirectory(prefix=".opkiln-", dir=path.absolute().parent) as name:
            folder = Path(name)
            shared = resources.files(__package__).joinpath("library.h")
            (folder / "library.h").write_text(shared.read_text())
            _link(folder, path.name, write_parts(folder), compiler)
            (folder / files[0].name).write_text(header)
            for file in files:
                os.replace(folder / file.name, file)
    except OSError as error:
        raise ExecutionError(f"cannot write {path}: {error.strerror}") from error


def _link(folder: Path, name: str, parts: Sequence[str], default: str) -> None:
    compiler = shlex.split(os.environ.get("CC", "")) or [default]
    command = [*compiler, *_FLAGS, f"-Wl,-soname,{name}", "-o", name, *parts, "-lm"]
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    except OSError as error:
        raise ExecutionError(
            f"exporting needs a C compiler, and {compiler[0]} could not be "
            f"run ({error.strerror}); install it, or name one in CC"
        ) from error
    if result.returncode:
        raise ExecutionError(f"{compiler[0]} could not link {name}:\n{result.stderr.strip()}")
