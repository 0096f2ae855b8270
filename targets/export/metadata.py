"""The metadata of an exported library: JSON in its ELF section `.opkiln`."""

import dataclasses
import json
import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.errors import ArgumentError
from opkiln.targets.interface.image import Image
from opkiln.targets.interface.target import Compiled

FORMAT = 1
SECTION = ".opkiln"

Contents = bytes | mmap.mmap

_ELF_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_ELF_HEADER = struct.Struct("<40xQ10xHHH")  # offset, size and count of sections; which has names
_ELF_SECTION = struct.Struct("<I20xQQ")  # name, offset, size


@dataclass(frozen=True)
class Entry:
    """One kernel of a library."""

    image: Image  # without its code
    constants: tuple[int, ...]
    single: bool


@dataclass(frozen=True)
class Metadata:
    kind: str  # of target
    architecture: str
    kernels: dict[str, Entry]  # the main one first


def dumps(kind: str, architecture: str, kernels: Sequence[tuple[str, Compiled]]) -> str:
    entries = {
        name: {
            "image": dataclasses.replace(compiled.image, code="").to_json(),
            "constants": sorted(compiled.constants),
            "single": compiled.single,
        }
        for name, compiled in kernels
    }
    fields = {"format": FORMAT, "kind": kind, "architecture": architecture, "kernels": entries}
    return json.dumps(fields)


def read(library: Contents, label: str) -> Metadata:
    """Return the metadata in the bytes of a library, none of whose code is run."""
    section = _section(library, label)
    try:
        fields = json.loads(section)
        if (version := fields["format"]) == FORMAT:
            kernels = {
                name: Entry(Image.from_json(e["image"]), tuple(e["constants"]), e["single"])
                for name, e in fields["kernels"].items()
            }
            return Metadata(fields["kind"], fields["architecture"], kernels)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ArgumentError(f"{label} is damaged: its metadata cannot be read") from error
    raise ArgumentError(f"{label} has format {version}; this opkiln reads format {FORMAT}")


def _section(library: Contents, label: str) -> bytes:
    if library[: len(_ELF_MAGIC)] != _ELF_MAGIC:
        raise ArgumentError(f"{label} is not a shared library")
    try:
        start, size, count, names = _ELF_HEADER.unpack_from(library)
        sections = [_ELF_SECTION.unpack_from(library, start + i * size) for i in range(count)]
        names_start = sections[names][1]
    except (struct.error, IndexError, OverflowError):
        raise ArgumentError(f"{label} is truncated or damaged") from None
    # The table of sections ends the file. Loading a file that is cut short would crash.
    if len(library) < start + size * count:
        raise ArgumentError(f"{label} is truncated or damaged")
    wanted = SECTION.encode() + b"\0"
    for name, offset, length in sections:
        if library[names_start + name : names_start + name + len(wanted)] == wanted:
            return library[offset : offset + length]
    raise ArgumentError(f"{label} is a library that opkiln did not export")
