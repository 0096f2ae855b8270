"""Compiled kernels on disk: a gzipped image a file, whose checksum shows any damage."""

import contextlib
import gzip
import os
import tempfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

from opkiln.dsl.errors import ArgumentError, ExecutionError
from opkiln.tools.compile.cache.folder import create, warn_once

if TYPE_CHECKING:
    from opkiln.targets.interface.image import Image

DEFAULT_MEGABYTES = 256
# A key's first digit picks a folder with its own share of the limit, so a store lists few files.
_SHARDS = "0123456789abcdef"


def read(folder: Path, key: str) -> "Image | None":
    from opkiln.targets.interface.image import Image

    path = _path(folder, key)
    try:
        image = Image.from_json(gzip.decompress(path.read_bytes()).decode())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, EOFError, zlib.error, UnicodeError, ExecutionError) as error:
        warn_once(folder, f"{path} cannot be read, so its kernel is built again ({error})")
        return None
    with contextlib.suppress(OSError):  # a cache that is read-only still serves
        os.utime(path)
    return image


def write(folder: Path, key: str, image: "Image") -> None:
    """Store an image atomically. The least recently used files make room for it."""
    path, share = _path(folder, key), limit_bytes() // len(_SHARDS)
    contents = gzip.compress(image.to_json().encode(), compresslevel=1)
    if len(contents) > share:
        return
    try:
        for place in (folder, path.parent.parent, path.parent):
            create(place)
        _shrink(path.parent, share - len(contents))
        descriptor, draft = tempfile.mkstemp(".part", dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(contents)
            with contextlib.suppress(FileNotFoundError):  # another process cleared the cache
                os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        warn_once(folder, f"kernels cannot be stored in {folder} ({error})")


def sizes(folder: Path) -> list[int]:
    """Return the size in bytes of each stored kernel."""
    return [size for shard in _SHARDS for _, size, _ in _files(folder / "kernels" / shard)]


def clear(folder: Path) -> None:
    for shard in _SHARDS:
        _shrink(folder / "kernels" / shard, -1)


def limit_bytes() -> int:
    text = os.environ.get("OPKILN_CACHE_MEGABYTES", "").strip() or str(DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise ArgumentError(f"OPKILN_CACHE_MEGABYTES is {text!r}; it must be a whole number from 0")
    return int(text) << 20


def _path(folder: Path, key: str) -> Path:
    return folder / "kernels" / key[0] / f"{key}.json.gz"


def _files(shard: Path) -> list[tuple[float, int, str]]:
    """Return the time of last use, size and path of each file, unfinished ones included."""
    found = []
    for entry in os.scandir(shard) if shard.is_dir() else ():
        if entry.name.endswith((".json.gz", ".part")):
            with contextlib.suppress(FileNotFoundError):  # another process removed it
                found.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    return found


def _shrink(shard: Path, room: int) -> None:
    for _, size, path in sorted(_files(shard), reverse=True):
        room -= size
        if room < 0:
            Path(path).unlink(missing_ok=True)
